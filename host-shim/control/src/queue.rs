//! The requests that wait under one profile, and which of them goes next.
//!
//! Each class keeps its waiters in lanes, one for each set of replicas that they can use, so a
//! blocked waiter holds up only its like. A lane's head is chosen by strict priority, then by which
//! tenant was served least, then by the class's order. Every class offers the best head of its open
//! lanes, and deficit round robin picks among the offers.
//!
//! Every operation takes time logarithmic in the waiters and the tenants. A pop is also linear in
//! the classes and the lanes.

mod backlog;
mod lane;
mod limits;
mod ring;
mod tenants;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::Duration;

use self::backlog::Backlog;
pub use self::limits::{LimitKind, LimitReached, Usage};
use self::ring::{Offer, Ring};
pub use self::tenants::MAX_IDLE_TENANTS;
use warmpath_core::Time;
use warmpath_core::config::classes::Profile;

/// A waiting request, as it was when it arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waiter<L> {
    /// An index into the profile's classes. One beyond them counts as the last.
    pub class: u16,
    /// Waiters of one lane are blocked together.
    pub lane: L,
    /// A hash of whom it is served for.
    pub tenant: u64,
    /// Its first arrival, so that it keeps its place when pushed again. Ties go by key.
    pub arrived: Time,
    /// The tokens in its prompt.
    pub raw: u32,
    /// How many of them some replica holds. Counts as `raw` at most.
    pub cached: u32,
    /// Improves its score in the class's order. Negative values count as 0.
    pub priority: i32,
    /// Higher goes first within the class, whatever the tenant and score.
    pub strict_priority: i64,
    /// Under the order `eta`, it counts as having arrived this much later.
    pub handicap: Duration,
}

impl<L> Waiter<L> {
    fn uncached(&self) -> u64 {
        self.raw.saturating_sub(self.cached).into()
    }

    /// What its class and its tenant pay for its dispatch.
    fn cost(&self) -> u64 {
        self.uncached().max(1)
    }
}

/// Waiters named by keys `K`, in lanes named by `L`.
#[derive(Debug)]
pub struct Queue<K, L> {
    waiters: BTreeMap<K, Waiter<L>>,
    backlogs: Vec<Backlog<K, L>>,
    ring: Ring,
}

impl<K: Copy + Ord + Hash, L: Copy + Ord + Hash> Queue<K, L> {
    /// An empty queue for the classes of `profile`.
    pub fn new(profile: &Profile) -> Self {
        Self {
            waiters: BTreeMap::new(),
            backlogs: profile.classes.iter().map(Backlog::new).collect(),
            ring: Ring::new(profile.classes.iter().map(|class| class.quantum)),
        }
    }

    /// Whether `class` has room for one more waiter, of any size, in a fleet of `replicas`.
    pub fn check_limits(&self, class: u16, replicas: u64) -> Result<(), LimitReached> {
        self.backlog(class)
            .map_or(Ok(()), |backlog| backlog.check_limits(replicas))
    }

    /// Adds a waiter whatever the limits, in place of any other under `key`.
    pub fn push(&mut self, key: K, waiter: Waiter<L>) {
        self.remove(key);
        if self.usage(waiter.class).requests == 0 {
            // Not when the class ran empty: until now, a refund could still undo that.
            self.ring.reset(self.index(waiter.class));
        }
        self.insert(key, waiter);
    }

    /// Takes a waiter out, free of charge.
    pub fn remove(&mut self, key: K) -> Option<Waiter<L>> {
        let waiter = self.waiters.remove(&key)?;
        self.backlog_mut(waiter.class)?.remove(key, &waiter);
        Some(waiter)
    }

    /// Changes a waiter's lane. Its place, its tenant's standing and the class's deficit stay.
    pub fn move_to_lane(&mut self, key: K, lane: L) {
        let Some(waiter) = self.waiters.get_mut(&key) else {
            return;
        };
        let before = *waiter;
        waiter.lane = lane;
        if let Some(backlog) = self.backlog_mut(before.class) {
            backlog.move_to_lane(key, &before, lane);
        }
    }

    /// Takes the next waiter from the open lanes, and charges its class and its tenant.
    ///
    /// `is_open` is asked once about each of [`Self::lanes`]. If none is open, nothing changes.
    pub fn pop(
        &mut self,
        now: Time,
        mut is_open: impl FnMut(u16, L) -> bool,
    ) -> Option<(K, Waiter<L>)> {
        let offers = self.numbered_backlogs().filter_map(|(class, backlog)| {
            let key = backlog.candidate(now, |lane| is_open(class, lane))?;
            Some(Offer {
                class: class.into(),
                cost: self.waiters.get(&key)?.cost(),
                key,
            })
        });
        let key = self.ring.select(offers.collect())?;
        let waiter = self.waiters.remove(&key)?;
        let backlog = self.backlog_mut(waiter.class)?;
        backlog.charge(&waiter);
        backlog.remove(key, &waiter);
        Some((key, waiter))
    }

    /// Undoes a pop whose grant failed: the waiter is back, and its charge is returned.
    pub fn refund(&mut self, key: K, waiter: Waiter<L>) {
        self.remove(key);
        self.ring.refund(self.index(waiter.class), waiter.cost());
        if let Some(backlog) = self.backlog_mut(waiter.class) {
            backlog.refund(&waiter);
        }
        self.insert(key, waiter);
    }

    /// The lanes that hold a waiter, each with its class.
    pub fn lanes(&self) -> impl Iterator<Item = (u16, L)> {
        self.numbered_backlogs()
            .flat_map(|(class, backlog)| backlog.lanes().map(move |lane| (class, lane)))
    }

    /// What waits in `class`.
    pub fn usage(&self, class: u16) -> Usage {
        self.backlog(class).map(Backlog::usage).unwrap_or_default()
    }

    /// The tokens that `class` has been credited and has not spent. An empty class has none.
    pub fn deficit(&self, class: u16) -> u64 {
        match self.usage(class).requests {
            0 => 0,
            _ => self.ring.deficit(self.index(class)),
        }
    }

    /// The number of waiters.
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    fn insert(&mut self, key: K, waiter: Waiter<L>) {
        if let Some(backlog) = self.backlog_mut(waiter.class) {
            backlog.insert(key, &waiter);
            self.waiters.insert(key, waiter);
        }
    }

    fn index(&self, class: u16) -> usize {
        usize::from(class).min(self.backlogs.len().saturating_sub(1))
    }

    fn backlog(&self, class: u16) -> Option<&Backlog<K, L>> {
        self.backlogs.get(self.index(class))
    }

    fn backlog_mut(&mut self, class: u16) -> Option<&mut Backlog<K, L>> {
        let index = self.index(class);
        self.backlogs.get_mut(index)
    }

    fn numbered_backlogs(&self) -> impl Iterator<Item = (u16, &Backlog<K, L>)> {
        (0..=u16::MAX).zip(&self.backlogs)
    }
}
