//! The order of one tenant's waiters within a class.

use std::time::Duration;

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Queue, Waiter, at, drain, queue, waiter};

fn arrival(second: u64, raw: u32) -> Waiter {
    Waiter {
        arrived: at(second),
        ..waiter(0, raw, 0)
    }
}

#[test]
fn example_5_fcfs_takes_priority_as_a_head_start() {
    let mut queue = queue(&["quantum: 1"]);
    for (key, second, priority, strict_priority) in [
        ('a', 10, 0, 0),
        ('b', 12, 5, 0),
        ('c', 11, -4, 0),
        ('d', 15, 5, 0),
        ('e', 20, 0, 1),
    ] {
        queue.push(
            key,
            Waiter {
                priority,
                strict_priority,
                ..arrival(second, 1)
            },
        );
    }
    assert_eq!(drain(&mut queue, at(20)), "ebadc");
}

#[test]
fn example_6_wspt_takes_the_most_weight_per_token() {
    let mut queue = queue(&["quantum: 1, queue_policy: wspt"]);
    queue.push('a', arrival(0, 1000));
    queue.push(
        'b',
        Waiter {
            cached: 3750,
            ..arrival(1, 4000)
        },
    );
    queue.push(
        'c',
        Waiter {
            priority: 7,
            ..arrival(2, 2000)
        },
    );
    queue.push(
        'd',
        Waiter {
            cached: 600,
            ..arrival(3, 512)
        },
    );
    assert_eq!(drain(&mut queue, at(3)), "dbca");
}

#[test]
fn example_10_a_blocked_head_holds_up_only_its_lane() {
    let mut queue = queue(&["quantum: 1"]);
    for (key, lane) in [('x', 1), ('y', 0), ('z', 2)] {
        queue.push(
            key,
            Waiter {
                lane,
                ..arrival(0, 1)
            },
        );
    }
    let mut pop = || queue.pop(at(0), |_, lane, _| lane != 1).map(|(key, _)| key);
    assert_eq!([pop(), pop(), pop()], [Some('y'), Some('z'), None]);
    assert!(queue.lanes().eq([(0, 1)]));
}

#[test]
fn late_binding_lets_short_requests_overtake_within_a_handicap() {
    let mut queue = queue(&["quantum: 1, late_binding: true"]);
    queue.push(
        'L',
        Waiter {
            handicap: Duration::from_secs(5),
            ..arrival(0, 9000)
        },
    );
    queue.push('a', arrival(4, 10));
    queue.push('b', arrival(6, 10));
    queue.push(
        'p',
        Waiter {
            priority: 3,
            ..arrival(6, 10)
        },
    );
    assert_eq!(drain(&mut queue, at(6)), "paLb");
}

#[test]
fn wspt_serves_the_starving_oldest_first_but_after_a_higher_strict_priority() {
    let order_at = |second, settings: &str| {
        let mut queue: Queue = queue(&[format!("quantum: 1, queue_policy: wspt, {settings}")]);
        queue.push(
            'A',
            Waiter {
                lane: 1,
                ..arrival(0, 9000)
            },
        );
        queue.push('B', arrival(1, 8000));
        queue.push('s', arrival(29, 10));
        queue.push(
            '!',
            Waiter {
                strict_priority: 1,
                ..arrival(29, 9999)
            },
        );
        drain(&mut queue, at(second))
    };
    assert_eq!(order_at(30, ""), "!sBA");
    assert_eq!(order_at(31, ""), "!AsB");
    assert_eq!(order_at(32, ""), "!ABs");
    assert_eq!(order_at(32, "max_starvation: 1m"), "!sBA");
}

#[test]
fn a_waiter_keeps_its_place_when_moved_or_pushed_again() {
    let mut queue = queue(&["quantum: 1"]);
    for (key, second) in [('c', 0), ('b', 1), ('a', 2)] {
        queue.push(key, arrival(second, 1));
    }
    let (key, first) = queue.pop(at(9), |_, _, _| true).unwrap();
    queue.push(key, first);
    queue.move_to_lane('b', 7);
    assert_eq!(drain(&mut queue, at(9)), "cba");
}
