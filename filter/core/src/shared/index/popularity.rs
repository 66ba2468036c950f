//! Finds the prefixes that start a large share of recent requests.
//!
//! Prefilling a prefix on a second replica is waste for a conversation, but worthwhile for a prefix
//! that more requests want than one replica can serve. Prompts that share a prefix branch at its
//! end, so it is enough to count the visits to each junction. A prompt that only continues the last
//! visitor's is no new visit. Every worker keeps its own counts.

use super::Path;
use crate::model::Request;

const COUNTERS: usize = 4096;
/// The counts cover about this many requests for each replica.
const WINDOW_PER_REPLICA: f32 = 16.0;
/// A prefix is popular when it draws this part of one replica's fair share of the requests.
const POPULAR_SHARE: f32 = 0.5;
/// While the window is still filling, fewer visits than this are chance.
const MIN_VISITS: f32 = 2.5;

#[derive(Clone, Copy, Debug, Default)]
struct Counter {
    junction: u64,
    visits: f32,
    /// The number of the request that last visited.
    as_of: u64,
    /// The position and the hash of a block near the end of that request's prompt.
    last_tail: (usize, u64),
}

#[derive(Clone, Debug)]
pub(crate) struct Popularity {
    counters: Vec<Counter>,
    requests: u64,
}

impl Default for Popularity {
    fn default() -> Self {
        Self {
            counters: vec![Counter::default(); COUNTERS],
            requests: 0,
        }
    }
}

impl Popularity {
    /// Counts a request, and returns the length in tokens of its longest popular prefix.
    pub fn observe(&mut self, request: &Request, path: &Path, replicas: usize) -> u32 {
        self.requests += 1;
        let replicas = replicas.max(1) as f32;
        let window = WINDOW_PER_REPLICA * replicas;
        let filled = 1.0 - (-(self.requests as f32) / window).exp();
        let threshold = (POPULAR_SHARE * WINDOW_PER_REPLICA * filled).max(MIN_VISITS);
        let blocks = &request.prompt.blocks;
        let block_at = |position| Some((position, blocks.get::<usize>(position)?.hash));
        // Not the last block, which the next turn fills up.
        let tail = block_at(blocks.len().saturating_sub(2)).unwrap_or_default();
        let mut popular_blocks = 0;
        for depth in path.junctions() {
            let Some(block) = blocks.get(depth - 1) else {
                continue;
            };
            let Some(counter) = self.counters.get_mut(block.hash as usize % COUNTERS) else {
                continue;
            };
            let visits =
                counter.visits * (-((self.requests - counter.as_of) as f32) / window).exp();
            let (last_end, _) = counter.last_tail;
            let is_next_turn = (depth..tail.0).contains(&last_end)
                && block_at(last_end) == Some(counter.last_tail);
            // Another prefix must wear a counter down to take it, so one-off prompts displace nothing.
            (counter.junction, counter.visits) = match counter.junction == block.hash {
                true if is_next_turn => (block.hash, visits),
                true => (block.hash, visits + 1.0),
                false if visits > 1.0 => (counter.junction, visits - 1.0),
                false => (block.hash, 1.0),
            };
            (counter.as_of, counter.last_tail) = (self.requests, tail);
            if counter.junction == block.hash && counter.visits >= threshold {
                popular_blocks = depth;
            }
        }
        request.tokens_in(popular_blocks)
    }
}
