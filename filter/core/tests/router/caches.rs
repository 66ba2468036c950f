//! The index under cache events, and under the usage in replies.

use std::time::Duration;

use serde_json::json;
use warmpath_core::Request;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{CacheChanges, CachedPrefix, ToFilterKind, Watermarks};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, prompt};

const EXACT: Watermarks = Watermarks {
    generation: 1,
    gpu: 0,
    host: None,
    disk: None,
    is_exact: true,
};

fn change_caches(rig: &mut Rig, slot: u32, watermarks: Watermarks, stores: Vec<CachedPrefix>) {
    rig.broadcast(&ToFilterKind::CacheChanges(CacheChanges {
        pool: "default".into(),
        watermarks: [(slot, watermarks)].into(),
        stores,
    }));
    rig.now = rig.now + Duration::from_millis(1);
}

/// A replica reports that it has cached `request`. Returns the time stamp of that event.
fn store(rig: &mut Rig, slot: u32, request: &Request) -> u64 {
    let (blocks, stamp) = (request.prompt.blocks.iter(), rig.now.as_nanos());
    let (hashes, ends) = blocks.map(|block| (block.hash, block.end)).unzip();
    change_caches(
        rig,
        slot,
        EXACT,
        vec![CachedPrefix {
            slot,
            stamp,
            tokens: request.prompt.size.token_ids,
            hashes,
            ends,
        }],
    );
    stamp
}

#[test]
fn what_others_have_stored_is_found_until_it_is_evicted_from_its_tail() {
    let (mut rig, request) = (Rig::with_policy("eta", 4), prompt(&[(1, 6400)]));
    let stamp = store(&mut rig, 2, &request);
    change_caches(
        &mut rig,
        2,
        Watermarks {
            gpu: stamp - 4000,
            ..EXACT
        },
        Vec::new(),
    );
    assert_eq!(rig.cached(request.clone()), 4000);
    assert_eq!(rig.serve(request.clone()), 2);
    let gpu = rig.now.as_nanos() + 99_000;
    change_caches(&mut rig, 2, Watermarks { gpu, ..EXACT }, Vec::new());
    assert_eq!(rig.cached(request), 0);
}

#[test]
fn events_overrule_the_belief_only_while_they_are_exact() {
    for (is_exact, cached) in [(true, 6400), (false, 0)] {
        let mut rig = Rig::with_policy("eta", 1);
        change_caches(&mut rig, 0, Watermarks { is_exact, ..EXACT }, Vec::new());
        for name in 0..30 {
            rig.serve(prompt(&[(name, 6400)]));
        }
        assert_eq!(rig.cached(prompt(&[(0, 6400)])), cached);
    }
}

#[test]
fn a_prefix_in_host_memory_still_draws_its_request() {
    for policy in ["eta", "kv-cost", "cache-aware"] {
        let (mut rig, request) = (
            Rig::configured(json!({"policy": policy, "late_binding": false}), 4),
            prompt(&[(1, 6400)]),
        );
        rig.publish(|_| {});
        let stamp = store(&mut rig, 3, &request);
        change_caches(
            &mut rig,
            3,
            Watermarks {
                gpu: stamp,
                host: Some(0),
                ..EXACT
            },
            Vec::new(),
        );
        assert_eq!(rig.serve(request), 3, "{policy}");
    }
}

#[test]
fn without_events_a_reply_that_misses_corrects_the_belief() {
    let after_a_miss_of = |name, cached_tokens| {
        let mut rig = Rig::with_policy("eta", 1);
        for name in 0..12 {
            rig.serve(prompt(&[(name, 6400)]));
        }
        let sent = rig.send(prompt(&[(name, 6400)]));
        assert!(
            rig.workers[sent.worker]
                .in_flight(sent.id)
                .unwrap()
                .doubts_cache()
        );
        let tail = format!(
            r#""usage":{{"prompt_tokens":6400,"prompt_tokens_details":{{"cached_tokens":{cached_tokens}}}}}"#
        );
        rig.workers[sent.worker]
            .in_flight(sent.id)
            .unwrap()
            .record_usage(Usage::read(tail.as_bytes()));
        rig.finish(sent);
        [7, 2].map(|name| rig.cached(prompt(&[(name, 6400)])))
    };
    assert_eq!(after_a_miss_of(5, 0), [6400, 0]);
    assert_eq!(after_a_miss_of(5, 6384), [6400, 6400]);
    assert_eq!(
        after_a_miss_of(11, 0),
        [6400, 6400],
        "the newest cannot have been evicted"
    );
}
