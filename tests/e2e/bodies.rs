//! Bodies that the filter reads arrive unchanged, however they were sent.

mod compressed;
pub mod fields;
mod memory;
mod protocol;

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body_util::StreamBody;
use hyper::body::Frame;
use reqwest::Body;
use serde_json::json;

use crate::harness::{CHAT, FakeFleet, Proxy, RawHttp, Reply, chat, eventually, text};

const LIMIT: usize = 32 << 20;

/// A body of no announced length.
fn in_pieces(body: &[u8], size: usize, trailers: Option<HeaderMap>) -> Body {
    let pieces = body.chunks(size).map(Bytes::copy_from_slice);
    let frames = pieces.map(Frame::data).chain(trailers.map(Frame::trailers));
    let frames: Vec<_> = frames.map(Ok::<_, Infallible>).collect();
    Body::wrap(StreamBody::new(futures::stream::iter(frames)))
}

fn chat_of_size(bytes: usize) -> Bytes {
    let empty = chat("@").to_string();
    let padding = "a".repeat(bytes + 1 - empty.len());
    empty.replace('@', &padding).into()
}

#[tokio::test]
async fn a_body_is_read_and_forwarded_byte_for_byte_however_it_arrives() {
    let mut engines = FakeFleet::start(4);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    // Nothing that re-serialises JSON would keep this spelling.
    let body = format!(
        "\u{feff} {{\"z\":1.50e0,\r\n\t\"model\" : \"s\\u0069m\", \"z\": 1e400, \"messages\":\
         [{{\"content\":\"é\\/\\ud83d\\ude00{}\",\"role\":\"user\"}}]}} \n",
        text(0, 500)
    );
    let (home, arrived) = engines
        .relay(up.client.labelled_json(CHAT, body.clone()))
        .await;
    assert_eq!(arrived.body(), &body);
    assert_eq!(arrived.headers()["content-length"], body.len().to_string());

    // A request reaches the first one's replica only if its prefix was read.
    let http2 = up.client.http2();
    let trailers = HeaderMap::from_iter([(http::header::ETAG, HeaderValue::from(1))]);
    let requests = [
        up.client
            .labelled_json(CHAT, in_pieces(body.as_bytes(), 7, None)),
        http2.labelled_json(CHAT, body.clone()),
        http2.labelled_json(CHAT, in_pieces(body.as_bytes(), 13, None)),
        http2.labelled_json(CHAT, in_pieces(body.as_bytes(), 1000, Some(trailers))),
        up.client
            .request(http::Method::POST, CHAT)
            .body(body.clone()),
    ];
    for (case, request) in requests.into_iter().enumerate() {
        let (replica, arrived) = engines.relay(request).await;
        assert_eq!(
            (replica, &arrived.body()[..]),
            (home, body.as_bytes()),
            "{case}"
        );
    }

    let mut wire = RawHttp::connect(up.client.address).await;
    for expects_continue in [false, true] {
        let mut headers = vec!["transfer-encoding: chunked"];
        headers.extend(expects_continue.then_some("expect: 100-continue"));
        wire.send(RawHttp::post(CHAT, &headers)).await;
        if expects_continue {
            assert_eq!(wire.reply().await.status, 100);
        }
        for byte in body.as_bytes().chunks(1).chain([&[][..]]) {
            wire.send_chunk(byte).await;
        }
        let mut call = engines.next_call().await;
        assert_eq!(
            (call.replica, call.body().await),
            (home, body.clone().into())
        );
        call.answer("done");
        assert_eq!(wire.reply().await.status, 200);
    }
    up.admin.idle().await;
}

#[tokio::test]
async fn what_cannot_be_understood_is_left_for_the_engine_to_judge() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    let bodies: [&[u8]; 11] = [
        b"",
        b"hello",
        b"\xff\xfe\x00\x01",
        b"[1, 2]",
        b"null",
        br#"{"model": "sim", "messages": [{"content": "cut off"#,
        br#"{"model": "sim", "messages": 7, "prompt": {"a": 1}, "input": true, "text": 1.5}"#,
        br#"{"model": "sim", "messages": [null, 1, {"content": 2}], "prompt": [1, "a", [-3]]}"#,
        br#"{"model": ["sim"], "stream": "yes", "max_tokens": -1, "prompt": [1e99]}"#,
        br#"{"model": "", "max_tokens": 99999999999999999999999, "prompt": [], "messages": []}"#,
        b"{\"model\": \"sim\", \"prompt\": \"\xc3\x28 \\ud800\"}",
    ];
    for path in [
        CHAT,
        "/v1/completions",
        "/v1/responses",
        "/generate",
        "/v1/rerank",
    ] {
        for body in bodies {
            let request = up.client.labelled_json(path, body.to_vec());
            assert!(engines.relay(request).await.1.body() == body, "{path}");
        }
    }
    let empty_stream = up
        .client
        .http2()
        .labelled_json(CHAT, in_pieces(b"", 1, None));
    assert!(engines.relay(empty_stream).await.1.body().is_empty());

    let latin = HeaderValue::from_bytes(b"caf\xe9\xff").unwrap();
    for name in ["content-type", "anthropic-version", "x-user"] {
        let request = up.client.request(http::Method::POST, CHAT);
        let (_, arrived) = engines.relay(request.header(name, &latin).body("{}")).await;
        assert_eq!(arrived.headers()[name], latin);
    }
    engines
        .relay(up.client.labelled_json("/v1/completions?%ff%zz", "{}"))
        .await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_body_at_the_limit_passes_also_through_re_entry() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "round-robin"})).await;
    engines[0].refuse_connections().await;
    let body = chat_of_size(LIMIT);
    let requests = [
        up.client.labelled_json(CHAT, body.clone()),
        up.client
            .labelled_json(CHAT, in_pieces(&body, 1 << 20, None)),
        up.client.http2().labelled_json(CHAT, body.clone()),
    ];
    for request in requests {
        let (replica, arrived) = engines.relay(request).await;
        assert!(replica == 1 && *arrived.body() == body);
    }
    eventually("a re-entry to be counted", async || {
        up.admin.metric("warmpath_reentries_total").await > 0
    })
    .await;
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_before_it_ends() {
    let engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    let body = chat_of_size(LIMIT + 1);
    for path in [CHAT, "/v1/messages"] {
        let mut announced = RawHttp::connect(up.client.address).await;
        let length = format!("content-length: {}", body.len());
        announced.send(RawHttp::post(path, &[&length])).await;

        let mut chunked = RawHttp::connect(up.client.address).await;
        chunked
            .send(RawHttp::post(path, &["transfer-encoding: chunked"]))
            .await;
        chunked.send_chunk(&body).await;

        // Most clients read nothing until they have sent everything.
        let mut sends_first = RawHttp::connect(up.client.address).await;
        sends_first.send(RawHttp::post(path, &[&length])).await;
        sends_first.offer(&body).await;

        let http2 = up.client.http2();
        let replies = [
            announced.reply().await,
            chunked.reply().await,
            sends_first.reply().await,
            Reply::to(http2.labelled_json(path, in_pieces(&body, 1 << 20, None))).await,
        ];
        for reply in replies {
            match path {
                CHAT => reply.assert_openai_error(413, "request_too_large"),
                _ => reply.assert_anthropic_error(413, "request_too_large"),
            }
        }
    }
    engines.assert_no_call();
}
