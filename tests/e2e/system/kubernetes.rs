//! Discovery against a real `kube-apiserver` and `etcd`, which must be on `PATH`.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use http::Method;
use serde_json::{Value, json};
use warmpath_core::config::parse_document;
use warmpath_fleet::{Fleet, Replica, ReplicaConfig};

use crate::harness::{ANY_PORT, Client, Process, Scratch, Up, eventually, quick};

const RBAC: &str = include_str!("../../../examples/kubernetes/rbac.yaml");
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const POOLS: &str = "/apis/inference.networking.k8s.io/v1/namespaces/default/inferencepools";
const PODS: &str = "/api/v1/namespaces/default/pods";

struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    ports: [u16; 3],
    scratch: Scratch,
}

/// An EndpointSlice may not hold a loopback address.
fn own_address() -> Ipv4Addr {
    let listed = Command::new("hostname").arg("-I").output().unwrap().stdout;
    let listed = String::from_utf8(listed).unwrap();
    let found = listed.split_whitespace().find_map(|ip| ip.parse().ok());
    found.expect("this test needs an IPv4 address beside loopback")
}

impl Cluster {
    async fn start() -> Self {
        let scratch = Scratch::new();
        let ports = [(); 3]
            .map(|()| TcpListener::bind(ANY_PORT).unwrap())
            .map(|free| free.local_addr().unwrap().port());
        let [clients, peers] = [ports[1], ports[2]].map(|port| format!("http://127.0.0.1:{port}"));
        let etcd = Process::spawn(Command::new("etcd").args([
            "--data-dir",
            &scratch.path("etcd"),
            "--unsafe-no-fsync",
            "--listen-peer-urls",
            &peers,
            "--listen-client-urls",
            &clients,
            "--advertise-client-urls",
            &clients,
        ]));
        let key = rcgen::KeyPair::generate().unwrap();
        scratch.write("key.pem", key.serialize_pem() + &key.public_key_pem());
        scratch.write(
            "tokens.csv",
            "admin,admin,1,system:masters\nshim,system:serviceaccount:default:warmpath,2\n",
        );
        let mut cluster = Self {
            api_server: None,
            _etcd: etcd,
            ports,
            scratch,
        };
        cluster.start_api_server().await;
        for object in RBAC.split("---") {
            let object = parse_document(object.as_bytes()).unwrap();
            let version = object["apiVersion"].as_str().unwrap();
            let root = if version == "v1" { "api" } else { "apis" };
            let kind = object["kind"].as_str().unwrap().to_lowercase();
            cluster
                .call(
                    Method::POST,
                    &format!("/{root}/{version}/namespaces/default/{kind}s"),
                    &object,
                )
                .await;
        }
        cluster
    }

    async fn start_api_server(&mut self) {
        let mut command = Command::new("kube-apiserver");
        command.current_dir(self.scratch.path("")).args([
            &format!("--secure-port={}", self.ports[0]),
            &format!("--etcd-servers=http://127.0.0.1:{}", self.ports[1]),
            &format!("--advertise-address={}", own_address()),
            "--bind-address=127.0.0.1",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        ]);
        self.api_server = Some(Process::spawn(&mut command));
        self.call(Method::GET, "/readyz", &Value::Null).await;
    }

    /// Repeats the call until it succeeds, since a new server or kind takes a while.
    async fn call(&self, method: Method, path: &str, body: &Value) {
        let client = Client::builder()
            .danger_accept_invalid_certs(true)
            .build()
            .unwrap();
        let kind = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        eventually(&format!("{method} {path}"), async || {
            let request = client.request(
                method.clone(),
                format!("https://127.0.0.1:{}{path}", self.ports[0]),
            );
            let reply = request
                .bearer_auth("admin")
                .header("content-type", kind)
                .body(body.to_string())
                .send()
                .await;
            let status = reply.as_ref().map_or(0, |reply| reply.status().as_u16());
            assert!(
                ![400, 422].contains(&status),
                "{}",
                reply.unwrap().text().await.unwrap()
            );
            (200..300).contains(&status)
        })
        .await;
    }

    async fn follow(&self, mut object: Value) -> Up {
        let server = json!({"server": format!("https://127.0.0.1:{}", self.ports[0]), "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "shim"}}],
        });
        object["kubeconfig"] = self
            .scratch
            .write("kubeconfig", kubeconfig.to_string())
            .into();
        Up::start(json!({"discovery": {"kubernetes": object}, "policy": "round-robin"})).await
    }

    async fn add_slice(&self, service: &str, replica: &Replica) {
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
    let Up { client, admin, .. } = &cluster.follow(json!({"service": "vllm"})).await;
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

    cluster.api_server = None;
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
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    let definition = json!({
        "metadata": {"name": "inferencepools.inference.networking.k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {"group": "inference.networking.k8s.io", "scope": "Namespaced", "names": {"plural": "inferencepools", "kind": "InferencePool"}, "versions": [version]},
    });
    cluster
        .call(
            Method::POST,
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            &definition,
        )
        .await;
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
            "apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool", "metadata": {"name": "llm"},
            "spec": {"selector": {"matchLabels": {"app": app}}, "targetPorts": [{"number": port}]},
        })
    };
    cluster.call(Method::POST, POOLS, &selecting("llama")).await;

    let Up { client, admin, .. } = &cluster.follow(json!({"inference_pool": "llm"})).await;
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
