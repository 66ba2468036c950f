//! Which workers are alive. Each worker holds a lease, which it renews with every heartbeat.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::shares::ShareTable;
use super::store::{self, Store};
use crate::model::{Time, WorkerId};

/// A worker that is silent for this long is taken for crashed, and loses its shares.
const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Header {
    created: Time,
    last_worker_id: u64,
}

/// A worker's share is the time at which its lease expires.
type Table = ShareTable<Header, Time>;

/// A snapshot of the leases.
#[derive(Clone, Debug)]
pub(crate) struct LeaseTable(Table);

impl LeaseTable {
    /// Gives a new worker an id and a lease.
    pub fn join(store: &dyn Store, now: Time) -> (Self, WorkerId) {
        Table::update(store, &key(), |table| {
            if table.header.last_worker_id == 0 {
                table.header.created = now;
            }
            table.header.last_worker_id = table.header.last_worker_id.wrapping_add(1);
            let worker = WorkerId(table.header.last_worker_id);
            table.push(worker, now + LEASE);
            (Self(table.clone()), worker)
        })
    }

    /// Renews `worker`'s lease, even if it has expired, and drops the other expired leases.
    pub fn renew(store: &dyn Store, worker: WorkerId, now: Time) -> Self {
        Table::update(store, &key(), |table| {
            table.remove(|_, expires| expires <= now);
            table.set(worker, [now + LEASE]);
            Self(table.clone())
        })
    }

    /// Distinguishes this Envoy process's shared data from that of other processes.
    pub fn table(&self) -> u64 {
        self.0.header.created.as_nanos()
    }

    /// A worker that joined after this snapshot was taken counts as alive.
    pub fn is_dead(&self, worker: WorkerId) -> bool {
        worker.0 <= self.0.header.last_worker_id && self.0.iter().all(|(alive, _)| alive != worker)
    }
}

fn key() -> String {
    store::key("*", "roster")
}
