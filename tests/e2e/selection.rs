//! Locality, adapters and subsets, from where their facts come to the replica that answers.

use http::StatusCode;
use serde_json::json;

use crate::harness::{Deployment, FakeFleet, Proxy, Reply, chat};

#[tokio::test]
async fn requests_stay_on_the_node_then_in_the_zone_and_adapters_go_where_they_are() {
    let mut engines = FakeFleet::start(4);
    let urls = engines.urls();
    let replicas = json!([
        {"url": urls[0], "zone": "b", "adapters": ["sql"]},
        {"url": urls[1], "zone": "a"},
        {"url": urls[2], "zone": "a", "node": "here"},
        {"url": urls[3], "zone": "a", "node": "here", "role": "prefill"},
    ]);
    let document = json!({"replicas": replicas, "max_ongoing_requests": 1});
    let up = Proxy::up_with(document, |up| {
        up.args(["--node", "here"]).env("WARMPATH_ZONE", "a")
    })
    .await;
    let Proxy { client, admin, .. } = &up;
    let mut by_body = chat("hello");
    by_body["model"] = "sql".into();
    for request in [
        client.named_with("", &by_body),
        client.named("").header("serve_multiplexed_model_id", "sql"),
    ] {
        assert_eq!(engines.relay(request).await.0, 0);
        admin.idle().await;
    }
    let mut running = Vec::new();
    for replica in [2, 1, 0] {
        running.push(engines.run(client.named("")).await);
        assert_eq!(running.last().unwrap().call.replica, replica);
    }
    admin
        .enqueue([client.named("the prefill replica takes none")])
        .await;
}

#[tokio::test]
async fn an_earlier_filter_may_name_a_subset_and_a_route_may_name_a_pool() {
    let mut engines = FakeFleet::start(3);
    let deployment = Deployment::new().await;
    let pools = json!([{"name": "routed", "replicas": engines.urls(), "routes": ["warmpath"], "policy": "round-robin"}]);
    let mut bootstrap = deployment.bootstrap(json!({"pools": pools})).await;
    let addresses = [engines[1].address, engines[2].address];
    let subset = json!({"x-gateway-destination-endpoint-subset": addresses});
    let set_metadata = json!({
        "name": "subset",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config",
            "metadata": [{"metadata_namespace": "envoy.lb.subset_hint", "value": subset}],
        },
    });
    let manager = &mut bootstrap["static_resources"]["listeners"][0]["filter_chains"][0]["filters"]
        [0]["typed_config"];
    manager["http_filters"]
        .as_array_mut()
        .unwrap()
        .insert(0, set_metadata);
    let shim = deployment.shim().await;
    let _envoy = deployment.envoy(&bootstrap.to_string()).await;

    let reply = tokio::spawn(Reply::to(deployment.client.named("a")));
    for (replica, answer) in [(1, 429), (2, 429), (1, 200)] {
        let call = engines.next_call().await;
        assert_eq!(call.replica, replica);
        call.answer(StatusCode::from_u16(answer).unwrap());
    }
    assert_eq!(reply.await.unwrap().status, 200);
    shim.admin.idle().await;
}
