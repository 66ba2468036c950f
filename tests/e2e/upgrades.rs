//! Changing the document, the module and the shim while requests run and wait.

use std::fs;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use warmpath_core::model::messages::VERSION;
use warmpath_fleet::Fleet;

use crate::harness::{
    Admin, Client, Deployment, FakeFleet, Proxy, RawHttp, eventually, eventually_always,
    quick_fleet, text,
};

/// A configuration with fewer slots than [`Client::under_load`] has streams, so some always wait.
fn document(fleet: &Fleet, policy: &str) -> Value {
    json!({"replicas": fleet.urls(), "policy": policy, "max_ongoing_requests": 2})
}

async fn policy_becomes(admin: &Admin, policy: &str) {
    admin
        .state_shows(policy, |state| state["pools"][0]["policy"] == policy)
        .await;
    let before = admin.metric("warmpath_requests_total").await;
    eventually("more requests", async || {
        admin.metric("warmpath_requests_total").await >= before + 16
    })
    .await;
}

/// Runs `events` under load, and checks that no request failed and no connection was closed.
async fn assert_seamless(client: &Client, events: impl Future<Output = ()>) {
    let mut kept_open = RawHttp::connect(client.address).await;
    let (whole, broken) = client.under_load(events).await;
    assert!(
        whole > 0 && broken == 0,
        "{broken} of {} failed",
        whole + broken
    );
    kept_open
        .send("GET /v1/models HTTP/1.1\r\nhost: test\r\n\r\n")
        .await;
    let reply = kept_open.reply().await;
    assert_eq!((reply.status, reply.headers.get("connection")), (200, None));
}

#[tokio::test]
async fn up_follows_its_file_and_keeps_the_last_good_document() {
    let fleet = quick_fleet(3).await;
    let up = Proxy::up(document(&fleet, "eta")).await;
    let problem = async |phrase: Option<&str>| {
        let holds = |state: &Value| match (state["problems"]["config"].as_str(), phrase) {
            (Some(problem), Some(phrase)) => problem.contains(phrase),
            (problem, phrase) => problem == phrase,
        };
        up.admin
            .state_shows(&format!("the problem {phrase:?}"), holds)
            .await;
    };
    assert_seamless(&up.client, async {
        for policy in ["round-robin", "eta", "round-robin"] {
            up.edit(document(&fleet, policy));
            policy_becomes(&up.admin, policy).await;
        }
        up.edit(document(&fleet, "etta"));
        problem(Some("did you mean `eta`")).await;
        up.edit(json!({"replicas": ["https://127.0.0.1:1"]}));
        problem(Some("only with a restart")).await;
        fs::remove_file(up.scratch.path("warmpath.json")).unwrap();
        problem(Some("cannot read")).await;
        policy_becomes(&up.admin, "round-robin").await;

        up.edit(document(&fleet, "least-request"));
        problem(None).await;
        policy_becomes(&up.admin, "least-request").await;
    })
    .await;
    up.admin.idle().await;
}

#[tokio::test]
async fn the_waiters_of_a_pool_that_is_renamed_keep_their_turn() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::up(engines.one_at_a_time(json!({"queue_timeout": "10m"}))).await;
    let running = engines.run(up.client.named("running")).await;
    let line = up.admin.enqueue([up.client.named("held")]).await;
    let has_pools = async |names: &[&str]| {
        let holds = |state: &Value| {
            state["pools"]
                .as_array()
                .unwrap()
                .iter()
                .map(|pool| &pool["name"])
                .eq(names)
        };
        up.admin
            .state_shows(&format!("the pools {names:?}"), holds)
            .await;
    };
    // By the name of the shipped route, which also stands for its waiting route.
    up.edit(
        json!({"pools": [{"name": "renamed", "replicas": engines.urls(), "routes": ["warmpath"]}]}),
    );
    has_pools(&["default", "renamed"]).await;
    running.finish().await;
    assert_eq!(engines.answer_all(line).await, ["held"]);
    has_pools(&["renamed"]).await;
    engines.relay(up.client.named("after")).await;
}

#[tokio::test]
async fn draining_an_engine_counts_the_requests_of_all_its_ranks() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(engines.one_at_a_time(json!({"data_parallel_size": 2}))).await;
    let _running = [
        engines.run(up.client.named("first")).await,
        engines.run(up.client.named("second")).await,
    ];
    up.admin.column_becomes("load/requests", [1, 1]).await;
    let drained = up.command(&["drain", &engines.urls()[0]]).exit().await;
    assert!(
        drained.stdout.ends_with("requests in flight: 2\n"),
        "{drained:?}"
    );
}

