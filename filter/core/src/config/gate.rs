//! Gates say *when* a request may start, whichever replica would take it.
//!
//! Users write llm-d's tree of gates. It is flattened to a list of [`Check`]s, each one [`Limit`]
//! and what becomes of a request that meets it. Budgets are debited in shared data, on the fast
//! path. Quotas are kept for each tenant, so the shim is asked.

mod meter;
mod params;
pub mod promql;
mod quota;
#[cfg(feature = "schema")]
mod schema;
mod written;

use std::collections::BTreeSet;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

pub use self::meter::{Meter, Reduce, Scrape, Source};
pub use self::quota::{Quota, RedisAddress, Unit};
use crate::config::ConfigError;
use crate::config::classes::{Classes, Profile};
use crate::model::messages::Allowance;
use crate::model::{CLIENT_ADDRESS, CheckId, ClassId};

/// The most checks in a pool, with those of its classes.
pub const MAX_CHECKS: usize = 256;

/// The gate of one pool or class.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Gate(Vec<Check>);

/// One limit in a gate.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Check {
    /// Unique within its pool.
    pub id: CheckId,
    /// Unique within its gate. Refusals and metrics show it.
    pub name: String,
    /// Its `gate_type`.
    pub kind: &'static str,
    /// The one class that must pass it, or `None` for the whole pool.
    pub class: Option<ClassId>,
    /// Whether the requests that name no class must pass it too.
    takes_unclassed: bool,
    /// What it limits.
    pub limit: Limit,
    /// Whether it holds the requests that it would refuse.
    pub waits: bool,
    /// The header that names a request's tier, inside `tier-priority-admission`.
    pub tier_header: Option<String>,
}

/// What a check limits.
#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// Admissions between two readings of a metric.
    Meter(Box<Meter>),
    /// The requests that have passed and not ended.
    Concurrency(u64),
    /// What each tenant uses.
    Quota(Quota),
}

/// How a request stands with its tenant's quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Classification {
    /// Within them all.
    Reserved,
    /// Beyond one.
    Overflow,
}

/// What a shut check does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It keeps its place until the gate opens.
    Wait,
    /// It is answered, or in a deferrable class goes to the back.
    Refuse,
    /// It is answered, and must not come again.
    Drop,
}

impl Check {
    /// The verdict on a request that finds it shut.
    pub fn verdict(&self, classification: Option<Classification>, tier: Option<&str>) -> Verdict {
        match (classification.filter(|_| self.tier_header.is_some()), tier) {
            (Some(Classification::Reserved), _) => Verdict::Wait,
            (Some(Classification::Overflow), Some("interactive")) => Verdict::Drop,
            _ if self.waits => Verdict::Wait,
            _ => Verdict::Refuse,
        }
    }

    /// How many requests it admits, given the shim's word on it. A quota has no common budget.
    pub fn allowance(&self, published: Option<&Allowance>, replicas: usize) -> Option<Allowance> {
        let count = match (&self.limit, published) {
            (Limit::Quota(_), _) => return None,
            (Limit::Meter(_), Some(published)) => return Some(*published),
            (Limit::Meter(meter), None) => meter.admissions(None, replicas),
            (Limit::Concurrency(limit), _) => *limit,
        };
        Some(Allowance { epoch: 0, count })
    }

    /// Its meter, if it is one.
    pub fn meter(&self) -> Option<&Meter> {
        match &self.limit {
            Limit::Meter(meter) => Some(meter),
            _ => None,
        }
    }

    /// Its quota, if it is one.
    pub fn quota(&self) -> Option<&Quota> {
        match &self.limit {
            Limit::Quota(quota) => Some(quota),
            _ => None,
        }
    }

    /// For operators: what it reads.
    pub fn queries(&self) -> Vec<String> {
        match &self.limit {
            Limit::Meter(meter) => meter.source.queries(),
            Limit::Concurrency(_) => Vec::new(),
            Limit::Quota(quota) => {
                let keys = |address| format!("{} at {address}", quota.key("TENANT"));
                quota.address.iter().map(keys).collect()
            }
        }
    }

    /// For operators: when it closes.
    pub fn closes_at(&self) -> String {
        match &self.limit {
            Limit::Meter(meter) => meter.closes_at.clone(),
            Limit::Concurrency(limit) => format!("{limit} requests in flight"),
            Limit::Quota(quota) => quota.to_string(),
        }
    }

