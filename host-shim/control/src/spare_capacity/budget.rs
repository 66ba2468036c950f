//! Turns the bound on the slowdown into an amount of batch work.
//!
//! No request shows how fast it would have been without batch work, so that is worked out. A replica
//! that spends a share `u` of its time on prefill and decoding gives a token every `base / (1 - u)`.
//! A new request waits for the prefill ahead of it as in an M/G/1 queue.

use std::f64::consts::LN_2;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::BatchSlowdown;
use warmpath_core::model::messages::ReplySample;

use super::demand::Load;

/// The share of each bound that is aimed at, since the estimates are about a tenth off. First tokens vary
/// more, so their estimate is less sure.
const FIRST_TOKEN_MARGIN: f64 = 0.8;
const PER_TOKEN_MARGIN: f64 = 0.85;
/// A new request waits for half of the step that is under way, and then takes one of its own.
const STEPS_TO_FIRST_TOKEN: f64 = 1.5;
/// The formulas hold only below saturation.
const MAX_UTILISATION: f64 = 0.98;
/// After a start, no more than this many seconds of income are left to spend at once.
const BURST_SECONDS: f64 = 2.0;
/// Savings and debts fade over this many seconds.
const MEMORY_SECONDS: f64 = 600.0;
/// A miss shows only until batch work has overwritten the prefix, so each stands for more that follow.
const MISS_WEIGHT: f64 = 2.0;
/// A request's latency target counts for this long.
const TARGET_MEMORY: Duration = Duration::from_secs(60);

/// A mean time to the first token, and for each later one, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Latency {
    first_token: f64,
    per_token: f64,
}

/// The interactive load on each of some replicas.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    utilisation: f64,
    prefill_share: f64,
    /// The mean wait for other requests' prefill.
    wait: f64,
    base: f64,
    /// What a second of batch prefill adds to first tokens by pushing their prefixes out of the cache.
    displacement: f64,
    latency: Latency,
}

impl Spread {
    /// `load` on so many `replicas`, whose empty step takes `base`.
    pub fn new(load: Load, replicas: f64, base: f64) -> Self {
        let share = |work: f64| (work / replicas).min(MAX_UTILISATION);
        let (utilisation, prefill_share) = (share(load.prefill + load.decode), share(load.prefill));
        let per_token = base / (1.0 - utilisation);
        let wait = load.residual_prefill * prefill_share / (1.0 - prefill_share);
        let step = per_token * (1.0 - prefill_share);
        let first_token = load.mean_prefill + STEPS_TO_FIRST_TOKEN * step + wait;
        Self {
            utilisation,
            prefill_share,
            wait,
            base,
            displacement: load.miss_per_halving / (LN_2 * prefill_share.max(f64::EPSILON)),
            latency: Latency {
                first_token,
                per_token,
            },
        }
    }

    /// The slowest that batch work may make these replies. It may use a `share` of the `bound`, and
    /// less of that for first tokens, since a move to another replica costs those most.
    pub fn limit(&self, bound: BatchSlowdown, share: f64, targets: &Targets) -> Latency {
        let limit = |alone: f64, slowdown: f64, target: Option<Target>| {
            let target = target.map_or(f64::MAX, |target| target.seconds.max(alone));
            (alone * (1.0 + share * slowdown)).min(target)
        };
        Latency {
            first_token: limit(
                self.latency.first_token,
                share * FIRST_TOKEN_MARGIN * bound.first_token,
                targets.first_token,
            ),
            per_token: limit(
                self.latency.per_token,
                PER_TOKEN_MARGIN * bound.per_token,
                targets.per_token,
            ),
        }
    }

    pub fn is_within(&self, limit: Latency) -> bool {
        self.utilisation < MAX_UTILISATION
            && self.latency.first_token <= limit.first_token
            && self.latency.per_token <= limit.per_token
    }

    /// What is left of `limit` for batch work beside this load.
    pub fn slack(&self, limit: Latency) -> Slack {
        Slack {
            time_share: 1.0 - self.utilisation - self.base / limit.per_token,
            delay: limit.first_token - self.latency.first_token,
            per_token: limit.per_token,
            prefill_share: self.prefill_share,
            wait: self.wait,
            displacement: self.displacement,
        }
    }
}

