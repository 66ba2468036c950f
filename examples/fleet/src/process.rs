//! One life of a replica, from start to stop. A restart forgets everything here.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use axum::http::HeaderValue;
use tokio::sync::{mpsc, watch};

use crate::{
    Fault, ReplicaConfig,
    api::Transfer,
    driver::Driver,
    engine::{Engine, check_factor},
    events::Publisher,
    replica::Command,
};

/// A replica's present load, and its totals since it last started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests in prefill or decoding.
    pub running: usize,
    /// Requests queued in the engine.
    pub waiting: usize,
    /// Inference requests that arrived, including those that were invalid or met a fault.
    pub received: u64,
    /// Requests that produced their last token.
    pub completed: u64,
    /// Requests that the engine dropped because their connection closed.
    pub aborted: u64,
    /// Prompt tokens of the requests that reached their first token.
    pub prompt_tokens: u64,
    /// Those of them that were found in the cache.
    pub cached_tokens: u64,
}

#[derive(Debug)]
pub(crate) struct Process {
    pub config: ReplicaConfig,
    pub name: HeaderValue,
    pub driver: Arc<Driver>,
    pub publisher: Option<Arc<Publisher>>,
    /// The transfers under way, by bootstrap room.
    rooms: Mutex<HashMap<u64, watch::Sender<Transfer>>>,
    pub fault: watch::Sender<Option<Fault>>,
    pub supervisor: mpsc::UnboundedSender<Command>,
    /// Since the Unix epoch.
    pub started: Duration,
    received: AtomicU64,
}

impl Process {
    pub async fn new(
        config: ReplicaConfig,
        supervisor: mpsc::UnboundedSender<Command>,
    ) -> io::Result<Arc<Self>> {
        let engine = check_factor("time_scale", config.time_scale)
            .and_then(|()| Engine::new(config.engine))
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        let name = HeaderValue::from_str(&config.name).map_err(|_| {
            let problem = format!("the name {:?} cannot be sent in a header", config.name);
            io::Error::new(io::ErrorKind::InvalidInput, problem)
        })?;
        let publisher = match config.kv_events {
            true => Some(Publisher::bind(config.addr.ip()).await?),
            false => None,
        };
        Ok(Arc::new(Self {
            name,
            publisher,
            rooms: Mutex::default(),
            driver: Arc::new(Driver::new(engine, config.time_scale)),
            config,
            fault: watch::Sender::new(None),
            supervisor,
            started: unix_time(),
            received: AtomicU64::new(0),
        }))
    }

    pub fn rooms(&self) -> MutexGuard<'_, HashMap<u64, watch::Sender<Transfer>>> {
        self.rooms.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts an inference request, and returns how many came before it.
    pub fn count_request(&self) -> u64 {
        self.received.fetch_add(1, Ordering::Relaxed)
    }

    pub fn stats(&self) -> Stats {
        let engine = self.driver.stats();
        Stats {
            running: engine.running,
            waiting: engine.waiting,
            received: self.received.load(Ordering::Relaxed),
            completed: engine.completed,
            aborted: engine.aborted,
            prompt_tokens: engine.prompt_tokens,
            cached_tokens: engine.cached_tokens,
        }
    }

    /// The share of the cache that running requests pin.
    pub fn cache_usage(&self, pinned_blocks: usize) -> f64 {
        pinned_blocks as f64 / self.config.engine.cache_blocks() as f64
    }
}

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
