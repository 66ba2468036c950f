//! One connection to each Redis server. A task pings it, so that calls to a lost server fail at
//! once.
//!
//! After a failover the address leads to a new server, while the old one keeps its connections and
//! answers `READONLY` or the like. So any error from a server makes the task connect again.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::FutureExt;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use warmpath_core::config::gate::RedisAddress;

use super::services::Services;
use crate::system::net;

/// How often a server is pinged, or how often a lost one is tried again.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Enough for any number.
const MAX_BUDGET_BYTES: usize = 64;

/// The servers that are in use.
#[derive(Default)]
pub struct Servers(Mutex<Vec<Weak<Server>>>);

pub struct Server {
    address: RedisAddress,
    services: Services,
    /// `None` until the first attempt has ended.
    state: watch::Receiver<Option<Result<MultiplexedConnection, String>>>,
    reconnect: Arc<Notify>,
    _task: JoinSet<()>,
}

/// The error of a call that was sent but not answered. Redis may have run it, or may yet run it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unanswered(String);

impl Servers {
    pub fn get(&self, address: &RedisAddress, services: &Services) -> Arc<Server> {
        let mut servers = crate::system::lock(&self.0);
        servers.retain(|server| server.strong_count() > 0);
        let mut known = servers.iter().filter_map(Weak::upgrade);
        let is_same = |it: &Arc<Server>| (&it.address, &it.services) == (address, services);
        if let Some(server) = known.find(is_same) {
            return server;
        }
        let (sender, state) = watch::channel(None);
        let reconnect = Arc::<Notify>::default();
        let task = stay_connected(address.clone(), services.clone(), sender, reconnect.clone());
        let server = Arc::new(Server {
            address: address.clone(),
            services: services.clone(),
            state,
            reconnect,
            _task: JoinSet::from_iter([task]),
        });
        servers.push(Arc::downgrade(&server));
        server
    }
}

impl Server {
    async fn connection(&self) -> Result<MultiplexedConnection> {
        let mut state = self.state.clone();
        let known = state.wait_for(Option::is_some).await?.clone();
        known
            .context("not connected")?
            .map_err(|cause| anyhow!("Redis at {}: {cause}", self.address))
    }

    pub async fn call<T, F>(&self, call: impl FnOnce(MultiplexedConnection) -> F) -> Result<T>
    where
        F: Future<Output = redis::RedisResult<T>>,
    {
        let answer = timeout(self.services.redis.timeout, call(self.connection().await?)).await;
        let cause: anyhow::Error = match answer {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) if error.code().is_some() => {
                self.reconnect.notify_one();
                bail!("Redis at {}: {error}", self.address)
            }
            Ok(Err(error)) => error.into(),
            Err(error) => error.into(),
        };
        bail!(Unanswered(format!("Redis at {}: {cause}", self.address)))
    }

    /// Waits until a failed call is worth trying again.
    pub async fn pause(&self) {
        let mut state = self.state.clone();
        state.mark_unchanged();
        let _ = state.changed().await;
    }

    /// Makes a write to `key` that changes nothing. A read-only replica answers pings, but fails
    /// this.
    pub async fn check_writable(&self, key: &str) -> Result<()> {
        let mut write = redis::cmd("ZREM");
        write.arg(key).arg("");
        self.call(|mut connection| async move { write.exec_async(&mut connection).await })
            .await
    }

    pub async fn budget(&self, key: &str) -> Result<f64> {
        let mut read = redis::cmd("GETRANGE");
        read.arg(key).arg(0).arg(MAX_BUDGET_BYTES - 1);
        let text =
            self.call(|mut redis| async move { read.query_async::<Vec<u8>>(&mut redis).await });
        Ok(parse_budget(&text.await?))
    }
}

/// A key that is missing, or holds no number, limits nothing.
pub(super) fn parse_budget(text: &[u8]) -> f64 {
    let number = String::from_utf8_lossy(text).trim().parse();
    number.map_or(1.0, |budget: f64| budget.clamp(0.0, 1.0))
}

async fn stay_connected(
    address: RedisAddress,
    services: Services,
    state: watch::Sender<Option<Result<MultiplexedConnection, String>>>,
    reconnect: Arc<Notify>,
) {
    let connect_and_ping = async || -> Result<()> {
        let ca_file = services.ca_file.as_deref();
        let mut connection =
            net::redis_connection(&address, &services.redis, ca_file, Duration::ZERO).await?;
        loop {
            redis::cmd("PING").exec_async(&mut connection).await?;
            state.send_replace(Some(Ok(connection.clone())));
            sleep(PROBE_INTERVAL).await;
            if reconnect.notified().now_or_never().is_some() {
                return Ok(());
            }
        }
    };
    loop {
        // During a reconnect, calls use the old connection, as the error may concern only one key.
        if let Err(error) = connect_and_ping().await {
            state.send_replace(Some(Err(error.to_string())));
            sleep(PROBE_INTERVAL).await;
        }
    }
}
