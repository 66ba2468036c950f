//! The work in an operation, counted in comparisons of keys.

use std::cell::Cell;
use std::cmp::Ordering;

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Waiter, at, queue, waiter};

thread_local!(static COMPARISONS: Cell<u64> = const { Cell::new(0) });

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Counted(u64);

impl Ord for Counted {
    fn cmp(&self, other: &Self) -> Ordering {
        COMPARISONS.set(COMPARISONS.get() + 1);
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Counted {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The waiters are alike, so only their keys can tell them apart.
fn comparisons(waiters: u64, tenants: u64) -> u64 {
    let sent = |key| Waiter {
        tenant: key % tenants,
        ..waiter(0, 100, 0)
    };
    let mut queue = queue(&["quantum: 1, queue_policy: wspt"]);
    (0..waiters).for_each(|key| queue.push(Counted(key), sent(key)));
    COMPARISONS.set(0);
    for step in 0..40 {
        let key = waiters / 2 + step;
        queue.remove(Counted(key)).unwrap();
        queue.push(Counted(key), sent(key));
        queue.pop(at(0), |_, _, _| true).unwrap();
    }
    COMPARISONS.get()
}

#[test]
fn a_hundred_times_the_waiters_cost_under_three_times_the_work() {
    for tenants in [1, 10, 10_000] {
        let (few, many) = (comparisons(100, tenants), comparisons(10_000, tenants));
        assert!(many < 3 * few, "{few}, then {many} with {tenants} tenants");
    }
}
