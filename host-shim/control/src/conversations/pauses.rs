//! Learns how long conversations pause between turns, and from that how long to wait for one.
//!
//! Keeping a token costs its share of the cache for as long as it is idle. If its conversation
//! returns in time, keeping it has saved a prefill. When a cache is the bottleneck, both are time
//! in which a replica serves nobody else: a prefill of the whole cache costs as much as leaving
//! the whole cache idle for as long. So a return is worth the *refill time*, and the best time to
//! live is the one that earns most over the pauses seen.

use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::model::messages::Fingerprint;

/// Pauses are counted in buckets that grow by a fifth, from 10 ms to over half an hour.
const BUCKETS: usize = 72;
const SHORTEST_SECONDS: f64 = 0.01;
const BUCKETS_PER_DOUBLING: f64 = 4.0;
/// No conversation is kept unless that earns this share of what it would if all returned at once.
const MIN_GAIN: f64 = 0.1;
/// The most conversations whose return is awaited.
const MAX_OPEN: usize = 1 << 18;

/// All amounts are in tokens, since a long conversation matters more than a short one.
#[derive(Debug)]
pub struct Pauses {
    /// When each idle conversation's last turn ended, and its length, by the last sample of its prompt.
    open: HashMap<u64, (Time, u32)>,
    /// By the length of the pause.
    returned: [f64; BUCKETS],
    never_returned: f64,
}

impl Default for Pauses {
    fn default() -> Self {
        Self {
            open: HashMap::new(),
            returned: [0.0; BUCKETS],
            never_returned: 0.0,
        }
    }
}

impl Pauses {
    /// The turn with this prompt has ended.
    pub fn start(&mut self, prompt: &Fingerprint, at: Time) {
        if let Some(last) = prompt.samples.last().filter(|_| self.open.len() < MAX_OPEN) {
            self.open.insert(*last, (at, prompt.tokens));
        }
    }

    /// A turn has arrived. If it continues an idle conversation, that one's pause is over.
    pub fn end(&mut self, prompt: &Fingerprint, at: Time) {
        let mut samples = prompt.samples.iter().rev();
        if let Some((since, tokens)) = samples.find_map(|sample| self.open.remove(sample)) {
            self.count_return(at.since(since), tokens);
        }
    }

    pub fn count_return(&mut self, pause: Duration, tokens: u32) {
        self.returned[bucket_of(pause)] += f64::from(tokens);
    }

    pub fn count_no_return(&mut self, tokens: u64) {
        self.never_returned += tokens as f64;
    }

    /// Counts the conversations that have been idle for a `lifetime` as ended, and lets the oldest
    /// pauses fade so that at most `memory_tokens` count.
    pub fn forget(&mut self, lifetime: Duration, memory_tokens: f64, now: Time) {
        let ended = self
            .open
            .extract_if(|_, (since, _)| now.since(*since) >= lifetime);
        self.never_returned += ended.map(|(_, (_, tokens))| f64::from(tokens)).sum::<f64>();
        let total = self.never_returned + self.returned.iter().sum::<f64>();
        if total > memory_tokens {
            let all = self.returned.iter_mut().chain([&mut self.never_returned]);
            all.for_each(|tokens| *tokens *= memory_tokens / total);
        }
    }

    /// The time to live that earns most, if any earns enough.
    pub fn best_ttl(&self, refill: Duration, now: Time) -> Option<Duration> {
        // A pause that has not ended yet has cost what it has cost so far.
        let mut open = [0.0; BUCKETS];
        for (since, tokens) in self.open.values() {
            open[bucket_of(now.since(*since))] += f64::from(*tokens);
        }
        let refill = refill.as_secs_f64();
        let mut idle = self.never_returned + self.returned.iter().chain(&open).sum::<f64>();
        let (mut best_gain, mut best) = (MIN_GAIN * refill * idle, None);
        let (mut gain, mut start) = (0.0, 0.0);
        for (bucket, (returned, open)) in self.returned.iter().zip(open).enumerate() {
            let (end, leaving) = (end_of(bucket), returned + open);
            gain += returned * refill - (idle - leaving / 2.0) * (end - start);
            if gain > best_gain && *returned > 0.0 {
                (best_gain, best) = (gain, Some(end));
            }
            (idle, start) = (idle - leaving, end);
        }
        best.map(Duration::from_secs_f64)
    }
}

fn bucket_of(pause: Duration) -> usize {
    let doublings = (pause.as_secs_f64() / SHORTEST_SECONDS).log2();
    ((doublings * BUCKETS_PER_DOUBLING).ceil() as usize).min(BUCKETS - 1)
}

/// In seconds.
fn end_of(bucket: usize) -> f64 {
    SHORTEST_SECONDS * (bucket as f64 / BUCKETS_PER_DOUBLING).exp2()
}
