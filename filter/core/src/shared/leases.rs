//! Who may hold bookings: each worker's router signs in, and stays only while its heart beats.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::model::{Time, WorkerId};
use crate::shared::store::{self, Store};

/// An owner that is silent for this long has crashed, and loses its bookings.
const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    founded: Time,
    owners_ever: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Lease {
    owner: WorkerId,
    expires: Time,
}

/// The owners at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaseTable {
    head: Head,
    leases: Vec<Lease>,
}

impl LeaseTable {
    /// Signs a new owner in.
    pub fn join(store: &dyn Store, now: Time) -> (Self, WorkerId) {
        Self::update(store, |roster| {
            if roster.head.owners_ever == 0 {
                roster.head.founded = now;
            }
            roster.head.owners_ever = roster.head.owners_ever.wrapping_add(1);
            let owner = WorkerId(roster.head.owners_ever);
            roster.leases.push(Lease {
                owner,
                expires: now + LEASE,
            });
            owner
        })
    }

    /// Extends `owner`'s lease, or grants it anew, and drops those that have run out.
    pub fn renew(store: &dyn Store, owner: WorkerId, now: Time) -> Self {
        let (roster, ()) = Self::update(store, |roster| {
            roster
                .leases
                .retain(|lease| lease.owner != owner && lease.expires > now);
            roster.leases.push(Lease {
                owner,
                expires: now + LEASE,
            });
        });
        roster
    }

    /// Tells this Envoy process's shared data from another's.
    pub fn table(&self) -> u64 {
        self.head.founded.as_nanos()
    }

    /// An owner that joined after this roster was read is alive.
    pub fn is_dead(&self, owner: WorkerId) -> bool {
        owner.0 <= self.head.owners_ever && self.leases.iter().all(|lease| lease.owner != owner)
    }

    fn update<T>(store: &dyn Store, change: impl Fn(&mut Self) -> T) -> (Self, T) {
        let key = store::key("*", "roster");
        store::update(store, &key, |bytes| {
            let mut roster = Self::default();
            if let Some((head, leases)) = bytes.split_at_checked(size_of::<Head>()) {
                roster.head = bytemuck::pod_read_unaligned(head);
                roster.leases = bytemuck::pod_collect_to_vec(leases);
            }
            let result = change(&mut roster);
            let bytes = [
                bytemuck::bytes_of(&roster.head),
                bytemuck::cast_slice(&roster.leases),
            ]
            .concat();
            (bytes, (roster, result))
        })
    }
}
