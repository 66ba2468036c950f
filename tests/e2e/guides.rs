//! The examples of the tutorial and the how-to guides, run from their own Markdown.
//!
//! A guide whose scenario another test covers is followed by that test. To find it, search for the
//! guide's path.

use std::fs;

use serde_json::{Value, json};
use warmpath_fleet::{Fleet, ReplicaConfig};

use crate::harness::{Guide, Proxy, Reply, eventually_always, quick, quick_fleet, text};

#[tokio::test]
async fn the_tutorial_hits_the_cache_and_outlives_a_replica() {
    let mut guide = Guide::read("tutorial.md");
    guide.follow().await;
    assert!(guide.job("warmpath explain").log().contains("(prefix)"));
}

#[tokio::test]
async fn completions_are_installed_for_each_shell() {
    let mut guide = Guide::read("how-to/install.md");
    guide.follow().await;
    for path in [
        ".local/share/bash-completion/completions/warmpath",
        ".zfunc/_warmpath",
        ".config/fish/completions/warmpath.fish",
    ] {
        let script = fs::read_to_string(guide.scratch.path(path)).unwrap();
        assert!(script.contains("envoy-config"), "{path}");
    }
}

#[tokio::test]
async fn two_engines_serve_behind_one_address() {
    let engine = ReplicaConfig {
        model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(),
        ..quick()
    };
    let fleet = Fleet::start(2, engine).await.unwrap();
    let mut guide = Guide::read("how-to/vllm-and-sglang.md");
    guide.addresses.insert(8001, fleet[0].addr());
    guide.addresses.insert(8002, fleet[1].addr());
    guide.follow().await;
}

#[tokio::test]
async fn a_team_over_its_quota_is_refused_and_another_is_not() {
    Guide::read("how-to/token-quotas.md").follow().await;
}

#[tokio::test]
async fn each_teams_key_opens_its_own_limits() {
    Guide::read("how-to/teams.md").follow().await;
}

#[tokio::test]
async fn a_full_queue_refuses_at_once() {
    Guide::read("how-to/overload.md").follow().await;
}

#[tokio::test]
async fn each_model_is_served_by_its_pool() {
    Guide::read("how-to/several-models.md").follow().await;
}

#[tokio::test]
async fn a_request_runs_on_both_stages() {
    Guide::read("how-to/prefill-and-decode.md").follow().await;
}

#[tokio::test]
async fn a_host_tier_is_found_and_a_peer_is_offered_as_donor() {
    Guide::read("how-to/cache-tiers.md").follow().await;
}

#[tokio::test]
async fn events_reveal_a_prompt_that_bypassed_the_proxy() {
    Guide::read("how-to/cache-events.md").follow().await;
}

#[tokio::test]
async fn the_headers_the_log_and_explain_give_the_reason() {
    let mut guide = Guide::read("how-to/explain-a-request.md");
    guide.follow().await;
    assert!(guide.job("warmpath explain").log().contains("(prefix)"));
}

#[tokio::test]
async fn simulate_shows_the_gain_over_round_robin_and_bench_reports() {
    let mut guide = Guide::read("how-to/compare-settings.md");
    guide.follow().await;
    let row = |command: &str, label: &str| -> Vec<f64> {
        let report = guide.job(command).log();
        let mut rows = report.lines().filter_map(|line| line.strip_prefix(label));
        let cells = rows.next().unwrap().split_whitespace();
        let figure = |cell: &str| cell.trim_end_matches('%').parse().unwrap();
        cells.map(figure).collect()
    };
    let hit_rates = row("warmpath simulate", "Cache hit rate");
    assert!(hit_rates[0] > hit_rates[1] + 10.0, "{hit_rates:?}");
    assert_eq!(row("warmpath bench", "Errors"), [0.0]);
}

#[tokio::test]
async fn an_engine_is_measured_and_a_fleet_is_sized() {
    let mut guide = Guide::read("how-to/size-a-fleet.md");
    guide.follow().await;
    let profile = fs::read_to_string(guide.scratch.path("profile.yaml")).unwrap();
    assert!(profile.contains("cache_tokens: 400000"), "{profile}");
    assert!(fs::exists(guide.scratch.path("sizes.svg")).unwrap());
}

/// One Envoy takes the four configurations in turn, with simulated replicas in place of their own.
#[tokio::test]
async fn each_migrated_configuration_keeps_a_conversation_on_its_replica() {
    let fleet = quick_fleet(4).await;
    let up = Proxy::up(json!({"replicas": fleet.urls(), "policy": "round-robin"})).await;
    let mut seeds = 0..;
    for (path, policy, class, gates) in [
        (
            "how-to/migrate-from-ray-serve.md",
            "prefix-aware",
            "default",
            0,
        ),
        ("how-to/migrate-from-dynamo.md", "kv-cost", "all", 0),
        (
            "how-to/migrate-from-sglang-router.md",
            "prefix-aware",
            "default",
            1,
        ),
        ("how-to/migrate-from-llm-d.md", "eta", "batch", 1),
    ] {
        let mut guide = Guide::read(path);
        let mut document = guide.configuration("warmpath.yaml");
        guide.follow().await;
        document.as_object_mut().unwrap().remove("discovery");
        document["replicas"] = fleet.urls().into();
        up.edit(document);
        let is_loaded = |state: &Value| {
            let pool = &state["pools"][0];
            pool["policy"] == policy
                && pool["classes"]
                    .to_string()
                    .contains(&format!("\"{class}\""))
                && pool["gates"].as_array().map_or(0, Vec::len) == gates
        };
        up.admin.state_shows(path, is_loaded).await;

        // Dynamo's example has a temperature, so now and then it picks another replica.
        eventually_always("a second turn on the same replica", async || {
            let seed = seeds.next().unwrap();
            up.client.ask(&text(seed, 1000)).await == up.client.ask(&text(seed, 1050)).await
        })
        .await;
        let request = up.client.named("hello");
        let reply = Reply::to(request.header("x-dynamo-meta-policy-class", class)).await;
        assert_eq!(reply.status, 200, "{path}: {reply:?}");
    }
}
