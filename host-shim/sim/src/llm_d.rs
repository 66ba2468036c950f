//! A model of the profile that llm-d recommends, its "optimized baseline".
//!
//! A replica's load is the uncached tokens that it was sent and has not yet begun to answer. The
//! affinity filter keeps the replicas that were sent most of the prompt before, unless they are far
//! behind the others. Among those kept, the least load with this request's own wins.
//!
//! Its index is as large as the host tier, if there is one. With its `p2p-source-producer`, the
//! winner pulls from the replica with the longest match.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Duration;

use warmpath_fleet::engine::{Engine, EngineConfig, PrefixCache, Prompt};
use warmpath_loadgen::Tokens;

use crate::dispatcher::{Call, Decision, Destination, Dispatcher};
use crate::fleet::Fleet;

const BLOCK_TOKENS: NonZeroU32 = NonZeroU32::new(64).unwrap();
/// llm-d's `affinityThreshold`: the share of a prompt's blocks that makes a replica sticky.
const AFFINITY_THRESHOLD: f64 = 0.8;
/// llm-d's `maxTTFTPenaltyMs`: how far the sticky replicas may trail the others.
const MAX_PENALTY: Duration = Duration::from_secs(18);
/// llm-d's `queueThresholdTokens`: all loads above this score alike.
const MAX_LOAD: u64 = 4 << 20;
/// llm-d's `minCachedTokenDelta`: the lead that makes a replica a donor.
const MIN_DONOR_LEAD: u64 = 2048;

pub struct LlmD {
    pulls: bool,
    /// By request, until the event loop asks.
    donors: HashMap<usize, usize>,
    pods: Vec<Pod>,
    /// [`MAX_PENALTY`] in tokens of load.
    max_penalty: u64,
    /// The replica and the uncached tokens of each request that counts as load.
    prefilling: HashMap<usize, (usize, u64)>,
    /// Counts the picks, so that replicas that tie take turns.
    picks: usize,
    decisions: Vec<Decision>,
}

struct Pod {
    /// The prompts that it was sent, in an LRU cache as large as the engine's.
    sent: PrefixCache,
    load: u64,
}

struct Candidate {
    replica: usize,
    load: u64,
    uncached: u64,
    is_sticky: bool,
}

impl LlmD {
    pub fn new(engines: &[EngineConfig], pulls: bool) -> Self {
        let pod = |engine: &EngineConfig| Pod {
            sent: PrefixCache::new((engine.memory_tokens() / BLOCK_TOKENS) as usize),
            load: 0,
        };
        let throughputs = engines.iter().filter_map(peak_prefill_throughput);
        let throughput = throughputs.sum::<f64>() / engines.len() as f64;
        Self {
            pulls,
            donors: HashMap::new(),
            pods: engines.iter().map(pod).collect(),
            max_penalty: (throughput * MAX_PENALTY.as_secs_f64()) as u64,
            prefilling: HashMap::new(),
            picks: 0,
            decisions: Vec::new(),
        }
    }

    fn candidates(&self, prompt: &Prompt) -> Vec<Candidate> {
        let candidate = |(replica, pod): (usize, &Pod)| {
            let matched = pod.sent.held(prompt);
            Candidate {
                replica,
                load: pod.load,
                uncached: (prompt.tokens() - matched as u32 * BLOCK_TOKENS.get()).into(),
                is_sticky: matched as f64 / prompt.blocks().len().max(1) as f64
                    >= AFFINITY_THRESHOLD,
            }
        };
        self.pods.iter().enumerate().map(candidate).collect()
    }

    fn filter_by_affinity(&self, candidates: &mut Vec<Candidate>) {
        let least_load = |is_sticky| {
            let group = candidates.iter().filter(|it| it.is_sticky == is_sticky);
            group.map(|it| it.load).min()
        };
        if let Some((sticky, other)) = least_load(true).zip(least_load(false))
            && sticky.saturating_sub(other) <= self.max_penalty
        {
            candidates.retain(|it| it.is_sticky);
        }
    }

    fn release(&mut self, index: usize) {
        if let Some((replica, uncached)) = self.prefilling.remove(&index) {
            self.pods[replica].load -= uncached;
        }
    }
}

/// Tokens a second, calibrated as llm-d advises: from one full chunk on an idle engine.
fn peak_prefill_throughput(config: &EngineConfig) -> Option<f64> {
    let mut engine = Engine::new(*config).ok()?;
    let tokens = config.max_num_batched_tokens.min(config.max_model_len - 1);
    let prompt = Prompt::from_segments([(0, tokens)], config.block_size);
    engine.submit(Duration::ZERO, 0, prompt, 1).ok()?;
    while let Some(deadline) = engine.next_deadline() {
        engine.advance(deadline);
    }
    Some(f64::from(tokens) / engine.poll_event()?.at.as_secs_f64())
}

impl Dispatcher for LlmD {
    fn arrive(&mut self, _: Duration, index: usize, call: &Call, _: &Fleet) {
        let prompt = Prompt::from_segments(call.request.runs(), BLOCK_TOKENS);
        let mut candidates = self.candidates(&prompt);
        let longest = candidates.iter().map(|it| (it.uncached, it.replica)).min();
        self.filter_by_affinity(&mut candidates);
        let cost = |it: &Candidate| (it.load + it.uncached).min(MAX_LOAD);
        let least = candidates.iter().map(cost).min();
        candidates.retain(|it| Some(cost(it)) == least);
        let Candidate {
            replica, uncached, ..
        } = candidates[self.picks % candidates.len()];
        self.picks += 1;
        let donor = longest.filter(|(left, _)| self.pulls && left + MIN_DONOR_LEAD <= uncached);
        self.donors.extend(donor.map(|(_, donor)| (index, donor)));

        self.pods[replica].sent.store(&prompt);
        self.pods[replica].load += uncached;
        self.prefilling.insert(index, (replica, uncached));
        let destination = Destination {
            replica,
            prefiller: None,
        };
        self.decisions.push((index, Ok(destination)));
    }

    fn donor(&mut self, index: usize) -> Option<usize> {
        self.donors.remove(&index)
    }

    fn first_token(&mut self, _: Duration, index: usize) {
        self.release(index);
    }

    fn finish(&mut self, _: Duration, index: usize, _: Option<Tokens>) {
        self.release(index);
    }

    fn next_deadline(&self) -> Duration {
        Duration::MAX
    }

    fn advance(&mut self, _: Duration, _: &Fleet) -> Vec<Decision> {
        std::mem::take(&mut self.decisions)
    }
}
