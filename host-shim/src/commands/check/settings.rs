//! Checks the files that hold a part of a configuration. Each is read inside a stand-in for the
//! rest, by the code that reads it in a proxy.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use warmpath_core::config::{Alias, Config, ConfigError, Targets};

use super::report::{Report, counted};
use crate::envoy::Node;

/// The keys of which a whole configuration has at least one.
pub const SOURCE_KEYS: [&str; 3] = ["replicas", "discovery", "pools"];

/// A configuration that has whatever a class or a gate may need of it.
fn stand_in() -> Value {
    json!({
        "discovery": "api",
        "trust_hints": true,
        "max_num_batched_tokens": 8192,
        "prometheus": {"url": "http://prometheus"},
    })
}

/// Reads and describes a configuration whose replicas may be named elsewhere.
pub fn read_partial(file: &Value, report: &mut Report) -> Result<Config> {
    if !file.is_object() || SOURCE_KEYS.iter().any(|key| !file[key].is_null()) {
        let config = Config::from_document(file)?;
        report.describe(&config);
        return Ok(config);
    }
    let mut document = file.clone();
    document["discovery"] = "api".into();
    let config = Config::from_document(&document)?;
    report.describe_with(&config, |_| "no replicas".into());
    Ok(config)
}

pub fn check_without_replicas(file: &Value, report: &mut Report) -> Result<()> {
    read_partial(file, report)?;
    if SOURCE_KEYS.iter().all(|key| file[key].is_null()) {
        report.warn(
            "it names no replicas, so a proxy needs --replica, --targets or --controller beside it",
        );
    }
    Ok(())
}

pub fn check_policy(file: &Value, report: &mut Report) -> Result<()> {
    let mut document = stand_in();
    document["policy_config"] = file.clone();
    let config = Config::from_document(&document).map_err(|error| match error {
        // The file's own keys are one level up.
        ConfigError::Setting { path, cause } => match path.strip_prefix("policy_config") {
            Some("") => ConfigError::Syntax(cause),
            below => {
                let path = below.unwrap_or(&path).trim_start_matches('.').into();
                ConfigError::Setting { path, cause }
            }
        },
        other => other,
    })?;
    report.describe_with(&config, |pool| {
        let profiles = pool.admission.classes.profiles().iter();
        let classes = profiles.flat_map(|profile| &profile.classes);
        counted(
            classes.filter(|class| !class.is_added).count(),
            "class",
            "classes",
        )
    });
    Ok(())
}

/// A shim skips an invalid target. Here that is an error, because the pool would lack a replica.
pub fn check_targets(file: &mut Value, report: &mut Report) -> Result<()> {
    let live = file.as_object_mut().and_then(|map| map.remove("config"));
    let (targets, skipped) = Targets::read(file)?;
    skipped.into_iter().try_for_each(Err)?;
    report.valid(counted(targets.replicas.len(), "replica", "replicas"));
    if !targets.is_available {
        report.warn("is_available is false, so every request gets 503");
    }
    if let Some(live) = live.filter(|live| !live.is_null()) {
        let mut config = Config::from_document(&stand_in())?;
        for pool in &mut config.pools {
            *pool = pool.with_settings(&live).context("config")?;
        }
        report.warnings.extend(config.warnings());
        report.valid("the live settings under config");
    }
    Ok(())
}

/// Only the proxy knows its pools, so any that the alias names are taken to exist.
pub fn check_alias(file: &Value, report: &mut Report) -> Result<()> {
    let nodes = Node(file).descendants();
    let named = nodes.iter().filter_map(|(_, node)| node.0["pool"].as_str());
    let mut pools = Vec::new();
    for name in BTreeSet::from_iter(named) {
        let document = json!({"pools": [{"name": name, "discovery": "api"}]});
        let config = Config::from_document(&document).ok();
        pools.extend(
            config
                .with_context(|| format!("pool: no pool can be named {name:?}"))?
                .pools,
        );
    }
    let alias = Alias::read("alias", file, &pools)?;
    let targets = counted(alias.targets.len(), "target", "targets");
    let fallbacks = counted(alias.fallbacks.len(), "fallback", "fallbacks");
    report.valid(format!("{targets}, {fallbacks}"));
    Ok(())
}
