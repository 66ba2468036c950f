//! What a pool has to tell the other proxies of its fleet, and what it has heard from them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use warmpath_control::scheduler::{Event, Turns};
use warmpath_core::Time;
use warmpath_core::model::Slot;
use warmpath_core::model::messages::{PeerActivity, RoutingChoices, Traffic};

use super::Pool;
use crate::peers::{Engine, PeerLoad, PeerUpdate};

/// A proxy that is silent for this long has no load.
const LEASE: Duration = Duration::from_secs(3);
const MAX_PEERS: usize = 1024;
/// The most choices that wait for Redis.
const MAX_UNSENT: usize = 10_000;

#[derive(Debug, Default)]
pub struct Peers {
    /// Rings when there is something to tell.
    pub news: Arc<Notify>,
    pub is_connected: bool,
    /// While a new proxy reads what was sent before it started: when it is ready in any case.
    pub reading_up_until: Option<Time>,
    /// The shared data into which that was last read.
    pub read_up_for: Option<u64>,
    pub problem: Option<String>,
    /// How many of the others' placements were heard of.
    pub placements: u64,
    /// The name under which this proxy speaks. The proxies take turns in the order of these.
    pub sender: u64,
    pub turns: Option<Turns>,
    unsent: RoutingChoices,
    prefilled: BTreeMap<u32, Traffic>,
    told: BTreeMap<u32, PeerLoad>,
    others: HashMap<u64, Peer>,
    /// By label, as of this version of the membership.
    slots: (u64, HashMap<String, Slot>),
}

#[derive(Debug, Default)]
struct Peer {
    heard_at: Time,
    loads: HashMap<Slot, PeerLoad>,
}

impl Peers {
    pub fn count(&self) -> usize {
        self.others.len()
    }

    /// A filter has reported.
    pub fn note(&mut self, choices: Option<RoutingChoices>, traffic: &BTreeMap<u32, Traffic>) {
        if self.is_connected {
            let has_room = self.unsent.placed.len() + self.unsent.bindings.len() < MAX_UNSENT;
            if let Some(choices) = choices.filter(|_| has_room) {
                self.unsent.placed.extend(choices.placed);
                self.unsent.bindings.extend(choices.bindings);
            }
            for (slot, new) in traffic.iter().filter(|(_, new)| new.prefilled_prompts > 0) {
                let sum = self.prefilled.entry(*slot).or_default();
                sum.prefilled_prompts += new.prefilled_prompts;
                sum.prefilled_text_bytes += new.prefilled_text_bytes;
                sum.prefilled_known_tokens += new.prefilled_known_tokens;
            }
            self.news.notify_one();
        }
    }
}

impl Pool {
    /// This proxy's new choices, and its loads: all of them, or those that have changed if any have.
    pub fn take_peer_updates(
        &mut self,
        is_whole: bool,
    ) -> Option<(Option<PeerUpdate>, PeerUpdate)> {
        let sender = self.peers.sender;
        let loads = self.replicas.values().filter_map(|replica| {
            let booked = self.mirror.load(replica.id);
            let load = PeerLoad {
                requests: booked.requests.try_into().unwrap_or(u32::MAX),
                prefill_tokens: booked.active_prefill_tokens,
                pinned_tokens: booked.pinned_tokens,
            };
            let slot = u32::from(replica.id.slot);
            let told = self.peers.told.insert(slot, load).filter(|_| !is_whole);
            (load != told.unwrap_or_default()).then_some((slot, load))
        });
        let loads = BTreeMap::from_iter(loads);
        let choices = Some(std::mem::take(&mut self.peers.unsent))
            .filter(|all| *all != RoutingChoices::default());
        if !is_whole && loads.is_empty() && choices.is_none() {
            return None;
        }
        let prefilled = std::mem::take(&mut self.peers.prefilled);
        let choices = choices.map(|choices| {
            let placed = choices.placed.iter().map(|placed| placed.prompt.slot);
            PeerUpdate {
                sender,
                engines: self.engines(placed.chain(choices.bindings.iter().map(|tie| tie.slot))),
                choices: Some(choices),
                ..PeerUpdate::default()
            }
        });
        let loads = PeerUpdate {
            sender,
            engines: self.engines(loads.keys().chain(prefilled.keys()).copied()),
            prefilled,
            loads,
            is_whole,
            ..PeerUpdate::default()
        };
        Some((choices, loads))
    }

