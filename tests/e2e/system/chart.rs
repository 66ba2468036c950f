//! `charts/warmpath`, installed on a real API server. `helm` and `kubectl` must be on `PATH`.

use std::process::Command;

use serde_json::{Value, json};
use warmpath_core::config::parse_document;
use warmpath_fleet::{Fleet, ReplicaConfig};

use super::cluster::{Cluster, POOL_API, own_address};
use super::manifests::assert_accepted;
use crate::harness::{
    ANY_PORT, Guide, Outcome, Picker, Process, Proxy, Scratch, eventually, quick, quick_fleet,
};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/warmpath");
/// The name of most objects of the release `llm`.
const NAME: &str = "llm-warmpath";
const ROUTE_API: &str = "gateway.networking.k8s.io/v1";

fn proxy_values() -> Value {
    Guide::read("how-to/helm.md").configuration("values.yaml")
}

fn picker_values() -> Value {
    Guide::read("how-to/endpoint-picker.md").configuration("values.yaml")
}

/// Runs a command of `helm` for the release `llm`. Each of `values` overrides those before it.
async fn helm(command: &[&str], values: &[&Value]) -> Outcome {
    let scratch = Scratch::new();
    let mut helm = scratch.command("helm", command);
    helm.args(["llm", CHART, "--namespace", "default"])
        .env("HOME", scratch.path(""))
        .env_remove("KUBECONFIG");
    for (number, values) in values.iter().enumerate() {
        let file = scratch.write(&format!("{number}.json"), values.to_string());
        helm.args(["--values", &file]);
    }
    Process::spawn(&mut helm).exit().await
}

async fn install(cluster: &Cluster, values: &[&Value]) {
    let kubeconfig = cluster.kubeconfig("admin");
    let command = ["upgrade", "--install", "--kubeconfig", &kubeconfig];
    assert_accepted(&helm(&command, values).await);
}

async fn render(values: &[&Value]) -> Vec<Value> {
    let rendered = helm(&["template"], values).await;
    assert_accepted(&rendered);
    let objects = rendered.stdout.split("\n---\n");
    let parse = |text: &str| parse_document(text.as_bytes()).unwrap();
    objects.map(parse).collect()
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind);
    found.unwrap_or_else(|| panic!("there is no {kind}"))
}

fn pod(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]
}

fn arguments(deployment: &Value) -> Vec<&str> {
    let arguments = pod(deployment)["containers"][0]["args"].as_array().unwrap();
    arguments.iter().map(|it| it.as_str().unwrap()).collect()
}

/// Writes the ConfigMap's file where the pod's command reads it, and has `check` approve of it.
async fn mount(config_map: &Value, scratch: &Scratch) {
    let text = config_map["data"]["warmpath.yaml"].as_str().unwrap();
    let path = scratch.write("warmpath.yaml", text);
    assert_accepted(&scratch.run(&["check", &path]).await);
}

/// The installed pod's command, on ports of its own, with the permissions of the pod's account.
async fn pod_command(cluster: &Cluster, scratch: &Scratch) -> Command {
    mount(&cluster.get("v1", "ConfigMap", NAME).await, scratch).await;
    let deployment = cluster.get("apps/v1", "Deployment", NAME).await;
    assert_eq!(pod(&deployment)["serviceAccountName"], NAME);
    assert_eq!(pod(&deployment)["automountServiceAccountToken"], true);
    let mut command = scratch.warmpath(&[]);
    for argument in arguments(&deployment) {
        command.arg(match argument.split_once("=0.0.0.0:") {
            Some((flag, _)) => format!("{flag}={ANY_PORT}"),
            None => argument.replace("/etc/warmpath/config/", &scratch.path("")),
        });
    }
    command.env("KUBECONFIG", cluster.kubeconfig("chart"));
    command
}

