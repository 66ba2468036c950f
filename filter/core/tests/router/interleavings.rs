//! The slow path's invariants, in whatever order events happen and messages arrive.

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::RequestId;
use warmpath_core::model::Slot;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{CLASS, PIN, Proxy, with_classes};
use crate::rig::{RigExt, prompt, seeded};

const REPLICAS: u32 = 3;
const MAX_ONGOING: usize = 2;
const BUSY_TOKENS: u64 = 200;
/// Longer than any backoff, pause or wait for a warm replica.
const QUIET_MILLIS: u64 = 5000;

#[derive(Clone, Debug)]
enum Step {
    Send {
        opening: u32,
        tokens: u32,
        hint: usize,
    },
    FirstToken(usize),
    Finish(usize),
    Retry(usize),
    Cancel(usize),
    /// The replicas that are members, as bits.
    Members(u32),
    StopShim,
    StartShim,
    Wait(u64),
    Up(usize),
    Down(usize),
    Settle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    LimitOnly,
    Threshold,
    LateBinding,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..3u32, 1..300u32, 0..6usize).prop_map(|(opening, tokens, hint)| Step::Send { opening, tokens, hint }),
        3 => (0..9usize).prop_map(Step::FirstToken),
        5 => (0..9usize).prop_map(Step::Finish),
        2 => (0..9usize).prop_map(Step::Retry),
        2 => (0..9usize).prop_map(Step::Cancel),
        2 => (0..1u32 << REPLICAS).prop_map(Step::Members),
        1 => Just(Step::StopShim),
        2 => Just(Step::StartShim),
        3 => (0..300u64).prop_map(Step::Wait),
        8 => (0..2usize).prop_map(Step::Up),
        8 => (0..2usize).prop_map(Step::Down),
        2 => Just(Step::Settle),
    ]
}

fn settings(mode: Mode) -> Value {
    let class = |name| {
        json!({
            "name": name, "quantum": 100,
            "late_binding": mode == Mode::LateBinding,
            "prefill_busy_threshold": (mode == Mode::Threshold).then_some(BUSY_TOKENS),
        })
    };
    let mut settings = with_classes(json!([class("a"), class("b")]));
    settings["max_ongoing_requests"] = json!(MAX_ONGOING);
    settings["max_queued_requests"] = json!(12);
    settings["queue_timeout"] = json!("20m");
    settings["hang_timeout"] = json!("10m");
    settings
}

fn nth<T>(requests: &std::collections::BTreeMap<RequestId, T>, index: usize) -> Option<RequestId> {
    requests.keys().copied().nth(index % requests.len().max(1))
}

/// Lets the messages arrive, and checks that no waiter could use a replica.
fn assert_no_room_is_wasted(proxy: &mut Proxy, mode: Mode, pinned: &[RequestId]) {
    proxy.settle();
    // What starts after one wait may close a window or return a grant, so wait until nothing does.
    loop {
        let started = proxy.started.len();
        for millis in [QUIET_MILLIS, 10] {
            proxy.wait_millis(millis);
            proxy.settle();
        }
        if started == proxy.started.len() {
            break;
        }
    }
    let loads = proxy.rig.loads();
    let members = &proxy.rig.tap.membership.members;
    let pin_holds = members.iter().any(|member| member.slot == 0);
    for slot in members.iter().map(|member| member.slot as Slot) {
        let is_open = proxy.load(slot) < MAX_ONGOING
            && match mode {
                Mode::LimitOnly => true,
                Mode::Threshold => loads[&slot].active_prefill_tokens <= BUSY_TOKENS,
                Mode::LateBinding => loads[&slot].active_prefill_tokens == 0,
            };
        let eligible = proxy
            .waiting
            .keys()
            .find(|id| slot == 0 || !pin_holds || !pinned.contains(id));
        assert!(
            !is_open || eligible.is_none(),
            "{eligible:?} waits while replica {slot} has room"
        );
    }
}

