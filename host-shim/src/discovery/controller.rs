//! Follows a controller's replicas and settings by long polling, and reports the load to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};
use warmpath_control::discovery::{self as protocol, Changes, HOLD, LoadReport, Poll, Update};
use warmpath_core::config::{self, MAX_DOCUMENT_BYTES, Secret};

use crate::system::{net, secret};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time between polls if the controller answers at once with no change.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A reply holds two documents: the replicas and the settings.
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

    /// Starts with no snapshot ids: after a failure another controller may answer, whose ids could
    /// collide with the old ones.
    pub(super) async fn follow(&self, report: impl Fn(Update)) -> Result<()> {
        // Settings first, so that new replicas never run under the old limits.
        let keys: [(_, fn(_) -> _); 2] = [
            (protocol::config_key(&self.pool), Update::Settings),
            (protocol::targets_key(&self.pool), Update::Targets),
        ];
        let mut poll = Poll::default();
        loop {
            for (key, _) in &keys {
                poll.keys.entry(key.clone()).or_insert(protocol::NO_ID);
            }
            let asked = Instant::now();
            let reply = self
                .call(protocol::POLL_PATH, &poll, HOLD.end + CALL_TIMEOUT)
                .await?;
            let mut changes: Changes =
                serde_json::from_slice(&reply).context("the controller's answer is malformed")?;
            report(Update::Trouble(None));
            if changes.host != poll.host {
                poll.host = changes.host;
                poll.keys.clear();
            }
            let mut pause = IDLE_INTERVAL;
            for (key, update) in &keys {
                if let Some(snapshot) = changes.updates.remove(key) {
                    // Note the id even of a malformed value, or the controller would resend it at
                    // once.
                    if poll.keys.insert(key.clone(), snapshot.id) != Some(snapshot.id) {
                        pause = MIN_INTERVAL;
                    }
                    report(update(snapshot.value));
                }
            }
            sleep_until(asked + pause).await;
        }
    }

    pub async fn push(&self, mut load: LoadReport) -> Result<()> {
        load.pool.clone_from(&self.pool);
        self.call(protocol::LOAD_PATH, &load, CALL_TIMEOUT)
            .await
            .map(drop)
    }

    async fn call(&self, path: &str, body: &impl Serialize, timeout: Duration) -> Result<Vec<u8>> {
        let url = format!("{}{path}", self.url);
        let mut request = self.http.post(&url).json(body).timeout(timeout);
        if let Some(token) = &self.token {
            request = request.header(http::header::AUTHORIZATION, secret::bearer(token, "token")?);
        }
        let response = request.send().await?;
        let status = response.status();
        ensure!(status.is_success(), "{url} answers {status}");
        net::read_whole_body(response, MAX_REPLY_BYTES).await
    }
}
