//! Batch work beside interactive requests, through Envoy. The simulator's tests have its pacing.

use serde_json::json;
use warmpath_core::config::parse_document;

use crate::harness::{FakeFleet, Guide, Pending, Proxy};

const MARK: &str = "x-warmpath-batch";

#[tokio::test]
async fn the_guide_runs_marked_requests_and_those_of_the_examples_class() {
    let mut guide = Guide::read("how-to/batch-jobs.md");
    let example = parse_document(include_bytes!("../../examples/configs/spare-capacity.yaml"));
    assert_eq!(guide.configuration("warmpath.yaml"), example.unwrap());
    guide.follow().await;
}

#[tokio::test]
async fn an_interactive_request_evicts_batch_work_which_then_runs_again() {
    let mut engines = FakeFleet::start(1);
    let annotations = json!({"queue_duration_header": true});
    let up = Proxy::up(engines.one_at_a_time(json!({"annotations": annotations}))).await;
    let batch = Pending::send(up.client.named("batch").header(MARK, "true"));
    let evicted = engines.next_call().await;

    let interactive = Pending::send(up.client.named("chat"));
    evicted.abandoned().await;
    let order = engines.answer_all(vec![interactive]).await;
    assert_eq!(order, ["chat"]);
    // With one slot, nothing is spare until chat has been silent for half a minute.
    up.admin.waiting_becomes(1).await;
    up.edit(json!({"replicas": engines.urls(), "annotations": annotations}));
    let again = engines.next_call().await;
    assert_eq!(again.name(), "batch");
    again.answer("{}");
    let reply = batch.reply().await;
    assert_eq!(reply.status, 200);
    assert!(reply.headers.contains_key("x-llm-d-flow-queue-duration-ms"));
    assert_eq!(up.admin.metric("warmpath_evictions_total").await, 1);
    up.admin.idle().await;
}
