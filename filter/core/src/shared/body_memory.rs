//! How much memory the request bodies take, over all workers.
//!
//! Each worker leases a little more than it uses, so a small body needs no access to shared data.

use super::leases::LeaseTable;
use super::shares::ShareTable;
use super::store::{self, Store};
use crate::model::{Time, WorkerId};

/// The header is the time when a body last found no room. A share is a number of leased bytes.
type Table = ShareTable<Time, u64>;

/// One worker's part of the memory for bodies.
#[derive(Debug)]
pub(crate) struct Lease {
    key: String,
    worker: WorkerId,
    used: u64,
    leased: u64,
    /// What the other workers had leased when this worker last asked for more.
    others: u64,
    /// How much to lease beyond what is used.
    pub spare: u64,
}

impl Lease {
    pub fn new(worker: WorkerId) -> Self {
        Self {
            key: store::key("*", "bodies"),
            worker,
            used: 0,
            leased: 0,
            others: 0,
            spare: 0,
        }
    }

    /// Takes `bytes`, unless the total of all workers would exceed `ceiling`. The error is the
    /// present total.
    pub fn take(&mut self, store: &dyn Store, bytes: u64, ceiling: u64) -> Result<(), u64> {
        let wanted = self.used.saturating_add(bytes);
        if wanted > self.leased || self.others.saturating_add(wanted) > ceiling {
            (self.others, self.leased) = Table::update(store, &self.key, |table| {
                let others = self.leased_by_others(table);
                let room = ceiling.saturating_sub(others);
                if wanted > room {
                    return Err(others.saturating_add(self.used));
                }
                let leased = room.min(wanted.saturating_add(self.spare));
                self.set(table, leased);
                Ok((others, leased))
            })?;
        }
        self.used = wanted;
        Ok(())
    }

    pub fn give_back(&mut self, store: &dyn Store, bytes: u64) {
        self.used = self.used.saturating_sub(bytes);
        if self.leased.saturating_sub(self.used) > 2 * self.spare {
            self.leased = self.used + self.spare;
            Table::update(store, &self.key, |table| self.set(table, self.leased));
        }
    }

    /// Tells the other workers that a body found no room.
    pub fn report_full(&self, store: &dyn Store, now: Time) {
        Table::update(store, &self.key, |table| table.header = now);
    }

    /// The bytes that all workers hold, and when a body last found no room.
    pub fn pressure(&self, store: &dyn Store) -> (u64, Time) {
        let table = Table::read(store, &self.key);
        let held = self.leased_by_others(&table).saturating_add(self.used);
        (held, table.header)
    }

    /// Removes the dead workers' leases, and shrinks this worker's to what it uses.
    pub fn audit(&mut self, store: &dyn Store, leases: &LeaseTable) {
        self.leased = self.used;
        Table::update(store, &self.key, |table| {
            table.remove(|worker, _| leases.is_dead(worker));
            self.set(table, self.leased);
        });
    }

    fn leased_by_others(&self, table: &Table) -> u64 {
        table.sum(|worker, bytes| if worker == self.worker { 0 } else { bytes })
    }

    fn set(&self, table: &mut Table, bytes: u64) {
        table.set(self.worker, (bytes > 0).then_some(bytes));
    }
}
