//! A model of llm-d's default scoring. The highest sum wins, and ties are broken at random:
//!
//! ```text
//! 3 × the share of the prompt that the replica was sent before
//! 2 × its place between the longest queue and the shortest
//! 2 × the share of its cache that is free
//! ```

use std::num::NonZeroU32;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_fleet::engine::{EngineConfig, PrefixCache, Prompt};

use crate::dispatcher::{Call, Decision, Destination, Dispatcher};
use crate::fleet::Fleet;

const PREFIX_WEIGHT: f64 = 3.0;
const QUEUE_WEIGHT: f64 = 2.0;
const CACHE_WEIGHT: f64 = 2.0;
const BLOCK_TOKENS: NonZeroU32 = NonZeroU32::new(64).unwrap();
const SCRAPE_INTERVAL: Duration = Duration::from_millis(50);

pub struct LlmD {
    pods: Vec<Pod>,
    next_scrape: Duration,
    rng: Rng,
    decisions: Vec<Decision>,
}

struct Pod {
    /// The prompts that it was sent, in an LRU cache as large as the engine's.
    sent: PrefixCache,
    waiting: f64,
    cache_usage: f64,
}

impl LlmD {
    pub fn new(engines: &[EngineConfig]) -> Self {
        let pod = |engine: &EngineConfig| Pod {
            sent: PrefixCache::new((engine.cache_tokens / BLOCK_TOKENS) as usize),
            waiting: 0.0,
            cache_usage: 0.0,
        };
        Self {
            pods: engines.iter().map(pod).collect(),
            next_scrape: Duration::ZERO,
            rng: Rng::seed_from_u64(1),
            decisions: Vec::new(),
        }
    }
}

impl Dispatcher for LlmD {
    fn arrive(&mut self, _: Duration, index: usize, call: &Call, _: &Fleet) {
        let prompt = Prompt::from_segments(call.request.runs(), BLOCK_TOKENS);
        let queues = || self.pods.iter().map(|pod| pod.waiting);
        let (shortest, longest) = (
            queues().fold(f64::MAX, f64::min),
            queues().fold(0.0, f64::max),
        );
        let score = |pod: &Pod| {
            let matched = pod.sent.held(&prompt) as f64 / prompt.blocks().len().max(1) as f64;
            let queue = if longest > shortest {
                (longest - pod.waiting) / (longest - shortest)
            } else {
                1.0
            };
            PREFIX_WEIGHT * matched + QUEUE_WEIGHT * queue + CACHE_WEIGHT * (1.0 - pod.cache_usage)
        };
        let scored = self
            .pods
            .iter()
            .enumerate()
            .map(|(replica, pod)| (score(pod), self.rng.random::<u32>(), replica));
        let (.., replica) = scored
            .max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))
            .expect("a fleet has replicas");
        self.pods[replica].sent.store(&prompt);
        let destination = Destination {
            replica,
            prefiller: None,
        };
        self.decisions.push((index, Ok(destination)));
    }

    fn next_deadline(&self) -> Duration {
        self.next_scrape
    }

    fn advance(&mut self, now: Duration, fleet: &Fleet) -> Vec<Decision> {
        if self.next_scrape <= now {
            self.next_scrape = now + SCRAPE_INTERVAL;
            for (replica, pod) in self.pods.iter_mut().enumerate() {
                let load = fleet.load(replica);
                (pod.waiting, pod.cache_usage) = (load.stats.waiting as f64, load.cache_usage);
            }
        }
        std::mem::take(&mut self.decisions)
    }
}
