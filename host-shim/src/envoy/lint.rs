//! Checks a user's Envoy YAML: the document inside it, and the settings that LLM traffic needs.
//!
//! What would make every request hang or fail is an error. What hurts only long answers, many
//! streams or a replica's death is a warning.

mod cluster;
mod http;
mod listener;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use warmpath_core::config::Config;

/// The longest answer that a configuration should allow, in seconds.
const LONG_ANSWER: f64 = 600.0;
const OPEN_STREAMS: f64 = 5000.0;

/// Whether a parsed file is Envoy's and not Warmpath's own.
pub fn is_bootstrap(file: &Value) -> bool {
    ["static_resources", "dynamic_resources", "node", "admin"]
        .iter()
        .any(|key| !Node(file).get(key).is_absent())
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
    let config = first.config.clone();
    let mut warnings = Vec::new();
    let mut targets = Vec::new();
    for listener in &listeners {
        targets.extend(listener.lint(&config, &mut warnings));
    }
    listener::lint_reentry(&listeners, &config, &mut warnings);
    if Node(bootstrap)
        .get("memory_allocator_manager/bytes_to_release")
        .number()
        .is_none_or(|bytes| bytes == 0.0)
    {
        warnings.push("Envoy keeps the memory of its largest burst of bodies; set memory_allocator_manager: {bytes_to_release: 67108864}".into());
    }
    targets.sort_unstable();
    targets.dedup();
    cluster::lint(Node(bootstrap), &targets, &config, &mut warnings)?;
    Ok((config, warnings))
}

/// A place in the YAML that may be absent. Keys match in either of protobuf's spellings.
#[derive(Clone, Copy)]
struct Node<'a>(&'a Value);

impl<'a> Node<'a> {
    /// Follows a path such as `eds_cluster_config/eds_config`.
    fn get(self, path: &str) -> Self {
        path.split('/').fold(self, |node, key| {
            let same = |written: &str| {
                written
                    .replace('_', "")
                    .eq_ignore_ascii_case(&key.replace('_', ""))
            };
            let found = node
                .0
                .as_object()
                .and_then(|map| map.iter().find(|(written, _)| same(written)));
            Self(found.map_or(&Value::Null, |(_, value)| value))
        })
    }

    /// A list's items. Envoy also takes a single item in place of a list.
    fn items(self) -> impl Iterator<Item = Self> {
        match self.0 {
            Value::Array(items) => &items[..],
            Value::Null => &[],
            single => std::slice::from_ref(single),
        }
        .iter()
        .map(Self)
    }

    fn is_absent(self) -> bool {
        self.0.is_null()
    }

    fn text(self) -> Option<&'a str> {
        self.0.as_str()
    }

    fn number(self) -> Option<f64> {
        self.0.as_f64().or_else(|| self.text()?.parse().ok())
    }

    /// A time-out in seconds. Envoy takes zero to mean none.
    fn timeout(self) -> Option<f64> {
        let seconds = self
            .get("seconds")
            .number()
            .or_else(|| self.text()?.strip_suffix('s')?.parse().ok())?;
        Some(if seconds == 0.0 {
            f64::INFINITY
        } else {
            seconds
        })
    }

    /// Whether `text` occurs anywhere below.
    fn mentions(self, text: &str) -> bool {
        self.0.to_string().contains(text)
    }
}
