//! Deficit round robin between classes.

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Queue, Waiter, at, drain, queue, waiter};

fn three_to_one() -> Queue {
    let mut queue = queue(&["quantum: 300", "quantum: 100"]);
    for (class, keys) in [(0, "ABCDE"), (1, "xyz")] {
        keys.chars()
            .for_each(|key| queue.push(key, waiter(class, 100, 0)));
    }
    queue
}

fn deficits(queue: &Queue) -> [u64; 2] {
    [queue.deficit(0), queue.deficit(1)]
}

#[test]
fn example_7_classes_share_by_their_quanta() {
    let mut queue = three_to_one();
    assert_eq!(drain(&mut queue, at(0)), "ABCxDEyz");
    assert_eq!(deficits(&queue), [0, 0]);
}

#[test]
fn example_7_weights_survive_blocked_selections_and_refunds() {
    let mut queue = three_to_one();
    for expected in "ABCxDEyz".chars() {
        let (key, waiter) = queue.pop(at(0), |_, _, _| true).unwrap();
        queue.refund(key, waiter);
        assert_eq!(queue.pop(at(0), |_, _, _| true), Some((expected, waiter)));
        assert_eq!(queue.pop(at(0), |_, _, _| false), None);
    }
}

#[test]
fn example_8_idle_rounds_are_credited_in_bulk() {
    let mut queue = queue(&["quantum: 200", "quantum: 500"]);
    for (key, class, cost) in [
        ('A', 0, 1500),
        ('B', 0, 1000),
        ('x', 1, 2200),
        ('y', 1, 1000),
    ] {
        queue.push(key, waiter(class, cost, 0));
    }
    for expected in [
        ('x', [1000, 300]),
        ('y', [1400, 0]),
        ('A', [100, 0]),
        ('B', [0, 0]),
    ] {
        let (key, _) = queue.pop(at(0), |_, _, _| true).unwrap();
        assert_eq!((key, deficits(&queue)), expected);
    }
}

/// Class 0 holds `B` and a deficit of 40.
fn with_credit_left() -> Queue {
    let mut queue = queue(&["quantum: 100"; 2]);
    queue.push('A', waiter(0, 60, 0));
    queue.push('B', waiter(0, 10, 0));
    queue.pop(at(0), |_, _, _| true).unwrap();
    queue
}

#[test]
fn example_9_a_blocked_class_keeps_its_deficit_and_gains_nothing() {
    let mut queue = with_credit_left();
    queue.push('x', waiter(1, 250, 0));
    for expected in [Some('x'), None, None] {
        let popped = queue.pop(at(0), |class, _, _| class == 1);
        assert_eq!(popped.map(|(key, _)| key), expected);
        assert_eq!(deficits(&queue), [40, 0]);
    }
}

#[test]
fn a_deficit_survives_a_move_and_a_refund_but_not_an_empty_class() {
    let mut queue = with_credit_left();
    queue.move_to_lane('B', 1);
    let (key, waiter) = queue.pop(at(0), |_, _, _| true).unwrap();
    queue.refund(key, waiter);
    assert_eq!(queue.deficit(0), 40);

    assert!(matches!(queue.remove(key), Some(Waiter { lane: 1, .. })));
    queue.push(key, waiter);
    assert_eq!(queue.deficit(0), 0);
}
