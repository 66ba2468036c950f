//! Each kind of file, right and wrong.

use std::fs;

use crate::harness::markdown::in_repository;
use crate::harness::{Scratch, check, edited};

const FILTER: &str = "envoy/kubernetes/filter.yaml";
const ENVOY_GATEWAY: &str = "envoy/gateways/envoy-gateway.yaml";
const ISTIO: &str = "envoy/gateways/istio.yaml";
const PICKER: &str = "envoy/gateways/picker.yaml";
const VALUES: &str = "charts/warmpath/values.yaml";

const POLICY: &str = "policy_classes: [{name: live, quantum: 8000}]\n";
const TARGETS: &str =
    "is_available: true\nreplicas: [http://a:1, http://b:1]\nconfig: {policy: random}\n";
const ALIAS: &str = "targets: [{model: a, pool: large}]\nfallbacks: [b]\n";
const REWRITE: &str = "apiVersion: llm-d.ai/v1alpha2\nkind: InferenceModelRewrite\nmetadata: {name: coder}\n\
    spec: {poolRef: {name: llm}, rules: [{targets: [{modelRewrite: a, weight: 1}]}]}\n";
const PEERS: &str = "replicas: [http://a:1]\npeers: {address: 'redis:6379'}\n";
const NO_EDS: &str = "envoy: {eds: false}";

/// `source` is a text, or the path of a shipped file.
fn text(source: &str) -> String {
    match source.contains('\n') {
        true => source.into(),
        false => fs::read_to_string(in_repository(source)).unwrap(),
    }
}

