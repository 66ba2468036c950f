//! Streams that another replica carries on, and requests that are sent again, when a replica goes.

use std::collections::BTreeSet;

use http::StatusCode;
use reqwest::Response;
use rustix::process::Signal;
use serde_json::{Value, json};
use warmpath_fleet::{Fault, Fleet};

use crate::harness::{
    CHAT, Call, Client, FakeFleet, Pending, Proxy, Reply, Scratch, chat, endless_chat, gate,
    quick_fleet, served_by,
};

const COMPLETIONS: &str = "/v1/completions";
const CONTINUED: &str = "warmpath_continued_streams_total";
const CUT: &str = "warmpath_cut_streams_total";
const TOKENS: u32 = 12;

/// A streamed request for each API that the simulated engine continues.
fn requests() -> [(&'static str, Value); 4] {
    let (prompt, options) = ("Tell me a story", json!({"include_usage": true}));
    let messages = json!([{"role": "user", "content": prompt}]);
    [
        (
            CHAT,
            json!({"messages": messages, "max_tokens": TOKENS, "stream_options": options}),
        ),
        (
            COMPLETIONS,
            json!({"prompt": prompt, "max_tokens": TOKENS, "stream_options": options}),
        ),
        (
            "/v1/responses",
            json!({"input": prompt, "max_output_tokens": TOKENS}),
        ),
        (
            "/generate",
            json!({"text": prompt, "sampling_params": {"max_new_tokens": TOKENS}}),
        ),
    ]
    .map(|(path, mut body)| {
        (body["model"], body["stream"]) = ("sim".into(), true.into());
        (path, body)
    })
}

/// A stream's events without what differs from one request to the next, and the ids that they had.
fn normalised(stream: &str) -> (Vec<Value>, BTreeSet<String>) {
    fn strip(value: &mut Value, ids: &mut BTreeSet<String>) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| strip(item, ids)),
            Value::Object(fields) => fields.retain(|key, value| {
                strip(value, ids);
                if key == "id" || key == "item_id" {
                    ids.insert(value.to_string());
                }
                ![
                    "id",
                    "item_id",
                    "created",
                    "created_at",
                    "cached_tokens",
                    "created_cache_tokens",
                ]
                .contains(&&**key)
            }),
            _ => {}
        }
    }
    let data = stream
        .lines()
        .filter_map(|line| line.strip_prefix("data: "));
    let mut events = Vec::from_iter(data.map(|data| data.parse().unwrap_or(Value::from(data))));
    let mut ids = BTreeSet::new();
    events.iter_mut().for_each(|event| strip(event, &mut ids));
    (events, ids)
}

#[track_caller]
fn assert_same_stream(broken: &str, whole: &str) {
    let ((events, ids), (expected, expected_ids)) = (normalised(broken), normalised(whole));
    assert_eq!(events, expected, "{broken}");
    assert_eq!(ids.len(), expected_ids.len(), "{broken}");
}

fn set_faults(fleet: &Fleet, fault: Option<Fault>) {
    (0..fleet.urls().len()).for_each(|replica| fleet[replica].set_fault(fault));
}

/// Starts a stream that stalls after three tokens. Returns it, its text so far and its replica.
async fn stalled(
    fleet: &Fleet,
    client: &Client,
    path: &str,
    body: &Value,
) -> (Response, String, usize) {
    set_faults(fleet, Some(Fault::Stall { after_tokens: 3 }));
    let request = client.labelled_json(path, body.to_string());
    let mut stream = request.send().await.unwrap();
    let start = stream.chunk().await.unwrap().unwrap();
    let replica = served_by(stream.headers());
    let others = (0..fleet.urls().len()).filter(|other| *other != replica);
    others.for_each(|other| fleet[other].set_fault(None));
    (stream, String::from_utf8(start.into()).unwrap(), replica)
}