#[tokio::test]
async fn the_guides_proxy_serves_a_service_and_takes_up_an_upgrade_in_place() {
    let cluster = Cluster::restricted().await;
    let addr = (own_address(), 0).into();
    let fleet = Fleet::start(1, ReplicaConfig { addr, ..quick() });
    let fleet = fleet.await.unwrap();
    cluster.add_slice("vllm", &fleet[0]).await;
    install(&cluster, &[&proxy_values()]).await;

    let scratch = Scratch::new();
    let process = Process::spawn(&mut pod_command(&cluster, &scratch).await);
    let up = Proxy::listening(process, scratch).await;
    up.admin.ready().await;
    up.client.reaches(&[0]).await;
    up.admin.problem_becomes(None).await;
    eventually("a line of the access log", async || {
        up.process
            .log()
            .contains(r#""path":"/v1/chat/completions""#)
    })
    .await;

    let deployed = async || cluster.get("apps/v1", "Deployment", NAME).await["spec"].take();
    let before = deployed().await;
    // Helm reads numbers as floats, which it may print with an exponent.
    let change = json!({"config": {"policy": "round-robin", "max_queued_bytes": 2_000_000_000}});
    install(&cluster, &[&proxy_values(), &change]).await;
    mount(&cluster.get("v1", "ConfigMap", NAME).await, &up.scratch).await;
    eventually("the new policy", async || {
        let status = up.command(&["status"]).exit().await;
        status.stdout.contains("round-robin")
    })
    .await;
    assert_eq!(deployed().await, before);
}

#[tokio::test]
async fn the_guides_picker_serves_the_pool_that_names_it() {
    let (cluster, fleet) = (Cluster::restricted().await, quick_fleet(2).await);
    cluster.define(POOL_API, "InferencePool").await;
    cluster.define(ROUTE_API, "HTTPRoute").await;
    cluster
        .define("networking.istio.io/v1", "DestinationRule")
        .await;
    cluster.add_local_pod().await;
    let ports = [0, 1].map(|replica| fleet[replica].addr().port());
    let change =
        json!({"inferencePool": {"targetPorts": ports}, "config": {"policy": "round-robin"}});
    install(&cluster, &[&picker_values(), &change]).await;

    // From the route to the flag, each object names the next.
    let route = cluster.get(ROUTE_API, "HTTPRoute", NAME).await;
    let pool = route["spec"]["rules"][0]["backendRefs"][0]["name"].as_str();
    let pool = cluster.get(POOL_API, "InferencePool", pool.unwrap()).await;
    let picker = &pool["spec"]["endpointPickerRef"];
    let service = picker["name"].as_str().unwrap();
    let service = cluster.get("v1", "Service", service).await;
    let port = &service["spec"]["ports"][0];
    assert_eq!(port["port"], picker["port"]["number"]);
    let deployment = cluster.get("apps/v1", "Deployment", NAME).await;
    let labels = &deployment["spec"]["template"]["metadata"]["labels"];
    assert_eq!(service["spec"]["selector"], *labels);
    let opened = pod(&deployment)["containers"][0]["ports"].as_array();
    let mut opened = opened.unwrap().iter();
    let opened = opened.find(|it| it["name"] == port["targetPort"]).unwrap();
    let flag = format!("--listen=0.0.0.0:{}", opened["containerPort"]);
    assert!(arguments(&deployment).contains(&&*flag), "{deployment}");

    let scratch = Scratch::new();
    let process = Process::spawn(&mut pod_command(&cluster, &scratch).await);
    let picker = Picker::listening(process, scratch).await;
    picker.admin.serves(&fleet.urls()).await;
    picker.gateway().await.client.reaches(&[0, 1]).await;
    picker.admin.problem_becomes(None).await;
    let log = picker.process.log();
    assert!(!log.contains("must be allowed"), "{log}");
}

#[tokio::test]
async fn every_option_gives_objects_that_the_api_server_takes_and_flags_that_exist() {
    let cluster = Cluster::restricted().await;
    for (api, kind) in [
        (POOL_API, "InferencePool"),
        (ROUTE_API, "HTTPRoute"),
        ("networking.istio.io/v1", "DestinationRule"),
        ("networking.gke.io/v1", "HealthCheckPolicy"),
        ("networking.gke.io/v1", "GCPBackendPolicy"),
        ("monitoring.coreos.com/v1", "PodMonitor"),
    ] {
        cluster.define(api, kind).await;
    }
    let (proxy, picker) = (proxy_values(), picker_values());
    let claim = json!({
        "batch": {"existingClaim": "jobs"}, "service": {"type": "LoadBalancer"},
        "podMonitor": {"enabled": true}, "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"operator": "Exists"}], "imagePullSecrets": [{"name": "registry"}],
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    });
    let gke = json!({
        "gateway": {"provider": "gke"},
        "networkPolicy": {"from": [{"ipBlock": {"cidr": "10.129.0.0/23"}}]},
    });
    let envoy = json!({
        "gateway": {"provider": "envoy-ai-gateway", "hostnames": ["*.example.com"]},
        "batch": {"redis": "redis:6379", "url": "http://llm"}, "tlsSecret": "picker",
    });
    let several = Guide::read("how-to/helm.md").configuration("several.yaml");
    let scratch = Scratch::new();
    for values in [
        [&proxy, &claim],
        [&proxy, &several],
        [&picker, &gke],
        [&picker, &envoy],
    ] {
        let objects = render(&values).await;
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        assert_accepted(&cluster.apply_object(&list).await);
        mount(of_kind(&objects, "ConfigMap"), &scratch).await;
        let arguments = arguments(of_kind(&objects, "Deployment"));
        let help = scratch.run(&[arguments[0], "--help"]).await.stdout;
        for (flag, _) in arguments.iter().filter_map(|it| it.split_once('=')) {
            assert!(help.contains(&format!("{flag} <")), "no {flag} in {help}");
        }
    }
}

#[tokio::test]
async fn a_proxy_has_one_access_log_at_most() {
    for (change, expected) in [
        (json!({}), &["--access-log=/dev/stdout"][..]),
        (json!({"accessLog": false}), &[]),
        (
            json!({"extraArgs": ["--access-log=/tmp/log"]}),
            &["--access-log=/tmp/log"],
        ),
    ] {
        let objects = render(&[&proxy_values(), &change]).await;
        let mut flags = arguments(of_kind(&objects, "Deployment"));
        flags.retain(|flag| flag.starts_with("--access-log"));
        assert_eq!(flags, expected);
    }
}

#[tokio::test]
async fn a_picker_admits_only_its_gateways_pods() {
    let change = json!({"gateway": {"namespace": "edge"}, "networkPolicy": {"adminFrom": []}});
    let objects = render(&[&picker_values(), &change]).await;
    let label = "gateway.networking.k8s.io/gateway-name";
    let gateway = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "edge"}},
        "podSelector": {"matchExpressions": [{"key": label, "operator": "In", "values": ["inference"]}]},
    });
    let rules = of_kind(&objects, "NetworkPolicy")["spec"]["ingress"].as_array();
    let peers = Vec::from_iter(rules.unwrap().iter().map(|rule| &rule["from"]));
    assert_eq!(peers, [&json!([gateway])]);
}

