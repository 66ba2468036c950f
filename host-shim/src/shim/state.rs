//! The shim's knowledge, free of I/O. Drivers feed it, and send out what it publishes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::Config;
use warmpath_core::link::{DownKind, Hello, Membership, Readings, Report};
use warmpath_core::scheduler::Event;

use super::endpoints::{Assignment, Endpoints};
use super::pool::Pool;

/// Filters stay eager this long after the last waiter, as more are likely to come.
const EAGER_LINGER: Duration = Duration::from_millis(250);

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
    /// When a scheduler last held a ticket.
    busy_at: Option<Time>,
    streams: u64,
}

/// A filter that is attached.
#[derive(Debug)]
pub struct Filter {
    pub waiting: u32,
    /// Whether it has been asked to report every change at once.
    is_eager: bool,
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
            is_eager: false,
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
        let was_last = self
            .filters
            .values()
            .all(|filter| filter.table != gone.table);
        for pool in self.pools.values_mut() {
            pool.detach(stream, was_last.then_some(gone.table), now);
        }
        // On a rollback Envoy reuses the filters that were still draining, with their old date.
        self.follow_newest_config(&[], now);
    }

    pub fn report(&mut self, stream: u64, report: Report, now: Time) {
        let Some(filter) = self.filters.get_mut(&stream) else {
            return;
        };
        filter.waiting = report.waiting;
        for (name, report) in report.pools {
            if let Some(pool) = self.pools.get_mut(&name) {
                pool.report(stream, filter.table, report, now);
            }
        }
        for (code, count) in report.refusals {
            *self.refusals.entry(code).or_default() += count;
        }
    }

    /// When [`Self::advance`] is next due.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        self.pools
            .values()
            .filter_map(|pool| pool.queue.scheduler.next_deadline(now))
            .min()
    }

    pub fn advance(&mut self, now: Time) {
        self.pools
            .values_mut()
            .for_each(|pool| pool.queue.handle(Event::Timer, now));
    }

    pub fn has_tickets(&self) -> bool {
        self.pools
            .values()
            .any(|pool| !pool.queue.scheduler.is_idle())
    }

    /// What single filters must hear at once, by stream.
    pub fn take_mail(&mut self, now: Time) -> Vec<(u64, DownKind)> {
        let verdicts = self
            .pools
            .values_mut()
            .flat_map(|pool| pool.queue.take_verdicts());
        let mut mail: Vec<_> = verdicts
            .map(|(stream, verdicts)| (stream, DownKind::Verdicts(verdicts)))
            .collect();
        if self.has_tickets() {
            self.busy_at = Some(now);
        }
        let is_eager = self
            .busy_at
            .is_some_and(|busy_at| now.since(busy_at) < EAGER_LINGER);
        for (stream, filter) in self
            .filters
            .iter_mut()
            .filter(|(_, filter)| filter.is_eager != is_eager)
        {
            filter.is_eager = is_eager;
            mail.push((*stream, DownKind::Eager(is_eager)));
        }
        mail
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
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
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
