//! `envoy/kubernetes`, installed by the guide's commands on a real API server. In place of a
//! kubelet, the test runs each container's command, with its variables and its files.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use warmpath_fleet::{Fleet, ReplicaConfig};

use super::Service;
use super::cluster::{Cluster, own_address};
use super::manifests::localize;
use super::redis::call;
use crate::harness::markdown::{Page, in_repository};
use crate::harness::{
    ANY_PORT, Admin, CHAT, Deployment, Process, Scratch, chat, edited, eventually, gate, quick,
    text,
};

/// What the guide's commands have created, with Redis running and four replicas behind `vllm`.
struct Installation {
    cluster: Cluster,
    fleet: Fleet,
    redis: Service,
    /// Redis's address inside the cluster.
    redis_name: String,
}

struct Pod {
    local: Deployment,
    admin: Admin,
    envoy: Process,
    _shim: Process,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The variables that a container takes from Secrets, without the optional ones.
async fn secrets(cluster: &Cluster, container: &Value) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for variable in items(&container["env"]) {
        let source = &variable["valueFrom"]["secretKeyRef"];
        if source.is_object() && source["optional"] != true {
            let secret = cluster.get("v1", "Secret", string(&source["name"])).await;
            let secret: Secret = serde_json::from_value(secret).unwrap();
            let value = secret.data.unwrap().remove(string(&source["key"])).unwrap();
            found.push((
                string(&variable["name"]).into(),
                String::from_utf8(value.0).unwrap(),
            ));
        }
    }
    found
}

async fn follow_the_guide(cluster: &Cluster) {
    let page = Page::read(in_repository("docs/how-to/kubernetes.md"));
    let blocks = page
        .blocks
        .iter()
        .filter(|it| it.heading.ends_with("Apply the manifests"));
    let script = String::from_iter(blocks.map(|block| &*block.text));
    let home = Scratch::new();
    let mut shell = Command::new("bash");
    shell
        .args(["-euc", &script])
        .current_dir(in_repository(""))
        .env("HOME", home.path(""))
        .env("KUBECONFIG", cluster.kubeconfig("admin"));
    let applied = Process::spawn(&mut shell).exit().await;
    assert_eq!(applied.code, Some(0), "{applied:?}");
}

/// Runs Redis's container, and returns the address that its Service gives it.
async fn start_redis(cluster: &Cluster) -> (Service, String) {
    let service = cluster.get("v1", "Service", "warmpath-redis").await;
    let deployment = cluster.get("apps/v1", "Deployment", "warmpath-redis").await;
    let template = &deployment["spec"]["template"];
    let (container, port) = (
        &template["spec"]["containers"][0],
        &service["spec"]["ports"][0],
    );
    assert_eq!(service["spec"]["selector"], template["metadata"]["labels"]);
    assert_eq!(port["targetPort"], container["ports"][0]["name"]);

    let (mut redis, variables) = (Service::prepare(), secrets(cluster, container).await);
    let mut command = Command::new(string(&container["command"][0]));
    for argument in items(&container["args"]).map(string) {
        let variable = variables
            .iter()
            .find(|(name, _)| argument == format!("$({name})"));
        match argument.parse::<u64>().ok() == container["ports"][0]["containerPort"].as_u64() {
            true => command.arg(redis.address.port().to_string()),
            false => command.arg(variable.map_or(argument, |(_, value)| value)),
        };
    }
    command
        .args(["--bind", "127.0.0.1"])
        .current_dir(redis.scratch.path(""));
    redis.command = Some(command);
    redis.restart().await;
    (redis, format!("warmpath-redis:{}", port["port"]))
}

impl Installation {
    async fn start() -> Self {
        let cluster = Cluster::start().await;
        let addr = (own_address(), 0).into();
        let fleet = Fleet::start(4, ReplicaConfig { addr, ..quick() })
            .await
            .unwrap();
        for replica in 0..4 {
            cluster.add_slice("vllm", &fleet[replica]).await;
        }
        follow_the_guide(&cluster).await;
        let (redis, redis_name) = start_redis(&cluster).await;
        Self {
            cluster,
            fleet,
            redis,
            redis_name,
        }
    }

    /// The Deployment's two pods, once they have met. `settings` are added to `filter.yaml`.
    async fn pods(&self, settings: Value) -> [Pod; 2] {
        let deployment = self.cluster.get("apps/v1", "Deployment", "warmpath").await;
        assert_eq!(deployment["spec"]["replicas"], 2);
        let spec = &deployment["spec"]["template"]["spec"];
        let pods = [
            self.pod(spec, settings.clone()).await,
            self.pod(spec, settings).await,
        ];
        for Pod { admin, .. } in &pods {
            admin.metric_becomes("warmpath_peers{", 1).await;
            admin.serves(&self.fleet.urls()).await;
            admin.problem_becomes(None).await;
        }
        pods
    }

