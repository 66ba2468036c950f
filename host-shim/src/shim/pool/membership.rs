//! From a pool's targets to its replicas, and from those to the members that filters route to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;
use warmpath_control::scheduler::Event;
use warmpath_core::Time;
use warmpath_core::config::{ReplicaConfig, ReplicaUrl};
use warmpath_core::model::messages::{Member, Membership};
use warmpath_core::model::{MAX_REPLICAS, ReplicaId, Slot};

use super::Pool;
use crate::engine::MAX_RANKS;
use crate::shim::Locality;
use crate::shim::replica::{Contact, Pause, Replica, is_unchecked, is_wildcard};

/// How long the first membership waits for its slowest member's first poll.
const FIRST_POLL_PATIENCE: Duration = Duration::from_secs(3);
/// A removed replica keeps its slot at least this long, until no filter can still book it.
const FAREWELL: Duration = Duration::from_secs(2);

/// A membership, with the hosts that Envoy needs for it.
#[derive(Debug)]
pub struct Drawn {
    pub membership: Membership,
    /// Each with the URL by which it knows itself.
    pub hosts: Vec<(SocketAddr, ReplicaUrl)>,
}

impl Drawn {
    /// How many members may be sent requests.
    pub fn in_service(&self) -> usize {
        let members = self.membership.members.iter();
        members.filter(|member| member.is_in_service()).count()
    }
}

/// A replica's state in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Starting,
    Warming,
    Serving,
    Ailing,
    Frozen,
    Loading,
    Sleeping,
    Unreachable,
    Dead,
    /// Its role is to encode only.
    Standby,
    Draining,
    Drained,
}

impl Pool {
    pub fn standing(&self, replica: &Replica, now: Time) -> Standing {
        let load = self.mirror.load(replica.id);
        let pause = replica.readiness.pause();
        match replica.contact {
            _ if self.is_leaving(replica) && load.requests > 0 => Standing::Draining,
            _ if self.is_leaving(replica) => Standing::Drained,
            Contact::NotYet => Standing::Starting,
            _ if pause == Some(Pause::Loading) => Standing::Loading,
            _ if pause == Some(Pause::Sleeping) => Standing::Sleeping,
            _ if replica.progress.is_frozen() => Standing::Frozen,
            _ if pause == Some(Pause::Draining) => Standing::Draining,
            Contact::Lost { .. } => Standing::Unreachable,
            Contact::Dead { .. } => Standing::Dead,
            _ if !replica.decodes() && !replica.prefills() => Standing::Standby,
            _ if replica.progress.is_suspect() => Standing::Ailing,
            _ if load.is_unhealthy(now.since(replica.reported_at)) => Standing::Ailing,
            _ if replica.coldness(self.config.warm_up, now).is_some() => Standing::Warming,
            _ => Standing::Serving,
        }
    }

    /// Comes before [`Self::draw_up`], which forgets removed replicas and what they served.
    pub fn review_models(&mut self) {
        if self.is_stale {
            self.models.review(
                self.replicas.values(),
                &self.config.models,
                self.config.accept_unloaded_adapters,
            );
        }
    }

