//! Waiters outlive the shim, and the pool outlives its waiters' clients and workers.

use serde_json::json;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, one_at_a_time, worker_of};
use crate::rig::for_model;

#[test]
fn a_grant_for_a_request_that_has_gone_passes_to_the_next() {
    let mut proxy = Proxy::full(json!({}));
    let [gone, next] = [(); 2].map(|()| proxy.send(8, &[]));
    proxy.auto_settle = false;
    proxy.finish(1);
    proxy.deliver_up(worker_of(1));
    proxy.cancel(gone);
    proxy.settle();
    assert_eq!(proxy.started, [1, next]);
}

#[test]
fn without_a_shim_workers_serve_their_waiters_within_the_limit() {
    let mut proxy = Proxy::full(json!({}));
    for _ in 0..6 {
        proxy.send(8, &[]);
    }
    proxy.stop_shim();
    for _ in 0..7 {
        proxy.wait_millis(100);
        assert_eq!(proxy.running.len(), 1);
        proxy.finish(*proxy.started.last().unwrap());
    }
    assert_eq!(proxy.started.len(), 7);
}

#[test]
fn without_a_shim_a_full_model_holds_up_no_other() {
    let mut proxy = Proxy::new(one_at_a_time(json!({})), 2);
    proxy.publish(|members| members[1].models = vec!["other".into()]);
    let ids =
        ["m", "other", "m", "m", "m", "other"].map(|model| proxy.route(for_model(model), &[]));
    proxy.stop_shim();
    proxy.finish(ids[1]);
    assert_eq!(proxy.waiters(), ids[2..5]);
}

#[test]
fn without_a_shim_ten_thousand_waiters_drain_in_each_workers_order() {
    let mut proxy = Proxy::full(json!({}));
    proxy.stop_shim();
    for _ in 0..10_000 {
        proxy.send(1, &[]);
    }
    proxy.drain();
    proxy.wait_millis(100);
    proxy.drain();
    assert_eq!(proxy.started.len(), 10_001);
    for worker in 0..2 {
        assert!(
            proxy
                .started
                .iter()
                .filter(|id| worker_of(**id) == worker)
                .is_sorted()
        );
    }
}

#[test]
fn waiters_keep_their_order_under_a_fresh_shim() {
    let mut proxy = Proxy::full(json!({}));
    for _ in 0..3 {
        proxy.send(8, &[]);
    }
    proxy.stop_shim();
    for _ in 0..3 {
        proxy.send(8, &[]);
    }
    proxy.start_shim();
    proxy.drain();
    assert_eq!(proxy.started, [1, 2, 3, 4, 5, 6, 7]);
    proxy.assert_idle();
}

#[test]
fn a_crashed_workers_waiters_and_grants_are_reaped() {
    let mut proxy = Proxy::full(json!({"max_queued_requests": 3}));
    let [granted, survivor, queued] = [(); 3].map(|()| proxy.send(8, &[]));
    proxy.auto_settle = false;
    proxy.finish(1);
    proxy.deliver_up(worker_of(1));
    let crashed = worker_of(granted);
    proxy.rig.workers[crashed] = proxy.rig.new_worker(proxy.rig.store.clone());
    proxy
        .waiting
        .retain(|id, _| ![granted, queued].contains(id));
    proxy.rig.connect(crashed);
    proxy.auto_settle = true;
    proxy.settle();
    assert_eq!(proxy.started, [1, survivor]);
    proxy.finish(survivor);
    for _ in 0..12 {
        proxy.wait_millis(1000);
    }
    proxy.assert_idle();
}
