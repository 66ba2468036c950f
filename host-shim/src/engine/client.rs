//! The shim's HTTP calls to one replica, at the very address that Envoy is given.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::HeaderValue;
use reqwest::{Certificate, redirect};
use warmpath_core::config::{ReplicaConfig, ReplicaUrl, Secret};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Under uvicorn's five seconds, so that the engine never closes a connection as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// What it takes to call a replica.
#[derive(Clone, Debug)]
pub struct Access {
    pub url: ReplicaUrl,
    api_key: Option<Secret>,
    ca_file: Option<String>,
}

impl Access {
    pub fn new(replica: &ReplicaConfig, ca_file: Option<&str>) -> Self {
        Self {
            url: replica.url.clone(),
            api_key: replica.api_key.clone(),
            ca_file: ca_file.map(Into::into),
        }
    }

    /// Checks that the named secret and authorities can be read.
    pub fn verify(&self) -> Result<()> {
        self.authorization()?;
        self.authorities().map(drop)
    }

    /// Read for each call, so that a rotated file takes effect.
    fn authorization(&self) -> Result<Option<HeaderValue>> {
        let key = match &self.api_key {
            None => return Ok(None),
            Some(Secret::Env(name)) => std::env::var(name).ok().with_context(|| {
                format!("api_key names the variable {name}, which is not set; export it")
            })?,
            Some(Secret::File(path)) => std::fs::read_to_string(path)
                .with_context(|| format!("cannot read the api_key file {path}"))?,
        };
        let mut value = HeaderValue::try_from(format!(
            "Bearer {}",
            key.trim_start_matches('\u{feff}').trim()
        ))
        .context("the api_key is not a single line")?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    fn authorities(&self) -> Result<Option<Vec<Certificate>>> {
        let Some(path) = self.ca_file.as_ref().filter(|_| self.url.is_tls()) else {
            return Ok(None);
        };
        let pem = std::fs::read(path).with_context(|| format!("cannot read ca_file {path}"))?;
        let authorities = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        ensure!(
            !authorities.is_empty(),
            "ca_file {path} holds no PEM certificate"
        );
        Ok(Some(authorities))
    }
}

/// How a call went.
pub enum Reply {
    Body(String),
    /// An answer of no use, and why.
    Unusable(String),
    TimedOut,
    Failed(String),
}

pub struct Client {
    http: reqwest::Client,
    access: Access,
    pub address: SocketAddr,
}

impl Client {
    pub fn new(access: &Access, address: SocketAddr) -> Result<Self> {
        let authorities = access.authorities()?;
        let same_origin = |attempt: redirect::Attempt<'_>| match attempt.previous() {
            [first] if first.origin() == attempt.url().origin() => attempt.follow(),
            _ => attempt.stop(),
        };
        let builder = reqwest::Client::builder()
            .resolve(access.url.host(), address)
            .no_proxy()
            .http1_only()
            .redirect(redirect::Policy::custom(same_origin))
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REPLY_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .tls_built_in_root_certs(access.url.is_tls() && authorities.is_none());
        let builder = authorities
            .into_iter()
            .flatten()
            .fold(builder, reqwest::ClientBuilder::add_root_certificate);
        Ok(Self {
            http: builder.build()?,
            access: access.clone(),
            address,
        })
    }

    pub async fn get(&self, path: &str) -> Reply {
        match self.try_get(path).await {
            Ok(reply) => reply,
            Err(error) if error.is_timeout() && !error.is_connect() => Reply::TimedOut,
            Err(error) => Reply::Failed(anyhow::Error::new(error).root_cause().to_string()),
        }
    }

    async fn try_get(&self, path: &str) -> reqwest::Result<Reply> {
        let mut request = self.http.get(format!("{}{path}", self.access.url));
        // A missing key was reported with the configuration; the replica can still be probed.
        if let Ok(Some(authorization)) = self.access.authorization() {
            request = request.header(http::header::AUTHORIZATION, authorization);
        }
        let mut response = request.send().await?;
        if !response.status().is_success() {
            return Ok(Reply::Unusable(format!("it answers {}", response.status())));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Ok(Reply::Unusable("its answer is over 16 MiB".into()));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(String::from_utf8(body).map_or_else(
            |_| Reply::Unusable("its answer is not text".into()),
            Reply::Body,
        ))
    }
}
