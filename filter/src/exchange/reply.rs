//! A reply, and what it says of its replica.

use proxy_wasm::hostcalls;
use proxy_wasm::types::{Action, BufferType};
use warmpath_core::inspect::reply::{self, Fault, Progress, TAIL_BYTES};
use warmpath_core::{Delivery, End, Request};

use super::{Exchange, Phase, addresses};
use crate::host;

/// No more of a reply than this is held back, which is well under Envoy's buffer limit.
const MAX_HELD_BYTES: usize = 256 << 10;

/// What to look for in a reply.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Expect {
    Tokens(Delivery),
    /// A reply that generates no tokens.
    NoOutput,
    /// The prompt is unknown, so the reply teaches nothing.
    #[default]
    Nothing,
}

impl Expect {
    pub fn of(request: &Request) -> Self {
        match request.delivery {
            _ if request.prompt.blocks.is_empty() && request.unread_bytes == 0 => Self::Nothing,
            Delivery::Whole if request.max_tokens == Some(0) => Self::NoOutput,
            delivery => Self::Tokens(delivery),
        }
    }

    fn delivery(self) -> Delivery {
        match self {
            Self::Tokens(delivery) => delivery,
            Self::NoOutput | Self::Nothing => Delivery::Whole,
        }
    }
}

#[derive(Default)]
pub(super) struct Reply {
    pub expect: Expect,
    progress: Progress,
    /// The bytes that Envoy has buffered behind the headers, while those are held.
    held: Option<usize>,
    is_chunked: bool,
    has_length: bool,
    has_shown_output: bool,
    is_whole: bool,
    /// As the end of an unstreamed reply has them.
    output_tokens: Option<u32>,
}

impl Reply {
    /// Forgets an attempt's reply.
    pub fn restart(&mut self) -> Expect {
        *self = Self {
            expect: self.expect,
            ..Self::default()
        };
        self.expect
    }

    /// How a reply of status 200 has ended.
    fn end(&self) -> End {
        let is_stream = self.expect.delivery() != Delivery::Whole;
        match self.progress.fault() {
            Some(Fault::Rejected) if !self.has_shown_output => End::Declined,
            Some(fault) if fault != Fault::Rejected => End::Failed,
            _ if !self.is_whole && host::upstream_broke_off() => End::Failed,
            _ if is_stream && !self.has_shown_output && !self.is_whole => End::Cancelled,
            _ => End::Answered {
                output_tokens: match self.expect {
                    _ if is_stream => Some(self.progress.outputs()),
                    Expect::NoOutput => Some(0),
                    _ => self.output_tokens,
                },
            },
        }
    }
}

impl Exchange {
    pub(super) fn reply_began(&mut self, end_of_stream: bool) -> Action {
        let (Phase::Sent(expect) | Phase::Held(expect)) = self.phase else {
            return Action::Continue;
        };
        let mut worker = self.worker.borrow_mut();
        if worker.is_marked(self.id) {
            return Action::Continue;
        }
        let headers = addresses::hide(worker.config.annotations, worker.router());
        let status = host::number(headers.copy(":status")).unwrap_or(0_u16);
        self.objects.begin(self.id, status, worker.router());
        worker.reply_began(self.id);
        self.usage.begin(worker.router());
        let (phase, delivery) = match status {
            101 | 200..300 if expect == Expect::Nothing => (Phase::Over(End::Relayed), None),
            200..300 => (Phase::Accepted, Some(expect.delivery())),
            ..500 if !host::response_is_upstreams() => (Phase::Over(End::Declined), None),
            // The engine may have died of this very request, so no other is given it.
            500.. if !host::response_is_upstreams() => (Phase::Over(End::Failed), None),
            _ => match Fault::of_status(status.into()) {
                Fault::Failed => (Phase::Over(End::Failed), None),
                Fault::Unavailable => (Phase::Refusing, Some(Delivery::Whole)),
                fault => {
                    worker.retry_reply(self.id, fault);
                    (Phase::Over(End::Declined), None)
                }
            },
        };
        self.phase = phase;
        let Some(delivery) = delivery else {
            worker.forbid_retry(self.id);
            drop(worker);
            if matches!(self.phase, Phase::Over(End::Relayed)) {
                self.succeeded();
            }
            return Action::Continue;
        };
        let is_opaque = headers
            .get("content-encoding")
            .is_some_and(|name| name != b"identity")
            || headers.get("content-type") == Some(b"application/octet-stream");
        self.reply.progress = match is_opaque {
            true => Progress::opaque(),
            false => Progress::new(delivery),
        };
        if delivery != Delivery::Whole {
            self.reply.is_chunked = headers.get("transfer-encoding").is_some();
            self.reply.has_length =
                !self.reply.is_chunked && headers.get("content-length").is_some();
        }
        let is_refusal = matches!(self.phase, Phase::Refusing);
        self.reply.held = worker.hold_reply(self.id, is_refusal).then_some(0);
        drop(worker);
        match self.reply.held {
            _ if end_of_stream => self.follow(&[], None),
            Some(_) => Action::Pause,
            None => Action::Continue,
        }
    }

