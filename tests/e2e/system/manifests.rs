//! `envoy/kubernetes` and `envoy/gateways`, as far as they go without a kubelet or a control plane.
//! `kubectl` must be on `PATH`.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use warmpath_core::config::parse_document;

use super::cluster::Cluster;
use crate::harness::{
    Deployment, Guide, Outcome, Port, Process, Scratch, eventually, filter_configurations,
    served_by, slow_fleet,
};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../envoy");
const IMAGE: &str = concat!("warmpath:", env!("CARGO_PKG_VERSION"));
const LINK: &str = "/run/warmpath/link.sock";
const MODULE: &str = "/run/warmpath/warmpath.wasm";
/// The wasm filter inside its matcher.
const WASM: &str = "/typed_config/extension_config";
const DOCUMENT: &str = "/typed_config/config/configuration/value";

fn read(path: &str) -> String {
    fs::read_to_string(format!("{DIRECTORY}/{path}")).unwrap()
}

fn parse(text: &str) -> Value {
    parse_document(text.as_bytes()).unwrap()
}

/// The first object of a kind in a file.
fn object(path: &str, kind: &str) -> Value {
    let text = read(path);
    let mut objects = text.split("\n---\n").map(parse);
    objects.find(|object| object["kind"] == kind).unwrap()
}

/// What `filter.yaml` delivers, as it would stand in a listener.
fn filter() -> Value {
    let resource = &parse(&read("kubernetes/filter.yaml"))["resources"][0];
    json!({"name": resource["name"], "typed_config": resource["typed_config"]})
}

fn document(filter: &Value) -> &str {
    let wasm = filter.pointer(WASM).unwrap_or(filter);
    wasm.pointer(DOCUMENT).unwrap().as_str().unwrap()
}

/// The pod's bootstrap with `filter` in its listeners, where `check` and validation can see it.
fn bootstrap_with(filter: &Value) -> Value {
    let mut bootstrap = parse(&read("kubernetes/envoy.yaml"));
    let listeners = bootstrap["static_resources"]["listeners"].as_array_mut();
    for listener in listeners.unwrap() {
        listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"][1] =
            filter.clone();
    }
    bootstrap
}

/// Moves the pod's directories into `scratch`.
pub fn localize(text: &str, scratch: &Scratch) -> String {
    let directory = scratch.path("");
    text.replace("/run/warmpath/", &directory)
        .replace("/etc/warmpath/", &directory)
}

/// Envoy takes the bootstrap, and `check` has no warning about it.
async fn assert_valid(bootstrap: &Value) {
    let Deployment { scratch, .. } = &Deployment::new().await;
    let path = scratch.write("envoy.json", localize(&bootstrap.to_string(), scratch));
    let checked = scratch.run(&["check", &path]).await;
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
    let mut envoy = Command::new(warmpath::locate_envoy().unwrap());
    envoy.args(["--mode", "validate", "--config-path", &path]);
    let validated = Process::spawn(&mut envoy).exit().await;
    assert_eq!(validated.code, Some(0), "{}", validated.stderr);
}

impl Cluster {
    /// A pod template that the level would refuse draws a warning there.
    pub async fn restricted() -> Self {
        let cluster = Self::start().await;
        let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
        let patch = json!({"metadata": {"labels": labels}});
        cluster
            .call(Method::PATCH, "/api/v1/namespaces/default", &patch)
            .await;
        let pod = json!({"containers": [{"name": "root", "image": IMAGE}]});
        eventually("the level to hold", async || {
            let applied = cluster.apply_object(&deployment(&pod)).await;
            applied.stderr.contains("violate PodSecurity")
        })
        .await;
        cluster
    }

    async fn apply(&self, source: [&str; 2]) -> Outcome {
        let cache = Scratch::new();
        let mut kubectl = Command::new("kubectl");
        kubectl
            .args(["--kubeconfig", &self.kubeconfig("admin")])
            .args(["--cache-dir", &cache.path("")])
            .args(["apply", "--dry-run=server", "--validate=strict"])
            .args(source);
        Process::spawn(&mut kubectl).exit().await
    }

