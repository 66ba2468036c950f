//! A stream that Envoy has started again, because the filter took its request back.
//!
//! It is sent on as Envoy's own retry would be, to the next of its destinations. That is the
//! re-entry listener, whose filter decides again.

use std::cell::RefCell;
use std::collections::BTreeMap;

use proxy_wasm::types::Action;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::{Attempt, End, RequestId, Retry};

use super::{Exchange, Expect, Phase};
use crate::host;
use crate::worker::DESTINATION_HEADER;

/// Has Envoy's router send a request once only.
const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";

/// An exchange between the end of its stream and the start of the next, which follows at once.
struct Interrupted {
    exchange: Exchange,
    retry: Retry,
    host: Option<String>,
}

thread_local! {
    /// Several at once, when one tick takes several requests back.
    static INTERRUPTED: RefCell<BTreeMap<RequestId, Interrupted>> = RefCell::default();
}

/// Ends the exchanges whose new streams an earlier filter has answered.
pub fn close_interrupted() {
    for mut interrupted in INTERRUPTED.take().into_values() {
        interrupted.exchange.finish(End::Declined);
    }
}

impl Exchange {
    /// Notes the request's route. `is_inference` if it is one whose requests may be sent twice.
    pub(super) fn limit_retries(&mut self, is_inference: bool, method: &[u8]) {
        self.may_retry = is_inference && method == b"POST";
        // Another control plane's route retries a 503 by itself.
        if !is_inference && method != b"GET" && !self.worker.borrow().config.envoy.eds {
            host::set_request_header(MAX_RETRIES_HEADER, "0");
        }
    }

    /// The request is all in, so Envoy could send it again.
    pub(super) fn allow_retry(&mut self) {
        if self.may_retry
            && matches!(
                self.phase,
                Phase::Buffering { .. }
                    | Phase::ReadingForm(_)
                    | Phase::CheckingKey(_)
                    | Phase::Held(_)
                    | Phase::Sent(_)
            )
        {
            self.worker.borrow_mut().allow_retry(self.id);
        }
    }

    /// The attempt that the request is back from, with `header` in hand.
    pub(super) fn last_attempt(&self, header: Option<&[u8]>) -> Option<Attempt> {
        self.worker.borrow_mut().verify(header?)
    }

    /// Keeps all that the request holds for its next stream.
    pub(super) fn interrupt(&mut self, retry: Retry) {
        let blank = Self::new(self.id, self.worker.clone());
        let mut exchange = std::mem::replace(self, blank);
        if retry.fault == Fault::Rejected {
            exchange.doubted = Some(retry);
        } else if matches!(exchange.phase, Phase::Over(End::Failed)) {
            self.worker.borrow_mut().router().blame(retry, host::now());
        }
        let interrupted = Interrupted {
            exchange,
            retry,
            host: host::upstream_address(),
        };
        INTERRUPTED.with_borrow_mut(|all| all.insert(self.id, interrupted));
    }

    /// Undoes what `custom_response` has made of the request, and addresses it.
    pub(super) fn resend(&mut self, mut attempt: Attempt, end_of_stream: bool) -> Action {
        let mut failed_host = None;
        attempt.runs = attempt.runs.saturating_add(1);
        // There is none if another module has taken over meanwhile.
        if let Some(earlier) =
            INTERRUPTED.with_borrow_mut(|all| all.remove(&attempt.holder.request))
        {
            (attempt.runs, failed_host) = (earlier.retry.runs, earlier.host);
            earlier.retry.note_in(&mut attempt);
            *self = Self {
                context: self.context,
                ..earlier.exchange
            };
        }
        let mut worker = self.worker.borrow_mut();
        host::set_request_header(Attempt::HEADER, &worker.sign(&attempt));

        let listed = host::request_header(DESTINATION_HEADER).unwrap_or_default();
        let listed = Vec::from_iter(str::from_utf8(&listed).unwrap_or_default().split(','));
        let has_failed =
            |host| Some(host) == listed.first() || Some(*host) == failed_host.as_deref();
        let mut others = listed.iter().filter(|host| !has_failed(*host));
        let next = others
            .next()
            .or(listed.first())
            .copied()
            .unwrap_or_default();
        host::set_request_header(DESTINATION_HEADER, next);
        host::set_request_header(MAX_RETRIES_HEADER, "0");
        host::set_request_header(":authority", next);
        host::set_request_header(":method", "POST");

        let expect = self.reply.restart();
        if end_of_stream {
            self.phase = Phase::Sent(expect);
            return Action::Continue;
        }
        self.phase = Phase::Resending(expect);
        Action::Pause
    }

    /// The whole body comes in one piece. Without its length it would go in chunks.
    pub(super) fn resend_body(&mut self, expect: Expect, bytes: usize) -> Action {
        host::set_request_header("content-length", &bytes.to_string());
        self.phase = Phase::Sent(expect);
        Action::Continue
    }
}