    /// Brings [`Self::drawn`] up to date. The first waits until there has been time to hear from the
    /// source, the replicas and the gates, so that filters are never told of an empty pool that was not
    /// confirmed, nor fall back for want of a first reading.
    pub fn draw_up(&mut self, locality: &Locality, now: Time) {
        self.watch_for_hangs(now);
        let mirror = &self.mirror;
        self.replicas.retain(|_, replica| {
            replica
                .removed_at
                .is_none_or(|at| now.since(at) < FAREWELL || mirror.load(replica.id).requests > 0)
        });
        if self.listed_at.is_none() || !self.is_stale {
            return;
        }
        let is_unheard =
            |replica: &Replica| replica.contact == Contact::NotYet && replica.removed_at.is_none();
        if self.drawn.is_none()
            && (self.replicas.values().any(is_unheard) || self.has_unread_gates())
            && !self.has_waited_enough(now)
        {
            return;
        }
        self.is_stale = false;

        let (mut members, hosts) = self.members(locality);
        self.offer_last_resorts(&mut members, now);
        let aliases = self.settle_aliases(&mut members);
        let dropped = self
            .models
            .dropped(aliases.keys().any(|alias| is_wildcard(alias)));
        let is_alias = |name: &String| aliases.contains_key(name) && !is_unchecked(name);
        let dropped_models = dropped.filter(|name| !is_alias(name)).cloned().collect();
        let mut listed: BTreeSet<&String> = members
            .iter()
            .flat_map(|member| &member.models)
            .chain(&self.config.models)
            .collect();
        if members.is_empty() {
            listed.extend(self.models.names());
        }
        let mut membership = Membership {
            pool: self.config.name.clone(),
            version: self.version,
            catalog: listed.into_iter().map(|id| self.models.card(id)).collect(),
            members,
            models: self.models.names().cloned().collect(),
            is_unavailable: !self.deployment.is_available(),
            adapters: self.models.adapters(),
            accepts_unloaded_adapters: self.config.accept_unloaded_adapters,
            settings: self
                .deployment
                .settings
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            saved_state: self.deployment.memento(),
            aliases,
            dropped_models,
        };
        if self
            .drawn
            .as_ref()
            .is_none_or(|drawn| drawn.membership != membership)
        {
            self.version = (self.version + 1).max(now.as_nanos());
            membership.version = self.version;
            self.queue
                .handle(Event::Membership(membership.clone()), now);
        }
        self.drawn = Some(Drawn { membership, hosts });
        self.allow(now);
    }

    /// Whether it has had targets for so long that nothing should wait for first answers any more.
    pub fn has_waited_enough(&self, now: Time) -> bool {
        self.listed_at
            .is_some_and(|listed_at| now.since(listed_at) >= FIRST_POLL_PATIENCE)
    }

    pub(super) fn inherit(&mut self, inherited: &Membership, now: Time) {
        let targets = self.deployment.replicas().iter();
        let by_url: HashMap<String, _> = targets
            .map(|target| (target.url.to_string(), target))
            .collect();
        for member in &inherited.members {
            if let Some(target) = by_url.get(&member.url) {
                self.replicas.insert(
                    member.id().slot,
                    Replica::inherit((*target).clone(), member, inherited, now),
                );
                self.ranks
                    .entry(target.url.clone())
                    .or_default()
                    .extend(member.global_rank.or(member.rank));
            }
        }
    }

    /// Makes the replicas those of the deployment. Those that stay keep their slots and facts.
    pub(super) fn reconcile(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.config, self.deployment.config());
        self.review_gates(&before.admission.gates);
        self.queue
            .handle(Event::Configured(self.config.admission.clone()), now);
        (self.is_stale, self.is_revised) = (true, true);
        self.listed_at = self.listed_at.or(self.deployment.is_known().then_some(now));

        let policies = self
            .config
            .buckets
            .groups()
            .map(|group| group.policy.build());
        self.indexers = policies
            .filter_map(|policy| policy.indexer().cloned())
            .collect();
        (self.goes_by_reports, self.uses_prefixes) =
            (self.config.goes_by_reports(), self.config.uses_prefixes());

