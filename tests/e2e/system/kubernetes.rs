//! Discovery against a real `kube-apiserver`.

use std::net::Ipv4Addr;

use http::Method;
use serde_json::{Value, json};
use warmpath_fleet::{Fleet, Replica, ReplicaConfig};

use super::cluster::{Cluster, POOL_API, own_address};
use crate::harness::{Guide, Proxy, quick, quick_fleet};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const POOLS: &str = "/apis/inference.networking.k8s.io/v1/namespaces/default/inferencepools";
const PODS: &str = "/api/v1/namespaces/default/pods";

impl Cluster {
    async fn follow(&self, mut object: Value) -> Proxy {
        object["kubeconfig"] = self.kubeconfig("shim").into();
        Proxy::start(json!({"discovery": {"kubernetes": object}, "policy": "round-robin"})).await
    }

    /// A slice of the Service `vllm` with one endpoint, for the pod of the same name.
    async fn add_endpoint(&self, name: &str, port: (&str, u16), conditions: Value) {
        let endpoint = json!({"addresses": [own_address()], "conditions": conditions, "targetRef": {"kind": "Pod", "name": name}});
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "vllm"}},
            "addressType": "IPv4", "ports": [{"name": port.0, "port": port.1}], "endpoints": [endpoint],
        });
        self.call(Method::POST, SLICES, &slice).await;
    }

    async fn add_pod(&self, metadata: Value) {
        let spec = json!({"containers": [{"name": "engine", "image": "engine"}]});
        let pod = json!({"metadata": metadata, "spec": spec});
        self.call(Method::POST, PODS, &pod).await;
    }

    pub async fn add_slice(&self, service: &str, replica: &Replica) {
        let name = replica.name();
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": "metrics", "port": 1}, {"name": "http", "port": replica.addr().port()}],
            "endpoints": [{"addresses": [replica.addr().ip()], "nodeName": "node-1", "zone": "a", "targetRef": {"name": name}}],
        });
        self.call(Method::POST, SLICES, &slice).await;
    }
}

#[tokio::test]
async fn a_services_ready_endpoints_are_followed_across_a_broken_watch() {
    let mut cluster = Cluster::start().await;
    let fleet = Fleet::start(
        4,
        ReplicaConfig {
            addr: (own_address(), 0).into(),
            ..quick()
        },
    )
    .await
    .unwrap();
    cluster.add_slice("vllm", &fleet[0]).await;
    cluster.add_slice("other", &fleet[3]).await;
    let mut document = Guide::read("how-to/kubernetes.md").configuration("warmpath.yaml");
    let service = document["discovery"]["kubernetes"].take();
    let Proxy { client, admin, .. } = &cluster.follow(service).await;
    cluster.add_slice("vllm", &fleet[1]).await;
    client.reaches(&[0, 1]).await;
    assert_eq!(admin.column("node").await, ["node-1"; 2]);
    assert_eq!(admin.column("zone").await, ["a"; 2]);

    let unready =
        json!({"endpoints": [{"addresses": [own_address()], "conditions": {"ready": false}}]});
    cluster
        .call(Method::PATCH, &format!("{SLICES}/replica-0"), &unready)
        .await;
    client.reaches(&[1]).await;

    cluster.kill_api_server();
    admin.problem_becomes(Some("fail")).await;
    client.reaches(&[1]).await;
    cluster.start_api_server().await;
    cluster.add_slice("vllm", &fleet[2]).await;
    cluster
        .call(Method::DELETE, &format!("{SLICES}/replica-1"), &json!({}))
        .await;
    client.reaches(&[2]).await;
    admin.problem_becomes(None).await;
}

