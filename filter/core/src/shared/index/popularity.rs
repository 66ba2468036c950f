//! Finds the prefixes that start a large share of recent requests.
//!
//! Prefilling a prefix on a second replica is waste for a conversation, but worthwhile for a prefix
//! that more requests want than one replica can serve. Prompts that share a prefix branch at its
//! end, so it is enough to count the visits to each junction. Every worker keeps its own counts.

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
        let mut popular_blocks = 0;
        for depth in path.junctions() {
            let Some(block) = request.prompt.blocks.get(depth - 1) else {
                continue;
            };
            let Some(counter) = self.counters.get_mut(block.hash as usize % COUNTERS) else {
                continue;
            };
            let visits =
                counter.visits * (-((self.requests - counter.as_of) as f32) / window).exp();
            // Another prefix must wear a counter down to take it, so one-off prompts displace nothing.
            (counter.junction, counter.visits) = match counter.junction == block.hash {
                true => (block.hash, visits + 1.0),
                false if visits > 1.0 => (counter.junction, visits - 1.0),
                false => (block.hash, 1.0),
            };
            counter.as_of = self.requests;
            if counter.junction == block.hash && counter.visits >= threshold {
                popular_blocks = depth;
            }
        }
        request.tokens_in(popular_blocks)
    }
}
