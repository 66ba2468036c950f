//! What the admin address shows, and that it shows no prompt.

use serde_json::json;

use crate::harness::{CHAT, Deployment, Proxy, Reply, chat, quick_fleet, text};

#[tokio::test]
async fn a_shim_without_an_envoy_is_not_ready() {
    let deployment = Deployment::new().await;
    let shim = deployment.shim().await;
    assert_eq!(shim.admin.client.get("/ready").await.status, 503);
    let alarm = json!({"severity": "warning", "pool": null, "message": "no Envoy is attached"});
    let empty = json!({
        "ready": false, "health": "degraded", "alarms": [alarm], "filters": 0, "waiting": 0, "pools": [],
    });
    assert_eq!(shim.admin.state().await, empty);
}

#[tokio::test]
async fn a_held_request_counts_as_waiting_until_its_client_leaves() {
    let fleet = quick_fleet(1).await;
    let deployment = Deployment::new().await;
    let mut bootstrap = deployment
        .bootstrap(json!({"replicas": fleet.urls()}))
        .await;
    // Without EDS, Envoy never has the replica, so the filter is never offered it.
    bootstrap["static_resources"]["clusters"][0] = json!({"name": "warmpath"});
    let shim = deployment.shim().await;
    let _envoy = deployment.envoy(&bootstrap.to_string()).await;
    let request = deployment.client.begin(&chat("hello"));
    shim.admin
        .state_shows("a waiter", |state| state["waiting"] == 1)
        .await;
    assert!(!shim.admin.is_ready().await);
    request.abort();
    shim.admin.idle().await;
    assert_eq!(shim.admin.metric("warmpath_refusals_total").await, 0);
}

#[tokio::test]
async fn metrics_count_requests_and_no_output_holds_a_prompt() {
    const SECRET: &str = "confidential";
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls(), "max_body_bytes": "8 KiB"})).await;
    assert!(up.admin.is_ready().await);
    let prompt = format!("{SECRET}{}", text(0, 500));
    let home = up.client.ask(&prompt).await;
    up.client.ask(&prompt).await;
    fleet[home].stop().await;
    up.client.ask(&prompt).await;
    let broken = format!("{{\"prompt\": \"{SECRET}");
    assert_eq!(
        Reply::to(up.client.labelled_json(CHAT, broken))
            .await
            .status,
        400
    );
    assert_eq!(
        up.client.post(CHAT, &chat(&prompt.repeat(3))).await.status,
        413
    );
    assert_eq!(
        up.client.post(CHAT, &json!({"model": SECRET})).await.status,
        404
    );

    let at_home = format!("{{pool=\"default\",replica=\"{}\"}}", fleet[home].url());
    for (series, value) in [
        ("warmpath_ready", 1),
        ("warmpath_replica_up", 1),
        (&format!("warmpath_replica_up{at_home}"), 0),
        ("warmpath_refusals_total{reason=\"request_too_large\"}", 1),
        ("warmpath_refusals_total{reason=\"model_not_found\"}", 1),
    ] {
        up.admin.metric_becomes(series, value).await;
    }
    let metrics = up.admin.client.get("/metrics").await.text();
    nom_openmetrics::parser::openmetrics(&metrics).unwrap();
    let state = up.admin.state().await.to_string();
    for output in [metrics, state, up.process.log()] {
        assert!(!output.contains(SECRET), "{output}");
    }
}
