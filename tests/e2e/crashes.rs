//! A filter VM that crashes.

use serde_json::json;

use crate::harness::{Deployment, FakeFleet, Reply, crash_a_worker, eventually, with_a_trap};

#[tokio::test]
async fn what_a_crashed_filter_held_is_answered_and_what_it_booked_is_freed() {
    let mut engines = FakeFleet::start(1);
    let mut deployment = Deployment::new().await;
    deployment.workers = 1;
    with_a_trap(&deployment.scratch);
    let client = &deployment.client;
    let document = engines.one_at_a_time(json!({"queue_timeout": "8s"}));
    let (_envoy, shim) = deployment.start(document).await;
    let running = engines.run(client.named("running")).await;
    let mut line = shim.admin.enqueue([client.named("held")]).await;

    crash_a_worker(client).await;
    // Envoy answers when the waiting route times out. Without that route, this takes half an hour.
    line.remove(0)
        .reply()
        .await
        .assert_openai_error(503, "StreamIdleTimeout");
    drop(running);
    engines.assert_no_call();

    eventually("the filter to be reloaded", async || {
        Reply::to(client.request(http::Method::GET, "/sleep"))
            .await
            .status
            == 403
    })
    .await;
    shim.admin.idle().await;
    engines.relay(client.named("after")).await;
}

#[tokio::test]
async fn a_request_that_has_its_replica_outlasts_the_time_out_for_waiting() {
    let mut engines = FakeFleet::start(2);
    let deployment = Deployment::new().await;
    let document =
        json!({"replicas": engines.urls(), "max_ongoing_requests": 1, "queue_timeout": "50s"});
    let yaml = deployment.yaml(document).await;
    assert!(yaml.contains("idle_timeout: 52s"));
    let shim = deployment.shim().await;
    let _envoy = deployment
        .envoy(&yaml.replace("idle_timeout: 52s", "idle_timeout: 3s"))
        .await;
    shim.admin.ready().await;
    let client = &deployment.client;

    let at_once = engines.run(client.named("at once")).await;
    let first_attempt = engines.run(client.named("re-entered")).await;
    first_attempt
        .call
        .answer(http::StatusCode::SERVICE_UNAVAILABLE);
    let reentered = engines.next_call().await;
    // When this request times out, the same time has passed for the two that are running.
    assert_eq!(Reply::to(client.named("held")).await.status, 504);

    for (call, pending) in [
        (at_once.call, at_once.client),
        (reentered, first_attempt.client),
    ] {
        call.answer("done");
        assert_eq!(pending.reply().await.status, 200);
    }
}