    pub async fn apply_object(&self, object: &Value) -> Outcome {
        let scratch = Scratch::new();
        let path = scratch.write("object.json", object.to_string());
        self.apply(["--filename", &path]).await
    }
}

#[track_caller]
pub fn assert_accepted(applied: &Outcome) {
    assert_eq!((applied.code, &*applied.stderr), (Some(0), ""));
}

fn deployment(pod: &Value) -> Value {
    let labels = json!({"app": "test"});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "test"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

#[tokio::test]
async fn a_restricted_namespace_accepts_the_manifests() {
    let cluster = Cluster::restricted().await;
    let applied = cluster
        .apply(["--kustomize", &format!("{DIRECTORY}/kubernetes")])
        .await;
    assert_accepted(&applied);
    assert_eq!(applied.stdout.lines().count(), 8, "{applied:?}");
}

#[tokio::test]
async fn a_restricted_namespace_accepts_what_the_recipes_add_to_a_gateways_pod() {
    let proxy = object("gateways/envoy-gateway.yaml", "EnvoyProxy");
    let added = &proxy["spec"]["provider"]["kubernetes"]["envoyDeployment"];
    let envoy_gateway = json!({
        "initContainers": added["initContainers"],
        "containers": [added["container"]],
        "volumes": added["pod"]["volumes"],
    });
    let overlay = &object("gateways/istio.yaml", "ConfigMap")["data"]["deployment"];
    let istio = parse(overlay.as_str().unwrap())["spec"]["template"]["spec"].take();

    let cluster = Cluster::restricted().await;
    for (name, mut pod) in [("envoy-gateway", envoy_gateway), ("istio", istio)] {
        // The control plane gives these.
        for key in ["image", "securityContext"] {
            pod["containers"][0][key] = pod["initContainers"][0][key].clone();
        }
        pod["containers"][0]["name"] = "envoy".into();
        assert_accepted(&cluster.apply_object(&deployment(&pod)).await);
        let binding = object(&format!("gateways/{name}.yaml"), "RoleBinding");
        assert_accepted(&cluster.apply_object(&binding).await);
    }
}

#[test]
fn every_image_is_of_this_version() {
    for path in [
        "kubernetes/deployment.yaml",
        "gateways/envoy-gateway.yaml",
        "gateways/istio.yaml",
    ] {
        let text = read(path);
        let images = text.matches(" image: ").count();
        assert_eq!(text.matches(&format!(" image: {IMAGE}\n")).count(), images);
    }
}

#[tokio::test]
async fn the_pods_envoy_and_filter_add_up_to_a_plain_envoy_config() {
    let (scratch, filter) = (Scratch::new(), filter());
    let shown = Guide::read("how-to/kubernetes.md").configuration("warmpath.yaml");
    assert_eq!(parse(document(&filter)), shown);
    let config = format!("{}queue_timeout: 20m", document(&filter));
    let config = scratch.write("warmpath.yaml", config);
    let mut command = scratch.warmpath(&["envoy-config", "--config", &config]);
    command.args(["--listen", "0.0.0.0:8080", "--link", LINK, "--wasm", MODULE]);
    command.args(["--access-log", "/dev/stdout"]);
    let mut printed = parse(&Process::spawn(&mut command).exit().await.stdout);
    let bootstrap = bootstrap_with(&filter);
    assert_valid(&bootstrap).await;

    printed["admin"] = bootstrap["admin"].clone();
    // `envoy-config` formats the configuration differently.
    for configuration in filter_configurations(&mut printed) {
        configuration["value"] = document(&filter).into();
    }
    assert_eq!(
        bootstrap, printed,
        "bring filter.yaml in line with the filter in envoy/envoy.yaml"
    );
}

#[tokio::test]
async fn the_recipes_patch_in_the_same_filter_and_clusters() {
    let policy = object("gateways/envoy-gateway.yaml", "EnvoyPatchPolicy");
    let envoy_gateway = |index: usize| &policy["spec"]["jsonPatches"][index]["operation"]["value"];
    let patches = object("gateways/istio.yaml", "EnvoyFilter");
    let istio = |index: usize| &patches["spec"]["configPatches"][index]["patch"]["value"];
    let clusters = &bootstrap_with(&filter())["static_resources"]["clusters"];
    let balancer = "load_balancing_policy";
    assert_eq!(istio(1)[balancer], clusters[0][balancer]);

    for (shim, patched) in [(envoy_gateway(0), envoy_gateway(1)), (istio(0), istio(3))] {
        assert_eq!(*shim, clusters[1]);
        assert_eq!(parse(document(patched))["envoy"]["eds"], false);
        let shown = Guide::read("how-to/gateways.md").configuration("warmpath.yaml");
        assert_eq!(parse(document(patched)), shown);
        let mut expected = filter().pointer(WASM).unwrap().clone();
        *expected.pointer_mut(DOCUMENT).unwrap() = document(patched).into();
        assert_eq!(*patched, expected);
        // The recipes leave the access log to the gateway.
        let mut bootstrap = bootstrap_with(patched);
        let listener = &mut bootstrap["static_resources"]["listeners"][0];
        listener["filter_chains"][0]["filters"][0]["typed_config"]["access_log"] = json!([]);
        assert_valid(&bootstrap).await;
    }
}

/// Publishes `filter.yaml` with another document as the kubelet does, by moving the link `..data`.
fn publish(scratch: &Scratch, version: &str, document: &Value) {
    let mut file = parse(&localize(&read("kubernetes/filter.yaml"), scratch));
    let wasm = file["resources"][0].pointer_mut(WASM).unwrap();
    *wasm.pointer_mut(DOCUMENT).unwrap() = document.to_string().into();
    let path = |name: &str| scratch.path(&format!("filter/{name}"));
    fs::create_dir_all(path(version)).unwrap();
    fs::write(path(&format!("{version}/filter.yaml")), file.to_string()).unwrap();
    symlink(version, path("..data_tmp")).unwrap();
    fs::rename(path("..data_tmp"), path("..data")).unwrap();
    if !fs::exists(path("filter.yaml")).unwrap() {
        symlink("..data/filter.yaml", path("filter.yaml")).unwrap();
    }
}

#[tokio::test]
async fn a_stream_outlasts_a_changed_config_map_and_holds_up_the_pre_stop_hook() {
    let fleet = slow_fleet(2).await;
    let pod = Deployment::new().await;
    let (scratch, listen) = (&pod.scratch, pod.client.address);
    let reentry = Port::reserve();
    let only = |replica: usize| json!({"replicas": [fleet.urls()[replica]], "envoy": {"reentry_address": reentry.address}});
    publish(scratch, "..1", &only(0));
    let yaml = localize(&read("kubernetes/envoy.yaml"), scratch)
        .replace("0.0.0.0", "127.0.0.1")
        .replace("value: 9901", "value: 0")
        .replace("value: 8080", &format!("value: {}", listen.port()))
        .replace("value: 9191", &format!("value: {}", reentry.address.port()));
    let shim = pod.shim().await;
    let mut envoy = pod
        .envoy_with(&yaml, |command| {
            command.args(["--admin-address-path", "admin", "--drain-time-s", "0"])
        })
        .await;
    shim.admin.ready().await;
    let stream = pod.client.hold("hello").await;
    assert_eq!(served_by(stream.headers()), 0);

    publish(scratch, "..2", &only(1));
    pod.client.reaches(&[1]).await;
    publish(scratch, "..3", &json!({"replicaz": []}));
    envoy.logs("invalid Warmpath configuration").await;
    assert_eq!(pod.client.ask("hello").await, 1);

    let admin = fs::read_to_string(scratch.path("admin")).unwrap();
    let hook = read("kubernetes/drain").replace("127.0.0.1/9901", &admin.replace(':', "/"));
    let mut hook = Process::spawn(Command::new("bash").arg(scratch.write("drain", hook)));
    eventually("the listener to close", async || {
        TcpStream::connect(listen).await.is_err()
    })
    .await;
    // Past the hook's first look at the requests in flight, of which the stream is the only one.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert!(hook.is_running());
    drop(stream);
    let ended = hook.exit().await;
    assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
}
