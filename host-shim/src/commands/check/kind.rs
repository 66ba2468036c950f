//! Tells what a file is from its content.

use std::fmt;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::helm;
use super::settings::SOURCE_KEYS;
use crate::commands::profile;
use crate::envoy;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Configuration,
    Settings,
    Policy,
    Targets,
    Alias,
    Envoy,
    PickerGateway,
    Filter,
    Kubernetes,
    Kustomization,
    Helm,
    Profile,
}

impl Kind {
    pub fn of(documents: &[Value]) -> Result<Self> {
        let is_object = |file: &Value| has_any(file, &["apiVersion", "kind"]);
        let file = documents.first().unwrap_or(&Value::Null);
        ensure!(
            !has_any(file, &["scrape_configs", "rule_files", "groups"]),
            "this is a file for Prometheus; use `promtool check`"
        );
        let resource = &file["resources"][0];
        Ok(if file["kind"] == "Kustomization" || resource.is_string() {
            Self::Kustomization
        } else if documents.iter().any(is_object) {
            Self::Kubernetes
        } else if envoy::is_picker_gateway(file) {
            Self::PickerGateway
        } else if envoy::is_bootstrap(file) {
            Self::Envoy
        } else if resource.is_object() {
            Self::Filter
        } else if !file.is_object() || file["targets"].to_string().contains("://") {
            Self::Targets
        } else {
            Self::by_keys(file)
        })
    }

    /// The kind that knows most of the keys, so that one misspelt key does not change it.
    fn by_keys(file: &Value) -> Self {
        let schema = warmpath_core::config::schema();
        let definition = |name: &str| &schema["definitions"][name];
        let known = |schema: &Value| count(file, |key| schema["properties"].get(key).is_some());
        // A configuration's `models` is a list, and a policy file's is a map.
        let policy = known(definition("Classes")) - usize::from(file["models"].is_array());
        let own = match has_any(file, &SOURCE_KEYS) {
            true => Self::Configuration,
            false => Self::Settings,
        };
        let targets = count(file, |key| {
            ["replicas", "is_available", "config"].contains(&key)
        });
        let of_profile = profile::keys();
        // Of those that tie, the first wins.
        let counts = [
            (Self::Configuration, 0),
            (Self::Policy, policy),
            (own, known(&schema)),
            (Self::Helm, known(&helm::SCHEMA)),
            (Self::Targets, targets),
            (Self::Alias, known(definition("Alias"))),
            (
                Self::Profile,
                count(file, |key| of_profile.iter().any(|(own, _)| own == key)),
            ),
        ];
        let best = counts.into_iter().rev().max_by_key(|(_, count)| *count);
        best.map_or(Self::Configuration, |(kind, _)| kind)
    }
}

fn count(file: &Value, is_known: impl Fn(&str) -> bool) -> usize {
    let keys = file.as_object().into_iter().flat_map(|map| map.keys());
    keys.filter(|key| is_known(key)).count()
}

fn has_any(file: &Value, keys: &[&str]) -> bool {
    keys.iter().any(|key| file.get(key).is_some())
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Configuration => "a configuration",
            Self::Settings => "a configuration without replicas",
            Self::Policy => "a policy file",
            Self::Targets => "a target list",
            Self::Alias => "an alias",
            Self::Envoy => "an Envoy configuration",
            Self::PickerGateway => "an Envoy configuration that calls the picker",
            Self::Filter => "a filter for Envoy to watch",
            Self::Kubernetes => "Kubernetes objects",
            Self::Kustomization => "a kustomization",
            Self::Helm => "Helm values",
            Self::Profile => "an engine's profile",
        })
    }
}
