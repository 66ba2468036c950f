//! One proxy's routing choices, applied to another proxy's ledger and index.

use std::collections::BTreeMap;

use serde_json::json;
use warmpath_core::model::messages::{Command, PeerActivity, RoutingChoices, Task, ToFilterKind};
use warmpath_core::{Purpose, Request, response_key};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{CACHE_TOKENS, Rig, RigExt, for_model, prompt};

fn peer(replicas: u32) -> Rig {
    let mut rig = Rig::configured(
        json!({"late_binding": false, "peers": {"address": "redis:6379"}}),
        replicas,
    );
    rig.publish(|_| {});
    rig.workers.truncate(1);
    rig
}

fn choices(rig: &mut Rig) -> Option<RoutingChoices> {
    rig.workers[0]
        .take_report(rig.now)
        .pools
        .remove("default")?
        .choices
}

/// `prefill` is what the peers have in flight, by slot. Returns whether the worker accepted the update.
fn apply_peer_activity(
    rig: &mut Rig,
    choices: Option<RoutingChoices>,
    prefill: &[(u32, u64)],
) -> bool {
    let activity = PeerActivity {
        pool: "default".into(),
        choices: choices.unwrap_or_default(),
        prefill_tokens: BTreeMap::from_iter(prefill.iter().copied()),
    };
    rig.broadcast(&ToFilterKind::Command(Command {
        id: 1 << 40,
        task: Some(Task::ApplyPeerActivity(activity)),
    }));
    rig.workers[0].take_report(rig.now).commands[0]
        .refusal
        .is_none()
}

#[test]
fn a_peers_prompts_are_found_and_evict_like_ones_own() {
    let (mut ours, mut theirs) = (peer(1), peer(1));
    ours.serve(prompt(&[(1, 4096)]));
    theirs.serve(prompt(&[(2, 4096)]));
    apply_peer_activity(&mut ours, choices(&mut theirs), &[]);
    assert_eq!(ours.cached(prompt(&[(2, 5000)])), 4096);

    for name in 10..10 + 2 * CACHE_TOKENS as u32 / 4096 {
        theirs.serve(prompt(&[(name, 4096)]));
    }
    apply_peer_activity(&mut ours, choices(&mut theirs), &[]);
    assert_eq!(ours.cached(prompt(&[(1, 4096)])), 0);
}

#[test]
fn a_peers_prefill_stands_in_the_line_until_it_is_said_to_be_over() {
    let (mut ours, mut theirs) = (peer(2), peer(2));
    let busy = theirs.send(prompt(&[(1, 50_000)])).slot;
    apply_peer_activity(&mut ours, choices(&mut theirs), &[(busy.into(), 50_000)]);
    assert_eq!(ours.requests_in_flight(), 0);
    assert!((2..8).all(|name| ours.serve(prompt(&[(name, 100)])) != busy));

    apply_peer_activity(&mut ours, None, &[(busy.into(), 0)]);
    assert_eq!(ours.serve(prompt(&[(9, 100)])), busy);
}

#[test]
fn old_placements_teach_no_speed() {
    let (mut ours, mut theirs) = (peer(1), peer(1));
    (10..20).for_each(|name| _ = theirs.serve(prompt(&[(name, 9000)])));
    ours.wait(60);
    let first = ours.send(prompt(&[(1, 10_000)]));
    apply_peer_activity(&mut ours, choices(&mut theirs), &[(0, 0)]);
    for sent in [first, ours.send(prompt(&[(2, 10_000)]))] {
        ours.wait(1);
        ours.workers[0]
            .in_flight(sent.id)
            .unwrap()
            .first_token(ours.now);
    }
    ours.wait(1);
    let report = ours.workers[0].take_report(ours.now);
    let rate = report.pools["default"].pages[0].replicas[0].prefill_rate;
    assert!((9000.0..11_000.0).contains(&rate), "{rate}");
}

#[test]
fn what_was_followed_is_not_passed_on_and_a_lone_proxy_shares_nothing() {
    let (mut ours, mut theirs) = (peer(1), peer(1));
    theirs.serve(prompt(&[(1, 100)]));
    let activity = PeerActivity {
        pool: "default".into(),
        choices: choices(&mut theirs).unwrap(),
        ..PeerActivity::default()
    };
    ours.broadcast(&ToFilterKind::Command(Command {
        id: 1 << 40,
        task: Some(Task::ApplyPeerActivity(activity)),
    }));
    assert_eq!(choices(&mut ours), None);

    let mut lone = Rig::with_policy("eta", 1);
    lone.workers.truncate(1);
    lone.serve(prompt(&[(1, 100)]));
    assert_eq!(choices(&mut lone), None);
    assert!(!apply_peer_activity(
        &mut Rig::unpublished("eta", 1),
        None,
        &[]
    ));
}

#[test]
fn a_stored_response_is_found_through_a_peer() {
    let (mut ours, mut theirs) = (peer(4), peer(4));
    for id in [b"a", b"b", b"c"] {
        let sent = theirs.send(prompt(&[(id[0].into(), 100)]));
        theirs.workers[0]
            .in_flight(sent.id)
            .unwrap()
            .bind_response(id, theirs.now);
        apply_peer_activity(&mut ours, choices(&mut theirs), &[]);
        let mut query: Request = for_model("m");
        (query.response, query.purpose) = (Some(response_key(id)), Purpose::Query);
        assert_eq!(ours.serve(query), sent.slot);
    }
}
