//! Batch work in the queue, and llm-d's latency headers. The simulator's tests have its pacing.

use std::time::Duration;

use serde_json::json;
use warmpath_core::CLIENT_ADDRESS;
use warmpath_core::model::BatchMark;
use warmpath_core::model::messages::ToFilterKind;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::proxy::{CLASS, Hints, Proxy, one_at_a_time, with_classes};
use crate::rig::RigExt;

const MARK: Hints<'_> = &[(BatchMark::HEADER, "true")];
const KEY: [u8; 16] = [7; 16];

/// The mark of a job that `address` has made, and that is due in so many `hours`.
fn job(proxy: &mut Proxy, address: &str, hours: u64, key: &[u8; 16]) -> String {
    proxy.rig.broadcast(&ToFilterKind::BatchKey(KEY.into()));
    let mark = BatchMark {
        deadline: proxy.rig.now + Duration::from_secs(hours * 3600),
        tenant: [(CLIENT_ADDRESS.into(), address.into())].into(),
    };
    mark.sign(key)
}

fn run_all(proxy: &mut Proxy) {
    for _ in 0..1000 {
        proxy.drain();
        proxy.wait_millis(100);
    }
    proxy.assert_idle();
}

#[test]
fn an_interactive_request_passes_the_batch_work_that_waits() {
    let mut proxy = Proxy::full(json!({}));
    let (batch, interactive) = (proxy.send(8, MARK), proxy.send(8, &[]));
    run_all(&mut proxy);
    assert_eq!(proxy.started[1..3], [interactive, batch]);
}

#[test]
fn the_job_that_is_due_first_starts_first_if_its_mark_is_genuine() {
    let mut proxy = Proxy::full(json!({}));
    let [forged, late, early] = [(1, [8; 16]), (5, KEY), (2, KEY)].map(|(hours, key)| {
        let mark = job(&mut proxy, "", hours, &key);
        proxy.send(8, &[(BatchMark::HEADER, &mark)])
    });
    run_all(&mut proxy);
    assert_eq!(proxy.started[1..4], [early, late, forged]);
}

#[test]
fn the_mark_escapes_no_quota_and_a_job_is_charged_to_its_maker() {
    let quota = gate("token-quota", json!({"limit": 5000}));
    let mut settings = with_classes(json!([{"name": "live", "quantum": 1, "gate": quota}]));
    settings["trust_hints"] = false.into();
    let mut proxy = Proxy::new(settings, 1);
    let [genuine, forged] = [KEY, [8; 16]].map(|key| job(&mut proxy, "10.0.0.2:1", 1, &key));
    for mark in ["true", &genuine, &forged] {
        proxy.send(
            8,
            &[(BatchMark::HEADER, mark), (CLIENT_ADDRESS, "10.0.0.1:1")],
        );
    }
    let asked = proxy.reported().gates.quota_requests.iter();
    let tenants = asked.flat_map(|asked| &asked.charges).map(|it| &it.tenant);
    assert_eq!(
        Vec::from_iter(tenants),
        ["10.0.0.1", "10.0.0.2", "10.0.0.1"]
    );
}

#[test]
fn the_mark_passes_no_gate_of_the_requests_class() {
    let limit = gate("local-max-concurrency", json!({"limit": 1}));
    let classes = json!([{"name": "live", "quantum": 1, "gate": limit}]);
    let mut proxy = Proxy::new(with_classes(classes), 2);
    (0..2).for_each(|_| _ = proxy.send(8, MARK));
    (0..20).for_each(|_| proxy.wait_millis(100));
    assert_eq!(proxy.started.len(), 1);
    run_all(&mut proxy);
    assert!(proxy.refused.is_empty());
}

#[test]
fn a_class_can_be_for_batch_work() {
    let batch = json!({"name": "evals", "quantum": 1_000_000, "spare_capacity": true});
    let mut proxy = Proxy::full(with_classes(json!([{"name": "live", "quantum": 1}, batch])));
    let batch = [&[(CLASS, "evals")], MARK].map(|hints| proxy.send(8, hints));
    assert_eq!(proxy.usage("evals").requests, 2);
    let interactive = proxy.send(8, &[]);
    run_all(&mut proxy);
    assert_eq!(proxy.started[1..4], [interactive, batch[0], batch[1]]);
}

#[test]
fn batch_work_leaves_room_in_the_queue() {
    let mut proxy = Proxy::full(json!({"max_queued_requests": 4}));
    let batch = [(); 3].map(|()| proxy.send(8, MARK));
    assert_eq!(proxy.code(batch[2]), "queue_full");
    (0..4).for_each(|_| _ = proxy.send(8, &[]));
    assert_eq!(proxy.waiters().len(), 6);
}

#[test]
fn without_a_shim_batch_work_takes_only_idle_replicas() {
    let mut proxy = Proxy::new(json!({}), 2);
    proxy.stop_shim();
    let interactive = proxy.send(8, &[]);
    let (first, second) = (proxy.send(8, MARK), proxy.send(8, MARK));
    proxy.wait_millis(100);
    assert_eq!(proxy.waiters().len(), 1);
    assert_eq!([proxy.load(0), proxy.load(1)], [1, 1]);
    proxy.finish(interactive);
    proxy.wait_millis(100);
    assert!(proxy.running.contains_key(&first) && proxy.running.contains_key(&second));
}

#[test]
fn a_time_to_live_shortens_the_wait() {
    let mut proxy = Proxy::full(json!({}));
    let [short, zero, malformed] =
        ["1.5s", "0s", "soon"].map(|ttl| proxy.send(8, &[("x-llm-d-inference-ttl", ttl)]));
    proxy.wait_millis(1400);
    assert_eq!(proxy.waiters(), [short, zero, malformed]);
    proxy.wait_millis(200);
    assert_eq!(proxy.code(short), "queue_timeout");
    assert_eq!(proxy.waiters(), [zero, malformed]);
}

#[test]
fn trusted_first_token_targets_order_a_queue() {
    for (trust_hints, order) in [(true, [4, 3, 2]), (false, [2, 3, 4])] {
        let mut settings =
            with_classes(json!([{"name": "a", "quantum": 1, "queue_policy": "edf"}]));
        settings["trust_hints"] = trust_hints.into();
        let mut proxy = Proxy::full(one_at_a_time(settings));
        for target in ["never", "5000", "200"] {
            proxy.send(8, &[("x-llm-d-slo-ttft-ms", target)]);
        }
        proxy.drain();
        assert_eq!(proxy.started[1..], order);
    }
}
