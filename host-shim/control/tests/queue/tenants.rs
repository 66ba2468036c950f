//! Fair shares between the tenants of a class.

use warmpath_control::queue::MAX_IDLE_TENANTS;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Queue, Waiter, at, drain, queue, waiter};

fn sent_by(tenant: u64, cost: u32) -> Waiter {
    Waiter {
        tenant,
        ..waiter(0, cost, 0)
    }
}

fn push_all(queue: &mut Queue, keys: &str, waiter: Waiter) {
    keys.chars().for_each(|key| queue.push(key, waiter));
}

#[test]
fn tenants_share_by_tokens_across_lanes() {
    let mut queue = queue(&["quantum: 1"]);
    push_all(&mut queue, "ABC", sent_by(1, 300));
    push_all(&mut queue, "abcdef", sent_by(2, 100));
    queue.move_to_lane('B', 1);
    assert_eq!(drain(&mut queue, at(0)), "AabcBdefC");
}

#[test]
fn strict_priority_comes_before_fairness() {
    let mut queue = queue(&["quantum: 1"]);
    push_all(
        &mut queue,
        "AB",
        Waiter {
            strict_priority: -1,
            ..sent_by(1, 1)
        },
    );
    push_all(&mut queue, "abc", sent_by(2, 100));
    assert_eq!(drain(&mut queue, at(0)), "abcAB");
}

#[test]
fn an_idle_tenant_banks_no_credit() {
    let mut queue = queue(&["quantum: 1"]);
    queue.push('a', sent_by(2, 100));
    push_all(&mut queue, "ABCDEFGH", sent_by(1, 100));
    assert_eq!(drain(&mut queue, at(0)), "AaBCDEFGH");
    push_all(&mut queue, "ABC", sent_by(1, 100));
    push_all(&mut queue, "abc", sent_by(2, 100));
    assert_eq!(drain(&mut queue, at(0)), "aAbBcC");
}

#[test]
fn a_blocked_tenant_banks_no_credit() {
    let mut queue = queue(&["quantum: 1"]);
    push_all(&mut queue, "ABCDEFG", sent_by(1, 100));
    push_all(
        &mut queue,
        "abc",
        Waiter {
            lane: 1,
            ..sent_by(2, 100)
        },
    );
    for _ in 0..5 {
        queue.pop(at(0), |_, lane, _| lane == 0).unwrap();
    }
    assert_eq!(drain(&mut queue, at(0)), "aFbGc");
}

#[test]
fn a_tenant_that_returns_after_each_dispatch_gets_just_its_share() {
    for cost in [10, 1000] {
        let mut queue = queue(&["quantum: 1"]);
        (1..1000).for_each(|key| queue.push(key, sent_by(1, 100)));
        queue.push(0, sent_by(0, cost));
        let mut served = [0u32; 2];
        for _ in 0..500 {
            let (key, waiter) = queue.pop(at(0), |_, _, _| true).unwrap();
            served[waiter.tenant as usize] += waiter.raw;
            if key == 0 {
                queue.push(key, waiter);
            }
            assert!(served[0].abs_diff(served[1]) <= cost.max(100), "{served:?}");
        }
    }
}

#[test]
fn a_stream_of_new_tenants_does_not_starve_a_known_one() {
    let mut queue = queue(&["quantum: 1"]);
    (0..10).for_each(|key| queue.push(key, sent_by(0, 100)));
    let mut served = 0;
    for key in 10..40 {
        queue.push(key, sent_by(key, 100));
        served += u32::from(queue.pop(at(0), |_, _, _| true).unwrap().1.tenant == 0);
    }
    assert!(served >= 5, "{served}");
}

#[test]
fn a_refund_restores_the_tenants_standing() {
    let mut queue = queue(&["quantum: 1"]);
    push_all(&mut queue, "A", sent_by(1, 100));
    push_all(&mut queue, "ab", sent_by(2, 100));
    for expected in "Aab".chars() {
        let (key, waiter) = queue.pop(at(0), |_, _, _| true).unwrap();
        queue.refund(key, waiter);
        assert_eq!(queue.pop(at(0), |_, _, _| true), Some((expected, waiter)));
    }
}

#[test]
fn only_so_many_idle_tenants_are_remembered() {
    let mut queue: Queue = queue(&["quantum: 1"]);
    for tenant in 0..2 * MAX_IDLE_TENANTS as u64 {
        queue.push('a', sent_by(tenant, 100));
        queue.pop(at(0), |_, _, _| true).unwrap();
    }
    let accounts = format!("{queue:?}").matches("Account").count();
    assert_eq!(accounts, MAX_IDLE_TENANTS);
}
