//! Requests that belong to a replica: by their session, or by the response that they name.

use serde_json::{Value, json};
use warmpath_core::model::Slot;
use warmpath_core::{Purpose, Request, response_key};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, worker_of};
use crate::rig::for_model;

fn proxy(params: Value, replicas: u32) -> Proxy {
    let admission = json!({"max_inflight_requests": 8});
    Proxy::new(
        json!({"policy": "session-aware", "policy_params": params, "admission": admission}),
        replicas,
    )
}

impl Proxy {
    /// Starts a request that keeps running.
    fn join(&mut self, session: &str) -> Option<Slot> {
        let id = self.send(8, &[("x-session-id", session)]);
        Some(self.running.get(&id)?.1.replica.slot)
    }
}

#[test]
fn example_15_a_session_keeps_its_replica_while_that_is_healthy() {
    let mut proxy = proxy(json!({}), 2);
    let home = proxy.join("s").unwrap();
    assert!((0..7).all(|_| proxy.join("s") == Some(home)));
    assert_eq!((proxy.join("s"), proxy.code(9)), (None, "selection_failed"));
    proxy.finish(1);
    assert_eq!(proxy.join("s"), Some(home));

    proxy.publish(|members| members[usize::from(home)].reachable = false);
    assert_eq!(proxy.join("s"), Some(1 - home));
    proxy.publish(|members| members[usize::from(home)].reachable = true);
    proxy.drain();
    assert!((0..3).all(|_| proxy.join("s") == Some(1 - home)));
    assert_eq!(proxy.join(""), Some(home), "an empty name is no session");
}

#[test]
fn a_binding_ends_when_it_is_idle_or_crowded_out() {
    let mut idle = proxy(json!({"session_idle_secs": 2}), 2);
    let home = idle.join("s").unwrap();
    for _ in 0..2 {
        idle.wait_millis(1500);
        assert_eq!(idle.join("s"), Some(home));
    }
    idle.wait_millis(2000);
    assert_eq!(idle.join("s"), Some(1 - home));

    let mut crowded = proxy(json!({"max_bindings": 300}), 100);
    let mut sizes = Vec::new();
    for session in 0..2000 {
        crowded.join(&session.to_string());
        crowded.drain();
        sizes.push(crowded.rig.store.bytes());
    }
    assert_eq!(sizes[999], sizes[1999]);
    let home = crowded.join("new").unwrap();
    assert!(
        (0..7).all(|_| crowded.join("new") == Some(home)),
        "a shortlist must hold it"
    );
}

#[test]
fn a_session_waits_for_its_full_replica() {
    let mut proxy = Proxy::new(
        json!({"policy": "session-aware", "max_ongoing_requests": 1}),
        2,
    );
    let home = proxy.join("s").unwrap();
    assert_eq!((proxy.join("s"), proxy.join("t")), (None, Some(1 - home)));
    proxy.finish(1);
    assert_eq!(proxy.slot(2), home);
}

#[test]
fn under_every_policy_a_response_is_found_where_it_was_made() {
    for policy in [
        "eta",
        "round-robin",
        "least-request",
        "power-of-two",
        "kv-cost",
        "prefix-aware",
        "cache-aware",
        "session-aware",
    ] {
        let mut proxy = Proxy::new(json!({"policy": policy}), 4);
        let made = proxy.send(8, &[]);
        proxy.rig.workers[worker_of(made)]
            .in_flight(made)
            .unwrap()
            .bind_response(b"resp_1", proxy.rig.now);
        let home = proxy.slot(made);
        for purpose in [Purpose::Work, Purpose::Query, Purpose::Work, Purpose::Work] {
            let mut request = if purpose == Purpose::Work {
                for_model("m")
            } else {
                Request::default()
            };
            (request.purpose, request.response) = (purpose, Some(response_key(b"resp_1")));
            let id = proxy.route(request, &[]);
            assert_eq!(proxy.slot(id), home, "{policy}");
        }
    }
}
