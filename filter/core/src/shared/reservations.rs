//! The open reservations, in shared data so that any worker can spend one, and only one can.

use bytemuck::{Pod, Zeroable};

use crate::model::{BookingHolder, ReplicaId, Slot, Time};
use crate::shared::store::{self, Store};

const SHARDS: u64 = 256;

/// The secret that names a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Token([u64; 2]);

impl Token {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok().filter(|text| text.len() == 32)?;
        let number = u128::from_str_radix(text, 16).ok()?;
        Some(Self([(number >> 64) as u64, number as u64]))
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Reservation {
    token: Token,
    /// The booking that keeps the room on the replica.
    pub holder: BookingHolder,
    expires: Time,
    /// A hash of the name, since pools are numbered differently under another document.
    pool: u64,
    slot: u32,
    generation: u32,
}

impl Reservation {
    pub fn new(
        token: Token,
        holder: BookingHolder,
        pool: &str,
        replica: ReplicaId,
        expires: Time,
    ) -> Self {
        Self {
            token,
            holder,
            expires,
            pool: hash(pool),
            slot: replica.slot.into(),
            generation: replica.generation,
        }
    }

    pub fn is_in(&self, pool: &str) -> bool {
        self.pool == hash(pool)
    }

    pub fn replica(&self) -> ReplicaId {
        ReplicaId {
            slot: self.slot as Slot,
            generation: self.generation,
        }
    }

    pub fn open(self, store: &dyn Store, now: Time) {
        update(store, self.token, now, |open| open.push(self));
    }

    /// Closes the reservation of `token`, if it is open.
    pub fn take(store: &dyn Store, token: Token, now: Time) -> Option<Self> {
        update(store, token, now, |open| {
            let index = open
                .iter()
                .position(|reservation| reservation.token == token)?;
            Some(open.swap_remove(index))
        })
    }
}

fn update<T>(
    store: &dyn Store,
    Token([_, low]): Token,
    now: Time,
    change: impl Fn(&mut Vec<Reservation>) -> T,
) -> T {
    let key = store::key("*", format_args!("reservations/{}", low % SHARDS));
    store::update(store, &key, |bytes| {
        let mut open: Vec<Reservation> = bytemuck::pod_collect_to_vec(bytes);
        open.retain(|reservation| reservation.expires > now);
        let result = change(&mut open);
        (bytemuck::cast_slice(&open).to_vec(), result)
    })
}

fn hash(pool: &str) -> u64 {
    xxhash_rust::xxh64::xxh64(pool.as_bytes(), 0)
}
