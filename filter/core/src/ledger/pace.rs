//! How much prefill a replica has ahead of it, and how fast it works that off.
//!
//! Engines prefill in order of arrival, so the work is a line: `booked` tokens have joined it and
//! `done` have left. Between replies `done` advances at the learned rate. A first token proves that
//! the line has moved to that request's position, which corrects the estimate and teaches the rate.

use bytemuck::{Pod, Zeroable};

use crate::time::Time;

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
/// The part of the awaited prefill that counts as ahead however late it is.
const OVERDUE_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pace {
    booked: f64,
    done: f64,
    as_of: Time,
    /// The position that the last first token proved, and when.
    proved: f64,
    proved_at: Time,
    /// The tokens of all requests that have shown a first token or a whole reply.
    answered: f64,
    evidence: Evidence,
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
    /// The median of the measured replicas, which one outlier cannot move.
    pub fn of<'a>(paces: impl Iterator<Item = &'a Pace>) -> Self {
        let measured = paces
            .map(|pace| pace.evidence)
            .filter(|seen| seen.tokens > 0.0 && seen.seconds > 0.0);
        let mut rates: Vec<f64> = measured
            .map(|seen| seen.rate(DEFAULT_RATE, SMALL_SAMPLE_TOKENS))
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

    fn faded(self, now: Time) -> Self {
        let kept = (-now.seconds_since(self.as_of) / MEMORY_SECONDS).exp();
        Self {
            tokens: self.tokens * kept,
            seconds: self.seconds * kept,
            as_of: now,
        }
    }
}

impl Pace {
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
    pub fn first_token(&mut self, place: &Place, awaited: u64, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        let since_proof = (place.position - self.proved).max(0.0);
        if self.proved_at >= place.joined {
            // It stood in line throughout, so the engine was never idle since the last proof.
            self.learn(
                since_proof,
                now.seconds_since(self.proved_at),
                1.0,
                pool,
                now,
            );
        } else {
            let tokens = since_proof.min(place.ahead + place.tokens);
            self.learn(tokens, now.seconds_since(place.joined), 1.0, pool, now);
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
            let seconds = now.seconds_since(place.joined) * place.tokens / work.max(1.0);
            self.learn(place.tokens, seconds, WHOLE_REPLY_WEIGHT, pool, now);
        }
    }

    /// The request at `place` ended before its prefill did, as far as is known.
    pub fn leave(&mut self, place: &Place, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        let unworked = (place.position - self.done).clamp(0.0, place.tokens);
        self.done += unworked;
        // Or the next first token would credit the engine with work that it skipped.
        self.proved += (place.position - self.proved).clamp(0.0, unworked);
    }

    /// Nothing is in flight.
    pub fn idle(&mut self) {
        self.done = self.booked;
    }

    fn advance(&mut self, pool: PoolRate, now: Time) {
        let worked = self.rate(pool, now) * now.seconds_since(self.as_of);
        self.done = (self.done + worked).min(self.booked);
        self.as_of = now;
    }

    fn learn(&mut self, tokens: f64, seconds: f64, trust: f64, pool: PoolRate, now: Time) {
        // One engine step yields several first tokens, and the first of them carries all the time.
        let size = tokens.max(seconds * self.rate(pool, now));
        let weight = trust * size / (size + SMALL_SAMPLE_TOKENS);
        let kept = MEMORY_TOKENS / (MEMORY_TOKENS + weight * size / trust);
        let seen = self.evidence.faded(now);
        self.evidence = Evidence {
            tokens: seen.tokens * kept + tokens * weight,
            seconds: seen.seconds * kept + seconds * weight,
            as_of: now,
        };
    }
}
