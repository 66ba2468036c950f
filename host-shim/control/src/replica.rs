//! All that the shim knows of one replica, from its polls and the filters' reports.

mod failures;
mod foreign;
mod hangs;
mod health;
mod names;
mod state;
mod stats;
mod tiers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::{KvEvents, PoolConfig, ReplicaConfig};
use warmpath_core::model::messages::{
    Adapters, Engine, Member, Membership, ReplicaLoad, TierCosts, Traffic, Watermarks,
};
use warmpath_core::model::{DEFAULT_CACHE_TOKENS, ReplicaId, adapter_id};

use self::failures::Failures;
use self::foreign::OutsideLoad;
use self::hangs::Limits;
pub use self::hangs::silence_limit;
pub(crate) use self::health::Contact;
use self::health::{Health, Pause};
use self::names::{Listed, Names};
pub(crate) use self::names::{is_unchecked, is_wildcard};
pub(crate) use self::state::State;
pub(crate) use self::stats::CacheUse;
use self::stats::EngineStats;
use self::tiers::Tiers;
use crate::caches::EventStatus;
use crate::conversations::CacheSpec;
use crate::engine::{Answer, EventSource, Metrics, Observation, ProbeTarget, Profile};

/// The progress of a warm-up is published in this many steps.
const WARM_UP_STEPS: f64 = 20.0;

/// One engine, or one data-parallel rank of an engine.
#[derive(Debug)]
pub struct Replica {
    /// Its entry in the document or the source, with the pool's defaults.
    pub config: ReplicaConfig,
    /// Its slot and generation.
    pub id: ReplicaId,
    /// Its data-parallel rank as metrics and events name it, if several ranks share its URL.
    pub rank: Option<u32>,
    /// Its position among those ranks, which is how requests name it.
    pub local_rank: Option<u32>,
    /// The address at which it was last polled.
    pub address: Option<SocketAddr>,
    /// The server that it runs.
    pub engine: Engine,
    /// Its engine's set-up.
    pub profile: Profile,
    /// When it last lost its cache.
    pub cleared_at: Time,
    /// What this proxy has booked on it, as of `booked_at`.
    pub booked: ReplicaLoad,
    /// When its source dropped it. It stays until its requests have ended.
    pub removed_at: Option<Time>,
    /// How many ranks share its URL.
    pub(crate) ranks: u32,
    pub(crate) is_drained: bool,
    /// When it joined a pool that was already serving, or came back to one.
    pub(crate) joined_at: Option<Time>,
    pub(crate) restarts: u64,
    pub(crate) health: Health,
    pub(crate) failures: Failures,
    /// One line for each route that the shim could not read in its last poll.
    pub(crate) unread: Vec<String>,
    /// The header with its API key.
    pub(crate) authorization: Option<String>,
    pub(crate) names: Names,
    pub(crate) stats: EngineStats,
    pub(crate) outside: OutsideLoad,
    /// Present while its cache events are followed.
    pub(crate) events: Option<EventStatus>,
    tiers: Tiers,
    booked_at: Time,
    traffic: Traffic,
    cache_epoch: u32,
}

impl Replica {
    pub(crate) fn new(config: ReplicaConfig, id: ReplicaId) -> Self {
        Self {
            config,
            id,
            rank: None,
            local_rank: None,
            address: None,
            engine: Engine::Unknown,
            profile: Profile::default(),
            cleared_at: Time::default(),
            booked: ReplicaLoad::default(),
            removed_at: None,
            ranks: 1,
            is_drained: false,
            joined_at: None,
            restarts: 0,
            health: Health::default(),
            failures: Failures::default(),
            unread: Vec::new(),
            authorization: None,
            names: Names::default(),
            stats: EngineStats::default(),
            outside: OutsideLoad::default(),
            events: None,
            tiers: Tiers::default(),
            booked_at: Time::default(),
            traffic: Traffic::default(),
            cache_epoch: 0,
        }
    }

