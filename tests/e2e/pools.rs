//! Several pools behind one Envoy.

use http::Method;
use serde_json::{Value, json};

use crate::harness::{CHAT, FakeFleet, Pending, Proxy, chat};

fn form(model: &str, file_bytes: usize) -> String {
    let part = |name, value: &str| {
        format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    part("file", &"x".repeat(file_bytes))
        + &part("model", model)
        + &part("rest", &"y".repeat(file_bytes))
        + "--edge--\r\n"
}

#[tokio::test]
async fn a_pool_is_chosen_by_route_or_model_and_keeps_its_own_queue() {
    let mut engines = FakeFleet::start(3);
    let urls = engines.urls();
    let pools = json!([
        {"name": "chat", "replicas": [urls[0]], "max_ongoing_requests": 1},
        {"name": "speech", "replicas": [{"url": urls[1], "models": ["whisper"]}], "policy": "round-robin"},
        {"name": "team", "replicas": [urls[2]], "routes": ["/team"]},
        {"name": "asleep", "discovery": "api", "models": ["large"]},
    ]);
    let Proxy { client, admin, .. } = &Proxy::start(json!({"pools": pools})).await;
    let list = client.get("/v1/models").await.json();
    let ids: Vec<&Value> = list["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|card| &card["id"])
        .collect();
    assert_eq!(ids, ["sim", "whisper", "large"]);

    let running = engines.run(client.named("a")).await;
    let waiter = Pending::send(client.named("b"));
    admin
        .metric_becomes(r#"warmpath_deployment_queued_queries{pool="chat"}"#, 1)
        .await;

    let upload = |body: String| {
        let request = client
            .request(Method::POST, "/v1/audio/transcriptions")
            .body(body);
        request.header("content-type", "multipart/form-data; boundary=edge")
    };
    for bytes in [10, 3 << 20] {
        let (replica, arrived) = engines.relay(upload(form("whisper", bytes))).await;
        assert!(replica == 1 && arrived.body() == form("whisper", bytes).as_bytes());
    }
    Pending::send(upload(form("unknown", 10)))
        .reply()
        .await
        .assert_openai_error(404, "model_not_found");
    assert_eq!(
        engines
            .relay(client.request(Method::GET, "/v1/models/whisper"))
            .await
            .0,
        1
    );

    // A refused request comes back on another Envoy route, and must stay in its pool.
    let team = engines
        .run(client.labelled_json(&format!("/team{CHAT}"), chat("hello").to_string()))
        .await;
    assert_eq!(team.call.replica, 2);
    team.call.answer(http::StatusCode::TOO_MANY_REQUESTS);
    assert_eq!(engines.next_call().await.replica, 2);

    running.finish().await;
    assert_eq!(engines.answer_all(vec![waiter]).await, ["b"]);
}
