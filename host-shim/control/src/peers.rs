//! What a pool tells the other proxies of its fleet, and what it has heard from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::{PeerActivity, RoutingChoices, Task, Traffic, TurnEvent};

use crate::conversations::Conversations;
use crate::link::Link;
use crate::output::Output;
pub use crate::peer_messages::{Batch, ENCRYPTED, Engine, PLAIN, PeerLoad, PeerUpdate};
use crate::replica::Replica;
use crate::replicas::Replicas;
use crate::scheduler::Turns;
use crate::spare_capacity::SpareCapacity;
use crate::throttle::Throttle;

/// A proxy that is silent for this long has no load.
const LEASE: Duration = Duration::from_secs(3);
const MAX_PEERS: usize = 1024;
/// The most choices that wait for Redis.
const MAX_UNSENT: usize = 10_000;
/// The longest that reading its peers' history keeps a new proxy from being ready.
const MAX_CATCH_UP: Duration = Duration::from_secs(10);
const FOREIGN_KEY: &str =
    "a peer has another key, so only load is shared with it; give every proxy the same peers.key";

#[derive(Debug, Default)]
pub(crate) struct Peers {
    pub is_connected: bool,
    pub problem: Option<String>,
    /// How many of the other proxies' requests were heard of.
    pub placements: u64,
    /// Whether Envoy's index is new, and has yet to learn what Redis has kept.
    pub needs_history: bool,
    /// While that is read: when the proxy is ready in any case.
    pub catching_up_until: Option<Time>,
    /// The peers' counts of requests are published at most every 25 ms. Their prefill goes to a
    /// filter at once.
    pub publication: Throttle<25>,
    /// This proxy's name. The proxies take turns in the order of their names.
    sender: Option<u64>,
    has_read_all: bool,
    foreign_key_at: Option<Time>,
    outgoing: Outgoing,
    others: BTreeMap<u64, Peer>,
    /// The replicas by label, as of this version of the membership.
    ids: (u64, HashMap<String, ReplicaId>),
    /// What a filter must enter into shared data, and the last command that had it do so.
    undelivered: VecDeque<PeerActivity>,
    command: Option<u64>,
}

#[derive(Debug, Default)]
struct Outgoing {
    choices: RoutingChoices,
    prefilled: BTreeMap<u32, Traffic>,
    sent_loads: BTreeMap<u32, PeerLoad>,
    /// All loads go out every 500 ms, which also tells the peers that this proxy is alive.
    heartbeat: Throttle<500>,
    /// Whether there may be something to send, and whether the driver has been told so.
    is_ready: bool,
    is_announced: bool,
}

#[derive(Debug, Default)]
struct Peer {
    heard_at: Time,
    loads: BTreeMap<u32, PeerLoad>,
}

impl Peers {
    pub fn count(&self) -> usize {
        self.others.len()
    }

    pub fn turns(&self, config: &PoolConfig) -> Option<Turns> {
        let rank = self.others.range(..self.sender?).count();
        Turns::of(config, rank, self.others.len() + 1)
    }

    /// Whether a filter has yet to enter all that was read.
    pub fn is_delivering(&self) -> bool {
        self.command.is_some() || !self.undelivered.is_empty()
    }

    /// An Envoy with an empty index has connected.
    pub fn catch_up(&mut self, config: &PoolConfig, now: Time) {
        self.needs_history = true;
        self.catching_up_until = config.peers.as_ref().map(|_| now + MAX_CATCH_UP);
    }

    pub fn join(&mut self, sender: u64) {
        (self.sender, self.needs_history, self.has_read_all) = (Some(sender), false, false);
        self.outgoing.heartbeat = Throttle::default();
        (self.outgoing.is_ready, self.outgoing.is_announced) = (true, false);
    }

    pub fn written(&mut self) {
        if !std::mem::replace(&mut self.is_connected, true) {
            self.problem = None;
        }
    }

