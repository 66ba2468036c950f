//! The limits on bodies: how much of `max_queued_bytes` each may fill, and how slowly it may arrive.

mod lease;

use std::time::Duration;

pub(crate) use self::lease::Lease;
use crate::model::Dialect;

/// Envoy may buffer this much beyond `max_body_bytes`, so that the filter is the one to refuse.
pub const BUFFER_MARGIN: usize = 2 << 20;

/// The least that an upload must deliver, in bytes a second…
const MIN_RATE: u64 = 1024;
/// …and how far it may fall behind that.
const MAX_LAG: Duration = Duration::from_secs(30);
/// While memory is short, an upload must deliver what it already holds in this many seconds…
const TURNOVER_SECONDS: u64 = 60;
/// …and may fall only this far behind.
const MAX_LAG_WHEN_SHORT: Duration = Duration::from_secs(2);

/// How far a request's body has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Its `content-length`, or 0.
    pub announced: u64,
    /// The bytes so far.
    pub arrived: u64,
    /// Whether no more is waited for.
    pub is_over: bool,
    /// How to refuse it. Its headers may be out of reach by then.
    pub dialect: Dialect,
}

/// How far an upload has fallen behind. Time adds to that, and bytes take from it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lag {
    always: Duration,
    pub when_short: Duration,
}

impl Lag {
    pub fn grow(&mut self, time: Duration) {
        self.always += time;
        self.when_short += time;
    }

    /// `bytes` have arrived, for a body that now takes `held`.
    pub fn make_up(&mut self, bytes: u64, held: u64) {
        let worth = |rate| Duration::from_micros(bytes.saturating_mul(1_000_000) / rate);
        self.always = self.always.saturating_sub(worth(MIN_RATE));
        let rate = MIN_RATE.max(held / TURNOVER_SECONDS);
        self.when_short = self.when_short.saturating_sub(worth(rate));
    }

    /// Whether it must go if its memory is wanted.
    pub fn is_stalled(self) -> bool {
        self.when_short >= MAX_LAG_WHEN_SHORT
    }

    pub fn is_timed_out(self) -> bool {
        self.always >= MAX_LAG
    }
}
