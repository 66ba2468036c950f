//! The filter in a user's own Envoy, with `warmpath shim` beside it.

use std::process::Command;

use serde_json::{Value, json};
use warmpath_core::config::parse_document;

use crate::harness::{
    ANY_PORT, Admin, CHAT, Client, Deployment, Guide, Port, SHIPPED_YAML, Scratch, chat,
    eventually, eventually_always, filter_configurations, quick_fleet, served_by, slow_fleet, text,
};

const TOKEN: &str = "WARMPATH_LINK_TOKEN";

#[tokio::test]
async fn the_shipped_yaml_is_what_envoy_config_prints() {
    let printed = Scratch::new().run(&["envoy-config"]).await;
    assert!(
        printed.stdout == SHIPPED_YAML,
        "run `cargo run -- envoy-config > envoy/envoy.yaml`"
    );
}

#[tokio::test]
async fn the_printed_yaml_routes_by_prefix_beside_the_shim() {
    let (listen, reentry) = (Port::reserve(), Port::reserve());
    let mut guide = Guide::read("how-to/own-envoy.md");
    guide.addresses.insert(8080, listen.address);
    guide.settings["envoy"] = json!({"reentry_address": reentry.address});
    guide.follow().await;
    let client = Client::new(listen.address);
    for seed in 0..3 {
        let home = client.ask(&text(seed, 500)).await;
        assert_eq!(client.ask(&text(seed, 600)).await, home);
    }
    Admin::new(guide.addresses[&9190]).idle().await;
    assert!(!guide.job("envoy ").log().contains("eprecated"));
}

#[tokio::test]
async fn the_configuration_may_be_a_protobuf_struct() {
    let fleet = quick_fleet(2).await;
    let deployment = Deployment::new().await;
    let document = json!({"replicas": fleet.urls(), "policy": "round-robin", "cache_tokens": 4096});
    let mut bootstrap = deployment.bootstrap(document).await;
    for configuration in filter_configurations(&mut bootstrap) {
        let document = parse_document(configuration["value"].as_str().unwrap().as_bytes());
        let kind = "type.googleapis.com/google.protobuf.Struct";
        *configuration = json!({"@type": kind, "value": document.unwrap()});
    }
    let shim = deployment.shim().await;
    let _envoy = deployment.envoy(&bootstrap.to_string()).await;
    for turn in 0..4 {
        assert_eq!(deployment.client.ask("hello").await, turn % 2);
    }
    assert_eq!(shim.admin.column("cache_tokens").await, [4096, 4096]);
    let checked = deployment.scratch.run(&["check", "envoy.yaml"]).await;
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
}

#[tokio::test]
async fn a_tcp_link_serves_only_an_envoy_with_its_token() {
    fn token(value: &str) -> impl FnOnce(&mut Command) -> &mut Command {
        move |command| command.env(TOKEN, value)
    }
    let fleet = quick_fleet(1).await;
    let mut deployment = Deployment::new().await;
    deployment.link = ANY_PORT.into();
    let mut shim = deployment.shim_with(token("the-right-one")).await;
    let link = shim.process.logged_address("waiting for Envoy on ").await;
    deployment.link = link.to_string();
    let yaml = deployment.yaml(json!({"replicas": fleet.urls()})).await;

    let mut envoy = deployment.envoy_with(&yaml, token("another")).await;
    let client = &deployment.client;
    let body = chat("hello");
    let replies = tokio::join!(client.post(CHAT, &body), client.post("/v1/messages", &body));
    replies.0.assert_openai_error(503, "fleet_unknown");
    replies.1.assert_anthropic_error(503, "api_error");
    shim.process.logs("wrong token").await;
    envoy.logs("the shim rejects this filter").await;
    let state = shim.admin.state().await;
    assert_eq!(
        (&state["filters"], &state["pools"]),
        (&json!(0), &json!([]))
    );
    drop(envoy);

    let envoy = deployment.envoy_with(&yaml, token("the-right-one")).await;
    deployment.client.ask("hello").await;
    assert!(!(yaml + &envoy.log() + &shim.process.log()).contains("the-right-one"));
}

/// Puts the listeners for `document` in an LDS file, and returns a bootstrap that watches it.
async fn push(deployment: &Deployment, document: Value) -> String {
    let mut bootstrap = deployment.bootstrap(document).await;
    let resources = bootstrap["static_resources"].as_object_mut().unwrap();
    let mut listeners = resources.remove("listeners").unwrap();
    for listener in listeners.as_array_mut().unwrap() {
        listener["@type"] = "type.googleapis.com/envoy.config.listener.v3.Listener".into();
    }
    let path = deployment
        .scratch
        .write("lds.json", json!({"resources": listeners}).to_string());
    bootstrap["dynamic_resources"] = json!({"lds_config": {"path_config_source": {"path": path}}});
    bootstrap.to_string()
}

#[tokio::test]
async fn a_pushed_configuration_takes_effect_without_a_restart() {
    let fleet = slow_fleet(3).await;
    let urls = fleet.urls();
    let deployment = Deployment::new().await;
    let client = &deployment.client;
    let bootstrap = push(
        &deployment,
        json!({"replicas": urls[..2], "policy": "round-robin"}),
    )
    .await;
    let shim = deployment.shim().await;
    let _envoy = deployment.envoy(&bootstrap).await;
    let mut stream = client.hold("hello").await;
    assert_eq!(served_by(stream.headers()), 0);

    push(
        &deployment,
        json!({"replicas": urls[1..], "policy": "least-request"}),
    )
    .await;
    eventually("the new replica", async || client.ask("hello").await == 2).await;
    assert_eq!(
        shim.admin.state().await["pools"][0]["policy"],
        "least-request"
    );
    eventually_always("the old replica to go", async || {
        client.ask("hello").await != 0
    })
    .await;
    // A stream on a replica that has left runs on.
    assert_eq!(fleet[0].stats().running, 1);
    stream.chunk().await.unwrap().unwrap();
    drop(stream);
    shim.admin.idle().await;
}

#[tokio::test]
async fn a_rollback_takes_effect_once_the_withdrawn_listeners_have_drained() {
    let fleet = quick_fleet(2).await;
    let deployment = Deployment::new().await;
    let only = |replica: usize| json!({"replicas": [fleet[replica].url()]});
    let bootstrap = push(&deployment, only(0)).await;
    let shim = deployment.shim().await;
    let _envoy = deployment
        .envoy_with(&bootstrap, |envoy| envoy.args(["--drain-time-s", "3"]))
        .await;
    deployment.client.ask("hello").await;
    for replica in [1, 0] {
        push(&deployment, only(replica)).await;
        shim.admin
            .column_becomes("url", [fleet[replica].url()])
            .await;
    }
    eventually("the first replica", async || {
        deployment.client.ask("hello").await == 0
    })
    .await;
}
