//! Estimates how much prefill a replica has queued, and how fast it prefills.
//!
//! Engines prefill in order of arrival, so the work is a queue: `booked` tokens have joined it and
//! `done` tokens have left. Between replies, `done` advances at the learned rate. A first token
//! proves that the queue has reached that request's position, which corrects the estimate and gives
//! a sample of the rate.

use bytemuck::{Pod, Zeroable};

use super::load::Load;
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
/// Decoding a token takes about as long as prefilling this many, on any hardware.
pub(crate) const DECODE_TOKEN_COST: f64 = 200.0;
/// The weight of a sample from an unstreamed reply, which is only a guess.
const WHOLE_REPLY_WEIGHT: f64 = 0.25;
/// A reply that takes this many times as long as expected, and a step more, may have missed the cache.
const LATE: f64 = 4.0;
/// A transfer that takes less than this share of its request's prefill does not spoil the sample.
const NEGLIGIBLE_TRANSFER: f64 = 0.1;
/// This share of the awaited prefill stays in the backlog, however overdue it is.
const OVERDUE_SHARE: f64 = 0.02;
/// The late-binding window holds at least a step of this many tokens.
const STEP_TOKENS: f64 = 2048.0;
/// The next request is sent when this share of a typical request is left, as a margin for error.
const LEAD: f64 = 0.03;
/// The next request is also sent this much earlier, to cover the grant and the way to the engine.
const GRANT_SECONDS: f64 = 0.004;
/// The window holds at least this multiple of an engine's fixed delay, so that its steps stay full.
const OVERHEAD_GAIN: f64 = 9.0;
/// The more requests decode in a step, the more a half-empty step costs. So the window holds this
/// many tokens for each request beyond `SMALL_BATCH`, up to one step.
const DECODING_GAIN: f64 = 16.0;
const SMALL_BATCH: f64 = 32.0;
/// A wide window hides how quick an engine can be, and so would stay wide. For the first
/// `PROBE_REQUESTS` requests in every `PROBE_PERIOD` tokens, the window leaves out the fixed delay,
/// so that the delay is measured again.
const PROBE_REQUESTS: f64 = 32.0;
const PROBE_PERIOD: f64 = 2e6;
/// The window is this multiple of the prefill that an engine was seen to run concurrently, so that
/// the engine can show more.
const OVERLAP_GAIN: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PrefillEstimator {
    booked: f64,
    done: f64,
    as_of: Time,
    /// The position that the last first token proved, and when.
    proved: f64,
    proved_at: Time,
    /// The tokens of all requests that have shown a first token or a whole reply.
    answered: f64,
    samples: Samples,
    last_weight: f64,
    /// The highest speed that any single request has seen, and the size of a typical request.
    solo_rate: f64,
    typical_tokens: f64,
    /// The shortest time that any request has taken, and that request's size.
    quickest_seconds: f64,
    quickest_tokens: f64,
}

/// Tokens prefilled and the seconds that they took.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Samples {
    tokens: f64,
    seconds: f64,
    as_of: Time,
}

/// A request's place in the prefill queue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    tokens: f64,
    /// `booked` with this request counted.
    position: f64,
    /// The backlog when the request joined.
    ahead: f64,
    /// `answered` when the request joined.
    answered: f64,
    joined: Time,
    /// Whether the request first waits for cached tokens to reach the GPU, and so says little of
    /// the speed of prefill.
    awaits_transfer: bool,
}

impl Place {
    pub fn position(&self) -> f64 {
        self.position
    }

