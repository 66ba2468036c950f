//! The index under cache events, and under the usage in replies.

use std::time::Duration;

use serde_json::json;
use warmpath_core::Request;
use warmpath_core::inspect::Inspector;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::Api;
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

/// An agent's request after so many `results`, each of about 1,000 tokens.
fn agent(tool: &str, results: usize) -> Request {
    let mut messages = vec![json!({"role": "user", "content": "Mend the build."})];
    for call in 0..results {
        messages.push(json!({"role": "assistant", "tool_calls": [{"id": call}]}));
        messages.push(json!({"role": "tool", "content": format!("{call:4}").repeat(1000)}));
    }
    let body = json!({"model": "m", "tools": [{"name": tool}], "messages": messages});
    let inspection = Inspector::default().inspect(Api::Chat, body.to_string().as_bytes());
    Request::new(Api::Chat, inspection.unwrap())
}

/// The same as [`store`], for a prompt with tools.
fn store_anchor(rig: &mut Rig, slot: u32, request: &Request) -> u64 {
    let stamp = rig.now.as_nanos();
    let anchor = CachedPrefix::of_anchor(request.anchors[0].key, stamp);
    change_caches(rig, slot, EXACT, vec![CachedPrefix { slot, ..anchor }]);
    stamp
}

/// Serves `request` on the only replica, which stores it a little later. Returns that time stamp.
fn serve_and_store(rig: &mut Rig, request: &Request) -> u64 {
    change_caches(rig, 0, EXACT, Vec::new());
    rig.serve(request.clone());
    rig.now = rig.now + Duration::from_millis(1);
    store_anchor(rig, 0, request)
}

#[test]
fn an_agent_that_went_past_the_proxy_is_found_by_its_anchor_until_it_is_evicted() {
    for slot in 0..4 {
        let mut rig = Rig::with_policy("eta", 4);
        store_anchor(&mut rig, slot, &agent("read", 5));
        assert_eq!(u32::from(rig.serve(agent("read", 7))), slot);
    }
    for (kept, cached) in [(9000, 4900..5100), (3000, 3000..3001), (0, 0..1)] {
        let mut rig = Rig::with_policy("eta", 1);
        let gpu = store_anchor(&mut rig, 0, &agent("read", 5)) - kept;
        change_caches(&mut rig, 0, Watermarks { gpu, ..EXACT }, Vec::new());
        let predicted = rig.cached(agent("read", 6));
        assert!(cached.contains(&predicted), "{predicted}");
    }
}

#[test]
fn a_routed_agent_is_not_taken_for_cached_once_its_tools_change() {
    let mut rig = Rig::with_policy("eta", 1);
    serve_and_store(&mut rig, &agent("read", 5));
    assert_eq!(rig.cached(agent("write", 6)), 0);
}

#[test]
fn a_routed_agent_is_evicted_from_its_tail_and_not_all_at_once() {
    let mut rig = Rig::with_policy("eta", 1);
    let gpu = serve_and_store(&mut rig, &agent("read", 5)) - 3000;
    change_caches(&mut rig, 0, Watermarks { gpu, ..EXACT }, Vec::new());
    assert_eq!(rig.cached(agent("read", 6)), 3000);
}

#[test]
fn an_agent_whose_events_are_unreadable_stays_cached_while_its_older_turns_age() {
    let mut rig = Rig::with_policy("eta", 1);
    change_caches(&mut rig, 0, EXACT, Vec::new());
    for results in 1..30 {
        let gpu = rig.now.as_nanos() - 500_000;
        let predicted = rig.cached(agent("read", results));
        assert!(
            predicted.abs_diff(1000 * (results as u64 - 1)) < 200,
            "{predicted}"
        );
        // The engine evicts all that is older than this turn.
        change_caches(&mut rig, 0, Watermarks { gpu, ..EXACT }, Vec::new());
    }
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
