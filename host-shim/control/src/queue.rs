//! The requests that wait under one profile, and which of them goes next.
//!
//! Each class keeps its waiters in lanes, one for each set of replicas that they can use, so a
//! blocked waiter holds up only its own lane. A lane's head is chosen by strict priority, then by which
//! tenant was served least, then by the class's order. Every class offers the best head of its open
//! lanes, and deficit round robin picks among the offers.
//!
//! Every operation takes time logarithmic in the waiters and the tenants. A pop is also linear in
//! the classes and the lanes.

mod class;
mod lane;
mod round_robin;
mod tenants;
mod waiter;

use std::collections::BTreeMap;

use warmpath_core::Time;
use warmpath_core::config::classes::Profile;
use warmpath_core::model::messages::ClassLimit;

use self::class::ClassQueue;
use self::round_robin::{Offer, RoundRobin};
pub use self::tenants::MAX_IDLE_TENANTS;
pub use self::waiter::{Usage, Waiter};

/// Waiters named by keys `K`, in lanes named by `L`.
#[derive(Debug)]
pub struct Queue<K, L> {
    waiters: BTreeMap<K, Waiter<L>>,
    /// A profile has at least one.
    classes: Vec<ClassQueue<K, L>>,
    round_robin: RoundRobin,
}

impl<K: Copy + Ord, L: Copy + Ord> Queue<K, L> {
    /// An empty queue for the classes of `profile`.
    pub fn new(profile: &Profile) -> Self {
        Self {
            waiters: BTreeMap::new(),
            classes: profile.classes.iter().map(ClassQueue::new).collect(),
            round_robin: RoundRobin::new(profile.classes.iter().map(|class| class.quantum)),
        }
    }

    /// The first limit that leaves `class` no room for another waiter, in a fleet of `replicas`.
    /// The new waiter's size does not count, so no request is too large for a class that has room.
    pub fn reached_limit(&self, class: u16, replicas: u64) -> Option<ClassLimit> {
        self.classes[self.index(class)].reached_limit(replicas)
    }

    /// Adds a waiter whatever the limits, in place of any other under `key`.
    pub fn push(&mut self, key: K, waiter: Waiter<L>) {
        self.remove(key);
        let class = self.index(waiter.class);
        // The deficit was not reset when the class ran empty, since a refund could still undo that.
        if self.classes[class].usage.requests == 0 {
            self.round_robin.deficits[class] = 0;
        }
        self.classes[class].insert(key, &waiter);
        self.waiters.insert(key, waiter);
    }

    /// Takes a waiter out, free of charge.
    pub fn remove(&mut self, key: K) -> Option<Waiter<L>> {
        let waiter = self.waiters.remove(&key)?;
        self.class_of(&waiter).remove(key, &waiter);
        Some(waiter)
    }

    /// Changes a waiter's lane. Its place, its tenant's virtual time and the class's deficit stay.
    pub fn move_to_lane(&mut self, key: K, lane: L) {
        if let Some(waiter) = self.waiters.get_mut(&key) {
            let before = std::mem::replace(waiter, Waiter { lane, ..*waiter });
            self.class_of(&before).move_to_lane(key, &before, lane);
        }
    }

    /// Takes the next waiter from the open lanes, and charges its class and its tenant.
    ///
    /// `is_open` is asked once about each of [`Self::lanes`], with the lane's head. If none is open, nothing changes.
    pub fn pop(
        &mut self,
        now: Time,
        mut is_open: impl FnMut(u16, L, K) -> bool,
    ) -> Option<(K, Waiter<L>)> {
        let offers = self
            .classes
            .iter()
            .enumerate()
            .filter_map(|(class, queue)| {
                let key = queue.candidate(now, |lane, head| is_open(class as u16, lane, head))?;
                let cost = self.waiters[&key].cost();
                Some(Offer { class, cost, key })
            });
        let key = self.round_robin.select(offers.collect())?;
        let waiter = self.waiters.remove(&key)?;
        let class = self.class_of(&waiter);
        class.charge(&waiter);
        class.remove(key, &waiter);
        Some((key, waiter))
    }

    /// Undoes a pop whose grant failed: the waiter is back, and its charge is returned.
    pub fn refund(&mut self, key: K, waiter: Waiter<L>) {
        self.remove(key);
        let class = self.index(waiter.class);
        let deficit = &mut self.round_robin.deficits[class];
        *deficit = deficit.saturating_add(waiter.cost());
        self.classes[class].refund(&waiter);
        self.classes[class].insert(key, &waiter);
        self.waiters.insert(key, waiter);
    }

    /// The lanes that hold a waiter, each with its class.
    pub fn lanes(&self) -> impl Iterator<Item = (u16, L)> {
        let classes = (0..=u16::MAX).zip(&self.classes);
        classes.flat_map(|(class, queue)| queue.lanes().map(move |lane| (class, lane)))
    }

    /// What waits in `class`.
    pub fn usage(&self, class: u16) -> Usage {
        self.classes[self.index(class)].usage
    }

    /// The tokens that `class` has been credited and has not spent. An empty class has none.
    pub fn deficit(&self, class: u16) -> u64 {
        match self.usage(class).requests {
            0 => 0,
            _ => self.round_robin.deficits[self.index(class)],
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

    fn index(&self, class: u16) -> usize {
        usize::from(class).min(self.classes.len() - 1)
    }

    fn class_of(&mut self, waiter: &Waiter<L>) -> &mut ClassQueue<K, L> {
        let index = self.index(waiter.class);
        &mut self.classes[index]
    }
}
