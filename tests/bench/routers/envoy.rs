//! Envoy without Warmpath, with the same limits and time-outs.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::SCRATCH;

const TYPES: &str = "type.googleapis.com/envoy.extensions";

/// `probe` is the configuration of the probe module, if that is to be loaded.
pub fn command(
    bootstrap: &Path,
    port: u16,
    workers: u32,
    replicas: &[String],
    balancer: &str,
    probe: Option<&str>,
) -> Result<Command> {
    let socket = |address: SocketAddr| json!({"socket_address": {"address": address.ip(), "port_value": address.port()}});
    let mut endpoints = Vec::new();
    for url in replicas {
        endpoints.push(
            json!({"endpoint": {"address": socket(url.trim_start_matches("http://").parse()?)}}),
        );
    }
    let router = json!({"@type": format!("{TYPES}.filters.http.router.v3.Router"), "suppress_envoy_headers": true});
    let mut filters = Vec::from_iter(probe.map(probe_filter).transpose()?);
    filters.push(json!({"name": "router", "typed_config": router}));
    let route = json!({
        "match": {"prefix": "/"},
        "request_body_buffer_limit": 64 << 20,
        "route": {"cluster": "fleet", "timeout": "0s"},
    });
    let manager = json!({
        "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "plain",
        "stream_idle_timeout": "1800s",
        "generate_request_id": false,
        "http_filters": filters,
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
    });
    let listener = json!({
        "address": socket(([127, 0, 0, 1], port).into()),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    });
    let cluster = json!({
        "name": "fleet",
        "lb_policy": balancer,
        "load_assignment": {"cluster_name": "fleet", "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [{"max_connections": 100_000, "max_pending_requests": 100_000, "max_requests": 100_000}]},
    });
    fs::write(
        bootstrap,
        json!({"static_resources": {"listeners": [listener], "clusters": [cluster]}}).to_string(),
    )?;
    run(bootstrap, workers)
}

/// The shipped configuration of an Envoy that calls a picker.
pub fn gateway(
    bootstrap: &Path,
    port: u16,
    picker: u16,
    workers: u32,
    is_buffered: bool,
) -> Result<Command> {
    let mut yaml = include_str!("../../../envoy/gateways/picker.yaml")
        .replace("port_value: 8080", &format!("port_value: {port}"))
        .replace("port_value: 9002", &format!("port_value: {picker}"));
    if is_buffered {
        yaml = yaml.replace(
            "request_body_mode: FULL_DUPLEX_STREAMED",
            "request_body_mode: BUFFERED",
        );
    }
    fs::write(bootstrap, yaml)?;
    run(bootstrap, workers)
}

fn run(bootstrap: &Path, workers: u32) -> Result<Command> {
    let mut command = Command::new(warmpath::locate_envoy()?);
    command
        .args([
            "--disable-hot-restart",
            "--log-level",
            "error",
            "--concurrency",
            &workers.to_string(),
            "--config-path",
        ])
        .arg(bootstrap);
    Ok(command)
}

fn probe_filter(configuration: &str) -> Result<Value> {
    let config = json!({
        "allow_on_headers_stop_iteration": true,
        "vm_config": {"runtime": "envoy.wasm.runtime.v8", "code": {"local": {"filename": build_probe()?}}},
        "configuration": {"@type": "type.googleapis.com/google.protobuf.StringValue", "value": configuration},
    });
    Ok(
        json!({"name": "probe", "typed_config": {"@type": format!("{TYPES}.filters.http.wasm.v3.Wasm"), "config": config}}),
    )
}

/// With the profile and the features of Warmpath's own module.
fn build_probe() -> Result<PathBuf> {
    let directory = Path::new(SCRATCH).join("../module");
    let status = Command::new(env!("CARGO"))
        .args([
            "build",
            "--quiet",
            "--package=warmpath-probe",
            "--profile=wasm",
            "--target=wasm32-unknown-unknown",
            "--target-dir",
        ])
        .arg(&directory)
        .status()?;
    ensure!(status.success(), "the probe did not build");
    Ok(directory.join("wasm32-unknown-unknown/wasm/warmpath_probe.wasm"))
}