#[tokio::test]
async fn envoys_limits_follow_the_file_and_the_live_settings() {
    let mut engines = FakeFleet::start(1);
    let mut document =
        engines.one_at_a_time(json!({"max_body_bytes": 1000, "queue_timeout": "1s"}));
    let up = Proxy::up(document.clone()).await;
    document["max_body_bytes"] = "8MiB".into();
    up.edit(document);
    up.admin
        .put("/v1/pools/default/config", &json!({"queue_timeout": "5m"}))
        .await;
    let directory = fs::read_dir(up.scratch.path(""))
        .unwrap()
        .flatten()
        .find(|entry| entry.path().is_dir());
    let routes = directory.unwrap().path().join("warmpath-routes.json");
    eventually("the longer wait", async || {
        fs::read_to_string(&routes).unwrap().contains("302s")
    })
    .await;

    let large = crate::harness::chat(&text(1, 700_000)).to_string();
    let mut is_taken = async || {
        let sent = up
            .client
            .labelled_json(crate::harness::CHAT, large.clone())
            .send();
        // The client must stay until the engine has the whole body.
        let received = async {
            let mut call = engines.next_call().await;
            (call.body().await.len(), call)
        };
        tokio::select! {
            _ = sent => false,
            (length, _) = received => length == large.len(),
        }
    };
    eventually("the larger body", async || is_taken().await).await;
}

#[tokio::test]
async fn the_document_the_module_and_the_shim_are_each_replaced_under_load() {
    let fleet = quick_fleet(3).await;
    let deployment = Deployment::new().await;
    let (client, scratch) = (&deployment.client, &deployment.scratch);
    let push = async |policy, module| {
        let flags = ["--watched", ".", "--wasm", module];
        deployment.yaml_with(document(&fleet, policy), &flags).await
    };
    let mut shim = deployment.shim().await;
    let _envoy = deployment.envoy(&push("eta", "warmpath.wasm").await).await;
    shim.admin.ready().await;
    let checked = scratch.run(&["check", "envoy.yaml"]).await;
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
    let home = client.ask(&text(999_999, 2000)).await;
    // An empty custom section, with which Envoy takes it for other code.
    let module = fs::read(scratch.path("warmpath.wasm")).unwrap();
    scratch.write("next.wasm", [&module[..], &[0, 2, 1, b'x']].concat());

    assert_seamless(client, async {
        push("kv-cost", "warmpath.wasm").await;
        policy_becomes(&shim.admin, "kv-cost").await;
        push("eta", "next.wasm").await;
        policy_becomes(&shim.admin, "eta").await;
        for signal in [rustix::process::Signal::TERM, rustix::process::Signal::KILL] {
            shim.process.signal(signal);
            shim.process.exit().await;
            shim = deployment.shim().await;
            policy_becomes(&shim.admin, "eta").await;
        }
    })
    .await;
    shim.admin.idle().await;
    assert_eq!(client.ask(&text(999_999, 2100)).await, home);
}

/// Passes the link on, with the next version in each hello.
async fn raise_versions(listener: UnixListener, shim: String) {
    // A hello's version, and the tag of its next field.
    let start = [0x08, VERSION as u8, 0x10];
    while let Ok((mut envoy, _)) = listener.accept().await {
        let mut shim = UnixStream::connect(&shim).await.unwrap();
        tokio::spawn(async move {
            let ((mut up, mut to_envoy), (mut down, mut to_shim)) = (envoy.split(), shim.split());
            let raise = async {
                let mut bytes = Vec::with_capacity(1 << 20);
                while up.read_buf(&mut bytes).await? > 0 {
                    for at in Vec::from_iter(memchr::memmem::find_iter(&bytes, &start)) {
                        // The field that follows is a time, in nine bytes.
                        if bytes.get(at + 12) == Some(&0x1a) {
                            bytes[at + 1] += 1;
                        }
                    }
                    to_shim.write_all(&bytes).await?;
                    bytes.clear();
                }
                std::io::Result::Ok(0)
            };
            let _ = tokio::try_join!(raise, tokio::io::copy(&mut down, &mut to_envoy));
        });
    }
}

#[tokio::test]
async fn a_filter_and_a_shim_of_different_link_versions_say_so_and_keep_routing() {
    let fleet = quick_fleet(3).await;
    let mut deployment = Deployment::new().await;
    let mut shim = deployment.shim().await;
    let real = std::mem::replace(&mut deployment.link, deployment.scratch.path("relay.sock"));
    tokio::spawn(raise_versions(
        UnixListener::bind(&deployment.link).unwrap(),
        real,
    ));
    let mut envoy = deployment
        .envoy(&deployment.yaml(document(&fleet, "eta")).await)
        .await;
    let client = &deployment.client;
    shim.admin.ready().await;
    let home = client.ask(&text(999_999, 2000)).await;

    let cause = format!(
        "link version {}, and the shim version {VERSION}",
        VERSION + 1
    );
    assert_seamless(client, async {
        shim.process.logs(&cause).await;
        envoy.logs(&cause).await;
        eventually_always("readiness", async || shim.admin.is_ready().await).await;
    })
    .await;
    assert_eq!(client.ask(&text(999_999, 2100)).await, home);
    let state = shim.admin.state().await;
    assert_eq!(state["filters"], 0);
    assert!(state["problems"]["link"].as_str().unwrap().contains(&cause));
}
