//! The load on an engine that did not come through this proxy: that of its peers, and the rest.
//!
//! The engine counts a request at once, but a filter reports it only on its next tick. While load
//! rises, every poll therefore finds more than is booked. So a poll is believed only once it is old
//! enough for those reports to have come.

use std::collections::VecDeque;
use std::time::Duration;

use warmpath_core::model::messages::ForeignLoad;
use warmpath_core::{TICK, Time};

use crate::engine::Metrics;
use crate::peer_messages::PeerLoad;

const REPORT_DELAY: Duration = TICK.saturating_mul(4);

#[derive(Debug, Default)]
pub struct OutsideLoad {
    /// What the other proxies say that they have booked.
    pub peers: PeerLoad,
    /// What no proxy accounts for.
    bypassing: ForeignLoad,
    /// The latest poll that is old enough to be believed, and all later polls.
    polls: VecDeque<Poll>,
    /// The most requests booked at once since the last poll.
    peak: u64,
}

#[derive(Debug)]
struct Poll {
    at: Time,
    in_engine: u64,
    /// The most requests booked at once, from the poll before until the reports had come.
    booked: u64,
}

impl OutsideLoad {
    pub fn total(&self) -> ForeignLoad {
        let Self {
            peers, bypassing, ..
        } = self;
        ForeignLoad {
            requests: bypassing.requests.saturating_add(peers.requests),
            waiting: bypassing.waiting,
            pinned_tokens: bypassing.pinned_tokens.saturating_add(peers.pinned_tokens),
        }
    }

    /// Takes a poll's metrics, while this proxy has so many requests on the engine.
    pub fn estimate(&mut self, metrics: &Metrics, requests: u64, cache_tokens: u64, now: Time) {
        let in_engine = metrics.running.saturating_add(metrics.waiting);
        let booked = requests.saturating_add(self.peers.requests.into());
        let excess = self.polled(in_engine, booked, now);
        let share = excess as f64 / in_engine.max(1) as f64;
        self.bypassing = ForeignLoad {
            requests: u32::try_from(excess).unwrap_or(u32::MAX),
            waiting: (metrics.waiting as f64 * share) as u32,
            pinned_tokens: (metrics.cache_usage * cache_tokens as f64 * share) as u64,
        };
    }

    /// This proxy has so many requests on the engine.
    pub fn booked(&mut self, requests: u64, now: Time) {
        let requests = requests.saturating_add(self.peers.requests.into());
        self.peak = self.peak.max(requests);
        let recent = self.polls.iter_mut();
        for poll in recent.filter(|poll| now.since(poll.at) <= REPORT_DELAY) {
            poll.booked = poll.booked.max(requests);
        }
    }

    /// Takes a poll, and returns the excess that has lasted.
    fn polled(&mut self, in_engine: u64, booked: u64, now: Time) -> u64 {
        self.polls.retain(|poll| poll.at <= now);
        self.polls.push_back(Poll {
            at: now,
            in_engine,
            booked: std::mem::replace(&mut self.peak, booked).max(booked),
        });
        let is_old = |poll: &Poll| now.since(poll.at) > REPORT_DELAY;
        let Some(latest_old) = self.polls.iter().rposition(is_old) else {
            return 0;
        };
        self.polls.drain(..latest_old);
        let excess = |poll: &Poll| poll.in_engine.saturating_sub(poll.booked);
        self.polls.iter().map(excess).min().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rising_load_whose_reports_lag_is_not_foreign() {
        for (poll_ticks, lag_ticks, bypassing) in [(1, 1, 0), (1, 3, 0), (10, 1, 0), (1, 2, 5)] {
            let mut foreign = OutsideLoad::default();
            for tick in 0..=40_u64 {
                let now = Time::after_origin(TICK * tick as u32);
                let booked = tick.saturating_sub(lag_ticks).min(30);
                foreign.booked(booked, now);
                if tick % poll_ticks == 0 {
                    let found = foreign.polled(tick.min(30) + bypassing, booked, now);
                    assert!(found <= bypassing, "{found} at tick {tick}");
                    assert!(tick < 40 || found == bypassing);
                }
            }
        }
    }
}
