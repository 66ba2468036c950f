//! The settings and fleets among which a script chooses.

use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{Member, Membership};

/// The only pool.
pub const POOL: &str = "default";

/// Between them they use every policy, and every kind of value in shared data.
pub fn configs() -> Vec<Config> {
    let gate = |kind: &str, params: Value| json!({"gate_type": kind, "gate_params": params});
    let waiting = |inner| gate("wait-on-refuse", json!({"gate": inner}));
    let gates = [
        gate("token-quota", json!({"limit": 1000})),
        waiting(gate("local-max-concurrency", json!({"limit": 2}))),
    ];
    let meter = gate("redis", json!({"address": "r:1", "fallback": 0.5}));
    let settings = [
        json!({}),
        json!({"policy": "kv-cost", "max_queued_requests": 2}),
        json!({"policy": "session-aware", "admission": {"max_inflight_requests": 4}}),
        json!({"policy": "cache-aware"}),
        json!({"policy": "cache-aware", "policy_params": {"indexer": {"endpoint": "http://i:1"}}}),
        json!({"policy": "prefix-aware", "gate": gate("composite", json!({"gates": gates}))}),
        json!({
            "policy": "power-of-two",
            "default_policy_family": "any",
            "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "all"}],
            "policy_classes": [
                {"name": "live", "policy_family": "any", "cache_bucket": "all", "quantum": 100},
                {"name": "batch", "quantum": 1, "prefill_busy_threshold": 64,
                 "uncached_token_queue_limit_per_worker": 1000, "deferrable": true, "gate": meter},
            ],
        }),
        json!({"buckets": [
            {"id": "short", "max_context_tokens": 300, "plain": {"engines": ["r0"], "policy": "round-robin"}},
            {"id": "long", "plain": {"engines": ["r1", "r8"], "policy": "least-request"}},
        ]}),
    ];
    let config = |mut settings: Value| {
        let replica = |name| json!({"id": name, "url": format!("http://{name}")});
        settings["replicas"] = ["r0", "r1", "r8"].map(replica).into();
        settings["trust_hints"] = true.into();
        Config::from_document(&settings).unwrap()
    };
    settings.map(config).into()
}

/// Three replicas on two pages of the ledger. Each bit of `flags` changes something about them.
pub fn membership(version: u64, flags: u8) -> Membership {
    let has = |bit: u8| flags >> bit & 1 == 1;
    let member = |slot| Member {
        slot,
        generation: if has(0) { version as u32 } else { 1 },
        cache_epoch: if has(1) { version as u32 } else { 0 },
        name: format!("r{slot}"),
        url: format!("http://r{slot}:80"),
        address: format!("10.0.0.{slot}:80"),
        reachable: slot != 1 || !has(2),
        models: vec!["m".into()],
        cache_tokens: 2000,
        max_ongoing_requests: has(3).then_some(1),
        prefills: slot == 0 && has(4),
        bootstraps: has(4) && has(7),
        ..Member::default()
    };
    Membership {
        pool: POOL.into(),
        version,
        members: [0, 1, 8].map(member).into(),
        models: vec!["m".into()],
        accepts_unloaded_adapters: true,
        ..Membership::default()
    }
}