    /// Carries on from what an earlier shim told the filters.
    pub(crate) fn inherit(
        config: ReplicaConfig,
        member: &Member,
        membership: &Membership,
        now: Time,
    ) -> Self {
        let mut replica = Self {
            address: member.address.parse().ok(),
            engine: member.engine(),
            rank: member.global_rank.or(member.rank),
            local_rank: member.rank,
            ranks: member.ranks,
            profile: Profile {
                prefills: member.bootstraps && member.prefills,
                decodes: member.bootstraps && !member.prefills,
                bootstrap_port: member.bootstrap_port.and_then(|port| port.try_into().ok()),
                speaks_nixl: member.speaks_nixl,
                ..Profile::default()
            },
            health: Health::inherit(member, now),
            authorization: member.authorization.clone(),
            names: Names::inherit(member, membership),
            cache_epoch: member.cache_epoch,
            tiers: Tiers::new(Some(member.host_cache_tokens).filter(|tokens| *tokens > 0)),
            ..Self::new(config, member.id())
        };
        replica.stats.cache_tokens = Some(member.cache_tokens).filter(|_| !member.is_cache_guessed);
        replica
    }

    /// Its URL, and its rank if it has one.
    pub(crate) fn label(&self) -> String {
        self.with_rank(self.config.url.to_string())
    }

    /// Its source's name for it, and its rank if it has one.
    pub(crate) fn name(&self) -> String {
        self.with_rank(self.config.name())
    }

    fn with_rank(&self, engine: String) -> String {
        match self.rank {
            Some(rank) => format!("{engine}@{rank}"),
            None => engine,
        }
    }

    /// What this proxy has sent it since the shim started.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Whether it answered the last poll.
    pub fn is_reachable(&self) -> bool {
        self.health.contact == Contact::Reachable
    }

    /// Whether it prefills for others. What SGLang says of itself overrules a role.
    fn prefills(&self) -> bool {
        self.profile.prefills || (self.config.has_stage("prefill") && !self.profile.decodes)
    }

    fn decodes(&self) -> bool {
        self.profile.decodes || (self.config.decodes() && !self.profile.prefills)
    }