    pub(super) fn read_reply(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        let was_released = self.reply.held.is_some() && !self.worker.borrow().holds_reply(self.id);
        let had_buffered = was_released && self.reply.held.take() > Some(0);
        let is_followed = matches!(self.phase, Phase::Accepted | Phase::Refusing);
        let start = match self.reply.held {
            Some(held) => held,
            None if is_followed && self.reply.progress.wants_more() => 0,
            None if self.usage.is_wanted() || self.objects.are_wanted() => 0,
            None if is_followed => bytes.saturating_sub(TAIL_BYTES),
            None => bytes,
        };
        let chunk = match bytes.saturating_sub(start) {
            0 => Vec::new(),
            length => host::buffer(BufferType::HttpResponseBody, start, length),
        };
        self.objects.read(self.id, &chunk, &self.worker);
        if self.usage.is_wanted() {
            self.usage.read(&chunk, &self.worker);
        }
        if !is_followed {
            return Action::Continue;
        }
        self.reply.held = self.reply.held.map(|_| bytes);
        let action = match end_of_stream {
            true => self.follow(&chunk, Some(bytes)),
            false => self.follow_part(&chunk),
        };
        if had_buffered && action == Action::Continue {
            // Envoy has put this chunk in its buffer, which only a resumption empties.
            let _ = hostcalls::resume_http_response();
            return Action::Pause;
        }
        action
    }

    pub(super) fn close(&mut self) {
        let retry = self.worker.borrow_mut().take_retry(self.id);
        match (retry, &self.phase) {
            (Some(retry), _) => self.interrupt(retry),
            (None, &Phase::Over(end)) => self.finish(end),
            (None, Phase::Accepted) => self.finish(self.reply.end()),
            (None, Phase::Refusing) => self.finish(End::Declined),
            (None, _) => self.finish(End::Cancelled),
        }
    }

    pub(super) fn finish(&mut self, end: End) {
        let mut worker = self.worker.borrow_mut();
        if matches!(self.phase, Phase::Sent(_) | Phase::Held(_)) {
            // Its client may come back for the answer.
            self.objects.tie_stream(self.id, worker.router());
        }
        // Otherwise more is generated than was seen, and the debit stands.
        if self.reply.is_whole || !self.objects.is_resumable() || end == End::Failed {
            self.usage.close(worker.router());
        }
        worker.finish(self.id, end);
    }

    /// Takes a chunk that is not the last. Every token passes here.
    fn follow_part(&mut self, chunk: &[u8]) -> Action {
        self.take_in(chunk);
        match self.reply.has_shown_output {
            true => Action::Continue,
            false => self.judge(),
        }
    }

    /// Takes the last chunk, which ends a buffer of so many `bytes`, unless the reply has no body.
    fn follow(&mut self, chunk: &[u8], bytes: Option<usize>) -> Action {
        self.take_in(chunk);
        self.reply.is_whole = true;
        let is_framed = self.reply.is_chunked || self.reply.has_length;
        let is_cut = self.reply.progress.end(is_framed);
        let holds_headers = self.reply.held.is_some();
        if !self.reply.has_shown_output {
            self.judge();
        }
        if !is_cut {
            return Action::Continue;
        }
        let Some(bytes) = bytes else {
            host::set_response_header(":status", "502");
            return Action::Continue;
        };
        if holds_headers {
            host::remove_response_header("content-length");
        } else if !self.reply.is_chunked && !host::client_speaks_http_10() {
            // As Envoy does where it can see the break. To HTTP/1.0 that would look like an end.
            let _ = hostcalls::reset_http_response();
            return Action::Pause;
        }
        let event = self.reply.progress.error_event();
        let _ = hostcalls::set_buffer(BufferType::HttpResponseBody, bytes, 0, event.as_bytes());
        Action::Continue
    }

    fn take_in(&mut self, chunk: &[u8]) {
        if chunk.is_empty() {
            return;
        }
        self.reply.progress.read(chunk);
        if self.reply.expect == Expect::Tokens(Delivery::Whole) {
            let tail = chunk.rchunks(TAIL_BYTES).next().unwrap_or_default();
            self.reply.output_tokens = reply::output_tokens(tail).or(self.reply.output_tokens);
        }
    }

    /// Acts on the first thing that a reply says, and holds it back until it says one.
    fn judge(&mut self) -> Action {
        let (progress, is_refusal) = (&self.reply.progress, matches!(self.phase, Phase::Refusing));
        let has_spoken =
            progress.fault().is_some() || progress.outputs() > 0 || self.reply.is_whole;
        match self.reply.held {
            Some(held) if !has_spoken && held < MAX_HELD_BYTES => return Action::Pause,
            Some(_) if !has_spoken => self.worker.borrow_mut().pass_reply(self.id),
            _ if !has_spoken => {}
            _ if is_refusal => {
                let refused = progress.fault().filter(|fault| *fault == Fault::Refused);
                self.give_up(refused.unwrap_or(Fault::Unavailable), End::Declined);
            }
            _ => match progress.fault() {
                Some(fault) => self.give_up(fault, self.reply.end()),
                None => self.first_output(),
            },
        }
        self.reply.held = None;
        Action::Continue
    }

    fn give_up(&mut self, fault: Fault, end: End) {
        self.worker.borrow_mut().retry_reply(self.id, fault);
        self.phase = Phase::Over(end);
    }

    fn first_output(&mut self) {
        self.reply.has_shown_output = true;
        self.succeeded();
        let mut worker = self.worker.borrow_mut();
        worker.forbid_retry(self.id);
        if self.reply.expect.delivery() != Delivery::Whole {
            worker.router().first_token(self.id, host::now());
            worker.catch_up();
            let _ = hostcalls::set_effective_context(self.context);
        }
    }

    /// The request was sound, so a replica that rejected it was not.
    fn succeeded(&mut self) {
        if let Some(retry) = self.doubted.take() {
            self.worker.borrow_mut().router().blame(retry, host::now());
        }
    }
}
