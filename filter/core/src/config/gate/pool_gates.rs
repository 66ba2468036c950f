//! All the checks of one pool, and which of them apply to a request.

use std::collections::BTreeSet;

use super::check::{Check, Limit};
use super::types::Gate;
use crate::model::{CLIENT_ADDRESS, CheckId, ClassId};

/// The checks of a pool: its own, then those of its classes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gates {
    checks: Vec<Check>,
    headers: BTreeSet<String>,
    /// What the checks read instead of `headers`, if headers are not trusted.
    untrusted: BTreeSet<String>,
}

impl Gates {
    /// All the checks.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// The check with this id.
    pub fn check(&self, id: CheckId) -> Option<&Check> {
        self.checks.iter().find(|check| check.id == id)
    }

    /// The checks that a request must pass, in order. `names_class` is false if it got its class by default.
    ///
    /// `classes` are the one in which it waits, and the one that it would have if it were not marked as
    /// batch work. Any client can add that mark, so it must not lead past a gate.
    pub fn of_request(
        &self,
        classes: [ClassId; 2],
        names_class: bool,
    ) -> impl Iterator<Item = &Check> + Clone {
        let [ClassId { profile, .. }, _] = classes;
        self.checks.iter().filter(move |check| {
            check.class.is_none_or(|own| {
                classes.contains(&own)
                    || (!names_class && check.takes_unclassed && own.profile == profile)
            })
        })
    }

    /// What to read from each request: the [headers](Self::headers), or the client's address.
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

    /// If a profile's default family has no quota, applies the other classes' quotas to requests
    /// that name no class. Otherwise a client could escape them by leaving the class header out.
    pub(crate) fn cover_unclassed(&mut self, profile: u16, is_default: impl Fn(u16) -> bool) {
        let quotas = self.checks.iter_mut().filter_map(|check| {
            let class = check.class.filter(|class| class.profile == profile)?;
            let blocks = check.quota()?.is_blocking && check.tenant_header().is_some();
            blocks.then(|| (is_default(class.class), check))
        });
        let quotas = Vec::from_iter(quotas);
        if quotas.iter().all(|(is_default, _)| !is_default) {
            for (_, check) in quotas {
                check.takes_unclassed = true;
            }
        }
    }

    /// `owner` is the name of the class that has the gate, or else of the pool.
    pub(crate) fn attach(
        &mut self,
        Gate(checks): &Gate,
        class: Option<ClassId>,
        place: &str,
        owner: &str,
    ) {
        for check in checks {
            let attribute = check.tenant_header();
            let headers = attribute.into_iter().chain(&check.tier_header);
            self.headers.extend(headers.cloned());
            self.untrusted
                .extend(attribute.map(|_| CLIENT_ADDRESS.into()));
            let name = format!("{place}/{}", check.name);
            let mut check = Check {
                id: xxhash_rust::xxh64::xxh64(name.as_bytes(), 0),
                class,
                ..check.clone()
            };
            if let Limit::Quota(quota) = &mut check.limit
                && let Some(rate) = &mut quota.leased_rate
                && rate.pool_id.is_empty()
            {
                rate.pool_id = owner.into();
            }
            self.checks.push(check);
        }
    }
}
