//! How many requests may run and wait, for how long, and what the others are told.

use http::Method;
use serde_json::json;

use crate::harness::{Client, FakeFleet, Pending, Proxy, Reply, chat};

const DROPPED: &str = "x-llm-d-request-dropped-reason";
const TIMEOUT: &str = "x-warmpath-queue-timeout-ms";
const NO_QUEUE: &str = "x-warmpath-no-queue";

#[tokio::test]
async fn no_replica_exceeds_its_limit_under_a_burst_over_several_workers() {
    const BURST: usize = 200;
    const LIMIT: usize = 3;
    let mut engines = FakeFleet::start(2);
    // The last request waits for as long as the whole test takes.
    let document =
        json!({"replicas": engines.urls(), "max_ongoing_requests": LIMIT, "queue_timeout": "10m"});
    let up = Proxy::with_workers(document, 4).await;
    let send = |number: usize| Pending::send(up.client.named(&number.to_string()));
    let burst = Vec::from_iter((0..BURST).map(send));

    let mut running = Vec::new();
    for started in 1..=BURST {
        running.push(engines.next_call().await);
        let on_first = running.iter().filter(|call| call.replica == 0).count();
        assert!(on_first <= LIMIT && running.len() - on_first <= LIMIT);
        if running.len() == 2 * LIMIT {
            up.admin.waiting_becomes(BURST - started).await;
            engines.assert_no_call();
            running
                .drain(..=started % 6)
                .for_each(|call| call.answer("done"));
        }
    }
    running.into_iter().for_each(|call| call.answer("done"));
    for request in burst {
        assert_eq!(request.reply().await.status, 200);
    }
    up.admin.idle().await;
}

#[tokio::test]
async fn a_full_queue_refuses_until_a_waiter_leaves() {
    for (status, openai, anthropic) in [
        (429, "rate_limit_error", "rate_limit_error"),
        (529, "overloaded_error", "overloaded_error"),
    ] {
        let mut engines = FakeFleet::start(1);
        let mut document = json!({"replicas": engines.urls(), "max_ongoing_requests": 2, "max_queued_requests": 3});
        if status != 429 {
            document["refusal_status"] = status.into();
        }
        let Proxy { client, admin, .. } = &Proxy::start(document).await;
        let first = engines.run(client.named("1")).await;
        let _second = engines.run(client.named("2")).await;
        let mut line = admin
            .enqueue(["3", "4", "5"].map(|n| client.named(n)))
            .await;

        let sixth = Reply::to(client.named("6")).await;
        sixth.assert_openai_error(status, "queue_full");
        assert_eq!(sixth.json()["error"]["type"], openai);
        let seventh = client.post("/v1/messages", &chat("7")).await;
        seventh.assert_anthropic_error(status, anthropic);
        for refused in [sixth, seventh] {
            let details = json!({"limit_kind": "max_queued_requests", "current": 3, "limit": 3});
            assert_eq!(refused.json()["details"], details);
            assert_eq!(refused.headers[DROPPED], "rejected-saturated");
            let seconds = refused.headers["retry-after"].to_str().unwrap();
            assert!(seconds.parse::<u32>().unwrap() >= 1);
        }
        // A request without a body is no work.
        engines
            .relay(client.request(Method::GET, "/v1/models"))
            .await;

        drop(line.remove(1));
        admin.waiting_becomes(2).await;
        line.extend(admin.enqueue([client.named("8")]).await);
        assert_eq!(Reply::to(client.named("9")).await.status, status);
        first.finish().await;
        assert_eq!(engines.answer_all(line).await, ["3", "5", "8"]);
        let refusals = "warmpath_refusals_total{reason=\"queue_full\"}";
        admin.metric_becomes(refusals, 3).await;
    }
}

#[tokio::test]
async fn a_request_may_shorten_its_wait_or_decline_it() {
    let mut engines = FakeFleet::start(1);
    let Proxy { client, admin, .. } = &Proxy::start(engines.one_at_a_time(json!({}))).await;
    let running = engines
        .run(client.named("a").header(NO_QUEUE, "true"))
        .await;

    for (header, value, code, reason) in [
        (NO_QUEUE, "true", "queueing_declined", "rejected-saturated"),
        (TIMEOUT, "0", "queueing_declined", "rejected-saturated"),
        (TIMEOUT, "50", "queue_timeout", "rejected-ttl-expired"),
    ] {
        let refused = Reply::to(client.named("b").header(header, value)).await;
        refused.assert_openai_error(429, code);
        assert_eq!(refused.headers[DROPPED], reason);
    }
    admin.waiting_becomes(0).await;

    let odd = [
        (TIMEOUT, "-1"),
        (TIMEOUT, "soon"),
        (TIMEOUT, "18446744073709551615"),
        (NO_QUEUE, "false"),
    ];
    let odd = odd.map(|(header, value)| client.named("c").header(header, value));
    let line = admin.enqueue(odd).await;
    running.finish().await;
    engines.answer_all(line).await;
    admin.idle().await;
}

#[tokio::test]
async fn the_pools_deadline_ends_a_wait_for_room_or_for_a_replica() {
    let mut engines = FakeFleet::start(1);
    let settings = json!({"queue_timeout": "1s", "models": ["planned"]});
    let Proxy { client, admin, .. } = &Proxy::start(engines.one_at_a_time(settings)).await;
    let running = engines.run(client.named("a")).await;
    let mut unserved = chat("hello");
    unserved["model"] = "planned".into();
    let (full, extended, empty) = tokio::join!(
        Reply::to(client.named("b")),
        Reply::to(client.named("c").header(TIMEOUT, "600000")),
        Reply::to(client.named_with("d", &unserved)),
    );
    full.assert_openai_error(429, "queue_timeout");
    extended.assert_openai_error(429, "queue_timeout");
    empty.assert_openai_error(503, "no_replica");
    assert_eq!(empty.headers[DROPPED], "rejected-no-endpoints");
    running.finish().await;
    admin.idle().await;
    engines.assert_no_call();
}

#[tokio::test]
async fn an_abandoned_body_makes_room_for_another() {
    let mut engines = FakeFleet::start(1);
    let document = engines.one_at_a_time(json!({"max_queued_bytes": "40 MiB"}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let running = engines.run(client.named("a")).await;
    let mut large = chat("hello");
    large["padding"] = "x".repeat(30 << 20).into();
    let large = large.to_string();
    let large = |client: &Client| client.named("large").body(large.clone());

    for leaver in [client, &client.http2()] {
        let abandoned = admin.enqueue([large(leaver)]).await;
        let refused = Reply::to(large(client)).await;
        refused.assert_openai_error(429, "queue_bytes_full");
        assert_eq!(refused.json()["details"]["limit"], 40 << 20);
        drop(abandoned);
        admin.waiting_becomes(0).await;
    }
    let line = admin.enqueue([large(client)]).await;
    running.finish().await;
    engines.answer_all(line).await;
    admin.idle().await;
}
