//! Checks values for `charts/warmpath`. Helm lays several files over each other, so the rules
//! between values are left to the chart.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use boon::{Compiler, ErrorKind, Schemas};
use serde_json::{Value, json};

use super::report::Report;
use super::{pods, settings};

pub static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let text = include_str!("../../../../charts/warmpath/values.schema.json");
    serde_json::from_str(text).expect("the chart's schema is JSON")
});

pub fn check(values: &mut Value, report: &mut Report) -> Result<()> {
    remove_nulls(values);
    validate(values)?;
    let written = values.get("config").cloned().unwrap_or(json!({}));
    let config = settings::read_partial(&written, report).context("config")?;
    if values["replicaCount"].as_u64() > Some(1) {
        pods::check_peers("replicaCount", &config, report);
    }
    if let Some(seconds) = values["drainSeconds"].as_f64() {
        pods::check_wait("drainSeconds", seconds, &config, report);
    }
    Ok(())
}

/// To Helm, a null removes a key.
fn remove_nulls(values: &mut Value) {
    if let Value::Object(map) = values {
        map.retain(|_, value| !value.is_null());
        map.values_mut().for_each(remove_nulls);
    }
}

fn validate(values: &Value) -> Result<()> {
    const URL: &str = "urn:warmpath:values";
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    let broken = |error| anyhow!("the chart's schema: {error}");
    compiler.add_resource(URL, SCHEMA.clone()).map_err(broken)?;
    let index = compiler.compile(URL, &mut schemas).map_err(broken)?;
    let Err(error) = schemas.validate(values, index) else {
        return Ok(());
    };
    let mut cause = &error;
    while let Some(deeper) = cause.causes.first() {
        cause = deeper;
    }
    let mut path = cause.instance_location.to_string().replace('/', ".");
    let message = match &cause.kind {
        ErrorKind::AdditionalProperties { got } => {
            path.extend(got.first().map(|key| format!(".{}", key.escape_debug())));
            "unknown key; the chart's values.yaml has all its keys".into()
        }
        other => other.to_string(),
    };
    match path.strip_prefix('.') {
        Some(path) => bail!("{path}: {message}"),
        None => bail!("{message}"),
    }
}
