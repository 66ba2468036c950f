//! The picker's health service, certificate, reloads and end.

use std::net::SocketAddr;
use std::sync::Arc;

use http::uri::PathAndQuery;
use rustix::process::Signal;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

use super::grpc::connect;
use crate::harness::{
    ANY_PORT, Authority, FakeFleet, Gateway, Picker, Scratch, eventually, quick_fleet,
};

const SERVING: Result<i32, Code> = Ok(1);
const NOT_SERVING: Result<i32, Code> = Ok(2);
const READINESS: [&str; 3] = [
    "readiness",
    "envoy.service.ext_proc.v3.ExternalProcessor",
    "",
];

/// Each of the health service's messages is one field with the tag 1, as protobuf's wrappers are.
async fn health(address: SocketAddr, service: &str) -> Result<i32, Code> {
    let path = PathAndQuery::from_static("/grpc.health.v1.Health/Check");
    let (mut client, request) = (connect(address).await, Request::new(service.to_owned()));
    let answer = client.unary(request, path, ProstCodec::default()).await;
    answer
        .map(|answer| answer.into_inner())
        .map_err(|status| status.code())
}

#[expect(deprecated, reason = "ring is the one provider")]
async fn is_trusted_by(authority: &Authority, address: SocketAddr) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(authority.0.der().clone()).unwrap();
    let config = ClientConfig::builder()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let (name, socket) = ("picker".try_into(), TcpStream::connect(address).await);
    let connector = TlsConnector::from(Arc::new(config));
    connector
        .connect(name.unwrap(), socket.unwrap())
        .await
        .is_ok()
}

#[tokio::test]
async fn a_stopping_picker_is_alive_but_not_ready_and_finishes_its_requests() {
    let mut fleet = FakeFleet::start(1);
    let mut picker = Picker::start(fleet.one_at_a_time(json!({}))).await;
    for service in READINESS {
        assert_eq!(health(picker.health, service).await, SERVING);
    }
    assert_eq!(health(picker.health, "other").await, Err(Code::NotFound));

    let Gateway { client, .. } = &picker.gateway().await;
    let running = fleet.run(client.named("running")).await;
    let line = picker.admin.enqueue([client.named("waiting")]).await;
    picker.process.signal(Signal::TERM);
    for service in READINESS {
        eventually("not to be ready", async || {
            health(picker.health, service).await == NOT_SERVING
        })
        .await;
    }
    assert_eq!(health(picker.health, "liveness").await, SERVING);
    running.finish().await;
    assert_eq!(fleet.answer_all(line).await, ["waiting"]);
    assert_eq!(picker.process.exit().await.code, Some(0));
}

#[tokio::test]
async fn a_pool_without_replicas_is_ready_so_that_its_requests_can_wait() {
    let document = json!({"discovery": "api", "models": ["sim"]});
    let picker = Picker::start_with(document, &["--no-tls"]).await;
    assert_eq!(health(picker.address, "readiness").await, SERVING);
}

#[tokio::test]
async fn an_edit_applies_to_new_requests_and_the_old_ones_finish() {
    let (mut old, new) = (FakeFleet::start(1), quick_fleet(1).await);
    let picker = Picker::start(json!({"replicas": old.urls()})).await;
    let Gateway { client, .. } = &picker.gateway().await;
    let running = old.run(client.named("running")).await;

    picker.edit(json!({"replicas": new.urls(), "picker": {"fallbacks": 3}}));
    let is_named = |state: &serde_json::Value| state["problems"].to_string().contains("fallbacks");
    picker.admin.state_shows("the mistake", is_named).await;
    picker.edit(json!({"replicas": new.urls()}));
    picker.admin.serves(&new.urls()).await;
    running.finish().await;
    let filters = |state: &serde_json::Value| state["filters"] == 2;
    picker.admin.state_shows("no old worker", filters).await;
    client.reaches(&[0]).await;
    picker.admin.idle().await;
}

#[tokio::test]
async fn a_certificate_is_read_however_it_was_saved_and_again_when_it_changes() {
    let (fleet, scratch) = (quick_fleet(1).await, Scratch::new());
    let [first, second] = ["first", "second"].map(Authority::new);
    let save = |authority: &Authority| {
        let (certificate, key) = authority.issue("picker");
        let on_windows = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        [
            scratch.write("tls.crt", on_windows(certificate.pem())),
            scratch.write("tls.key", on_windows(key.serialize_pem())),
        ]
    };
    let [certificate, key] = save(&first);
    let flags = ["--tls-cert", &certificate, "--tls-key", &key];
    let picker = Picker::start_with(json!({"replicas": fleet.urls()}), &flags).await;
    assert!(is_trusted_by(&first, picker.address).await);
    assert!(!is_trusted_by(&second, picker.address).await);
    save(&second);
    eventually("the new certificate", async || {
        is_trusted_by(&second, picker.address).await
    })
    .await;

    let other_key = scratch.write("other.key", first.issue("picker").1.serialize_pem());
    for (certificate, key, cause) in [
        (&key, &key, "holds no PEM certificate"),
        (&certificate, &certificate, "holds no PEM private key"),
        (&certificate, &other_key, "does not fit"),
    ] {
        let flags = ["--tls-cert", certificate, "--tls-key", key];
        let command = ["picker", "--replica", "http://r", "--listen", ANY_PORT];
        let outcome = scratch.run(&[&command[..], &flags].concat()).await;
        outcome.assert_stops_with(&[cause]);
    }
}
