//! The spans that wait for the collector.

use std::collections::VecDeque;

use warmpath_core::model::messages::Span;

const MAX_WAITING: usize = 50_000;

/// A bounded queue of spans, and what has become of earlier spans.
#[derive(Debug, Default)]
pub struct Spans {
    /// How many the collector has taken.
    pub exported: u64,
    /// How many the collector has refused, or found no room.
    pub dropped: u64,
    waiting: VecDeque<Span>,
}

impl Spans {
    pub(crate) fn add(&mut self, spans: Vec<Span>, dropped: u64) {
        let room = MAX_WAITING - self.waiting.len();
        let excess = spans.len().saturating_sub(room) as u64;
        self.dropped = self.dropped.saturating_add(dropped).saturating_add(excess);
        self.waiting.extend(spans.into_iter().take(room));
    }

    /// The oldest spans, at most `limit` of them.
    pub fn take(&mut self, limit: usize) -> Vec<Span> {
        self.waiting
            .drain(..self.waiting.len().min(limit))
            .collect()
    }
}