#[tokio::test]
async fn a_stream_whose_replica_dies_aborts_or_fails_reads_like_an_unbroken_one() {
    let fleet = quick_fleet(3).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    up.admin.serves(&fleet.urls()).await;
    let after_tokens = 3;
    let faults = [
        Fault::Disconnect { after_tokens },
        Fault::Abort { after_tokens },
        Fault::Error { after_tokens },
    ];
    let clients = [up.client.clone(), up.client.http2()];
    for (path, body) in requests() {
        for (fault, client) in faults.into_iter().zip(clients.iter().cycle()) {
            set_faults(&fleet, None);
            let whole = client.post(path, &body).await.text();
            let (stream, start, replica) = stalled(&fleet, client, path, &body).await;
            fleet[replica].set_fault(fault);
            assert_same_stream(&(start + &Reply::read(stream).await.text()), &whole);
        }
    }
    up.admin.metric_becomes(CONTINUED, 12).await;
    up.admin
        .metric_becomes("warmpath_replica_failures_total", 12)
        .await;
    // A continued stream has only one first token.
    up.admin
        .metric_becomes("warmpath_first_token_seconds_count", 24)
        .await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_stream_that_moves_three_times_is_still_whole() {
    let fleet = quick_fleet(5).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    up.admin.serves(&fleet.urls()).await;
    let [(path, body), ..] = requests();
    let whole = up.client.post(path, &body).await.text();
    set_faults(&fleet, Some(Fault::Stall { after_tokens: 3 }));
    let mut stream = up.client.begin(&body).await.unwrap();
    let mut text = String::new();
    for moves in 1..=3 {
        while text.matches("data: ").count() <= 3 * moves {
            text += str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap();
        }
        up.admin
            .metric_becomes("warmpath_requests_total", 1 + moves as u64)
            .await;
        let loads = up.admin.column("load/requests").await;
        let replica = loads.iter().position(|load| load == 1).unwrap();
        fleet[replica].set_fault(Fault::Abort { after_tokens: 3 });
    }
    assert_same_stream(&(text + &Reply::read(stream).await.text()), &whole);
    up.admin.metric_becomes(CONTINUED, 3).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_stalled_stream_moves_and_gives_back_its_place_at_the_gate_at_its_end() {
    let fleet = quick_fleet(2).await;
    let limit = gate("local-max-concurrency", json!({"limit": "1"}));
    let document = json!({"replicas": fleet.urls(), "stall_timeout": "3s", "gate": limit});
    let up = Proxy::start(document).await;
    up.admin.serves(&fleet.urls()).await;
    let [(path, body), ..] = requests();
    let whole = up.client.post(path, &body).await.text();
    let (stream, start, _) = stalled(&fleet, &up.client, path, &body).await;
    assert_same_stream(&(start + &Reply::read(stream).await.text()), &whole);
    up.admin.gate_shows("room", 1).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_drain_moves_what_is_left_at_its_deadline_and_lets_the_rest_run() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls(), "stall_timeout": "10m"})).await;
    up.admin.serves(&fleet.urls()).await;
    let [(path, body), ..] = requests();
    let admin = up.admin.client.address.to_string();
    let run = async |arguments: &[&str]| {
        let outcome = up
            .scratch
            .run(&[arguments, &["--admin", &admin]].concat())
            .await;
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
    };
    let whole = up.client.post(path, &body).await.text();
    let (stream, start, replica) = stalled(&fleet, &up.client, path, &body).await;
    let url = fleet[replica].url();
    run(&["drain", &url, "--deadline", "100ms", "--wait", "1m"]).await;
    assert_same_stream(&(start + &Reply::read(stream).await.text()), &whole);
    run(&["resume", &url]).await;
    up.admin.serves(&fleet.urls()).await;

    let mut several = body.clone();
    several["n"] = 2.into();
    let (stream, _, replica) = stalled(&fleet, &up.client, path, &several).await;
    let url = fleet[replica].url();
    let drain = [
        "drain",
        &url,
        "--deadline",
        "0s",
        "--wait",
        "2s",
        "--admin",
        &admin,
    ];
    up.scratch
        .run(&drain)
        .await
        .assert_stops_with(&["still draining"]);
    fleet[replica].set_fault(None);
    assert!(Reply::read(stream).await.text().ends_with("[DONE]\n\n"));
    up.admin
        .metric_becomes("warmpath_replica_failures_total", 0)
        .await;
}

#[tokio::test]
async fn a_stream_that_is_not_safe_to_continue_ends_in_an_error_event() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    up.admin.serves(&fleet.urls()).await;
    let after_tokens = 3;
    for (key, value, fault) in [
        ("n", json!(2), Fault::Disconnect { after_tokens }),
        (
            "response_format",
            json!({"type": "json_object"}),
            Fault::Abort { after_tokens },
        ),
    ] {
        let [(path, mut body), ..] = requests();
        body[key] = value;
        let (stream, _, replica) = stalled(&fleet, &up.client, path, &body).await;
        fleet[replica].set_fault(fault);
        let rest = Reply::read(stream).await.text();
        let (events, _) = normalised(&rest);
        assert_eq!(
            events.last().unwrap()["error"]["code"],
            "stream_cut",
            "{rest}"
        );
        assert!(
            rest.contains("\nevent: error\n") && !rest.contains("[DONE]"),
            "{rest}"
        );
    }
    up.admin.metric_becomes(CUT, 2).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn streams_are_continued_while_the_shim_is_dead() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    up.admin.serves(&fleet.urls()).await;
    let [(path, body), ..] = requests();
    let whole = up.client.post(path, &body).await.text();
    let (stream, start, replica) = stalled(&fleet, &up.client, path, &body).await;
    up.process.signal(Signal::KILL);
    fleet[replica].stop().await;
    assert_same_stream(&(start + &Reply::read(stream).await.text()), &whole);
}

