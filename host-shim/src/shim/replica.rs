//! All that the shim knows of one replica, folded from its polls and the filters' reports.

mod foreign;
mod names;
mod polls;
mod progress;
mod service;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use warmpath_core::Time;
use warmpath_core::config::ReplicaConfig;
use warmpath_core::model::messages::{
    Adapters, Engine, ForeignLoad, LoadReport, Member, Membership, ReplicaLoad, Traffic,
};
use warmpath_core::model::{DEFAULT_CACHE_TOKENS, ReplicaId, adapter_id};

use self::foreign::ForeignRequests;
use self::names::{Listed, Names};
pub use self::names::{is_unchecked, is_wildcard};
use self::progress::Progress;
pub use self::progress::silence_limit;
pub use self::service::Pause;
use self::service::Readiness;
use super::journal::CacheUse;
use super::pool::EventRecord;
use super::token_ratio::PromptCounts;
use crate::engine::loads::RankLoad;
use crate::engine::{Metrics, Profile};
use crate::peers::PeerLoad;

/// Warmth is published in this many steps.
const WARM_UP_STEPS: f64 = 20.0;

#[derive(Debug)]
pub struct Replica {
    pub config: ReplicaConfig,
    pub id: ReplicaId,
    /// Its data-parallel rank, as metrics and events name it, if several share its URL.
    pub rank: Option<u32>,
    /// Its place among those, which is how requests name it.
    pub local_rank: Option<u32>,
    /// How many there are.
    pub ranks: u32,
    pub engine: Engine,
    pub profile: Profile,
    /// Once its cache events are followed.
    pub events: Option<EventRecord>,
    /// When it last lost its cache.
    pub cleared_at: Time,
    /// Its load, as it last gave it.
    pub report: Option<LoadReport>,
    loads: Vec<RankLoad>,
    /// Rings to have the replica polled now.
    pub alarm: Arc<Notify>,
    pub address: Option<SocketAddr>,
    pub contact: Contact,
    pub readiness: Readiness,
    pub progress: Progress,
    /// When its source dropped it. It stays until its requests have ended.
    pub removed_at: Option<Time>,
    /// When it joined a pool that was at work already, or came back to one.
    pub joined_at: Option<Time>,
    /// When the filters last reported its load.
    pub reported_at: Time,
    /// Totals since the shim started.
    pub traffic: Traffic,
    pub restarts: u64,
    /// As the engine counts it.
    pub cache_use: CacheUse,
    /// What the other proxies say that they have booked on it.
    pub peers: PeerLoad,
    /// What no proxy accounts for.
    pub foreign: ForeignLoad,
    pub prompts: PromptCounts,
    pub names: Names,
    cache_epoch: u32,
    reported_cache_tokens: Option<u64>,
    metrics: Option<Metrics>,
    foreign_requests: ForeignRequests,
    /// Whether it has been gone since it last answered, and not merely silent.
    was_gone: bool,
}

/// How the last poll went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contact {
    NotYet,
    Reachable,
    /// It may be there, but does not answer.
    Lost {
        cause: String,
    },
    /// No engine is there.
    Dead {
        cause: String,
    },
}

impl Contact {
    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Lost { cause } | Self::Dead { cause } => Some(cause),
            Self::NotYet | Self::Reachable => None,
        }
    }
}

impl Replica {
    pub fn new(config: ReplicaConfig, id: ReplicaId) -> Self {
        Self {
            config,
            id,
            rank: None,
            local_rank: None,
            ranks: 1,
            engine: Engine::Unknown,
            readiness: Readiness::default(),
            progress: Progress::default(),
            profile: Profile::default(),
            events: None,
            cleared_at: Time::default(),
            report: None,
            loads: Vec::new(),
            alarm: Arc::default(),
            address: None,
            contact: Contact::NotYet,
            traffic: Traffic::default(),
            restarts: 0,
            cache_use: CacheUse::default(),
            peers: PeerLoad::default(),
            foreign: ForeignLoad::default(),
            prompts: PromptCounts::default(),
            names: Names::default(),
            cache_epoch: 0,
            reported_cache_tokens: None,
            metrics: None,
            foreign_requests: ForeignRequests::default(),
            removed_at: None,
            joined_at: None,
            reported_at: Time::default(),
            was_gone: false,
        }
    }

