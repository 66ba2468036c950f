//! The shim's whole state: the filters, the configuration that they bring, and its pools.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;
use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::config::{Config, MAX_POOLS};
use warmpath_core::model::messages::{
    EAGER_LINGER, Hello, Membership, Report, RequestOutcome, RequestRecord, SILENCE, Task,
    ToFilterKind,
};

use crate::aliases::Aliases;
use crate::board::Board;
use crate::discovery::{Changes, Poll};
use crate::endpoints::Endpoints;
use crate::event::PoolEvent;
use crate::link::{Link, Mismatch};
use crate::membership::Locality;
use crate::outcomes::Outcomes;
use crate::output::{Output, StreamId};
use crate::peers::PeerUpdate;
use crate::pool::Pool;
use crate::problems::{Part, Problems};
use crate::quotas::{CallResult, Quotas};
use crate::replica::Replica;
use crate::requests::Requests;
use crate::spans::Spans;
use crate::tenants::Tenants;

/// How often readings go out and load is sampled.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);
/// A change is published after this long, together with those that follow it.
const PUBLISH_DELAY: Duration = Duration::from_millis(5);

/// What the control is started with.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where this proxy runs.
    pub locality: Locality,
    /// A random name for this run of the shim.
    pub run_id: u64,
    /// How long a new pool grants nothing. All filters reconnect within the default, so that a
    /// restarted shim knows every waiter before it orders them.
    pub reconnect_grace: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            locality: Locality::default(),
            run_id: 0,
            reconnect_grace: Duration::from_millis(400),
        }
    }
}

/// The progress of a batch job that this proxy runs.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "they are those of OpenAI's batch object")]
pub struct BatchJob {
    pub model: Option<String>,
    pub total: usize,
    pub completed: usize,
    pub failed: usize,
    pub expires_at: u64,
}

/// All that the shim knows and decides. Call [`Self::poll`] after every change.
#[derive(Debug, Default)]
pub struct Control {
    /// False while the process's owner wants no traffic.
    pub is_in_service: bool,
    /// How many callers are recording the requests that are served.
    pub recordings: usize,
    /// What is wrong with the proxy as a whole.
    pub problems: Problems,
    /// The spans that wait for the collector.
    pub spans: Spans,
    /// The other names that clients may ask for.
    pub aliases: Aliases,
    /// The records of open and recent requests.
    pub requests: Requests,
    /// The batch jobs that run here, by id.
    pub batch_jobs: BTreeMap<String, BatchJob>,
    pub(crate) outcomes: Outcomes,
    pub(crate) tenants: Tenants,
    pub(crate) quotas: Quotas,
    pub(crate) link: Link,
    pub(crate) board: Board,
    /// Totals by refusal code.
    pub(crate) refusals: BTreeMap<String, u64>,
    pub(crate) shared_data_retries: u64,
    options: Options,
    /// The newest of the connected filters' configurations, or the last one if no filter is connected.
    config: Option<Arc<Config>>,
    pools: BTreeMap<String, Pool>,
    endpoints: Endpoints,
    /// The shared data of the last Envoy that came with an empty index.
    cold_table: Option<u64>,
    /// When a filter was last rejected, and whether it could be told its replicas.
    rejected: Option<(Time, bool)>,
    /// Whether the configuration or the set of pools has changed since the last publication.
    is_revised: bool,
    /// Whether the first memberships have gone out: all of them, or all that came in time.
    has_published: bool,
    /// Whether the filters have said that those arrived. Before, a request could find some pools unknown.
    is_confirmed: bool,
    publish_at: Time,
    /// When a scheduler last held a ticket.
    busy_at: Option<Time>,
}

impl Control {
    /// A control with no filters and no pools.
    pub fn new(options: Options) -> Self {
        Self {
            board: Board::new(options.run_id),
            options,
            ..Self::default()
        }
    }

    /// The configuration in force.
    pub fn config(&self) -> Option<&Arc<Config>> {
        self.config.as_ref()
    }

