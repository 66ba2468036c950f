//! One class's waiters. Its lanes, its tenants' virtual times and its usage change together here.

use std::collections::BTreeMap;

use warmpath_core::Time;
use warmpath_core::config::classes::{Class, Order, QueueLimits};
use warmpath_core::model::messages::ClassLimit;

use super::lane::{Lane, Rank};
use super::tenants::Tenants;
use super::waiter::{Usage, Waiter};

#[derive(Debug)]
pub struct ClassQueue<K, L> {
    pub usage: Usage,
    name: String,
    order: Order,
    limits: QueueLimits,
    tenants: Tenants,
    /// None of them is empty.
    lanes: BTreeMap<L, Lane<K>>,
}

impl<K: Copy + Ord, L: Copy + Ord> ClassQueue<K, L> {
    pub fn new(class: &Class) -> Self {
        Self {
            name: class.name.clone(),
            order: class.order,
            limits: class.limits,
            usage: Usage::default(),
            tenants: Tenants::default(),
            lanes: BTreeMap::new(),
        }
    }

    /// Limits are given for each replica, so they follow the fleet's size.
    pub fn reached_limit(&self, replicas: u64) -> Option<ClassLimit> {
        let Self { usage, limits, .. } = self;
        let all = [
            ("request", "requests", usage.requests, limits.requests),
            ("raw_isl_token", "raw_isl_tokens", usage.raw, limits.raw),
            ("cached_token", "cached_tokens", usage.cached, limits.cached),
            (
                "uncached_token",
                "uncached_tokens",
                usage.uncached,
                limits.uncached,
            ),
        ];
        all.into_iter().find_map(|(unit, kind, current, limit)| {
            let limit = limit?.saturating_mul(replicas);
            (current >= limit).then(|| ClassLimit {
                class: self.name.clone(),
                kind: kind.into(),
                reason: format!("{unit}_limit"),
                current,
                limit,
            })
        })
    }

    pub fn lanes(&self) -> impl Iterator<Item = L> {
        self.lanes.keys().copied()
    }

    /// The best head among the open lanes.
    pub fn candidate(&self, now: Time, mut is_open: impl FnMut(L, K) -> bool) -> Option<K> {
        let open = self
            .lanes
            .iter()
            .filter_map(|(name, lane)| lane.head(now).filter(|head| is_open(*name, head.key())));
        let best = open.min()?;
        Some(best.key())
    }

    pub fn insert(&mut self, key: K, waiter: &Waiter<L>) {
        self.usage.apply(waiter, u64::saturating_add);
        self.tenants.join(waiter.tenant);
        self.enter_lane(key, waiter, waiter.lane);
    }

    pub fn remove(&mut self, key: K, waiter: &Waiter<L>) {
        self.leave_lane(key, waiter);
        self.tenants.leave(waiter.tenant);
        self.usage.apply(waiter, u64::saturating_sub);
    }

    pub fn move_to_lane(&mut self, key: K, waiter: &Waiter<L>, lane: L) {
        self.leave_lane(key, waiter);
        self.enter_lane(key, waiter, lane);
    }

    /// Charges the tenant of a waiter that is about to be removed.
    pub fn charge(&mut self, waiter: &Waiter<L>) {
        self.tenants.charge(waiter.tenant, waiter.weighted_cost());
        self.reorder(waiter.tenant);
    }

    /// Repays the tenant of a waiter that is about to be inserted again.
    pub fn refund(&mut self, waiter: &Waiter<L>) {
        self.tenants.refund(waiter.tenant, waiter.weighted_cost());
        self.reorder(waiter.tenant);
    }

    fn reorder(&mut self, tenant: u64) {
        let virtual_time = self.tenants.virtual_time(tenant);
        for lane in self.lanes.values_mut() {
            lane.set_virtual_time(tenant, virtual_time);
        }
    }

    fn enter_lane(&mut self, key: K, waiter: &Waiter<L>, lane: L) {
        let rank = Rank::new(self.order, key, waiter);
        let virtual_time = self.tenants.virtual_time(waiter.tenant);
        self.lanes
            .entry(lane)
            .or_insert_with(|| Lane::new(self.order))
            .insert(waiter.tenant, virtual_time, rank);
    }

    fn leave_lane(&mut self, key: K, waiter: &Waiter<L>) {
        let Some(lane) = self.lanes.get_mut(&waiter.lane) else {
            return;
        };
        lane.remove(waiter.tenant, Rank::new(self.order, key, waiter));
        if lane.is_empty() {
            self.lanes.remove(&waiter.lane);
        }
    }
}