proptest! {
    #![proptest_config(seeded(192))]

    /// `Proxy` itself panics on a request that is released twice, or after its end.
    #[test]
    fn every_request_ends_once_within_the_limits_and_no_room_is_wasted(
        mode in prop::sample::select(&[Mode::LimitOnly, Mode::Threshold, Mode::LateBinding][..]),
        steps in prop::collection::vec(step(), 1..120),
    ) {
        let mut proxy = Proxy::new(settings(mode), REPLICAS);
        let replicas = proxy.rig.tap.membership.members.clone();
        let mut pinned = Vec::new();
        proxy.auto_settle = false;
        for step in steps {
            match step {
                Step::Send { opening, tokens, hint } => {
                    let hints = [(PIN, "http://r0"), (CLASS, "b"), ("x-warmpath-no-queue", "1")];
                    let id = proxy.route(prompt(&[(opening, 128), (tokens, tokens)]), hints.get(hint..=hint).unwrap_or_default());
                    pinned.extend((hint == 0).then_some(id));
                }
                Step::FirstToken(index) => nth(&proxy.running, index).into_iter().for_each(|id| proxy.first_token(id)),
                Step::Finish(index) => nth(&proxy.running, index).into_iter().for_each(|id| proxy.finish(id)),
                Step::Retry(index) => if let Some(id) = nth(&proxy.running, index) { proxy.retry(id); },
                Step::Cancel(index) => nth(&proxy.waiting, index).into_iter().for_each(|id| proxy.cancel(id)),
                Step::Members(bits) => proxy.publish(|members| {
                    members.clone_from(&replicas);
                    members.retain(|member| bits >> member.slot & 1 == 1);
                }),
                Step::StopShim => proxy.stop_shim(),
                Step::StartShim => proxy.start_shim(),
                Step::Wait(millis) => proxy.wait_millis(millis),
                Step::Up(worker) => proxy.deliver_up(worker),
                Step::Down(worker) => proxy.deliver_down(worker),
                Step::Settle if proxy.has_shim() => assert_no_room_is_wasted(&mut proxy, mode, &pinned),
                Step::Settle => {}
            }
            prop_assert!((0..REPLICAS).all(|slot| proxy.load(slot as Slot) <= MAX_ONGOING));
        }
        if !proxy.has_shim() {
            proxy.start_shim();
        }
        proxy.publish(|members| *members = replicas);
        proxy.auto_settle = true;
        loop {
            assert_no_room_is_wasted(&mut proxy, mode, &pinned);
            if proxy.running.is_empty() { break; }
            proxy.drain();
        }
        prop_assert!(proxy.refused.values().all(|refusal| refusal.code() != "queue_timeout"));
        proxy.assert_idle();
    }

    #[test]
    fn backlogged_classes_are_served_by_their_weights(
        quanta in [1..400u32, 1..400u32],
        costs in prop::collection::vec([1..200u32, 1..200u32], 20),
        deliveries in prop::collection::vec(0..4usize, 1..40),
    ) {
        let mut proxy = Proxy::full(with_classes(json!([{"name": "a", "quantum": quanta[0]}, {"name": "b", "quantum": quanta[1]}])));
        for [a, b] in &costs {
            proxy.send(*a, &[]);
            proxy.send(*b, &[(CLASS, "b")]);
        }
        proxy.auto_settle = false;
        let largest = f64::from(*costs.as_flattened().iter().max().unwrap());
        let (mut served, mut left) = ([0.0; 2], [costs.len(); 2]);
        while !left.contains(&0) {
            proxy.finish(*proxy.started.last().unwrap());
            for stream in &deliveries {
                if *stream < 2 { proxy.deliver_up(*stream) } else { proxy.deliver_down(stream - 2) }
            }
            proxy.settle();
            let index = *proxy.started.last().unwrap() as usize - 2;
            served[index % 2] += f64::from(costs.as_flattened()[index]);
            left[index % 2] -= 1;
            // Each class is within a quantum and a cost of what some common number of rounds earns.
            let rounds = |class: usize, slack: f64| {
                let quantum = f64::from(quanta[class]);
                (served[class] + slack * (quantum + largest)) / quantum
            };
            prop_assert!(rounds(0, 0.0) <= rounds(1, 1.0) && rounds(1, 0.0) <= rounds(0, 1.0));
        }
    }
}
