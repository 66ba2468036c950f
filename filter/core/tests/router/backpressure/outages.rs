//! 429 is for a pool that is overloaded, and 503 for one that has nothing to serve a request with.

use serde_json::{Value, json};
use warmpath_core::Outcome;
use warmpath_core::model::messages::Member;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Hints, PIN, Proxy, one_at_a_time, with_classes};
use crate::rig::{Rig, RigExt, prompt};

/// Settings and hints under which a busy pool refuses a request that must wait, with the code.
fn limits() -> [(Value, Hints<'static>, &'static str); 5] {
    let class = json!([{"name": "only", "quantum": 1, "request_queue_limit_per_worker": 0}]);
    [
        (json!({"max_queued_requests": 0}), &[], "queue_full"),
        (json!({"max_queued_bytes": 1}), &[], "queue_bytes_full"),
        (with_classes(class), &[], "request_limit"),
        (
            json!({}),
            &[("x-warmpath-no-queue", "true")],
            "queueing_declined",
        ),
        (json!({}), &[], "queue_timeout"),
    ]
}

/// How a request is refused after `change` is applied to two full replicas.
fn refusal(mut settings: Value, hints: Hints<'_>, change: fn(&mut Vec<Member>)) -> (u16, String) {
    settings["queue_timeout"] = "1s".into();
    let mut proxy = Proxy::new(one_at_a_time(settings), 2);
    proxy.send(8, &[]);
    proxy.send(8, &[]);
    proxy.publish(change);
    let mut request = prompt(&[(1, 8)]);
    request.body_bytes = 2;
    let id = proxy.route(request, hints);
    proxy.wait_millis(1000);
    (proxy.refused[&id].status(), proxy.code(id).into())
}

/// SGLang's stages: slot 0 prefills, and slot 1 decodes.
fn split(members: &mut [Member]) {
    members.iter_mut().for_each(|each| each.bootstraps = true);
    (members[0].prefills, members[0].only_prefills) = (true, true);
}

#[test]
fn a_pool_with_nothing_to_serve_a_request_answers_503_at_every_limit() {
    let outages: [fn(&mut Vec<Member>); 5] = [
        Vec::clear,
        |members| members.iter_mut().for_each(|each| each.reachable = false),
        |members| members.iter_mut().for_each(|each| each.models.clear()),
        |members| {
            split(members);
            members.remove(0);
        },
        |members| {
            split(members);
            members.remove(1);
        },
    ];
    for (case, outage) in outages.into_iter().enumerate() {
        for (settings, hints, code) in limits() {
            let refused = refusal(settings, hints, outage);
            assert_eq!(refused, (503, "no_replica".into()), "{case}: {code}");
        }
    }
}

#[test]
fn a_busy_pool_answers_429_while_one_replica_lives() {
    for (settings, hints, code) in limits() {
        let refused = refusal(settings, hints, |members| members[0].reachable = false);
        assert_eq!(refused, (429, code.into()));
    }
}

#[test]
fn a_wait_for_dead_replicas_ends_in_503() {
    let mut proxy = Proxy::full(json!({"queue_timeout": "1s"}));
    let waiter = proxy.send(8, &[]);
    proxy.publish(|members| members[0].reachable = false);
    proxy.wait_millis(1000);
    assert_eq!(proxy.code(waiter), "no_replica");
}

#[test]
fn a_request_for_one_dead_replica_gets_503_from_a_full_queue() {
    let settings = json!({"max_queued_requests": 0, "trust_hints": true});
    let refused = refusal(settings, &[(PIN, "http://r0:80")], |members| {
        members[0].reachable = false;
    });
    assert_eq!(refused, (503, "no_replica".into()));
}

#[test]
fn a_full_queue_for_an_unknown_fleet_says_that_it_is_unknown() {
    let mut rig = Rig::configured(json!({"max_queued_requests": 0}), 1);
    let Outcome::Refuse(refusal) = rig.outcome(prompt(&[(1, 8)])) else {
        panic!("it was not refused");
    };
    assert_eq!((refusal.status(), refusal.code()), (503, "fleet_unknown"));
}
