//! Instant queries to Prometheus, or to Google's managed Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gcp_auth::TokenProvider;
use http::header::AUTHORIZATION;
use reqwest::RequestBuilder;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use warmpath_core::config::{self, gate::Reduce};

use super::services::{MAX_REPLY_BYTES, Services};
use crate::system::{net, secret};

const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/monitoring.read";

pub struct Prometheus<'a> {
    settings: &'a config::Prometheus,
    url: String,
    http: reqwest::Client,
    google: OnceCell<Arc<dyn TokenProvider>>,
    /// Which of several queries answered last, to log when that changes.
    answered: AtomicUsize,
}

#[derive(Default, Deserialize)]
struct Answer {
    error: Option<String>,
    data: Option<Data>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    result_type: String,
    result: Box<RawValue>,
}

#[derive(Deserialize)]
struct Series {
    value: (IgnoredAny, String),
}

impl<'a> Prometheus<'a> {
    pub fn new(services: &'a Services) -> Result<Self> {
        let settings = &services.prometheus;
        let url = settings.url().context("prometheus.url is not set")?;
        Ok(Self {
            settings,
            http: services.http_client(&url)?,
            url,
            google: OnceCell::new(),
            answered: AtomicUsize::new(usize::MAX),
        })
    }

    /// The value of the first query that has samples, even if that value is NaN.
    pub async fn first_answer(&self, queries: &[String], rule: Reduce) -> Result<f64> {
        let mut answer = Err(anyhow!("there is no query"));
        for (index, query) in queries.iter().enumerate() {
            answer = self.query(query, rule, |sample| sample).await;
            if answer.is_ok() {
                if self.answered.swap(index, Ordering::Relaxed) != index && queries.len() > 1 {
                    tracing::info!("a gate now uses the query {query}");
                }
                break;
            }
        }
        answer
    }

    /// 1 if every series is zero, and otherwise 0.
    pub async fn is_zero(&self, query: &str) -> Result<f64> {
        let is_zero = |sample| f64::from(sample == 0.0);
        self.query(query, Reduce::Min, is_zero).await
    }

    /// Applies `map` to each sample of the result, and reduces them to one value.
    async fn query(&self, query: &str, rule: Reduce, map: fn(f64) -> f64) -> Result<f64> {
        let url = &self.url;
        let request = self.http.post(format!("{url}/api/v1/query"));
        let request = self.authorize(request.form(&[("query", query)])).await?;
        let response = request.send().await?;
        let status = response.status();
        let body = net::read_whole_body(response, MAX_REPLY_BYTES).await?;
        let answer: Answer = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(error) = answer.error {
            bail!("{url} says {:?}", format!("{error:.300}"));
        }
        let Some(data) = answer.data.filter(|_| status.is_success()) else {
            bail!("{url} answers {status}, with no result");
        };
        ensure!(
            data.result_type == "vector",
            "the result is not an instant vector; wrap a scalar in vector()"
        );
        let series = serde_json::from_str::<Vec<Series>>(data.result.get()).ok();
        let series = series.context("the result is malformed")?;
        let samples = series.iter().map(|series| series.value.1.parse().map(map));
        let samples: Result<Vec<_>, _> = samples.collect();
        let value = rule.apply(&samples.context("a sample is not a number")?);
        value.with_context(|| format!("{url} has no samples for {query}"))
    }

    async fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        let settings = self.settings;
        Ok(if settings.gcp_project.is_some() {
            let token = async {
                let google = self.google.get_or_try_init(gcp_auth::provider).await?;
                google.token(&[GOOGLE_SCOPE]).await
            };
            let token = timeout(settings.timeout, token).await;
            let token = token.context("Google gave no token in time")?;
            request.bearer_auth(token.context("cannot get a token from Google")?.as_str())
        } else if let Some(token) = &settings.token {
            request.header(AUTHORIZATION, secret::bearer(token, "prometheus.token")?)
        } else if let Some(username) = &settings.username {
            let read = |password| secret::read(password, "prometheus.password");
            request.basic_auth(username, settings.password.as_ref().map(read).transpose()?)
        } else {
            request
        })
    }
}
