//! The alert rules and the dashboard, by `promtool` and against what the shim exports.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use warmpath_control::metrics::{Kind, METRICS};

use crate::harness::{Guide, Process, Scratch};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring");

async fn promtool(arguments: &[&str]) {
    let mut command = Command::new("promtool");
    let outcome = Process::spawn(command.current_dir(DIRECTORY).args(arguments))
        .exit()
        .await;
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
}

fn read(name: &str) -> String {
    fs::read_to_string(format!("{DIRECTORY}/{name}")).unwrap()
}

fn queries(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(queries).collect(),
        Value::Object(keys) => keys
            .values()
            .flat_map(queries)
            .chain(value["expr"].as_str())
            .collect(),
        _ => Vec::new(),
    }
}

#[tokio::test]
async fn every_alert_fires_when_it_should_and_every_query_parses() {
    promtool(&[
        "check",
        "rules",
        "--lint=all",
        "--lint-fatal",
        "alerts.yaml",
    ])
    .await;
    promtool(&["test", "rules", "alerts.test.yaml"]).await;

    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let rules = queries(&dashboard)
        .into_iter()
        .enumerate()
        .map(|(index, query)| {
            let query = query
                .replace("$__rate_interval", "1m")
                .replace("$__range", "1h");
            json!({"record": format!("query:{index}"), "expr": query})
        });
    let (scratch, rules) = (Scratch::new(), Vec::from_iter(rules));
    assert!(rules.len() > 20);
    let file = scratch.write(
        "rules.json",
        json!({"groups": [{"name": "all", "rules": rules}]}).to_string(),
    );
    promtool(&["check", "rules", &file]).await;
}

#[tokio::test]
async fn every_metric_that_they_name_is_exported() {
    let mut guide = Guide::read("how-to/monitor.md");
    guide.scratch.write("alerts.yaml", read("alerts.yaml"));
    guide.follow().await;
    // A metric is exported only while it has a series, so the names come from the shim's table.
    let exported = METRICS.iter().flat_map(|metric| {
        let suffixes: &[_] = match metric.kind {
            Kind::Histogram => &["_bucket", "_sum", "_count"],
            Kind::Counter | Kind::Gauge => &[""],
        };
        suffixes.iter().map(|suffix| metric.full_name() + suffix)
    });
    let exported = BTreeSet::from_iter(exported);
    let text = read("dashboard.json") + &read("alerts.yaml");
    let words = text.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    let unknown = words.filter(|word| word.starts_with("warmpath_") && !exported.contains(*word));
    assert_eq!(BTreeSet::from_iter(unknown), BTreeSet::new());
}
