//! The HTTP side of a replay: find the model, write a body, send it.

use std::time::{Duration, Instant};

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url};
use serde_json::{Value, json};

use super::options::ReplayOptions;
use super::reply::{Reader, Reply};
use crate::{Error, Failure, Request, error::root_cause};

/// How long the first contact may take before the server counts as unreachable.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Under uvicorn's five seconds, so that no request is sent on a connection as it closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Client {
    http: reqwest::Client,
    completions: Url,
    model: String,
    options: ReplayOptions,
}

impl Client {
    /// Checks that the server at `base` answers, and chooses the model to ask for.
    pub async fn connect(base: &str, options: &ReplayOptions) -> Result<Self, Error> {
        let models = endpoint(base, "models")?;
        let completions = endpoint(base, "chat/completions")?;
        let mut shown = models.clone();
        // This fails only for a URL without a host, which has no password either.
        let _ = shown.set_password(None);
        let url = shown.to_string();
        let unreachable = |error| Error::Unreachable {
            url: url.clone(),
            cause: root_cause(&error),
        };

        let http = reqwest::Client::builder()
            .default_headers(headers(options)?)
            // HTTP/2's limit on streams would queue requests here, and a proxy would be measured.
            .http1_only()
            .no_proxy()
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()
            .map_err(unreachable)?;
        let probe = http.get(models).timeout(PROBE_TIMEOUT);
        let response = probe.send().await.map_err(unreachable)?;
        let model = match (&options.model, response.status()) {
            (Some(model), _) => model.clone(),
            (None, status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => {
                return Err(Error::Unauthorized {
                    url,
                    status: status.as_u16(),
                });
            }
            (None, _) => first_model(response)
                .await
                .map_err(|cause| Error::NoModel { url, cause })?,
        };
        Ok(Self {
            http,
            completions,
            model,
            options: options.clone(),
        })
    }

    pub fn encode(&self, request: &Request) -> Vec<u8> {
        let messages = request.messages.iter().map(|message| {
            let mut content = String::new();
            for segment in &message.segments {
                segment.write_text(&mut content);
            }
            json!({"role": message.role, "content": content})
        });
        let mut body = json!({
            "model": self.model,
            "max_tokens": request.output_tokens,
            "stream": self.options.stream,
        });
        body["messages"] = messages.collect();
        if self.options.stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        if self.options.ignore_eos {
            body["ignore_eos"] = true.into();
        }
        body.to_string().into_bytes()
    }

    pub async fn complete(&self, body: Vec<u8>) -> Result<Reply, Failure> {
        let timeout = self.options.timeout;
        let result = tokio::time::timeout(timeout, self.exchange(body)).await;
        result.map_err(|_| Failure::new("timeout", format!("unfinished after {timeout:?}")))?
    }

    async fn exchange(&self, body: Vec<u8>) -> Result<Reply, Failure> {
        let request = self.http.post(self.completions.clone());
        let mut response = request.body(body).send().await?;
        let status = response.status();
        if !status.is_success() {
            let body = response.bytes().await.unwrap_or_default();
            let cause = format!("HTTP {}", status.as_u16());
            return Err(Failure::from_body(cause, &body));
        }
        if !self.options.stream {
            return Reader::whole(&response.bytes().await?);
        }
        let mut reader = Reader::default();
        while let Some(chunk) = response.chunk().await? {
            reader.feed(&chunk, Instant::now())?;
        }
        reader.finish(Instant::now())
    }
}

fn endpoint(base: &str, route: &str) -> Result<Url, Error> {
    let url = Url::parse(base)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or_else(|| {
        Error::InvalidSetting(format!("`{base}` is not a URL like http://127.0.0.1:8000"))
    })?;
    let path = url.path().trim_end_matches('/');
    let path = path.trim_end_matches("/chat/completions");
    let prefix = path.strip_suffix("/v1").unwrap_or(path);
    url.set_path(&format!("{prefix}/v1/{route}"));
    Ok(url)
}

fn headers(options: &ReplayOptions) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    for (name, value) in &options.headers {
        let invalid = || Error::InvalidSetting(format!("{name:?} is not a valid header"));
        headers.append(
            HeaderName::try_from(name).map_err(|_| invalid())?,
            value.parse().map_err(|_| invalid())?,
        );
    }
    let key = options.api_key.as_deref().unwrap_or_default().trim();
    if !key.is_empty() {
        let mut value = HeaderValue::try_from(format!("Bearer {key}")).map_err(|_| {
            Error::InvalidSetting("the API key holds a control character".to_owned())
        })?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    Ok(headers)
}

async fn first_model(response: reqwest::Response) -> Result<String, String> {
    if !response.status().is_success() {
        return Err(format!("answered {}", response.status()));
    }
    let list: Value = response.json().await.unwrap_or_default();
    let id = list["data"][0]["id"].as_str();
    id.map(str::to_owned)
        .ok_or_else(|| "lists no model".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_url_may_have_a_prefix_and_v1() {
        for (base, expected) in [
            ("http://gpu:8000", "http://gpu:8000/v1/models"),
            ("http://[::1]:8000/v1/", "http://[::1]:8000/v1/models"),
            (
                "https://gpu/llm/v1?team=a",
                "https://gpu/llm/v1/models?team=a",
            ),
            ("http://gpu/v1/chat/completions", "http://gpu/v1/models"),
        ] {
            assert_eq!(endpoint(base, "models").unwrap().as_str(), expected);
        }
        assert!(endpoint("gpu:8000", "models").is_err());
    }
}
