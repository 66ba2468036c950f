//! Waiters outlive the shim, and the pool outlives its waiters' clients and workers.

use serde_json::json;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::for_model;
use crate::site::{Site, one_at_a_time, worker_of};

#[test]
fn a_grant_for_a_request_that_has_gone_passes_to_the_next() {
    let mut site = Site::full(json!({}));
    let [gone, next] = [(); 2].map(|()| site.send(8, &[]));
    site.settles = false;
    site.finish(1);
    site.deliver_up(worker_of(1));
    site.cancel(gone);
    site.settle();
    assert_eq!(site.started, [1, next]);
}

#[test]
fn without_a_shim_workers_serve_their_waiters_within_the_limit() {
    let mut site = Site::full(json!({}));
    for _ in 0..6 {
        site.send(8, &[]);
    }
    site.stop_shim();
    for _ in 0..7 {
        site.wait_millis(100);
        assert_eq!(site.running.len(), 1);
        site.finish(*site.started.last().unwrap());
    }
    assert_eq!(site.started.len(), 7);
}

#[test]
fn without_a_shim_a_full_model_holds_up_no_other() {
    let mut site = Site::new(one_at_a_time(json!({})), 2);
    site.publish(|members| members[1].models = vec!["other".into()]);
    let ids = ["m", "other", "m", "m", "m", "other"].map(|model| site.route(for_model(model), &[]));
    site.stop_shim();
    site.finish(ids[1]);
    assert_eq!(site.waiters(), ids[2..5]);
}

#[test]
fn without_a_shim_ten_thousand_waiters_drain_in_each_workers_order() {
    let mut site = Site::full(json!({}));
    site.stop_shim();
    for _ in 0..10_000 {
        site.send(1, &[]);
    }
    site.drain();
    site.wait_millis(100);
    site.drain();
    assert_eq!(site.started.len(), 10_001);
    for worker in 0..2 {
        assert!(
            site.started
                .iter()
                .filter(|id| worker_of(**id) == worker)
                .is_sorted()
        );
    }
}

#[test]
fn waiters_keep_their_order_under_a_fresh_shim() {
    let mut site = Site::full(json!({}));
    for _ in 0..3 {
        site.send(8, &[]);
    }
    site.stop_shim();
    for _ in 0..3 {
        site.send(8, &[]);
    }
    site.start_shim();
    site.drain();
    assert_eq!(site.started, [1, 2, 3, 4, 5, 6, 7]);
    site.assert_idle();
}

#[test]
fn a_crashed_workers_waiters_and_grants_are_reaped() {
    let mut site = Site::full(json!({"max_queued_requests": 3}));
    let [granted, survivor, queued] = [(); 3].map(|()| site.send(8, &[]));
    site.settles = false;
    site.finish(1);
    site.deliver_up(worker_of(1));
    let crashed = worker_of(granted);
    site.rig.workers[crashed] = site.rig.worker(site.rig.store.clone());
    site.waiting.retain(|id, _| ![granted, queued].contains(id));
    site.shim
        .as_mut()
        .unwrap()
        .disconnect(crashed, site.rig.now);
    site.settles = true;
    site.settle();
    assert_eq!(site.started, [1, survivor]);
    site.finish(survivor);
    for _ in 0..12 {
        site.wait_millis(1000);
    }
    site.assert_idle();
}
