//! Checks the files that a kustomization lists, together: its pods, their Envoy and their filter.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use warmpath_core::config::Config;

use super::report::Report;
use super::{objects, pods, recipe};
use crate::envoy::{self, Filter, Node};
use crate::system::files::{read_document, read_documents};

const MAX_FILES: usize = 256;

pub fn check(kustomization: &Value, beside: &Path, report: &mut Report) -> Result<()> {
    let resources = names(kustomization, "resources")?;
    let mut mounted = Vec::new();
    for generator in Node(kustomization).get("configMapGenerator").items() {
        let files = names(generator.0, "files").context("configMapGenerator")?;
        // An entry is a path, or KEY=PATH.
        mounted.extend(files.into_iter().filter_map(|it| it.rsplit('=').next()));
    }
    ensure!(
        resources.len() + mounted.len() <= MAX_FILES,
        "it lists more than {MAX_FILES} files"
    );
    if !kustomization["patches"].is_null() || !kustomization["replicas"].is_null() {
        report.warn("its files are checked as they are written, without `patches` and `replicas`");
    }

    let mut objects = Vec::new();
    for name in resources {
        let path = beside.join(name);
        if path.is_dir() || name.contains("://") {
            report.warn(format!(
                "{name} is not checked; run `warmpath check` on its own kustomization"
            ));
        } else {
            objects.extend(objects::read(read_documents(&path)?).with_context(|| name.to_owned())?);
        }
    }
    objects::describe(&objects, report);
    let patched = recipe::check(&objects, report)?;
    for config in patched
        .iter()
        .chain(&check_mounted(&mounted, beside, report)?)
    {
        pods::check(&objects, config, report)?;
    }
    Ok(())
}

fn names<'a>(map: &'a Value, key: &str) -> Result<Vec<&'a str>> {
    let names = Node(&map[key]).items().map(Node::text);
    Option::from_iter(names).with_context(|| format!("{key}: must be a list of paths"))
}

/// The configuration in the files that go into ConfigMaps, if they have one.
fn check_mounted(names: &[&str], beside: &Path, report: &mut Report) -> Result<Option<Config>> {
    let (mut bootstraps, mut config) = (Vec::new(), None);
    for name in names {
        let path = beside.join(name);
        ensure!(
            path.is_file(),
            "configMapGenerator: there is no file {name}"
        );
        if ![".yaml", ".yml", ".json"]
            .iter()
            .any(|end| name.ends_with(end))
        {
            continue;
        }
        let file = read_document(&path)?;
        if envoy::is_bootstrap(&file) {
            bootstraps.push((name, file));
        } else if file["resources"].is_array() && Node(&file).mentions("Wasm") {
            config = Some(
                Filter::read_watched(&file)
                    .with_context(|| name.to_string())?
                    .config,
            );
        }
    }
    // After the filter, so that a mistake in that is reported under its own file's name.
    for (name, mut file) in bootstraps {
        let linted = envoy::inline(&mut file, beside).and_then(|()| envoy::lint(&file));
        let (own, warnings) = linted.with_context(|| name.to_string())?;
        report
            .warnings
            .extend(warnings.iter().map(|warning| format!("{name}: {warning}")));
        config = Some(own);
    }
    config.iter().for_each(|config| report.describe(config));
    Ok(config)
}