#[tokio::test]
async fn a_pod_may_watch_only_what_its_configuration_follows() {
    let listed = json!({"config": {"discovery": null, "replicas": ["http://gpu-1:8000"]}});
    let objects = render(&[&proxy_values(), &listed]).await;
    assert!(objects.iter().all(|object| object["kind"] != "Role"));
    let deployment = of_kind(&objects, "Deployment");
    assert_eq!(pod(deployment)["automountServiceAccountToken"], false);
    let image = pod(deployment)["containers"][0]["image"].as_str().unwrap();
    assert!(image.ends_with(concat!(":", env!("CARGO_PKG_VERSION"))));

    let elsewhere = json!({"kubernetes": {"inference_pool": "coders", "namespace": "team"}});
    let pools = json!({"config": {"pools": [{"name": "coders", "discovery": elsewhere}]}});
    let objects = render(&[&proxy_values(), &pools]).await;
    let roles = objects.iter().filter(|object| object["kind"] == "Role");
    let watches = |role: &Value| {
        let allows = |resource| role["rules"].to_string().contains(resource);
        let namespace = &role["metadata"]["namespace"];
        json!([
            namespace,
            allows("endpointslices"),
            allows("inferencepools")
        ])
    };
    let expected = json!([["default", true, false], ["team", false, true]]);
    assert_eq!(Value::from_iter(roles.map(watches)), expected);
}

#[tokio::test]
async fn values_that_cannot_work_are_refused_with_the_cause() {
    let (proxy, picker) = (proxy_values(), picker_values());
    let refusals = json!({
        "proxy": {
            "set image.repository": {"image": {"repository": ""}},
            "set config.discovery": {"config": {"discovery": null}},
            "set mode: picker": {"gateway": {"name": "inference"}},
            "a single pod": {"replicaCount": 2, "batch": {"existingClaim": "jobs"}},
            "replicas": {"replicas": 2},
        },
        "picker": {
            "set gateway.provider": {"gateway": {"provider": ""}},
            "set inferencePool.matchLabels": {"inferencePool": {"matchLabels": null}},
            "must be ClusterIP": {"service": {"type": "NodePort"}},
            "proxy-only subnet": {"gateway": {"provider": "gke"}},
            "set batch.url": {"batch": {"redis": "redis:6379"}},
        },
    });
    for (mode, values) in [("proxy", &proxy), ("picker", &picker)] {
        for (cause, change) in refusals[mode].as_object().unwrap() {
            let refused = helm(&["template"], &[values, change]).await;
            assert_eq!(refused.code, Some(1), "{change}");
            assert!(refused.stderr.contains(cause), "{refused:?}");
        }
    }
}
