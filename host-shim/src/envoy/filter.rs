//! Reads Warmpath's filter in Envoy's YAML: in a listener, a watched file or a gateway's patch.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use warmpath_core::config::Config;

use super::node::Node;

pub(super) const RESOURCE_TYPE: &str =
    "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";

pub struct Filter<'a> {
    pub config: Config,
    /// The settings of the wasm filter.
    pub plugin: Node<'a>,
}

impl<'a> Filter<'a> {
    /// `None` if `node` is another HTTP filter, or none at all.
    pub fn read(node: Node<'a>) -> Result<Option<Self>> {
        let plugin = plugin(node);
        let vm = plugin.get("vm_config");
        let names = [node.get("name"), plugin.get("name"), vm];
        if vm.is_absent() || !names.iter().any(|name| name.mentions("warmpath")) {
            return Ok(None);
        }
        ensure!(
            plugin.get("allow_on_headers_stop_iteration").0 == &Value::Bool(true),
            "requests would hang; set allow_on_headers_stop_iteration: true in the filter's config"
        );
        let config = match plugin.get("configuration/value").0 {
            Value::String(document) => Config::parse(document.as_bytes()),
            Value::Null => Config::parse(b""),
            document => Config::from_document(document),
        };
        let config = config.context("the filter's configuration")?;
        Ok(Some(Self { config, plugin }))
    }

    /// The filter in a file that Envoy watches.
    pub fn read_watched(file: &'a Value) -> Result<Self> {
        for (index, resource) in Node(file).get("resources").items().enumerate() {
            let place = format!("resources[{index}]");
            if let Some(filter) = Self::read(resource).with_context(|| place.clone())? {
                ensure!(
                    resource.get("@type").text() == Some(RESOURCE_TYPE),
                    "{place}.@type: must be {RESOURCE_TYPE}"
                );
                return Ok(filter);
            }
        }
        bail!("resources: none is a wasm filter named warmpath, with a vm_config")
    }

    pub fn warning(&self) -> Option<String> {
        let reloads = self.plugin.get("failure_policy").text() == Some("FAIL_RELOAD");
        (!reloads)
            .then(|| "a crashed filter would stay down; set failure_policy: FAIL_RELOAD".into())
    }
}

/// The settings of a wasm filter, which may be wrapped in a matcher.
pub(super) fn plugin(filter: Node<'_>) -> Node<'_> {
    match filter.get("typed_config/extension_config") {
        wrapped if wrapped.is_absent() => filter.get("typed_config/config"),
        wrapped => wrapped.get("typed_config/config"),
    }
}