    /// Takes what Redis has delivered, and returns what a filter must enter, if anything.
    pub fn hear_peers(
        &mut self,
        bulletins: impl Iterator<Item = PeerUpdate>,
        now: Time,
    ) -> Option<PeerActivity> {
        if self.peers.slots.0 != self.version {
            let slots = self
                .replicas
                .iter()
                .map(|(slot, replica)| (replica.label(), *slot));
            self.peers.slots = (self.version, slots.collect());
        }
        let (mut choices, mut changed) = (RoutingChoices::default(), BTreeSet::new());
        let sender = self.peers.sender;
        for bulletin in bulletins.filter(|bulletin| bulletin.sender != sender) {
            self.hear_peer(bulletin, &mut choices, &mut changed, now);
        }
        let is_connected = self.peers.is_connected;
        let gone = self
            .peers
            .others
            .extract_if(|_, peer| !is_connected || now.since(peer.heard_at) > LEASE);
        changed.extend(gone.flat_map(|(_, peer)| peer.loads.into_keys()));
        self.take_turns(now);

        // A choice that was made long ago must not lengthen its replica's line.
        let placed = BTreeSet::from_iter(
            choices
                .placed
                .iter()
                .map(|placed| placed.prompt.slot as Slot),
        );
        let mut prefill_tokens = BTreeMap::new();
        for slot in changed.union(&placed) {
            let Some(replica) = self.replicas.get_mut(slot) else {
                continue;
            };
            let shares = self
                .peers
                .others
                .values()
                .filter_map(|peer| peer.loads.get(slot));
            let load = shares.fold(PeerLoad::default(), PeerLoad::plus);
            if load.prefill_tokens != replica.peers.prefill_tokens || placed.contains(slot) {
                prefill_tokens.insert(u32::from(*slot), load.prefill_tokens);
            }
            replica.set_peer_load(load, self.mirror.load(replica.id).requests, now);
        }
        self.peers.placements += choices.placed.len() as u64;
        (!prefill_tokens.is_empty() || !choices.bindings.is_empty()).then(|| PeerActivity {
            pool: self.config.name.clone(),
            choices,
            prefill_tokens,
        })
    }

    /// Carries on alone.
    pub fn lose_peers(&mut self, problem: Option<String>, now: Time) {
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.peers.problem) {
            tracing::warn!(
                "pool {} carries on without its peers: {problem}",
                self.config.name
            );
        }
        (self.peers.is_connected, self.peers.reading_up_until) = (false, None);
        (self.peers.problem, self.peers.unsent) = (problem, RoutingChoices::default());
        self.hear_peers(std::iter::empty(), now);
    }

    fn take_turns(&mut self, now: Time) {
        let Peers { sender, others, .. } = &self.peers;
        let rank = others.keys().filter(|other| *other < sender).count();
        let turns = Turns::of(&self.config, rank, others.len() + 1);
        if std::mem::replace(&mut self.peers.turns, turns) != turns {
            self.queue.handle(Event::Turns(turns), now);
        }
    }

    fn hear_peer(
        &mut self,
        bulletin: PeerUpdate,
        choices: &mut RoutingChoices,
        changed: &mut BTreeSet<Slot>,
        now: Time,
    ) {
        let replica = |theirs: u32| {
            let engine = bulletin.engines.get(&theirs)?;
            let replica = self.replicas.get(self.peers.slots.1.get(&engine.label)?)?;
            let starts = engine.started.zip(replica.started());
            starts
                .is_none_or(|(theirs, ours)| theirs == ours)
                .then_some(replica)
        };
        if let Some(theirs) = bulletin.choices {
            choices
                .placed
                .extend(theirs.placed.into_iter().filter_map(|mut placed| {
                    let replica = replica(placed.prompt.slot)?;
                    placed.prompt.slot = replica.id.slot.into();
                    (placed.prompt.stamp > replica.cleared_at.as_nanos()).then_some(placed)
                }));
            choices
                .bindings
                .extend(theirs.bindings.into_iter().filter_map(|mut tie| {
                    tie.slot = replica(tie.slot)?.id.slot.into();
                    Some(tie)
                }));
            return;
        }
        let loads = bulletin
            .loads
            .iter()
            .filter_map(|(theirs, load)| Some((replica(*theirs)?.id.slot, *load)));
        let loads = Vec::from_iter(loads);
        let prefilled = (bulletin.prefilled.iter())
            .filter_map(|(theirs, traffic)| Some((replica(*theirs)?.id.slot, traffic)));
        for (slot, traffic) in Vec::from_iter(prefilled) {
            if let Some(replica) = self.replicas.get_mut(&slot) {
                replica.prompts.sent(traffic);
            }
        }
        let others = &mut self.peers.others;
        if others.len() < MAX_PEERS || others.contains_key(&bulletin.sender) {
            let peer = others.entry(bulletin.sender).or_default();
            if bulletin.is_whole {
                changed.extend(peer.loads.drain().map(|(slot, _)| slot));
            }
            changed.extend(loads.iter().map(|(slot, _)| slot));
            peer.loads.extend(loads);
            peer.heard_at = now;
        }
    }

    fn engines(&self, slots: impl Iterator<Item = u32>) -> BTreeMap<u32, Engine> {
        let engines = slots.filter_map(|slot| {
            let replica = self.replicas.get(&(slot as Slot))?;
            Some((
                slot,
                Engine {
                    label: replica.label(),
                    started: replica.started(),
                },
            ))
        });
        engines.collect()
    }
}
