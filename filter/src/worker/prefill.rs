//! The end of a prefill leg that the filter sent itself.

use proxy_wasm::hostcalls;
use proxy_wasm::types::BufferType;
use warmpath_core::inspect::reply::{Fault, Progress};
use warmpath_core::model::Api;
use warmpath_core::{Delivery, Dialect, End, Refusal, RequestId};

use super::Worker;
use crate::host;

/// The most of a prefill engine's reply that is searched for an error, or passed on.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// How the 503 starts that Envoy makes itself for a call that reached no engine, or was reset.
const ENVOYS_ERRORS: [&str; 2] = ["upstream connect error", "no healthy upstream"];

impl Worker {
    /// A call has ended, with a body of `length` unless it got no answer.
    pub fn call_answered(&mut self, token: u32, length: Option<usize>) {
        if let Some(id) = self.legs.answered(token) {
            let status = length.map_or(0, |_| host::call_status());
            self.prefill_ended(id, status, length.unwrap_or(0));
        }
        self.catch_up();
    }

    /// A decode engine would wait for a failed prefill for minutes, so its leg is ended here.
    pub(super) fn prefill_ended(&mut self, id: RequestId, status: u16, length: usize) {
        let body = match length.min(MAX_REPLY_BYTES) {
            0 => Vec::new(),
            length => host::buffer(BufferType::HttpCallResponseBody, 0, length),
        };
        let fault = fault_in(status, &body);
        let is_needed = self.legs.close(id);
        let end = match fault {
            None => End::Answered {
                output_tokens: Some(0),
            },
            Some(Fault::Failed) if is_needed => End::Failed,
            Some(_) => End::Declined,
        };
        let unresolved = fault.filter(|fault| is_needed && !self.retry_prefill(id, *fault));
        self.router().prefill_ended(id, end, host::now());
        if let Some(fault) = unresolved {
            self.answer_for_prefill(id, fault, status, &body);
        }
    }

    fn retry_prefill(&mut self, id: RequestId, fault: Fault) -> bool {
        self.router().prefill_failed(id);
        fault != Fault::Rejected && self.take_back(id, fault)
    }

    fn answer_for_prefill(&mut self, id: RequestId, fault: Fault, status: u16, body: &[u8]) {
        let dialect = match self.router().api(id) {
            Api::Messages => Dialect::Anthropic,
            _ => Dialect::OpenAi,
        };
        // The decode engine is not to blame for what follows.
        self.router().finish(id, End::Declined, host::now());
        self.forbid_retry(id);
        if hostcalls::set_effective_context(id as u32).is_ok() {
            let body = String::from_utf8_lossy(body);
            let headers = [("content-type", "application/json".into())];
            match (fault, status) {
                (Fault::Failed, _) => {
                    let outcome = self.router().refuse(Refusal::PrefillFailed);
                    self.carry_out(id, outcome, || dialect);
                }
                (Fault::Rejected, 200..300) => host::reply(400, &headers, last_event(&body)),
                (_, 200..300) => host::reply(503, &headers, last_event(&body)),
                _ => host::reply(status, &headers, &body),
            }
        }
        let _ = hostcalls::set_effective_context(self.root_id);
    }
}

/// SGLang answers a stream with 200, and only then finds that its queue is full.
fn fault_in(status: u16, body: &[u8]) -> Option<Fault> {
    let mut progress = Progress::new(match body.first() {
        Some(b'{' | b'[') => Delivery::Whole,
        _ => Delivery::Stream,
    });
    progress.read(body);
    progress.read(b"\n");
    let is_envoys = || {
        ENVOYS_ERRORS
            .iter()
            .any(|error| body.starts_with(error.as_bytes()))
    };
    match status {
        200..300 => progress.fault(),
        503 if is_envoys() => Some(Fault::Failed),
        503 if progress.fault() == Some(Fault::Refused) => Some(Fault::Refused),
        _ => Some(Fault::of_status(status.into())),
    }
}

/// The data of a stream's last event, which is its error, or else all of `body`.
fn last_event(body: &str) -> &str {
    let mut data = body
        .lines()
        .filter_map(|line| Some(line.strip_prefix("data:")?.trim()));
    data.rfind(|data| *data != "[DONE]").unwrap_or(body)
}
