//! Proxies that choose at the same moment see the same open window, and would all fill it.
//!
//! So they grant in turns, each long enough for the next proxy to hear of it. The turns follow from
//! the clock alone: no proxy ever waits for another, and clocks that disagree only lose the benefit.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::PoolConfig;

/// More proxies share these turns, which bounds the wait for one.
const MAX_TURNS: usize = 8;

/// When one of several proxies grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turns {
    /// From the start of a round to this proxy's turn.
    offset: Duration,
    round: Duration,
}

impl Turns {
    /// For the proxy of this `rank`, from 0, in an order on which all `proxies` agree.
    /// `None` if it is alone, or turns have no `length`.
    pub fn new(length: Duration, rank: usize, proxies: usize) -> Option<Self> {
        (proxies > 1 && !length.is_zero()).then(|| Self {
            offset: length * (rank % MAX_TURNS) as u32,
            round: length * proxies.min(MAX_TURNS) as u32,
        })
    }

    /// The same under a pool's settings. Only proxies that bind late take turns.
    pub fn of(pool: &PoolConfig, rank: usize, proxies: usize) -> Option<Self> {
        let peers = pool
            .peers
            .as_ref()
            .filter(|_| pool.admission.late_binding)?;
        Self::new(peers.turn, rank, proxies)
    }

    /// The time from one of this proxy's turns to the next.
    pub fn round(self) -> Duration {
        self.round
    }

    pub(super) fn next_after(self, now: Time) -> Time {
        let round = self.round.as_nanos() as u64;
        let since_last = (now + (self.round - self.offset)).as_nanos() % round;
        now + Duration::from_nanos(round - since_last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: Duration = Duration::from_millis(10);

    fn next_after(millis: u64, rank: usize, proxies: usize) -> u128 {
        let now = Time::after_origin(Duration::from_millis(millis));
        let next = Turns::new(LENGTH, rank, proxies).unwrap().next_after(now);
        next.since(Time::default()).as_millis()
    }

    #[test]
    fn each_proxy_has_its_own_moment_of_a_round() {
        assert_eq!([0, 1, 2].map(|rank| next_after(0, rank, 3)), [30, 10, 20]);
        assert_eq!([0, 1, 2].map(|rank| next_after(40, rank, 3)), [60, 70, 50]);
    }

    #[test]
    fn many_proxies_share_a_short_round() {
        assert_eq!([1, 9].map(|rank| next_after(10, rank, 100)), [90, 90]);
    }

    #[test]
    fn a_lone_proxy_takes_no_turns() {
        assert_eq!(Turns::new(LENGTH, 0, 1), None);
        assert_eq!(Turns::new(Duration::ZERO, 0, 3), None);
    }
}
