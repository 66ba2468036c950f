//! Reads what a reply used, for a quota, a recording or the belief about a cache.

use std::cell::RefCell;

use warmpath_core::inspect::{Api, Inspection};
use warmpath_core::reply::{TAIL_BYTES, Usage};
use warmpath_core::{RequestId, Router};

use crate::worker::Worker;

/// To see a stream's usage, every chunk must be copied in. What it says of a cache holds for the
/// whole replica, so one stream in this many will do.
const SAMPLING: RequestId = 8;

pub struct UsageReader {
    id: RequestId,
    /// Whether the reply will end with a usage that is worth reading for the cache.
    has_usage: bool,
    /// The end of the reply so far, if its usage is wanted.
    tail: Option<Vec<u8>>,
}

impl UsageReader {
    pub fn new(id: RequestId) -> Self {
        Self {
            id,
            has_usage: false,
            tail: None,
        }
    }

    /// Takes what was read from the request's JSON body, and the size of that.
    pub fn expect(&mut self, api: Api, inspection: &Inspection, _json_bytes: usize) {
        let streams_usage = inspection.includes_usage || api == Api::Responses;
        self.has_usage = !inspection.stream || (streams_usage && self.id.is_multiple_of(SAMPLING));
    }

    /// A reply's headers are in. What was read of an earlier reply is forgotten.
    pub fn begin(&mut self, router: &Router) {
        let is_wanted =
            router.counts_tokens(self.id) || (self.has_usage && router.doubts_cache(self.id));
        self.tail = is_wanted.then(Vec::new);
    }

    /// Whether the reply's chunks are to be [read](Self::read).
    pub fn is_wanted(&self) -> bool {
        self.tail.is_some()
    }

    /// Takes each chunk of the reply once. The worker must not be borrowed.
    pub fn read(&mut self, chunk: &[u8], _worker: &RefCell<Worker>) {
        if let Some(tail) = &mut self.tail {
            tail.extend(chunk.rchunks(TAIL_BYTES).next().unwrap_or_default());
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
    }

    /// Tells the router, before the request is finished there.
    pub fn close(&self, router: &mut Router) {
        if let Some(tail) = &self.tail {
            router.used(self.id, Usage::read(tail));
        }
    }
}