#[tokio::test]
async fn a_file_is_known_by_its_content_however_it_was_saved() {
    #[rustfmt::skip]
    let cases = [
        (POLICY, "a policy file\nvalid: 1 class"),
        ("models: {a: {policy_classes: [{name: a, quantum: 1}]}}\n", "a policy file"),
        ("policy_classes: [{name: a, quantum: 1, gate: {gate_type: prometheus-query, gate_params: {query: up}}}]\n", "a policy file"),
        (TARGETS, "a target list\nvalid: 2 replicas\nvalid: the live settings"),
        ("- http://a:1\n", "a target list\nvalid: 1 replica\n"),
        ("[]\n", "a target list\nvalid: 0 replicas"),
        ("http://a:1 # one\nhttp://b:1\n", "a target list\nvalid: 2 replicas"),
        (ALIAS, "an alias\nvalid: 1 target, 1 fallback"),
        (REWRITE, "Kubernetes objects"),
        ("config: {discovery: null, policy: random}\nimage: {tag: null}\n", "Helm values\nvalid: no replicas, policy random"),
        (VALUES, "Helm values"),
        (FILTER, "a filter for Envoy to watch\nvalid: replicas from kubernetes"),
        (PICKER, "an Envoy configuration that calls the picker"),
        (ENVOY_GATEWAY, "Kubernetes objects\nvalid: what Warmpath needs of 7 objects"),
        (ISTIO, "Kubernetes objects\nvalid: what Warmpath needs of 6 objects"),
    ];
    for (source, start) in cases {
        let plain = check(text(source)).await;
        assert_eq!((plain.code, &*plain.stderr), (Some(0), ""), "{source}");
        assert!(
            plain.stdout.starts_with(&format!("file: {start}")),
            "{plain:?}"
        );
        let windows = format!("\u{feff}{}", text(source).replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(check(utf16).await.stdout, plain.stdout);
    }
}

#[tokio::test]
async fn an_error_names_the_kind_the_document_and_the_key() {
    #[rustfmt::skip]
    let cases = [
        (POLICY, "quantum", "quantun", "as a policy file: policy_classes[0].quantun: unknown key"),
        (POLICY, "]\n", "]\ndefault_policy_clas: live", "as a policy file: default_policy_clas: unknown key"),
        (TARGETS, "http://b:1", "ftp://b:1", "as a target list: replicas[1]"),
        (TARGETS, "is_available", "is_availble", "as a target list: is_availble: unknown key"),
        (TARGETS, "policy: random", "trust_hints: true", "config: trust_hints: only the document"),
        ("targets: [a]\n", "[a]", "[http://a:1]", "as a target list: replicas: missing"),
        (ALIAS, "pool: large", "weight: 0", "as an alias: targets: give 1 to 16"),
        ("policy: random\n", "random", "randon", "as a configuration without replicas: policy"),
        (PEERS, "peers", "workers: 2\npeers", "as a configuration: workers: unknown key"),
        ("block_size: 16\nstep_base_us: 9\n", "9", "fast", "as an engine's profile: step_base_us is"),
        (PEERS, "peers", "---\npeers", "it has 2 YAML documents"),
        (FILTER, "service: vllm", "servise: vllm", "resources[0]: the filter's configuration: discovery.kubernetes.servise"),
        (FILTER, "iteration: true", "iteration: false", "requests would hang"),
        (FILTER, "v3.TypedExtensionConfig", "v3.Other", "resources[0].@type: must be"),
        (FILTER, "vm_config", "vm", "none is a wasm filter"),
        (ENVOY_GATEWAY, NO_EDS, "envoy: {edz: false}", "EnvoyPatchPolicy warmpath: spec.jsonPatches[1].operation.value: the filter's configuration: envoy.edz"),
        (ENVOY_GATEWAY, "kind: HTTPRoute\n", "", "document 2: kind: must be set"),
        (ENVOY_GATEWAY, "{request: 0s}", "{request: 0s", "not valid YAML"),
        (ENVOY_GATEWAY, "Timeout: 1800s", "Timeout: 1800", "BackendTrafficPolicy warmpath: spec.timeout.http.streamIdleTimeout: must be a duration"),
        (ISTIO, NO_EDS, "envoy: {eds: false, shim_cluster: other}", "EnvoyFilter warmpath: the filter cannot reach the shim"),
        (ISTIO, "vm_config", "vm", "no patch adds a wasm filter"),
        (ISTIO, "[wasm, --out,", "[[wasm, --out,", "ConfigMap warmpath-gateway: data.deployment: not valid YAML"),
        (REWRITE, "weight: 1", "weight: many", "InferenceModelRewrite coder: spec.rules[0].targets[0].weight"),
        (REWRITE, "weight: 1", "weight: 0", "spec.rules[0]: targets: give 1 to 16"),
        (REWRITE, "poolRef", "pool", "spec.poolRef: missing"),
        (PICKER, "request_body_mode: FULL_DUPLEX_STREAMED", "request_body_mode: STREAMED", "listener gateway: processing_mode.request_body_mode"),
        (PICKER, "{cluster_name: picker}", "{cluster_name: other}", "cannot reach the picker"),
        (VALUES, "workers: 2", "workers: 0", "as Helm values: workers: "),
        (VALUES, "pullPolicy", "pulPolicy", "image.pulPolicy: unknown key"),
        (VALUES, "replicaCount", "replicas", "as Helm values: replicas: unknown key"),
        (VALUES, "config: {}", "config: {polcy: random}", "config: polcy: unknown key"),
        ("rule_files: [a]\n", "a]", "b]", "promtool check"),
    ];
    for (source, old, new, cause) in cases {
        let checked = check(edited(&text(source), old, new)).await;
        checked.assert_stops_with(&["file", cause]);
    }
}

#[tokio::test]
async fn settings_that_do_not_fit_each_other_draw_a_warning() {
    let and = |setting: &str| format!("{NO_EDS}\n                  {setting}");
    #[rustfmt::skip]
    let cases = [
        (ENVOY_GATEWAY, "envoyDeployment:", "envoyDeployment:\n        replicas: 2", "envoyDeployment.replicas: several pods without `peers`"),
        (ISTIO, "data:\n  deployment", "data:\n  horizontalPodAutoscaler: 'spec: {maxReplicas: 3}'\n  deployment", "maxReplicas: several pods"),
        (ENVOY_GATEWAY, "Timeout: 1800s", "Timeout: 5m", "streamIdleTimeout: waiting requests can be cut off after 300 s"),
        (ENVOY_GATEWAY, "timeouts: {request: 0s}", "", "default time limit"),
        (ENVOY_GATEWAY, "endpointOverride", "other", "ignores the filter's choice"),
        (ENVOY_GATEWAY, NO_EDS, &and("max_body_bytes: 64MiB"), "operation.value: Envoy refuses bodies over 35651584"),
        (ISTIO, NO_EDS, &and("max_body_bytes: 64MiB"), "request_body_buffer_limit: Envoy refuses bodies over"),
        (ISTIO, NO_EDS, &and("queue_timeout: 15m"), "terminationDrainDuration: waiting requests can be cut off after 600 s"),
        (ISTIO, NO_EDS, "", "set envoy: {eds: false}"),
        (ISTIO, "service: vllm, namespace: default", "service: vllm", "set discovery.kubernetes.namespace"),
        (ISTIO, "{name: vllm, port", "{name: sglang, port", "the HTTPRoute leads to sglang"),
        (FILTER, "FAIL_RELOAD", "FAIL_OPEN", "set failure_policy"),
        (PICKER, "allow: false", "allow: true", "a client can name any host"),
        (PICKER, "stream_idle_timeout: 1800s", "stream_idle_timeout: 900s", "waiting requests are cut off after 900 s"),
        (PICKER, ", timeout: 0s", "", "answers are cut off after 15 s"),
        (PICKER, "circuit_breakers: *limits", "", "cluster picker: circuit_breakers"),
        (VALUES, "replicaCount: 1", "replicaCount: 2", "replicaCount: several pods without `peers`"),
        ("replicaCount: 2\nconfig: {}\n", "{}", "{peers: {address: 'redis:6379'}}", "set peers.key"),
        (VALUES, "drainSeconds: 1800", "drainSeconds: 60", "drainSeconds: waiting requests can be cut off"),
        (PEERS, "peers", "gate: {gate_type: token-quota, gate_params: {limit: 9}}\npeers", "each proxy allows the whole limit"),
        (PEERS, "replicas: [http://a:1]", "", "it names no replicas"),
        (TARGETS, "true", "false", "every request gets 503"),
    ];
    for (source, old, new, warning) in cases {
        check(edited(&text(source), old, new))
            .await
            .assert_warns_of(warning);
    }
}

#[tokio::test]
async fn the_pickers_envoy_allows_any_wait_with_buffered_bodies_too() {
    let buffered = text(PICKER).replace("FULL_DUPLEX_STREAMED", "BUFFERED");
    let checked = check(&buffered).await;
    assert_eq!((checked.code, &*checked.stderr), (Some(0), ""));
    let short = check(edited(&buffered, "1202s", "600s")).await;
    short.assert_warns_of("set message_timeout above 1200 s");
}

#[tokio::test]
async fn a_flag_settles_what_the_content_leaves_open() {
    let scratch = Scratch::new();
    scratch.write(
        "both",
        "replicas: [{url: 'http://a:1', api_key: {env: KEY}}]",
    );
    assert_eq!(scratch.run(&["check", "both"]).await.code, Some(0));
    let as_targets = scratch.run(&["check", "--kind", "targets", "both"]).await;
    as_targets.assert_stops_with(&["as a target list", "api_key"]);
    scratch.write("part", "policy: random");
    let as_whole = scratch.run(&["check", "--kind", "configuration", "part"]);
    as_whole.await.assert_stops_with(&["replicas: none given"]);
}

#[tokio::test]
async fn a_bad_file_does_not_hide_the_others() {
    let scratch = Scratch::new();
    scratch.write("bad", "replicas: 3");
    scratch.write("good", POLICY);
    let checked = scratch.run(&["check", "bad", "absent", "good"]).await;
    assert_eq!(checked.code, Some(2));
    assert!(checked.stdout.starts_with("good: a policy file\n"));
    let errors = Vec::from_iter(checked.stderr.lines());
    assert!(errors[0].starts_with("error: bad, read as"), "{errors:?}");
    assert!(errors[1].contains("cannot read absent"), "{errors:?}");
    assert_eq!(errors[2..], ["error: 2 of 3 files failed"]);
}