#[tokio::test]
async fn a_stream_is_continued_after_an_edit_has_removed_its_replica() {
    let fleet = quick_fleet(2).await;
    let log = Scratch::new();
    let document = |replicas: Vec<String>| json!({"replicas": replicas, "stall_timeout": "10m"});
    let flags = ["--access-log", &log.path("access.log")];
    let up = Proxy::up_with(document(fleet.urls()), |command| command.args(flags)).await;
    up.admin.serves(&fleet.urls()).await;
    let [(path, body), ..] = requests();
    let whole = up.client.post(path, &body).await.text();
    let (stream, start, replica) = stalled(&fleet, &up.client, path, &body).await;
    let other = &fleet[1 - replica];
    up.edit(document(vec![other.url()]));
    let is_draining = |state: &Value| state["pools"][0]["replicas"][replica]["state"] == "draining";
    up.admin.state_shows("the edit", is_draining).await;
    fleet[replica].stop().await;
    assert_same_stream(&(start + &Reply::read(stream).await.text()), &whole);

    up.process.signal(Signal::TERM);
    let mut process = up.process;
    process.exit().await;
    let lines = std::fs::read_to_string(log.path("access.log")).unwrap();
    let last: Value = lines.lines().last().unwrap().parse().unwrap();
    assert_eq!(
        (&last["status"], &last["upstream"]),
        (&json!(200), &json!(other.addr()))
    );
}

#[tokio::test]
async fn a_request_whose_replica_dies_is_sent_once_more() {
    const DEAD: &str = r#"{"error": {"message": "EngineCore encountered an issue.", "code": 500}}"#;
    // So many that the deaths cannot eject all but one, which would then get both attempts.
    let mut engines = FakeFleet::start(12);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    let deaths: [fn(Call); 3] = [
        drop,
        |call| call.answer((StatusCode::INTERNAL_SERVER_ERROR, DEAD)),
        |call| call.answer(StatusCode::BAD_GATEWAY),
    ];
    for die in deaths {
        for body in [chat("hello"), endless_chat("hello")] {
            for kills_again in [false, true] {
                let client = Pending::send(up.client.labelled_json(CHAT, body.to_string()));
                let mut first = engines.next_call().await;
                let (replica, sent) = (first.replica, first.body().await);
                die(first);
                let mut second = engines.next_call().await;
                assert_ne!(second.replica, replica);
                assert_eq!(second.body().await, sent);
                match kills_again {
                    true => die(second),
                    false => second.answer("done"),
                }
                let reply = client.reply().await;
                assert_eq!(reply.status >= 500, kills_again, "{reply:?}");
                up.admin.idle().await;
                engines.assert_no_call();
            }
        }
    }
}

#[tokio::test]
async fn large_events_and_large_errors_are_relayed_whole() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls(), "max_body_bytes": "64KiB"})).await;
    let choice = json!({"delta": {"content": "a".repeat(5 << 20)}});
    let large = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [choice]}));
    for client in [up.client.clone(), up.client.http2()] {
        for status in [StatusCode::OK, StatusCode::BAD_REQUEST] {
            let reply = client.begin(&endless_chat("hello"));
            let mut call = engines.next_call().await;
            call.body().await;
            call.answer((
                status,
                [("content-type", "text/event-stream")],
                large.clone(),
            ));
            let reply = Reply::read(reply.await.unwrap()).await;
            assert!(reply.status == status && reply.text() == large);
        }
    }
    up.admin.idle().await;
}

#[tokio::test]
async fn with_continuation_off_a_broken_stream_is_reset() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls(), "continue_streams": false})).await;
    let [(path, body), ..] = requests();
    let (stream, _, replica) = stalled(&fleet, &up.client, path, &body).await;
    fleet[replica].stop().await;
    assert!(stream.text().await.is_err());
    up.admin.idle().await;
}