        let urls: HashSet<_> = self
            .deployment
            .replicas()
            .iter()
            .map(|target| target.url.clone())
            .collect();
        // A replica that has left takes its mark along, or its address's next owner would inherit it.
        self.deployment
            .drained
            .retain(|url| url.parse().is_ok_and(|url: ReplicaUrl| urls.contains(&url)));
        self.ranks.retain(|url, _| urls.contains(url));
        self.ranks
            .values_mut()
            .for_each(|ranks| ranks.sort_unstable());
        let mut wanted = HashMap::new();
        for (place, target) in self.deployment.replicas().iter().enumerate() {
            let target = self.config.complete(target.clone());
            let ranks = self.ranks_of(&target);
            for (rank, index) in ranks.iter().zip(0..) {
                wanted.insert(
                    (target.url.clone(), *rank),
                    (
                        (place, *rank, rank.map(|_| index)),
                        ranks.len() as u32,
                        target.clone(),
                    ),
                );
            }
        }
        for replica in self.replicas.values_mut() {
            let Some(((.., local_rank), ranks, target)) =
                wanted.remove(&(replica.config.url.clone(), replica.rank))
            else {
                replica.removed_at.get_or_insert(now);
                continue;
            };
            let is_another = target.id != replica.config.id;
            (replica.config, replica.ranks, replica.removed_at) = (target, ranks, None);
            replica.local_rank = local_rank;
            if is_another {
                replica.restarted(now);
                replica.joined_at = Some(now);
                replica.alarm.notify_one();
            }
        }
        let mut added = Vec::from_iter(wanted.into_values());
        added.sort_by_key(|(place, ..)| *place);
        for (slot, ((_, rank, local_rank), ranks, target)) in
            self.free_slots(added.len()).into_iter().zip(added)
        {
            // From the clock, so that it also exceeds those of shims that came before.
            let generation = self.generations.entry(slot).or_default();
            *generation = (*generation + 1).max(now.since(Time::default()).as_secs() as u32);
            let mut replica = Replica::new(
                target,
                ReplicaId {
                    slot,
                    generation: *generation,
                },
            );
            (replica.rank, replica.local_rank, replica.ranks) = (rank, local_rank, ranks);
            self.replicas.insert(slot, replica);
        }
        // One that only stood in until its engine's ranks were known has never been sent anything.
        self.replicas
            .retain(|_, replica| replica.removed_at.is_none() || replica.address.is_some());
    }

    /// Each is a replica of its own.
    fn ranks_of(&self, target: &ReplicaConfig) -> Vec<Option<u32>> {
        let found = self.ranks.get(&target.url).cloned().unwrap_or_default();
        let ranks = match target.data_parallel_size {
            Some(size) => {
                // One node of several starts at its own first rank.
                let first = found.first().copied().unwrap_or(0);
                let count = u32::from(size.get()) as usize;
                (first..u32::MAX).take(count.min(MAX_RANKS)).collect()
            }
            None => found,
        };
        match ranks.len() {
            ..2 => vec![None],
            _ => ranks.into_iter().map(Some).collect(),
        }
    }

    /// The slots of removed replicas come last.
    fn free_slots(&self, count: usize) -> Vec<Slot> {
        let unused = (0..MAX_REPLICAS as Slot).filter(|slot| !self.replicas.contains_key(slot));
        let vacated = self
            .replicas
            .values()
            .filter(|replica| replica.removed_at.is_some());
        unused
            .chain(vacated.map(|replica| replica.id.slot))
            .take(count)
            .collect()
    }

    /// Those that its source has not removed.
    pub(super) fn present(&self) -> impl Iterator<Item = &Replica> {
        let replicas = self.replicas.values();
        replicas.filter(|replica| replica.removed_at.is_none())
    }

    fn is_leaving(&self, replica: &Replica) -> bool {
        let drained = &self.deployment.drained;
        replica.removed_at.is_some()
            || (!drained.is_empty() && drained.contains(&replica.config.url.to_string()))
    }

    fn members(&self, locality: &Locality) -> (Vec<Member>, Vec<(SocketAddr, ReplicaUrl)>) {
        let mut addresses = HashSet::new();
        let members = self.replicas.values().filter_map(|replica| {
            // Where replicas come and go, a request does better to wait for the next than to fail on this.
            let is_gone =
                self.deployment.is_live() && matches!(replica.contact, Contact::Dead { .. });
            let address = replica.address.filter(|_| {
                !is_gone && !self.is_leaving(replica) && (replica.decodes() || replica.prefills())
            })?;
            // Envoy tells hosts apart by address alone.
            if !addresses.insert((address, replica.rank)) {
                tracing::warn!(
                    "{} is skipped: another replica has the same address",
                    replica.config.url
                );
                return None;
            }
            let mut member = replica.member(&self.config.models, !self.models.is_empty())?;
            member.set_nearness(locality.nearness(&replica.config, &self.config));
            Some((member, (address, replica.config.origin())))
        });
        members.unzip()
    }
}
