//! HTTP calls to one replica, at the same address that Envoy is given.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, Method, StatusCode};
use reqwest::{RequestBuilder, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use warmpath_core::config::{ReplicaConfig, ReplicaUrl, Secret};

use crate::system::{net, secret};

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Below uvicorn's five seconds, so that the engine never closes a connection just as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// The settings needed to call a replica.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    pub url: ReplicaUrl,
    /// The URL with the host name that the replica's certificate has.
    origin: ReplicaUrl,
    api_key: Option<Secret>,
    ca_file: Option<String>,
}

impl Access {
    pub fn new(replica: &ReplicaConfig, ca_file: Option<&str>) -> Self {
        Self {
            url: replica.url.clone(),
            origin: replica.origin(),
            api_key: replica.api_key.clone(),
            ca_file: ca_file.map(Into::into),
        }
    }

    /// Checks that the API key and the CA file can be read.
    pub fn verify(&self) -> Result<()> {
        self.authorization()?;
        net::http_client(&self.origin.to_string(), self.ca_file.as_deref()).map(drop)
    }

    fn authorization(&self) -> Result<Option<HeaderValue>> {
        let header = |key| secret::bearer(key, "api_key");
        self.api_key.as_ref().map(header).transpose()
    }
}

/// The result of a call.
pub enum Reply {
    Body(String),
    /// A status other than success.
    Status(StatusCode),
    /// The body is too large or is not text.
    Unusable,
    TimedOut,
    /// The connection was refused.
    Refused(String),
    Failed(String),
}

/// The error of a call that the engine answered with a status other than success.
#[derive(Debug, thiserror::Error)]
#[error("{0} answers {1}")]
pub struct Rejection(String, StatusCode);

impl Rejection {
    pub fn is_permanent(&self) -> bool {
        Reply::Status(self.1).is_permanent()
    }
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let read = async {
            let response = request.send().await?;
            if !response.status().is_success() {
                return Ok(Self::Status(response.status()));
            }
            let body = net::read_body(response, MAX_REPLY_BYTES).await?;
            Ok(match String::from_utf8(body) {
                Ok(text) if text.len() <= MAX_REPLY_BYTES => Self::Body(text),
                _ => Self::Unusable,
            })
        };
        read.await.unwrap_or_else(Self::of_error)
    }

    fn of_error(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            return Self::TimedOut;
        }
        let error = anyhow::Error::new(error);
        let cause = error.root_cause();
        match cause.downcast_ref().map(std::io::Error::kind) {
            Some(std::io::ErrorKind::ConnectionRefused) => Self::Refused(cause.to_string()),
            _ => Self::Failed(cause.to_string()),
        }
    }

    pub fn body(&self) -> Option<&str> {
        let Self::Body(text) = self else { return None };
        Some(text)
    }

    /// Whether the engine answered at all.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Body(_) | Self::Status(_) | Self::Unusable)
    }

    /// Whether the engine would answer the same if it were asked again.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Status(StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) => false,
            Self::Status(StatusCode::NOT_IMPLEMENTED) => true,
            Self::Status(status) => !status.is_server_error(),
            reply => reply.is_answer(),
        }
    }

    pub fn is_denied(&self) -> bool {
        matches!(self, Self::Status(status) if matches!(status.as_u16(), 401 | 403))
    }

    /// Why the reply is of no use, to follow the replica's name in a message.
    pub fn cause(&self) -> String {
        match self {
            Self::Body(_) => "its answer is malformed".into(),
            Self::Status(status) => format!("it answers {status}"),
            Self::Unusable => "its answer is over 16 MiB, or is not text".into(),
            Self::TimedOut => "it does not answer in time".into(),
            Self::Refused(cause) | Self::Failed(cause) => cause.clone(),
        }
    }
}

/// A client that reaches `origin` at `address`.
pub fn client_builder(
    origin: &ReplicaUrl,
    address: SocketAddr,
    ca_file: Option<&str>,
) -> Result<reqwest::ClientBuilder> {
    Ok(net::http_client(&origin.to_string(), ca_file)?
        .resolve(origin.host(), address)
        .http1_only()
        .connect_timeout(net::CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT))
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    access: Access,
    pub address: SocketAddr,
}

impl Client {
    pub fn new(access: &Access, address: SocketAddr) -> Result<Self> {
        let same_origin = |attempt: redirect::Attempt<'_>| match attempt.previous() {
            [first] if first.origin() == attempt.url().origin() => attempt.follow(),
            _ => attempt.stop(),
        };
        let builder = client_builder(&access.origin, address, access.ca_file.as_deref())?
            .redirect(redirect::Policy::custom(same_origin))
            .timeout(REPLY_TIMEOUT);
        Ok(Self {
            http: builder.build()?,
            access: access.clone(),
            address,
        })
    }

    pub fn url(&self) -> &ReplicaUrl {
        &self.access.url
    }

    /// The header with the replica's API key, if it has one that can be read.
    pub fn authorization(&self) -> Option<String> {
        let header = self.access.authorization().ok()??;
        Some(header.to_str().ok()?.into())
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let response = self.request(Method::POST, path).json(body).send().await?;
        let status = response.status();
        ensure!(status.is_success(), Rejection(path.into(), status));
        let body = net::read_body(response, MAX_REPLY_BYTES).await?;
        // The parser's error is dropped, because it could quote a prompt.
        let answer = serde_json::from_slice(&body).ok();
        answer.with_context(|| format!("the answer of {path} is malformed"))
    }

    pub async fn tokenize(&self, request: &Value) -> Result<Vec<u32>> {
        #[derive(Deserialize)]
        struct Answer {
            tokens: Vec<u32>,
        }
        Ok(self.post::<Answer>("/tokenize", request).await?.tokens)
    }

    /// `path` starts with a slash.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}{path}", self.access.origin);
        let request = self.http.request(method, url);
        // A missing key was already reported with the configuration. Some routes need no key.
        match self.access.authorization() {
            Ok(Some(authorization)) => request.header(http::header::AUTHORIZATION, authorization),
            _ => request,
        }
    }
}