    /// For operators: what it does without its source, or without the shim.
    pub fn in_an_outage(&self) -> String {
        match &self.limit {
            Limit::Meter(meter) if meter.budget(None) == 0.0 => "closed".into(),
            Limit::Meter(meter) => format!("open, with a budget of {}", meter.budget(None)),
            Limit::Concurrency(_) => "unchanged".into(),
            Limit::Quota(quota) if quota.fails_open => "all count as within quota".into(),
            Limit::Quota(_) => "all count as over quota".into(),
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (load, outage) = (self.closes_at(), self.in_an_outage());
        write!(
            f,
            "gate {} closes at {load}; in an outage: {outage}",
            self.name
        )?;
        self.queries()
            .iter()
            .try_for_each(|query| write!(f, "; reads {}", query.replace('\n', " ")))
    }
}

/// The checks of a pool: its own, then those of its classes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gates {
    checks: Vec<Check>,
    headers: BTreeSet<String>,
    /// What they read in place of those, where headers are not trusted.
    untrusted: BTreeSet<String>,
}

impl Gates {
    pub(crate) fn new(pool: &Gate, classes: &Classes) -> Result<Self, ConfigError> {
        let mut gates = Self::default();
        gates.attach(pool, None, "");
        for (rules, profile) in classes.profiles().iter().zip(0..) {
            let model = rules.model.as_deref().unwrap_or_default();
            for (rules, class) in rules.classes.iter().zip(0..) {
                let place = format!("{model}/{}", rules.name);
                gates.attach(&rules.gate, Some(ClassId { profile, class }), &place);
            }
            gates.cover_unclassed(profile, rules);
        }
        match gates.checks.len() {
            ..=MAX_CHECKS => Ok(gates),
            count => Err(ConfigError::at(
                "gate",
                format!("the pool and its classes have {count} gates; keep at most {MAX_CHECKS}"),
            )),
        }
    }

    /// All of them.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// The one with this id.
    pub fn check(&self, id: CheckId) -> Option<&Check> {
        self.checks.iter().find(|check| check.id == id)
    }

    /// Those that a request of `class` must pass, in order.
    pub fn of_class(&self, class: ClassId) -> impl Iterator<Item = &Check> + Clone {
        self.of_request(class, true)
    }

    /// The same, for a request that `names_class` or is in it by default.
    pub(crate) fn of_request(
        &self,
        class: ClassId,
        names_class: bool,
    ) -> impl Iterator<Item = &Check> + Clone {
        self.checks.iter().filter(move |check| {
            check.class.is_none_or(|own| {
                own == class
                    || (!names_class && check.takes_unclassed && own.profile == class.profile)
            })
        })
    }

    /// What must be read of each request: the [headers](Self::headers), or what stands in for them.
    pub(crate) fn labels(&self, trusts_headers: bool) -> &BTreeSet<String> {
        match trusts_headers {
            true => &self.headers,
            false => &self.untrusted,
        }
    }

    /// The headers that name tenants and tiers.
    pub(crate) fn headers(&self) -> &BTreeSet<String> {
        &self.headers
    }

    /// If the default family had no quota, leaving the class header out would escape those of the others.
    fn cover_unclassed(&mut self, index: u16, profile: &Profile) {
        let quotas = self.checks.iter_mut().filter_map(|check| {
            let class = check.class.filter(|class| class.profile == index)?;
            let blocks = check.quota()?.is_blocking;
            blocks.then(|| (profile.is_default(class.class), check))
        });
        let quotas = Vec::from_iter(quotas);
        if quotas.iter().all(|(is_default, _)| !is_default) {
            for (_, check) in quotas {
                check.takes_unclassed = true;
            }
        }
    }

    fn attach(&mut self, Gate(checks): &Gate, class: Option<ClassId>, place: &str) {
        for check in checks {
            let attribute = check.quota().map(|quota| &quota.attribute);
            let headers = attribute.into_iter().chain(&check.tier_header);
            self.headers.extend(headers.cloned());
            self.untrusted
                .extend(attribute.map(|_| CLIENT_ADDRESS.into()));
            let name = format!("{place}/{}", check.name);
            self.checks.push(Check {
                id: xxhash_rust::xxh64::xxh64(name.as_bytes(), 0),
                class,
                ..check.clone()
            });
        }
    }
}
