//! What the filters are told of each replica's load, beyond what they have booked themselves.

use std::collections::BTreeMap;

use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::model::messages::{CacheReading, ForeignLoad, Readings};

use crate::replicas::Replicas;
use crate::scheduler::{Scheduler, Turns};
use crate::token_ratio::TokenRatios;

/// A cache's room is rounded down to one of so many steps, so that it changes seldom.
const ROOM_STEPS: u64 = 64;

#[derive(Debug, Default)]
pub struct ReadingsPublisher {
    pub token_ratios: TokenRatios,
    /// Whether the pool's policies or caps need the load that engines report.
    pub includes_reports: bool,
    /// The readings that the filters have.
    pub sent: Option<Readings>,
}

impl ReadingsPublisher {
    /// The current readings, unless the filters have them.
    pub fn update(
        &mut self,
        config: &PoolConfig,
        replicas: &Replicas,
        scheduler: &Scheduler,
        turns: Option<Turns>,
        now: Time,
    ) -> Option<Readings> {
        let conversations = scheduler.conversations();
        let mut counts = BTreeMap::<_, Vec<_>>::new();
        let mut readings = Readings {
            pool: config.name.clone(),
            round_micros: turns.map_or(0, |turns| turns.round().as_micros() as u64),
            batch: scheduler.spare().reading(),
            ..Readings::default()
        };
        for replica in replicas.iter() {
            let (slot, outside) = (u32::from(replica.id.slot), replica.outside.total());
            if let Some(report) = replica.stats.report.filter(|_| self.includes_reports) {
                readings.reports.insert(slot, report);
            }
            if outside != ForeignLoad::default() {
                readings.foreign.insert(slot, outside);
            }
            if let Some(share) = replica.coldness(config.warm_up, now) {
                readings.coldness.insert(slot, share);
            }
            if let Some(held) = conversations.occupancy(replica.id.slot) {
                let step = (replica.memory_tokens() / ROOM_STEPS).max(1);
                let room = held.room_tokens.max(0).cast_unsigned();
                let cache = CacheReading {
                    room_tokens: room - room % step,
                    is_overfull: held.running_tokens > replica.memory_tokens(),
                    evicted: conversations.evicted(replica.id.slot, now),
                };
                readings.caches.insert(slot, cache);
            }
            if let Some(costs) = replica.tier_costs() {
                readings.tier_costs.insert(slot, costs);
            }
            if let Some(adapters) = replica.adapters() {
                readings.adapters.insert(slot, adapters);
            }
            for model in replica.models().unwrap_or_default() {
                counts.entry(model).or_default().push(replica.stats.prompts);
            }
        }
        self.token_ratios.update(counts);
        readings.bytes_per_token = self.token_ratios.learned.clone();
        (self.sent.as_ref() != Some(&readings)).then(|| self.sent.insert(readings).clone())
    }
}
