//! The shim's copy of a pool's ledger, pieced together from the filters' reports.

use std::collections::BTreeMap;

use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::{PageLoad, ReplicaLoad};

/// One table for each Envoy process. There are two during a hot restart.
#[derive(Debug, Default)]
pub struct Mirror(BTreeMap<u64, Table>);

#[derive(Debug, Default)]
struct Table {
    versions: BTreeMap<u32, u64>,
    loads: BTreeMap<u32, ReplicaLoad>,
}

impl Mirror {
    /// Takes the pages of which no other stream has brought a later version, and returns their rows.
    pub fn update(&mut self, table: u64, pages: &[PageLoad]) -> Vec<ReplicaLoad> {
        let table = self.0.entry(table).or_default();
        let mut changed = Vec::new();
        for page in pages {
            let version = table.versions.entry(page.page).or_default();
            if page.version >= *version {
                *version = page.version;
                table
                    .loads
                    .extend(page.replicas.iter().map(|load| (load.slot, *load)));
                changed.extend(&page.replicas);
            }
        }
        changed
    }

    /// Drops the table of an Envoy that has gone, and returns the loads that it had.
    pub fn forget(&mut self, table: u64) -> Vec<ReplicaLoad> {
        let loads = self.0.remove(&table).unwrap_or_default().loads;
        loads.into_values().collect()
    }

    /// What all Envoys have booked on `replica`.
    pub fn load(&self, replica: ReplicaId) -> ReplicaLoad {
        let loads = self
            .0
            .values()
            .filter_map(|table| table.loads.get(&u32::from(replica.slot)));
        let total = loads
            .filter(|load| load.generation == replica.generation)
            .copied()
            .reduce(|sum, load| ReplicaLoad {
                requests: sum.requests.saturating_add(load.requests),
                prefill_tokens: sum.prefill_tokens.saturating_add(load.prefill_tokens),
                active_prefill_tokens: sum
                    .active_prefill_tokens
                    .saturating_add(load.active_prefill_tokens),
                pinned_tokens: sum.pinned_tokens.saturating_add(load.pinned_tokens),
                indexed_tokens: sum.indexed_tokens.max(load.indexed_tokens),
                headroom_tokens: sum.headroom_tokens.min(load.headroom_tokens),
                max_headroom_tokens: sum.max_headroom_tokens.min(load.max_headroom_tokens),
                ..load
            });
        total.unwrap_or(ReplicaLoad {
            slot: replica.slot.into(),
            ..ReplicaLoad::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLICA: ReplicaId = ReplicaId {
        slot: 3,
        generation: 7,
    };

    fn page(version: u64, requests: u64) -> PageLoad {
        let load = ReplicaLoad {
            slot: 3,
            generation: 7,
            requests,
            ..ReplicaLoad::default()
        };
        PageLoad {
            page: 0,
            version,
            replicas: vec![load],
        }
    }

    #[test]
    fn a_late_report_does_not_undo_a_newer_one() {
        let mut mirror = Mirror::default();
        mirror.update(1, &[page(9, 0)]);
        mirror.update(1, &[page(8, 5)]);
        assert_eq!(mirror.load(REPLICA).requests, 0);
    }

    #[test]
    fn two_envoys_add_up_until_one_leaves() {
        let mut mirror = Mirror::default();
        mirror.update(1, &[page(900, 2)]);
        mirror.update(2, &[page(1, 3)]);
        assert_eq!(mirror.load(REPLICA).requests, 5);
        mirror.forget(1);
        assert_eq!(mirror.load(REPLICA).requests, 3);
    }
}
