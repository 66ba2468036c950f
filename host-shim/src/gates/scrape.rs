//! Reads a gate's load straight from a page of metrics, without Prometheus.

use anyhow::{Context, Result, ensure};
use warmpath_core::config::gate::{Reduce, Scrape};

use super::services::{MAX_REPLY_BYTES, Services};
use crate::engine::exposition;
use crate::system::net;

/// Reads one metric from one page.
pub struct Scraper<'a> {
    scrape: &'a Scrape,
    http: reqwest::Client,
}

/// The share of the capacity that `load` amounts to. `pods` counts the pods, if there are several.
pub async fn share(
    load: &Scraper<'_>,
    rule: Reduce,
    max_count_per_pod: f64,
    pods: Option<&Scraper<'_>>,
) -> Result<f64> {
    let load = load.read(rule).await?;
    let mut capacity = max_count_per_pod;
    if let Some(pods) = pods {
        let count = pods.read(Reduce::Min).await?;
        ensure!(count > 0.0, "{} counts {count} pods", pods.scrape.url);
        capacity *= count;
    }
    // Without a capacity, the metric is itself a share.
    let capacity = if capacity > 0.0 { capacity } else { 1.0 };
    Ok((load / capacity).clamp(0.0, 1.0))
}

impl<'a> Scraper<'a> {
    pub fn new(services: &Services, scrape: &'a Scrape) -> Result<Self> {
        let http = services.http_client(&scrape.url)?;
        Ok(Self { scrape, http })
    }

    async fn read(&self, rule: Reduce) -> Result<f64> {
        let Scrape { url, metric, .. } = self.scrape;
        let response = self.http.get(url).send().await?;
        let status = response.status();
        ensure!(status == 200, "{url} answers {status}");
        let page = net::read_whole_body(response, MAX_REPLY_BYTES).await?;
        samples(&String::from_utf8_lossy(&page), self.scrape)
            .and_then(|samples| rule.apply(&samples).context("the page has no samples"))
            .with_context(|| format!("{metric} at {url}"))
    }
}

/// The values of the samples that have the metric's name and all of its labels.
pub(super) fn samples(page: &str, Scrape { metric, labels, .. }: &Scrape) -> Result<Vec<f64>> {
    for comment in page.lines().filter_map(|it| it.trim().strip_prefix('#')) {
        let words = Vec::from_iter(comment.split_whitespace().take(3));
        ensure!(
            !matches!(words[..], ["TYPE", name, "histogram" | "summary"] if name == metric),
            "the metric is not a gauge or a counter"
        );
    }
    let mut values = Vec::new();
    for sample in exposition::samples(page, |name| name == metric) {
        let sample = sample?;
        let mut labels = labels.iter();
        if labels.all(|(name, value)| sample.label(name).unwrap_or_default() == value) {
            values.push(sample.value);
        }
    }
    Ok(values)
}
