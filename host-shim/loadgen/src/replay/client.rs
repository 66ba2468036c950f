//! The HTTP side of a replay: find the model, write a body, send it.

use std::time::{Duration, Instant};

use reqwest::header::{
    AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER,
};
use reqwest::{Response, StatusCode, Url};
use serde_json::{Value, json};

use super::body::Texts;
use super::options::ReplayOptions;
use super::reply::{Reader, Reply, error_message};
use crate::error::{check_factor, root_cause};
use crate::{Error, Failure, Request};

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
    /// Checks the options, and connects to `options.url` and to each of `others`.
    pub async fn connect_each(
        options: &ReplayOptions,
        others: &[String],
    ) -> Result<Vec<Self>, Error> {
        check_factor("speed", options.speed)?;
        check_factor("time scale", options.time_scale)?;
        if options.timeout.is_zero() {
            return Err(Error::InvalidSetting(
                "the timeout must be above zero".to_owned(),
            ));
        }
        let mut clients = Vec::new();
        for url in std::iter::once(&options.url).chain(others) {
            clients.push(Self::connect(url, options).await?);
        }
        Ok(clients)
    }

    /// Checks that the server at `base` answers, and chooses the model to ask for.
    async fn connect(base: &str, options: &ReplayOptions) -> Result<Self, Error> {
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

        let http = builder(&completions, options)?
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

    /// A client of the same server that keeps one connection of its own open.
    pub fn for_one_user(&self) -> Result<Self, Error> {
        let builder = builder(&self.completions, &self.options)?;
        let http = builder
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(1)
            .build();
        Ok(Self {
            http: http.map_err(|error| Error::InvalidSetting(root_cause(&error)))?,
            completions: self.completions.clone(),
            model: self.model.clone(),
            options: self.options.clone(),
        })
    }

    pub fn encode(&self, request: &Request, texts: &mut Texts) -> Vec<u8> {
        let mut fields = json!({
            "model": self.model,
            "max_tokens": request.output_tokens,
            "stream": self.options.stream,
        });
        if self.options.stream {
            fields["stream_options"] = json!({"include_usage": true});
        }
        if self.options.ignore_eos {
            fields["ignore_eos"] = true.into();
        }
        texts.body(&fields, request)
    }

    pub async fn complete(&self, body: Vec<u8>) -> Result<Reply, Failure> {
        let exchange = async { self.read(self.send(body, &[]).await?, |_| ()).await };
        self.in_time(exchange).await
    }

    /// Fails a reply that takes longer than the options allow.
    pub async fn in_time(
        &self,
        reply: impl Future<Output = Result<Reply, Failure>>,
    ) -> Result<Reply, Failure> {
        let timeout = self.options.timeout;
        let result = tokio::time::timeout(timeout, reply).await;
        result.map_err(|_| Failure::new("timeout", format!("unfinished after {timeout:?}")))?
    }

    /// Sends a request, and waits for the headers of its reply.
    pub async fn send(
        &self,
        body: Vec<u8>,
        headers: &[(&str, String)],
    ) -> Result<Response, Failure> {
        let mut request = self.http.post(self.completions.clone());
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        Ok(request.body(body).send().await?)
    }

    /// Reads a reply to its end. Calls `on_first_token` as soon as that has come.
    pub async fn read(
        &self,
        mut response: Response,
        on_first_token: impl FnOnce(Instant),
    ) -> Result<Reply, Failure> {
        let status = response.status();
        if !status.is_success() {
            let retry_after = retry_after(&response);
            let message = error_message(&response.bytes().await.unwrap_or_default());
            return Err(Failure::http(status.as_u16(), message, retry_after));
        }
        if !self.options.stream {
            return Reader::whole(&response.bytes().await?);
        }
        let (mut reader, mut on_first_token) = (Reader::default(), Some(on_first_token));
        while let Some(chunk) = response.chunk().await? {
            reader.feed(&chunk, Instant::now())?;
            if let Some(at) = reader.first_token()
                && let Some(notify) = on_first_token.take()
            {
                notify(at);
            }
        }
        reader.finish(Instant::now())
    }
}

fn builder(url: &Url, options: &ReplayOptions) -> Result<reqwest::ClientBuilder, Error> {
    Ok(reqwest::Client::builder()
        .default_headers(headers(options)?)
        // HTTP/2's limit on streams would queue requests here, and a proxy would be measured.
        .http1_only()
        .no_proxy()
        // Loading the certificates is slow, and each user has a client.
        .tls_built_in_root_certs(url.scheme() == "https"))
}

/// Agents read only whole seconds.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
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
