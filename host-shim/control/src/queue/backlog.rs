//! One class's waiters. Its lanes, its tenants' standings and its usage change together here.

use std::collections::BTreeMap;

use super::lane::{Lane, Rank};
use super::tenants::Tenants;
use super::{LimitReached, Usage, Waiter};
use warmpath_core::Time;
use warmpath_core::config::classes::{Class, Order, QueueLimits};

#[derive(Debug)]
pub(super) struct Backlog<K, L> {
    order: Order,
    limits: QueueLimits,
    usage: Usage,
    tenants: Tenants,
    /// None of them is empty.
    lanes: BTreeMap<L, Lane<K>>,
}

impl<K: Copy + Ord, L: Copy + Ord> Backlog<K, L> {
    pub fn new(class: &Class) -> Self {
        Self {
            order: class.order,
            limits: class.limits,
            usage: Usage::default(),
            tenants: Tenants::default(),
            lanes: BTreeMap::new(),
        }
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn check_limits(&self, replicas: u64) -> Result<(), LimitReached> {
        self.usage.check(&self.limits, replicas)
    }

    pub fn lanes(&self) -> impl Iterator<Item = L> {
        self.lanes.keys().copied()
    }

    /// The best head among the open lanes.
    pub fn candidate(&self, now: Time, mut is_open: impl FnMut(L) -> bool) -> Option<K> {
        let open = self.lanes.iter().filter(|(name, _)| is_open(**name));
        let best = open.filter_map(|(_, lane)| lane.head(now)).min()?;
        Some(best.key())
    }

    pub fn insert(&mut self, key: K, waiter: &Waiter<L>) {
        self.usage.add(waiter);
        self.tenants.join(waiter.tenant);
        self.enter_lane(key, waiter, waiter.lane);
    }

    pub fn remove(&mut self, key: K, waiter: &Waiter<L>) {
        self.leave_lane(key, waiter);
        self.tenants.leave(waiter.tenant);
        self.usage.subtract(waiter);
    }

    pub fn move_to_lane(&mut self, key: K, waiter: &Waiter<L>, lane: L) {
        self.leave_lane(key, waiter);
        self.enter_lane(key, waiter, lane);
    }

    /// Charges the tenant of a waiter that is about to be removed.
    pub fn charge(&mut self, waiter: &Waiter<L>) {
        self.tenants.charge(waiter.tenant, waiter.cost());
        self.reorder(waiter.tenant);
    }

    /// Repays the tenant of a waiter that is about to be inserted again.
    pub fn refund(&mut self, waiter: &Waiter<L>) {
        self.tenants.refund(waiter.tenant, waiter.cost());
        self.reorder(waiter.tenant);
    }

    fn reorder(&mut self, tenant: u64) {
        let standing = self.tenants.standing(tenant);
        for lane in self.lanes.values_mut() {
            lane.set_standing(tenant, standing);
        }
    }

    fn enter_lane(&mut self, key: K, waiter: &Waiter<L>, lane: L) {
        let rank = Rank::new(self.order, key, waiter);
        let standing = self.tenants.standing(waiter.tenant);
        self.lanes
            .entry(lane)
            .or_insert_with(|| Lane::new(self.order))
            .insert(waiter.tenant, standing, rank);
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
