//! The shim's knowledge, free of I/O. Drivers feed it, and send out what it publishes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use warmpath_core::Time;
use warmpath_core::config::Config;
use warmpath_core::link::{Hello, Membership, Readings, Report};

use super::endpoints::{Assignment, Endpoints};
use super::pool::Pool;

#[derive(Debug, Default)]
pub struct State {
    /// The newest of the attached filters', or the last one if none is attached.
    pub config: Option<Arc<Config>>,
    pub pools: BTreeMap<String, Pool>,
    pub filters: HashMap<u64, Filter>,
    pub endpoints: Endpoints,
    /// Totals by refusal code.
    pub refusals: BTreeMap<String, u64>,
    /// Whether a membership has ever gone out.
    has_published: bool,
    streams: u64,
}

/// A filter that is attached.
#[derive(Debug)]
pub struct Filter {
    pub waiting: u32,
    table: u64,
    config: Arc<Config>,
    configured_at: u64,
}

/// What Envoy and the filters should be told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Publication {
    pub assignment: Assignment,
    /// Empty while some Envoy lacks a member's host.
    pub memberships: Vec<Membership>,
    pub readings: Vec<Readings>,
}

impl State {
    pub fn next_stream(&mut self) -> u64 {
        self.streams += 1;
        self.streams
    }

    pub fn attach(&mut self, stream: u64, hello: &Hello, config: Config, now: Time) {
        let filter = Filter {
            waiting: 0,
            table: hello.table,
            config: Arc::new(config),
            configured_at: hello.configured_at,
        };
        self.filters.insert(stream, filter);
        self.follow_newest_config(&hello.memberships, now);
    }

    pub fn detach(&mut self, stream: u64, now: Time) {
        let Some(gone) = self.filters.remove(&stream) else {
            return;
        };
        if self
            .filters
            .values()
            .all(|filter| filter.table != gone.table)
        {
            self.pools
                .values_mut()
                .for_each(|pool| pool.mirror.forget(gone.table));
        }
        // On a rollback Envoy reuses the filters that were still draining, with their old date.
        self.follow_newest_config(&[], now);
    }

    pub fn report(&mut self, stream: u64, report: Report) {
        let Some(filter) = self.filters.get_mut(&stream) else {
            return;
        };
        filter.waiting = report.waiting;
        for (name, report) in &report.pools {
            if let Some(pool) = self.pools.get_mut(name) {
                pool.report(filter.table, report);
            }
        }
        for (code, count) in report.refusals {
            *self.refusals.entry(code).or_default() += count;
        }
    }

    /// Whether a request that arrives now has a replica to go to.
    pub fn is_routing(&self) -> bool {
        let mut replicas = self.pools.values().flat_map(|pool| pool.replicas.values());
        self.has_published
            && !self.filters.is_empty()
            && replicas.any(|replica| replica.contact == super::replica::Contact::Reachable)
    }

    pub fn publish(&mut self, now: Time) -> Publication {
        let Some(config) = &self.config else {
            return Publication::default();
        };
        let readings = self.pools.values_mut().map(Pool::readings).collect();
        let mut memberships: Vec<&Membership> = self
            .pools
            .values_mut()
            .filter_map(|pool| pool.membership(now))
            .collect();
        self.endpoints
            .follow(&memberships, config.envoy.reentry_address, now);
        if !self.endpoints.are_settled() {
            memberships.clear();
        }
        self.has_published |= !memberships.is_empty();
        Publication {
            assignment: self.endpoints.assignment().clone(),
            memberships: memberships.into_iter().cloned().collect(),
            readings,
        }
    }

    fn follow_newest_config(&mut self, inherited: &[Membership], now: Time) {
        let newest = self
            .filters
            .values()
            .max_by_key(|filter| filter.configured_at)
            .map(|filter| &filter.config);
        let Some(config) = newest
            .filter(|newest| Some(*newest) != self.config.as_ref())
            .cloned()
        else {
            return;
        };
        let mut previous = std::mem::take(&mut self.pools);
        for wanted in config.pools.iter().cloned() {
            let name = wanted.name.clone();
            let pool = match previous.remove(&name) {
                Some(mut pool) => {
                    pool.configure(wanted, now);
                    pool
                }
                None => {
                    let inherited = inherited.iter().find(|membership| membership.pool == name);
                    Pool::new(wanted, inherited.cloned().unwrap_or_default(), now)
                }
            };
            self.pools.insert(name, pool);
        }
        self.config = Some(config);
    }
}

#[cfg(test)]
mod tests;
