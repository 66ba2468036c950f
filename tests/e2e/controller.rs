//! One shim as the controller of another, and a controller that misbehaves.

use std::sync::Arc;

use axum::Json;
use axum::routing::post;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::{Mutex, mpsc};

use crate::harness::{
    ANY_PORT, Admin, Deployment, FakeFleet, Port, Process, Proxy, Reply, Scratch, eventually,
    quick_fleet,
};

const TOKEN: &str = "WARMPATH_ADMIN_TOKEN";
const TARGETS: &str = "/v1/pools/default/targets";
const CONFIG: &str = "/v1/pools/default/config";

/// A shim with no Envoy.
async fn controller(scratch: &Scratch, admin: &str, token: &str) -> (Process, Admin) {
    let mut command = scratch.warmpath(&[
        "shim",
        "--link",
        &scratch.path("link.sock"),
        "--admin",
        admin,
    ]);
    let mut process = Process::spawn(command.env(TOKEN, token));
    let port = process.logged_address("admin on http://").await.port();
    (process, Admin::new(([127, 0, 0, 1], port).into()))
}

#[tokio::test]
async fn a_follower_takes_targets_and_settings_live_and_outlasts_a_restart() {
    let fleet = quick_fleet(3).await;
    let urls = fleet.urls();
    let scratch = Scratch::new();
    let port = Port::for_server();
    let address = port.address.to_string();
    let (first, leader) = controller(&scratch, &address, "").await;
    leader.set_targets(&urls[..2]).await;
    let up = Proxy::up_with(json!({}), |up| {
        up.args(["--controller", &format!("http://{address}")])
    })
    .await;
    let Proxy { client, admin, .. } = &up;
    admin.serves(&urls[..2]).await;

    assert_eq!(
        leader
            .put(CONFIG, &json!({"policy": "round-robin"}))
            .await
            .status,
        200
    );
    admin
        .state_shows("the policy", |state| {
            state["pools"][0]["policy"] == "round-robin"
        })
        .await;
    client.reaches(&[0, 1]).await;
    leader
        .put(CONFIG, &json!({"polcy": "eta"}))
        .await
        .assert_openai_error(400, "invalid_request");
    admin
        .put(TARGETS, &json!([]))
        .await
        .assert_openai_error(409, "pool_has_source");

    drop(first);
    admin.problem_becomes(Some("/v1/poll")).await;
    let (_second, leader) = controller(&scratch, &address, "").await;
    client.reaches(&[0, 1]).await;
    let reply = leader
        .put(TARGETS, &json!([urls[2], "gpu-9:8000"]))
        .await
        .json();
    assert!(
        reply["skipped"][0].as_str().unwrap().contains("gpu-9:8000"),
        "{reply}"
    );
    client.reaches(&[2]).await;
    admin.problem_becomes(None).await;
    assert!(
        leader
            .metric("warmpath_long_poll_host_transmission_counter_total")
            .await
            > 0
    );
}

#[tokio::test]
async fn a_limit_that_is_raised_live_releases_the_waiters() {
    let mut engines = FakeFleet::start(1);
    let Proxy { client, admin, .. } = &Proxy::start(engines.one_at_a_time(json!({}))).await;
    let _running = engines.run(client.named("a")).await;
    let _line = admin.enqueue([client.named("b")]).await;
    admin
        .put(
            CONFIG,
            &json!({"max_ongoing_requests": 2, "max_queued_requests": 0}),
        )
        .await;
    let second = engines.next_call().await;
    assert_eq!(second.name(), "b");
    eventually("the new limit", async || {
        let declining = client.named("c").header("x-warmpath-queue-timeout-ms", "1");
        Reply::to(declining).await.json()["error"]["code"] == "queue_full"
    })
    .await;
}

#[tokio::test]
async fn a_waiter_on_an_empty_pool_reaches_the_controller_at_once() {
    let scratch = Scratch::new();
    let (_process, leader) = controller(&scratch, ANY_PORT, "").await;
    leader.set_targets([""; 0]).await;
    // No periodic push comes within the test.
    leader
        .put(
            CONFIG,
            &json!({"autoscaling": {"min_replicas": 0, "metrics_interval_s": 3600}}),
        )
        .await;
    let discovery = json!({"controller": {"url": format!("http://{}", leader.client.address)}});
    let document = json!({"discovery": discovery, "autoscaling": {"metrics_interval_s": 3600}});
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    assert_eq!(leader.state().await["pools"][0]["recommended_replicas"], 0);

    let first = admin.enqueue([client.named("first")]).await.remove(0);
    leader
        .metric_becomes("warmpath_recommended_replicas", 1)
        .await;
    let fleet = quick_fleet(1).await;
    leader.set_targets(fleet.urls()).await;
    first.reply().await.replica();
    admin
        .metric_becomes("warmpath_num_router_requests_total", 1)
        .await;
    admin
        .metric_becomes("warmpath_request_router_fulfillment_time_ms_count", 1)
        .await;
}

