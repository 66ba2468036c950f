//! How decisions are shown to an operator: `explain`, `status`, headers, the access log and metrics.

use serde_json::{Value, json};

use crate::harness::{
    CHAT, FakeFleet, Proxy, Reply, Scratch, chat, eventually, gate, quick_fleet, text,
};

const LABEL: [&str; 4] = ["replica", "reason", "cached-tokens", "queue-ms"];

fn label(reply: &Reply) -> [Option<&str>; 4] {
    LABEL.map(|field| {
        Some(
            reply
                .headers
                .get(format!("x-warmpath-{field}"))?
                .to_str()
                .unwrap(),
        )
    })
}

async fn explain(up: &Proxy, body: &Value, flags: &[&str]) -> String {
    let file = up
        .scratch
        .write("request.json", format!("\u{feff}{body:#}\r\n"));
    let outcome = up
        .command(&[&["explain", &file], flags].concat())
        .exit()
        .await;
    assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
    outcome.stdout
}

#[tokio::test]
async fn explain_names_the_replica_and_the_reason_and_changes_nothing() {
    let fleet = quick_fleet(3).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let home = up.client.ask(&text(1, 2000)).await;
    up.admin.metric_becomes("warmpath_requests_total", 1).await;

    let next_turn = chat(&text(1, 2100));
    let said = explain(&up, &next_turn, &[]).await;
    let address = fleet[home].addr();
    assert!(
        said.starts_with(&format!("It would go to {address}: no other holds more")),
        "{said}"
    );
    assert!(said.contains(&format!("* {address}")) && !said.contains(&text(1, 2)[1..]));

    let answer: Value = serde_json::from_str(&explain(&up, &next_turn, &["--json"]).await).unwrap();
    let candidates = answer["rounds"][0]["candidates"].as_array().unwrap();
    let figures =
        |key: &str| Vec::from_iter(candidates.iter().map(|one| one[key].as_f64().unwrap()));
    assert!(figures("cached_tokens")[0] > 1800.0 && figures("cached_tokens")[1..] == [0.0; 2]);
    assert!(figures("score").is_sorted());

    // If the first explanation had written to the index, the second would report a prefix.
    for _ in 0..2 {
        assert!(
            explain(&up, &chat(&text(2, 2000)), &[])
                .await
                .contains("(balance)")
        );
    }
    assert_eq!(up.admin.metric("warmpath_requests_total").await, 1);
    assert_eq!(up.client.post(CHAT, &next_turn).await.replica(), home);

    let mut unknown = chat("hello");
    unknown["model"] = "other\u{1b}[2J".into();
    let said = explain(&up, &unknown, &[]).await;
    assert!(
        said.starts_with("It would be refused (model_not_found)") && !said.contains('\u{1b}'),
        "{said}"
    );
}

#[tokio::test]
async fn explain_and_status_tell_of_full_replicas_and_shut_gates() {
    let mut engines = FakeFleet::start(1);
    let document = json!({"gate": gate("local-max-concurrency", json!({"limit": 1}))});
    let up = Proxy::start(engines.one_at_a_time(document)).await;
    let _running = engines.run(up.client.named("first")).await;
    up.admin.gate_shows("room", 0).await;

    let said = explain(&up, &chat("hello"), &[]).await;
    for phrase in [
        "a closed gate: local-max-concurrency",
        "It would wait",
        "(full)",
        "at max_ongoing_requests",
    ] {
        assert!(said.contains(phrase), "no `{phrase}` in {said}");
    }
    let status = up.command(&["status"]).exit().await.stdout;
    let row = |start: &str| {
        let line = status.lines().find(|line| line.starts_with(start));
        Vec::from_iter(
            line.unwrap_or_else(|| panic!("{status}"))
                .split_whitespace()
                .skip(1),
        )
    };
    assert!(status.starts_with("Ready."), "{status}");
    assert_eq!(row(&engines[0].address.to_string())[..2], ["serving", "1"]);
    assert_eq!(row("local-max-concurrency"), ["-", "0%", "0", "-"]);
}

#[tokio::test]
async fn the_commands_name_what_is_wrong_with_their_input() {
    let (scratch, nobody) = (Scratch::new(), crate::harness::Port::reserve());
    let admin = nobody.address.to_string();
    scratch.write("broken", "{\"model\": ");
    scratch.write("list", "[]");
    scratch.write("good", chat("hello").to_string());
    for (arguments, cause) in [
        (
            &["explain", "broken"][..],
            "broken: this is not a request's JSON body",
        ),
        (&["explain", "list"], "one JSON object"),
        (&["explain", "absent"], "absent: No such file"),
        (&["explain", "good", "-H", "bare"], "NAME: VALUE"),
        (&["explain", "good"], "no shim answers"),
        (&["status"], "no shim answers"),
        (&["record", "--out", "trace"], "no shim answers"),
    ] {
        scratch
            .run(&[arguments, &["--admin", &admin]].concat())
            .await
            .assert_stops_with(&[cause]);
    }
}

