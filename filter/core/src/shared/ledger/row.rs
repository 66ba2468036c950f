//! What the ledger knows about one replica, apart from its load.

use bytemuck::{Pod, Zeroable};

use super::health::{HangTimeout, Health};
use super::load::Load;
use super::prefill::PrefillEstimator;
use super::speed::PoolRate;
use crate::model::messages::Member;
use crate::model::{End, Time};
use crate::shared::eviction::EvictionModel;

/// One replica's state, shared by all workers.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    pub generation: u32,
    cache_epoch: u32,
    pub last_booked: Time,
    pub backoff_until: Time,
    /// How often the replica has refused since it last did any work.
    pub refusals: u32,
    health_epoch: u32,
    pub health: Health,
    pub prefill: PrefillEstimator,
    pub cache: EvictionModel,
}

impl Row {
    /// `left` is the load that remains on the replica.
    pub fn ended_before_output(
        &mut self,
        end: End,
        left: Load,
        hang_timeout: HangTimeout,
        pool: PoolRate,
        now: Time,
    ) {
        match end {
            End::Answered { .. } | End::Relayed => {
                self.health.succeeded();
                return self.answered(left, hang_timeout, pool, now);
            }
            End::Failed => self.health.failed(now),
            End::Cancelled => self.health.abandoned(now),
            End::Declined => {}
        }
        self.health
            .withdrawn(left.requests == 0, left.awaited_tokens > 0, now);
    }

    pub fn ended_after_output(&mut self, end: End, now: Time) {
        match end {
            End::Answered { .. } | End::Relayed | End::Cancelled => self.health.succeeded(),
            End::Failed => {
                self.health.failed(now);
                // A broken engine may send a first token without prefilling, which inflates its
                // speed.
                self.prefill.forget_speed();
            }
            End::Declined => {}
        }
    }

    /// A request showed output.
    pub fn answered(&mut self, left: Load, hang_timeout: HangTimeout, pool: PoolRate, now: Time) {
        self.refusals = 0;
        let tokens = left.awaited_tokens.saturating_add(left.assumed_tokens);
        let prefill_seconds = tokens as f64 / self.prefill.rate(pool, now);
        self.health
            .answered((left.awaited_tokens > 0).then(|| hang_timeout.due(prefill_seconds, 0, now)));
    }

    /// Drops what belongs to the slot's previous replica, or to the engine before its restart.
    pub fn apply_member(&mut self, member: &Member) {
        if member.generation > self.generation {
            *self = Self {
                generation: member.generation,
                cache: self.cache,
                ..Self::default()
            };
            self.cache.clear();
        }
        if member.generation == self.generation && member.cache_epoch > self.cache_epoch {
            self.cache_epoch = member.cache_epoch;
            self.health = Health::default();
            self.cache.clear();
        }
        if member.generation == self.generation && member.health_epoch > self.health_epoch {
            self.health_epoch = member.health_epoch;
            self.health = Health::default();
        }
    }
}
