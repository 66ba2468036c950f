//! What a shim tells the other proxies, and what it makes of their news.

use std::collections::BTreeMap;

use warmpath_core::model::messages::{ForeignLoad, PeerActivity, ReplicaLoad, RoutingChoices};

#[derive(Clone, Default, PartialEq)]
pub struct PeerUpdate {
    pub choices: RoutingChoices,
    pub loads: Vec<ReplicaLoad>,
}

#[derive(Default)]
pub struct Peers {
    pub unsent: PeerUpdate,
    /// By slot, and then by proxy.
    loads: BTreeMap<u32, BTreeMap<usize, ReplicaLoad>>,
}

impl Peers {
    /// Returns what a filter must enter, if anything.
    pub fn hear(
        &mut self,
        pool: &str,
        sender: usize,
        bulletin: PeerUpdate,
    ) -> Option<PeerActivity> {
        let PeerUpdate { choices, loads } = bulletin;
        let mut changed = Vec::from_iter(choices.placed.iter().map(|placed| placed.prompt.slot));
        for load in loads {
            let before = self
                .loads
                .entry(load.slot)
                .or_default()
                .insert(sender, load);
            if before.unwrap_or_default().active_prefill_tokens != load.active_prefill_tokens {
                changed.push(load.slot);
            }
        }
        let prefill_tokens = BTreeMap::from_iter(changed.into_iter().filter_map(|slot| {
            let shares = self.loads.get(&slot)?.values();
            Some((slot, shares.map(|share| share.active_prefill_tokens).sum()))
        }));
        (!prefill_tokens.is_empty() || !choices.bindings.is_empty()).then(|| PeerActivity {
            pool: pool.to_owned(),
            choices,
            prefill_tokens,
        })
    }

    /// By slot.
    pub fn foreign(&self) -> BTreeMap<u32, ForeignLoad> {
        let total = |shares: &BTreeMap<usize, ReplicaLoad>| ForeignLoad {
            requests: shares.values().map(|share| share.requests as u32).sum(),
            pinned_tokens: shares.values().map(|share| share.pinned_tokens).sum(),
            waiting: 0,
        };
        let slots = self.loads.iter();
        slots.map(|(slot, shares)| (*slot, total(shares))).collect()
    }
}