#[tokio::test]
async fn headers_carry_the_label_only_if_asked_to() {
    let mut engines = FakeFleet::start(1);
    let mut document = engines.one_at_a_time(json!({}));
    document["replicas"] = json!([{"url": engines.urls()[0], "id": "gpu-1"}]);
    let up = Proxy::up(document.clone()).await;
    let prompt = chat(&text(1, 2000)).to_string();
    let mut ask = async || {
        let running = engines
            .run(up.client.labelled_json(CHAT, prompt.clone()))
            .await;
        running.call.answer("done");
        running.client.reply().await
    };
    assert_eq!(label(&ask().await), [None; 4]);

    document["annotations"] = json!({"response_headers": true});
    up.edit(document);
    crate::harness::eventually_always("the headers", async || label(&ask().await)[0].is_some())
        .await;
    let reply = ask().await;
    let [replica, reason, cached, _] = label(&reply).map(Option::unwrap);
    assert_eq!((replica, reason), ("gpu-1", "only"));
    assert!(
        (2800..=3100).contains(&cached.parse::<u32>().unwrap()),
        "{cached}"
    );

    let first = engines.run(up.client.named("first")).await;
    let mut line = up.admin.enqueue([up.client.named("held")]).await;
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    first.call.answer("done");
    engines.next_call().await.answer("done");
    let held = line.remove(0).reply().await;
    assert!(label(&held)[3].unwrap().parse::<u32>().unwrap() >= 50);

    let refused = up.client.get("/sleep").await;
    assert_eq!(
        label(&refused),
        [None, Some("control_route_closed"), None, None]
    );
}

#[tokio::test]
async fn the_access_log_names_the_replica_that_served_after_a_refusal() {
    let mut engines = FakeFleet::start(2);
    let document = json!({"replicas": engines.urls()});
    let up = Proxy::up_with(document, |command| {
        command.args(["--access-log", "access.log"])
    })
    .await;
    let running = engines.run(up.client.named("re-entered")).await;
    running.call.answer(http::StatusCode::SERVICE_UNAVAILABLE);
    let second = engines.next_call().await;
    let served = engines[second.replica].address.to_string();
    second.answer("done");
    assert_eq!(label(&running.client.reply().await), [None; 4]);
    up.client.get("/sleep?secret").await;

    let log = || std::fs::read_to_string(up.scratch.path("access.log")).unwrap_or_default();
    eventually("two lines in the log", async || {
        log().matches('\n').count() == 2
    })
    .await;
    let lines = Vec::from_iter(
        log()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    let fields =
        |line: &Value| ["path", "replica", "reason", "cached_tokens"].map(|key| line[key].clone());
    assert_eq!(
        json!(fields(&lines[0])),
        json!([CHAT, served, "balance", "0"])
    );
    assert_eq!(
        json!(fields(&lines[1])),
        json!(["/sleep", null, "control_route_closed", null])
    );
}

#[tokio::test]
async fn first_tokens_and_cache_hits_are_counted_as_predicted_and_as_observed() {
    let fleet = quick_fleet(2).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    for _ in 0..3 {
        drop(up.client.hold(&text(1, 2000)).await);
    }
    up.client.ask("unstreamed").await;
    for name in [
        "first_token_seconds_count",
        "predicted_first_token_seconds_count",
    ] {
        up.admin
            .metric_becomes(&format!("warmpath_{name}"), 3)
            .await;
    }
    let cached = fleet
        .iter()
        .map(|replica| replica.stats().cached_tokens)
        .sum();
    assert!(cached > 1900);
    up.admin
        .metric_becomes("warmpath_engine_cached_tokens_total", cached)
        .await;
    eventually("four decisions", async || {
        let decisions = up.admin.client.get("/v1/pools/default/decisions").await;
        decisions.json().as_array().unwrap().len() == 4
    })
    .await;
}

#[tokio::test]
async fn the_schema_and_the_completions_are_printed() {
    let scratch = Scratch::new();
    let schema = scratch.run(&["schema"]).await.stdout;
    assert!(schema == include_str!("../../docs/warmpath.schema.json"));
    for shell in ["bash", "zsh", "fish"] {
        let script = scratch.run(&["completions", shell]).await.stdout;
        assert!(script.contains("explain") && script.contains("observe-only"));
    }
}
