//! One pool's replicas as one worker sees them: who they are, their load and their caches.

use std::rc::Rc;

use hashbrown::HashMap;
use prost::Message;

use super::report::PendingReport;
use super::shortlist::Shortlist;
use crate::config::PoolConfig;
use crate::config::buckets::{Buckets, Group};
use crate::inspect::Engines;
use crate::model::messages::{Member, Membership, SourceMatch, Watermarks};
use crate::model::{Fleet, ModelFit, Refusal, ReplicaId, Request, Slot, Time, WorkerId};
use crate::policy::{Policy, Sessions};
use crate::shared::index::{Index, Popularity};
use crate::shared::ledger::Ledger;
use crate::shared::store::{self, Store};

/// The size of a token is read from the usage of so many replies, and then of one in so many.
const FIRST_USAGE_SAMPLES: u64 = 32;
const USAGE_SAMPLING: u64 = 16;

/// Its methods for caches are in `cache`, and those for bookings in `booking`.
pub(crate) struct Balancer {
    pub store: Rc<dyn Store>,
    /// The settings in effect: the document's, with a controller's live settings on top.
    pub config: PoolConfig,
    document: PoolConfig,
    live_settings: String,
    pub fleet: Fleet,
    /// The kinds of engine in the fleet.
    pub engines: Engines,
    /// False while the shim is silent, when what it said about dead replicas goes stale.
    pub trusts_shim: bool,
    pub ledger: Ledger,
    pub report: PendingReport,
    pub(super) groups: Vec<Rc<ReplicaGroup>>,
    /// Whether any group's policy reads the prefix index.
    pub(super) uses_prefixes: bool,
    pub(super) index: Index,
    pub(super) popularity: Popularity,
    /// Of the replicas that publish cache events.
    pub(super) watermarks: HashMap<Slot, Watermarks>,
    pub(super) shortlist: Shortlist,
    /// The rate limit on sampled explanations: it moves ahead with each sample.
    pub(super) sampled_until: Time,
    /// How many replies could have told the size of a token.
    usage_offers: u64,
}

/// A group of replicas, with an instance of its policy.
pub(super) struct ReplicaGroup {
    pub config: Group,
    pub policy: Box<dyn Policy>,
    pub bucket: usize,
    pub bucket_id: String,
}

impl ReplicaGroup {
    /// What the group's remote indexer, if it has one, has found of the request's prompt.
    pub fn matches<'a>(&self, request: &'a Request) -> Option<&'a SourceMatch> {
        let indexer = self.policy.indexer()?;
        request.matches.as_ref()?.sources.get(&indexer.id())
    }

    fn all_of(buckets: &Buckets) -> Vec<Rc<Self>> {
        let groups = buckets
            .all()
            .iter()
            .enumerate()
            .flat_map(|(index, bucket)| {
                bucket.groups().map(move |group| Self {
                    config: group.clone(),
                    policy: group.policy.build(),
                    bucket: index,
                    bucket_id: bucket.id.clone(),
                })
            });
        groups.map(Rc::new).collect()
    }
}

impl Balancer {
    pub fn new(config: &PoolConfig, store: Rc<dyn Store>, worker: WorkerId) -> Self {
        let has_peers = config.peers.is_some();
        let mut balancer = Self {
            store,
            config: config.clone(),
            document: config.clone(),
            live_settings: String::new(),
            fleet: Fleet::default(),
            engines: Engines::default(),
            trusts_shim: true,
            ledger: Ledger::new(&config.name, worker, config.hang_timeout, has_peers),
            report: PendingReport::default(),
            groups: ReplicaGroup::all_of(&config.buckets),
            uses_prefixes: config.uses_prefixes(),
            index: Index::new(&config.name),
            popularity: Popularity::default(),
            watermarks: HashMap::new(),
            shortlist: Shortlist::default(),
            sampled_until: Time::default(),
            usage_offers: 0,
        };
        balancer.load_membership();
        balancer
    }

    /// The member, unless it has left and another has its slot.
    pub fn member(&self, replica: ReplicaId) -> Option<&Member> {
        self.fleet
            .member(replica.slot)
            .filter(|member| member.id() == replica)
    }

    /// Whether its replicas differ by bucket or by stage.
    pub fn is_divided(&self) -> bool {
        self.config.buckets.is_declared() || self.fleet.has_stages()
    }

    /// Whether long prompts wait for room in a cache. With separate stages, one request passes
    /// through two caches, which the shim does not model.
    pub fn admits_conversations(&self) -> bool {
        self.config.admission.conversation_admission && !self.fleet.has_stages()
    }

    pub fn has_indexer(&self) -> bool {
        self.groups
            .iter()
            .any(|group| group.policy.indexer().is_some())
    }

    /// The settings of the groups that keep sessions on one replica.
    pub fn sessions(&self) -> impl Iterator<Item = &Sessions> {
        self.groups
            .iter()
            .filter_map(|group| group.policy.sessions())
    }

    /// Whether to read the usage of `request`'s reply, so that the shim learns the size of a token.
    pub fn samples_usage(&mut self, request: &Request) -> bool {
        self.usage_offers += u64::from(request.is_plain_text());
        request.is_plain_text()
            && (self.usage_offers <= FIRST_USAGE_SAMPLES
                || self.usage_offers.is_multiple_of(USAGE_SAMPLING))
    }

    /// Why the pool can serve no request for `model`, however long that waits.
    pub fn refusal_for(&self, model: Option<&str>) -> Option<Refusal> {
        match self.fleet.serving(model) {
            None => Some(Refusal::UnknownModel(model.unwrap_or_default().into())),
            Some(_) => self.fleet.is_unavailable().then_some(Refusal::Unavailable),
        }
    }

    /// How well the pool suits a request for `model`.
    pub fn fit(&self, model: Option<&str>) -> ModelFit {
        let is_declared = self.config.models.iter().any(|name| Some(&**name) == model);
        self.fleet.fit(model).max(if is_declared {
            ModelFit::Known
        } else {
            ModelFit::None
        })
    }

    /// Takes a membership from the shim, and stores it for workers that start while the shim is away.
    pub fn adopt(&mut self, membership: Membership) {
        store::update(
            &*self.store,
            &self.membership_key(),
            |stored| match Membership::decode(stored) {
                Ok(newer) if newer.version >= membership.version => (stored.to_vec(), ()),
                _ => (membership.encode_to_vec(), ()),
            },
        );
        self.apply(membership);
    }

    /// Takes the membership that another worker has stored.
    pub fn load_membership(&mut self) {
        if let Ok(stored) = Membership::decode(&*self.store.get(&self.membership_key()).bytes) {
            self.apply(stored);
        }
    }

    fn membership_key(&self) -> String {
        store::key(&self.config.name, "members")
    }

    fn apply(&mut self, membership: Membership) {
        let is_new = self.fleet.adopt(membership);
        let Some(membership) = self.fleet.membership().filter(|_| is_new) else {
            return;
        };
        self.ledger
            .apply_membership(&*self.store, &membership.members);
        self.engines = membership.members.iter().map(Member::engine).collect();
        if membership.settings != self.live_settings {
            self.live_settings = membership.settings.clone();
            // The shim has checked the settings, but perhaps against a newer document.
            let live = serde_json::from_str(&self.live_settings).ok();
            let live = live.and_then(|live| self.document.with_settings(&live).ok());
            self.config = live.unwrap_or_else(|| self.document.clone());
            self.groups = ReplicaGroup::all_of(&self.config.buckets);
            self.uses_prefixes = self.config.uses_prefixes();
            self.ledger.set_hang_timeout(self.config.hang_timeout);
        }
    }
}