    async fn pod(&self, spec: &Value, mut settings: Value) -> Pod {
        let local = Deployment::new().await;
        let (scratch, listen, reentry) =
            (&local.scratch, local.client.address, local.reentry.address);
        // The pods share a machine, which may be busy.
        settings["envoy"] = json!({"reentry_address": reentry});
        settings["hang_timeout"] = "10m".into();
        for volume in items(&spec["volumes"]).filter(|it| it["configMap"].is_object()) {
            let (directory, name) = (
                string(&volume["name"]),
                string(&volume["configMap"]["name"]),
            );
            fs::create_dir(scratch.path(directory)).unwrap();
            let config_map = self.cluster.get("v1", "ConfigMap", name).await;
            for (file, content) in config_map["data"].as_object().unwrap() {
                let mut content = localize(string(content), scratch);
                if file == "filter.yaml" {
                    for (key, value) in settings.as_object().unwrap() {
                        content += &format!("{:16}{key}: {value}\n", "");
                    }
                    content = edited(&content, "redis: {", "redis: {timeout: 20s, ");
                }
                let content = content
                    .replace(&self.redis_name, &self.redis.address.to_string())
                    .replace("0.0.0.0", "127.0.0.1")
                    .replace("value: 9901", "value: 0")
                    .replace("value: 8080}", &format!("value: {}}}", listen.port()))
                    .replace("value: 9191}", &format!("value: {}}}", reentry.port()));
                scratch.write(&format!("{directory}/{file}"), content);
            }
        }
        let arguments = |container: &Value| {
            let local = |it| localize(string(it), scratch).replace("0.0.0.0:9190", ANY_PORT);
            Vec::from_iter(items(&container["args"]).map(local))
        };
        let container = &spec["initContainers"][1];
        let mut shim = Process::spawn(
            scratch
                .warmpath(&[])
                .args(arguments(container))
                .envs(secrets(&self.cluster, container).await)
                // Otherwise the shims would find one key on this machine.
                .env("XDG_STATE_HOME", scratch.path("state"))
                .env("KUBECONFIG", self.cluster.kubeconfig("shim")),
        );
        let admin = Admin::new(shim.logged_address("admin on http://").await);
        let mut envoy = Command::new(warmpath::locate_envoy().unwrap());
        let envoy = Process::spawn(envoy.args(arguments(&spec["containers"][0])));
        admin.ready().await;
        eventually("Envoy to listen", async || {
            TcpStream::connect(listen).await.is_ok()
        })
        .await;
        Pod {
            local,
            admin,
            envoy,
            _shim: shim,
        }
    }
}

impl Pod {
    /// Waits until this pod has heard where `prompt` is cached, and that the replica is idle.
    async fn hears_of(&self, prompt: &str) {
        eventually("the other pod's request and its end", async || {
            let answer = self
                .admin
                .client
                .post("/v1/explain", &chat(prompt))
                .await
                .json();
            let best = &answer["rounds"][0]["candidates"][0];
            best["cached_tokens"].as_u64() > Some(900) && best["requests"] == 0
        })
        .await;
    }

    fn access_log(&self) -> Vec<Value> {
        let log = self.envoy.log();
        log.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }
}

#[tokio::test]
async fn a_conversation_keeps_its_replica_through_either_pod_and_each_turn_is_logged() {
    let installation = Installation::start().await;
    assert!(call(&installation.redis, &["PING"]).starts_with("NOAUTH"));
    let pods = installation.pods(json!({})).await;
    let mut homes = BTreeSet::new();
    for seed in 0..8 {
        let (from, to) = (&pods[seed % 2], &pods[1 - seed % 2]);
        let home = from.local.client.ask(&text(seed, 1000)).await;
        to.hears_of(&text(seed, 1100)).await;
        assert_eq!(to.local.client.ask(&text(seed, 1100)).await, home);
        homes.insert(home);
    }
    assert!(homes.len() > 1, "one replica got every conversation");

    for pod in &pods {
        eventually("a line for each request", async || {
            pod.access_log().len() == 8
        })
        .await;
        let lines = pod.access_log();
        assert!(
            lines
                .iter()
                .all(|it| it["status"] == 200 && it["replica"].is_string()),
            "{lines:?}"
        );
        let by_prefix = lines.iter().filter(|line| line["reason"] == "prefix");
        assert_eq!(by_prefix.count(), 4, "{lines:?}");
    }
}

#[tokio::test]
async fn a_quota_in_the_shipped_redis_counts_both_pods_requests() {
    let installation = Installation::start().await;
    let params = json!({"limit": 3, "window": "1h", "address": installation.redis_name});
    let pods = installation
        .pods(json!({"gate": gate("redis-quota", params)}))
        .await;
    let mut statuses = Vec::new();
    for pod in pods.iter().cycle().take(6) {
        statuses.push(pod.local.client.post(CHAT, &chat("hi")).await.status);
    }
    assert_eq!(statuses, [200, 200, 200, 429, 429, 429]);
}