    /// The stage that it runs, unless it runs both.
    pub(crate) fn stage(&self) -> Option<&'static str> {
        match (self.prefills(), self.decodes()) {
            (true, false) => Some("prefill"),
            (false, true) if self.profile.decodes || self.config.role.is_some() => Some("decode"),
            _ => None,
        }
    }

    /// Whether it runs a stage that filters route to, and is not on its way out.
    pub(crate) fn is_routable(&self) -> bool {
        !self.is_leaving() && (self.decodes() || self.prefills())
    }

    fn is_leaving(&self) -> bool {
        self.removed_at.is_some() || self.is_drained
    }

    /// The models that it is configured with or lists.
    pub fn models(&self) -> Option<&[String]> {
        match (&self.config.models, &self.names.listed) {
            (Some(models), _) | (None, Listed::Models(models)) => Some(models),
            _ => None,
        }
    }

    /// Its first model, or else the first that the pool declares.
    pub fn default_model<'a>(&'a self, pool: &'a PoolConfig) -> Option<&'a String> {
        self.models().unwrap_or(&pool.models).first()
    }

    /// The other names that it takes, each with its model. A replica that is configured with its
    /// models is sent no name that its engine merely fails to check.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let aliases = self.names.aliases.iter();
        aliases.filter(|(alias, model)| match &self.config.models {
            Some(models) => models.contains(model) && !is_unchecked(alias),
            None => true,
        })
    }

    /// The names of the adapters that it has loaded.
    pub(crate) fn adapter_names(&self) -> BTreeSet<&String> {
        let reported = self
            .stats
            .metrics
            .iter()
            .flat_map(|metrics| &metrics.adapters);
        reported.chain(&self.config.adapters).collect()
    }

    pub(crate) fn adapters(&self) -> Option<Adapters> {
        let reported_limit = self
            .stats
            .metrics
            .as_ref()
            .and_then(|metrics| metrics.max_lora);
        let names = self.adapter_names().into_iter();
        let adapters = Adapters {
            loaded: names.map(|name| adapter_id(name)).collect(),
            limit: self.config.max_lora.map(Into::into).or(reported_limit),
        };
        (adapters != Adapters::default()).then_some(adapters)
    }

    pub(crate) fn cache_tokens(&self) -> u64 {
        self.known_cache_tokens().unwrap_or(DEFAULT_CACHE_TOKENS)
    }

    pub(crate) fn known_cache_tokens(&self) -> Option<u64> {
        let configured = self.config.cache_tokens.map(u64::from);
        configured.or(self.stats.cache_tokens)
    }

    /// The size of its cache's tier in host memory, if it has one of known size.
    pub(crate) fn host_cache_tokens(&self) -> Option<u64> {
        let configured = self.config.host_cache_tokens.map(u64::from);
        configured.or(self.tiers.host_tokens)
    }

    /// The tokens that it keeps on its GPU or in host memory.
    pub(crate) fn memory_tokens(&self) -> u64 {
        self.cache_tokens()
            .max(self.host_cache_tokens().unwrap_or(0))
    }

    pub(crate) fn tier_costs(&self) -> Option<TierCosts> {
        let rate = Some(self.booked.prefill_rate).filter(|rate| *rate > 0.0);
        self.tiers.costs(rate?)
    }

    /// Its cache, for the admission of conversations. No request is parked on a guess of the size.
    pub(crate) fn cache_spec(&self) -> Option<CacheSpec> {
        let is_usable = self.is_routable() && self.is_reachable() && self.booked.prefill_rate > 0.0;
        let events = self.events.as_ref().filter(|events| events.is_exact);
        let marks = events.map(|events| events.watermarks);
        let host_tokens = self.host_cache_tokens();
        let is_offloaded = marks.is_some_and(|marks| marks.host.is_some());
        let in_memory = |marks: Watermarks| marks.gpu.min(marks.host.unwrap_or(u64::MAX));
        Some(CacheSpec {
            tokens: self
                .known_cache_tokens()
                .max(host_tokens)
                .filter(|_| is_usable)?,
            prefill_rate: self.booked.prefill_rate,
            evicted_until: marks.map(|marks| Time::from_nanos(in_memory(marks))),
            is_unmeasured: is_offloaded && host_tokens.is_none(),
            pulls: self.config.p2p_port.is_some(),
        })
    }

    /// The share of its warm-up that is left, if any is.
    pub(crate) fn coldness(&self, warm_up: Duration, now: Time) -> Option<f64> {
        let left = warm_up.saturating_sub(now.since(self.joined_at?));
        (!left.is_zero())
            .then(|| (left.div_duration_f64(warm_up) * WARM_UP_STEPS).ceil() / WARM_UP_STEPS)
    }

    /// How full its late-binding window is, from 0 to 1.
    pub(crate) fn window_fill(&self, now: Time) -> f64 {
        self.booked.window_fill(now.since(self.booked_at))
    }

    pub(crate) fn is_backed_off(&self, now: Time) -> bool {
        now.since(self.booked_at) < Duration::from_micros(self.booked.backoff_micros)
    }

    pub(crate) fn state(&self, warm_up: Duration, now: Time) -> State {
        let Health { contact, hangs, .. } = &self.health;
        match (contact, self.health.pause()) {
            _ if self.is_leaving() && self.booked.requests > 0 => State::Draining,
            _ if self.is_leaving() => State::Drained,
            (Contact::NotYet, _) => State::Starting,
            (_, Some(Pause::Loading)) => State::Loading,
            (_, Some(Pause::Sleeping)) => State::Sleeping,
            _ if hangs.is_frozen() => State::Frozen,
            (_, Some(Pause::Draining)) => State::Draining,
            (Contact::Lost(_), _) => State::Unreachable,
            (Contact::Dead(_), _) => State::Dead,
            _ if !self.is_routable() => State::Standby,
            _ if hangs.is_suspect() || self.booked.is_unhealthy(now.since(self.booked_at)) => {
                State::Ailing
            }
            _ if self.failures.is_failing(now) => State::Failing,
            _ if self.coldness(warm_up, now).is_some() => State::Warming,
            _ => State::Serving,
        }
    }

    /// Why it is in a `state` other than serving, if there is more to say than the state.
    pub(crate) fn problem(&self, state: State, now: Time) -> Option<String> {
        let is_avoided = matches!(state, State::Ailing | State::Failing);
        let failure = || self.failures.cause(now).filter(|_| is_avoided);
        self.health.problem().or_else(failure)
    }

    /// Logs when it starts to fail its requests, and when it stops.
    pub(crate) fn log_failures(&mut self, now: Time) {
        let is_ejected = now.since(self.booked_at).as_micros() < self.booked.ejected_micros.into();
        if !self.failures.is_logged
            && (is_ejected || self.failures.is_failing(now))
            && let Some(cause) = self.failures.cause(now)
        {
            tracing::warn!("{} is failing: {cause}", self.label());
            self.failures.is_logged = true;
        } else if self.failures.is_logged && !is_ejected && self.failures.has_recovered(now) {
            tracing::info!("{} no longer fails its requests", self.label());
            self.failures.is_logged = false;
        }
    }

    /// Its entry in the membership. A replica that lists no models serves those that the pool
    /// `declared`, or any. If it never answered, it is offered requests only while no model is known.
    pub(crate) fn member(&self, declared: &[String], any_model_is_known: bool) -> Option<Member> {
        let is_unlisted = self.models().is_none()
            && (self.names.listed == Listed::Nothing || !any_model_is_known);
        let models = self.models().or(is_unlisted.then_some(declared));
        let bootstrap_port = self
            .profile
            .bootstrap_port
            .filter(|_| self.profile.prefills);
        Some(Member {
            slot: self.id.slot.into(),
            generation: self.id.generation,
            cache_epoch: self.cache_epoch,
            url: self.config.url.to_string(),
            address: self.address?.to_string(),
            host: self.config.origin().authority(),
            reachable: self.health.is_healthy(),
            frozen: self.health.hangs.is_frozen(),
            paused: self.health.pause().is_some(),
            health_epoch: self.health.hangs.epoch,
            aliases: self.aliases().map(|(alias, _)| alias.clone()).collect(),
            models: [models.unwrap_or_default(), &self.config.adapters].concat(),
            name: self.config.name(),
            rank: self.local_rank,
            global_rank: self.rank,
            ranks: self.ranks,
            prefills: self.prefills(),
            only_prefills: !self.decodes(),
            bootstraps: self.profile.prefills || self.profile.decodes,
            bootstrap_port: bootstrap_port.map(Into::into),
            speaks_nixl: self.profile.speaks_nixl,
            serves_any_model: is_unlisted && declared.is_empty(),
            authorization: self.authorization.clone(),
            cache_tokens: self.cache_tokens(),
            is_cache_guessed: self.known_cache_tokens().is_none(),
            host_cache_tokens: self.host_cache_tokens().unwrap_or(0),
            p2p_port: self
                .config
                .p2p_port
                .map(|port| u32::from(port.get()) + self.rank.unwrap_or(0)),
            max_ongoing_requests: self.config.max_ongoing_requests.map(Into::into),
            max_num_batched_tokens: self.config.max_num_batched_tokens.map(Into::into),
            engine: self.engine.into(),
            ..Member::default()
        })
    }

    /// Where its cache events are. `None` if it has none that can be told from its other ranks'.
    pub fn event_source(&self) -> Option<EventSource> {
        let host = self.address?.ip();
        match (&self.config.kv_events, self.rank, &self.profile.events[..]) {
            (Some(KvEvents::Advertised(false)), ..) => None,
            (
                Some(KvEvents::At {
                    port,
                    replay_port,
                    topic,
                }),
                rank,
                _,
            ) => Some(EventSource::at(
                host,
                rank.unwrap_or(0),
                *port,
                *replay_port,
                topic,
            )),
            (_, None, [(_, only)]) => Some(only.clone()),
            (_, rank, sources) => Some(
                sources
                    .iter()
                    .find(|(own, _)| Some(*own) == rank)?
                    .1
                    .clone(),
            ),
        }
    }

    /// Whether it seems hung, and should be sent probes.
    pub fn wants_probe(&self) -> bool {
        let loads_on_demand = self.engine == Engine::Ollama || self.names.loads_on_demand;
        self.health.pause().is_none() && self.health.hangs.wants_probe(loads_on_demand)
    }

    /// What a probe should ask for.
    pub fn probe_target(&self, pool: &PoolConfig) -> ProbeTarget {
        match self.profile.prefills || self.profile.decodes {
            true => ProbeTarget::Nothing,
            false => self.names.probe_target(self.default_model(pool)),
        }
    }

    pub(crate) fn hang_limits(&self, hang_timeout: Duration) -> Limits {
        Limits {
            hang_timeout,
            is_slow: matches!(self.engine, Engine::Ollama | Engine::LlamaCpp),
        }
    }

    /// Takes the ledger's figures.
    pub(crate) fn set_booked(&mut self, load: ReplicaLoad, now: Time) {
        (self.booked, self.booked_at) = (load, now);
        self.health.hangs.booked(&load, now);
        self.outside.booked(load.requests, now);
    }

    /// Takes what a filter has sent it since the filter's last report.
    pub(crate) fn add_traffic(&mut self, traffic: &Traffic, now: Time) {
        for (total, more) in [
            (&mut self.traffic.requests, traffic.requests),
            (&mut self.traffic.prompt_tokens, traffic.prompt_tokens),
            (&mut self.traffic.cached_tokens, traffic.cached_tokens),
            (&mut self.traffic.pulled_tokens, traffic.pulled_tokens),
            (&mut self.traffic.reentries, traffic.reentries),
            (
                &mut self.traffic.continued_streams,
                traffic.continued_streams,
            ),
            (&mut self.traffic.cut_streams, traffic.cut_streams),
            (&mut self.traffic.failures, traffic.failures),
        ] {
            *total = total.saturating_add(more);
        }
        self.stats.prompts.sent(traffic);
        self.tiers.asked_to_pull(traffic.pulled_tokens);
        if traffic.prefilled_prompts > 0 {
            self.health.hangs.served(now);
        }
    }

    /// Takes a poll's result.
    pub(crate) fn observe(&mut self, observation: Observation, hang_timeout: Duration, now: Time) {
        let address = observation.address().or(self.address);
        if self.address.is_some() && self.address != address {
            self.restarted(now);
        }
        self.address = address;

        let mut metrics = Metrics::default();
        match observation {
            Observation::Unresolved { cause } | Observation::Unreachable { cause, .. } => {
                self.health.unreachable(cause, now);
            }
            Observation::Absent { cause, .. } => self.health.dead(cause, None, now),
            Observation::Loading { .. } => {
                let cause = "it is still loading: its /v1/models answers 503".into();
                self.health.dead(cause, Some(Pause::Loading), now);
            }
            Observation::Silent { waited, .. } => self.health.silent(waited, hang_timeout, now),
            Observation::Answered { answer, .. } => {
                metrics = self
                    .take_answer(*answer, hang_timeout, now)
                    .unwrap_or_default();
                self.health.contact = Contact::Reachable;
            }
        }
        self.outside
            .estimate(&metrics, self.booked.requests, self.cache_tokens(), now);
    }

    /// Returns the metrics of this replica's rank.
    fn take_answer(
        &mut self,
        mut answer: Answer,
        hang_timeout: Duration,
        now: Time,
    ) -> Option<Metrics> {
        if answer.engine != Engine::Unknown {
            self.engine = answer.engine;
        }
        if let Some(profile) = answer.profile {
            self.stats.cache_tokens = profile.cache_tokens.or(self.stats.cache_tokens);
            self.profile = profile;
        }
        (self.unread, self.authorization) = (answer.unread, answer.authorization);
        let mut metrics = answer.metrics;
        if let Some(rank) = self.rank {
            metrics = metrics.and_then(|mut all| all.ranks.remove(&rank));
            answer.loads.retain(|load| load.dp_rank == rank);
        }
        let was_gone =
            std::mem::take(&mut self.health.was_gone) && self.names.listed != Listed::NeverAnswered;
        // With no counters to say otherwise, an engine that was gone has restarted.
        let shows_age = |metrics: &Metrics| metrics.started.is_some() || metrics.prompt_tokens > 0;
        if (was_gone && !metrics.as_ref().is_some_and(shows_age))
            || metrics
                .as_ref()
                .is_some_and(|metrics| self.stats.is_restart(metrics))
        {
            self.restarted(now);
        }
        if let Some(listing) = answer.listing {
            self.names.update(listing, self.engine, &self.profile);
        }

        let was_paused = self.health.pause().is_some();
        if let Some(is_ready) = answer.is_ready {
            self.health.set_ready(is_ready);
        }
        if let Some(metrics) = &metrics {
            // vLLM frees its cache to sleep.
            if metrics.is_asleep && !self.health.is_asleep {
                self.forget_cache(now);
            }
            self.health.is_asleep = metrics.is_asleep;
            let measured = self.events.as_ref().and_then(|events| events.host_tokens);
            self.tiers.update(metrics, measured, now);
        }
        if was_paused && self.health.pause().is_none() {
            self.health.hangs.reset(now);
        }
        let counters = self.stats.update(metrics.as_ref(), answer.loads, now);
        let limits = self.hang_limits(hang_timeout);
        self.health.hangs.answered(counters, limits, now);
        metrics
    }

    pub(crate) fn restarted(&mut self, now: Time) {
        tracing::info!("{} has restarted; its cache is forgotten", self.config.url);
        self.restarts += 1;
        self.health.hangs.reset(now);
        (self.health.is_asleep, self.failures) = Default::default();
        (self.stats.metrics, self.stats.prompts, self.tiers) = Default::default();
        self.forget_cache(now);
    }

    pub(crate) fn forget_cache(&mut self, now: Time) {
        self.cleared_at = now;
        self.cache_epoch = self.cache_epoch.wrapping_add(1);
    }
}
