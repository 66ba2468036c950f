//! What each engine is asked, and what becomes of a read that fails.

use std::collections::BTreeSet;

use serde_json::json;

use super::stub::{Stub, chat_with, in_front_of, is_not_found, reaches};
use crate::harness::{CHAT, Up, eventually};

/// Until requests have named exactly these ranks.
async fn names_ranks(up: &Up, stub: &Stub, expected: usize) {
    let expected = BTreeSet::from_iter((0..expected).map(|rank| Some(rank.to_string())));
    eventually(&format!("the ranks {expected:?}"), async || {
        let before = stub.requests().len();
        for _ in 0..2 * expected.len() {
            up.client.post(CHAT, &chat_with("m")).await;
        }
        let requests = stub.requests();
        let ranks = requests[before..].iter().map(|seen| {
            let rank = seen.headers.get("x-data-parallel-rank")?;
            Some(rank.to_str().unwrap().to_owned())
        });
        BTreeSet::from_iter(ranks) == expected
    })
    .await;
}

/// Only rank 10 is busy.
fn ranks_8_to_11() -> String {
    let line = |rank| {
        let running = 5 * u8::from(rank == 10);
        format!("vllm:num_requests_running{{engine=\"{rank}\"}} {running}\n")
    };
    (8..12).map(line).collect()
}

#[tokio::test]
async fn vllm_is_sent_its_local_rank_and_read_by_its_global_one() {
    for settings in [json!({}), json!({"data_parallel_size": 4})] {
        let stub = Stub::start("vllm", &["m"]).await;
        stub.show("/metrics", ranks_8_to_11());
        let up = in_front_of(&[&stub], settings).await;
        names_ranks(&up, &stub, 4).await;
        up.admin
            .column_becomes("load/foreign_requests", [0, 0, 5, 0])
            .await;
        assert_eq!(up.admin.column("rank").await, [8, 9, 10, 11]);
    }
}

#[tokio::test]
async fn the_ranks_of_sglang_may_be_those_of_its_attention() {
    let stub = Stub::start("sglang", &["m"]).await;
    stub.show(
        "/server_info",
        json!({"page_size": 1, "dp_size": 1, "attn_dp_size": 3}),
    );
    let up = in_front_of(&[&stub], json!({})).await;
    names_ranks(&up, &stub, 3).await;
}

#[tokio::test]
async fn a_failed_server_info_is_read_again() {
    for status in [500, 503, 401, 200] {
        let stub = Stub::start("sglang", &["m"]).await;
        stub.fail("/server_info", status);
        let up = in_front_of(&[&stub], json!({})).await;
        stub.show("/server_info", json!({"page_size": 1, "dp_size": 2}));
        names_ranks(&up, &stub, 2).await;
    }
}

#[tokio::test]
async fn a_failed_first_scrape_hides_no_ranks() {
    let stub = Stub::start("vllm", &["m"]).await;
    stub.fail("/metrics", 500);
    let up = in_front_of(&[&stub], json!({})).await;
    stub.show("/metrics", ranks_8_to_11().replace(" 5", " 0"));
    names_ranks(&up, &stub, 4).await;
}

#[tokio::test]
async fn a_failed_list_of_models_is_no_offer_to_serve_any() {
    let failing = Stub::start("llamacpp", &["n"]).await;
    failing.fail("/v1/models", 500);
    let other = Stub::start("vllm", &["m"]).await;
    let up = in_front_of(&[&failing, &other], json!({})).await;
    reaches(&up, "m", &[&other]).await;
    is_not_found(&up, "n").await;
    failing.list("llamacpp", &["n"]);
    reaches(&up, "n", &[&failing]).await;
}

#[tokio::test]
async fn tensorrt_llm_is_read_without_draining_its_metrics() {
    let stub = Stub::start("tensorrt_llm", &["m"]).await;
    stub.show("/metrics", json!([{"numActiveRequests": 1}]));
    let page = r#"trtllm_num_requests_running{dp_rank="0"} 2
trtllm_num_requests_running{dp_rank="1"} 1
trtllm_num_requests_waiting{dp_rank="0"} 4
trtllm_kv_cache_max_blocks{dp_rank="0"} 100
trtllm_kv_cache_max_blocks{dp_rank="1"} 100
trtllm_kv_cache_tokens_per_block{dp_rank="0"} 32
trtllm_kv_cache_tokens_per_block{dp_rank="1"} 32"#;
    stub.show("/prometheus/metrics", page);
    let up = in_front_of(&[&stub], json!({})).await;
    assert!(stub.calls_of("/metrics").is_empty());
    up.admin.column_becomes("load/foreign_requests", [7]).await;
    assert_eq!(up.admin.column("cache_tokens").await, [6400]);
}

#[tokio::test]
async fn tensorrt_llm_that_lists_no_owner_is_known_by_its_metrics_after_one_read() {
    let stub = Stub::start("someone", &["m"]).await;
    stub.show("/metrics", "[]");
    let _up = in_front_of(&[&stub], json!({})).await;
    stub.is_asked("/v1/models", 6).await;
    assert_eq!(stub.calls_of("/metrics").len(), 1);
}

#[tokio::test]
async fn the_load_of_llama_cpp_is_read_from_its_metrics_or_its_slots() {
    let (with, without) = (
        Stub::start("llamacpp", &["m"]).await,
        Stub::start("llamacpp", &["m"]).await,
    );
    with.show(
        "/metrics",
        "llamacpp:requests_processing 2\nllamacpp:requests_deferred 3",
    );
    without.fail("/metrics", 501);
    without.show(
        "/slots",
        json!([{"is_processing": true}, {"is_processing": false}]),
    );
    let up = in_front_of(&[&with, &without], json!({})).await;
    up.admin
        .column_becomes("load/foreign_requests", [5, 1])
        .await;

    // An idle one is left to sleep.
    without.show("/slots", json!([{"is_processing": false}]));
    up.admin
        .column_becomes("load/foreign_requests", [5, 0])
        .await;
    let reads = without.calls_of("/slots").len();
    without.is_asked("/v1/models", 6).await;
    assert_eq!(without.calls_of("/slots").len(), reads);
}
