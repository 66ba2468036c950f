//! Learns how fast a replica prefills, from tokens and the time that they took.

use bytemuck::{Pod, Zeroable};

use crate::model::Time;

/// Tokens a second, assumed until any replica of the pool has been measured.
const DEFAULT_RATE: f64 = 10_000.0;
/// The pool's rate is the prior for each replica, with the weight of this many tokens.
const PRIOR_TOKENS: f64 = 4096.0;
/// Samples fade as about this many newer tokens come in.
const MEMORY_TOKENS: f64 = 131_072.0;
/// Samples also fade with time, so that a replica that was once slow gets another chance.
const MEMORY_SECONDS: f64 = 60.0;
/// Below this size a sample measures an engine's step and the network more than its speed.
const SMALL_SAMPLE_TOKENS: f64 = 1024.0;
/// Rates within this factor of the pool's are noise, and must not decide between equal replicas.
const SAME_SPEED: f64 = 1.25;
/// A reply that takes this many times as long as expected, and so many tokens more, may have missed the cache.
const LATE: f64 = 4.0;
const LATE_TOKENS: f64 = 2048.0;
/// More late replies in a row than this show a slow engine, whatever makes it slow.
const MAX_MISSES: u64 = 8;

/// The speed of a pool's typical replica.
#[derive(Clone, Copy, Debug)]
pub(super) struct PoolRate(f64);

impl Default for PoolRate {
    fn default() -> Self {
        Self(DEFAULT_RATE)
    }
}

impl PoolRate {
    pub fn tokens_per_second(self) -> f64 {
        self.0
    }

    /// The median of the measured replicas, which one outlier cannot move.
    pub fn of(speeds: impl Iterator<Item = Speed>) -> Self {
        let measured = speeds.filter(|seen| seen.tokens > 0.0 && seen.seconds > 0.0);
        // A few small samples can understate a speed, but hardly overstate it.
        let mut rates: Vec<f64> = measured
            .map(|seen| {
                seen.with_prior(DEFAULT_RATE, SMALL_SAMPLE_TOKENS)
                    .max(seen.tokens / seen.seconds)
            })
            .collect();
        if rates.is_empty() {
            return Self::default();
        }
        let middle = rates.len() / 2;
        Self(*rates.select_nth_unstable_by(middle, f64::total_cmp).1)
    }
}

/// Tokens prefilled and the seconds that they took.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Speed {
    tokens: f64,
    seconds: f64,
    as_of: Time,
    /// How many replies in a row have looked like cache misses.
    misses: u64,
}

impl Speed {
    /// Tokens a second.
    pub fn rate(self, PoolRate(pool): PoolRate, now: Time) -> f64 {
        let rate = self.faded(now).with_prior(pool, PRIOR_TOKENS);
        if (pool / SAME_SPEED..pool * SAME_SPEED).contains(&rate) {
            pool
        } else {
            rate
        }
    }

    pub fn is_measured(self) -> bool {
        self.tokens > 0.0
    }

    pub fn add(&mut self, tokens: f64, seconds: f64, weight: f64, now: Time) {
        let kept = MEMORY_TOKENS / (MEMORY_TOKENS + tokens);
        let seen = self.faded(now);
        self.tokens = seen.tokens * kept + tokens * weight;
        self.seconds = seen.seconds * kept + seconds * weight;
        self.as_of = now;
    }

    /// Whether `expected` tokens of work that took the time of `spent` tokens is better explained by
    /// the loss of the `assumed` cache than by a slow engine.
    pub fn suspects_miss(&mut self, expected: f64, spent: f64, assumed: f64) -> bool {
        let bound = |tokens: f64| LATE * tokens + LATE_TOKENS;
        let is_late = spent > bound(expected) && spent <= bound(expected + assumed);
        self.misses = if is_late {
            self.misses.saturating_add(1)
        } else {
            0
        };
        // Against a speed that is only a guess, any reply may look late.
        is_late && self.is_measured() && self.misses <= MAX_MISSES
    }

    /// The measured rate, averaged with `prior_tokens` tokens at the rate `prior`.
    fn with_prior(self, prior: f64, prior_tokens: f64) -> f64 {
        (self.tokens + prior_tokens) / (self.seconds + prior_tokens / prior)
    }

    fn faded(self, now: Time) -> Self {
        let kept = (-now.seconds_since(self.as_of) / MEMORY_SECONDS).exp();
        Self {
            tokens: self.tokens * kept,
            seconds: self.seconds * kept,
            as_of: now,
            ..self
        }
    }
}

/// The weight of a sample of this many tokens.
pub(super) fn weight(tokens: f64) -> f64 {
    tokens / (tokens + SMALL_SAMPLE_TOKENS)
}
