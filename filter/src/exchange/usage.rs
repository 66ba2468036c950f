//! Reads what a reply used, for a quota, a recording or the belief about a cache.

use std::cell::RefCell;

use warmpath_core::inspect::Inspection;
use warmpath_core::inspect::reply::{TAIL_BYTES, Usage};
use warmpath_core::inspect::tokens::{BYTES_PER_TOKEN, TokenCounter};
use warmpath_core::model::Api;
use warmpath_core::model::messages::PROGRESS_TOKENS;
use warmpath_core::{RequestId, Router};

use crate::host;
use crate::worker::Worker;

/// What a stream's usage says of a cache holds for the whole replica, so one in this many will do.
const SAMPLING: RequestId = 8;

pub struct UsageReader {
    id: RequestId,
    is_stream: bool,
    /// Whether the reply only says that the engine will do the work.
    is_job: bool,
    /// Whether the reply will end with a usage that is worth reading for the cache.
    has_usage: bool,
    /// The size of a JSON body in which no prompt was found, in tokens.
    unread_tokens: Option<u32>,
    reading: Reading,
}

enum Reading {
    NoReply,
    Nothing,
    /// The end of the reply so far.
    Tail(Vec<u8>),
    All {
        counter: Box<TokenCounter>,
        /// The output of which the router has been told.
        told: u32,
    },
}

impl UsageReader {
    pub fn new(id: RequestId) -> Self {
        Self {
            id,
            is_stream: false,
            is_job: false,
            has_usage: false,
            unread_tokens: None,
            reading: Reading::NoReply,
        }
    }

    /// Takes what was read from the request's JSON body, and the size of that.
    pub fn expect(&mut self, api: Api, inspection: &Inspection, json_bytes: usize) {
        let streams_usage = inspection.includes_usage || api == Api::Responses;
        self.is_job = api == Api::MessageBatches;
        self.is_stream = inspection.stream && !self.is_job;
        self.has_usage = !inspection.stream || (streams_usage && self.id.is_multiple_of(SAMPLING));
        self.unread_tokens = (inspection.prompt.size.weight() == 0)
            .then_some((json_bytes as u64 / BYTES_PER_TOKEN) as u32);
    }

    /// A reply's headers are in. What was read of an earlier reply is forgotten.
    pub fn begin(&mut self, router: &Router) {
        self.reading = if router.counts_tokens(self.id) && !self.is_job && is_readable() {
            Reading::All {
                counter: Box::default(),
                told: 0,
            }
        } else if self.has_usage && router.doubts_cache(self.id) {
            Reading::Tail(Vec::new())
        } else {
            Reading::Nothing
        };
    }

    /// Whether the reply's chunks are to be [read](Self::read).
    pub fn is_wanted(&self) -> bool {
        matches!(self.reading, Reading::Tail(_) | Reading::All { .. })
    }

    /// Takes each chunk of the reply once. The worker must not be borrowed.
    pub fn read(&mut self, chunk: &[u8], worker: &RefCell<Worker>) {
        match &mut self.reading {
            Reading::NoReply | Reading::Nothing => {}
            Reading::Tail(tail) => {
                tail.extend(chunk.rchunks(TAIL_BYTES).next().unwrap_or_default());
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            Reading::All { counter, told } => {
                counter.read(chunk);
                let usage = counter.so_far();
                let output = usage.output_tokens.unwrap_or(0);
                if u64::from(output.saturating_sub(*told)) >= PROGRESS_TOKENS {
                    *told = output;
                    worker.borrow_mut().router().is_using(self.id, usage);
                }
            }
        }
    }

    /// Tells the router, before the request is finished there.
    pub fn close(&self, router: &mut Router) {
        let usage = match &self.reading {
            // A stream's tokens would have been seen, so only its prompt was worked on.
            Reading::NoReply if self.is_stream => Usage {
                output_tokens: Some(0),
                ..Usage::default()
            },
            Reading::NoReply | Reading::Nothing => return,
            Reading::Tail(tail) => Usage::read(tail),
            Reading::All { counter, .. } => {
                let mut usage = counter.at_end(self.is_stream);
                if usage.output_tokens > Some(0) {
                    usage.prompt_tokens = usage.prompt_tokens.or(self.unread_tokens);
                }
                usage
            }
        };
        router.used(self.id, usage);
    }
}

/// A WebSocket's frames are no JSON, and neither is a reply that was compressed unasked.
fn is_readable() -> bool {
    let [status, encoding] = [":status", "content-encoding"].map(host::response_header);
    status.as_deref() != Some(b"101") && encoding.is_none_or(|encoding| encoding == b"identity")
}
