//! A pool's replicas as the shim last described them, arranged for lookup by slot and by model.

use hashbrown::HashMap;

use crate::link::{ForeignLoad, Member, Membership, Readings};

/// The most replicas in one pool.
pub const MAX_REPLICAS: usize = 4096;
/// The cache size assumed for a replica that reports none.
pub const DEFAULT_CACHE_TOKENS: u64 = 500_000;
/// Typical of English prose and code, and used until a model's own ratio is learned.
pub const DEFAULT_BYTES_PER_TOKEN: f64 = 4.0;

/// A replica's place in a pool's tables. It is reused after the replica leaves.
pub type Slot = u16;

/// Names one replica for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ReplicaId {
    /// Its place in the pool's tables.
    pub slot: Slot,
    /// Tells it from the slot's earlier and later occupants.
    pub generation: u32,
}

impl Member {
    /// This replica's id.
    pub fn id(&self) -> ReplicaId {
        ReplicaId {
            slot: self.slot as Slot,
            generation: self.generation,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Fleet {
    membership: Membership,
    /// For each slot, the index of its member.
    positions: Vec<Option<usize>>,
    /// These three lists are ordered by slot, so neighbours share a page of the ledger.
    everyone: Vec<Slot>,
    serving_any: Vec<Slot>,
    serving: HashMap<String, Vec<Slot>>,
    readings: Readings,
    has_request_limits: bool,
}

impl Fleet {
    /// `None` until the shim has spoken.
    pub fn membership(&self) -> Option<&Membership> {
        (self.membership.version > 0).then_some(&self.membership)
    }

    /// Takes a membership, unless a newer one is known.
    pub fn adopt(&mut self, mut membership: Membership) -> bool {
        if membership.version <= self.membership.version {
            return false;
        }
        membership
            .members
            .retain(|member| (member.slot as usize) < MAX_REPLICAS);
        membership.members.sort_by_key(|member| member.slot);
        membership.members.dedup_by_key(|member| member.slot);
        let members = &membership.members;

        self.everyone = members.iter().map(|member| member.id().slot).collect();
        self.positions = (0..self.everyone.last().map_or(0, |last| last + 1))
            .map(|slot| self.everyone.binary_search(&slot).ok())
            .collect();
        self.serving_any = members
            .iter()
            .filter(|member| member.serves_any_model)
            .map(|member| member.id().slot)
            .collect();
        self.serving = membership
            .models
            .iter()
            .map(|model| (model.clone(), Vec::new()))
            .collect();
        for member in members {
            for model in &member.models {
                self.serving
                    .entry_ref(model)
                    .or_default()
                    .push(member.id().slot);
            }
        }
        for slots in self.serving.values_mut() {
            slots.extend(&self.serving_any);
            slots.sort_unstable();
            slots.dedup();
        }
        self.has_request_limits = members
            .iter()
            .any(|member| member.max_ongoing_requests.is_some());
        self.membership = membership;
        true
    }

    pub fn set_readings(&mut self, readings: Readings) {
        self.readings = readings;
    }

    /// Drops the loads that only a live shim keeps true.
    pub fn forget_foreign_load(&mut self) {
        self.readings.foreign.clear();
    }

    pub fn member(&self, slot: Slot) -> Option<&Member> {
        let position = (*self.positions.get(usize::from(slot))?)?;
        self.membership.members.get(position)
    }

    pub fn has_request_limits(&self) -> bool {
        self.has_request_limits
    }

    /// One more than the highest slot in use.
    pub fn slots(&self) -> usize {
        self.positions.len()
    }

    /// The replicas that may take a request for `model`, or `None` if it does not exist.
    pub fn serving(&self, model: Option<&str>) -> Option<&[Slot]> {
        let Some(model) = model else {
            return Some(&self.everyone);
        };
        // SGLang spells an adapter `base:adapter`.
        let base = || self.serving.get(model.split_once(':')?.0);
        match self.serving.get(model).or_else(base) {
            Some(slots) => Some(slots),
            None if self.serving_any.is_empty() && !self.serving.is_empty() => None,
            None => Some(&self.serving_any),
        }
    }

    pub fn foreign_load(&self, slot: Slot) -> ForeignLoad {
        self.readings
            .foreign
            .get(&u32::from(slot))
            .copied()
            .unwrap_or_default()
    }

    pub fn bytes_per_token(&self, model: Option<&str>) -> f64 {
        let learned = &self.readings.bytes_per_token;
        let ratio = match model {
            Some(model) => learned.get(model),
            None => learned.values().next(),
        };
        ratio
            .copied()
            .filter(|ratio| *ratio >= 0.5)
            .unwrap_or(DEFAULT_BYTES_PER_TOKEN)
    }
}
