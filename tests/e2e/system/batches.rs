//! Batch jobs and llm-d-async's queue in a real Redis. Each proxy is a picker, which needs no Envoy,
//! and the engine stands in for its gateway.

use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use http::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Service, redis};
use crate::harness::{
    ANY_PORT, Admin, BatchClient, CHAT, Call, Client, FakeEngine, Process, Reply, Scratch,
    eventually,
};

const QUEUE: &str = "request-sortedset";
const KEY: &str = "the key that the proxies share";

struct Picker {
    client: BatchClient,
    admin: Admin,
    process: Process,
    _scratch: Scratch,
}

impl Picker {
    async fn start(redis: &Service, engine: &FakeEngine, key: &str) -> Self {
        let scratch = Scratch::new();
        let document = json!({"replicas": [engine.url()], "redis": {"timeout": "20s"}});
        scratch.write("warmpath.json", document.to_string());
        let flags = format!(
            "picker --config warmpath.json --listen {ANY_PORT} --health-listen {ANY_PORT} --admin {ANY_PORT} \
             --batch-listen {ANY_PORT} --batch-url {} --batch-redis {} --batch-queue {QUEUE} --batch-concurrency 4",
            engine.url(),
            redis.address
        );
        let mut command = scratch.warmpath(&Vec::from_iter(flags.split_whitespace()));
        let mut process = Process::spawn(command.env("WARMPATH_BATCH_KEY", key));
        Self {
            client: BatchClient(Client::new(
                process.logged_address("batch API on http://").await,
            )),
            admin: Admin::new(process.logged_address("admin on http://").await),
            process,
            _scratch: scratch,
        }
    }
}

/// Leaves the engine's next requests unanswered.
fn hold(engine: &FakeEngine) -> Arc<Mutex<Vec<Call>>> {
    let held = Arc::<Mutex<Vec<Call>>>::default();
    let calls = held.clone();
    engine.on_request(move |call| calls.lock().unwrap().push(call));
    held
}

/// Makes the engine answer each request with its body.
fn echo(engine: &FakeEngine) {
    engine.on_request(|mut call| {
        tokio::spawn(async move {
            let body = call.body().await;
            call.answer(body);
        });
    });
}

#[tokio::test]
async fn another_proxy_finishes_a_frozen_proxys_job_and_shuts_it_out() {
    const LINES: usize = 40;
    let (redis, engine) = (redis::start().await, FakeEngine::start(None));
    let held = hold(&engine);
    let first = Picker::start(&redis, &engine, KEY).await;
    let batch = first.client.submit(LINES, 30_000).await;
    eventually("a full window", async || held.lock().unwrap().len() == 4).await;
    held.lock().unwrap().remove(0).answer("{}");
    eventually("the next line", async || held.lock().unwrap().len() == 4).await;
    first.process.freeze();

    echo(&engine);
    let second = Picker::start(&redis, &engine, KEY).await;
    second.client.completes(&batch, LINES).await;
    assert_eq!(engine.requests().len(), LINES + 4);
    held.lock()
        .unwrap()
        .drain(..)
        .for_each(|call| call.answer("{}"));
    first.process.signal(Signal::CONT);
    let shows = |phrase| move |state: &Value| state.to_string().contains(phrase);
    first
        .admin
        .state_shows("the lost lease", shows("lease on a batch job"))
        .await;
    first.client.completes(&batch, LINES).await;

    for file in second.client.get("/v1/files").await.json()["data"]
        .as_array()
        .unwrap()
    {
        let path = format!("/v1/files/{}", file["id"].as_str().unwrap());
        assert_eq!(
            Reply::to(second.client.request(Method::DELETE, &path))
                .await
                .status,
            200
        );
    }
    assert_eq!(redis::call(&redis, &["KEYS", "warmpath:batch:page:*"]), "");
    // The format's record, and the batch's.
    assert_eq!(redis::call(&redis, &["GET", "warmpath:batch:used"]), "8192");

    let stranger = Picker::start(&redis, &engine, "a key that no other proxy has").await;
    stranger
        .admin
        .state_shows("the wrong key", shows("under another key"))
        .await;
}

#[tokio::test]
async fn a_full_redis_refuses_a_batch_and_holds_a_job_up() {
    let (redis, engine) = (redis::start().await, FakeEngine::start(None));
    let held = hold(&engine);
    let picker = Picker::start(&redis, &engine, KEY).await;
    let another = picker.client.upload(1, 0).await;
    let batch = picker.client.submit(10, 0).await;
    eventually("a full window", async || held.lock().unwrap().len() == 4).await;
    redis::call(&redis, &["CONFIG", "SET", "maxmemory", "1"]);
    Reply::to(another)
        .await
        .assert_openai_error(507, "store_full");
    echo(&engine);
    held.lock()
        .unwrap()
        .drain(..)
        .for_each(|call| call.answer("{}"));
    picker
        .admin
        .metric_becomes("warmpath_problems{part=\"batch\"}", 1)
        .await;
    redis::call(&redis, &["CONFIG", "SET", "maxmemory", "0"]);
    picker.client.completes(&batch, 10).await;
}

