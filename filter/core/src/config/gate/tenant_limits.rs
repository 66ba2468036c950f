//! The limits in `tenants`, as one quota for each kind of limit.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use super::check::{Check, Limit};
use super::quota::{LEASE, Quota, RedisAddress, Unit};
use super::types::Gate;
use crate::model::Tenant;

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 3600);
const TOKENS: Unit = Unit::Tokens {
    default_max_tokens: 1024,
};

type Read = fn(&Tenant) -> Option<NonZeroU64>;

/// A request takes them in this order, so the one that makes it wait comes last.
#[rustfmt::skip]
const LIMITS: [(&str, Unit, Duration, Read); 5] = [
    ("requests_per_minute", Unit::Requests, MINUTE, |it| it.requests_per_minute),
    ("requests_per_day", Unit::Requests, DAY, |it| it.requests_per_day),
    ("tokens_per_minute", TOKENS, MINUTE, |it| it.tokens_per_minute),
    ("tokens_per_day", TOKENS, DAY, |it| it.tokens_per_day),
    ("max_ongoing_requests", Unit::Concurrency, LEASE, |it| it.max_ongoing_requests),
];

impl Gate {
    /// `shared` is the Redis server of the proxy's peers, and their prefix for keys.
    pub(crate) fn of_tenants(tenants: &[&Tenant], shared: Option<(&RedisAddress, &str)>) -> Self {
        let checks = LIMITS.into_iter().filter_map(|(name, unit, window, read)| {
            let limit = |tenant: &&Tenant| Some((tenant.name.clone(), read(tenant)?.get()));
            let limits = BTreeMap::from_iter(tenants.iter().filter_map(limit));
            let quota = Quota {
                attribute: None,
                leased_rate: None,
                unit,
                limit: *limits.values().max()?,
                tenant_limits: Some(Arc::new(limits)),
                window,
                address: shared.map(|(address, _)| address.clone()),
                is_blocking: true,
                // A team's limits protect the others, and are no reason to stop the fleet.
                fails_open: true,
                prefix: format!("{}:tenant", shared.map_or("", |(_, prefix)| prefix)),
            };
            Some(Check {
                id: 0,
                name: name.into(),
                kind: "tenants",
                class: None,
                takes_unclassed: false,
                limit: Limit::Quota(quota),
                waits: unit == Unit::Concurrency,
                tier_header: None,
            })
        });
        Self(checks.collect())
    }
}
