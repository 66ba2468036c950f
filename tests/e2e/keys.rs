//! What a client gets whose API key the engines would refuse, and the models that others are shown.

use http::Method;
use serde_json::{Value, json};
use warmpath_fleet::{Fleet, ReplicaConfig};

use crate::harness::{Client, FakeFleet, Proxy, RawHttp, Reply, Scratch, chat, quick};

fn locked(model: &str, key: &str) -> ReplicaConfig {
    ReplicaConfig {
        model: model.into(),
        api_key: Some(key.into()),
        ..quick()
    }
}

async fn get(client: &Client, path: &str, key: &str) -> Reply {
    Reply::to(client.request(Method::GET, path).bearer_auth(key)).await
}

async fn listed(client: &Client, key: &str) -> Vec<Value> {
    let list = get(client, "/v1/models", key).await.json();
    let cards = list["data"].as_array().unwrap().iter();
    cards.map(|card| card["id"].clone()).collect()
}

#[tokio::test]
async fn a_client_is_shown_the_models_of_the_engines_that_take_its_key() {
    let replicas = [locked("a", "one"), locked("b", "one"), locked("c", "two")];
    let fleet = Fleet::start_each(replicas).await.unwrap();
    let (urls, scratch) = (fleet.urls(), Scratch::new());
    let key = |key| json!({"file": scratch.write(key, key)});
    let pools = json!([
        {"name": "mixed", "replicas": urls[..2], "api_key": key("one")},
        {"name": "other", "replicas": urls[2..], "api_key": key("two")},
        {"name": "asleep", "discovery": "api", "models": ["d"], "api_key": key("one")},
    ]);
    let Proxy { client, admin, .. } = &Proxy::start(json!({"pools": pools})).await;
    for path in [
        "/v1/models",
        "/models",
        "/v1/models/d",
        "/v1/models/unknown",
    ] {
        let reply = get(client, path, "wrong").await;
        assert!(matches!(reply.status, 401 | 404), "{path}: {reply:?}");
        assert!(reply.headers.contains_key("x-simulated-replica"), "{path}");
    }
    assert_eq!(client.get("/v1/models").await.status, 401);
    assert_eq!(listed(client, "one").await, ["a", "b", "d"]);
    assert_eq!(listed(client, "two").await, ["c"]);
    assert_eq!(get(client, "/v1/models/d", "one").await.json()["id"], "d");
    let hidden = get(client, "/v1/models/d", "two").await;
    hidden.assert_openai_error(404, "model_not_found");
    admin.idle().await;
}

#[tokio::test]
async fn a_route_on_which_vllm_checks_no_key_needs_one_all_the_same() {
    let fleet = Fleet::start(2, locked("sim", "right")).await.unwrap();
    // Warmpath has no key of its own.
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let tokenize = |key| {
        let request = up
            .client
            .labelled_json("/tokenize", chat("hello").to_string());
        Reply::to(request.bearer_auth(key))
    };
    for _ in 0..4 {
        tokenize("wrong")
            .await
            .assert_openai_error(401, "invalid_api_key");
        assert!(tokenize("right").await.json()["tokens"].is_array());
    }
    for path in ["/pooling", "/score", "/rerank", "/classify"] {
        let reply = up.client.post(path, &chat("hello")).await;
        reply.assert_openai_error(401, "invalid_api_key");
    }

    // A body that is not buffered must not carry its request past the check.
    let mut wire = RawHttp::connect(up.client.address).await;
    let head = "POST /tokenize HTTP/1.1\r\nhost: test\r\ncontent-type: multipart/form-data\r\n";
    wire.send(format!("{head}content-length: 2\r\n\r\n{{}}"))
        .await;
    wire.reply()
        .await
        .assert_openai_error(401, "invalid_api_key");
    up.admin.idle().await;
}

#[tokio::test]
async fn a_query_names_the_model_unless_the_body_does() {
    let mut engines = FakeFleet::start(3);
    let urls = engines.urls();
    let replicas = json!([urls[0], {"url": urls[1], "models": ["org/m"]}, urls[2]]);
    let up = Proxy::start(json!({"replicas": replicas, "policy": "round-robin"})).await;
    for _ in 0..3 {
        let mut wire = RawHttp::connect(up.client.address).await;
        let upgrade = "host: test\r\nconnection: upgrade\r\nupgrade: websocket";
        wire.send(format!(
            "GET /v1/realtime?model=org%2Fm HTTP/1.1\r\n{upgrade}\r\n\r\n"
        ))
        .await;
        tokio::select! {
            call = engines.next_call() => assert_eq!(call.replica, 1),
            reply = wire.reply() => panic!("it reached no replica: {reply:?}"),
        }

        let post = |body| up.client.labelled_json("/completion?model=org/m", body);
        assert_eq!(engines.relay(post("{}")).await.0, 1);
        assert_ne!(engines.relay(post(r#"{"model": "sim"}"#)).await.0, 1);
        let describe = up.client.request(Method::GET, "/v1/models/org%2Fm");
        assert_eq!(engines.relay(describe).await.0, 1);
    }
    let unknown = up.client.get("/v1/realtime?model=other").await;
    unknown.assert_openai_error(404, "model_not_found");
}
