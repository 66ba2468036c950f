//! Measures how much work interactive requests bring.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::messages::ReplySample;

use super::steps::StepCosts;

/// The two times over which the sums fade, in seconds. The short one only detects a surge.
const RECENT_SECONDS: f64 = 10.0;
const USUAL_SECONDS: f64 = 120.0;
/// A rise by this many standard deviations is a surge, and no chance.
const SURGE_DEVIATIONS: f64 = 3.5;
/// Interactive traffic is over after a silence of this many times its longest recent gap, within
/// the two limits.
const SILENT_GAPS: u32 = 4;
const MIN_SILENCE: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(300);
/// The share of the longest gap that is still remembered after another request.
const GAP_MEMORY: f64 = 0.9;
/// A request that came another way is taken to last this many seconds.
const OUTSIDE_SECONDS: f64 = 10.0;

/// The work that interactive requests bring to a group of replicas.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// How many replicas their prefill would keep busy.
    pub prefill: f64,
    /// The same for their decoding, without the fixed part of each step.
    pub decode: f64,
    /// The mean prefill of one request, in seconds.
    pub mean_prefill: f64,
    /// The mean of what is left of a prefill when another request finds it under way.
    pub residual_prefill: f64,
    /// What the mean prefill gains each time that the caches keep prompts for half as long. Prefixes
    /// are taken to be as popular as Zipf's law says, so that each halving loses as many hits.
    pub miss_per_halving: f64,
    /// Requests a second.
    pub rate: f64,
    /// The relative error of `prefill` and `decode`.
    pub error: f64,
}

impl Load {
    /// The load if the caches are smaller by this `factor`.
    pub fn with_less_cache(self, factor: f64) -> Self {
        let missed = self.miss_per_halving * factor.log2().max(0.0);
        Self {
            prefill: self.prefill + missed * self.rate,
            mean_prefill: self.mean_prefill + missed,
            ..self
        }
    }

    /// The load that is so many standard deviations higher.
    pub fn raised(self, deviations: f64) -> Self {
        let factor = 1.0 + deviations * self.error;
        Self {
            prefill: self.prefill * factor,
            decode: self.decode * factor,
            ..self
        }
    }
}

/// The interactive requests that run at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct InFlight {
    /// Whether any has been there for so long that it is no error of counting.
    pub has_lasted: bool,
    pub own: f64,
    /// Those of other proxies, and those that came through none.
    pub outside: f64,
    /// How many replicas their decoding keeps busy.
    pub decode: f64,
}

#[derive(Debug, Default)]
pub struct Demand {
    recent: Sums,
    usual: Sums,
    as_of: Time,
    seen_at: Option<Time>,
    longest_gap: Duration,
}

/// Sums that fade with time.
#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    seconds: f64,
    requests: f64,
    uncached_tokens: f64,
    /// The uncached tokens of the replies that were sampled, and their squares.
    sampled_tokens: f64,
    sampled_squares: f64,
    /// How many those are, and their hits in the older half of a cache.
    samples: f64,
    old_cached_tokens: f64,
    /// For how long the requests in flight were watched, and the integrals over that time.
    watched_seconds: f64,
    own: f64,
    outside: f64,
    decode: f64,
}

impl Sums {
    fn fade(&mut self, elapsed: f64, memory: f64) {
        let kept = (-elapsed / memory).exp();
        for sum in [
            &mut self.seconds,
            &mut self.requests,
            &mut self.uncached_tokens,
            &mut self.sampled_tokens,
            &mut self.sampled_squares,
            &mut self.samples,
            &mut self.old_cached_tokens,
            &mut self.watched_seconds,
            &mut self.own,
            &mut self.outside,
            &mut self.decode,
        ] {
            *sum *= kept;
        }
        self.seconds += memory * (1.0 - kept);
    }

    /// A second at least, or the first request would look like a flood.
    fn per_second(&self, sum: f64) -> f64 {
        sum / self.seconds.max(1.0)
    }
}

impl Demand {
    /// Whether there is no interactive traffic.
    pub fn is_absent(&self, now: Time) -> bool {
        let silence = (self.longest_gap * SILENT_GAPS).clamp(MIN_SILENCE, MAX_SILENCE);
        self.seen_at.is_none_or(|at| now.since(at) > silence)
    }

