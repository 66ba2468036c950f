//! How much memory the requests' bodies take, over all workers.
//!
//! Each worker leases a little more than it uses, so a small body comes and goes without a
//! shared-data access.

use bytemuck::{Pod, Zeroable};

use crate::model::{Time, WorkerId};
use crate::shared::leases::LeaseTable;
use crate::shared::store::{self, Store};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    owner: WorkerId,
    bytes: u64,
}

#[derive(Default)]
struct Table {
    /// When a body last found no room.
    full_at: Time,
    shares: Vec<Share>,
}

impl Table {
    fn load(bytes: &[u8]) -> Self {
        let Some((full_at, shares)) = bytes.split_at_checked(size_of::<Time>()) else {
            return Self::default();
        };
        Self {
            full_at: bytemuck::pod_read_unaligned(full_at),
            shares: bytemuck::pod_collect_to_vec(shares),
        }
    }

    fn without(&self, owner: WorkerId) -> u64 {
        let others = self.shares.iter().filter(|share| share.owner != owner);
        others.fold(0, |sum, share| sum.saturating_add(share.bytes))
    }

    fn set(&mut self, owner: WorkerId, bytes: u64) {
        match self.shares.iter_mut().find(|share| share.owner == owner) {
            Some(share) => share.bytes = bytes,
            None => self.shares.push(Share { owner, bytes }),
        }
        self.shares.retain(|share| share.bytes > 0);
    }
}

/// One worker's part of the memory for bodies.
#[derive(Debug)]
pub(crate) struct Lease {
    key: String,
    owner: WorkerId,
    used: u64,
    leased: u64,
    /// What the other workers had leased when this one last asked for more.
    others: u64,
    /// How much it leases ahead.
    pub spare: u64,
}

impl Lease {
    pub fn new(owner: WorkerId) -> Self {
        Self {
            key: store::key("*", "bodies"),
            owner,
            used: 0,
            leased: 0,
            others: 0,
            spare: 0,
        }
    }

    /// Takes `bytes`, unless all workers would then be over `ceiling`. The error is what they hold.
    pub fn take(&mut self, store: &dyn Store, bytes: u64, ceiling: u64) -> Result<(), u64> {
        let wanted = self.used.saturating_add(bytes);
        if wanted > self.leased || self.others.saturating_add(wanted) > ceiling {
            (self.others, self.leased) = self.update(store, |table| {
                let others = table.without(self.owner);
                let room = ceiling.saturating_sub(others);
                if wanted > room {
                    return Err(others.saturating_add(self.used));
                }
                let leased = room.min(wanted.saturating_add(self.spare));
                table.set(self.owner, leased);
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
            self.update(store, |table| table.set(self.owner, self.leased));
        }
    }

    /// Tells the other workers that a body found no room.
    pub fn report_full(&self, store: &dyn Store, now: Time) {
        self.update(store, |table| table.full_at = now);
    }

    /// What all workers hold, and when a body last found no room.
    pub fn pressure(&self, store: &dyn Store) -> (u64, Time) {
        let table = Table::load(&store.get(&self.key).bytes);
        let held = table.without(self.owner).saturating_add(self.used);
        (held, table.full_at)
    }

    /// Drops the dead owners' leases, and cuts this owner's down to what it uses.
    pub fn audit(&mut self, store: &dyn Store, leases: &LeaseTable) {
        self.leased = self.used;
        self.update(store, |table| {
            table.shares.retain(|share| !leases.is_dead(share.owner));
            table.set(self.owner, self.leased);
        });
    }

    fn update<T>(&self, store: &dyn Store, change: impl Fn(&mut Table) -> T) -> T {
        store::update(store, &self.key, |bytes| {
            let mut table = Table::load(bytes);
            let result = change(&mut table);
            let parts = [
                bytemuck::bytes_of(&table.full_at),
                bytemuck::cast_slice(&table.shares),
            ];
            (parts.concat(), result)
        })
    }
}
