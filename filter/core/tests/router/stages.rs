//! Prefill on one replica and decoding on another.

use serde_json::{Value, json};
use warmpath_core::{End, Prefill, Refusal, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::{Proxy, worker_of};
use crate::rig::{RigExt, for_model, prompt, request};

const PREFILLED: End = End::Answered {
    output_tokens: Some(0),
};

/// Slot 0 prefills, and slot 1 decodes.
fn staged(settings: Value, is_sglang: bool) -> Proxy {
    let mut proxy = Proxy::new(settings, 2);
    proxy.publish(|members| {
        members
            .iter_mut()
            .for_each(|member| member.bootstraps = is_sglang);
        (
            members[0].prefills,
            members[0].only_prefills,
            members[0].bootstrap_port,
        ) = (true, true, Some(8998));
    });
    proxy
}

impl Proxy {
    fn prefill(&self, id: RequestId) -> Option<Prefill> {
        assert_eq!(self.slot(id), 1);
        self.running[&id].1.prefill.as_deref().cloned()
    }

    /// For each slot, its requests and its prefill.
    fn legs(&self) -> [(u64, u64); 2] {
        let loads = self.rig.loads();
        [0, 1].map(|slot| (loads[&slot].requests, loads[&slot].active_prefill_tokens))
    }

    fn end_prefill(&mut self, id: RequestId) {
        self.rig.workers[worker_of(id)].prefill_ended(id, PREFILLED, self.rig.now);
        self.settle();
    }
}

#[test]
fn each_of_sglangs_legs_has_its_own_booking() {
    let mut proxy = staged(json!({}), true);
    proxy.publish(|members| (members[0].rank, members[0].ranks) = (Some(2), 3));
    let id = proxy.send(40, &[]);
    let Some(Prefill::Call {
        address,
        rank,
        bootstrap,
    }) = proxy.prefill(id)
    else {
        panic!("it has no prefill leg");
    };
    assert_eq!(
        (&*address, rank, &*bootstrap.host, bootstrap.port),
        ("127.0.0.1:8000", Some(2), "r0", Some(8998))
    );
    assert_eq!((bootstrap.room % 3, proxy.legs()), (2, [(1, 40), (1, 0)]));
    proxy.cancel(id);
    assert_eq!(
        proxy.legs(),
        [(1, 40), (0, 0)],
        "the prefill outlives its client"
    );
    proxy.end_prefill(id);
    let promptless = proxy.route(for_model("m"), &[]);
    assert_eq!(proxy.prefill(promptless), None);
    proxy.drain();
    proxy.assert_idle();
}

#[test]
fn a_request_waits_for_either_stage_and_books_both_or_neither() {
    let mut proxy = staged(json!({"max_ongoing_requests": 1}), true);
    let ids = [(); 3].map(|()| proxy.send(40, &[]));
    proxy.end_prefill(ids[0]);
    proxy.wait_millis(15);
    assert_eq!(
        (proxy.waiters(), proxy.legs()),
        (vec![2, 3], [(0, 0), (1, 0)])
    );
    proxy.finish(ids[0]);
    proxy.wait_millis(15);
    proxy.finish(ids[1]);
    proxy.wait_millis(15);
    assert_eq!(
        (proxy.waiters(), proxy.legs()),
        (vec![3], [(1, 40), (0, 0)])
    );
    proxy.end_prefill(ids[1]);
    proxy.wait_millis(15);
    assert_eq!(proxy.started, ids);
}

#[test]
fn late_binding_goes_by_the_prefill_replicas() {
    let mut proxy = staged(json!({}), true);
    let ids = [(); 2].map(|()| proxy.send(20_000, &[]));
    assert_eq!(proxy.waiters(), [ids[1]]);
    proxy.end_prefill(ids[0]);
    assert!(proxy.prefill(ids[1]).is_some());
}

#[test]
fn an_empty_stage_is_named() {
    let buckets = json!([{"id": "pd", "prefill": {}, "decode": {"engines": []}}]);
    let mut proxy = staged(json!({"policy": "cache-aware", "buckets": buckets}), true);
    let id = proxy.send(40, &[]);
    assert!(
        proxy.refused[&id]
            .to_string()
            .starts_with("No decode engine")
    );
    assert_eq!(proxy.rig.requests_in_flight(), 0);
}

#[test]
fn a_sidecar_gets_a_prefiller_only_for_what_is_long_and_uncached() {
    let mut proxy = staged(
        json!({"non_cached_tokens": 640, "late_binding": false}),
        false,
    );
    let short = proxy.send(639, &[]);
    assert_eq!(proxy.prefill(short), None);
    proxy.finish(short);
    let long = proxy.route(prompt(&[(1, 640)]), &[]);
    assert_eq!(
        proxy.prefill(long),
        Some(Prefill::Sidecar("127.0.0.1:8000".into()))
    );
    assert_eq!(proxy.legs(), [(1, 640), (1, 0)]);
    proxy.first_token(long);
    assert_eq!(proxy.legs(), [(0, 0), (1, 0)]);
    let next_turn = proxy.route(prompt(&[(1, 640), (2, 100)]), &[]);
    assert_eq!(proxy.prefill(next_turn), None);

    proxy.publish(|members| members[0].reachable = false);
    let alone = proxy.send(5000, &[]);
    assert_eq!(proxy.prefill(alone), None);
    proxy.drain();
    proxy.assert_idle();
}

#[test]
fn what_needs_one_replica_is_refused_by_sglang_and_not_split_for_a_sidecar() {
    let body = json!({"model": "m", "prompt": vec![7; 5000], "echo": true, "logprobs": 1});
    let mut proxy = staged(json!({}), true);
    let id = proxy.route(request(&body.to_string()), &[]);
    assert_eq!(proxy.refused[&id], Refusal::UnsplittableField("echo"));
    assert_eq!(proxy.rig.requests_in_flight(), 0);

    let mut proxy = staged(json!({}), false);
    let id = proxy.route(request(&body.to_string()), &[]);
    assert_eq!(proxy.prefill(id), None);
}

#[test]
fn a_prompt_of_an_odd_shape_is_split_and_booked_at_its_length() {
    let mut proxy = staged(json!({}), true);
    let body = json!({"model": "m", "prompt": {"a": "b".repeat(392)}});
    let id = proxy.route(request(&body.to_string()), &[]);
    assert!(proxy.prefill(id).is_some());
    assert_eq!(proxy.legs(), [(1, 100), (1, 0)]);
}
