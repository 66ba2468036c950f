//! How many of an engine's requests came through no proxy.
//!
//! The engine counts a request at once, but a filter reports it only on its next tick. While load
//! rises, every poll therefore finds more than is booked. So a poll is believed only once it is old
//! enough for those reports to have come.

use std::collections::VecDeque;
use std::time::Duration;

use warmpath_core::{TICK, Time};

const REPORT_DELAY: Duration = TICK.saturating_mul(4);

#[derive(Debug, Default)]
pub struct ForeignRequests {
    /// The latest poll that is old enough, and all after it.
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

impl ForeignRequests {
    /// A report says that the proxies have so many requests there.
    pub fn booked(&mut self, requests: u64, now: Time) {
        self.peak = self.peak.max(requests);
        let recent = self.polls.iter_mut();
        for poll in recent.filter(|poll| now.since(poll.at) <= REPORT_DELAY) {
            poll.booked = poll.booked.max(requests);
        }
    }

    /// Takes a poll, and returns the excess that has lasted.
    pub fn polled(&mut self, in_engine: u64, booked: u64, now: Time) -> u64 {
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
            let mut foreign = ForeignRequests::default();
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
