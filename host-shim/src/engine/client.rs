//! The shim's HTTP calls to one replica, at the very address that Envoy is given.

use std::fmt;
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
/// Under uvicorn's five seconds, so that the engine never closes a connection as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// What it takes to call a replica.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    pub url: ReplicaUrl,
    /// The URL as the replica knows itself.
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

    /// Checks that the named secret and authorities can be read.
    pub fn verify(&self) -> Result<()> {
        self.authorization()?;
        net::http_client(&self.origin.to_string(), self.ca_file.as_deref()).map(drop)
    }

    fn authorization(&self) -> Result<Option<HeaderValue>> {
        self.api_key
            .as_ref()
            .map(|key| secret::bearer(key, "api_key"))
            .transpose()
    }
}

/// How a call went.
pub enum Reply {
    Body(String),
    /// Any but a success.
    Status(StatusCode),
    /// A body of no use, and why.
    Unusable(&'static str),
    TimedOut,
    Refused(String),
    Failed(String),
}

/// A call that the engine answered with an error.
#[derive(Debug)]
pub struct Rejection {
    path: String,
    status: StatusCode,
}

impl Rejection {
    pub fn is_lasting(&self) -> bool {
        is_lasting(self.status)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} answers {}", self.path, self.status)
    }
}

/// Whether an engine that answers `status` would say the same if it were asked again.
fn is_lasting(status: StatusCode) -> bool {
    match status {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => false,
        StatusCode::NOT_IMPLEMENTED => true,
        status => !status.is_server_error(),
    }
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        match Self::read(request).await {
            Ok(reply) => reply,
            Err(error) if error.is_timeout() => Self::TimedOut,
            Err(error) => {
                let error = anyhow::Error::new(error);
                let cause = error.root_cause();
                match cause.downcast_ref().map(std::io::Error::kind) {
                    Some(std::io::ErrorKind::ConnectionRefused) => Self::Refused(cause.to_string()),
                    _ => Self::Failed(cause.to_string()),
                }
            }
        }
    }

    pub fn into_body(self) -> Option<String> {
        match self {
            Self::Body(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Body(_) | Self::Status(_) | Self::Unusable(_))
    }

    /// Whether it is the engine's word, and no passing failure.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::Status(status) => is_lasting(*status),
            reply => reply.is_answer(),
        }
    }

    pub fn is_denied(&self) -> bool {
        matches!(
            self,
            Self::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        )
    }

    /// Why it is not what was asked for.
    pub fn cause(&self) -> String {
        match self {
            Self::Body(_) => "its answer is malformed".into(),
            Self::Status(status) => format!("it answers {status}"),
            Self::Unusable(cause) => (*cause).into(),
            Self::TimedOut => "it does not answer in time".into(),
            Self::Refused(cause) | Self::Failed(cause) => cause.clone(),
        }
    }

    async fn read(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        if !response.status().is_success() {
            return Ok(Self::Status(response.status()));
        }
        let body = net::read_body(response, MAX_REPLY_BYTES).await?;
        if body.len() > MAX_REPLY_BYTES {
            return Ok(Self::Unusable("its answer is over 16 MiB"));
        }
        Ok(String::from_utf8(body).map_or(Self::Unusable("its answer is not text"), Self::Body))
    }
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
        let builder = net::http_client(&access.origin.to_string(), access.ca_file.as_deref())?
            .resolve(access.origin.host(), address)
            .http1_only()
            .redirect(redirect::Policy::custom(same_origin))
            .connect_timeout(crate::system::net::CONNECT_TIMEOUT)
            .timeout(REPLY_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        Ok(Self {
            http: builder.build()?,
            access: access.clone(),
            address,
        })
    }

    pub fn url(&self) -> &ReplicaUrl {
        &self.access.url
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let response = self.request(Method::POST, path).json(body).send().await?;
        let status = response.status();
        ensure!(
            status.is_success(),
            Rejection {
                path: path.into(),
                status
            }
        );
        let answer = serde_json::from_slice(&net::read_body(response, MAX_REPLY_BYTES).await?);
        // The error could quote a prompt.
        answer
            .ok()
            .with_context(|| format!("the answer of {path} is malformed"))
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
        let request = self
            .http
            .request(method, format!("{}{path}", self.access.origin));
        // A missing key was reported with the configuration; the replica can still be probed.
        match self.access.authorization() {
            Ok(Some(authorization)) => request.header(http::header::AUTHORIZATION, authorization),
            _ => request,
        }
    }
}
