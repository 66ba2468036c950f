//! Divides the requests that may be open at once among the jobs.
//!
//! The proxy runs the earliest deadline first, so the job that is due first gets the largest share.
//! Each of the others keeps some, because that job may be held up by its quota or its model.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::host::Host;

/// Enough that some requests wait in the proxy even when the engines decode large batches.
const REQUESTS_PER_REPLICA: usize = 64;
const MAX_DEFAULT_REQUESTS: usize = 4096;
/// The most that the open requests' bodies add up to.
const MAX_BYTES: usize = 64 << 20;

pub struct Window {
    host: Arc<dyn Host>,
    /// The operator's limit.
    requests: Option<usize>,
    /// Each share's deadline and name.
    shares: Mutex<BTreeSet<(u64, String)>>,
}

/// One job's part of the window, until it is dropped.
pub struct Share<'a> {
    window: &'a Window,
    key: (u64, String),
}

/// An amount of open requests.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub requests: usize,
    pub bytes: usize,
}

impl Window {
    pub fn new(host: Arc<dyn Host>, requests: Option<usize>) -> Self {
        Self {
            host,
            requests,
            shares: Mutex::default(),
        }
    }

    pub fn join(&self, deadline: u64, name: &str) -> Share<'_> {
        let key = (deadline, name.to_owned());
        self.shares().insert(key.clone());
        Share { window: self, key }
    }

    fn shares(&self) -> MutexGuard<'_, BTreeSet<(u64, String)>> {
        self.shares.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share<'_> {
    /// How much may be open: the second job gets half as much as the first, the third a third, and
    /// so on. Each gets at least one request.
    pub fn limit(&self) -> Load {
        let window = self.window;
        let by_fleet = || window.host.replicas().max(1) * REQUESTS_PER_REPLICA;
        let requests = window
            .requests
            .unwrap_or_else(|| by_fleet().min(MAX_DEFAULT_REQUESTS));
        let shares = window.shares();
        let weight = |rank: usize| 1.0 / (rank + 1) as f64;
        let total: f64 = (0..shares.len()).map(weight).sum();
        let fraction = weight(shares.range(..&self.key).count()) / total;
        let part = |whole: usize| ((whole as f64 * fraction) as usize).max(1);
        Load {
            requests: part(requests),
            bytes: part(MAX_BYTES),
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.window.shares().remove(&self.key);
    }
}

impl Load {
    pub fn is_below(self, limit: Self) -> bool {
        self.requests < limit.requests && self.bytes < limit.bytes
    }

    pub fn add(&mut self, bytes: usize) {
        self.requests += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.requests -= 1;
        self.bytes -= bytes;
    }
}