    /// Interactive requests were sent to a replica.
    pub fn arrived(&mut self, requests: u64, uncached_tokens: u64, now: Time) {
        let gap = self.seen_at.map(|at| now.since(at));
        let gap = gap.filter(|gap| *gap <= MAX_SILENCE).unwrap_or_default();
        self.see(now);
        self.fade(now);
        self.longest_gap = gap.max(self.longest_gap.mul_f64(GAP_MEMORY));
        self.add(|sums| {
            sums.requests += requests as f64;
            sums.uncached_tokens += uncached_tokens as f64;
        });
        let expected = self.usual.per_second(self.usual.requests) * self.recent.seconds;
        // A sum that fades has half the variance of a plain count.
        let deviation = (expected / 2.0).sqrt().max(1.0);
        if self.recent.requests > expected + SURGE_DEVIATIONS * deviation {
            self.usual = self.recent;
        }
    }

    /// An interactive reply has ended. What it had to prefill only because of batch work is no demand.
    pub fn replied(&mut self, sample: &ReplySample) {
        let tokens = f64::from(sample.uncached_tokens.saturating_sub(sample.forgone_tokens));
        self.add(|sums| {
            sums.samples += 1.0;
            sums.old_cached_tokens += f64::from(sample.old_cached_tokens);
            sums.sampled_tokens += tokens;
            sums.sampled_squares += tokens * tokens;
            sums.uncached_tokens =
                (sums.uncached_tokens - f64::from(sample.forgone_tokens)).max(0.0);
        });
    }

    /// These requests have been in flight for the last `seconds`.
    pub fn watched(&mut self, in_flight: InFlight, seconds: f64, now: Time) {
        if in_flight.has_lasted {
            // A long reply is traffic for as long as it lasts.
            self.see(now);
        }
        self.fade(now);
        self.add(|sums| {
            sums.watched_seconds += seconds;
            sums.own += in_flight.own * seconds;
            sums.outside += in_flight.outside * seconds;
            sums.decode += in_flight.decode * seconds;
        });
    }

    pub fn load(&self, costs: &StepCosts) -> Load {
        let sums = &self.usual;
        let mean_tokens = sums.uncached_tokens / sums.requests.max(1.0);
        let decode = sums.decode / sums.watched_seconds.max(f64::EPSILON);
        let own_prefill = sums.per_second(sums.uncached_tokens) * costs.prefilled_token;
        // Outside requests are taken to be like this proxy's own, if it has enough of those.
        let (prefill, scale) = match sums.own >= sums.outside / 10.0 {
            true => (own_prefill, 1.0 + sums.outside / sums.own.max(f64::EPSILON)),
            false => (own_prefill + decode, 1.0),
        };
        // Until replies show their spread, prompts are taken to vary as much as they are long.
        let prior_tokens = 4.0 * mean_tokens;
        let residual_tokens = (sums.sampled_squares / 2.0 + prior_tokens * mean_tokens)
            / (sums.sampled_tokens + prior_tokens).max(1.0);
        Load {
            prefill: prefill * scale,
            decode,
            mean_prefill: mean_tokens * costs.prefilled_token,
            residual_prefill: residual_tokens * costs.prefilled_token,
            miss_per_halving: sums.old_cached_tokens / sums.samples.max(1.0)
                * costs.prefilled_token,
            rate: sums.per_second(sums.requests),
            error: 1.0
                / (sums.requests + sums.outside / OUTSIDE_SECONDS)
                    .max(1.0)
                    .sqrt(),
        }
    }

    /// There is interactive traffic, even if none has been sent.
    pub fn see(&mut self, now: Time) {
        if self.is_absent(now) {
            (self.recent, self.usual, self.as_of) = (Sums::default(), Sums::default(), now);
        }
        self.seen_at = Some(now);
    }

    fn fade(&mut self, now: Time) {
        let elapsed = now.seconds_since(std::mem::replace(&mut self.as_of, now));
        self.recent.fade(elapsed, RECENT_SECONDS);
        self.usual.fade(elapsed, USUAL_SECONDS);
    }

    fn add(&mut self, change: impl Fn(&mut Sums)) {
        change(&mut self.recent);
        change(&mut self.usual);
    }
}