/// Adds a request as llm-d-async's producer does, with `changes` made to its two parts.
fn produce(redis: &Service, id: &str, seconds_left: i64, changes: Value) {
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs() as i64;
    let mut message = json!({
        "internal": {"request_token": format!("token-{id}"), "result_queue_name": "done"},
        "request_kind": "plain",
        "data": {"id": id, "created": now, "deadline": now + seconds_left, "payload": {"prompt": id}},
    });
    for (part, fields) in changes.as_object().unwrap() {
        message[part]
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
    }
    redis::call(
        redis,
        &[
            "ZADD",
            QUEUE,
            &(now + seconds_left).to_string(),
            &message.to_string(),
        ],
    );
}

/// Waits until no request is left, and returns the results by id.
async fn results(redis: &Service) -> Vec<Value> {
    let keys = [
        "EXISTS",
        QUEUE,
        &format!("{QUEUE}:claimed"),
        &format!("{QUEUE}:claims-idx"),
    ];
    eventually("an empty queue", async || redis::call(redis, &keys) == "0").await;
    let list = redis::call(redis, &["LRANGE", "done", "0", "-1"]);
    let mut results: Vec<Value> = list
        .lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect();
    results.sort_by_key(|result| result["id"].to_string());
    results
}

#[tokio::test]
async fn each_of_a_producers_requests_gets_its_kind_of_result() {
    let (redis, engine) = (redis::start().await, FakeEngine::start(None));
    echo(&engine);
    let headers = json!({"Authorization": "Bearer producer"});
    produce(
        &redis,
        "a",
        3600,
        json!({"data": {"endpoint": CHAT, "headers": headers}}),
    );
    let payload = "request-payload:b:token-b";
    redis::call(&redis, &["SET", payload, r#"{"prompt":"apart"}"#]);
    produce(
        &redis,
        "b",
        3600,
        json!({"internal": {"payload_ref": payload}, "data": {"payload": null}}),
    );
    redis::call(
        &redis,
        &["SET", "request-cancel:b", "the token of an earlier request"],
    );
    produce(&redis, "c", 3600, json!({}));
    redis::call(&redis, &["SET", "request-cancel:c", "token-c"]);
    produce(&redis, "d", -5, json!({}));
    produce(
        &redis,
        "e",
        3600,
        json!({"data": {"endpoint": "completions"}}),
    );
    redis::call(&redis, &["ZADD", QUEUE, "1", "not JSON"]);

    let _picker = Picker::start(&redis, &engine, KEY).await;
    let results = results(&redis).await;
    let first = json!({"id": "a", "status_code": 200, "payload": r#"{"prompt":"a"}"#, "request_token": "token-a"});
    assert_eq!(results[0], first);
    assert_eq!(results[1]["payload"], r#"{"prompt":"apart"}"#);
    let codes = Vec::from_iter(results[2..].iter().map(|it| it["error_code"].clone()));
    assert_eq!(codes, ["CANCELLED", "DEADLINE_EXCEEDED", "INVALID_REQUEST"]);
    assert_eq!(redis::call(&redis, &["EXISTS", payload]), "0");
    let keys = engine
        .requests()
        .into_iter()
        .map(|it| it.headers.get("authorization").cloned());
    assert_eq!(Vec::from_iter(keys.flatten()), ["Bearer producer"]);
}

#[tokio::test]
async fn the_earliest_requests_are_claimed_first_and_outlive_their_consumer() {
    let (redis, engine) = (redis::start().await, FakeEngine::start(None));
    let (held, names) = (hold(&engine), BatchClient::names(10));
    for (index, name) in names.iter().enumerate() {
        produce(&redis, name, 9000 - 600 * index as i64, json!({}));
    }
    let first = Picker::start(&redis, &engine, KEY).await;
    eventually("a full window", async || held.lock().unwrap().len() == 4).await;
    let claimed = redis::call(&redis, &["HVALS", &format!("{QUEUE}:claimed")]);
    assert!(
        names[6..]
            .iter()
            .all(|name| claimed.contains(&format!("token-{name}")))
    );
    first.process.signal(Signal::KILL);

    echo(&engine);
    let _second = Picker::start(&redis, &engine, KEY).await;
    let results = results(&redis).await;
    assert_eq!(
        Vec::from_iter(results.iter().map(|it| it["id"].clone())),
        names
    );
    assert!(results.iter().all(|result| result["status_code"] == 200));
}