    /// Carries on from what an earlier shim told the filters.
    pub fn inherit(
        config: ReplicaConfig,
        member: &Member,
        membership: &Membership,
        now: Time,
    ) -> Self {
        Self {
            address: member.address.parse().ok(),
            contact: match member.reachable {
                true => Contact::Reachable,
                false => Contact::Lost {
                    cause: "it was down when the shim started".into(),
                },
            },
            names: Names::inherit(member, membership),
            engine: member.engine(),
            readiness: match member.paused {
                true => Readiness::loading(),
                false => Readiness::default(),
            },
            progress: Progress::inherit(member.health_epoch, member.frozen, now),
            was_gone: !member.reachable && member.is_in_service(),
            rank: member.global_rank.or(member.rank),
            local_rank: member.rank,
            ranks: member.ranks,
            profile: Profile {
                prefills: member.bootstraps && member.prefills,
                decodes: member.bootstraps && !member.prefills,
                bootstrap_port: member.bootstrap_port.and_then(|port| port.try_into().ok()),
                ..Profile::default()
            },
            cache_epoch: member.cache_epoch,
            reported_cache_tokens: Some(member.cache_tokens),
            ..Self::new(config, member.id())
        }
    }

    /// Its URL, and its rank if it has one.
    pub fn label(&self) -> String {
        self.ranked(self.config.url.to_string())
    }

    /// Its id, and its rank if it has one.
    pub fn name(&self) -> String {
        self.ranked(self.config.name())
    }

    fn ranked(&self, engine: String) -> String {
        match self.rank {
            Some(rank) => format!("{engine}@{rank}"),
            None => engine,
        }
    }

    /// Whether it prefills for others. What SGLang says of itself overrules a role.
    pub fn prefills(&self) -> bool {
        self.profile.prefills || (self.config.has_stage("prefill") && !self.profile.decodes)
    }

    pub fn decodes(&self) -> bool {
        self.profile.decodes || (self.config.decodes() && !self.profile.prefills)
    }

    /// The models that it is configured with or lists.
    pub fn models(&self) -> Option<&[String]> {
        match (&self.config.models, &self.names.listed) {
            (Some(models), _) | (None, Listed::Models(models)) => Some(models),
            _ => None,
        }
    }

    /// The other names that it takes, each with its model. One that is configured with its models
    /// is sent no name that its engine merely fails to check.
    pub fn aliases(&self) -> impl Iterator<Item = (&String, &String)> {
        let aliases = self.names.aliases.iter();
        aliases.filter(|(alias, model)| match &self.config.models {
            Some(models) => models.contains(model) && !is_unchecked(alias),
            None => true,
        })
    }

    pub fn cache_tokens(&self) -> u64 {
        self.config
            .cache_tokens
            .map(u64::from)
            .or(self.reported_cache_tokens)
            .unwrap_or(DEFAULT_CACHE_TOKENS)
    }

