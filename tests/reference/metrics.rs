//! The metrics, from the table that `/metrics` is made from.

use warmpath_control::metrics::{METRICS, Metric};

use crate::markdown::{code, code_list, heading, paragraph, sentence, table};

pub fn render() -> String {
    let mut scopes = Vec::new();
    for metric in METRICS {
        if !scopes.contains(&metric.scope()) {
            scopes.push(metric.scope());
        }
    }
    scopes.into_iter().map(section).collect()
}

fn section(scope: &str) -> String {
    let mut metrics = Vec::from_iter(METRICS.iter().filter(|metric| metric.scope() == scope));
    metrics.sort_by_key(|metric| metric.name);
    let mut common = metrics[0].labels();
    common.retain(|label| metrics.iter().all(|metric| metric.labels().contains(label)));

    let mut section = heading(2, &format!("For each {scope}"));
    if !common.is_empty() {
        section += &paragraph(&format!(
            "All of these are labelled with {}.",
            code_list(&common)
        ));
    }
    let rows = metrics.into_iter().map(|metric| row(metric, &common));
    section + &table(["Metric", "Type", "Meaning"], rows)
}

fn row(metric: &Metric, common_labels: &[&str]) -> [String; 3] {
    let mut labels = metric.labels();
    labels.retain(|label| !common_labels.contains(label));
    let mut name = metric.full_name();
    if !labels.is_empty() {
        name += &format!("{{{}}}", labels.join(","));
    }
    [
        code(&name),
        metric.kind.as_str().into(),
        sentence(&name, metric.help),
    ]
}