#[tokio::test]
async fn an_inference_pools_ready_pods_are_followed_with_their_labels() {
    let cluster = Cluster::start().await;
    cluster.define(POOL_API, "InferencePool").await;
    // Each pod has its own loopback address, with the same port.
    let first = Replica::start(ReplicaConfig {
        name: "pod-0".into(),
        ..quick()
    })
    .await
    .unwrap();
    let port = first.addr().port();
    let pods = [
        (1, "llama", "decode"),
        (2, "llama", "prefill"),
        (3, "qwen", "decode"),
    ];
    let mut others = Vec::new();
    for (host, app, role) in pods {
        let ip = Ipv4Addr::new(127, 0, 0, host);
        if host > 1 {
            others.push(
                Replica::start(ReplicaConfig {
                    name: format!("pod-{host}"),
                    addr: (ip, port).into(),
                    ..quick()
                })
                .await
                .unwrap(),
            );
        }
        let labels = json!({"app": app, "llm-d.ai/role": role, "topology.kubernetes.io/zone": "b"});
        let spec =
            json!({"nodeName": "node-2", "containers": [{"name": "engine", "image": "engine"}]});
        cluster.call(Method::POST, PODS, &json!({"metadata": {"name": format!("pod-{host}"), "labels": labels}, "spec": spec})).await;
        let status = json!({"podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]});
        cluster
            .call(
                Method::PATCH,
                &format!("{PODS}/pod-{host}/status"),
                &json!({"status": status}),
            )
            .await;
    }
    let selecting = |app: &str| {
        json!({
            "apiVersion": POOL_API, "kind": "InferencePool", "metadata": {"name": "llm"},
            "spec": {"selector": {"matchLabels": {"app": app}}, "targetPorts": [{"number": port}]},
        })
    };
    cluster.call(Method::POST, POOLS, &selecting("llama")).await;

    let Proxy { client, admin, .. } = &cluster.follow(json!({"inference_pool": "llm"})).await;
    client.reaches(&[0]).await;
    assert_eq!(admin.column("state").await, ["serving"; 2]);
    assert_eq!(admin.column("role").await, ["decode", "prefill"]);
    assert_eq!(admin.column("zone").await, ["b"; 2]);
    assert_eq!(admin.column("node").await, ["node-2"; 2]);

    cluster
        .call(Method::PATCH, &format!("{POOLS}/llm"), &selecting("qwen"))
        .await;
    client.reaches(&[3]).await;
    // With no kubelet it stays for ever, terminating.
    cluster
        .call(Method::DELETE, &format!("{PODS}/pod-3"), &json!({}))
        .await;
    admin.serves(&[""; 0]).await;
}

async fn reachable_fleet(replicas: usize) -> Fleet {
    let config = ReplicaConfig {
        addr: (own_address(), 0).into(),
        ..quick()
    };
    Fleet::start(replicas, config).await.unwrap()
}

#[tokio::test]
async fn a_slice_without_the_port_is_skipped_and_the_others_are_followed() {
    let (cluster, fleet) = (Cluster::start().await, reachable_fleet(3).await);
    let port = |replica: usize| fleet[replica].addr().port();
    cluster
        .add_endpoint("a", ("http", port(0)), json!({}))
        .await;
    let named = cluster
        .follow(json!({"service": "vllm", "port": "http"}))
        .await;
    let unnamed = cluster.follow(json!({"service": "vllm"})).await;
    cluster
        .add_endpoint("odd", ("metrics", port(2)), json!({}))
        .await;
    cluster
        .add_endpoint("b", ("http", port(1)), json!({}))
        .await;
    for Proxy { admin, .. } in [&named, &unnamed] {
        admin.serves(&fleet.urls()[..2]).await;
        admin.problem_becomes(Some("EndpointSlice odd")).await;
    }
}

#[tokio::test]
async fn an_endpoint_that_terminates_or_does_not_serve_gets_nothing_even_if_published() {
    let (cluster, fleet) = (Cluster::start().await, reachable_fleet(3).await);
    for (replica, serving, terminating) in [(0, true, false), (1, true, true), (2, false, false)] {
        let conditions = json!({"ready": true, "serving": serving, "terminating": terminating});
        let port = ("http", fleet[replica].addr().port());
        cluster
            .add_endpoint(&fleet[replica].name(), port, conditions)
            .await;
    }
    let up = cluster.follow(json!({"service": "vllm"})).await;
    assert_eq!(up.admin.column("url").await, [fleet[0].url()]);
}

#[tokio::test]
async fn a_services_pods_have_their_roles_if_the_shim_may_read_pods() {
    let (cluster, fleet) = (Cluster::start().await, reachable_fleet(1).await);
    let role = |role| json!({"name": "a", "labels": {"llm-d.ai/role": role}});
    cluster.add_pod(role("decode")).await;
    let port = ("http", fleet[0].addr().port());
    cluster.add_endpoint("a", port, json!({})).await;
    let quoted = json!({"service": "vllm", "port": port.1.to_string()});
    let up = cluster.follow(quoted).await;
    assert_eq!(up.admin.column("role").await, ["decode"]);
    let patch = json!({"metadata": role("prefill-decode")});
    cluster
        .call(Method::PATCH, &format!("{PODS}/a"), &patch)
        .await;
    up.admin.column_becomes("role", ["prefill-decode"]).await;

    let rule = json!({"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]});
    let path = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles/warmpath";
    cluster
        .call(Method::PATCH, path, &json!({"rules": [rule]}))
        .await;
    let mut up = cluster.follow(json!({"service": "vllm"})).await;
    up.client.reaches(&[0]).await;
    up.process.logs("list and watch pods").await;
    up.admin.problem_becomes(None).await;
}

#[tokio::test]
async fn a_pod_of_an_inference_pool_is_a_replica_only_on_its_active_ports() {
    let (cluster, fleet) = (Cluster::start().await, quick_fleet(3).await);
    let ports = [0, 1, 2].map(|replica| fleet[replica].addr().port());
    cluster.add_local_pool(&ports).await;
    let pod = format!("{PODS}/a");
    let up = cluster.follow(json!({"inference_pool": "llm"})).await;
    let urls = fleet.urls();
    up.admin.serves(&urls).await;
    for (domain, active, served) in [
        (
            "inference.networking.k8s.io",
            ports[2].to_string(),
            &urls[2..],
        ),
        (
            "llm-d.ai",
            format!("{}, {},1,x", ports[0], ports[1]),
            &urls[..2],
        ),
        ("llm-d.ai", String::new(), &[]),
    ] {
        let patch =
            json!({"metadata": {"annotations": {format!("{domain}/active-ports"): active}}});
        cluster.call(Method::PATCH, &pod, &patch).await;
        up.admin.serves(served).await;
    }
}
