//! A real `kube-apiserver` and `etcd`, which must be on `PATH`.

use std::net::Ipv4Addr;
use std::process::Command;

use http::Method;
use serde_json::{Value, json};
use warmpath_core::config::parse_document;

use crate::harness::{Client, Port, Process, Scratch, eventually};

const RBAC: &str = include_str!("../../../examples/kubernetes/rbac.yaml");
pub const POOL_API: &str = "inference.networking.k8s.io/v1";

pub struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    ports: [Port; 3],
    scratch: Scratch,
}

/// An EndpointSlice may not hold a loopback address.
pub fn own_address() -> Ipv4Addr {
    let listed = Command::new("hostname").arg("-I").output().unwrap().stdout;
    let listed = String::from_utf8(listed).unwrap();
    let found = listed.split_whitespace().find_map(|ip| ip.parse().ok());
    found.expect("this test needs an IPv4 address beside loopback")
}

/// The API's path for the objects of a kind, in the namespace `default`.
pub fn path_of(api: &str, kind: &str) -> String {
    let root = if api == "v1" { "api" } else { "apis" };
    format!("/{root}/{api}/namespaces/default/{}", plural(kind))
}

fn plural(kind: &str) -> String {
    (kind.to_lowercase() + "s").replace("policys", "policies")
}

impl Cluster {
    pub async fn start() -> Self {
        let scratch = Scratch::new();
        let ports = [(); 3].map(|()| Port::for_server());
        let [clients, peers] = [ports[1].url(), ports[2].url()];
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
            "admin,admin,1,system:masters\n\
             shim,system:serviceaccount:default:warmpath,2\n\
             chart,system:serviceaccount:default:llm-warmpath,3\n",
        );
        let mut cluster = Self {
            api_server: None,
            _etcd: etcd,
            ports,
            scratch,
        };
        cluster.start_api_server().await;
        for object in RBAC.split("---") {
            cluster
                .create(&parse_document(object.as_bytes()).unwrap())
                .await;
        }
        cluster
    }

    pub async fn start_api_server(&mut self) {
        let mut command = Command::new("kube-apiserver");
        command.current_dir(self.scratch.path("")).args([
            &format!("--secure-port={}", self.ports[0].address.port()),
            &format!("--etcd-servers={}", self.ports[1].url()),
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
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> Value {
        let mut answer = Value::Null;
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
                format!("https://{}{path}", self.ports[0].address),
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
            if let Ok(reply) = reply {
                let body = reply.bytes().await.unwrap_or_default();
                answer = serde_json::from_slice(&body).unwrap_or_default();
            }
            (200..300).contains(&status)
        })
        .await;
        answer
    }

    /// Creates an object in the namespace `default`.
    pub async fn create(&self, object: &Value) {
        let [api, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap());
        self.call(Method::POST, &path_of(api, kind), object).await;
    }

    pub async fn get(&self, api: &str, kind: &str, name: &str) -> Value {
        let path = format!("{}/{name}", path_of(api, kind));
        self.call(Method::GET, &path, &Value::Null).await
    }

    pub async fn change(&self, api: &str, kind: &str, name: &str, spec: Value) {
        let path = format!("{}/{name}", path_of(api, kind));
        self.call(Method::PATCH, &path, &json!({"spec": spec}))
            .await;
    }

    pub async fn delete(&self, api: &str, kind: &str, name: &str) {
        let path = format!("{}/{name}", path_of(api, kind));
        self.call(Method::DELETE, &path, &json!({})).await;
    }

    /// Defines a kind that takes any fields.
    pub async fn define(&self, api: &str, kind: &str) {
        let ((group, version), plural) = (api.split_once('/').unwrap(), plural(kind));
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let version = json!({"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": [version]},
        });
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        self.call(Method::POST, path, &definition).await;
        self.call(Method::GET, &path_of(api, kind), &Value::Null)
            .await;
    }

    /// Adds a ready pod at 127.0.0.1, with the label `app: llm`.
    pub async fn add_local_pod(&self) {
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "labels": {"app": "llm"}},
            "spec": {"containers": [{"name": "engine", "image": "engine"}]},
        });
        self.create(&pod).await;
        let status =
            json!({"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
        let path = path_of("v1", "Pod") + "/a/status";
        self.call(Method::PATCH, &path, &json!({"status": status}))
            .await;
    }

    /// Adds the InferencePool `llm`, whose replicas are these ports of a local pod.
    pub async fn add_local_pool(&self, ports: &[u16]) {
        self.define(POOL_API, "InferencePool").await;
        let ports = Vec::from_iter(ports.iter().map(|port| json!({"number": port})));
        let pool = json!({
            "apiVersion": POOL_API, "kind": "InferencePool", "metadata": {"name": "llm"},
            "spec": {"selector": {"matchLabels": {"app": "llm"}}, "targetPorts": ports},
        });
        self.create(&pool).await;
        self.add_local_pod().await;
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    /// The path of a kubeconfig for `admin`, `shim`, or `chart`, the account of the release `llm`.
    pub fn kubeconfig(&self, user: &str) -> String {
        let server = json!({"server": format!("https://{}", self.ports[0].address), "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": user}}],
        });
        self.scratch.write(user, kubeconfig.to_string())
    }
}