/// What batch work may take of a replica that it shares.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slack {
    /// The share of the replica's time.
    time_share: f64,
    /// What it may add to the mean first token, in seconds.
    delay: f64,
    per_token: f64,
    prefill_share: f64,
    wait: f64,
    displacement: f64,
}

impl Slack {
    /// The most that its decoding may add to a step, if it prefills nothing.
    pub fn decoding(&self) -> f64 {
        (self.time_share * self.per_token).min(self.delay / STEPS_TO_FIRST_TOKEN)
    }

    fn cost_of_batch_work(&self, seconds: f64) -> Credit {
        let mut cost = self.cost(seconds);
        cost.delay += seconds * self.displacement;
        cost
    }

    /// The cost of a prefill of so many `seconds`. The longer it is, the more requests it delays, and
    /// the longer it delays each.
    fn cost(&self, seconds: f64) -> Credit {
        Credit {
            time: seconds,
            delay: seconds * (seconds / 2.0 + self.wait) / (1.0 - self.prefill_share),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Credit {
    /// Seconds of a replica's time.
    time: f64,
    /// The delay of a first token, integrated over the time in which it could arrive at a replica.
    delay: f64,
}

/// A token bucket for each bound. The slack fills them, and batch work on shared replicas empties them.
#[derive(Debug, Default)]
pub struct Budget {
    pub slack: Slack,
    credit: Credit,
    burst: Credit,
}

impl Budget {
    /// Adds `seconds` of the slack of so many `replicas`, less what running batch requests have
    /// used. Those add `decoding` to the steps of all replicas together.
    pub fn accrue(&mut self, replicas: f64, decoding: f64, seconds: f64) {
        let Self {
            slack,
            credit,
            burst,
        } = self;
        let (time, delay) = (replicas * slack.time_share, replicas * slack.delay);
        let kept = (-seconds / MEMORY_SECONDS).exp();
        credit.time = kept * credit.time + seconds * (time - decoding / slack.per_token);
        credit.delay = kept * credit.delay + seconds * (delay - STEPS_TO_FIRST_TOKEN * decoding);
        (burst.time, burst.delay) = (
            BURST_SECONDS * time.max(0.0),
            BURST_SECONDS * delay.max(0.0),
        );
    }

    /// Whether a prefill of so many `seconds` is paid for. A long one waits while credit builds up.
    pub fn affords(&self, seconds: f64) -> bool {
        let cost = self.slack.cost_of_batch_work(seconds);
        cost.time <= self.credit.time && cost.delay <= self.credit.delay
    }

    pub fn pay(&mut self, seconds: f64) {
        let cost = self.slack.cost_of_batch_work(seconds);
        self.credit.time -= cost.time;
        self.credit.delay -= cost.delay;
        self.drop_savings();
    }

    /// An interactive request has spent `seconds` on a prefix that it would have found cached. Each
    /// replica gets such a request every `interval`.
    pub fn pay_for_miss(&mut self, seconds: f64, interval: f64) {
        let delay = self.slack.cost(seconds).delay + seconds * interval;
        self.credit.time -= MISS_WEIGHT * seconds;
        self.credit.delay -= MISS_WEIGHT * delay;
    }

    pub fn drop_savings(&mut self) {
        self.credit.time = self.credit.time.min(self.burst.time);
        self.credit.delay = self.credit.delay.min(self.burst.delay);
    }

    pub fn has_delayed_too_much(&self) -> bool {
        self.credit.delay < -self.burst.delay
    }
}

/// The tightest latency targets that interactive requests have given lately.
#[derive(Debug, Default)]
pub struct Targets {
    first_token: Option<Target>,
    per_token: Option<Target>,
}

#[derive(Clone, Copy, Debug)]
struct Target {
    seconds: f64,
    until: Time,
}

impl Targets {
    pub fn add(&mut self, sample: &ReplySample, now: Time) {
        for (target, millis) in [
            (&mut self.first_token, sample.first_token_target_millis),
            (&mut self.per_token, sample.per_token_target_millis),
        ] {
            if let Some(seconds) = millis.map(|millis| f64::from(millis) / 1e3)
                && target.is_none_or(|target| seconds <= target.seconds)
            {
                let until = now + TARGET_MEMORY;
                *target = Some(Target { seconds, until });
            }
        }
    }

    pub fn expire(&mut self, now: Time) {
        for target in [&mut self.first_token, &mut self.per_token] {
            target.take_if(|target| target.until <= now);
        }
    }
}
