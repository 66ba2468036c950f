//! `max_queued_bytes` bounds the bodies that arrive, and those that are kept for a retry.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde_json::json;

use super::{chat_of_size, in_pieces};
use crate::harness::{CHAT, FakeFleet, Pending, Proxy, RawHttp, Reply, in_time};

const MIB: usize = 1 << 20;

async fn up_with_8_mib(engines: &FakeFleet) -> Proxy {
    Proxy::start(json!({"replicas": engines.urls(), "max_queued_bytes": 8 * MIB})).await
}

/// Announces a body of 3 MiB, and sends `bytes` of it.
async fn stall(up: &Proxy, path: &str, bytes: usize) -> RawHttp {
    let mut wire = RawHttp::connect(up.client.address).await;
    let length = format!("content-length: {}", 3 * MIB);
    wire.send(RawHttp::post(path, &[&length])).await;
    wire.offer(&chat_of_size(3 * MIB)[..bytes]).await;
    wire
}

#[tokio::test]
async fn stalled_uploads_are_ended_and_starve_no_one() {
    let mut engines = FakeFleet::start(1);
    let up = up_with_8_mib(&engines).await;
    let mut replies = FuturesUnordered::new();
    for _ in 0..10 {
        let mut wire = stall(&up, "/v1/messages", 3 * MIB - 1).await;
        replies.push(async move { wire.reply().await });
        engines.relay(up.client.named("small")).await;
    }
    // One upload may stay while nobody needs its memory. The first two uploads were given memory.
    let mut timed_out = 0;
    for _ in 0..9 {
        let reply = replies.next().await.unwrap();
        match reply.status {
            408 => reply.assert_anthropic_error(408, "invalid_request_error"),
            _ => reply.assert_anthropic_error(429, "rate_limit_error"),
        }
        timed_out += usize::from(reply.status == 408);
    }
    assert!(timed_out > 0);
    let large = up.client.labelled_json(CHAT, chat_of_size(3 * MIB));
    engines.relay(large).await;
}

#[tokio::test]
async fn uploads_that_only_announce_their_length_take_no_room() {
    let mut engines = FakeFleet::start(1);
    let up = up_with_8_mib(&engines).await;
    let mut stalled = Vec::new();
    for _ in 0..20 {
        stalled.push(stall(&up, CHAT, 10).await);
    }
    let large = up.client.labelled_json(CHAT, chat_of_size(7 * MIB));
    engines.relay(large).await;
}

#[tokio::test]
async fn a_body_that_was_sent_counts_until_its_reply_ends() {
    let mut engines = FakeFleet::start(1);
    let up = up_with_8_mib(&engines).await;
    let (client, body) = (&up.client, chat_of_size(5 * MIB));
    let upload = client
        .request(Method::POST, "/v1/audio/transcriptions")
        .header("content-type", "multipart/form-data; boundary=x");
    for first in [client.request(Method::POST, CHAT), upload] {
        let running = engines.run(first.body(body.clone())).await;
        for second in [
            client.labelled_json(CHAT, body.clone()),
            (client.http2()).labelled_json(CHAT, in_pieces(&body, 1 << 16, None)),
        ] {
            let refused = Reply::to(second).await;
            refused.assert_openai_error(429, "queue_bytes_full");
            assert_eq!(refused.json()["details"]["limit"], 8 * MIB);
        }
        engines.relay(client.named("small")).await;
        running.finish().await;
        up.admin.idle().await;
    }
    engines.relay(client.labelled_json(CHAT, body)).await;
    let refusals = "warmpath_refusals_total{reason=\"queue_bytes_full\"}";
    up.admin.metric_becomes(refusals, 4).await;
}

#[tokio::test]
async fn each_copy_that_a_retry_makes_counts() {
    let mut engines = FakeFleet::start(2);
    let up = up_with_8_mib(&engines).await;
    let pending = Pending::send(up.client.labelled_json(CHAT, chat_of_size(3 * MIB)));
    for _ in 0..2 {
        let mut call = engines.next_call().await;
        call.body().await;
        call.answer(StatusCode::TOO_MANY_REQUESTS);
    }
    tokio::select! {
        reply = pending.reply() => reply.assert_openai_error(429, "queue_bytes_full"),
        _ = engines.next_call() => panic!("a third copy was made"),
    }
    up.admin.idle().await;
    let large = up.client.labelled_json(CHAT, chat_of_size(7 * MIB));
    engines.relay(large).await;
}

#[tokio::test]
async fn a_pool_with_no_replica_answers_503_when_its_queue_is_full() {
    let document = json!({"discovery": "api", "models": ["sim"], "max_queued_requests": 1});
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let _waiter = admin.enqueue([client.named("a")]).await;
    let refused = Reply::to(client.named("b")).await;
    refused.assert_openai_error(503, "no_replica");
}

#[tokio::test]
async fn an_upload_that_flows_through_is_ended_like_any_other() {
    let mut engines = FakeFleet::start(1);
    let up = up_with_8_mib(&engines).await;
    let head = RawHttp::post("/v1/audio/transcriptions", &["transfer-encoding: chunked"]);
    let head = head.replace("application/json", "multipart/form-data; boundary=x");
    for (sent, status, code) in [(5, 408, "upload_timeout"), (8, 413, "request_too_large")] {
        let mut wire = RawHttp::connect(up.client.address).await;
        wire.send(format!("{head}{:x}\r\n", 9 * MIB)).await;
        let (body, mut call) = (vec![7; sent * MIB], engines.next_call().await);
        let (_, arrived) = tokio::join!(
            wire.offer(&body),
            in_time("the upload to be cut", call.request.body_mut().collect())
        );
        assert!(arrived.is_err());
        wire.reply().await.assert_openai_error(status, code);
        up.admin.idle().await;
    }
}
