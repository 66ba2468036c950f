//! The headers by which a client could steer an engine, and those that would tell it where one is.

use http::{Method, StatusCode};
use serde_json::json;

use crate::harness::{CHAT, Client, Deployment, FakeFleet, Pending, Proxy, RawHttp, Reply, chat};

const STEERING: [(&str, &str); 13] = [
    ("x-vllm-priority", "-100"),
    ("x-priority", "100"),
    ("priority", "u=0"),
    ("x-data-parallel-rank", "1"),
    ("x-override-rid", "warmpath"),
    ("x-override-priority", "9"),
    ("x-override-bootstrap-host", "elsewhere.test"),
    ("x-sgl-routing-key", "hot"),
    ("x-sgl-decode-url", "http://elsewhere.test"),
    ("x-encoder-hosts-ports", "elsewhere.test:80"),
    ("x-kv-cache-source-host-port", "elsewhere.test:80"),
    ("x-data-parallel-host-port", "elsewhere.test:80"),
    ("x-request-id", "___decode_addr_elsewhere.test:80_1"),
];

/// How many of the steering headers reach an engine. A request may not pose as another in any case.
async fn passing(client: &Client, engines: &mut FakeFleet, model: &str) -> usize {
    let request = client.labelled_json(CHAT, json!({"model": model}).to_string());
    let request = request
        .header("x-vllm-priority", "0")
        .header("x-http-method-override", "DELETE")
        .header("x-original-url", "/sleep");
    let request = STEERING.iter().fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    let (_, arrived) = engines.relay(request).await;
    let has = |name: &str| arrived.headers().contains_key(name);
    assert!(!has("x-http-method-override") && !has("x-original-url"));
    STEERING.iter().filter(|(name, _)| has(name)).count()
}

#[tokio::test]
async fn steering_headers_pass_only_to_a_pool_that_trusts_hints() {
    let mut engines = FakeFleet::start(2);
    let urls = engines.urls();
    let pools = json!([
        {"name": "public", "replicas": [urls[0]]},
        {"name": "inner", "replicas": [{"url": urls[1], "models": ["own"]}], "trust_hints": true},
    ]);
    let up = Proxy::start(json!({"pools": pools})).await;
    assert_eq!(passing(&up.client, &mut engines, "sim").await, 0);
    assert_eq!(
        passing(&up.client, &mut engines, "own").await,
        STEERING.len()
    );

    let harmless = [
        ("x-vllm-priority", "0"),
        ("x-request-id", "req-1"),
        ("x-session-id", "a"),
        ("authorization", "Bearer key"),
    ];
    let request = up.client.labelled_json(CHAT, chat("hello").to_string());
    let request = harmless.iter().fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    let (_, arrived) = engines.relay(request).await;
    for (name, value) in harmless {
        assert_eq!(arrived.headers()[name], value);
    }

    // Envoy refuses a header name that is not text, so the filter never has to read one.
    let mut wire = RawHttp::connect(up.client.address).await;
    wire.send(b"GET /health HTTP/1.1\r\nhost: test\r\nx-\xff: 1\r\n\r\n")
        .await;
    assert_eq!(wire.reply().await.status, 400);
}

#[tokio::test]
async fn steering_headers_do_not_pass_while_observing() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls(), "observe_only": true})).await;
    assert_eq!(passing(&up.client, &mut engines, "sim").await, 0);
}

#[tokio::test]
async fn an_envoy_that_counts_clients_as_internal_takes_no_retries_from_them() {
    let mut engines = FakeFleet::start(1);
    let deployment = Deployment::new().await;
    let mut bootstrap = deployment
        .bootstrap(json!({"replicas": engines.urls()}))
        .await;
    let chain = &mut bootstrap["static_resources"]["listeners"][0]["filter_chains"][0];
    let manager = &mut chain["filters"][0]["typed_config"];
    manager["use_remote_address"] = true.into();
    manager["internal_address_config"] =
        json!({"cidr_ranges": [{"address_prefix": "127.0.0.0", "prefix_len": 8}]});
    let shim = deployment.shim().await;
    let _envoy = deployment.envoy(&bootstrap.to_string()).await;
    shim.admin.ready().await;

    let request = deployment
        .client
        .labelled_json(CHAT, chat("hello").to_string());
    let request = request
        .header("x-envoy-retry-on", "retriable-4xx")
        .header("x-envoy-max-retries", "5");
    let mut reply = tokio::spawn(Reply::to(request));
    engines.next_call().await.answer(StatusCode::CONFLICT);
    tokio::select! {
        reply = &mut reply => assert_eq!(reply.unwrap().status, 409),
        _ = engines.next_call() => panic!("it was sent again"),
    }
}

#[tokio::test]
async fn only_a_websocket_route_takes_an_upgrade() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls()})).await;
    for line in ["GET /health", "POST /v1/completions"] {
        let mut wire = RawHttp::connect(up.client.address).await;
        let upgrade = "connection: upgrade\r\nupgrade: websocket";
        wire.send(format!(
            "{line} HTTP/1.1\r\nhost: test\r\n{upgrade}\r\n\r\n"
        ))
        .await;
        tokio::select! {
            reply = wire.reply() => reply.assert_openai_error(403, "control_route_closed"),
            _ = engines.next_call() => panic!("{line} reached a replica"),
        }
    }
}

#[tokio::test]
async fn no_header_of_a_reply_names_a_replica() {
    let mut engines = FakeFleet::start(2);
    let replica = |url| json!({"url": url, "server_name": "gpu.internal"});
    let up =
        Proxy::start(json!({"replicas": Vec::from_iter(engines.urls().iter().map(replica))})).await;
    let post = RawHttp::post("/v1/completions/", &["content-length: 2"]) + "{}";
    let get = "GET /health/ HTTP/1.1\r\nhost: test\r\n\r\n";
    for (request, is_retried) in [(&*post, false), (&post, true), (get, false)] {
        // The request is written by hand, since a library would follow the redirect.
        let mut wire = RawHttp::connect(up.client.address).await;
        wire.send(request).await;
        if is_retried {
            engines
                .next_call()
                .await
                .answer(StatusCode::TOO_MANY_REQUESTS);
        }
        let call = engines.next_call().await;
        let (host, address) = (call.header("host").unwrap(), engines[call.replica].address);
        let headers = [
            ("location", format!("http://{host}/v1/completions")),
            ("content-location", format!("http://{address}/a")),
            ("alt-svc", format!("h2=\"{address}\"")),
            ("x-sgl-decode-url", format!("http://{address}")),
            (
                "access-control-allow-origin",
                "http://localhost:3000".into(),
            ),
        ];
        call.answer((StatusCode::TEMPORARY_REDIRECT, headers));
        let reply = wire.reply().await;
        assert_eq!(reply.status, 307);
        assert_eq!(reply.headers["location"], "/v1/completions");
        assert_eq!(
            reply.headers["access-control-allow-origin"],
            "http://localhost:3000"
        );
        let headers = format!("{:?}", reply.headers);
        assert!(
            !headers.contains("127.0.0.1") && !headers.contains("gpu."),
            "{headers}"
        );
    }
}

#[tokio::test]
async fn envoys_word_on_a_failed_connection_names_no_replica() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls(), "observe_only": true})).await;
    engines[0].refuse_connections().await;
    let reply = Pending::send(up.client.request(Method::GET, "/health"))
        .reply()
        .await;
    assert_eq!(reply.status, 503);
    // That part of Envoy's message can hold an address, or the names in a certificate.
    let text = reply.text();
    assert!(
        !text.contains("transport failure") && !text.contains("127.0.0.1"),
        "{text}"
    );
}
