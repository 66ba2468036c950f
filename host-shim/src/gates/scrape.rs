//! A load that is read straight from a page of metrics.

use anyhow::{Context, Result, ensure};
use tokio::sync::OnceCell;
use warmpath_core::config::gate::{Reduce, Scrape};

use super::{Services, read_body, reduce};
use crate::engine::exposition;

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
    for comment in page
        .lines()
        .filter_map(|line| line.trim().strip_prefix('#'))
    {
        let words = Vec::from_iter(comment.split_whitespace().take(3));
        let is_skipped =
            matches!(words[..], ["TYPE", name, "histogram" | "summary"] if name == metric);
        ensure!(!is_skipped, "it is no gauge or counter");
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
