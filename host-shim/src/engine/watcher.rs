//! Polls one replica for ever: decides when and at which address, and measures how long it is
//! silent.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use warmpath_control::engine::Observation;

use super::client::{Access, Client, Reply};
use super::poller::Poller;
use crate::system::net::CONNECT_TIMEOUT;

/// A replica that is down is asked at least this often.
const DOWN_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between polls, however often filters report failures.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(30);
/// Silence is counted in steps, so that a pause of the shim itself adds only one step.
const SILENCE_STEP: Duration = Duration::from_millis(500);

/// How one replica is polled.
#[derive(Clone, Debug, PartialEq)]
pub struct Polling {
    pub access: Access,
    pub interval: Duration,
    /// Whether SGLang is asked for its loads too.
    pub wants_loads: bool,
    /// Silence is reported once it has lasted this long.
    pub silence_limit: Duration,
}

/// Reports an observation every `interval`, and at once when `alarm` is notified.
/// `is_busy` tells whether the replica has requests from this proxy.
pub async fn watch(
    polling: Polling,
    alarm: &Notify,
    is_busy: impl Fn() -> bool,
    report: impl Fn(Observation),
) {
    let interval = polling.interval;
    let mut watcher = Watcher {
        polling,
        client: None,
        resolve_at: Instant::now(),
        poller: Poller::default(),
        waited: Duration::ZERO,
    };
    // Replicas that were added together must not all be polled together.
    let mut pause = interval.mul_f64(RandomState::new().hash_one(()) as f64 / u64::MAX as f64);
    loop {
        let observation = watcher.poll(is_busy(), &report).await;
        match observation {
            Observation::Answered { .. } => {}
            // The poll's own time-out was pause enough.
            Observation::Silent { .. } => pause = MIN_INTERVAL,
            _ => pause = pause.min(DOWN_INTERVAL),
        }
        report(observation);
        tokio::select! {
            () = sleep(pause) => {}
            _ = async { tokio::join!(alarm.notified(), sleep(MIN_INTERVAL)) } => watcher.poller.polls = 0,
        }
        pause = interval;
    }
}

/// Runs beside a slow poll, to tell an engine that is only busy from one that answers nothing.
async fn count_silence(client: &Client, waited: &mut Duration, report: impl Fn(Duration)) -> ! {
    loop {
        if waited.is_zero() {
            sleep(SILENCE_STEP).await;
        }
        // Any answer will do, and this route costs an engine nothing.
        let mut call = pin!(client.get("/version"));
        loop {
            match timeout(SILENCE_STEP, &mut call).await {
                Ok(Reply::TimedOut) => break,
                Ok(_) => break *waited = Duration::ZERO,
                Err(_) => *waited += SILENCE_STEP,
            }
            report(*waited);
        }
    }
}

struct Watcher {
    polling: Polling,
    client: Option<Client>,
    resolve_at: Instant,
    poller: Poller,
    /// How long the engine has answered nothing.
    waited: Duration,
}

impl Watcher {
    async fn poll(&mut self, is_busy: bool, report: &impl Fn(Observation)) -> Observation {
        let resolved = match Instant::now() >= self.resolve_at {
            true => self.resolve().await.map_err(|error| format!("{error:#}")),
            false => Ok(()),
        };
        // While a name does not resolve, its last address is the best guess.
        let Some(client) = &self.client else {
            let cause = resolved.err().unwrap_or_default();
            return Observation::Unresolved { cause };
        };
        let (address, limit) = (client.address, self.polling.silence_limit);
        let report_silence = move |waited| {
            if waited >= limit {
                report(Observation::Silent { address, waited });
            }
        };
        let started = Instant::now();
        let mut observation = tokio::select! {
            observation = self.poller.poll(client, self.polling.wants_loads, is_busy) => observation,
            never = count_silence(client, &mut self.waited, report_silence) => never,
        };
        match &mut observation {
            Observation::Silent { waited, .. } => *waited = self.waited,
            // The engine answered the poll's first call, and has been silent since.
            Observation::Answered { .. } if self.waited.min(started.elapsed()) >= limit => {
                self.poller.fail();
                let waited = self.waited;
                observation = Observation::Silent { address, waited };
            }
            _ => self.waited = Duration::ZERO,
        }
        if !matches!(observation, Observation::Answered { .. }) {
            self.resolve_at = Instant::now();
        }
        observation
    }

    /// Keeps the current address while it works and the name still has it.
    async fn resolve(&mut self) -> Result<()> {
        let url = &self.polling.access.url;
        let lookup = timeout(CONNECT_TIMEOUT, lookup_host((url.host(), url.port()))).await;
        let addresses = Vec::from_iter(lookup.context("the name does not resolve in time")??);
        let current = self.client.as_ref().map(|client| client.address);
        let current = current.filter(|address| addresses.contains(address));
        let accepting = match addresses.len() {
            // `localhost` has two addresses, and an engine may listen on either.
            2.. if current.is_none() || self.poller.polls == 0 => {
                first_accepting(current.iter().chain(&addresses)).await
            }
            _ => None,
        };
        let address = accepting.or(current).or(addresses.first().copied());
        let address = address.context("the name has no address")?;
        if Some(address) != current {
            self.client = Some(Client::new(&self.polling.access, address)?);
            self.poller = Poller::default();
        }
        self.resolve_at = Instant::now() + RESOLVE_INTERVAL;
        Ok(())
    }
}

async fn first_accepting(addresses: impl Iterator<Item = &SocketAddr>) -> Option<SocketAddr> {
    for address in addresses {
        if let Ok(Ok(_)) = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            return Some(*address);
        }
    }
    None
}
