//! Checks a user's Envoy YAML: Warmpath's configuration inside it, and the settings that LLM
//! traffic needs.
//!
//! A setting that would make every request hang or fail is an error. One that matters only for long
//! replies, many streams or a dead replica is a warning.

mod cluster;
mod http;
mod listener;
mod picker;
mod relay;
mod timeouts;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use warmpath_core::config::Config;

pub use self::picker::{is_picker_gateway, lint_picker_gateway};
use super::node::Node;

/// Whether a parsed file is Envoy's and not Warmpath's own.
pub fn is_bootstrap(file: &Value) -> bool {
    let keys = ["static_resources", "dynamic_resources", "node", "admin"];
    keys.iter().any(|key| !Node(file).get(key).is_absent())
}

/// The configuration that `bootstrap` holds, and the warnings about it.
pub fn lint(bootstrap: &Value) -> Result<(Config, Vec<String>)> {
    let resources = Node(bootstrap).get("static_resources");
    let mut listeners = Vec::new();
    for node in resources.get("listeners").items() {
        let name = node.get("name").text().unwrap_or("(unnamed)");
        listeners.extend(listener::find(node, name).with_context(|| format!("listener {name}"))?);
    }
    let Some(first) = listeners.first() else {
        bail!(
            "no static listener has a wasm filter named warmpath; `warmpath envoy-config` prints one that does"
        );
    };
    let config = first.filter.config.clone();
    let mut warnings = Vec::new();
    let mut clusters = Vec::new();
    for listener in listeners.iter().filter(|listener| !listener.is_relay()) {
        clusters.extend(listener.lint(&config, &mut warnings));
    }
    listener::lint_reentry(&listeners, &config, &mut warnings);
    relay::lint(Node(bootstrap), &listeners, &config, &mut warnings)?;
    if resources.mentions("FILTER_STATE(wasm.warmpath_") && !config.annotations.access_log {
        warnings.push("the access log has no replicas or reasons; set annotations: {access_log: true} in the filter's configuration".into());
    }
    let released = Node(bootstrap).get("memory_allocator_manager/bytes_to_release");
    if released.number().unwrap_or(0.0) == 0.0 {
        warnings.push("Envoy keeps the memory of its largest burst of bodies; set memory_allocator_manager: {bytes_to_release: 67108864}".into());
    }
    clusters.sort_unstable();
    clusters.dedup();
    cluster::lint(Node(bootstrap), &clusters, &config, &mut warnings)?;
    Ok((config, warnings))
}
