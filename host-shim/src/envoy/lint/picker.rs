//! Checks an Envoy that calls `warmpath picker` over ext_proc.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::listener::DESTINATION_HEADER;
use super::{cluster, http, timeouts};
use crate::envoy::bootstrap::MAX_WAIT;
use crate::envoy::filter::Filter;
use crate::envoy::node::Node;

/// The body modes that the picker takes, after the key that sets each.
const BODY_MODES: [(&str, &[&str]); 2] = [
    ("request_body_mode", &["FULL_DUPLEX_STREAMED", "BUFFERED"]),
    (
        "response_body_mode",
        &["FULL_DUPLEX_STREAMED", "BUFFERED", "NONE"],
    ),
];

/// Each HTTP filter, after its listener and its connection manager.
fn http_filters(bootstrap: Node<'_>) -> impl Iterator<Item = [Node<'_>; 3]> {
    let listeners = bootstrap.get("static_resources/listeners").items();
    listeners.flat_map(|listener| {
        http::managers(listener).flat_map(move |manager| {
            let filters = manager.get("http_filters").items();
            filters.map(move |filter| [listener, manager, filter])
        })
    })
}

fn is_ext_proc(filter: Node<'_>) -> bool {
    filter
        .get("typed_config/@type")
        .mentions("ExternalProcessor")
}

/// Whether `bootstrap` calls an external processor, and does not load Warmpath's filter.
pub fn is_picker_gateway(bootstrap: &Value) -> bool {
    let filters = || http_filters(Node(bootstrap)).map(|[.., filter]| filter);
    let may_be_warmpaths = |filter: Node<'_>| {
        let is_watched = !filter.get("config_discovery").is_absent();
        (is_watched && filter.mentions("warmpath")) || !matches!(Filter::read(filter), Ok(None))
    };
    filters().any(is_ext_proc) && !filters().any(may_be_warmpaths)
}

/// The warnings about `bootstrap`. The picker's configuration is not in it, so any wait must fit.
pub fn lint_picker_gateway(bootstrap: &Value) -> Result<Vec<String>> {
    let (bootstrap, mut warnings) = (Node(bootstrap), Vec::new());
    for [listener, manager, filter] in http_filters(bootstrap) {
        if is_ext_proc(filter) {
            let name = listener.get("name").text().unwrap_or("(unnamed)");
            let mut warn = |message| warnings.push(format!("listener {name}: {message}"));
            lint_processor(bootstrap, filter.get("typed_config"), &mut warn)
                .with_context(|| format!("listener {name}"))?;
            http::lint(manager, false, &mut warn);
            lint_routes(bootstrap, manager, &mut warn);
        }
    }
    Ok(warnings)
}

fn lint_processor(
    bootstrap: Node<'_>,
    settings: Node<'_>,
    mut warn: impl FnMut(String),
) -> Result<()> {
    let mode = |key| {
        settings
            .get("processing_mode")
            .get(key)
            .text()
            .unwrap_or("NONE")
    };
    for (key, modes) in BODY_MODES {
        ensure!(
            modes.contains(&mode(key)),
            "processing_mode.{key}: every request would fail with {}; use {}",
            mode(key),
            modes.join(" or ")
        );
    }
    if let Some(name) = settings.get("grpc_service/envoy_grpc/cluster_name").text() {
        let picker = cluster::named(bootstrap, name).filter(|it| it.mentions("http2"));
        let picker = picker.with_context(|| {
            format!("grpc_service: Envoy cannot reach the picker; add a static HTTP/2 cluster named {name}")
        })?;
        cluster::lint_breakers(picker, |message| warn(format!("cluster {name}: {message}")));
    }
    if settings.get("failure_mode_allow").0 == true {
        warn("while the picker is down, a client can name any host to dial; set failure_mode_allow: false".into());
    }
    let timeout = settings.get("message_timeout").timeout().unwrap_or(0.2);
    if mode("request_body_mode") == "BUFFERED" {
        lint_wait("message_timeout", timeout, warn);
    }
    Ok(())
}

fn lint_routes(bootstrap: Node<'_>, manager: Node<'_>, mut warn: impl FnMut(String)) {
    for (_, route) in http::routes(manager) {
        let Some(name) = route.get("route/cluster").text() else {
            continue;
        };
        let mut warn = |message| warn(format!("route to {name}: {message}"));
        timeouts::lint(manager, route, &mut warn);
        lint_wait(
            "the idle time-out",
            timeouts::idle(manager, route),
            &mut warn,
        );
        if let Some(replicas) = cluster::named(bootstrap, name) {
            if !replicas.mentions(DESTINATION_HEADER) {
                warn(format!(
                    "its cluster ignores the picker's choice; have it follow {DESTINATION_HEADER}"
                ));
            }
            cluster::lint_breakers(replicas, &mut warn);
            cluster::lint_keep_alive(replicas, &mut warn);
        }
    }
}

fn lint_wait(key: &str, seconds: f64, mut warn: impl FnMut(String)) {
    let longest = MAX_WAIT.as_secs_f64();
    if seconds <= longest {
        warn(format!(
            "waiting requests are cut off after {seconds} s; set {key} above {longest} s, the longest wait that a picker can have"
        ));
    }
}
