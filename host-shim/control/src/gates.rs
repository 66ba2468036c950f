//! A pool's gates in the shim: from readings of spare capacity to allowances for the filters.

use std::collections::BTreeMap;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::{Meter, Source};
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{Allowance, Allowances, GateReason, GateStops, ToFilterKind};

use crate::link::Link;
use crate::replica::{Replica, State};
use crate::replicas::Replicas;
use crate::throttle::Throttle;

/// A source repeats its value until it has measured again, so only a new value reflects the latest
/// admissions. A value that stands for this long is taken to reflect them too.
const STEADY: Duration = Duration::from_secs(30);

/// Spare capacity, or why it is unknown.
pub type Reading = Result<f64, String>;

#[derive(Debug, Default)]
pub struct Gates {
    pub sources: BTreeMap<CheckId, SourceStatus>,
    /// How many requests each check has stopped since the shim started.
    pub decisions: BTreeMap<(CheckId, GateReason), u64>,
    /// Each measurement of the pool's own saturation may start an epoch, which forgets the
    /// admissions that filters have yet to report. So they are at least 25 ms apart.
    pub saturation: Throttle<25>,
    /// Whether the filters have the allowances.
    pub is_sent: bool,
    allowances: BTreeMap<CheckId, Allowance>,
}

#[derive(Debug)]
pub struct SourceStatus {
    pub reading: Reading,
    /// The last good reading.
    pub value: Option<f64>,
    /// The start of the reading's epoch.
    since: Time,
}

impl Gates {
    /// Follows a change of settings from those that were there `before`.
    pub fn configure(&mut self, config: &PoolConfig, before: Option<&PoolConfig>) {
        let gates = &config.admission.gates;
        self.sources.retain(|id, _| gates.check(*id).is_some());
        self.decisions
            .retain(|(id, _), _| gates.check(*id).is_some());
        let known = before.map_or(&[][..], |before| before.admission.gates.checks());
        for check in gates.checks().iter().filter(|check| !known.contains(check)) {
            tracing::info!("pool {}: {check}", config.name);
        }
    }

    pub fn count(&mut self, decisions: &[GateStops]) {
        for decided in decisions {
            let total = self
                .decisions
                .entry((decided.check, decided.reason()))
                .or_default();
            *total = total.saturating_add(decided.count);
        }
    }

    /// One line for each gate that cannot read its source.
    pub fn problems(&self, config: &PoolConfig) -> impl Iterator<Item = String> {
        config.admission.gates.checks().iter().filter_map(|check| {
            let cause = self.sources.get(&check.id)?.reading.as_ref().err()?;
            let (name, rule) = (&check.name, check.in_an_outage());
            Some(format!("gate {name} falls back ({rule}): {cause}"))
        })
    }

    pub fn are_all_read(&self, config: &PoolConfig) -> bool {
        meters(config).all(|(id, _)| self.sources.contains_key(&id))
    }

    /// Takes a reading, and returns whether it is the check's first.
    pub fn read(&mut self, config: &PoolConfig, id: CheckId, reading: Reading, now: Time) -> bool {
        let Some(check) = config.admission.gates.check(id) else {
            return false;
        };
        let (before, name, pool) = (self.sources.get(&id), &check.name, &config.name);
        match (&reading, before.map(|before| &before.reading)) {
            (Err(cause), None | Some(Ok(_))) => {
                let rule = check.in_an_outage();
                tracing::warn!("gate {name} of pool {pool} falls back ({rule}): {cause}");
            }
            (Ok(_), Some(Err(_))) => {
                tracing::info!("gate {name} of pool {pool} has its source again")
            }
            _ => {}
        }
        let value = reading.as_ref().ok();
        let since = before.map_or(now, |before| {
            match before.reading.as_ref().ok() == value && now.since(before.since) < STEADY {
                true => before.since,
                // Epochs must rise, even if the clock steps back.
                false => now.max(before.since + Duration::from_nanos(1)),
            }
        });
        let value = value.copied().or(before.and_then(|before| before.value));
        self.sources
            .insert(
                id,
                SourceStatus {
                    reading,
                    value,
                    since,
                },
            )
            .is_none()
    }

