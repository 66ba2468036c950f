//! A stored value to which every worker contributes its own share.
//!
//! A worker writes its share as an absolute figure, never as a difference. So a write is safe to
//! repeat, any worker can remove a dead worker's shares, and a worker that was wrongly taken for
//! dead can put its shares back.

use bytemuck::{Pod, Zeroable};

use super::store::{self, Store};
use crate::model::WorkerId;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed)]
struct Row<S> {
    worker: WorkerId,
    share: S,
}

/// A header of type `H`, followed by any number of shares of type `S` for each worker.
#[derive(Clone, Debug)]
pub(super) struct ShareTable<H, S: Copy> {
    pub header: H,
    rows: Vec<Row<S>>,
}

impl<H: Pod, S: Pod> ShareTable<H, S> {
    /// A value that was never written decodes to a zeroed header with no shares.
    pub fn decode(bytes: &[u8]) -> Self {
        let mut table = Self {
            header: H::zeroed(),
            rows: Vec::new(),
        };
        table.reload(bytes);
        table
    }

    /// Like [`Self::decode`], but reuses this table's memory.
    pub fn reload(&mut self, bytes: &[u8]) {
        self.rows.clear();
        let Some((header, rows)) = bytes.split_at_checked(size_of::<H>()) else {
            self.header = H::zeroed();
            return;
        };
        bytemuck::bytes_of_mut(&mut self.header).copy_from_slice(header);
        let rows = rows.chunks_exact(size_of::<Row<S>>());
        self.rows
            .extend(rows.map(bytemuck::pod_read_unaligned::<Row<S>>));
    }

    pub fn encode(&self) -> Vec<u8> {
        let header = bytemuck::bytes_of(&self.header);
        [header, bytemuck::cast_slice(&self.rows)].concat()
    }

    pub fn read(store: &dyn Store, key: &str) -> Self {
        Self::decode(&store.get(key).bytes)
    }

    /// Applies `change` under compare-and-swap. `change` runs again after each conflict.
    pub fn update<T>(store: &dyn Store, key: &str, change: impl Fn(&mut Self) -> T) -> T {
        store::update(store, key, |bytes| {
            let mut table = Self::decode(bytes);
            let result = change(&mut table);
            (table.encode(), result)
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (WorkerId, S)> {
        self.rows.iter().map(|row| (row.worker, row.share))
    }

    pub fn sum(&self, of: impl Fn(WorkerId, S) -> u64) -> u64 {
        let values = self.iter().map(|(worker, share)| of(worker, share));
        values.fold(0, u64::saturating_add)
    }

    pub fn push(&mut self, worker: WorkerId, share: S) {
        self.rows.push(Row { worker, share });
    }

    pub fn remove(&mut self, is_removed: impl Fn(WorkerId, S) -> bool) {
        self.rows.retain(|row| !is_removed(row.worker, row.share));
    }

    /// Replaces all of `worker`'s shares.
    pub fn set(&mut self, worker: WorkerId, shares: impl IntoIterator<Item = S>) {
        self.remove(|other, _| other == worker);
        let rows = shares.into_iter().map(|share| Row { worker, share });
        self.rows.extend(rows);
    }
}