    /// The configuration's file of certificate authorities.
    pub fn ca_file(&self) -> Option<&str> {
        self.config.as_ref()?.ca_file.as_deref()
    }

    /// In order of name.
    pub fn pools(&self) -> impl Iterator<Item = &Pool> + Clone {
        self.pools.values()
    }

    /// The same, to change them.
    pub fn pools_mut(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.pools.values_mut()
    }

    /// The pool of this name.
    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.get(name)
    }

    /// The pool of this name, to change it.
    pub fn pool_mut(&mut self, name: &str) -> Option<&mut Pool> {
        self.pools.get_mut(name)
    }

    /// The same, but a shim that no Envoy has configured makes the pool, so that it can be a controller alone.
    pub fn pool_or_create(&mut self, name: &str, now: Time) -> Option<&mut Pool> {
        if self.config.is_none() && !self.pools.contains_key(name) && self.pools.len() < MAX_POOLS {
            let document = serde_json::json!({"pools": [{"name": name, "discovery": "api"}]});
            let config = Config::from_document(&document).ok()?.pools.pop()?;
            let pool = Pool::new(
                config,
                &Membership::default(),
                self.options.reconnect_grace,
                now,
            );
            self.pools.insert(name.into(), pool);
        }
        self.pools.get_mut(name)
    }

    /// How many filters are connected.
    pub fn filters(&self) -> usize {
        self.link.filters.len()
    }

    /// Names the last Envoy that came with an empty index. Each new one needs the peers' history.
    pub fn cold_table(&self) -> Option<u64> {
        self.cold_table
    }

    /// Whether the proxy could route requests. An empty pool needs them too, or nothing would wake it.
    pub fn is_routing(&self) -> bool {
        let is_routing = |pool: &Pool| {
            pool.membership().is_some()
                && (pool.deployment.is_live() || pool.replicas().any(Replica::is_reachable))
        };
        self.has_published
            && (self.filters() > 0 || matches!(self.rejected, Some((_, true))))
            && self.pools().any(is_routing)
            && self
                .pools()
                .all(|pool| pool.peers.catching_up_until.is_none())
    }

    /// Whether requests should come here.
    pub fn is_ready(&self) -> bool {
        self.is_in_service && self.is_confirmed && self.is_routing()
    }

    /// A filter has connected, with a configuration that [`read_hello`](crate::read_hello) accepted.
    pub fn connect(&mut self, hello: &Hello, config: Config, now: Time) -> StreamId {
        let stream = self.link.connect(hello, config);
        self.pools.values_mut().for_each(Pool::connect);
        self.follow_newest_config(&hello.memberships, now);
        self.aliases.inherit(&hello.aliases, now);
        if hello.memberships.is_empty() && self.cold_table.replace(hello.table) != Some(hello.table)
        {
            self.is_revised = true;
            for pool in self.pools.values_mut() {
                pool.peers.catch_up(&pool.config, now);
            }
        }
        self.publish_soon(now);
        stream
    }

    /// A filter cannot work with this shim. Its stream still gets memberships, and if there is no
    /// other filter its replicas are watched for it.
    pub fn reject(&mut self, hello: &Hello, mismatch: Mismatch, now: Time) -> StreamId {
        self.rejected = Some((now, mismatch.config.is_some()));
        self.problems.set(Part::Link, Some(mismatch.cause));
        if let Some(config) = mismatch.config.filter(|_| self.filters() == 0) {
            self.follow_config(config, &hello.memberships, now);
        }
        self.publish_soon(now);
        self.link.open()
    }

    /// A stream has ended.
    pub fn disconnect(&mut self, stream: StreamId, now: Time) {
        let Some(filter) = self.link.disconnect(stream) else {
            return;
        };
        let was_last = self.link.newest(Some(filter.table)).is_none();
        for pool in self.pools.values_mut() {
            pool.disconnect(stream, was_last.then_some(filter.table), now);
        }
        self.quotas.disconnect(stream);
        self.requests.disconnect(stream);
        // On a rollback Envoy reuses the filters that were still draining, with their old date.
        self.follow_newest_config(&[], now);
        self.drop_unused_pools();
        self.publish_soon(now);
    }

    /// A filter has reported.
    pub fn report(&mut self, stream: StreamId, report: Report, now: Time) {
        let Some(filter) = self.link.filters.get_mut(&stream) else {
            return;
        };
        (filter.reports, filter.waiting) = (filter.reports + 1, report.waiting);
        filter.known_pools = report.known_pools as usize;
        let table = filter.table;
        for (name, mut report) in report.pools {
            let served = report
                .served
                .drain(..)
                .map(|served| Output::ServedRequest(name.clone(), served));
            let lookups = report.lookups.drain(..).map(|lookup| {
                let pool = name.clone();
                Output::Lookup {
                    stream,
                    pool,
                    lookup,
                }
            });
            self.link.outputs.extend(served.chain(lookups));
            if let Some(pool) = self.pools.get_mut(&name) {
                if let Some(gates) = &report.gates {
                    let is_alone = !pool.peers.is_connected;
                    self.quotas
                        .report(stream, table, &pool.config, gates, is_alone, now);
                }
                pool.report(stream, table, report, now);
            }
        }
        for result in report.commands {
            self.link.end_command(result);
        }
        for record in report.requests {
            if let Some(ended) = self.requests.add(stream, record) {
                self.count_request(&ended, now);
            }
        }
        self.requests.dropped = self
            .requests
            .dropped
            .saturating_add(report.dropped_requests);
        self.aliases.add_fallbacks(&report.fallbacks);
        self.spans.add(report.spans, report.dropped_spans);
        self.shared_data_retries = self.shared_data_retries.saturating_add(report.retries);
        for (code, count) in report.refusals {
            let total = self.refusals.entry(code).or_default();
            *total = total.saturating_add(count);
        }
    }

    /// How the requests of a pool, and those that reached no pool, have ended in the last ten minutes.
    pub fn outcomes(&self, pool: &str, now: Time) -> impl Serialize + use<> {
        self.outcomes.history(pool, now)
    }

    /// Takes what a driver has found. An unknown pool or replica is ignored.
    pub fn handle(&mut self, pool: &str, event: PoolEvent, now: Time) {
        if let Some(pool) = self.pools.get_mut(pool) {
            match &event {
                PoolEvent::Scripted(_) => self.publish_at = now,
                PoolEvent::Rewrites(rules) => {
                    let problems = self.aliases.set_rewrites(&pool.config, rules, now);
                    pool.deployment.set_rewrite_problems(problems);
                }
                _ => {}
            }
            pool.handle(event, now);
        }
    }

    /// Has the filters accept the [marks](warmpath_core::model::BatchMark) that `key` has signed.
    pub fn set_batch_key(&mut self, key: [u8; 16]) {
        self.link.set_batch_key(key);
    }

    /// Sends a command to the newest filter, and returns its id. `None` while no filter is connected.
    pub fn send_command(&mut self, task: Task, now: Time) -> Option<u64> {
        self.link.send_command(task, now)
    }

    /// Ends whatever a command still holds, unless the command has ended.
    pub fn abandon_command(&mut self, id: u64) {
        self.link.abandon_command(id);
    }

    /// Answers an [`Output::QuotaCall`].
    pub fn quota_call_ended(&mut self, id: u64, result: CallResult, now: Time) {
        self.quotas.call_ended(id, result, now);
    }

    /// An Envoy has accepted this version of the [hosts](Output::Hosts), or 0 if it has none yet.
    pub fn accept_hosts(&mut self, eds_stream: u64, version: u64, now: Time) {
        self.endpoints.accept(eds_stream, version);
        self.publish_soon(now);
    }

    /// An Envoy's EDS stream has ended.
    pub fn close_eds(&mut self, eds_stream: u64, now: Time) {
        self.endpoints.close(eds_stream);
        self.publish_soon(now);
    }

    /// A pool's new choices and its loads, to be written for the peers in that order.
    pub fn take_peer_updates(
        &mut self,
        pool: &str,
        now: Time,
    ) -> Option<(Option<PeerUpdate>, PeerUpdate)> {
        let pool = self.pools.get_mut(pool)?;
        pool.peers
            .take_updates(&pool.replicas, pool.scheduler.spare(), now)
    }

    /// Names this run of the shim to controllers and followers.
    pub fn run_name(&self) -> &str {
        &self.board.host
    }

    /// The snapshots that a follower lacks. They count as sent.
    pub fn answer_follower(&mut self, poll: &Poll) -> Changes {
        self.board.answer(poll)
    }

    /// Has the next [`Self::poll`] publish memberships and readings, without the usual delay.
    pub fn publish(&mut self, now: Time) {
        self.publish_at = now;
    }

    /// Does whatever is due, and returns the work for the driver.
    pub fn poll(&mut self, now: Time) -> Vec<Output> {
        // These go ahead of the first memberships, which let requests through.
        self.link.send_aliases(&self.aliases.update);
        // The second case is a clock that has stepped back.
        if self.publish_at <= now || self.publish_at > now + PUBLISH_INTERVAL {
            self.publish_at = now + PUBLISH_INTERVAL;
            self.publish_pools(now);
        }
        if self.has_published && !self.is_confirmed {
            let mut filters = self.link.filters.values();
            self.is_confirmed = filters.all(|it| it.known_pools >= it.config.pools.len())
                || self.pools().any(|pool| pool.has_waited_enough(now));
        }
        self.quotas.poll(now);
        for (stream, response) in self.quotas.responses.drain(..) {
            self.link
                .send(stream, ToFilterKind::QuotaResponse(response));
        }
        self.link
            .outputs
            .extend(self.quotas.calls.drain(..).map(Output::QuotaCall));

        let (mut is_urgent, mut is_eager) = (false, false);
        for pool in self.pools.values_mut() {
            is_urgent |= pool.flush(&mut self.link, now);
            is_eager |= pool.needs_fresh_loads();
            if pool.scheduler().is_urgent() {
                self.busy_at = Some(now);
            }
        }
        if is_urgent {
            self.publish_soon(now);
        }
        is_eager |= self
            .busy_at
            .is_some_and(|busy_at| now.since(busy_at) < EAGER_LINGER);
        self.link.finish(is_eager, self.recordings > 0);
        std::mem::take(&mut self.link.outputs)
    }

    /// When [`Self::poll`] is next due, if nothing happens first.
    pub fn next_deadline(&self) -> Time {
        let pools = self.pools().filter_map(Pool::next_deadline);
        pools
            .chain(self.quotas.next_deadline())
            .fold(self.publish_at, Time::min)
    }

    fn count_request(&mut self, record: &RequestRecord, now: Time) {
        self.outcomes.add(record, now);
        self.tenants.add(record);
        self.aliases.add_request(record);
        if let Some(pool) = record.pool.as_ref().and_then(|it| self.pools.get_mut(it)) {
            pool.journal.add_request(record);
        }
        // A replica may well answer a health check, and fail every request.
        for attempt in record.attempts.iter().filter(|_| !record.is_query) {
            let is_answered =
                record.outcome() == RequestOutcome::Answered && attempt.fault.is_none();
            if let Some(pool) = self.pools.get_mut(&attempt.label.pool) {
                pool.replicas.note_attempt(attempt, is_answered, now);
            }
        }
    }

    fn publish_soon(&mut self, now: Time) {
        self.publish_at = self.publish_at.min(now + PUBLISH_DELAY);
    }

    fn publish_pools(&mut self, now: Time) {
        // A rejected filter that is still there comes back sooner.
        if self
            .rejected
            .take_if(|(at, _)| now.since(*at) > SILENCE)
            .is_some()
        {
            self.problems.set(Part::Link, None);
        }
        self.pools.values_mut().for_each(|pool| pool.review(now));
        self.compare_models();
        for pool in self.pools.values_mut() {
            // Readings go ahead of memberships, so that a new replica is known to be cold when it joins.
            pool.publish(&self.options.locality, &mut self.link, now);
            self.is_revised |= std::mem::take(&mut pool.unpublished.jobs);
        }
        self.outcomes.tick(now);
        let problem = self.aliases.problem(&self.pools);
        self.problems.set(Part::Aliases, problem);
        if std::mem::take(&mut self.is_revised) {
            self.link.outputs.push(Output::Revised);
            let pools = self.pools.values();
            if pools
                .filter(|pool| pool.deployment.post(&mut self.board))
                .count()
                > 0
            {
                self.link.outputs.push(Output::BoardChanged);
            }
        }

        let memberships = Vec::from_iter(self.pools.values().filter_map(Pool::membership));
        let Some(config) = self.config.as_ref().filter(|_| !memberships.is_empty()) else {
            return;
        };
        if config.envoy.eds {
            let hosts = self.pools.values().flat_map(|pool| &pool.hosts);
            let assignment = self
                .endpoints
                .follow(hosts, config.envoy.reentry_address, now);
            self.link
                .outputs
                .extend(assignment.cloned().map(Output::Hosts));
            if !self.endpoints.are_settled() {
                return;
            }
        }
        self.has_published |= memberships.len() == self.pools.len()
            || self.pools().any(|pool| pool.has_waited_enough(now));
        for membership in memberships {
            self.link.send_membership(membership);
        }
    }

    /// Tells each pool whether a request for an unknown name may be meant for another pool's model.
    fn compare_models(&mut self) {
        let is_chosen_by_model = |pool: &Pool| pool.config.routes.is_empty();
        let rivals = self.pools().filter(|pool| is_chosen_by_model(pool));
        let bases = Vec::from_iter(rivals.map(|pool| pool.models.only_base()));
        let differ = bases
            .windows(2)
            .any(|pair| pair[0].is_none() || pair[0] != pair[1]);
        for pool in self.pools.values_mut() {
            let has_rival = differ && is_chosen_by_model(pool);
            pool.unpublished.membership |=
                std::mem::replace(&mut pool.models.has_rival, has_rival) != has_rival;
        }
    }

    fn follow_newest_config(&mut self, inherited: &[Membership], now: Time) {
        if let Some((_, filter)) = self.link.newest(None) {
            self.follow_config(filter.config.clone(), inherited, now);
        }
    }

    fn follow_config(&mut self, config: Arc<Config>, inherited: &[Membership], now: Time) {
        if self.config.as_ref() == Some(&config) {
            return;
        }
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
        for document in config.pools.iter().cloned() {
            let name = document.name.clone();
            if let Some(pool) = self.pools.get_mut(&name).filter(|_| self.config.is_some()) {
                pool.deploy(now, |deployment| deployment.set_document(document));
                continue;
            }
            let inherited = inherited.iter().find(|membership| membership.pool == name);
            let grace = self.options.reconnect_grace;
            let mut pool = Pool::new(
                document,
                inherited.unwrap_or(&Membership::default()),
                grace,
                now,
            );
            pool.peers.needs_history = self.cold_table.is_some();
            if let Some(created) = self.pools.remove(&name) {
                pool.deploy(now, |deployment| deployment.take_over(created.deployment));
            }
            self.pools.insert(name, pool);
        }
        self.aliases.configure(config.clone(), now);
        self.tenants.configure(&config);
        (self.config, self.is_revised) = (Some(config), true);
        self.drop_unused_pools();
    }

    /// A pool that the document has lost stays for the waiters of the filters that still have it.
    fn drop_unused_pools(&mut self) {
        let Some(current) = &self.config else { return };
        let configs = self.link.filters.values().map(|filter| &filter.config);
        let pools = configs.chain([current]).flat_map(|config| &config.pools);
        let used = HashSet::<_>::from_iter(pools.map(|pool| &pool.name));
        self.is_revised |= self
            .pools
            .extract_if(.., |name, _| !used.contains(name))
            .count()
            > 0;
    }
}

#[cfg(test)]
mod tests;
