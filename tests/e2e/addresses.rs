//! Replicas by IPv6 address, by name, and over https.

use std::net::Ipv6Addr;

use serde_json::json;
use warmpath_fleet::{Fault, Fleet, ReplicaConfig};

use crate::harness::{Authority, CHAT, FakeFleet, Proxy, Scratch, chat, eventually, quick};

#[tokio::test]
async fn replicas_are_reached_by_ipv6_address_and_by_name() {
    let on_ipv6 = ReplicaConfig {
        addr: (Ipv6Addr::LOCALHOST, 0).into(),
        ..quick()
    };
    let fleet = Fleet::start_each([on_ipv6, quick(), quick()]).await;
    let fleet = fleet.expect("this test needs IPv6 on loopback");
    let replicas = [
        format!("http://[0:0::1]:{}", fleet[0].addr().port()),
        format!("http://LocalHost:{}/v1/", fleet[1].addr().port()),
        fleet[2].url(),
    ];
    let up = Proxy::start(json!({"replicas": replicas, "policy": "least-request"})).await;
    // If Envoy did not recognise a chosen host, it would silently send the request elsewhere.
    let mut held = Vec::new();
    for replica in 0..3 {
        fleet[replica].set_fault(Fault::Hang);
    }
    for replica in [0, 1, 2, 0, 1, 2] {
        let received = fleet[replica].stats().received;
        held.push(up.client.begin(&chat("hello")));
        eventually("the request at its replica", async || {
            fleet[replica].stats().received > received
        })
        .await;
    }
    up.admin.metric_becomes("warmpath_requests_total", 6).await;
    up.admin.metric_becomes("warmpath_reentries_total", 0).await;
}

#[tokio::test]
async fn https_replicas_get_their_own_name_beside_plain_ones() {
    let authority = Authority::new("trusted");
    let mut engines = FakeFleet::start(1);
    engines.add(authority.server("localhost"));
    engines.add(authority.server("127.0.0.1"));
    let [plain, named, numbered] = [0, 1, 2].map(|replica| engines[replica].address.port());
    let scratch = Scratch::new();
    let up = Proxy::start(json!({
        "replicas": [
            format!("http://localhost:{plain}"),
            format!("https://localhost:{named}"),
            format!("https://127.0.0.1:{numbered}"),
        ],
        "ca_file": scratch.write("ca.pem", authority.0.pem()),
        "policy": "round-robin",
    }))
    .await;
    up.admin.column_becomes("reachable", [true; 3]).await;

    let expected = [
        (format!("localhost:{plain}"), None),
        ("localhost".into(), Some("localhost")),
        (format!("127.0.0.1:{numbered}"), None),
    ];
    for (replica, (host, server_name)) in expected.into_iter().enumerate() {
        let reply = up.client.begin(&chat("hello"));
        let call = engines.next_call().await;
        assert_eq!(call.replica, replica);
        assert_eq!(call.request.headers()["host"], host);
        assert_eq!(call.server_name.as_deref(), server_name);
        call.answer("done");
        assert_eq!(reply.await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_wrong_certificate_is_not_trusted() {
    let authority = Authority::new("trusted");
    let mut engines = FakeFleet::start(1);
    engines.add(Authority::new("unknown").server("localhost"));
    engines.add(authority.server("other.test"));
    engines.add(authority.server("127.0.0.2"));
    // Only these replicas serve `private`, so they are tried although the shim cannot reach them.
    let doubtful = |replica: usize, host| {
        let url = format!("https://{host}:{}", engines[replica].address.port());
        json!({"url": url, "models": ["private"]})
    };
    let scratch = Scratch::new();
    let up = Proxy::start(json!({
        "replicas": [
            engines.urls()[0],
            doubtful(1, "localhost"),
            doubtful(2, "localhost"),
            doubtful(3, "127.0.0.1"),
        ],
        "ca_file": scratch.write("ca.pem", authority.0.pem()),
    }))
    .await;
    up.admin
        .column_becomes("reachable", [true, false, false, false])
        .await;
    let state = up.admin.state().await;
    for replica in 1..4 {
        let problem = state["pools"][0]["replicas"][replica]["problem"].to_string();
        assert!(problem.contains("certificate"), "{problem}");
    }

    let reply = up.client.post(CHAT, &json!({"model": "private"})).await;
    reply.assert_openai_error(503, "no_replica");
    up.admin.metric_becomes("warmpath_reentries_total", 3).await;
    engines.assert_no_call();
}
