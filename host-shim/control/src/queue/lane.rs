//! The order within a lane.
//!
//! Each tenant's waiters stand in a line of their own, and only the front of each line is sorted
//! against other tenants. So a change in a tenant's virtual time moves one entry, however long its line.
//!
//! All orderings here are derived: fields compare from top to bottom, and the least goes first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::classes::Order;

use super::waiter::Waiter;

/// A waiter's place in its tenant's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank<K> {
    strict_priority: Reverse<i64>,
    score: Reverse<i128>,
    arrived: Time,
    key: K,
}

impl<K> Rank<K> {
    pub fn new<L>(order: Order, key: K, waiter: &Waiter<L>) -> Self {
        const NANOS_PER_SECOND: i128 = 1_000_000_000;
        let priority = waiter.priority.max(0);
        // In whole nanoseconds, which a float cannot tell apart this long after the epoch.
        let earliness =
            |time: Time| i128::from(priority) * NANOS_PER_SECOND - i128::from(time.as_nanos());
        let score = match order {
            Order::Fcfs => earliness(waiter.arrived),
            Order::Eta => earliness(waiter.arrived + waiter.handicap),
            Order::Edf { slo } => {
                let due = waiter.due.or(slo.map(|slo| waiter.arrived + slo));
                due.map_or(i128::MIN, |due| -i128::from(due.as_nanos()))
            }
            Order::Wspt { .. } => {
                let weight_per_token = (1.0 + f64::from(priority)) / waiter.cost() as f64;
                // Positive floats sort as their bits do.
                weight_per_token.to_bits().into()
            }
        };
        Self {
            strict_priority: Reverse(waiter.strict_priority),
            score: Reverse(score),
            arrived: waiter.arrived,
            key,
        }
    }

    /// The rank of a waiter that has waited too long: above every score, where only age counts.
    fn starved(self) -> Self {
        Self {
            score: Reverse(i128::MAX),
            ..self
        }
    }
}

/// A waiter's place among those of all tenants and lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position<K> {
    strict_priority: Reverse<i64>,
    virtual_time: u64,
    rank: Rank<K>,
    tenant: u64,
}

impl<K> Position<K> {
    pub fn key(self) -> K {
        self.rank.key
    }
}

#[derive(Debug)]
pub struct Lane<K> {
    max_starvation: Option<Duration>,
    /// By tenant. None of them is empty.
    lines: BTreeMap<u64, Line<K>>,
    fronts: BTreeSet<Position<K>>,
}

#[derive(Debug)]
struct Line<K> {
    virtual_time: u64,
    by_score: BTreeSet<Rank<K>>,
    /// The same waiters as if starved. Empty under an order that starves none.
    by_age: BTreeSet<Rank<K>>,
}

impl<K: Copy + Ord> Line<K> {
    fn front(&self, tenant: u64) -> Option<Position<K>> {
        self.by_score.first().map(|&rank| Position {
            strict_priority: rank.strict_priority,
            virtual_time: self.virtual_time,
            rank,
            tenant,
        })
    }
}

impl<K: Copy + Ord> Lane<K> {
    pub fn new(order: Order) -> Self {
        Self {
            max_starvation: match order {
                Order::Wspt { max_starvation } => Some(max_starvation),
                Order::Fcfs | Order::Eta | Order::Edf { .. } => None,
            },
            lines: BTreeMap::new(),
            fronts: BTreeSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The waiter that goes next. A waiter that starves takes its own tenant's turn, or else a tenant
    /// could take everyone's by keeping a long backlog.
    pub fn head(&self, now: Time) -> Option<Position<K>> {
        let front = *self.fronts.first()?;
        let oldest = self.lines.get(&front.tenant)?.by_age.first();
        Some(match oldest.zip(self.max_starvation) {
            Some((&rank, limit)) if now.since(rank.arrived) > limit => Position { rank, ..front },
            _ => front,
        })
    }

    pub fn insert(&mut self, tenant: u64, virtual_time: u64, rank: Rank<K>) {
        self.lines.entry(tenant).or_insert_with(|| Line {
            virtual_time,
            by_score: BTreeSet::new(),
            by_age: BTreeSet::new(),
        });
        let can_starve = self.max_starvation.is_some();
        self.edit(tenant, |line| {
            line.by_score.insert(rank);
            if can_starve {
                line.by_age.insert(rank.starved());
            }
        });
    }

    pub fn remove(&mut self, tenant: u64, rank: Rank<K>) {
        self.edit(tenant, |line| {
            line.by_score.remove(&rank);
            line.by_age.remove(&rank.starved());
        });
    }

    pub fn set_virtual_time(&mut self, tenant: u64, virtual_time: u64) {
        self.edit(tenant, |line| line.virtual_time = virtual_time);
    }

    /// Changes a tenant's line, if it has one here, and keeps `fronts` in step.
    fn edit(&mut self, tenant: u64, change: impl FnOnce(&mut Line<K>)) {
        let Some(line) = self.lines.get_mut(&tenant) else {
            return;
        };
        if let Some(front) = line.front(tenant) {
            self.fronts.remove(&front);
        }
        change(line);
        if let Some(front) = line.front(tenant) {
            self.fronts.insert(front);
        } else {
            self.lines.remove(&tenant);
        }
    }
}
