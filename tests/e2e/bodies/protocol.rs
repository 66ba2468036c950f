//! Warmpath accepts every form of HTTP that an engine accepts.

use http::StatusCode;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{CHAT, FakeFleet, Proxy, RawHttp, chat, endless_chat, in_time};

#[tokio::test]
async fn each_way_of_asking_is_served_also_through_re_entry() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    let body = chat("hello").to_string();
    let length = format!("content-length: {}", body.len());
    let with = |headers: &str| RawHttp::post(CHAT, &[&length, headers]) + &body;
    let old = |headers| with(headers).replace("HTTP/1.1", "HTTP/1.0");
    let many = Vec::from_iter((0..995).map(|number| format!("x-{number}: 1")));
    let chunked = RawHttp::post(CHAT, &["transfer-encoding: chunked", "trailer: x-sum"]);
    let requests = [
        // nginx's `proxy_pass`, and ApacheBench.
        old("connection: close"),
        old("connection: keep-alive").replace("host: test\r\n", ""),
        // Java's own client, and Apache's.
        with("connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA"),
        with("connection: Upgrade\r\nupgrade: TLS/1.2"),
        with(&format!("cookie: {}", "a".repeat(127 << 10))),
        with(&many.join("\r\n")),
        with("session_id: 1"),
        with("accept: */*").replace(CHAT, &format!("http://test{CHAT}")),
        with("accept: */*").replace("\r\n", "\n"),
        format!(
            "{chunked}{:x};a=b\r\n{body}\r\n0\r\nx-sum: 1\r\n\r\n",
            body.len()
        ),
    ];
    for (case, request) in requests.into_iter().enumerate() {
        let mut wire = RawHttp::connect(up.client.address).await;
        wire.send(request).await;
        let serve = async {
            for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::OK] {
                let mut call = engines.next_call().await;
                assert_eq!(call.body().await, body, "{case}");
                assert_eq!(call.request.uri(), CHAT, "{case}");
                assert_eq!(call.header("upgrade"), None, "{case}");
                call.answer((status, "done"));
            }
            std::future::pending().await
        };
        let reply = tokio::select! {
            reply = wire.reply() => reply,
            never = serve => never,
        };
        assert_eq!(reply.status, 200, "{case}");
    }
}

#[tokio::test]
async fn a_stream_to_an_http_10_client_flows_unchunked_and_ends_with_the_connection() {
    const EVENT: &str = "data: {\"choices\": [{\"delta\": {\"content\": \"a\"}}]}\n\n";
    const DONE: &str = "data: [DONE]\n\n";
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    let body = endless_chat("hello").to_string();
    let head = RawHttp::post(CHAT, &[&format!("content-length: {}", body.len())]);
    let request = head.replace("HTTP/1.1", "HTTP/1.0") + &body;
    let mut socket = TcpStream::connect(up.client.address).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();

    let stream = engines.next_call().await.stream();
    stream.send(EVENT);
    let mut seen = Vec::new();
    while !seen.ends_with(EVENT.as_bytes()) {
        seen.push(in_time("the first event", socket.read_u8()).await.unwrap());
    }
    stream.send(DONE);
    drop(stream);
    let end = in_time("the end", socket.read_to_end(&mut seen));
    end.await.unwrap();
    let seen = String::from_utf8(seen).unwrap();
    let (head, events) = seen.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.0 200"), "{head}");
    assert_eq!(events, [EVENT, DONE].concat());
}

#[tokio::test]
async fn an_upload_that_is_released_midway_arrives_as_it_was_sent() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(engines.one_at_a_time(json!({}))).await;
    let first = engines.run(up.client.named("first")).await;
    let pieces = [b"1", b"2", b"3"].map(|byte| byte.repeat(100_000));
    let head = RawHttp::post("/v1/audio/transcriptions", &["content-length: 300000"]);
    let head = head.replace("application/json", "multipart/form-data; boundary=b");
    let mut wire = RawHttp::connect(up.client.address).await;
    wire.send([head.as_bytes(), &pieces[0]].concat()).await;
    up.admin.waiting_becomes(1).await;
    first.finish().await;
    up.admin.waiting_becomes(0).await;
    wire.send(pieces[1..].concat()).await;
    let mut call = engines.next_call().await;
    assert!(call.body().await == pieces.concat());
    call.answer("done");
    assert_eq!(wire.reply().await.status, 200);
}
