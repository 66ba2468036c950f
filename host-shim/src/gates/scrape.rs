//! A load that is read straight from a page of metrics.

use anyhow::{Context, Result, ensure};
use nom_openmetrics::parser;
use tokio::sync::OnceCell;
use warmpath_core::gate::{Reduce, Scrape};

use super::{Services, read_body, reduce};

pub struct Scraper<'a> {
    services: &'a Services,
    /// For the load's page and for the pods'.
    clients: [OnceCell<reqwest::Client>; 2],
}

impl<'a> Scraper<'a> {
    pub fn new(services: &'a Services) -> Self {
        Self {
            services,
            clients: Default::default(),
        }
    }

    pub async fn spare(
        &self,
        load: &Scrape,
        rule: Reduce,
        max_count_per_pod: f64,
        pods: Option<&Scrape>,
    ) -> Result<f64> {
        let [for_load, for_pods] = &self.clients;
        let load = self.read(for_load, load, rule).await?;
        let mut capacity = max_count_per_pod;
        if let Some(pods) = pods {
            let count = self.read(for_pods, pods, Reduce::Min).await?;
            ensure!(count > 0.0, "{} counts {count} pods", pods.url);
            capacity *= count;
        }
        let saturation = if capacity > 0.0 {
            load / capacity
        } else {
            load
        };
        Ok(1.0 - saturation.clamp(0.0, 1.0))
    }

    async fn read(
        &self,
        client: &OnceCell<reqwest::Client>,
        scrape: &Scrape,
        rule: Reduce,
    ) -> Result<f64> {
        let client = client
            .get_or_try_init(|| async { self.services.http_client(&scrape.url) })
            .await?;
        let response = client.get(&scrape.url).send().await?;
        ensure!(
            response.status() == 200,
            "{} answers {}",
            scrape.url,
            response.status()
        );
        let page = read_body(response).await?;
        samples(&String::from_utf8_lossy(&page), scrape)
            .and_then(|samples| reduce(rule, &samples))
            .with_context(|| format!("{} at {}", scrape.metric, scrape.url))
    }
}

/// Only the metric's own lines are parsed.
pub(super) fn samples(page: &str, Scrape { metric, labels, .. }: &Scrape) -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    for line in page.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if line.starts_with('#') {
            let words = Vec::from_iter(line.split_whitespace().take(4));
            let is_skipped =
                matches!(words[..], [_, "TYPE", name, "histogram" | "summary"] if name == metric);
            ensure!(!is_skipped, "it is no gauge or counter");
        }
        let Some(rest) = line
            .strip_prefix(metric.as_str())
            .filter(|rest| rest.starts_with(['{', ' ', '\t']))
        else {
            continue;
        };
        // The parser knows no timestamps, exemplars or trailing commas, so it gets only the labels.
        let (pairs, rest) = split_labels(rest.trim_start()).context("a line is cut short")?;
        let series = format!("m{{{}}} 0\n", pairs.trim_end().trim_end_matches(','))
            .replacen("m{} ", "m ", 1);
        let (_, family) = parser::family(&series)
            .ok()
            .context("a line's labels are malformed")?;
        let found = Vec::from_iter(family.samples.iter().flat_map(|sample| sample.labels()));
        let value_of = |name: &str| {
            found
                .iter()
                .find(|label| label.name == name)
                .map_or("", |label| &label.value)
        };
        if labels.iter().all(|(name, value)| value_of(name) == value) {
            let value = rest
                .split_whitespace()
                .next()
                .and_then(|value| value.parse().ok());
            samples.push(value.context("a line's value is not a number")?);
        }
    }
    Ok(samples)
}

/// What is between the braces, if there are any, and what follows.
fn split_labels(text: &str) -> Option<(&str, &str)> {
    let Some(text) = text.strip_prefix('{') else {
        return Some(("", text));
    };
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.split_once(|character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == '}' && !is_quoted
    })
}