    /// Its entry in the membership. One that lists no models serves those that the pool `declared`,
    /// or any. One that never answered is offered requests only while no model at all is known.
    pub fn member(&self, declared: &[String], any_model_is_known: bool) -> Option<Member> {
        let is_unlisted = self.models().is_none()
            && (self.names.listed == Listed::Nothing || !any_model_is_known);
        Some(Member {
            slot: self.id.slot.into(),
            generation: self.id.generation,
            cache_epoch: self.cache_epoch,
            url: self.config.url.to_string(),
            address: self.address?.to_string(),
            host: self.config.origin().authority(),
            reachable: self.is_sound(),
            frozen: self.progress.is_frozen(),
            paused: self.readiness.pause().is_some(),
            health_epoch: self.progress.epoch,
            aliases: self.aliases().map(|(alias, _)| alias.clone()).collect(),
            models: if is_unlisted {
                declared
            } else {
                self.models().unwrap_or_default()
            }
            .iter()
            .chain(&self.config.adapters)
            .cloned()
            .collect(),
            name: self.config.name(),
            rank: self.local_rank,
            global_rank: self.rank,
            ranks: self.ranks,
            prefills: self.prefills(),
            only_prefills: !self.decodes(),
            bootstraps: self.profile.prefills || self.profile.decodes,
            bootstrap_port: self
                .profile
                .bootstrap_port
                .filter(|_| self.profile.prefills)
                .map(Into::into),
            serves_any_model: is_unlisted && declared.is_empty(),
            cache_tokens: self.cache_tokens(),
            max_ongoing_requests: self.config.max_ongoing_requests.map(Into::into),
            max_num_batched_tokens: self.config.max_num_batched_tokens.map(Into::into),
            engine: self.engine.into(),
            ..Member::default()
        })
    }

    /// The names of the adapters that it has loaded.
    pub fn adapter_names(&self) -> BTreeSet<&String> {
        let reported = self.metrics.iter().flat_map(|metrics| &metrics.adapters);
        reported.chain(&self.config.adapters).collect()
    }

    pub fn adapters(&self) -> Option<Adapters> {
        let reported_limit = self.metrics.as_ref().and_then(|metrics| metrics.max_lora);
        let adapters = Adapters {
            loaded: self
                .adapter_names()
                .into_iter()
                .map(|name| adapter_id(name))
                .collect(),
            limit: self.config.max_lora.map(Into::into).or(reported_limit),
        };
        (adapters != Adapters::default()).then_some(adapters)
    }

    /// The requests that wait in the engine, and the share of its cache in use, as it last reported.
    pub fn pressure(&self) -> (u64, f64) {
        self.metrics
            .as_ref()
            .map_or((0, 0.0), |metrics| (metrics.waiting, metrics.cache_usage))
    }

    /// The share of its warm-up that is left, if any is.
    pub fn coldness(&self, warm_up: Duration, now: Time) -> Option<f64> {
        let left = warm_up.saturating_sub(now.since(self.joined_at?));
        (!left.is_zero())
            .then(|| (left.div_duration_f64(warm_up) * WARM_UP_STEPS).ceil() / WARM_UP_STEPS)
    }

    pub fn forget_cache(&mut self, now: Time) {
        self.cleared_at = now;
        self.cache_epoch += 1;
    }

    pub fn sent(&mut self, traffic: &Traffic, now: Time) {
        self.traffic.requests += traffic.requests;
        self.traffic.prompt_tokens += traffic.prompt_tokens;
        self.traffic.cached_tokens += traffic.cached_tokens;
        self.traffic.reentries += traffic.reentries;
        self.traffic.failures += traffic.failures;
        self.prompts.sent(traffic);
        if traffic.prefilled_prompts > 0 {
            self.progress.served(now);
        }
        if traffic.reentries + traffic.failures > 0 && self.contact == Contact::Reachable {
            self.alarm.notify_one();
        }
    }

    pub fn booked(&mut self, load: &ReplicaLoad, now: Time) {
        self.progress.booked(load, now);
        self.reported_at = now;
        self.foreign_requests
            .booked(load.requests + u64::from(self.peers.requests), now);
    }

    /// Takes the other proxies' load, with this one's `requests`.
    pub fn set_peer_load(&mut self, peers: PeerLoad, requests: u64, now: Time) {
        self.peers = peers;
        self.foreign_requests
            .booked(requests + u64::from(peers.requests), now);
    }

    /// All the load that did not come through this proxy.
    pub fn outside_load(&self) -> ForeignLoad {
        ForeignLoad {
            requests: self.foreign.requests.saturating_add(self.peers.requests),
            pinned_tokens: self
                .foreign
                .pinned_tokens
                .saturating_add(self.peers.pinned_tokens),
            ..self.foreign
        }
    }

    /// When its process started, in Unix seconds.
    pub fn started(&self) -> Option<f64> {
        self.metrics.as_ref()?.started
    }
}
