//! What a client cannot do, and how it is told.

use http::{Method, StatusCode};
use serde_json::json;

use crate::harness::{CHAT, FakeFleet, Proxy, RawHttp, Reply, chat};

#[tokio::test]
async fn control_routes_are_closed_unless_allowed() {
    let mut engines = FakeFleet::start(1);
    let document = json!({"replicas": engines.urls(), "allow_control_routes": ["/flush_cache"]});
    let up = Proxy::start(document).await;
    for target in [
        "/sleep",
        "/sleep?level=2",
        "/sleep/",
        "//sleep",
        "/%73leep",
        "/team%2Fsleep",
        "/team/v1/load_lora_adapter",
        "/v1/models/../../pause",
        "/reset_prefix_cache",
        "/update_weights_from_disk",
        "/reset_prefix_cache%0A",
        "/checkpoint/prepare",
        "/invocations",
        "/api/delete",
        "/server_info",
        "/cors-proxy/v1/completions",
        "/metrics/v1/models",
        "http://test/sleep",
    ] {
        for method in ["POST", "GET"] {
            let mut wire = RawHttp::connect(up.client.address).await;
            wire.send(format!("{method} {target} HTTP/1.1\r\nhost: test\r\n\r\n"))
                .await;
            wire.reply()
                .await
                .assert_openai_error(403, "control_route_closed");
        }
    }
    let from_anthropic = up.client.labelled_json("/sleep", "{}");
    let reply = Reply::to(from_anthropic.header("anthropic-version", "2023-06-01")).await;
    reply.assert_anthropic_error(403, "permission_error");
    engines.assert_no_call();

    for target in ["/flush_cache", "/team/flush_cache"] {
        engines.relay(up.client.request(Method::POST, target)).await;
    }
    up.client
        .get("/v1/models/sleep")
        .await
        .assert_openai_error(404, "model_not_found");
}

#[tokio::test]
async fn a_clients_routing_headers_have_no_effect() {
    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "round-robin"})).await;
    let request = || up.client.labelled_json(CHAT, chat("hello").to_string());
    let first = engines[0].address.to_string();
    for (name, value) in [
        ("x-gateway-destination-endpoint", &*first),
        ("x-envoy-original-dst-host", &*first),
        ("x-warmpath-attempt", "1.1.2.0.0"),
    ] {
        for turn in 0..4 {
            let twice = request().header(name, value).header(name, value);
            let request = if turn < 2 {
                request().header(name, value)
            } else {
                twice
            };
            assert_eq!(engines.relay(request).await.0, turn % 2, "{name}");
        }
    }

    let asks_for_retries = request()
        .header("x-envoy-retry-on", "5xx")
        .header("x-envoy-max-retries", "5")
        .header("x-envoy-upstream-rq-timeout-ms", "1")
        .header("x-envoy-internal", "true")
        .header("x-forwarded-for", "127.0.0.1");
    let reply = tokio::spawn(Reply::to(asks_for_retries));
    let call = engines.next_call().await;
    up.admin.column_becomes("load/requests", [1, 0]).await;
    call.answer(StatusCode::INTERNAL_SERVER_ERROR);
    assert_eq!(reply.await.unwrap().status, 500);
    engines.assert_no_call();
    up.admin.metric_becomes("warmpath_reentries_total", 0).await;
}

#[tokio::test]
async fn envoys_own_errors_are_json_and_an_engines_pass_untouched() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    for status in [400, 404, 413, 500, 502] {
        let reply = up.client.begin(&chat("hello"));
        let status = StatusCode::from_u16(status).unwrap();
        engines
            .next_call()
            .await
            .answer((status, [("retry-after", "7")], "the engine's %WORDS%"));
        let reply = Reply::read(reply.await.unwrap()).await;
        assert_eq!(
            (reply.status, &*reply.text()),
            (status.as_u16(), "the engine's %WORDS%")
        );
        assert_eq!(reply.headers["content-type"], "text/plain; charset=utf-8");
        assert_eq!(reply.headers["retry-after"], "7");
    }

    let reply = up.client.begin(&chat("hello"));
    drop(engines.next_call().await);
    let reply = Reply::read(reply.await.unwrap()).await;
    reply.assert_openai_error(503, "UpstreamConnectionTermination");
    reply.assert_anthropic_error(503, "api_error");

    let huge = format!("x-huge: {}", "a".repeat(129 << 10));
    for (request, status) in [
        (RawHttp::post(CHAT, &["content-length: many"]), 400),
        (RawHttp::post(CHAT, &[&huge]), 431),
        (
            RawHttp::post(CHAT, &["connection: upgrade", "upgrade: webtransport"]),
            403,
        ),
        ("GET /v1/models HTTP/1.1\r\n\r\n".into(), 400),
    ] {
        let mut wire = RawHttp::connect(up.client.address).await;
        wire.send(request).await;
        wire.reply()
            .await
            .assert_anthropic_error(status, "api_error");
    }
}
