//! A gate as `/state` shows it.

use std::collections::BTreeMap;

use serde::Serialize;
use warmpath_core::config::gate::{Check, Limit};
use warmpath_core::model::messages::GateReason;

use crate::shim::pool::Pool;

#[derive(Debug, Serialize)]
pub struct GateSnapshot {
    pub name: String,
    gate_type: &'static str,
    /// The class that it guards, if not the whole pool.
    pub policy_class: Option<String>,
    pub profile: Option<String>,
    queries: Vec<String>,
    closes_at: String,
    in_an_outage: String,
    pub budget: f64,
    /// How many more requests it admits now.
    pub room: Option<u64>,
    /// The last reading of spare capacity.
    pub value: Option<f64>,
    pub threshold: Option<f64>,
    pub source_available: Option<bool>,
    problem: Option<String>,
    /// The requests that it stopped, by reason.
    pub decisions: BTreeMap<&'static str, u64>,
    #[serde(skip)]
    pub inference_pool: String,
}

impl GateSnapshot {
    pub fn all_of(pool: &Pool) -> impl Iterator<Item = Self> {
        let checks = pool.config.admission.gates.checks().iter();
        checks.map(|check| Self::of(pool, check))
    }

    fn of(pool: &Pool, check: &Check) -> Self {
        let classes = &pool.config.admission.classes;
        let source = pool.gates.sources.get(&check.id);
        let reading = source.map(|source| source.reading.clone());
        let room = pool.queue.scheduler.room(check);
        let count = |reason| {
            pool.gates
                .decisions
                .get(&(check.id, reason))
                .copied()
                .unwrap_or(0)
        };
        let meter = check.meter();
        Self {
            name: check.name.clone(),
            gate_type: check.kind,
            policy_class: check
                .class
                .and_then(|id| Some(classes.class(id)?.name.clone())),
            profile: check.class.and_then(|id| {
                classes
                    .profiles()
                    .get(usize::from(id.profile))?
                    .model
                    .clone()
            }),
            queries: check.queries(),
            closes_at: check.closes_at(),
            in_an_outage: check.in_an_outage(),
            budget: match &check.limit {
                Limit::Meter(meter) => meter.budget(reading.clone().and_then(Result::ok)),
                Limit::Concurrency(limit) => room.unwrap_or(0) as f64 / *limit as f64,
                Limit::Quota(_) => 1.0,
            },
            room,
            value: meter.and(source).and_then(|source| source.value),
            threshold: meter.map(|meter| meter.threshold),
            source_available: reading.as_ref().map(Result::is_ok).or(meter.map(|_| false)),
            problem: reading.and_then(Result::err),
            decisions: BTreeMap::from([
                ("gate_closed", count(GateReason::GateClosed)),
                (
                    "quota_exhausted",
                    count(GateReason::QuotaExhausted) + count(GateReason::TooLarge),
                ),
                ("dropped", count(GateReason::Dropped)),
                ("error", count(GateReason::Error)),
            ]),
            inference_pool: meter
                .and_then(|meter| meter.inference_pool.clone())
                .unwrap_or_default(),
        }
    }
}
