//! Warmpath as an endpoint picker, behind a real Envoy's ext_proc filter.

mod grpc;
mod operation;

use http::{Method, StatusCode};
use serde_json::{Value, json};
use warmpath_fleet::{Fleet, Nixl, ReplicaConfig};

use crate::harness::{
    CHAT, FakeFleet, Gateway, Parts, Pending, Picker, Reply, chat, endless_chat, eventually, quick,
    quick_fleet, served_by, text,
};

const DESTINATION: &str = "x-gateway-destination-endpoint";
const MODES: [&str; 2] = ["FULL_DUPLEX_STREAMED", "BUFFERED"];
const TOKEN: &str = "data: {\"choices\": [{\"delta\": {\"content\": \"a\"}}]}\n\n";

async fn with_modes(picker: &Picker, request: &str, reply: &str) -> Gateway {
    let set = |Parts { ext_proc, .. }: Parts| {
        ext_proc["processing_mode"]["request_body_mode"] = request.into();
        ext_proc["processing_mode"]["response_body_mode"] = reply.into();
    };
    picker.gateway_with(set).await
}

/// As Istio does: the cluster has its own `hosts`, follows the metadata, and reports who served.
fn follow_metadata(parts: &mut Parts, hosts: &[std::net::SocketAddr]) {
    let namespaces = json!({"untyped": ["envoy.lb", "envoy.lb.subset_hint"]});
    parts.ext_proc["metadata_options"] =
        json!({"forwarding_namespaces": namespaces, "receiving_namespaces": namespaces});
    parts.route["retry_policy"] = json!({"retry_on": "connect-failure", "num_retries": 2});
    let key = |name: &str| json!({"key": "envoy.lb", "path": [{"key": name}]});
    let policy = |name: &str, kind: &str, mut config: Value| {
        config["@type"] = format!(
            "type.googleapis.com/envoy.extensions.load_balancing_policies.{name}.v3.{kind}"
        )
        .into();
        json!({"policies": [{"typed_extension_config": {"name": name, "typed_config": config}}]})
    };
    let endpoints = Vec::from_iter(hosts.iter().map(|host| {
        let socket = json!({"address": host.ip(), "port_value": host.port()});
        json!({"endpoint": {"address": {"socket_address": socket}}})
    }));
    *parts.replicas = json!({
        "name": "replicas",
        "load_assignment": {"cluster_name": "replicas", "endpoints": [{"lb_endpoints": endpoints}]},
        "load_balancing_policy": policy("override_host", "OverrideHost", json!({
            "override_host_sources": [{"metadata": key(DESTINATION)}],
            "selected_host_key": key("x-gateway-destination-endpoint-served"),
            "fallback_policy": policy("round_robin", "RoundRobin", json!({})),
        })),
    });
}

#[tokio::test]
async fn a_prompt_returns_to_its_replica_in_every_body_mode() {
    let fleet = quick_fleet(4).await;
    let picker = Picker::start(json!({"replicas": fleet.urls(), "policy": "prefix-aware"})).await;
    let modes = [
        (MODES[0], MODES[0]),
        (MODES[1], MODES[1]),
        (MODES[1], "NONE"),
    ];
    for (seed, (request, reply)) in modes.into_iter().enumerate() {
        let Gateway { client, .. } = &with_modes(&picker, request, reply).await;
        let mut body = chat(&text(seed, 3000));
        let first = client.post(CHAT, &body).await.replica();
        body["stream"] = true.into();
        for _ in 0..5 {
            picker.admin.idle().await;
            let again = client.post(CHAT, &body).await;
            assert_eq!(again.replica(), first, "{request}, {reply}");
            assert!(again.text().ends_with("[DONE]\n\n"), "{again:?}");
        }
    }
    picker.admin.idle().await;
}