#[tokio::test]
async fn malformed_updates_and_colliding_ids_do_no_harm() {
    let fleet = quick_fleet(2).await;
    let urls = fleet.urls();
    // Each poll is handed to the test, and gets the test's next answer.
    let (polled, mut polls) = mpsc::unbounded_channel::<Value>();
    let (answers, answer) = mpsc::unbounded_channel::<(StatusCode, String)>();
    let answer = Arc::new(Mutex::new(answer));
    let poll = post(async move |Json(poll)| {
        polled.send(poll).unwrap();
        answer.lock().await.recv().await.unwrap()
    });
    let listener = tokio::net::TcpListener::bind(ANY_PORT).await.unwrap();
    let url = format!("http://{}/under", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/under/v1/poll", poll)).into_future(),
    );
    let update = |id: i64, value: Value| {
        let body = json!({"updates": {"targets/theirs": {"id": id, "value": value}}});
        answers.send((StatusCode::OK, body.to_string())).unwrap();
    };
    let mut asks_with =
        async |id: i64| assert_eq!(polls.recv().await.unwrap()["keys"]["targets/theirs"], id);

    update(7, json!([urls[0]]));
    let Proxy { client, admin, .. } =
        &Proxy::start(json!({"discovery": {"controller": {"url": url, "pool": "theirs"}}})).await;
    asks_with(-1).await;
    asks_with(7).await;
    update(8, json!({"replicas": "none"}));
    asks_with(8).await;
    admin
        .problem_becomes(Some("an update is ignored: replicas"))
        .await;
    client.reaches(&[0]).await;

    for (status, body) in [(StatusCode::OK, "<html>"), (StatusCode::BAD_GATEWAY, "")] {
        answers.send((status, body.into())).unwrap();
        asks_with(-1).await;
    }
    update(8, json!([urls[1]]));
    client.reaches(&[1]).await;
    admin.problem_becomes(None).await;
    admin
        .metric_becomes("warmpath_discovery_errors_total", 3)
        .await;
}

#[tokio::test]
async fn changes_need_the_token_unless_the_address_is_loopback() {
    let scratch = Scratch::new();
    let changes = [
        (Method::PUT, TARGETS),
        (Method::PUT, CONFIG),
        (Method::POST, "/v1/drain"),
        (Method::POST, "/v1/resume"),
        (Method::POST, "/v1/load"),
        (Method::POST, "/v1/pick"),
        (Method::POST, "/v1/reservations"),
        (Method::DELETE, "/v1/reservations/x"),
        (Method::GET, "/v1/pools/default/broadcast/health"),
    ];
    for (admin, token, header, status) in [
        ("0.0.0.0:0", "", "x-nothing", 403),
        (ANY_PORT, "", "origin", 403),
        ("0.0.0.0:0", "right", "x-nothing", 401),
    ] {
        let (_process, Admin { client, .. }) = &controller(&scratch, admin, token).await;
        for (method, path) in &changes {
            let request = client
                .request(method.clone(), path)
                .header(header, "x")
                .bearer_auth("wrong");
            assert_eq!(Reply::to(request.body("[]")).await.status, status, "{path}");
        }
        assert_eq!(client.get("/state").await.json()["pools"], json!([]));
        let rightful = Reply::to(
            client
                .request(Method::PUT, TARGETS)
                .bearer_auth(token)
                .body("[]"),
        )
        .await;
        assert_eq!(
            rightful.status == 200,
            admin == ANY_PORT || !token.is_empty()
        );
    }
}

#[tokio::test]
async fn a_restarted_shim_keeps_the_targets_settings_and_drains_that_it_was_given() {
    let fleet = quick_fleet(3).await;
    let deployment = Deployment::new().await;
    let unused = Port::reserve();
    let (_envoy, shim) = deployment
        .start(json!({"replicas": [fleet[0].url(), unused.url()]}))
        .await;
    shim.admin.set_targets(fleet.urls()).await;
    shim.admin
        .put(CONFIG, &json!({"policy": "round-robin"}))
        .await;
    shim.admin
        .client
        .post("/v1/drain", &json!({"replica": fleet[0].url()}))
        .await;
    deployment.client.reaches(&[1, 2]).await;

    drop(shim);
    let shim = deployment.shim().await;
    shim.admin.ready().await;
    shim.admin.serves(&fleet.urls()[1..]).await;
    deployment.client.reaches(&[1, 2]).await;
    shim.admin
        .client
        .post("/v1/resume", &json!({"replica": fleet[0].url()}))
        .await;
    deployment.client.reaches(&[0, 1, 2]).await;
}
