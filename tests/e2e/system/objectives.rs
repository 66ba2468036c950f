//! An InferencePool's objectives and model rewrites, from a real `kube-apiserver`.

use http::Method;
use serde_json::{Value, json};

use super::cluster::{Cluster, path_of};
use crate::harness::{
    CHAT, Client, FakeFleet, Guide, Proxy, Reply, chat, eventually_always, quick_fleet,
};

const LLM_D: &str = "llm-d.ai/v1alpha2";
const OLDER: &str = "inference.networking.x-k8s.io/v1alpha2";
const OBJECTIVE: &str = "InferenceObjective";
const REWRITE: &str = "InferenceModelRewrite";
const HEADER: &str = "x-llm-d-inference-objective";

/// A proxy for the InferencePool `llm`, whose only replica is at `url`.
async fn proxy_for(cluster: &Cluster, url: &str, mut settings: Value) -> Proxy {
    let port = url.rsplit(':').next().unwrap().parse().unwrap();
    cluster.add_local_pool(&[port]).await;
    let pool = json!({"inference_pool": "llm", "kubeconfig": cluster.kubeconfig("shim")});
    settings["discovery"] = json!({"kubernetes": pool});
    Proxy::start(settings).await
}

fn objective(api: &str, name: &str, pool: &str, priority: i32) -> Value {
    let spec = json!({"poolRef": {"name": pool}, "priority": priority});
    json!({"apiVersion": api, "kind": OBJECTIVE, "metadata": {"name": name}, "spec": spec})
}

/// Waits until a full pool does or does not shed the requests with this objective.
async fn sheds(client: &Client, objective: &str, is_shed: bool) {
    let code = if is_shed {
        "queueing_declined"
    } else {
        "queue_timeout"
    };
    eventually_always(code, async || {
        let request = client.named("hasty").header(HEADER, objective);
        let reply = Reply::to(request.header("x-warmpath-queue-timeout-ms", "1")).await;
        reply.json()["error"]["code"] == code
    })
    .await;
}

/// Waits until a request for `asked` has this status.
async fn answers(client: &Client, asked: &str, status: u16) {
    let mut body = chat("hello");
    body["model"] = asked.into();
    eventually_always(&format!("{status} for {asked}"), async || {
        let reply = client.post(CHAT, &body).await;
        reply.status == status && (status != 200 || reply.json()["model"] == asked)
    })
    .await;
}

#[tokio::test]
async fn the_objectives_of_both_groups_order_the_waiters_and_are_followed() {
    let (cluster, mut engines) = (Cluster::start().await, FakeFleet::start(1));
    let guide = Guide::read("how-to/endpoint-picker.md");
    for api in [LLM_D, OLDER] {
        cluster.define(api, OBJECTIVE).await;
    }
    for object in [
        guide.configuration("objective.yaml"),
        objective(OLDER, "premium", "llm", -1),
        objective(OLDER, "standard", "llm", 1),
        objective(OLDER, "spare", "llm", -1),
        objective(LLM_D, "foreign", "other", 1000),
    ] {
        cluster.create(&object).await;
    }
    let settings = json!({"trust_objectives": true, "max_ongoing_requests": 1});
    let Proxy { client, admin, .. } = &proxy_for(&cluster, &engines.urls()[0], settings).await;

    let running = engines.run(client.named("first")).await;
    let requests = [
        client.named("plain"),
        client.named("foreign").header(HEADER, "foreign"),
        client
            .named("standard")
            .header("x-gateway-inference-objective", "standard"),
        client.named("premium").header(HEADER, "premium"),
    ];
    let line = admin.enqueue(requests).await;
    running.finish().await;
    let order = engines.answer_all(line).await;
    assert_eq!(order, ["premium", "standard", "plain", "foreign"]);

    let _running = engines.run(client.named("second")).await;
    sheds(client, "spare", true).await;
    cluster
        .change(OLDER, OBJECTIVE, "spare", json!({"priority": 0}))
        .await;
    sheds(client, "spare", false).await;
    // The older group's object of that name takes over.
    cluster.delete(LLM_D, OBJECTIVE, "premium").await;
    sheds(client, "premium", true).await;
    admin.problem_becomes(None).await;
}

#[tokio::test]
async fn a_rewrite_is_followed_from_the_moment_that_its_kind_is_defined() {
    let (cluster, fleet) = (Cluster::start().await, quick_fleet(1).await);
    let Proxy { client, admin, .. } = &proxy_for(&cluster, &fleet.urls()[0], json!({})).await;
    answers(client, "coder", 404).await;
    admin.problem_becomes(None).await;

    let mut rewrite = Guide::read("how-to/endpoint-picker.md").configuration("rewrite.yaml");
    rewrite["spec"]["rules"][0]["targets"] = json!([{"modelRewrite": "sim"}]);
    cluster.define(LLM_D, REWRITE).await;
    cluster.create(&rewrite).await;
    answers(client, "coder", 200).await;

    let rule =
        json!({"matches": [{"model": {"value": "writer"}}], "targets": [{"modelRewrite": "sim"}]});
    cluster
        .change(LLM_D, REWRITE, "coder", json!({"rules": [rule]}))
        .await;
    answers(client, "writer", 200).await;
    answers(client, "coder", 404).await;
    cluster.delete(LLM_D, REWRITE, "coder").await;
    answers(client, "writer", 404).await;
}

#[tokio::test]
async fn a_role_without_these_kinds_still_finds_the_replicas_and_is_told_once() {
    let (cluster, fleet) = (Cluster::start().await, quick_fleet(1).await);
    cluster.define(LLM_D, OBJECTIVE).await;
    cluster.create(&objective(LLM_D, "premium", "llm", 1)).await;
    let rule = |groups: &[&str], resources: &[&str]| json!({"apiGroups": groups, "resources": resources, "verbs": ["list", "watch"]});
    let older = rule(
        &["", "inference.networking.k8s.io"],
        &["pods", "inferencepools"],
    );
    let role = path_of("rbac.authorization.k8s.io/v1", "Role") + "/warmpath";
    cluster
        .call(Method::PATCH, &role, &json!({"rules": [older]}))
        .await;

    let mut up = proxy_for(&cluster, &fleet.urls()[0], json!({})).await;
    up.client.reaches(&[0]).await;
    up.admin.problem_becomes(None).await;

    let rules = json!({"rules": [older, rule(&["llm-d.ai"], &["inferenceobjectives"])]});
    cluster.call(Method::PATCH, &role, &rules).await;
    up.process.logs("set trust_objectives").await;
    let log = up.process.log();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
    assert_eq!(warnings.len(), 2, "{log}");
    assert!(
        warnings[0].contains("inferenceobjectives.llm-d.ai"),
        "{log}"
    );
}
