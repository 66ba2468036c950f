//! How many requests wait in a pool, over all workers.
//!
//! A worker counts a request in before it tells the shim, and out only after it has booked it. So
//! whenever a waiter could use freed capacity, the fast path sees that someone is ahead.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::leases::LeaseTable;
use crate::model::{BodyMemory, MaxQueued, Overload, Time, WorkerId};
use crate::shared::store::{self, Store};

const MAX_RETRY_AFTER_SECONDS: f64 = 60.0;
/// The weight of the latest gap in the mean gap between two waiters' starts.
const GAP_WEIGHT: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    mean_gap_seconds: f64,
    /// When a waiter last started, or the queue formed.
    moved_at: Time,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    owner: WorkerId,
    requests: u64,
    bytes: u64,
}

#[derive(Default)]
struct Table {
    head: Head,
    shares: Vec<Share>,
}

impl Table {
    fn load(bytes: &[u8]) -> Self {
        let Some((head, shares)) = bytes.split_at_checked(size_of::<Head>()) else {
            return Self::default();
        };
        Self {
            head: bytemuck::pod_read_unaligned(head),
            shares: bytemuck::pod_collect_to_vec(shares),
        }
    }

    fn total(&self, of: fn(&Share) -> u64) -> u64 {
        self.shares.iter().map(of).fold(0, u64::saturating_add)
    }

    fn set(&mut self, share: Share) {
        self.shares.retain(|other| other.owner != share.owner);
        self.shares
            .extend(Some(share).filter(|share| share.requests > 0));
    }
}

/// One worker's handle on a pool's count of waiters.
#[derive(Debug)]
pub(crate) struct QueueDepth {
    key: String,
    mine: Share,
}

impl QueueDepth {
    pub fn new(pool: &str, owner: WorkerId) -> Self {
        Self {
            key: store::key(pool, "waiting"),
            mine: Share {
                owner,
                requests: 0,
                bytes: 0,
            },
        }
    }

    /// Whether anyone waits. A waiter that asks has its own worker's in order behind it.
    pub fn others_wait(&self, store: &dyn Store, is_waiter: bool) -> bool {
        let table = Table::load(&store.get(&self.key).bytes);
        table
            .shares
            .iter()
            .any(|share| !is_waiter || share.owner != self.mine.owner)
    }

    pub fn count(&self, store: &dyn Store) -> u64 {
        Table::load(&store.get(&self.key).bytes).total(|share| share.requests)
    }

    pub fn is_at_most_half(&self, store: &dyn Store, limits: MaxQueued) -> bool {
        let table = Table::load(&store.get(&self.key).bytes);
        table.total(|share| share.requests) <= limits.requests.div_ceil(2)
            && table.total(|share| share.bytes) <= limits.bytes / 2
    }

    /// Counts a waiter in, unless that would break the `limits`.
    pub fn enter(
        &mut self,
        store: &dyn Store,
        bytes: u64,
        limits: Option<MaxQueued>,
        now: Time,
    ) -> Result<(), Overload> {
        let mine = Share {
            requests: self.mine.requests + 1,
            bytes: self.mine.bytes + bytes,
            ..self.mine
        };
        self.update(store, |table| {
            let (requests, held) = (
                table.total(|share| share.requests),
                table.total(|share| share.bytes),
            );
            match limits {
                Some(limits) if requests >= limits.requests => {
                    return Err(Overload::QueueFull {
                        current: requests,
                        limit: limits.requests,
                    });
                }
                Some(limits) if held.saturating_add(bytes) > room_to_wait(limits) => {
                    return Err(Overload::BytesFull {
                        current: held,
                        limit: limits.bytes,
                    });
                }
                _ if requests == 0 => table.head.moved_at = now,
                _ => {}
            }
            table.set(mine);
            Ok(())
        })?;
        self.mine = mine;
        Ok(())
    }

    /// Counts a waiter out. `started` is when it was booked, if it was.
    pub fn leave(&mut self, store: &dyn Store, bytes: u64, started: Option<Time>) {
        self.mine.requests = self.mine.requests.saturating_sub(1);
        self.mine.bytes = self.mine.bytes.saturating_sub(bytes);
        self.update(store, |table| {
            table.head = table.head.after(started);
            table.set(self.mine);
        });
    }

    /// About how long those who wait now will take to start.
    pub fn time_to_clear(&self, store: &dyn Store, now: Time) -> Duration {
        let table = Table::load(&store.get(&self.key).bytes);
        let waiters = table.total(|share| share.requests) as f64;
        // A queue that has stopped is slower than its past says.
        let gap = table
            .head
            .after(Some(now))
            .mean_gap_seconds
            .max(table.head.mean_gap_seconds);
        Duration::from_secs((waiters * gap).ceil().clamp(1.0, MAX_RETRY_AFTER_SECONDS) as u64)
    }

    /// Drops the dead owners' waiters, and restores this owner's.
    pub fn audit(&self, store: &dyn Store, roster: &LeaseTable) {
        self.update(store, |table| {
            table.shares.retain(|share| !roster.is_dead(share.owner));
            table.set(self.mine);
        });
    }

    fn update<T>(&self, store: &dyn Store, change: impl Fn(&mut Table) -> T) -> T {
        store::update(store, &self.key, |bytes| {
            let mut table = Table::load(bytes);
            let result = change(&mut table);
            (
                [
                    bytemuck::bytes_of(&table.head),
                    bytemuck::cast_slice(&table.shares),
                ]
                .concat(),
                result,
            )
        })
    }
}

/// Waiters leave some memory free, or no request could be read that need not wait.
fn room_to_wait(limits: MaxQueued) -> u64 {
    let limit = limits.bytes;
    limit.min(BodyMemory::of(limit).for_large())
}

impl Head {
    fn after(self, start: Option<Time>) -> Self {
        let Some(now) = start else { return self };
        let gap = now.seconds_since(self.moved_at);
        let weight = if self.mean_gap_seconds > 0.0 {
            GAP_WEIGHT
        } else {
            1.0
        };
        Self {
            mean_gap_seconds: self.mean_gap_seconds + weight * (gap - self.mean_gap_seconds),
            moved_at: now,
        }
    }
}
