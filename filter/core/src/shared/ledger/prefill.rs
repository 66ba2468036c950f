//! Estimates how much prefill a replica has queued, and how much more it should be sent.
//!
//! Engines prefill in order of arrival, so the work is a queue: `booked` tokens have joined it and
//! `done` tokens have left. Between replies, `done` advances at the learned rate. A first token
//! proves that the queue has reached that request's position, which corrects the estimate and gives
//! a sample of the rate.

use bytemuck::{Pod, Zeroable};

use super::load::Load;
use super::peak::Peak;
use super::speed::{PoolRate, Speed, weight};
use crate::model::Time;

/// Decoding a token takes about as long as prefilling this many, on any hardware.
pub(crate) const DECODE_TOKEN_COST: f64 = 200.0;
/// The weight of a sample from an unstreamed reply, which is only a guess.
const WHOLE_REPLY_WEIGHT: f64 = 0.25;
/// A transfer that takes less than this share of its request's prefill does not spoil the sample.
const NEGLIGIBLE_TRANSFER: f64 = 0.1;
/// This share of the awaited prefill stays in the backlog, however overdue it is.
const OVERDUE_SHARE: f64 = 0.02;
/// The late-binding window holds at least a step of this many tokens.
const STEP_TOKENS: f64 = 2048.0;
/// The next request is sent when this share of a typical request is left, as a margin for error.
const LEAD: f64 = 0.03;
/// It is also sent this much earlier for the way to the engine, beside the time that grants take.
const SEND_SECONDS: f64 = 0.004;
/// An engine that is ahead of the estimate runs dry, so the window holds this multiple of that error.
const ERROR_GAIN: f64 = 3.0;
/// This share of a long wait is put down to the learned speed, and not counted as an error.
const RATE_TOLERANCE: f64 = 0.1;
/// Requests that overtake each other show uneven delays, so the window lasts this multiple of their lead.
const OVERTAKING_GAIN: f64 = 2.0;
/// A request that fills this share of a step is worth a step of its own, which ends sooner.
const OWN_STEP_SHARE: f64 = 1.0 / 3.0;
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
    pub speed: Speed,
    last_weight: f64,
    /// The last sample, if it was left out.
    skipped: Sample,
    /// The highest speed that any single request has seen, and the size of a typical request.
    solo_rate: f64,
    typical_tokens: f64,
    /// The shortest time that any request has taken, and that request's size.
    quickest_seconds: f64,
    quickest_tokens: f64,
    /// How much sooner than predicted first tokens come, in tokens. Uneven delays raise it.
    error: Peak,
    /// The seconds by which a request was sent before another that overtook it.
    lost_lead: Peak,
    /// When the request at `proved` joined.
    proved_joined: Time,
}

/// The work that a first token has proved, its time, and the cached tokens that were counted on.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Sample {
    tokens: f64,
    seconds: f64,
    assumed: f64,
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

impl PrefillEstimator {
    /// Tokens a second.
    pub fn rate(&self, pool: PoolRate, now: Time) -> f64 {
        self.speed.rate(pool, now)
    }