    /// The same place, for a request whose prefix takes the time of `tokens` to reach the GPU.
    pub fn after_transfer(self, tokens: u32) -> Self {
        Self {
            awaits_transfer: f64::from(tokens) > NEGLIGIBLE_TRANSFER * self.tokens,
            ..self
        }
    }
}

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
    pub fn of<'a>(estimators: impl Iterator<Item = &'a PrefillEstimator>) -> Self {
        let measured = estimators
            .map(|prefill| prefill.samples)
            .filter(|seen| seen.tokens > 0.0 && seen.seconds > 0.0);
        // A few small samples can understate a speed, but hardly overstate it.
        let mut rates: Vec<f64> = measured
            .map(|seen| {
                seen.rate(DEFAULT_RATE, SMALL_SAMPLE_TOKENS)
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

impl Samples {
    /// The measured rate, averaged with `prior_tokens` tokens at the rate `prior`.
    fn rate(self, prior: f64, prior_tokens: f64) -> f64 {
        (self.tokens + prior_tokens) / (self.seconds + prior_tokens / prior)
    }

    fn add(&mut self, tokens: f64, seconds: f64, weight: f64, now: Time) {
        let kept = MEMORY_TOKENS / (MEMORY_TOKENS + tokens);
        let seen = self.faded(now);
        *self = Self {
            tokens: seen.tokens * kept + tokens * weight,
            seconds: seen.seconds * kept + seconds * weight,
            as_of: now,
        };
    }

    fn faded(self, now: Time) -> Self {
        let kept = (-now.seconds_since(self.as_of) / MEMORY_SECONDS).exp();
        Self {
            tokens: self.tokens * kept,
            seconds: self.seconds * kept,
            as_of: now,
        }
    }
}

impl PrefillEstimator {
    /// Tokens a second.
    pub fn rate(&self, PoolRate(pool): PoolRate, now: Time) -> f64 {
        let rate = self.samples.faded(now).rate(pool, PRIOR_TOKENS);
        if (pool / SAME_SPEED..pool * SAME_SPEED).contains(&rate) {
            pool
        } else {
            rate
        }
    }

    pub fn has_samples(&self) -> bool {
        self.samples.tokens > 0.0
    }

    /// The tokens ahead of a new request. `awaited` tokens belong to streams without a first token.
    pub fn backlog(&self, rate: f64, awaited: u64, now: Time) -> f64 {
        let drained = self.booked - self.done - rate * now.seconds_since(self.as_of);
        drained.max(awaited as f64 * OVERDUE_SHARE)
    }

    /// The position that the queue has reached.
    pub fn done(&self, pool: PoolRate, now: Time) -> f64 {
        let worked = self.rate(pool, now) * now.seconds_since(self.as_of);
        (self.done + worked).min(self.booked)
    }

    /// The time that the quickest request spent outside prefill, in seconds.
    pub fn delay(&self, rate: f64) -> f64 {
        (self.quickest_seconds - self.quickest_tokens / rate).max(0.0)
    }

    /// The room in the late-binding window now, and the most that it can grow to without a reply.
    pub fn headroom(&self, rate: f64, load: Load, now: Time) -> (f64, f64) {
        let awaited = load.awaited_tokens;
        if self.samples.tokens == 0.0 && awaited == 0 {
            // The engine's speed is unknown, and no stream is about to measure it.
            return (f64::MAX, f64::MAX);
        }
        // An engine whose total rate exceeds any single request's batches requests, or has several
        // ranks. It needs that many requests at once.
        let overlap = if self.solo_rate > 0.0 {
            (rate / self.solo_rate - 1.0).max(0.0)
        } else {
            0.0
        };
        let overhead = match self.is_probing() {
            true => 0.0,
            false => rate * self.delay(rate),
        };
        // Small requests must fill a step between them, while a large one fills several alone.
        let batch = (STEP_TOKENS.max(OVERHEAD_GAIN * overhead) - self.typical_tokens).max(1.0);
        let decoding = (DECODING_GAIN * (load.requests as f64 - SMALL_BATCH)).min(STEP_TOKENS);
        let window = batch.max(decoding)
            + (LEAD + OVERLAP_GAIN * overlap) * self.typical_tokens
            + GRANT_SECONDS * rate;
        (
            window - self.backlog(rate, awaited, now),
            window - awaited as f64 * OVERDUE_SHARE,
        )
    }

    pub fn join(&mut self, tokens: u32, pool: PoolRate, now: Time) -> Place {
        self.advance(pool, now);
        let ahead = self.booked - self.done;
        self.booked += f64::from(tokens);
        Place {
            tokens: f64::from(tokens),
            position: self.booked,
            ahead,
            answered: self.answered,
            joined: now,
            awaits_transfer: false,
        }
    }

    /// The request at `place` got its first token. Other requests with `awaited` uncached tokens
    /// have not. Together, all of them were `assumed` to have this many more tokens cached.
    pub fn first_token(
        &mut self,
        place: &Place,
        awaited: u64,
        assumed: u64,
        pool: PoolRate,
        now: Time,
    ) {
        self.advance(pool, now);
        let since_proof = (place.position - self.proved).max(0.0);
        let (tokens, seconds, least_weight) = if self.proved_at >= place.joined {
            // The request was queued throughout, so the engine was never idle since the last proof.
            // One step yields several first tokens, whose samples must have equal weight.
            (
                since_proof,
                now.seconds_since(self.proved_at),
                self.last_weight,
            )
        } else {
            (
                since_proof.min(place.ahead + place.tokens),
                now.seconds_since(place.joined),
                0.0,
            )
        };
        let spent = seconds * self.rate(pool, now);
        if !place.awaits_transfer && !is_cache_miss(tokens, spent, assumed) {
            self.last_weight = weight(tokens.max(spent)).max(least_weight);
            self.samples.add(tokens, seconds, self.last_weight, now);
            self.record_latency(place, place.tokens, now);
        }
        self.proved = self.proved.max(place.position);
        self.proved_at = now;
        self.answered += place.tokens;
        self.done = self
            .done
            .max(place.position)
            .min(self.booked - awaited as f64);
    }

    /// The request at `place` got its whole reply, with no sign of when its prefill ended.
    pub fn whole_reply(
        &mut self,
        place: &Place,
        output_tokens: Option<u32>,
        assumed: u64,
        pool: PoolRate,
        now: Time,
    ) {
        self.advance(pool, now);
        self.done = self.done.max(place.position);
        self.answered += place.tokens;
        if let Some(output_tokens) = output_tokens {
            // While it ran, the engine also prefilled for others, which stalled its decoding.
            let work =
                self.answered - place.answered + DECODE_TOKEN_COST * f64::from(output_tokens);
            let elapsed = now.seconds_since(place.joined);
            if is_cache_miss(work, elapsed * self.rate(pool, now), assumed) {
                return;
            }
            let seconds = elapsed * place.tokens / work.max(1.0);
            self.samples.add(
                place.tokens,
                seconds,
                WHOLE_REPLY_WEIGHT * weight(work),
                now,
            );
            self.record_latency(
                place,
                place.tokens + DECODE_TOKEN_COST * f64::from(output_tokens),
                now,
            );
        }
    }

    /// The request at `place` ended before its prefill did, as far as is known.
    pub fn leave(&mut self, place: &Place, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        // Not `clamp`, which panics if a bound is NaN.
        let ahead_of = |mark: f64| (place.position - mark).max(0.0);
        let unworked = ahead_of(self.done).min(place.tokens);
        self.done += unworked;
        // Otherwise the next first token would credit the engine with work that it skipped.
        self.proved += ahead_of(self.proved).min(unworked);
    }

    /// Falls back to the pool's speed.
    pub fn forget_speed(&mut self) {
        self.samples = Samples::default();
        (self.solo_rate, self.quickest_seconds, self.quickest_tokens) = (0.0, 0.0, 0.0);
    }

    /// Caps the backlog at `tokens`.
    pub fn shorten_to(&mut self, tokens: u64, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        self.done = self.done.max(self.booked - tokens as f64);
    }

    /// The request at `place`, whose own `work` was this many tokens, took until now.
    fn record_latency(&mut self, place: &Place, work: f64, now: Time) {
        let seconds = now.seconds_since(place.joined).max(1e-6);
        self.solo_rate = self.solo_rate.max(work / seconds);

        if seconds < self.quickest_seconds || self.quickest_seconds == 0.0 {
            (self.quickest_seconds, self.quickest_tokens) = (seconds, work);
        }
        let weight = if self.typical_tokens > 0.0 { 0.1 } else { 1.0 };
        self.typical_tokens += weight * (work - self.typical_tokens);
    }

    /// Only first tokens can show the delay, so an engine that streams nothing is not probed.
    fn is_probing(&self) -> bool {
        self.proved > 0.0 && self.answered % PROBE_PERIOD < PROBE_REQUESTS * self.typical_tokens
    }

    fn advance(&mut self, pool: PoolRate, now: Time) {
        (self.done, self.as_of) = (self.done(pool, now), now);
    }
}

/// Whether `expected` tokens of work that took the time of `spent` tokens is better explained by
/// the loss of the `assumed` cache than by a slow engine.
fn is_cache_miss(expected: f64, spent: f64, assumed: u64) -> bool {
    let bound = |tokens: f64| LATE * tokens + STEP_TOKENS;
    spent > bound(expected) && spent <= bound(expected + assumed as f64)
}

/// The weight of a sample of this many tokens.
fn weight(tokens: f64) -> f64 {
    tokens / (tokens + SMALL_SAMPLE_TOKENS)
}
