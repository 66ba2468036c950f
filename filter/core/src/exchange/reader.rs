//! Reads a reply's body to learn whether the replica has produced output, failed or stopped short.

use super::host::Headers;
use crate::inspect::reply::{self, Fault, Progress, TAIL_BYTES};
use crate::model::{Delivery, End, Request};

/// What a request's reply should contain.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Expected {
    /// The prompt could not be read, so the reply says nothing about the replica's speed.
    #[default]
    Unknown,
    /// A result without generated tokens, such as an embedding.
    NoTokens,
    Tokens(Delivery),
}

impl Expected {
    pub fn of(request: &Request) -> Self {
        match request.delivery {
            _ if request.prompt.blocks.is_empty() && request.unread_bytes == 0 => Self::Unknown,
            Delivery::Whole if request.max_tokens == Some(0) => Self::NoTokens,
            delivery => Self::Tokens(delivery),
        }
    }
}

pub struct ReplyReader {
    pub progress: Progress,
    /// Whether the status is 503. The body then says if the engine's queue is full.
    pub is_unavailable: bool,
    pub is_stream: bool,
    pub is_chunked: bool,
    pub has_length: bool,
    /// Whether the reply has shown output, and no fault before that.
    pub has_succeeded: bool,
    /// Whether the output tokens are to be read from the usage at the end of an unstreamed reply.
    reads_usage: bool,
    output_tokens: Option<u32>,
}

impl ReplyReader {
    pub fn new(expected: Expected, status: u16, headers: &Headers) -> Self {
        let delivery = match expected {
            Expected::Tokens(delivery) if status != 503 => delivery,
            _ => Delivery::Whole,
        };
        let is_stream = delivery != Delivery::Whole;
        let is_binary = headers.get("content-type") == Some(b"application/octet-stream");
        Self {
            progress: match is_binary || headers.is_compressed() {
                true => Progress::opaque(),
                false => Progress::new(delivery),
            },
            is_unavailable: status == 503,
            is_stream,
            is_chunked: is_stream && headers.get("transfer-encoding").is_some(),
            has_length: is_stream && headers.get("content-length").is_some(),
            has_succeeded: false,
            reads_usage: expected == Expected::Tokens(Delivery::Whole),
            output_tokens: (expected == Expected::NoTokens).then_some(0),
        }
    }

    /// How many of a chunk's last bytes [`Self::read`] needs.
    pub fn wanted_bytes(&self) -> usize {
        match self.progress.wants_more() {
            true => usize::MAX,
            false if self.reads_usage => TAIL_BYTES,
            false => 0,
        }
    }

    pub fn read(&mut self, chunk: &[u8]) {
        self.progress.read(chunk);
        if self.reads_usage {
            let tail = chunk.rchunks(TAIL_BYTES).next().unwrap_or_default();
            self.output_tokens = reply::output_tokens(tail).or(self.output_tokens);
        }
    }

    /// What the reply has reported so far in place of output.
    pub fn fault(&self) -> Option<Fault> {
        match self.progress.fault() {
            fault if !self.is_unavailable || fault == Some(Fault::Refused) => fault,
            _ => Some(Fault::Unavailable),
        }
    }

    /// How the request has ended, given whether the reply's last chunk has arrived.
    pub fn end(&self, is_complete: bool, replica_broke_off: impl FnOnce() -> bool) -> End {
        match self.progress.fault() {
            _ if self.is_unavailable => End::Declined,
            Some(Fault::Rejected) if !self.has_succeeded => End::Declined,
            Some(fault) if fault != Fault::Rejected => End::Failed,
            _ if !is_complete && replica_broke_off() => End::Failed,
            _ if !is_complete && self.is_stream && !self.has_succeeded => End::Cancelled,
            _ => End::Answered {
                output_tokens: match self.is_stream {
                    true => Some(self.progress.outputs()),
                    false => self.output_tokens,
                },
            },
        }
    }
}
