//! Spreads the reading of large bodies over ticks.
//!
//! Uploads that start together also end together. A worker that read and forwarded them all at once
//! would serve nobody else for seconds.

use std::collections::VecDeque;

use super::host::StreamId;

/// A smaller body takes about a millisecond or less, and never waits.
const LARGE_BYTES: usize = 1 << 20;
/// About what a worker can receive, read and send on in a tick.
const BYTES_PER_TICK: usize = 64 << 20;

/// One worker's large bodies that are whole, and wait to be read.
#[derive(Default)]
pub struct Pacer {
    /// The bytes of large bodies that were read since the last tick.
    spent: usize,
    waiting: VecDeque<StreamId>,
}

impl Pacer {
    /// Whether a body may be read now. If not, a later [`Self::next`] returns its stream.
    pub fn admits(&mut self, stream: StreamId, length: usize) -> bool {
        if length < LARGE_BYTES {
            return true;
        }
        let has_room = self.spent < BYTES_PER_TICK;
        match has_room {
            true => self.spent += length,
            false => self.waiting.push_back(stream),
        }
        has_room
    }

    pub fn tick(&mut self) {
        self.spent = 0;
    }

    /// The stream that has waited longest, while there is room. Its body must ask again.
    pub fn next(&mut self) -> Option<StreamId> {
        self.waiting.pop_front_if(|_| self.spent < BYTES_PER_TICK)
    }
}
