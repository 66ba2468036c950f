//! Checks the clusters of the replicas and of the shim.

use anyhow::{Result, ensure};
use warmpath_core::config::Config;

use crate::envoy::bootstrap::tls_ips;
use crate::envoy::node::Node;

const HTTP_OPTIONS: &str =
    "typed_extension_protocol_options/envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
/// Seconds after which vLLM's and SGLang's server closes an idle connection.
const UVICORN_KEEP_ALIVE: f64 = 5.0;
/// How many requests at once a configuration should allow.
const OPEN_STREAMS: f64 = 5000.0;
/// Envoy's circuit breakers, with their defaults.
const BREAKERS: [(&str, f64); 4] = [
    ("max_connections", 1024.0),
    ("max_pending_requests", 1024.0),
    ("max_requests", 1024.0),
    ("max_retries", 3.0),
];

pub fn named<'a>(bootstrap: Node<'a>, name: &str) -> Option<Node<'a>> {
    let mut clusters = bootstrap.get("static_resources/clusters").items();
    clusters.find(|cluster| cluster.get("name").text() == Some(name))
}

/// Checks the shim's cluster, and those named in `targets`.
pub fn lint(
    bootstrap: Node<'_>,
    targets: &[&str],
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let shim = &config.envoy.shim_cluster;
    ensure!(
        named(bootstrap, shim).is_some_and(|cluster| cluster.mentions("http2")),
        "the filter cannot reach the shim; add a static HTTP/2 cluster named {shim}, or set envoy.shim_cluster"
    );
    for name in targets {
        if let Some(cluster) = named(bootstrap, name) {
            lint_replicas(cluster, config, |message| {
                warnings.push(format!("cluster {name}: {message}"))
            });
        }
    }
    Ok(())
}

fn lint_replicas(cluster: Node<'_>, config: &Config, mut warn: impl FnMut(String)) {
    let balancer = cluster.get("load_balancing_policy");
    if !balancer.mentions("x-gateway-destination-endpoint") {
        warn("it ignores the filter's choice; use the override_host policy with the header x-gateway-destination-endpoint".into());
    }
    let eds = cluster.get("eds_cluster_config");
    let fetch_timeout = eds.get("eds_config/initial_fetch_timeout").timeout();
    let shim = &config.envoy.shim_cluster;
    if !config.envoy.eds {
        // The endpoints come from the user's own control plane.
    } else if !eds.mentions(shim) {
        warn(format!(
            "its endpoints must come from the shim; use EDS from {shim}, or set envoy.eds: false"
        ));
    } else if fetch_timeout.unwrap_or(15.0) > 5.0 {
        warn("Envoy starts slowly while the shim is down; set initial_fetch_timeout: 1s".into());
    }

    lint_breakers(cluster, &mut warn);
    lint_keep_alive(cluster, &mut warn);
    let mut replicas = config.pools.iter().flat_map(|pool| &pool.replicas);
    let sockets = cluster.get("transport_socket_matches");
    let has_socket = !sockets.is_absent() || !cluster.get("transport_socket").is_absent();
    if !has_socket && replicas.any(|replica| replica.url.is_tls()) {
        warn(
            "https replicas need the transport_socket_matches that `warmpath envoy-config` prints"
                .into(),
        );
    }
    for ip in tls_ips(config).iter().map(ToString::to_string) {
        let is_for_ip = |socket: Node<'_>| socket.get("match/tls_ip").text() == Some(&ip);
        if !sockets.items().any(is_for_ip) {
            warn(format!(
                "https replicas at {ip} need their own entry in transport_socket_matches; `warmpath envoy-config` prints it"
            ));
        }
    }
}

pub fn lint_breakers(cluster: Node<'_>, mut warn: impl FnMut(String)) {
    let mut thresholds = cluster.get("circuit_breakers/thresholds").items();
    let thresholds =
        thresholds.find(|it| matches!(it.get("priority").text(), None | Some("DEFAULT")));
    for (breaker, default) in BREAKERS {
        let limit = thresholds.and_then(|thresholds| thresholds.get(breaker).number());
        let limit = limit.unwrap_or(default);
        if limit < OPEN_STREAMS {
            warn(format!(
                "circuit_breakers allows only {limit} for {breaker}; raise it to {OPEN_STREAMS} or more"
            ));
        }
    }
}

pub fn lint_keep_alive(cluster: Node<'_>, mut warn: impl FnMut(String)) {
    let idle = |node: Node<'_>| {
        node.get("common_http_protocol_options/idle_timeout")
            .timeout()
    };
    let idle = idle(cluster.get(HTTP_OPTIONS)).or(idle(cluster));
    if idle.unwrap_or(3600.0) >= UVICORN_KEEP_ALIVE {
        warn("engines close idle connections after 5 s, which fails a request now and then; set idle_timeout: 4s in common_http_protocol_options".into());
    }
}
