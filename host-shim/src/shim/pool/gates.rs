//! A pool's gates in the shim: from readings to allowances.

use std::collections::BTreeMap;
use std::time::Duration;

use warmpath_control::scheduler::Event;
use warmpath_core::Time;
use warmpath_core::config::gate::{Check, Gates, Source};
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{Allowance, Allowances, GateReason, GateStops};

use super::{Pool, Standing};
use crate::gates::Reading;

/// A source repeats its value until it has looked again, so only a new value has seen the latest
/// admissions. One that stands for this long is taken to have seen them too.
const STEADY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct GateRecords {
    pub sources: BTreeMap<CheckId, SourceRecord>,
    /// Totals since the shim started.
    pub decisions: BTreeMap<(CheckId, GateReason), u64>,
    /// Whether the filters have the allowances.
    pub is_told: bool,
    allowances: BTreeMap<CheckId, Allowance>,
}

#[derive(Debug)]
pub struct SourceRecord {
    pub reading: Reading,
    /// The last good one.
    pub value: Option<f64>,
    since: Time,
}

impl GateRecords {
    pub fn count(&mut self, decisions: &[GateStops]) {
        for decided in decisions {
            *self
                .decisions
                .entry((decided.check, decided.reason()))
                .or_default() += decided.count;
        }
    }
}

impl Pool {
    /// Takes a reading, and tells whether it is the check's first.
    pub fn read_gate(&mut self, id: CheckId, reading: Reading, now: Time) -> bool {
        let Some(check) = self.config.admission.gates.check(id) else {
            return false;
        };
        let before = self.gates.sources.remove(&id);
        let (name, pool) = (&check.name, &self.config.name);
        match (&reading, before.as_ref().map(|before| &before.reading)) {
            (Err(cause), None | Some(Ok(_))) => {
                tracing::warn!(
                    "gate {name} of pool {pool} falls back ({}): {cause}",
                    check.in_an_outage()
                );
            }
            (Ok(_), Some(Err(_))) => {
                tracing::info!("gate {name} of pool {pool} has its source again")
            }
            _ => {}
        }
        let since = match &before {
            Some(before)
                if before.reading.as_ref().ok() == reading.as_ref().ok()
                    && now.since(before.since) < STEADY =>
            {
                before.since
            }
            // Epochs must rise, even if the clock steps back.
            Some(before) => now.max(before.since + Duration::from_nanos(1)),
            None => now,
        };
        let value = reading
            .clone()
            .ok()
            .or(before.as_ref().and_then(|before| before.value));
        self.gates.sources.insert(
            id,
            SourceRecord {
                reading,
                value,
                since,
            },
        );
        self.allow(now);
        before.is_none()
    }

    /// The mean over the replicas of the limit that each is nearest to, plus the requests that wait for them.
    pub fn saturation(&self, queue_depth: f64, cache_usage: f64, now: Time) -> f64 {
        let serving = self.replicas.values().filter(|replica| {
            matches!(
                self.standing(replica, now),
                Standing::Serving | Standing::Warming
            )
        });
        let each = Vec::from_iter(serving.map(|replica| {
            let load = self.mirror.load(replica.id);
            let (waiting, reported_usage) = replica.pressure();
            let pinned = load.pinned_tokens as f64 / replica.cache_tokens() as f64;
            let limit = replica.config.max_ongoing_requests;
            let shares = [
                load.window_fill(now.since(replica.reported_at)),
                waiting as f64 / queue_depth,
                reported_usage.max(pinned) / cache_usage,
                limit.map_or(0.0, |limit| load.requests as f64 / f64::from(limit.get())),
            ];
            shares.into_iter().fold(0.0, f64::max)
        }));
        let queued = self.queue.scheduler.past_the_gates() as f64 / queue_depth;
        (each.iter().sum::<f64>() + queued) / each.len().max(1) as f64
    }

    /// Whether a gate goes by the load that the filters report.
    pub fn gates_on_load(&self) -> bool {
        self.meters()
            .filter_map(Check::meter)
            .any(|meter| matches!(meter.source, Source::Saturation { .. }))
    }

    pub fn take_allowances(&mut self) -> Option<Allowances> {
        let is_news =
            !std::mem::replace(&mut self.gates.is_told, true) && !self.gates.allowances.is_empty();
        is_news.then(|| Allowances {
            pool: self.config.name.clone(),
            checks: self.gates.allowances.clone(),
        })
    }

    pub(super) fn has_unread_gates(&self) -> bool {
        self.meters()
            .any(|check| !self.gates.sources.contains_key(&check.id))
    }

    /// Follows a change of settings from the gates that were there `before`.
    pub(super) fn review_gates(&mut self, before: &Gates) {
        let gates = &self.config.admission.gates;
        self.gates
            .sources
            .retain(|id, _| gates.check(*id).is_some());
        self.gates
            .decisions
            .retain(|(id, _), _| gates.check(*id).is_some());
        for check in gates
            .checks()
            .iter()
            .filter(|check| !before.checks().contains(check))
        {
            tracing::info!("pool {}: {check}", self.config.name);
        }
    }

    /// Brings the allowances up to date with the readings and the number of replicas.
    pub(super) fn allow(&mut self, now: Time) {
        let replicas = self.drawn.as_ref().map_or(0, |drawn| drawn.in_service());
        let allowances = self.meters().filter_map(|check| {
            let source = self.gates.sources.get(&check.id)?;
            let count = check
                .meter()?
                .admissions(source.reading.clone().ok(), replicas);
            Some((
                check.id,
                Allowance {
                    epoch: source.since.as_nanos(),
                    count,
                },
            ))
        });
        let allowances = BTreeMap::from_iter(allowances);
        if allowances != self.gates.allowances {
            self.queue
                .handle(Event::Allowances(allowances.clone()), now);
            (self.gates.allowances, self.gates.is_told) = (allowances, false);
        }
    }

    fn meters(&self) -> impl Iterator<Item = &Check> {
        self.config
            .admission
            .gates
            .checks()
            .iter()
            .filter(|check| check.meter().is_some())
    }
}