    /// The tokens ahead of a new request. `awaited` tokens belong to streams without a first token.
    pub fn backlog(&self, rate: f64, awaited: u64, now: Time) -> f64 {
        let drained = self.booked - self.done - rate * now.seconds_since(self.as_of);
        drained.max(self.least_backlog(awaited))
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
    /// The shim takes a `round_trip` of so many seconds to fill it.
    pub fn headroom(&self, rate: f64, load: Load, round_trip: f64, now: Time) -> (f64, f64) {
        let awaited = load.awaited_tokens;
        if !self.speed.is_measured() && awaited == 0 {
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
        let step = STEP_TOKENS.max(OVERHEAD_GAIN * overhead);
        // Small requests must fill a step between them, while a large one fills several alone.
        let batch = match self.typical_tokens < OWN_STEP_SHARE * step {
            true => step - self.typical_tokens,
            false => 1.0,
        };
        let decoding = (DECODING_GAIN * (load.requests as f64 - SMALL_BATCH)).min(STEP_TOKENS);
        let window = batch.max(decoding)
            + (LEAD + OVERLAP_GAIN * overlap) * self.typical_tokens
            + (SEND_SECONDS + round_trip + OVERTAKING_GAIN * self.lost_lead.at(now)) * rate
            + ERROR_GAIN * self.error.at(now);
        (
            window - self.backlog(rate, awaited, now),
            window - self.least_backlog(awaited),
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
        self.record_unevenness(place, pool, now);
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
        let rate = self.rate(pool, now);
        // Of one step's first tokens, the first has all the time. The others alone would overstate the speed.
        let is_same_step = self.proved_at >= place.joined && 2.0 * seconds * rate < tokens;
        let skipped = std::mem::take(&mut self.skipped);
        let earlier = if is_same_step {
            skipped
        } else {
            Sample::default()
        };
        let (tokens, seconds) = (earlier.tokens + tokens, earlier.seconds + seconds);
        let (spent, assumed) = (seconds * rate, earlier.assumed.max(assumed as f64));
        if place.awaits_transfer || self.speed.suspects_miss(tokens, spent, assumed) {
            self.skipped = Sample {
                tokens,
                seconds,
                assumed,
            };
        } else {
            self.last_weight = weight(tokens.max(spent)).max(least_weight);
            self.speed.add(tokens, seconds, self.last_weight, now);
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
            // The replies that ended meanwhile understate that when load rises, and the new requests overstate it.
            let sent = place.ahead + place.tokens + self.booked - place.position;
            let prefilled = sent.midpoint(self.answered - place.answered);
            let work = prefilled + DECODE_TOKEN_COST * f64::from(output_tokens);
            let elapsed = now.seconds_since(place.joined);
            let spent = elapsed * self.rate(pool, now);
            if self.speed.suspects_miss(work, spent, assumed as f64) {
                return;
            }
            let seconds = elapsed * place.tokens / work.max(1.0);
            self.speed.add(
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
        self.speed = Speed::default();
        (self.solo_rate, self.quickest_seconds, self.quickest_tokens) = (0.0, 0.0, 0.0);
    }

    /// Caps the backlog at `tokens`.
    pub fn shorten_to(&mut self, tokens: u64, pool: PoolRate, now: Time) {
        self.advance(pool, now);
        self.done = self.done.max(self.booked - tokens as f64);
    }

    /// Compares the first token of the request at `place` with the queue's order and its prediction.
    fn record_unevenness(&mut self, place: &Place, pool: PoolRate, now: Time) {
        // The last step of the work ahead may have been done beside an earlier request's.
        let least = (place.ahead - STEP_TOKENS).max(0.0) + place.tokens;
        let tolerance = RATE_TOLERANCE * (place.ahead + place.tokens - 2.0 * STEP_TOKENS).max(0.0);
        let worked = self.rate(pool, now) * now.seconds_since(place.joined);
        self.error.add((least - tolerance - worked).max(0.0), now);
        if place.position < self.proved {
            // The first tokens of one step come in any order, but hardly apart.
            let lead = self.proved_joined.seconds_since(place.joined);
            self.lost_lead
                .raise_to(lead.min(now.seconds_since(self.proved_at)), now);
        } else {
            self.proved_joined = place.joined;
        }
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

    /// What stays of the `awaited` tokens, however long they have waited. At an unknown speed, all do.
    fn least_backlog(&self, awaited: u64) -> f64 {
        let share = if self.speed.is_measured() {
            OVERDUE_SHARE
        } else {
            1.0
        };
        share * awaited as f64
    }

    /// Only first tokens can show the delay, so an engine that streams nothing is not probed.
    fn is_probing(&self) -> bool {
        self.proved > 0.0 && self.answered % PROBE_PERIOD < PROBE_REQUESTS * self.typical_tokens
    }

    fn advance(&mut self, pool: PoolRate, now: Time) {
        (self.done, self.as_of) = (self.done(pool, now), now);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Runs `count` steps of so many warm `requests` of 500 tokens, at a true `rate`. Returns the learned one.
    fn run(queue: &mut PrefillEstimator, count: usize, requests: usize, rate: f64) -> f64 {
        let (pool, mut now) = (PoolRate::default(), queue.as_of);
        for _ in 0..count {
            now = now + Duration::from_secs(1);
            let places = Vec::from_iter((0..requests).map(|_| queue.join(500, pool, now)));
            now = now + Duration::from_secs_f64(500.0 * requests as f64 / rate);
            for (left, place) in (0..requests as u64).rev().zip(&places) {
                queue.first_token(place, 500 * left, 20_000 * (left + 1), pool, now);
            }
        }
        queue.rate(pool, now)
    }

    #[test]
    fn warm_requests_show_the_speed_of_a_slow_engine_however_many_share_a_step() {
        for (requests, rate) in [(1, 500.0), (4, 500.0), (4, 3000.0), (8, 3000.0)] {
            let learned = run(&mut PrefillEstimator::default(), 40, requests, rate);
            assert!(
                (0.8..2.0).contains(&(learned / rate)),
                "{learned} for {requests} at {rate}"
            );
        }
    }

    #[test]
    fn a_few_late_replies_are_cache_misses_and_many_are_slowness() {
        let queue = &mut PrefillEstimator::default();
        run(queue, 40, 1, 10_000.0);
        assert_eq!(run(queue, 4, 1, 500.0), 10_000.0);
        let learned = run(queue, 60, 1, 500.0);
        assert!(learned < 1000.0, "{learned}");
    }
}
