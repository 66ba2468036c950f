//! Replicas that answer 429 or 503 before they start work.

use http::StatusCode;
use serde_json::json;

use crate::harness::{FakeFleet, Pending, Proxy, token_prompt};

const REFUSALS: [StatusCode; 2] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::SERVICE_UNAVAILABLE,
];

#[tokio::test]
async fn a_refused_request_succeeds_elsewhere_or_gives_up_after_eight_attempts() {
    let mut engines = FakeFleet::start(2);
    let Proxy { client, admin, .. } = &Proxy::start(json!({"replicas": engines.urls()})).await;
    for status in REFUSALS {
        let refused = engines.run(client.named("a")).await;
        let refuser = refused.call.replica;
        refused.call.answer(status);
        let second = engines.next_call().await;
        assert_ne!(second.replica, refuser);
        second.answer("done");
        assert_eq!(refused.client.reply().await.text(), "done");
    }

    let request = Pending::send(client.named("b"));
    for attempt in 0..8 {
        engines.next_call().await.answer(REFUSALS[attempt % 2]);
    }
    let reply = request.reply().await;
    reply.assert_openai_error(429, "replica_backpressure");
    assert!(reply.headers.contains_key("retry-after"));
    admin.metric_becomes("warmpath_reentries_total", 10).await;
    admin.idle().await;
    engines.assert_no_call();
    engines.relay(client.named("c")).await;
}

#[tokio::test]
async fn a_refused_request_keeps_its_place() {
    const REQUESTS: usize = 30;
    let mut engines = FakeFleet::start(1);
    let document = engines.one_at_a_time(json!({"max_queued_requests": REQUESTS - 1}));
    let up = Proxy::with_workers(document, 4).await;
    let Proxy { client, admin, .. } = &up;
    let request = |number: usize| client.named_with(&number.to_string(), &token_prompt(&[number]));
    let first = engines.run(request(0)).await;
    let mut line = admin.enqueue((1..REQUESTS).map(request)).await;
    line.push(first.client);
    // The queue is full, which must not count against a request that had been let in.
    first.call.answer(REFUSALS[0]);

    for number in 0..REQUESTS {
        for answer in REFUSALS[..1 + number % 2].iter().chain([&StatusCode::OK]) {
            let call = engines.next_call().await;
            assert_eq!(call.name(), number.to_string());
            call.answer(*answer);
        }
    }
    for request in line {
        assert_eq!(request.reply().await.status, 200);
    }
    admin.idle().await;
}

#[tokio::test]
async fn a_client_that_leaves_during_a_backoff_frees_its_place() {
    let mut engines = FakeFleet::start(1);
    let document = engines.one_at_a_time(json!({"initial_backoff_s": 60, "max_backoff_s": 60}));
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let request = Pending::send(client.named("a"));
    for status in REFUSALS {
        engines.next_call().await.answer(status);
    }
    admin.metric_becomes("warmpath_reentries_total", 2).await;
    admin.waiting_becomes(1).await;
    drop(request);
    admin.idle().await;
    engines.assert_no_call();
}
