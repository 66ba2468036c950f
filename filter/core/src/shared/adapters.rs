//! Where adapters were last sent. A replica reports what it has loaded only a second or more later,
//! and by then a burst would have loaded one adapter everywhere.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::model::Candidate;
use crate::model::messages::Adapters;
use crate::model::{ReplicaId, Time};
use crate::shared::store::{self, Store};

const MAX_USES: usize = 1024;
/// An adapter is taken to stay loaded for this long after its last request.
const LOADED: Duration = Duration::from_secs(60);
/// It is taken to be running for this long. After that, the replica's own report counts.
const RUNNING: Duration = Duration::from_secs(3);
/// A use that is younger than this is not written again.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AdapterUse {
    adapter: u64,
    slot: u32,
    generation: u32,
    sent: Time,
}

impl AdapterUse {
    fn is_on(&self, replica: ReplicaId) -> bool {
        (self.slot, self.generation) == (replica.slot.into(), replica.generation)
    }
}

/// Which adapters a pool's replicas were recently asked for, the latest last.
pub(crate) struct RecentAdapters(Vec<AdapterUse>);

impl RecentAdapters {
    pub fn read(store: &dyn Store, pool: &str, now: Time) -> Self {
        Self::load(&store.get(&key(pool)).bytes, now)
    }

    pub fn record(store: &dyn Store, pool: &str, adapter: u64, replica: ReplicaId, now: Time) {
        let key = key(pool);
        store::update(store, &key, |bytes| {
            let Self(mut all) = Self::load(bytes, now);
            let is_same = |other: &AdapterUse| other.adapter == adapter && other.is_on(replica);
            if !all
                .iter()
                .any(|other| is_same(other) && now.since(other.sent) < FRESH)
            {
                all.retain(|other| !is_same(other));
                all.push(AdapterUse {
                    adapter,
                    slot: replica.slot.into(),
                    generation: replica.generation,
                    sent: now,
                });
                all.drain(..all.len().saturating_sub(MAX_USES));
            }
            (bytemuck::cast_slice(&all).to_vec(), ())
        });
    }

    /// The slots to which `adapter` was sent.
    pub fn slots_of(&self, adapter: u64) -> Vec<u32> {
        let uses = self.0.iter().filter(|used| used.adapter == adapter);
        uses.map(|used| used.slot).collect()
    }

    /// Fills in whether `candidate` has `adapter` and room for it, given the adapters that it has `reported`.
    pub fn describe(
        &self,
        candidate: &mut Candidate,
        adapter: u64,
        reported: Option<&Adapters>,
        now: Time,
    ) {
        let loaded = reported.map_or(&[][..], |reported| &reported.loaded);
        let limit = reported
            .and_then(|reported| reported.limit)
            .unwrap_or(u32::MAX);
        let (mut held, mut running) = (loaded.len() as u32, loaded.len() as u32);
        candidate.holds_adapter = loaded.contains(&adapter);
        for used in self.0.iter().rev() {
            if !used.is_on(candidate.id) || loaded.contains(&used.adapter) {
                continue;
            }
            let is_running = now.since(used.sent) < RUNNING;
            // Beyond the limit, later adapters have evicted it.
            if is_running || held < limit {
                held += 1;
                running += u32::from(is_running);
                candidate.holds_adapter |= used.adapter == adapter;
            }
        }
        candidate.adapters = held;
        candidate.is_at_max_lora = running >= limit;
    }

    fn load(bytes: &[u8], now: Time) -> Self {
        let mut all: Vec<AdapterUse> = bytemuck::pod_collect_to_vec(bytes);
        all.retain(|used| now.since(used.sent) < LOADED);
        Self(all)
    }
}

fn key(pool: &str) -> String {
    store::key(pool, "adapters")
}
