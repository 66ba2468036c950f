//! One limit in a gate, and what happens to the requests that reach it.

use std::fmt;

use super::meter::Meter;
use super::quota::Quota;
use crate::model::messages::Allowance;
use crate::model::{CheckId, ClassId};

/// The most checks in a pool, including those of its classes.
pub const MAX_CHECKS: usize = 256;

/// One limit in a gate.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Check {
    /// The check's id, unique within its pool.
    pub id: CheckId,
    /// The name in refusals and metrics, unique within the gate.
    pub name: String,
    /// The `gate_type`.
    pub kind: &'static str,
    /// The class that must pass the check, or `None` for the whole pool.
    pub class: Option<ClassId>,
    /// Whether requests that name no class must pass the check too.
    pub(super) takes_unclassed: bool,
    /// What the check limits.
    pub limit: Limit,
    /// Whether the check makes requests wait instead of refusing them.
    pub waits: bool,
    /// The header that names a request's tier, inside `tier-priority-admission`.
    pub tier_header: Option<String>,
}

/// What a check limits.
#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// The requests that are admitted between two readings of a metric.
    Meter(Box<Meter>),
    /// The requests in flight.
    Concurrency(u64),
    /// What each tenant uses, or the rate of all requests.
    Quota(Quota),
}

/// Whether a request is within its tenant's quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Classification {
    /// Within all quotas.
    Reserved,
    /// Over at least one quota.
    Overflow,
}

/// What a closed check does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The request keeps its place until the gate opens.
    Wait,
    /// The request is refused. In a deferrable class it goes to the back of the queue instead.
    Refuse,
    /// The request is refused, and the client is told not to retry.
    Drop,
}

impl Check {
    /// The verdict on a request that finds the check closed.
    pub fn verdict(&self, classification: Option<Classification>, tier: Option<&str>) -> Verdict {
        match (classification.filter(|_| self.tier_header.is_some()), tier) {
            (Some(Classification::Reserved), _) => Verdict::Wait,
            (Some(Classification::Overflow), Some("interactive")) => Verdict::Drop,
            _ if self.waits => Verdict::Wait,
            _ => Verdict::Refuse,
        }
    }

    /// How many requests the check admits, given what the shim has `published`. `None` for a quota.
    pub fn allowance(&self, published: Option<&Allowance>, replicas: usize) -> Option<Allowance> {
        let count = match (&self.limit, published) {
            (Limit::Quota(_), _) => return None,
            (Limit::Meter(_), Some(published)) => return Some(*published),
            (Limit::Meter(meter), None) => meter.admissions(None, replicas),
            (Limit::Concurrency(limit), _) => *limit,
        };
        Some(Allowance { epoch: 0, count })
    }

    /// The check's meter, if it is a meter.
    pub fn meter(&self) -> Option<&Meter> {
        match &self.limit {
            Limit::Meter(meter) => Some(meter),
            _ => None,
        }
    }

    /// The check's quota, if it is a quota.
    pub fn quota(&self) -> Option<&Quota> {
        match &self.limit {
            Limit::Quota(quota) => Some(quota),
            _ => None,
        }
    }

    /// The header that names a request's tenant, if the check is a quota for each tenant.
    pub(crate) fn tenant_header(&self) -> Option<&String> {
        self.quota()?.attribute.as_ref()
    }

    /// For operators: where the check does something other than its type suggests.
    pub(crate) fn warning(&self) -> Option<String> {
        let is_local = self.kind == "sql-quota" && self.quota()?.address.is_none();
        is_local.then(|| {
            format!("gate {}: each shim counts by itself, not in Postgres; to share the counts, give the gate the `address` of a Redis server", self.name)
        })
    }

    /// For operators: what the check reads.
    pub fn queries(&self) -> Vec<String> {
        match &self.limit {
            Limit::Meter(meter) => meter.source.queries(),
            Limit::Concurrency(_) => Vec::new(),
            Limit::Quota(quota) => {
                let key = match &quota.leased_rate {
                    Some(rate) => format!("{} and {}", rate.control_key, rate.state_key),
                    None => quota.key("TENANT"),
                };
                let keys = |address| format!("{key} at {address}");
                quota.address.iter().map(keys).collect()
            }
        }
    }

    /// For operators: when the check closes.
    pub fn closes_at(&self) -> String {
        match &self.limit {
            Limit::Meter(meter) => meter.closes_at.clone(),
            Limit::Concurrency(limit) => format!("{limit} requests in flight"),
            Limit::Quota(quota) => quota.to_string(),
        }
    }

    /// For operators: what the check does without its source, or without the shim.
    pub fn in_an_outage(&self) -> String {
        match &self.limit {
            Limit::Meter(meter) if meter.budget(None) == 0.0 => "closed".into(),
            Limit::Meter(meter) => format!("open, with a budget of {}", meter.budget(None)),
            Limit::Concurrency(_) => "unchanged".into(),
            Limit::Quota(quota) if quota.leased_rate.is_some() => "closed".into(),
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
