//! Which waiter goes next: by arrival, by length, by priority and by tenant.

use serde_json::json;

use crate::harness::{FakeFleet, Pending, Proxy, chat, endless_chat, text, token_prompt};

const PRIORITY: &str = "x-dynamo-request-priority";
const STRICT: &str = "x-dynamo-request-strict-priority";
const OBJECTIVE: &str = "x-llm-d-inference-objective";
const PIN: &str = "x-warmpath-replica";

#[tokio::test]
async fn a_later_arrival_never_takes_a_waiters_slot() {
    let mut engines = FakeFleet::start(1);
    let Proxy { client, admin, .. } = &Proxy::start(engines.one_at_a_time(json!({}))).await;
    let request = |number: usize| client.named_with(&number.to_string(), &token_prompt(&[number]));
    let first = engines.run(request(0)).await;
    let mut line = admin.enqueue((1..4).map(request)).await;
    let mut running = first.call;
    for number in 1..30 {
        // The newcomer races the freed slot.
        running.answer("done");
        line.push(Pending::send(request(number + 3)));
        running = engines.next_call().await;
        assert_eq!(running.name(), number.to_string());
        admin.waiting_becomes(3).await;
    }
}

#[tokio::test]
async fn by_default_requests_wait_behind_a_long_prefill_and_the_short_one_goes_first() {
    let mut engines = FakeFleet::start(1);
    // Two workers would race for a window that is open to both.
    let document = json!({"replicas": engines.urls()});
    let Proxy { client, admin, .. } = &Proxy::with_workers(document, 1).await;
    let stream = |name, seed, tokens| client.named_with(name, &endless_chat(&text(seed, tokens)));
    let prefilling = engines.run(stream("huge", 0, 400_000)).await;
    let line = [stream("long", 1, 100_000), stream("short", 2, 20_000)];
    let line = admin.enqueue(line).await;
    engines.assert_no_call();
    // An answer would teach the filter a speed at which both waiters start at once.
    drop(prefilling.client);
    prefilling.call.abandoned().await;

    assert_eq!(engines.answer_all(line).await, ["short", "long"]);
    admin.idle().await;
}

#[tokio::test]
async fn trusted_priorities_order_the_waiters() {
    let mut engines = FakeFleet::start(1);
    let objectives = json!({"premium": {"priority": 2}, "sheddable": {"priority": -1}});
    let document = engines.one_at_a_time(json!({"trust_hints": true, "objectives": objectives}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let hinted = |name, hints| {
        let mut body = chat("hello");
        body["nvext"] = json!({"agent_hints": hints});
        client.named_with(name, &body)
    };
    let sheddable = || client.named("shed").header(OBJECTIVE, "sheddable");
    let running = engines.run(sheddable()).await;
    let shed = Pending::send(sheddable()).reply().await;
    shed.assert_openai_error(429, "queueing_declined");
    admin.waiting_becomes(0).await;

    let requests = [
        hinted("plain", json!({})),
        hinted("malformed", json!({"priority": "high"}))
            .header(PRIORITY, "9e99")
            .header(STRICT, "-1")
            .header(OBJECTIVE, "unknown")
            .header(PIN, "::"),
        hinted("overridden", json!({"priority": 900})).header(PRIORITY, 100),
        hinted("body", json!({"priority": 200})).header(PRIORITY, "high"),
        hinted("header", json!({})).header(PRIORITY, 300),
        hinted("strict body", json!({"strict_priority": 1})),
        hinted("objective", json!({})).header(OBJECTIVE, "premium"),
        hinted("strict header", json!({})).header(STRICT, 3),
    ];
    let line = admin.enqueue(requests).await;
    running.finish().await;
    let order = "strict header, objective, strict body, header, body, overridden, plain, malformed";
    assert_eq!(engines.answer_all(line).await.join(", "), order);
}

#[tokio::test]
async fn without_trust_no_hint_changes_the_order() {
    let mut engines = FakeFleet::start(1);
    let objectives = json!({"premium": {"priority": 2}, "sheddable": {"priority": -1}});
    let document = engines.one_at_a_time(json!({"objectives": objectives}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let running = engines.run(client.named("0")).await;
    let mut hinted = chat("5");
    hinted["nvext"] = json!({"agent_hints": {"priority": 900, "strict_priority": 9}});
    let requests = [
        client.named("1").header(OBJECTIVE, "sheddable"),
        client.named("2").header(PRIORITY, 900),
        client.named("3").header(OBJECTIVE, "premium"),
        client.named("4").header(STRICT, 9),
        client.named_with("5", &hinted),
    ];
    let line = admin.enqueue(requests).await;
    running.finish().await;
    assert_eq!(engines.answer_all(line).await.concat(), "12345");
}

#[tokio::test]
async fn tenants_share_by_tokens() {
    let mut engines = FakeFleet::start(1);
    let document = engines.one_at_a_time(json!({"trust_hints": true}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    // Shares are in tokens, and each of L's requests is as large as three of s's.
    let running = engines.run(client.named("0")).await;
    let from = |tenant, seeds: &[usize]| {
        let request = client.named_with(tenant, &token_prompt(seeds));
        request.header("x-llm-d-inference-fairness-id", tenant)
    };
    let large = (0..4).map(|seed| from("L", &[seed; 3]));
    let small = (10..16).map(|seed| from("s", &[seed]));
    let line = admin.enqueue(large.chain(small)).await;
    running.finish().await;
    let order = engines.answer_all(line).await.concat();
    let shares = [&order[..4], &order[4..8]].map(|turn| turn.matches('s').count());
    assert_eq!(shares, [3, 3], "{order}");
}

#[tokio::test]
async fn a_pinned_request_waits_for_its_replica_and_blocks_no_other() {
    let mut engines = FakeFleet::start(2);
    let document = engines.one_at_a_time(json!({"trust_hints": true}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let url = engines.urls().remove(1);
    let pinned = || client.named("pinned").header(PIN, &url);
    let running = engines.run(pinned()).await;
    assert_eq!(running.call.replica, 1);
    let _line = admin.enqueue([pinned()]).await;

    let declining = client.named("free").header("x-warmpath-no-queue", "1");
    for request in [client.named("free"), declining] {
        assert_eq!(engines.relay(request).await.0, 0);
        admin.column_becomes("load/requests", [0, 1]).await;
    }
    running.finish().await;
    assert_eq!(engines.next_call().await.replica, 1);
}
