//! A request's id leads to its story and to its line in the access log.

use http::StatusCode;
use serde_json::{Value, json};

use crate::harness::{FakeFleet, Pending, Proxy, Reply, chat, endless_chat, eventually, tenant};

const TOKEN: &str = "data: {\"choices\": [{\"delta\": {\"content\": \"a\"}}]}\n\ndata: [DONE]\n\n";

#[tokio::test]
async fn a_request_that_waited_and_was_retried_tells_both_in_its_story_and_in_the_log() {
    let mut fleet = FakeFleet::start(1);
    let document = fleet.one_at_a_time(json!({"tenants": {"team": tenant("k", json!({}))}}));
    let logs = crate::harness::Scratch::new();
    let log = logs.path("access.log");
    let up = Proxy::up_with(document, |it| it.args(["--access-log", &log])).await;
    let request = |body: &Value| up.client.named_with("a", body).bearer_auth("k");

    // An unstreamed request is retried on the re-entry listener, and a streamed one by its relay.
    for body in [chat("a secret prompt"), endless_chat("a secret prompt")] {
        let running = fleet.run(request(&chat("first"))).await;
        let slow = Pending::send(request(&body));
        let id = up.admin.stories("list=waiting", 1).await[0]["id"].take();
        eventually("a wait that is worth telling", async || {
            up.admin.stories("list=waiting", 1).await[0]["waited_seconds"].as_f64() > Some(0.01)
        })
        .await;
        running.finish().await;
        let mut call = fleet.next_call().await;
        call.body().await;
        call.answer(StatusCode::SERVICE_UNAVAILABLE);
        let mut call = fleet.next_call().await;
        call.body().await;
        match body["stream"] == true {
            true => call.stream().send(TOKEN),
            false => call.answer(r#"{"choices": [{"text": "a"}]}"#),
        }
        let reply = slow.reply().await;
        assert_eq!(
            (reply.status, json!(reply.header("x-request-id"))),
            (200, id.clone())
        );
        assert!(
            !reply
                .headers
                .keys()
                .any(|name| name.as_str().starts_with("x-warmpath"))
        );

        let id = id.as_str().unwrap();
        up.admin.stories(&format!("list=slow&search={id}"), 1).await;
        let told = up
            .command(&["explain", "--request", id])
            .exit()
            .await
            .stdout;
        for phrase in [
            "tenant team",
            "It was answered",
            "at its limit",
            "answered 503",
        ] {
            assert!(told.contains(phrase) && !told.contains("secret"), "{told}");
        }
        assert_eq!(told.matches("It was sent to").count(), 2, "{told}");

        let mut line = Value::Null;
        eventually("the line in the log", async || {
            let lines = std::fs::read_to_string(&log).unwrap_or_default();
            let own = lines.lines().find(|line| line.contains(id));
            line = own
                .and_then(|it| serde_json::from_str(it).ok())
                .unwrap_or_default();
            !line.is_null()
        })
        .await;
        let fields = ["model", "tenant", "class", "attempts"].map(|key| line[key].as_str());
        assert_eq!(fields, ["sim", "team", "default", "2"].map(Some), "{line}");
        for key in ["prompt_tokens", "cached_tokens", "queue_ms"] {
            assert!(line[key].as_str().unwrap().parse::<u32>().is_ok(), "{line}");
        }
        assert!(line["queue_cause"].is_string(), "{line}");
        assert_eq!(
            line["first_token_ms"].is_string(),
            body["stream"] == true,
            "{line}"
        );
    }

    let refused = Reply::to(up.client.named("keyless")).await;
    let id = refused.header("x-request-id");
    assert_eq!(
        up.admin.stories(&format!("id={id}"), 1).await[0]["reason"],
        "invalid_api_key"
    );
    let mut unknown = up.command(&["explain", "--request", "req_0"]);
    unknown
        .exit()
        .await
        .assert_stops_with(&["knows no request"]);
}

#[tokio::test]
async fn a_request_that_outlives_its_configuration_has_its_story_and_is_counted() {
    let mut fleet = FakeFleet::start(1);
    let mut document =
        json!({"replicas": fleet.urls(), "tenants": {"team": tenant("k", json!({}))}});
    let up = Proxy::up(document.clone()).await;
    for (count, policy) in (1..).zip(["random", "round-robin", "least-request"]) {
        let request = up.client.named("a").header("x-request-id", policy);
        let running = fleet.run(request.bearer_auth("k")).await;
        document["policy"] = policy.into();
        up.edit(document.clone());
        up.admin
            .state_shows("the new configuration, and one old filter", |state| {
                state["pools"][0]["policy"] == policy && state["filters"] == 4
            })
            .await;
        running.finish().await;
        up.admin
            .state_shows("the answer", |it| {
                it["tenants"][0]["requests"]["answered"] == count
            })
            .await;
        let story = &up.admin.stories(&format!("id={policy}"), 1).await[0];
        assert_eq!(story["outcome"], "answered");
    }
}
