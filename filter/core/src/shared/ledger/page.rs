//! One stored value of the ledger: the rows of a few replicas, and each worker's load on them.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::load::Load;
use super::row::Row;
use crate::model::{ReplicaId, Slot, Time, WorkerId};
use crate::shared::shares::ShareTable;
use crate::shared::store::{self, Store};

pub(super) const ROWS: usize = 8;

pub(super) fn page_of(slot: Slot) -> usize {
    usize::from(slot) / ROWS
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Header {
    version: u64,
    rows: [Row; ROWS],
}

/// One worker's bookings on one replica.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    slot: u32,
    generation: u32,
    load: Load,
}

impl Share {
    fn is_on(self, replica: ReplicaId) -> bool {
        (self.slot as Slot, self.generation) == (replica.slot, replica.generation)
    }
}

/// A page as this worker last read or wrote it.
#[derive(Debug)]
pub(super) struct Page {
    key: String,
    table: ShareTable<Header, Share>,
    /// The store's version of `table`. `None` after a write, which makes the version unknown.
    read_at: Option<Option<u32>>,
    /// The [version](Self::version) that the shim was last sent.
    pub reported: Option<u64>,
}

impl Page {
    pub fn new(pool: &str, number: usize) -> Self {
        Self {
            key: store::key(pool, format_args!("load/{number}")),
            table: ShareTable::decode(&[]),
            read_at: None,
            reported: None,
        }
    }

    pub fn read(&mut self, store: &dyn Store) -> Option<u32> {
        let entry = store.get(&self.key);
        self.table.reload(&entry.bytes);
        self.read_at = Some(entry.version);
        entry.version
    }

    /// Applies `change` under compare-and-swap. Nothing is written if `change` fails.
    pub fn try_update<T, E>(
        &mut self,
        store: &dyn Store,
        change: impl Fn(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            let seen = self.read_at.unwrap_or_else(|| self.read(store));
            self.read_at = None;
            let result = change(self)?;
            self.table.header.version = self.version().wrapping_add(1);
            if store.swap(&self.key, &self.table.encode(), seen).is_ok() {
                return Ok(result);
            }
        }
    }

    pub fn update<T>(&mut self, store: &dyn Store, change: impl Fn(&mut Self) -> T) -> T {
        let change = |page: &mut Self| Ok::<_, std::convert::Infallible>(change(page));
        let Ok(result) = self.try_update(store, change);
        result
    }

    /// Increases with each write, by any worker.
    pub fn version(&self) -> u64 {
        self.table.header.version
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder is in range")]
    pub fn row(&self, slot: Slot) -> &Row {
        &self.table.header.rows[usize::from(slot) % ROWS]
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder is in range")]
    pub fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.table.header.rows[usize::from(slot) % ROWS]
    }

    /// Marks `slot`'s replica as the last one to have been given a request.
    pub fn mark_booked(&mut self, slot: Slot, now: Time) -> &mut Row {
        // Envoy's clock counts microseconds, and bookings within one microsecond need an order too.
        let rows = self.table.header.rows.iter();
        let latest = rows.map(|row| row.last_booked).max().unwrap_or_default();
        let row = self.row_mut(slot);
        row.last_booked = now.max(latest + Duration::from_nanos(1));
        row
    }

    /// The load of all workers on `replica`.
    pub fn total(&self, replica: ReplicaId) -> Load {
        let shares = self.table.iter().filter(|(_, share)| share.is_on(replica));
        shares.fold(Load::default(), |total, (_, share)| total.plus(share.load))
    }

    pub fn set_share(&mut self, worker: WorkerId, replica: ReplicaId, load: Load) {
        self.table
            .remove(|other, share| other == worker && share.is_on(replica));
        if load != Load::default() {
            let share = Share {
                slot: replica.slot.into(),
                generation: replica.generation,
                load,
            };
            self.table.push(worker, share);
        }
    }

    /// The worker of each share.
    pub fn workers(&self) -> impl Iterator<Item = WorkerId> {
        self.table.iter().map(|(worker, _)| worker)
    }

    pub fn remove_workers(&mut self, is_dead: impl Fn(WorkerId) -> bool) {
        self.table.remove(|worker, _| is_dead(worker));
    }
}
