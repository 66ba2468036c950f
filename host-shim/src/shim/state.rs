//! The shim's knowledge, free of I/O. Drivers feed it, and send out what it publishes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::BitOr;
use std::sync::Arc;
use std::time::Duration;

use warmpath_control::scheduler::Event;
use warmpath_core::Time;
use warmpath_core::config::{Config, MAX_POOLS};
use warmpath_core::model::messages::{
    CacheChanges, EAGER_LINGER, Hello, Membership, Readings, Report, SILENCE, ToFilterKind,
};

use super::Locality;
use super::board::Board;
use super::endpoints::{Assignment, Endpoints};
use super::pool::Pool;
use super::problems::{Part, Problems};
use super::replica::Contact;
use super::spans::Spans;

/// The longest that reading up from its peers keeps a new proxy from being ready.
const READING_UP: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct State {
    /// The newest of the attached filters', or the last one if none is attached.
    pub config: Option<Arc<Config>>,
    pub pools: BTreeMap<String, Pool>,
    pub filters: HashMap<u64, Filter>,
    pub endpoints: Endpoints,
    pub locality: Locality,
    /// How many snapshots followers were sent.
    pub transmissions: u64,
    /// Whether the document or the pools have changed, or a cold Envoy has come, since the tasks last followed.
    is_revised: bool,
    /// Totals by refusal code.
    pub refusals: BTreeMap<String, u64>,
    pub shared_data_retries: u64,
    pub problems: Problems,
    pub spans: Spans,
    /// How many callers listen to the requests that are served.
    pub recordings: usize,
    /// The shared data of the last Envoy that came with an empty index.
    pub cold_table: Option<u64>,
    /// When a filter was last turned away, and whether it could be told its replicas.
    stranger: Option<(Time, bool)>,
    /// Whether the first memberships have gone out: all of them, or all that came in time.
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
    is_recording: bool,
    pub table: u64,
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
            is_recording: false,
            table: hello.table,
            config: Arc::new(config),
            configured_at: hello.configured_at,
        };
        self.filters.insert(stream, filter);
        for pool in self.pools.values_mut() {
            pool.gates.is_told = false;
            pool.repeat_watermarks();
        }
        self.follow_newest_config(&hello.memberships, now);
        if hello.memberships.is_empty() && self.cold_table.replace(hello.table) != Some(hello.table)
        {
            self.is_revised = true;
            for pool in self.pools.values_mut() {
                pool.peers.reading_up_until = pool.config.peers.as_ref().map(|_| now + READING_UP);
            }
        }
    }

    /// A filter cannot be attached. If there is no other, its replicas are watched for it all the same.
    pub fn turn_away(&mut self, hello: &Hello, config: Option<Config>, cause: String, now: Time) {
        self.stranger = Some((now, config.is_some()));
        self.problems.set(Part::Link, Some(cause));
        if let Some(config) = config.filter(|_| self.filters.is_empty()) {
            self.follow_config(Arc::new(config), &hello.memberships, now);
        }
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
        self.drop_unused_pools();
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
        self.shared_data_retries += report.retries;
        self.spans.add(report.spans, report.dropped_spans);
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
    pub fn take_mail(&mut self, now: Time) -> Vec<(u64, ToFilterKind)> {
        let mut mail = Vec::new();
        for pool in self.pools.values_mut() {
            // First, because a grant may rest on them.
            if let Some(allowances) = pool.take_allowances() {
                let to_each =
                    |stream: &u64| (*stream, ToFilterKind::Allowances(allowances.clone()));
                mail.extend(self.filters.keys().map(to_each));
            }
            let verdicts = pool.queue.take_verdicts().into_iter();
            mail.extend(
                verdicts.map(|(stream, verdicts)| (stream, ToFilterKind::QueueDecisions(verdicts))),
            );
        }
        if self.has_tickets() {
            self.busy_at = Some(now);
        }
        let is_eager = self
            .busy_at
            .is_some_and(|busy_at| now.since(busy_at) < EAGER_LINGER)
            || self
                .pools
                .values()
                .any(|pool| pool.gates_on_load() || pool.peers.is_connected);
        let is_recording = self.recordings > 0;
        for (stream, filter) in &mut self.filters {
            if std::mem::replace(&mut filter.is_eager, is_eager) != is_eager {
                mail.push((*stream, ToFilterKind::Eager(is_eager)));
            }
            if std::mem::replace(&mut filter.is_recording, is_recording) != is_recording {
                mail.push((*stream, ToFilterKind::Recording(is_recording)));
            }
        }
        mail
    }

    /// Watermarks are for every filter. Stores go into shared data, so one filter of each Envoy will do.
    pub fn take_caches(&mut self) -> Vec<(u64, ToFilterKind)> {
        let mut writers = HashMap::new();
        for (stream, filter) in &self.filters {
            let writer = writers.entry(filter.table).or_default();
            *writer = (filter.configured_at, *stream).max(*writer);
        }
        let mut mail = Vec::new();
        for caches in self.pools.values_mut().filter_map(Pool::take_caches) {
            for (stream, filter) in &self.filters {
                let caches = match writers[&filter.table] == (filter.configured_at, *stream) {
                    true => caches.clone(),
                    false if caches.watermarks.is_empty() => continue,
                    false => CacheChanges {
                        pool: caches.pool.clone(),
                        watermarks: caches.watermarks.clone(),
                        stores: Vec::new(),
                    },
                };
                mail.push((*stream, ToFilterKind::CacheChanges(caches)));
            }
        }
        mail
    }

    /// Whether requests should come here. An empty pool needs them too, or nothing would wake it.
    pub fn is_routing(&self) -> bool {
        let has_replica = |pool: &Pool| {
            pool.replicas
                .values()
                .any(|replica| replica.contact == Contact::Reachable)
        };
        let is_routing =
            |pool: &Pool| pool.drawn.is_some() && (pool.deployment.is_live() || has_replica(pool));
        let has_filter = !self.filters.is_empty() || matches!(self.stranger, Some((_, true)));
        self.has_published
            && has_filter
            && self.pools.values().any(is_routing)
            && !self
                .pools
                .values()
                .any(|pool| pool.peers.reading_up_until.is_some())
    }

    pub fn ca_file(&self) -> Option<&str> {
        self.config.as_ref()?.ca_file.as_deref()
    }

    /// The stream of a filter that has the newest document.
    pub fn newest_filter(&self) -> Option<u64> {
        let newest = self
            .filters
            .iter()
            .max_by_key(|(stream, filter)| (filter.configured_at, **stream));
        newest.map(|(stream, _)| *stream)
    }

    /// A shim that no Envoy has given a document makes pools on demand, so that it can be a controller alone.
    pub fn pool_to_set(&mut self, name: &str, now: Time) -> Option<&mut Pool> {
        if self.config.is_none() && !self.pools.contains_key(name) && self.pools.len() < MAX_POOLS {
            let document = serde_json::json!({"pools": [{"name": name, "discovery": "api"}]});
            let config = Config::from_document(&document).ok()?.pools.pop()?;
            self.pools
                .insert(name.into(), Pool::new(config, &Membership::default(), now));
        }
        self.pools.get_mut(name)
    }

    /// Whether any pool's targets or settings have changed since this was last called.
    pub fn take_revision(&mut self) -> bool {
        let flags = self
            .pools
            .values_mut()
            .map(|pool| &mut pool.is_revised)
            .chain([&mut self.is_revised]);
        flags.map(std::mem::take).fold(false, BitOr::bitor)
    }

    /// Tells whether that changed the board.
    pub fn post(&self, board: &mut Board) -> bool {
        self.pools
            .values()
            .map(|pool| pool.deployment.post(board))
            .fold(false, BitOr::bitor)
    }

    pub fn publish(&mut self, now: Time) -> Publication {
        // One that is still there comes back sooner.
        if self
            .stranger
            .take_if(|(seen, _)| now.since(*seen) > SILENCE)
            .is_some()
        {
            self.problems.set(Part::Link, None);
        }
        self.pools.values_mut().for_each(Pool::review_models);
        Pool::compare_models(&mut self.pools);
        for pool in self.pools.values_mut() {
            pool.draw_up(&self.locality, now);
            pool.measure(now);
        }
        let Some(config) = &self.config else {
            return Publication::default();
        };
        let readings = self
            .pools
            .values_mut()
            .map(|pool| pool.readings(now))
            .collect();
        let mut drawn: Vec<_> = self
            .pools
            .values()
            .filter_map(|pool| pool.drawn.as_ref())
            .collect();
        if config.envoy.eds && !drawn.is_empty() {
            let hosts = drawn.iter().flat_map(|drawn| &drawn.hosts);
            self.endpoints
                .follow(hosts, config.envoy.reentry_address, now);
            drawn.retain(|_| self.endpoints.are_settled());
        }
        self.has_published |= !drawn.is_empty()
            && (drawn.len() == self.pools.len()
                || self.pools.values().any(|pool| pool.has_waited_enough(now)));
        Publication {
            assignment: self.endpoints.assignment().clone(),
            memberships: drawn.iter().map(|drawn| drawn.membership.clone()).collect(),
            readings,
        }
    }

    fn follow_newest_config(&mut self, inherited: &[Membership], now: Time) {
        if let Some(stream) = self.newest_filter() {
            self.follow_config(self.filters[&stream].config.clone(), inherited, now);
        }
    }

    /// One that the document has lost stays for the waiters of the filters that still have it.
    fn drop_unused_pools(&mut self) {
        let configs = self
            .filters
            .values()
            .map(|filter| &filter.config)
            .chain(&self.config);
        let used = HashSet::<_>::from_iter(
            configs
                .flat_map(|config| &config.pools)
                .map(|pool| &pool.name),
        );
        if self.config.is_some() {
            self.is_revised |= self
                .pools
                .extract_if(.., |name, _| !used.contains(name))
                .count()
                > 0;
        }
    }

    fn follow_config(&mut self, config: Arc<Config>, inherited: &[Membership], now: Time) {
        if self.config.as_ref() == Some(&config) {
            return;
        }
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
        for wanted in config.pools.iter().cloned() {
            let name = wanted.name.clone();
            let pool = match self.pools.remove(&name) {
                Some(mut pool) if self.config.is_some() => {
                    pool.configure(wanted, now);
                    pool
                }
                made_on_demand => {
                    let inherited = inherited.iter().find(|membership| membership.pool == name);
                    let mut pool =
                        Pool::new(wanted, inherited.unwrap_or(&Membership::default()), now);
                    if let Some(earlier) = made_on_demand {
                        pool.succeed(earlier, now);
                    }
                    pool
                }
            };
            self.pools.insert(name, pool);
        }
        self.config = Some(config);
        self.drop_unused_pools();
        self.is_revised = true;
    }
}

#[cfg(test)]
mod tests;
