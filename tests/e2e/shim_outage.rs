//! Envoy while the shim is late, dead or frozen.

use rustix::process::Signal;
use serde_json::json;
use warmpath_fleet::{Fault, Fleet};

use crate::harness::{
    CHAT, Client, Deployment, FakeFleet, RawHttp, Reply, chat, eventually, eventually_always,
    quick_fleet, served_by, slow_fleet, text,
};

#[tokio::test]
async fn an_envoy_ahead_of_its_shim_holds_requests_and_then_serves_them() {
    let fleet = quick_fleet(2).await;
    let deployment = Deployment::new().await;
    let yaml = deployment.yaml(json!({"replicas": fleet.urls()})).await;
    let _envoy = deployment.envoy(&yaml).await;
    let body = chat("hello").to_string();
    let length = format!("content-length: {}", body.len());
    let inspected = RawHttp::post(CHAT, &[&length]) + &body;
    let unread = inspected.replace("application/json", "multipart/mixed");
    let bodiless = "GET /v1/models HTTP/1.1\r\nhost: test\r\n\r\n".to_owned();
    let unknown = inspected.replace("sim", "mis");
    let mut held = Vec::new();
    for request in [&inspected, &inspected, &unread, &bodiless, &unknown] {
        let mut wire = RawHttp::connect(deployment.client.address).await;
        wire.send(request).await;
        held.push(wire);
    }
    // A refusal needs no shim, so this reply shows that Envoy is handling requests.
    assert_eq!(deployment.client.get("/sleep").await.status, 403);
    drop(held.remove(0));

    let shim = deployment.shim().await;
    for (wire, status) in held.iter_mut().zip([200, 200, 200, 404]) {
        assert_eq!(wire.reply().await.status, status);
    }
    shim.admin
        .metric_becomes("warmpath_requests_total", 3)
        .await;
    shim.admin.idle().await;
}

/// Sends a first turn for each of six conversations, and returns their replicas.
async fn start_conversations(client: &Client) -> Vec<usize> {
    let mut homes = Vec::new();
    for seed in 0..6 {
        homes.push(client.ask(&text(seed, 500)).await);
    }
    homes
}

async fn assert_conversations_stay(client: &Client, homes: &[usize]) {
    for (seed, home) in homes.iter().enumerate() {
        assert_eq!(client.ask(&text(seed, 520)).await, *home);
    }
}

async fn assert_a_dead_replica_is_passed_over_and_found_again(client: &Client, fleet: &Fleet) {
    fleet[0].stop().await;
    let mut seeds = 100..;
    for seed in seeds.by_ref().take(9) {
        assert_ne!(client.ask(&text(seed, 50)).await, 0);
    }
    fleet[0].restart().await.unwrap();
    eventually("the replica to be used again", async || {
        client.ask(&text(seeds.next().unwrap(), 50)).await == 0
    })
    .await;
}

#[tokio::test]
async fn routing_outlives_a_killed_shim_and_a_new_one_carries_on() {
    let fleet = slow_fleet(3).await;
    let deployment = Deployment::new().await;
    let client = &deployment.client;
    let (_envoy, shim) = deployment.start(json!({"replicas": fleet.urls()})).await;
    let homes = start_conversations(client).await;
    let mut held = vec![client.hold("before").await];

    drop(shim);
    assert_conversations_stay(client, &homes).await;
    held.push(client.hold("meanwhile").await);

    let shim = deployment.shim().await;
    // No request may notice the hand-over.
    eventually("the new shim", async || {
        client.ask("hello").await;
        shim.admin.is_ready().await
    })
    .await;
    let mut load = [0; 3];
    held.iter()
        .for_each(|stream| load[served_by(stream.headers())] += 1);
    shim.admin.column_becomes("load/requests", load).await;
    assert_conversations_stay(client, &homes).await;
    drop(held);
    shim.admin.idle().await;

    drop(shim);
    assert_a_dead_replica_is_passed_over_and_found_again(client, &fleet).await;
}

#[tokio::test]
async fn routing_outlives_a_frozen_shim() {
    let fleet = quick_fleet(3).await;
    let deployment = Deployment::new().await;
    let client = &deployment.client;
    let (mut envoy, shim) = deployment.start(json!({"replicas": fleet.urls()})).await;
    let homes = start_conversations(client).await;

    shim.process.signal(Signal::STOP);
    assert_conversations_stay(client, &homes).await;
    assert_a_dead_replica_is_passed_over_and_found_again(client, &fleet).await;
    envoy.logs("the shim is silent").await;
    client.ask("hello").await;

    shim.process.signal(Signal::CONT);
    fleet
        .iter()
        .for_each(|replica| replica.set_fault(Fault::Hang));
    let request = client.begin(&chat("hello"));
    shim.admin
        .metric_becomes("warmpath_replica_requests_in_flight", 1)
        .await;
    request.abort();
    shim.admin.idle().await;
}

#[tokio::test]
async fn waiters_are_served_without_the_shim_and_keep_their_order_when_it_returns() {
    let mut engines = FakeFleet::start(1);
    let deployment = Deployment::new().await;
    let client = &deployment.client;
    let (_envoy, mut shim) = deployment.start(engines.one_at_a_time(json!({}))).await;
    for signal in [Signal::KILL, Signal::STOP] {
        let first = engines.run(client.named("first")).await;
        let mut names = Vec::from_iter(('a'..='j').map(String::from));
        let requests = names.iter().map(|name| client.named(name));
        let mut line = shim.admin.enqueue(requests).await;

        shim.process.signal(signal);
        let mut running = first.call;
        let mut served = Vec::new();
        for _ in 0..3 {
            running.answer("done");
            running = engines.next_call().await;
            let place = names.iter().position(|name| *name == running.name());
            names.remove(place.unwrap());
            served.push(line.remove(place.unwrap()));
            let declining = client.named("late").header("x-warmpath-no-queue", "true");
            assert_eq!(Reply::to(declining).await.status, 429);
            engines.assert_no_call();
        }

        if signal == Signal::STOP {
            shim.process.signal(Signal::CONT);
        } else {
            shim = deployment.shim().await;
        }
        shim.admin.waiting_becomes(names.len()).await;
        // Until a worker has heard that the shim is back, it still serves its own waiters.
        eventually_always("every worker to be linked", async || {
            let state = shim.admin.state().await;
            state["filters"] == 3 && state["waiting"] == names.len()
        })
        .await;
        engines.assert_no_call();
        running.answer("done");
        assert_eq!(engines.answer_all(line).await, names, "after {signal:?}");
        shim.admin.idle().await;
    }
}
