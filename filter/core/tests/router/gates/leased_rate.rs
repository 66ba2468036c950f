//! Requests at a leased rate. The tests play Redis.

use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::Output;
use warmpath_control::quotas::{CallError, CallResult, Counted};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::proxy::{CLASS, Proxy};

const TOKEN: CallResult = counted(None);
const NO_TOKEN: CallResult = counted(Some(Duration::from_millis(250)));

const fn counted(wait: Option<Duration>) -> CallResult {
    Ok(Counted {
        wait,
        used: 0,
        reset: Duration::ZERO,
    })
}

fn leased() -> Value {
    gate(
        "redis-leased-rate",
        json!({"address": "r:1", "control_key": "k"}),
    )
}

fn behind(gate: Value) -> Proxy {
    let settings = json!({"gate": gate, "trust_hints": true, "late_binding": false});
    let mut proxy = Proxy::new(settings, 1);
    proxy.rig.tap.passes_gates = true;
    proxy
}

/// Answers the calls that the shim has made so far, and returns their actions.
fn answer(proxy: &mut Proxy, result: CallResult) -> Vec<String> {
    let mut actions = Vec::new();
    for output in proxy.rig.take_outputs() {
        if let Output::QuotaCall(call) = output {
            actions.extend(
                call.operations
                    .iter()
                    .map(|(_, action)| format!("{action:?}")),
            );
            let now = proxy.rig.now;
            let control = proxy.rig.control_mut().unwrap();
            control.quota_call_ended(call.id, result.clone(), now);
        }
    }
    proxy.wait_millis(0);
    actions
}

#[test]
fn all_tenants_stand_in_one_line_whose_head_asks_when_a_token_is_due() {
    let mut proxy = behind(gate("wait-on-refuse", json!({"gate": leased()})));
    let ids = ["alice", "bob", "carol"].map(|name| proxy.send(8, &[("userid", name)]));
    assert_eq!(answer(&mut proxy, TOKEN), ["Take"]);
    assert_eq!(answer(&mut proxy, NO_TOKEN), ["Take"]);
    proxy.wait_millis(249);
    assert_eq!(answer(&mut proxy, TOKEN), [""; 0]);
    proxy.wait_millis(1);
    assert_eq!(answer(&mut proxy, TOKEN), ["Take"]);
    assert_eq!(
        (&proxy.started[..], proxy.waiters()),
        (&ids[..2], vec![ids[2]])
    );
}

#[test]
fn it_is_closed_without_a_token_without_redis_and_without_the_shim() {
    let failure = Err(CallError {
        cause: "down".into(),
        is_unanswered: false,
    });
    let mut proxy = behind(leased());
    for (result, code) in [(NO_TOKEN, "gate_closed"), (failure, "gate_error")] {
        let id = proxy.send(8, &[]);
        answer(&mut proxy, result);
        assert_eq!(proxy.code(id), code);
        assert_eq!(proxy.header(id, "x-warmpath-gate"), "redis-leased-rate");
    }
    proxy.stop_shim();
    let id = proxy.send(8, &[]);
    proxy.wait_millis(100);
    assert_eq!(proxy.code(id), "gate_error");
}

#[test]
fn only_a_request_that_never_starts_gives_its_token_back_and_none_is_classified() {
    let inner =
        json!({"saturation_gate": "local-max-concurrency", "saturation_gate_params": {"limit": 1}});
    let gates = [leased(), gate("tier-priority-admission", inner)];
    let mut proxy = behind(gate("composite", json!({"gates": gates})));
    let [first, second] = [(); 2].map(|()| {
        let id = proxy.send(8, &[]);
        answer(&mut proxy, TOKEN);
        id
    });
    assert_eq!(
        proxy.code(second),
        "gate_closed",
        "a reserved request would wait"
    );
    assert_eq!(answer(&mut proxy, TOKEN), ["Settle(0)"]);
    proxy.finish(first);
    assert_eq!(answer(&mut proxy, TOKEN), [""; 0]);
}

#[test]
fn a_classs_rate_does_not_hold_requests_that_name_no_class() {
    let classes =
        json!([{"name": "live", "quantum": 1}, {"name": "drain", "quantum": 1, "gate": leased()}]);
    let settings =
        json!({"trust_hints": true, "default_policy_class": "live", "policy_classes": classes});
    let mut proxy = Proxy::new(settings, 1);
    let (live, drain) = (proxy.send(8, &[]), proxy.send(8, &[(CLASS, "drain")]));
    assert_eq!(
        (proxy.started.clone(), proxy.waiters()),
        (vec![live], vec![drain])
    );
    let check = &proxy.rig.config.pools[0].admission.gates.checks()[0];
    assert!(check.closes_at().contains(r#"pool_id "drain""#));
}
