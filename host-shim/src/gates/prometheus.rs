//! Instant queries to Prometheus, or to Google's managed one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gcp_auth::TokenProvider;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use warmpath_core::config::gate::Reduce;

use super::{Services, read_body, reduce};
use crate::system::secret;

const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/monitoring.read";
const MAX_COMPLAINT_CHARS: usize = 300;

pub struct Prometheus<'a> {
    services: &'a Services,
    http: OnceCell<reqwest::Client>,
    google: OnceCell<Arc<dyn TokenProvider>>,
    /// Which query of a cascade answered last.
    answered: AtomicUsize,
}

#[derive(Deserialize)]
struct Answer {
    data: Option<Data>,
    error: Option<String>,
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
    pub fn new(services: &'a Services) -> Self {
        Self {
            services,
            http: OnceCell::new(),
            google: OnceCell::new(),
            answered: AtomicUsize::new(usize::MAX),
        }
    }

    /// The value of the first query that has samples, even if that is NaN.
    pub async fn first_answer(&self, queries: &[String], rule: Reduce) -> Result<f64> {
        let mut failure = anyhow!("there is no query");
        for (index, query) in queries.iter().enumerate() {
            match self
                .query(query)
                .await
                .and_then(|samples| reduce(rule, &samples))
            {
                Ok(value) => {
                    if self.answered.swap(index, Ordering::Relaxed) != index && queries.len() > 1 {
                        tracing::info!("a gate now goes by {query}");
                    }
                    return Ok(value);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// 1 if every series is zero, and otherwise 0.
    pub async fn is_zero(&self, query: &str) -> Result<f64> {
        let samples = self.query(query).await?.into_iter();
        let zeros = samples.map(|sample| f64::from(sample == 0.0));
        reduce(Reduce::Min, &Vec::from_iter(zeros))
    }

    async fn query(&self, query: &str) -> Result<Vec<f64>> {
        let url = self
            .services
            .prometheus
            .url()
            .context("prometheus.url is not set")?;
        let http = self
            .http
            .get_or_try_init(|| async { self.services.http_client(&url) })
            .await?;
        let request = http
            .post(format!("{url}/api/v1/query"))
            .form(&[("query", query)]);
        let response = self.authorize(request).await?.send().await?;
        let status = response.status();
        match serde_json::from_slice(&read_body(response).await?) {
            Ok(Answer {
                error: Some(error), ..
            }) => {
                let error = String::from_iter(error.chars().take(MAX_COMPLAINT_CHARS));
                bail!("{url} says {error:?}")
            }
            Ok(Answer {
                data: Some(data), ..
            }) if status.is_success() => {
                let samples = data.samples()?;
                ensure!(!samples.is_empty(), "{url} has no samples for {query}");
                Ok(samples)
            }
            _ => bail!("{url} answers {status}, and with no result"),
        }
    }

    async fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        let settings = &self.services.prometheus;
        if settings.gcp_project.is_some() {
            let token = async {
                self.google
                    .get_or_try_init(gcp_auth::provider)
                    .await?
                    .token(&[GOOGLE_SCOPE])
                    .await
            };
            let token = timeout(settings.timeout, token)
                .await
                .context("Google gave no token in time")?;
            return Ok(
                request.bearer_auth(token.context("cannot get a token from Google")?.as_str())
            );
        }
        if let Some(token) = &settings.token {
            return Ok(request.header(
                http::header::AUTHORIZATION,
                secret::bearer(token, "prometheus.token")?,
            ));
        }
        let password = settings
            .password
            .as_ref()
            .map(|password| secret::read(password, "prometheus.password"));
        Ok(match &settings.username {
            Some(username) => request.basic_auth(username, password.transpose()?),
            None => request,
        })
    }
}

impl Data {
    fn samples(self) -> Result<Vec<f64>> {
        ensure!(
            self.result_type == "vector",
            "the result is not an instant vector; wrap a scalar in vector()"
        );
        let series: Vec<Series> = serde_json::from_str(self.result.get())
            .ok()
            .context("the result is malformed")?;
        let samples = series.iter().map(|series| series.value.1.parse());
        samples
            .collect::<Result<_, _>>()
            .context("a sample is not a number")
    }
}
