//! Batch jobs through the binary and a real Envoy. `host-shim/batch/tests` has their logic.

use std::net::Ipv4Addr;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{
    ANY_PORT, BatchClient, Client, Deployment, FakeFleet, Guide, Proxy, Reply, Scratch, eventually,
    quick_fleet,
};

async fn up(replicas: Vec<String>, directory: &str) -> (Proxy, BatchClient) {
    let flags = [
        "--workers",
        "2",
        "--batch-dir",
        directory,
        "--batch-concurrency",
        "8",
    ];
    let up = Proxy::up_with(json!({"replicas": replicas}), |it| it.args(flags)).await;
    let client = BatchClient(up.client.clone());
    (up, client)
}

#[tokio::test]
async fn the_guides_batch_completes() {
    Guide::read("how-to/batch-api.md").follow().await;
}

#[tokio::test]
async fn every_line_has_one_result_after_kills_and_a_drain() {
    const LINES: usize = 1500;
    let (fleet, scratch) = (quick_fleet(2).await, Scratch::new());
    let received = || fleet.iter().map(|it| it.stats().received).sum::<u64>();
    let mut batch = None;
    for (signal, progress) in [
        (Signal::KILL, 100),
        (Signal::KILL, 500),
        (Signal::TERM, 900),
    ] {
        let (mut up, client) = up(fleet.urls(), &scratch.path("store")).await;
        if batch.is_none() {
            batch = Some(client.submit(LINES, 0).await);
        }
        eventually("more lines to run", async || received() >= progress).await;
        up.process.signal(signal);
        up.process.exit().await;
    }
    let (up, client) = up(fleet.urls(), &scratch.path("store")).await;
    client.completes(&batch.unwrap(), LINES).await;
    up.admin.idle().await;
}

#[tokio::test]
async fn a_line_carries_its_owners_key_and_true_address() {
    let (engines, scratch) = (FakeFleet::start(1), Scratch::new());
    engines[0].on_request(|call| call.answer("{}"));
    let (_up, client) = up(engines.urls(), &scratch.path("store")).await;
    let create = client
        .upload(1, 0)
        .await
        .header("x-warmpath-client-address", "192.0.2.9:1");
    let elsewhere = Client::builder().local_address(Some(Ipv4Addr::new(127, 0, 0, 77).into()));
    let created = elsewhere
        .build()
        .unwrap()
        .execute(create.build().unwrap())
        .await;
    assert_eq!(Reply::read(created.unwrap()).await.status, 200);

    let line = || {
        engines[0]
            .requests()
            .into_iter()
            .find(|it| it.headers.contains_key("x-warmpath-batch"))
    };
    eventually("the line at the engine", async || line().is_some()).await;
    let headers = line().unwrap().headers;
    assert_eq!(
        headers["authorization"],
        format!("Bearer {}", BatchClient::KEY)
    );
    let mark = headers["x-warmpath-batch"].to_str().unwrap();
    assert!(mark.contains("=127%2E0%2E0%2E77%3A"), "{mark}");
}

#[tokio::test]
async fn a_shim_serves_the_api_on_an_address_of_its_own() {
    let (fleet, deployment) = (quick_fleet(1).await, Deployment::new().await);
    let url = format!("http://{}/v1", deployment.client.address);
    let flags = [
        "--batch-dir",
        "store",
        "--batch-listen",
        ANY_PORT,
        "--batch-url",
        &url,
    ];
    let mut shim = deployment.shim_with(|shim| shim.args(flags)).await;
    let yaml = deployment.yaml(json!({"replicas": fleet.urls()})).await;
    let _envoy = deployment.envoy(&yaml).await;
    shim.admin.ready().await;
    deployment.client.reaches(&[0]).await;
    let api = shim.process.logged_address("batch API on http://").await;
    let client = BatchClient(Client::new(api));
    // The file is above the server's usual limit on a body.
    client
        .completes(&client.submit(30, 100_000).await, 30)
        .await;
    let closed = deployment.client.get("/v1/files").await;
    closed.assert_openai_error(403, "control_route_closed");
}

#[tokio::test]
async fn flags_that_cannot_work_stop_the_command() {
    let scratch = Scratch::new();
    scratch.write("file", "");
    let url = "--batch-url=http://127.0.0.1:1";
    for (flags, phrase) in [
        (&["--batch-dir", "store"][..], "--batch-url"),
        (&["--batch-dir", "file", url], "cannot use --batch-dir file"),
        (&["--batch-redis", "127.0.0.1:1", url], "WARMPATH_BATCH_KEY"),
    ] {
        let arguments = [&["shim", "--admin", ANY_PORT], flags].concat();
        scratch.run(&arguments).await.assert_stops_with(&[phrase]);
    }
}