#[tokio::test]
async fn the_engine_gets_a_long_body_whole_and_only_what_a_client_may_send() {
    let mut fleet = FakeFleet::start(1);
    let elsewhere = FakeFleet::start(1);
    let picker = Picker::start(json!({"replicas": fleet.urls()})).await;
    for mode in MODES {
        let Gateway { client, .. } = &with_modes(&picker, mode, mode).await;
        let plain = chat(&text(1, 1_000_000));
        let (_, arrived) = fleet
            .relay(client.labelled_json(CHAT, plain.to_string()))
            .await;
        assert!(*arrived.body() == plain.to_string(), "{mode}");

        let mut steering = chat("hello");
        steering["rid"] = "warmpath".into();
        let request = client.labelled_json(CHAT, steering.to_string());
        let request = request
            .header(DESTINATION, elsewhere[0].address.to_string())
            .header("x-vllm-priority", "-5");
        let (_, arrived) = fleet.relay(request).await;
        let body: Value = serde_json::from_slice(arrived.body()).unwrap();
        assert_eq!(body, chat("hello"), "{mode}");
        // Envoy sends a streamed body in chunks.
        let length = (mode == "BUFFERED").then(|| arrived.body().len().into());
        assert_eq!(
            arrived.headers().get("content-length"),
            length.as_ref(),
            "{mode}"
        );
        for name in ["x-vllm-priority", "x-warmpath-attempt"] {
            assert!(!arrived.headers().contains_key(name), "{mode}: {name}");
        }

        let health = client.request(Method::GET, "/health");
        let health = health.header(DESTINATION, elsewhere[0].address.to_string());
        fleet.relay(health).await;
        let closed = client.post("/flush_cache", &json!({})).await;
        assert_eq!(closed.status, 403, "{mode}: {closed:?}");
        let unknown = client.post(CHAT, &json!({"model": "other"})).await;
        unknown.assert_openai_error(404, "model_not_found");
    }
    elsewhere.assert_no_call();
    picker.admin.idle().await;
}

#[tokio::test]
async fn tokens_pass_one_by_one_and_a_client_that_leaves_ends_its_booking() {
    let mut fleet = FakeFleet::start(1);
    let picker = Picker::start(json!({"replicas": fleet.urls()})).await;
    let gateway = picker.gateway().await;
    let begun = gateway.client.begin(&endless_chat("hello"));
    let mut call = fleet.next_call().await;
    call.body().await;
    let engine = call.stream();
    engine.send(TOKEN);
    let mut reply = begun.await.unwrap();
    for _ in 0..3 {
        assert_eq!(reply.chunk().await.unwrap().unwrap(), TOKEN);
        engine.send(TOKEN);
    }
    picker.admin.column_becomes("load/requests", [1]).await;
    drop(reply);
    picker.admin.idle().await;
    eventually("the engine's stream to close", async || {
        !engine.try_send(TOKEN)
    })
    .await;
}

#[tokio::test]
async fn requests_wait_in_order_and_are_refused_when_the_queue_is_full() {
    let mut fleet = FakeFleet::start(1);
    let picker = Picker::start(fleet.one_at_a_time(json!({"max_queued_requests": 3}))).await;
    for mode in MODES {
        let Gateway { client, .. } = &with_modes(&picker, mode, mode).await;
        let running = fleet.run(client.named("running")).await;
        let names = ["first", "leaves", "second"];
        let mut line = picker.admin.enqueue(names.map(|it| client.named(it))).await;
        let refused = Reply::to(client.named("refused")).await;
        assert_eq!(refused.status, 429, "{mode}: {refused:?}");
        assert!(refused.headers.contains_key("retry-after"));
        line.remove(1);
        picker.admin.waiting_becomes(2).await;
        running.finish().await;
        assert_eq!(fleet.answer_all(line).await, ["first", "second"], "{mode}");
        picker.admin.idle().await;
    }
}

#[tokio::test]
async fn a_failure_inside_a_200_becomes_an_error_that_clients_retry() {
    let mut fleet = FakeFleet::start(2);
    let picker = Picker::start(json!({"replicas": fleet.urls()})).await;
    let Gateway { client, .. } = &picker.gateway().await;
    let pending = Pending::send(client.labelled_json(CHAT, endless_chat("hi").to_string()));
    let mut call = fleet.next_call().await;
    call.body().await;
    let engine = call.stream();
    engine.send("data: {\"error\": {\"message\": \"dead\", \"code\": 500}}\n\n");
    let reply = pending.reply().await;
    reply.assert_anthropic_error(503, "api_error");

    let mut running = fleet.run(client.named("whole")).await;
    let aborted = json!({"choices": [{"message": {"content": "Hel"}, "finish_reason": "abort"}]});
    (running.call).answer((StatusCode::OK, axum::Json(aborted)));
    let reply = running.client.reply().await;
    assert_eq!(reply.status, 502, "{reply:?}");
    assert!(!reply.headers.contains_key("x-warmpath-retry"));

    running = fleet.run(client.named("next")).await;
    running.finish().await;
    picker.admin.idle().await;
}

