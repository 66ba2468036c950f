//! How many requests wait in a pool, over all workers.
//!
//! A worker counts a waiter before it tells the shim, and stops counting it only after booking it.
//! So whenever a waiter could use freed capacity, the fast path sees that someone is ahead.
//! Parked requests wait for room in a cache, and are ahead only of others that need such room.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::leases::LeaseTable;
use super::shares::ShareTable;
use super::store::{self, Store};
use crate::model::{BodyMemory, MaxQueued, Overload, Time, WorkerId};

const MAX_RETRY_AFTER_SECONDS: f64 = 60.0;
/// The weight of the latest gap in the moving average of the gaps between two waiters' starts.
const GAP_WEIGHT: f64 = 0.1;

/// How fast the queue moves.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct DrainRate {
    mean_gap_seconds: f64,
    /// When a waiter last started, or the queue formed.
    moved_at: Time,
}

impl DrainRate {
    fn after_start(self, now: Time) -> Self {
        let (mean, gap) = (self.mean_gap_seconds, now.seconds_since(self.moved_at));
        let weight = if mean > 0.0 { GAP_WEIGHT } else { 1.0 };
        Self {
            mean_gap_seconds: mean + weight * (gap - mean),
            moved_at: now,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Waiting {
    requests: u64,
    bytes: u64,
    /// How many of the requests are parked.
    parked: u64,
}

impl Waiting {
    fn unparked(self) -> u64 {
        self.requests.saturating_sub(self.parked)
    }
}

type Table = ShareTable<DrainRate, Waiting>;

fn total(table: &Table) -> Waiting {
    Waiting {
        requests: table.sum(|_, share| share.requests),
        bytes: table.sum(|_, share| share.bytes),
        parked: table.sum(|_, share| share.parked),
    }
}

/// One worker's handle on a pool's count of waiters.
#[derive(Debug)]
pub(crate) struct QueueDepth {
    key: String,
    worker: WorkerId,
    mine: Waiting,
}

impl QueueDepth {
    /// The count of this `name` in `pool`.
    pub fn new(pool: &str, name: &str, worker: WorkerId) -> Self {
        Self {
            key: store::key(pool, name),
            worker,
            mine: Waiting::default(),
        }
    }

    /// Whether any request waits that is not parked. For a waiter, only those of other workers
    /// count, since its own worker serves its waiters in order.
    pub fn others_wait(&self, store: &dyn Store, is_waiter: bool) -> bool {
        let table = Table::read(store, &self.key);
        let mut shares = table.iter();
        shares.any(|(worker, share)| share.unparked() > 0 && (!is_waiter || worker != self.worker))
    }

    pub fn any_is_parked(&self, store: &dyn Store) -> bool {
        total(&Table::read(store, &self.key)).parked > 0
    }

    /// Counts one of this worker's waiters as parked, or no longer as parked.
    pub fn set_parked(&mut self, store: &dyn Store, is_parked: bool) {
        let change = if is_parked { 1 } else { -1 };
        self.mine.parked = self.mine.parked.saturating_add_signed(change);
        self.write(store, |_| ());
    }

    pub fn count(&self, store: &dyn Store) -> u64 {
        total(&Table::read(store, &self.key)).requests
    }

    pub fn is_at_most_half(&self, store: &dyn Store, limits: MaxQueued) -> bool {
        let total = total(&Table::read(store, &self.key));
        total.requests <= limits.requests.div_ceil(2) && total.bytes <= limits.bytes / 2
    }

    /// Counts a new waiter, unless that would exceed the `limits`.
    pub fn enter(
        &mut self,
        store: &dyn Store,
        bytes: u64,
        limits: Option<MaxQueued>,
        now: Time,
    ) -> Result<(), Overload> {
        let mine = Waiting {
            requests: self.mine.requests + 1,
            bytes: self.mine.bytes + bytes,
            ..self.mine
        };
        Table::update(store, &self.key, |table| -> Result<(), Overload> {
            let total = total(table);
            limits.map_or(Ok(()), |limits| check_room(total, bytes, limits))?;
            if total.unparked() == 0 {
                table.header.moved_at = now;
            }
            table.set(self.worker, [mine]);
            Ok(())
        })?;
        self.mine = mine;
        Ok(())
    }

    /// Stops counting a waiter. `started` is the time of its booking, if it was booked.
    pub fn leave(&mut self, store: &dyn Store, bytes: u64, started: Option<Time>) {
        self.mine.requests = self.mine.requests.saturating_sub(1);
        self.mine.bytes = self.mine.bytes.saturating_sub(bytes);
        self.write(store, |table| {
            if let Some(now) = started {
                table.header = table.header.after_start(now);
            }
        });
    }

    /// About how long it will take until the present waiters that are not parked have started.
    pub fn time_to_clear(&self, store: &dyn Store, now: Time) -> Duration {
        let seconds = self.seconds_to_clear(store, now);
        Duration::from_secs(seconds.ceil().clamp(1.0, MAX_RETRY_AFTER_SECONDS) as u64)
    }

    /// The same, neither rounded nor limited.
    pub fn seconds_to_clear(&self, store: &dyn Store, now: Time) -> f64 {
        let table = Table::read(store, &self.key);
        // A queue that has stopped moving is slower than its average says.
        let gap = table.header.after_start(now).mean_gap_seconds;
        total(&table).unparked() as f64 * gap.max(table.header.mean_gap_seconds)
    }

    /// Removes the dead workers' waiters, and restores this worker's.
    pub fn audit(&self, store: &dyn Store, leases: &LeaseTable) {
        self.write(store, |table| {
            table.remove(|worker, _| leases.is_dead(worker))
        });
    }

    /// Applies `change`, and stores this worker's share.
    fn write(&self, store: &dyn Store, change: impl Fn(&mut Table)) {
        Table::update(store, &self.key, |table| {
            change(table);
            table.set(self.worker, (self.mine.requests > 0).then_some(self.mine));
        });
    }
}

fn check_room(total: Waiting, bytes: u64, limits: MaxQueued) -> Result<(), Overload> {
    // Waiters leave some memory free, so that requests that need not wait can still be read.
    let room = limits.bytes.min(BodyMemory::of(limits.bytes).for_large());
    if total.requests >= limits.requests {
        let (current, limit) = (total.requests, limits.requests);
        Err(Overload::QueueFull { current, limit })
    } else if total.bytes.saturating_add(bytes) > room {
        let (current, limit) = (total.bytes, limits.bytes);
        Err(Overload::BytesFull { current, limit })
    } else {
        Ok(())
    }
}
