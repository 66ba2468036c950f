//! A reply, and what it says of its replica.

use proxy_wasm::types::{Action, BufferType};
use warmpath_core::End;
use warmpath_core::reply::{self, TAIL_BYTES};

use super::{Exchange, Expect, Phase};
use crate::host;

impl Exchange {
    pub(super) fn reply_began(&mut self) -> Action {
        let (Phase::Sent(expect) | Phase::Held(expect)) = self.phase else {
            return Action::Continue;
        };
        let mut worker = self.worker.borrow_mut();
        worker.reply_began(self.id);
        self.usage.begin(worker.router());
        self.phase = match (host::response_status(), expect) {
            (101 | 200..300, Expect::Nothing) => Phase::Over(End::Relayed),
            (200..300, Expect::NoOutput) => Phase::Over(End::Answered {
                output_tokens: Some(0),
            }),
            (200..300, _) => Phase::Accepted(expect),
            // The client's fault, or backpressure.
            (..=499 | 501, _) => Phase::Over(End::Declined),
            (503 | 529, _) if host::response_is_upstreams() => Phase::Over(End::Declined),
            _ => Phase::Over(End::Failed),
        };
        Action::Continue
    }

    pub(super) fn read_reply(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        self.is_whole = end_of_stream;
        let tail = || {
            host::buffer(
                BufferType::HttpResponseBody,
                bytes.saturating_sub(TAIL_BYTES),
                TAIL_BYTES,
            )
        };
        if self.head.is_some() {
            self.look_for_the_response();
        }
        if self.usage.is_wanted() {
            let chunk = host::buffer(BufferType::HttpResponseBody, 0, bytes);
            self.usage.read(&chunk, &self.worker);
        }
        match &mut self.phase {
            // Every token passes here: no host call, no borrow.
            Phase::Streaming { chunks } => *chunks = chunks.saturating_add(1),
            _ if bytes == 0 => {}
            Phase::Accepted(Expect::FirstChunk) => self.first_token(),
            Phase::Accepted(Expect::FirstDelta) if reply::carries_token(&tail()) => {
                self.first_token()
            }
            Phase::Accepted(Expect::Usage) => {
                if let output_tokens @ Some(_) = reply::output_tokens(&tail()) {
                    self.phase = Phase::Over(End::Answered { output_tokens });
                }
            }
            _ => {}
        }
        Action::Continue
    }

    pub(super) fn close(&mut self) {
        let end = match self.phase {
            Phase::Over(end) => end,
            Phase::Accepted(_) | Phase::Streaming { .. }
                if !self.is_whole && host::upstream_broke_off() =>
            {
                End::Failed
            }
            Phase::Streaming { chunks } => End::Answered {
                output_tokens: Some(chunks),
            },
            Phase::Accepted(Expect::Usage) => End::Answered {
                output_tokens: None,
            },
            _ => End::Cut,
        };
        let mut worker = self.worker.borrow_mut();
        self.usage.close(worker.router());
        worker.finish(self.id, end);
    }

    fn look_for_the_response(&mut self) {
        let mut head = self.head.take().unwrap_or_default();
        head.extend(host::buffer(BufferType::HttpResponseBody, 0, TAIL_BYTES));
        match reply::response_id(&head) {
            Some(id) => self
                .worker
                .borrow_mut()
                .router()
                .responded(self.id, id, host::now()),
            None => self.head = Some(head).filter(|head| head.len() < TAIL_BYTES),
        }
    }

    fn first_token(&mut self) {
        let mut worker = self.worker.borrow_mut();
        worker.router().first_token(self.id, host::now());
        worker.catch_up();
        self.phase = Phase::Streaming { chunks: 1 };
    }
}