#[tokio::test]
async fn a_gateway_retries_down_the_list_and_the_booking_follows() {
    let mut fleet = FakeFleet::start(2);
    let document = json!({"replicas": fleet.urls(), "picker": {"fallbacks": 1}, "policy": "round-robin", "poll_interval": "1m"});
    let picker = Picker::start(document).await;
    picker.admin.serves(&fleet.urls()).await;
    let hosts = [fleet[0].address, fleet[1].address];
    let like_istio = |mut parts: Parts| follow_metadata(&mut parts, &hosts);
    let Gateway { client, .. } = &picker.gateway_with(like_istio).await;
    fleet[0].refuse_connections().await;
    // Round robin chooses the closed port for one of them.
    let (mut streams, mut lists) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        let begun = client.begin(&endless_chat("hello"));
        let mut call = fleet.next_call().await;
        call.body().await;
        lists.push(call.header(DESTINATION).unwrap().to_owned());
        let engine = call.stream();
        engine.send(TOKEN);
        streams.push((engine, begun.await.unwrap()));
    }
    assert!(
        lists.contains(&format!("{},{}", hosts[0], hosts[1])),
        "{lists:?}"
    );
    picker.admin.column_becomes("load/requests", [0, 2]).await;
    drop(streams);
    picker.admin.idle().await;
}

#[tokio::test]
async fn only_the_subset_is_picked_from() {
    let fleet = quick_fleet(3).await;
    let picker = Picker::start(json!({"replicas": fleet.urls()})).await;
    picker.admin.serves(&fleet.urls()).await;
    let hosts = [0, 1, 2].map(|index| fleet[index].addr());
    let cases = [
        (json!([hosts[2]]), Some(2)),
        (json!(format!("10.0.0.1:80, {}", hosts[1])), Some(1)),
        (json!([]), None),
        (json!(["10.0.0.1:80"]), None),
    ];
    for (subset, replica) in cases {
        let hint = json!({"name": "subset", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config",
            "metadata": [{
                "metadata_namespace": "envoy.lb.subset_hint",
                "value": {"x-gateway-destination-endpoint-subset": subset},
            }],
        }});
        let gateway = picker.gateway_with(|mut parts| {
            follow_metadata(&mut parts, &hosts);
            parts.filters.push(hint);
        });
        let gateway = gateway.await;
        for seed in 0..4 {
            let reply = gateway.client.post(CHAT, &chat(&text(seed, 50))).await;
            let served = (reply.status != 503).then(|| served_by(&reply.headers));
            assert_eq!(served, replica, "{subset}: {reply:?}");
        }
    }
}

#[tokio::test]
async fn the_picker_itself_calls_engines_to_check_a_key_and_to_prefill() {
    let config = ReplicaConfig {
        nixl: Some(Nixl::default()),
        api_key: Some("right".into()),
        ..quick()
    };
    let fleet = Fleet::start(2, config).await.unwrap();
    let (urls, scratch) = (fleet.urls(), crate::harness::Scratch::new());
    let picker = Picker::start(json!({
        "replicas": [{"url": urls[0], "role": "prefill"}, {"url": urls[1], "role": "decode"}],
        "api_key": {"file": scratch.write("key", "right")},
        "non_cached_tokens": 1000,
    }))
    .await;
    picker.admin.serves(&urls).await;
    for (count, mode) in (1..).zip(MODES) {
        let Gateway { client, .. } = &with_modes(&picker, mode, mode).await;
        let models = |key| Reply::to(client.request(Method::GET, "/v1/models").bearer_auth(key));
        assert_eq!(models("right").await.json()["data"][0]["id"], "sim");
        assert_eq!(models("wrong").await.status, 401);
        let body = chat(&text(count as usize, 2000)).to_string();
        let reply = Reply::to(client.labelled_json(CHAT, body).bearer_auth("right")).await;
        assert_eq!((reply.replica(), fleet[0].stats().completed), (1, count));
    }
    picker.admin.idle().await;
}

#[tokio::test]
async fn a_mode_that_hides_the_request_is_refused_by_name() {
    let fleet = FakeFleet::start(1);
    let picker = Picker::start(json!({"replicas": fleet.urls()})).await;
    for (request, reply, key) in [
        ("NONE", "NONE", "request_body_mode"),
        ("STREAMED", "NONE", "request_body_mode"),
        ("BUFFERED", "STREAMED", "response_body_mode"),
    ] {
        let gateway = with_modes(&picker, request, reply).await;
        let reply = gateway.client.post(CHAT, &chat("hello")).await;
        reply.assert_anthropic_error(500, "api_error");
        assert!(reply.text().contains(key), "{reply:?}");
    }
    fleet.assert_no_call();
}