    /// Reads the gates on the pool's own saturation. That is the mean over the replicas of the limit
    /// that each is nearest to, plus the `waiters` that have passed the gates.
    pub fn measure_saturation(
        &mut self,
        config: &PoolConfig,
        replicas: &Replicas,
        waiters: usize,
        now: Time,
    ) {
        let is_serving = |replica: &&Replica| {
            matches!(
                replica.state(config.warm_up, now),
                State::Serving | State::Warming | State::Failing
            )
        };
        let serving = Vec::from_iter(replicas.iter().filter(is_serving));
        for (id, meter) in meters(config) {
            if let Source::Saturation {
                queue_depth,
                cache_usage,
            } = meter.source
            {
                let each = serving
                    .iter()
                    .map(|replica| saturation(replica, queue_depth, cache_usage, now));
                let mean = (each.sum::<f64>() + waiters as f64 / queue_depth)
                    / serving.len().max(1) as f64;
                self.read(config, id, Ok(1.0 - mean), now);
            }
        }
        // A window empties with time alone, and no event says so.
        if serving.iter().any(|replica| {
            replica.booked.max_headroom_tokens > 0.0 && replica.window_fill(now) > 0.0
        }) {
            self.saturation.request();
        }
    }

    /// What the readings admit in a pool of so many replicas.
    pub fn allowances(&self, config: &PoolConfig, replicas: usize) -> BTreeMap<CheckId, Allowance> {
        let allowances = meters(config).filter_map(|(id, meter)| {
            let source = self.sources.get(&id)?;
            let allowance = Allowance {
                epoch: source.since.as_nanos(),
                count: meter.admissions(source.reading.as_ref().ok().copied(), replicas),
            };
            Some((id, allowance))
        });
        allowances.collect()
    }

    /// Returns whether they are new.
    pub fn set_allowances(&mut self, allowances: &BTreeMap<CheckId, Allowance>) -> bool {
        let is_new = *allowances != self.allowances;
        if is_new {
            (self.allowances, self.is_sent) = (allowances.clone(), false);
        }
        is_new
    }

    pub fn flush(&mut self, pool: &str, link: &mut Link) {
        if !std::mem::replace(&mut self.is_sent, true) && !self.allowances.is_empty() {
            link.broadcast(&ToFilterKind::Allowances(Allowances {
                pool: pool.into(),
                checks: self.allowances.clone(),
            }));
        }
    }
}

/// Whether a gate goes by the load that the filters report.
pub fn uses_saturation(config: &PoolConfig) -> bool {
    meters(config).any(|(_, meter)| matches!(meter.source, Source::Saturation { .. }))
}

fn meters(config: &PoolConfig) -> impl Iterator<Item = (CheckId, &Meter)> {
    let checks = config.admission.gates.checks().iter();
    checks.filter_map(|check| Some((check.id, check.meter()?)))
}

/// The share that a replica has used of the limit that it is nearest to.
fn saturation(replica: &Replica, queue_depth: f64, cache_usage: f64, now: Time) -> f64 {
    let metrics = replica.stats.metrics.as_ref();
    let (waiting, reported_usage) =
        metrics.map_or((0, 0.0), |metrics| (metrics.waiting, metrics.cache_usage));
    let pinned = replica.booked.pinned_tokens as f64 / replica.cache_tokens() as f64;
    let limit = replica.config.max_ongoing_requests;
    let shares = [
        replica.window_fill(now),
        waiting as f64 / queue_depth,
        reported_usage.max(pinned) / cache_usage,
        limit.map_or(0.0, |limit| {
            replica.booked.requests as f64 / f64::from(limit.get())
        }),
    ];
    shares.into_iter().fold(0.0, f64::max)
}
