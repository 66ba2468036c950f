//! Following a controller by long poll, and telling it the load.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};
use warmpath_core::config::{self, MAX_DOCUMENT_BYTES, Secret};

use super::protocol::{self, Changes, HOLD, LOAD_PATH, LoadReport, NO_ID, POLL_PATH, Poll};
use super::{Report, Update};
use crate::system::{net, secret};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A controller that answers at once with no news is asked no more often than this.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// The targets and the settings.
const MAX_REPLY_BYTES: usize = 2 * MAX_DOCUMENT_BYTES;

pub struct Controller {
    http: reqwest::Client,
    url: String,
    token: Option<Secret>,
    /// The controller's name for the pool.
    pool: String,
}

impl Controller {
    pub fn new(config: &config::Controller, pool: &str, ca_file: Option<&str>) -> Result<Self> {
        if let Some(token) = &config.token {
            secret::bearer(token, "token")?;
        }
        let http = net::http_client(&config.url, ca_file)?
            .connect_timeout(CALL_TIMEOUT)
            .tcp_keepalive(CALL_TIMEOUT);
        Ok(Self {
            http: http.build()?,
            url: config.url.trim_end_matches('/').into(),
            token: config.token.clone(),
            pool: config.pool.as_deref().unwrap_or(pool).into(),
        })
    }

    /// Starts with no ids, since after a failure the controller may be another whose ids collide.
    pub(super) async fn follow(&self, report: Report<'_>) -> Result<()> {
        // Settings first, so that new replicas never run under the old limits.
        let keys = [
            (
                protocol::config_key(&self.pool),
                Update::Settings as fn(_) -> _,
            ),
            (protocol::targets_key(&self.pool), Update::Targets),
        ];
        let mut poll = Poll::default();
        loop {
            for (key, _) in &keys {
                poll.keys.entry(key.clone()).or_insert(NO_ID);
            }
            let asked = Instant::now();
            let reply = self.call(POLL_PATH, &poll, HOLD.end + CALL_TIMEOUT).await?;
            let mut changes: Changes =
                serde_json::from_slice(&reply).context("the controller's answer is malformed")?;
            report(Update::Trouble(None));
            if changes.host != poll.host {
                poll = Poll {
                    host: changes.host,
                    ..Poll::default()
                };
            }
            let mut pause = IDLE_INTERVAL;
            for (key, update) in &keys {
                if let Some(snapshot) = changes.updates.remove(key) {
                    // Even if the value proves malformed, or the controller would resend it at once.
                    if poll.keys.insert(key.clone(), snapshot.id) != Some(snapshot.id) {
                        pause = MIN_INTERVAL;
                    }
                    report(update(snapshot.value));
                }
            }
            sleep_until(asked + pause).await;
        }
    }

    pub async fn push(&self, load: LoadReport) -> Result<()> {
        let load = LoadReport {
            pool: self.pool.clone(),
            ..load
        };
        self.call(LOAD_PATH, &load, CALL_TIMEOUT).await.map(drop)
    }

    async fn call(&self, path: &str, body: &impl Serialize, timeout: Duration) -> Result<Vec<u8>> {
        let url = format!("{}{path}", self.url);
        let mut request = self.http.post(&url).json(body).timeout(timeout);
        if let Some(token) = &self.token {
            request = request.header(http::header::AUTHORIZATION, secret::bearer(token, "token")?);
        }
        let response = request.send().await?;
        ensure!(
            response.status().is_success(),
            "{url} answers {}",
            response.status()
        );
        let body = net::read_body(response, MAX_REPLY_BYTES).await?;
        ensure!(
            body.len() <= MAX_REPLY_BYTES,
            "the answer of {url} is over 8 MiB"
        );
        Ok(body)
    }
}
