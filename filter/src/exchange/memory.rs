//! Charges a request's body to the memory that all bodies share.

use proxy_wasm::types::Action;
use warmpath_core::admission::upload::Progress;
use warmpath_core::{End, Refusal};

use super::{Exchange, Phase};
use crate::host;

impl Exchange {
    /// Charges what has arrived. If there is no room, returns what to do in place of going on.
    pub(super) fn charge_body(&mut self) -> Option<Action> {
        let mut progress = self.upload.progress;
        let is_undecided = matches!(self.phase, Phase::Buffering { .. } | Phase::ReadingForm(_));
        // Once a reply has begun, as a WebSocket's has, Envoy keeps no more of the request.
        if !is_undecided && !matches!(self.phase, Phase::Held(_) | Phase::Sent(_)) {
            progress = Progress {
                is_over: true,
                ..Progress::default()
            };
        }
        let held = (self.worker.borrow_mut().router()).hold_body(self.id, progress);
        let refusal = held.err()?;
        if progress.is_over || !is_undecided {
            return Some(self.refuse_body(refusal));
        }
        // The refusal waits for the body's end, or the client would see only a broken connection.
        if progress.arrived > 0 {
            host::discard_request_body();
        }
        Some(Action::Pause)
    }

    pub(super) fn refuse_body(&mut self, refusal: Refusal) -> Action {
        let mut worker = self.worker.borrow_mut();
        let outcome = worker.router().refuse_body(refusal, host::now());
        worker.carry_out(self.id, outcome, || self.upload.progress.dialect);
        self.phase = Phase::Over(End::Cancelled);
        Action::Pause
    }
}
