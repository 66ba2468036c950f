//! One value of the load table: a row for each of a few replicas, and each owner's share of them.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::health::{Health, Patience};
use super::prefill::{PoolRate, PrefillEstimator};
use crate::model::messages::Member;
use crate::model::{End, ReplicaId, Slot, Time, WorkerId};
use crate::shared::eviction::Residency;

pub(super) const ROWS: usize = 8;

pub(super) fn page_of(slot: Slot) -> usize {
    usize::from(slot) / ROWS
}

/// What all workers know of one replica.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    pub generation: u32,
    cache_epoch: u32,
    pub last_booked: Time,
    pub backoff_until: Time,
    /// How often it has refused since it last did any work.
    pub refusals: u32,
    health_epoch: u32,
    pub health: Health,
    pub pace: PrefillEstimator,
    pub residency: Residency,
}

impl Row {
    /// A request that had shown no output ended, and `left` is the load that remains.
    pub fn judge(&mut self, end: End, left: Tally, patience: Patience, pool: PoolRate, now: Time) {
        match end {
            End::Answered { .. } | End::Relayed => {
                self.health.succeeded();
                return self.answered(left, patience, pool, now);
            }
            End::Failed => self.health.failed(now),
            End::Cancelled => self.health.abandoned(now),
            End::Declined => {}
        }
        self.health
            .withdrawn(left.requests == 0, left.awaited_tokens > 0, now);
    }

    /// A request ended after its first token.
    pub fn judge_stream(&mut self, end: End, now: Time) {
        match end {
            End::Answered { .. } | End::Relayed | End::Cancelled => self.health.succeeded(),
            End::Failed => {
                self.health.failed(now);
                // That token may have come with no prefill behind it.
                self.pace.forget_speed();
            }
            End::Declined => {}
        }
    }

    /// A request showed output.
    pub fn answered(&mut self, left: Tally, patience: Patience, pool: PoolRate, now: Time) {
        self.refusals = 0;
        let tokens = left.awaited_tokens.saturating_add(left.assumed_tokens);
        let prefill_seconds = tokens as f64 / self.pace.rate(pool, now);
        self.health
            .answered((left.awaited_tokens > 0).then(|| patience.due(prefill_seconds, 0, now)));
    }

    /// Drops what belongs to the slot's earlier occupant, or to the engine before its restart.
    pub fn follow(&mut self, member: &Member) {
        if member.generation > self.generation {
            *self = Self {
                generation: member.generation,
                residency: self.residency,
                ..Self::default()
            };
            self.residency.clear();
        }
        if member.generation == self.generation && member.cache_epoch > self.cache_epoch {
            self.cache_epoch = member.cache_epoch;
            self.health = Health::default();
            self.residency.clear();
        }
        if member.generation == self.generation && member.health_epoch > self.health_epoch {
            self.health_epoch = member.health_epoch;
            self.health = Health::default();
        }
    }
}

/// A sum of bookings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tally {
    pub requests: u64,
    /// Uncached tokens of the requests that have shown no output…
    pub active_tokens: u64,
    /// …and of those among them that will show a first token.
    pub awaited_tokens: u64,
    /// The tokens of the former that are believed cached. After a miss they are prefilled too.
    pub assumed_tokens: u64,
    pub pinned_tokens: u64,
}

impl Tally {
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            requests: with(self.requests, other.requests),
            active_tokens: with(self.active_tokens, other.active_tokens),
            awaited_tokens: with(self.awaited_tokens, other.awaited_tokens),
            assumed_tokens: with(self.assumed_tokens, other.assumed_tokens),
            pinned_tokens: with(self.pinned_tokens, other.pinned_tokens),
        }
    }
}

/// One owner's bookings on one replica.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    owner: WorkerId,
    slot: u32,
    generation: u32,
    tally: Tally,
}

impl Share {
    fn replica(&self) -> ReplicaId {
        ReplicaId {
            slot: self.slot as Slot,
            generation: self.generation,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    version: u64,
    rows: [Row; ROWS],
}

#[derive(Clone, Debug, Default)]
pub(super) struct Page {
    head: Head,
    shares: Vec<Share>,
}

impl Page {
    /// Replaces the contents with a stored value. One that was never written is an empty page.
    pub fn load(&mut self, bytes: &[u8]) {
        self.shares.clear();
        let Some((head, shares)) = bytes.split_at_checked(size_of::<Head>()) else {
            self.head = Head::default();
            return;
        };
        bytemuck::bytes_of_mut(&mut self.head).copy_from_slice(head);
        self.shares.extend(
            shares
                .chunks_exact(size_of::<Share>())
                .map(bytemuck::pod_read_unaligned::<Share>),
        );
    }

    /// The bytes of the next version.
    pub fn save(&mut self) -> Vec<u8> {
        self.head.version = self.head.version.wrapping_add(1);
        [
            bytemuck::bytes_of(&self.head),
            bytemuck::cast_slice(&self.shares),
        ]
        .concat()
    }

    pub fn version(&self) -> u64 {
        self.head.version
    }

    pub fn rows(&self) -> &[Row; ROWS] {
        &self.head.rows
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder is in range")]
    pub fn row(&self, slot: Slot) -> &Row {
        &self.head.rows[usize::from(slot) % ROWS]
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder is in range")]
    pub fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.head.rows[usize::from(slot) % ROWS]
    }

    /// Marks `slot`'s replica as the last to be given a request.
    pub fn take_turn(&mut self, slot: Slot, now: Time) -> &mut Row {
        // Envoy's clock counts microseconds, and turns must differ even within one.
        let latest = self.rows().iter().map(|row| row.last_booked).max();
        let row = self.row_mut(slot);
        row.last_booked = now.max(latest.unwrap_or_default() + Duration::from_nanos(1));
        row
    }

    /// All owners' bookings on `replica`.
    pub fn total(&self, replica: ReplicaId) -> Tally {
        let shares = self
            .shares
            .iter()
            .filter(|share| share.replica() == replica);
        shares.fold(Tally::default(), |total, share| total.plus(share.tally))
    }

    pub fn set_share(&mut self, owner: WorkerId, replica: ReplicaId, tally: Tally) {
        self.shares
            .retain(|share| share.owner != owner || share.replica() != replica);
        if tally != Tally::default() {
            self.shares.push(Share {
                owner,
                slot: replica.slot.into(),
                generation: replica.generation,
                tally,
            });
        }
    }

    pub fn owners(&self) -> impl Iterator<Item = WorkerId> {
        self.shares.iter().map(|share| share.owner)
    }

    pub fn evict_owners(&mut self, is_dead: impl Fn(WorkerId) -> bool) {
        self.shares.retain(|share| !is_dead(share.owner));
    }
}
