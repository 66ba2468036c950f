//! The labels and explanations of routing decisions.

use std::time::Duration;

use proptest::prelude::*;
use serde_json::json;
use warmpath_core::model::messages::{Action, Explanation, PickRequest, Task};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{PIN, Proxy, one_at_a_time, worker_of};
use crate::rig::{Rig, RigExt, prompt, seeded};

fn explain(proxy: &mut Proxy, name: u32, session: &str) -> Explanation {
    let command = proxy.command(Task::Explain(PickRequest {
        path: "/v1/completions".into(),
        body: json!({"model": "m", "prompt": vec![name; 2000]})
            .to_string()
            .into(),
        headers: [("x-session-id".into(), session.into())].into(),
        ..PickRequest::default()
    }));
    proxy.result(command).unwrap().explanation.clone().unwrap()
}

fn reason(proxy: &mut Proxy, id: u64) -> String {
    proxy.rig.workers[worker_of(id)]
        .in_flight(id)
        .unwrap()
        .label()
        .unwrap()
        .reason
}

#[test]
fn a_label_names_what_set_the_replica_apart() {
    let mut proxy = Proxy::new(json!({"trust_hints": true, "late_binding": false}), 3);
    let cold = proxy.route(prompt(&[(1, 2000)]), &[]);
    let warm = proxy.route(prompt(&[(1, 2100)]), &[]);
    let pinned = proxy.route(prompt(&[(1, 2200)]), &[(PIN, "http://r2:80")]);
    assert_eq!(
        [cold, warm, pinned].map(|id| reason(&mut proxy, id)),
        ["balance", "prefix", "pinned"]
    );

    let mut proxy = Proxy::new(json!({"policy": "session-aware"}), 3);
    let turns = [(); 2].map(|()| proxy.send(8, &[("x-session-id", "s")]));
    assert_eq!(
        turns.map(|id| reason(&mut proxy, id)),
        ["balance", "session"]
    );
}

#[test]
fn a_waiters_label_has_its_wait_and_the_cause() {
    let mut proxy = Proxy::full(json!({}));
    let waiter = proxy.send(8, &[]);
    proxy.wait_millis(300);
    proxy.finish(1);
    let label = proxy.rig.workers[worker_of(waiter)]
        .in_flight(waiter)
        .unwrap()
        .label()
        .unwrap();
    assert_eq!(
        (label.waited_micros / 1000, label.waited_for.as_deref()),
        (300, Some("full"))
    );
}

#[test]
fn an_explanation_says_why_each_other_replica_was_passed_over() {
    let mut proxy = Proxy::new(one_at_a_time(json!({})), 3);
    proxy.publish(|members| members[2].reachable = false);
    let running = proxy.send(8, &[]);
    let taken = u32::from(proxy.slot(running));
    let explanation = explain(&mut proxy, 1, "");
    let estimates = explanation.rounds[0].estimates.iter();
    let mut rows = Vec::from_iter(estimates.map(|it| (it.slot, it.obstacle.as_deref())));
    rows[1..].sort();
    assert_eq!(
        rows,
        [
            (1 - taken, None),
            (taken, Some("at max_ongoing_requests")),
            (2, Some("unreachable"))
        ]
    );

    proxy.send(8, &[]);
    let explanation = explain(&mut proxy, 1, "");
    assert_eq!(
        (explanation.action(), &*explanation.reason),
        (Action::Wait, "full")
    );
    assert!(proxy.waiters().is_empty());
}

#[test]
fn a_waiters_explanation_says_where_it_would_go_from_the_queue() {
    let mut proxy = Proxy::new(json!({}), 1);
    proxy.send(50_000, &[]);
    let explanation = explain(&mut proxy, 1, "");
    assert_eq!(
        (explanation.action(), &*explanation.reason),
        (Action::Wait, "busy")
    );
    assert_eq!(explanation.rounds[0].chosen, Some(0));
}

#[test]
fn the_prediction_is_the_work_ahead_at_the_replicas_speed() {
    let mut rig = Rig::with_policy("eta", 1);
    rig.workers.truncate(1);
    let sent = [1, 2].map(|name| rig.send(prompt(&[(name, 5000)])));
    for (sent, millis) in sent.iter().zip([700, 800]) {
        rig.now = rig.now + Duration::from_millis(millis);
        rig.workers[0]
            .in_flight(sent.id)
            .unwrap()
            .first_token(rig.now);
        rig.workers[0]
            .in_flight(sent.id)
            .unwrap()
            .first_token(rig.now);
    }
    let report = rig.workers[0]
        .take_report(rig.now)
        .pools
        .remove("default")
        .unwrap();
    // At the 10,000 tokens a second that are assumed of a new pool.
    assert_eq!(report.predicted_micros, [500_000, 1_000_000]);
    assert_eq!(report.first_token_micros, [700_000, 1_500_000]);
}

#[test]
fn a_flood_is_only_sampled() {
    let mut rig = Rig::with_policy("eta", 2);
    rig.workers.truncate(1);
    let mut explained = 0;
    for name in 0..10_000 {
        rig.now = rig.now + Duration::from_millis(1);
        rig.serve(prompt(&[(name, 8)]));
        explained += rig.workers[0].take_report(rig.now).pools["default"]
            .explanations
            .len();
    }
    // The burst, and four a second.
    assert_eq!(explained, 16 + 40);
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn explaining_changes_no_later_choice(
        policy in prop::sample::select(&["eta", "kv-cost", "session-aware", "power-of-two", "round-robin"][..]),
        names in prop::collection::vec((0..6u32, 0..6u32), 1..30),
    ) {
        let settings = json!({"policy": policy, "late_binding": false});
        let mut proxies = [(); 2].map(|()| Proxy::new(settings.clone(), 4));
        for (sent, asked) in names {
            explain(&mut proxies[0], asked, &asked.to_string());
            let slots = proxies.each_mut().map(|proxy| {
                let id = proxy.route(prompt(&[(sent, 2000)]), &[("x-session-id", &sent.to_string())]);
                proxy.slot(id)
            });
            prop_assert_eq!(slots[0], slots[1]);
        }
    }
}