    /// Carries on alone. The next [`Self::receive`] forgets the peers.
    pub fn lose(&mut self, pool: &str, problem: Option<String>) {
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.problem) {
            tracing::warn!("pool {pool} carries on without its peers: {problem}");
        }
        (
            self.is_connected,
            self.catching_up_until,
            self.foreign_key_at,
        ) = (false, None, None);
        (self.problem, self.outgoing.choices) = (problem, RoutingChoices::default());
        self.outgoing.heartbeat = Throttle::default();
    }

    /// Takes a filter's report.
    pub fn report(&mut self, choices: Option<RoutingChoices>, traffic: &BTreeMap<u32, Traffic>) {
        if !self.is_connected {
            return;
        }
        let Outgoing {
            choices: unsent,
            prefilled,
            is_ready,
            ..
        } = &mut self.outgoing;
        let unsent_count = unsent.placed.len() + unsent.bindings.len() + unsent.turns.len();
        if let Some(choices) = choices.filter(|_| unsent_count < MAX_UNSENT) {
            unsent.turns.extend(choices.turns);
            unsent.placed.extend(choices.placed);
            unsent.bindings.extend(choices.bindings);
        }
        let is_news = |new: &Traffic| new.prefilled_prompts > 0 || new.short_request_tokens > 0;
        for (slot, new) in traffic.iter().filter(|(_, new)| is_news(new)) {
            let sum = prefilled.entry(*slot).or_default();
            sum.short_request_tokens += new.short_request_tokens;
            sum.prefilled_prompts += new.prefilled_prompts;
            sum.prefilled_text_bytes += new.prefilled_text_bytes;
            sum.prefilled_known_tokens += new.prefilled_known_tokens;
        }
        *is_ready = true;
    }

    /// This proxy's new choices, and its loads: all of them at a heartbeat, and else those that changed.
    pub fn take_updates(
        &mut self,
        replicas: &Replicas,
        spare: &SpareCapacity,
        now: Time,
    ) -> Option<(Option<PeerUpdate>, PeerUpdate)> {
        let (sender, outgoing) = (self.sender?, &mut self.outgoing);
        (outgoing.is_ready, outgoing.is_announced) = (false, false);
        let is_whole = outgoing.heartbeat.try_run(now);
        outgoing.heartbeat.request();
        let loads =
            BTreeMap::from_iter(replicas.iter().filter_map(|Replica { id, booked, .. }| {
                let load = PeerLoad {
                    requests: booked.requests.try_into().unwrap_or(u32::MAX),
                    prefill_tokens: booked.active_prefill_tokens,
                    pinned_tokens: booked.pinned_tokens,
                    batch: spare.load(id.slot),
                };
                let sent = outgoing
                    .sent_loads
                    .insert(id.slot.into(), load)
                    .filter(|_| !is_whole);
                (load != sent.unwrap_or_default()).then_some((id.slot.into(), load))
            }));
        let choices = Some(std::mem::take(&mut outgoing.choices))
            .filter(|all| *all != RoutingChoices::default());
        if !is_whole && loads.is_empty() && choices.is_none() {
            return None;
        }
        let prefilled = std::mem::take(&mut outgoing.prefilled);
        let choices = choices.map(|choices| {
            let placed = choices.placed.iter().map(|placed| placed.prompt.slot);
            let bound = choices.bindings.iter().map(|tie| tie.slot);
            let turns = choices.turns.iter().map(|turn| turn.slot);
            PeerUpdate {
                sender,
                engines: engines(replicas, placed.chain(bound).chain(turns)),
                choices: Some(choices),
                ..PeerUpdate::default()
            }
        });
        let loads = PeerUpdate {
            sender,
            engines: engines(replicas, loads.keys().chain(prefilled.keys()).copied()),
            prefilled,
            loads,
            is_whole,
            ..PeerUpdate::default()
        };
        Some((choices, loads))
    }

    /// Takes a read of the streams. `version` is that of the pool's membership.
    pub fn receive(
        &mut self,
        pool: &str,
        batch: Batch,
        (replicas, conversations): (&mut Replicas, &mut Conversations),
        version: u64,
        now: Time,
    ) {
        self.note_problems(pool, &batch, now);
        self.has_read_all = !batch.has_more;
        if self.ids.0 != version {
            let ids = replicas.iter().map(|replica| (replica.label(), replica.id));
            self.ids = (version, ids.collect());
        }
        let (mut choices, mut changed) = (RoutingChoices::default(), BTreeSet::new());
        for update in batch.updates {
            if Some(update.sender) != self.sender {
                let pool = (&mut *replicas, &mut *conversations);
                self.receive_update(update, pool, &mut choices, &mut changed, now);
            }
        }
        let gone = self.others.extract_if(.., |_, peer| {
            !self.is_connected || now.since(peer.heard_at) > LEASE
        });
        changed.extend(gone.flat_map(|(_, peer)| peer.loads.into_keys()));
        if !changed.is_empty() {
            self.publication.request();
        }

        // A choice that was made long ago must not add to its replica's prefill, so the true figure goes with it.
        let placed = BTreeSet::from_iter(choices.placed.iter().map(|placed| placed.prompt.slot));
        let mut prefill_tokens = BTreeMap::new();
        for slot in changed.union(&placed) {
            let id = replicas.get(*slot).map(|replica| replica.id);
            let Some(replica) = id.and_then(|id| replicas.get_mut(id)) else {
                continue;
            };
            let shares = self.others.values().filter_map(|peer| peer.loads.get(slot));
            let load = shares.fold(PeerLoad::default(), PeerLoad::plus);
            if load.prefill_tokens != replica.outside.peers.prefill_tokens || placed.contains(slot)
            {
                prefill_tokens.insert(*slot, load.prefill_tokens);
            }
            replica.outside.peers = load;
            replica.outside.booked(replica.booked.requests, now);
        }
        self.placements += choices.placed.len() as u64;
        if !prefill_tokens.is_empty() || !choices.bindings.is_empty() {
            let pool = pool.into();
            self.undelivered.push_back(PeerActivity {
                pool,
                choices,
                prefill_tokens,
            });
        }
    }

    /// Hands what was read to a filter that knows the replicas, and tells the driver when to write.
    pub fn flush(&mut self, pool: &str, link: &mut Link, now: Time) {
        self.command.take_if(|command| !link.is_pending(*command));
        while let Some(news) = self
            .undelivered
            .pop_front_if(|_| link.has_sent_membership(pool))
        {
            self.command = link.send_command(Task::ApplyPeerActivity(news), now);
        }
        let is_caught_up = self.has_read_all && !self.needs_history && !self.is_delivering();
        self.catching_up_until
            .take_if(|until| is_caught_up || *until <= now);
        let outgoing = &mut self.outgoing;
        let is_due = outgoing.is_ready || (self.is_connected && outgoing.heartbeat.is_ready(now));
        if is_due && !std::mem::replace(&mut outgoing.is_announced, true) {
            link.outputs.push(Output::PeerUpdatesReady(pool.into()));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let heartbeat = self.outgoing.heartbeat.deadline();
        let heartbeat = heartbeat.filter(|_| self.is_connected && !self.outgoing.is_announced);
        heartbeat
            .into_iter()
            .chain(self.publication.deadline())
            .min()
    }

    fn note_problems(&mut self, pool: &str, batch: &Batch, now: Time) {
        if batch.has_foreign_key {
            if self.foreign_key_at.replace(now).is_none() {
                tracing::warn!("pool {pool}: {FOREIGN_KEY}");
            }
            self.problem = Some(FOREIGN_KEY.into());
        } else if self
            .foreign_key_at
            .take_if(|at| now.since(*at) > LEASE)
            .is_some()
        {
            self.problem = None;
        }
        if let Some(format) = &batch.foreign_format {
            self.problem = Some(format!(
                "a peer writes format {format:?}, which is skipped; this release reads {PLAIN} and {ENCRYPTED}"
            ));
        }
    }

    /// Translates a peer's slots into this proxy's. What went to another process of an engine is dropped.
    fn receive_update(
        &mut self,
        update: PeerUpdate,
        (replicas, conversations): (&mut Replicas, &mut Conversations),
        choices: &mut RoutingChoices,
        changed: &mut BTreeSet<u32>,
        now: Time,
    ) {
        let own =
            HashMap::<_, _>::from_iter(update.engines.iter().filter_map(|(theirs, engine)| {
                let replica = replicas.get_mut(*self.ids.1.get(&engine.label)?)?;
                let starts = engine.started.zip(replica.stats.started());
                let is_same = starts.is_none_or(|(theirs, ours)| theirs == ours);
                is_same.then_some((*theirs, (replica.id, replica.cleared_at)))
            }));
        let slot = |theirs: u32| own.get(&theirs).map(|(id, _)| u32::from(id.slot));
        if let Some(theirs) = update.choices {
            for turn in theirs.turns {
                if let Some(slot) = slot(turn.slot) {
                    conversations.observe(&TurnEvent { slot, ..turn }, now);
                }
            }
            choices
                .placed
                .extend(theirs.placed.into_iter().filter_map(|mut placed| {
                    let (id, cleared_at) = own.get(&placed.prompt.slot)?;
                    placed.prompt.slot = id.slot.into();
                    (placed.prompt.stamp > cleared_at.as_nanos()).then_some(placed)
                }));
            choices
                .bindings
                .extend(theirs.bindings.into_iter().filter_map(|mut tie| {
                    tie.slot = slot(tie.slot)?;
                    Some(tie)
                }));
            return;
        }
        for (theirs, traffic) in &update.prefilled {
            if let Some(replica) = own.get(theirs).and_then(|(id, _)| replicas.get_mut(*id)) {
                replica.stats.prompts.sent(traffic);
                conversations.observe_short_requests(
                    replica.id.slot,
                    traffic.short_request_tokens,
                    now,
                );
            }
        }
        if self.others.len() < MAX_PEERS || self.others.contains_key(&update.sender) {
            let peer = self.others.entry(update.sender).or_default();
            peer.heard_at = now;
            if update.is_whole {
                changed.extend(std::mem::take(&mut peer.loads).into_keys());
            }
            for (slot, load) in update
                .loads
                .into_iter()
                .filter_map(|(theirs, load)| Some((slot(theirs)?, load)))
            {
                changed.insert(slot);
                peer.loads.insert(slot, load);
            }
        }
    }
}

fn engines(replicas: &Replicas, slots: impl Iterator<Item = u32>) -> BTreeMap<u32, Engine> {
    let engines = slots.filter_map(|slot| {
        let replica = replicas.get(slot)?;
        let (label, started) = (replica.label(), replica.stats.started());
        Some((slot, Engine { label, started }))
    });
    engines.collect()
}
