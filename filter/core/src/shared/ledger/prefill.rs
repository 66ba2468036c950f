//! How much prefill a replica has ahead of it, and how fast it works that off.
//!
//! Engines prefill in order of arrival, so the work is a line: `booked` tokens have joined it and
//! `done` have left. Between replies `done` advances at the learned rate. A first token proves that
//! the line has moved to that request's position, which corrects the estimate and teaches the rate.

use bytemuck::{Pod, Zeroable};

use super::page::Tally;
use crate::model::Time;

/// Tokens a second, assumed until any replica of the pool has been measured.
const DEFAULT_RATE: f64 = 10_000.0;
/// The pool's rate counts as this many tokens of evidence about each replica.
const PRIOR_TOKENS: f64 = 4096.0;
/// Evidence fades as about this many newer tokens come in.
const MEMORY_TOKENS: f64 = 131_072.0;
/// It also fades with time, so that a replica that was once slow gets another chance.
const MEMORY_SECONDS: f64 = 60.0;
/// Below this size a sample measures an engine's step and the network more than its speed.
const SMALL_SAMPLE_TOKENS: f64 = 1024.0;
/// Rates within this factor of the pool's are noise, and must not decide between equal replicas.
const SAME_SPEED: f64 = 1.25;
/// Decoding a token takes about as long as prefilling this many, on any hardware.
const DECODE_TOKEN_COST: f64 = 200.0;
/// What an unstreamed reply teaches is a guess, so first tokens outweigh it.
const WHOLE_REPLY_WEIGHT: f64 = 0.25;
/// A reply that takes this many times as long as expected, and a step more, may have missed the cache.
const LATE: f64 = 4.0;
/// The part of the awaited prefill that counts as ahead however late it is.
const OVERDUE_SHARE: f64 = 0.02;
/// The late-binding window holds at least a step of this many tokens.
const STEP_TOKENS: f64 = 2048.0;
/// The next request is sent when this share of a typical one is left, to cover errors of the estimate…
const LEAD: f64 = 0.03;
/// …and this much sooner, to cover the shim's timer, the grant and the request's way there.
const GRANT_SECONDS: f64 = 0.004;
/// It also holds at least this many times an engine's fixed delay, so that its steps stay full.
const OVERHEAD_GAIN: f64 = 9.0;
/// The more requests decode in a step, the more a half-empty one costs the prefill. So the window
/// holds this many tokens for each beyond a small batch, up to a step.
const DECODING_GAIN: f64 = 16.0;
const SMALL_BATCH: f64 = 32.0;
/// A wide window hides how quick an engine can be, and so would stay wide. For the first
/// `PROBE_REQUESTS` in every `PROBE_PERIOD` tokens, the fixed delay is left out, to be measured again.
const PROBE_REQUESTS: f64 = 32.0;
const PROBE_PERIOD: f64 = 2e6;
/// The window is this many times what an engine was seen to overlap, so that it can show more.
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
    evidence: Evidence,
    last_weight: f64,
    /// The best speed that any one request has seen, and the size of a typical one.
    solo_rate: f64,
    typical_tokens: f64,
    /// The shortest time that any request has taken, and its size.
    quickest_seconds: f64,
    quickest_tokens: f64,
}

/// Tokens prefilled and the seconds that they took.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Evidence {
    tokens: f64,
    seconds: f64,
    as_of: Time,
}

/// A request's place in the line.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    tokens: f64,
    /// `booked` with this request counted.
    position: f64,
    /// The backlog when it joined.
    ahead: f64,
    /// `answered` when it joined.
    answered: f64,
    joined: Time,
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
    pub fn of<'a>(paces: impl Iterator<Item = &'a PrefillEstimator>) -> Self {
        let measured = paces
            .map(|pace| pace.evidence)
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

impl Evidence {
    /// The measured rate, drawn towards `prior` as if that were `prior_tokens` more evidence.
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
        let rate = self.evidence.faded(now).rate(pool, PRIOR_TOKENS);
        if (pool / SAME_SPEED..pool * SAME_SPEED).contains(&rate) {
            pool
        } else {
            rate
        }
    }

    /// The tokens ahead of a new request, given those whose first token is still `awaited`.
    pub fn backlog(&self, rate: f64, awaited: u64, now: Time) -> f64 {
        let drained = self.booked - self.done - rate * now.seconds_since(self.as_of);
        drained.max(awaited as f64 * OVERDUE_SHARE)
    }

    /// What even its quickest answer spent on other things than prefill, in seconds.
    pub fn delay(&self, rate: f64) -> f64 {
        (self.quickest_seconds - self.quickest_tokens / rate).max(0.0)
    }

    /// The room in the late-binding window now, and the most that time alone can make it.
    pub fn headroom(&self, rate: f64, load: Tally, now: Time) -> (f64, f64) {
        let awaited = load.awaited_tokens;
        if self.evidence.tokens == 0.0 && awaited == 0 {
            // Nothing has shown how fast this engine is, and nothing is about to.
            return (f64::MAX, f64::MAX);
        }
        // An engine that is faster in all than for any one request batches them, or has several
        // ranks. It needs that many at once.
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
        }
    }

    /// The request at `place` got its first token, and `awaited` tokens of others have not.
    /// It and they were `assumed` to have so many more cached.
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
            // It stood in line throughout, so the engine was never idle since the last proof. One
            // step yields several first tokens, and their samples are right only if weighed alike.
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
        if !is_cache_miss(tokens, spent, assumed) {
            self.last_weight = weight(tokens.max(spent)).max(least_weight);
            self.evidence.add(tokens, seconds, self.last_weight, now);
            self.time_alone(place, place.tokens, now);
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
            self.evidence.add(
                place.tokens,
                seconds,
                WHOLE_REPLY_WEIGHT * weight(work),
                now,
            );
            self.time_alone(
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
        // Or the next first token would credit the engine with work that it skipped.
        self.proved += ahead_of(self.proved).min(unworked);
    }

    /// Goes back to the pool's speed.
    pub fn forget_speed(&mut self) {
        self.evidence = Evidence::default();
        (self.solo_rate, self.quickest_seconds, self.quickest_tokens) = (0.0, 0.0, 0.0);
    }

    /// The requests that have shown no output hold only so many tokens.
    pub fn shorten_to(&mut self, tokens: u64, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        self.done = self.done.max(self.booked - tokens as f64);
    }

    /// The request at `place` took until now for `work` of its own.
    fn time_alone(&mut self, place: &Place, work: f64, now: Time) {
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
        let worked = self.rate(pool, now) * now.seconds_since(self.as_of);
        self.done = (self.done + worked).min(self.booked);
        self.as_of = now;
    }
}

/// Whether work that was `expected`, but took the time of `spent` tokens, is better explained by
/// the loss of the `assumed` cache than by a slow engine.
fn is_cache_miss(expected: f64, spent: f64, assumed: u64) -> bool {
    let bound = |tokens: f64| LATE * tokens + STEP_TOKENS;
    spent > bound(expected) && spent <= bound(expected + assumed as f64)
}

/// How far a sample of this many tokens is believed.
fn weight(tokens: f64) -> f64 {
    tokens / (tokens + SMALL_SAMPLE_TOKENS)
}
