//! The hosts that Envoy's cluster must hold, and whether they do yet.
//!
//! Envoy silently balances a request whose chosen host it does not have. So a host joins the
//! cluster before the filters hear of it, and leaves only after they have forgotten it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use warmpath_core::Time;
use warmpath_core::config::ReplicaUrl;

/// How long a host outlives its membership.
const LINGER: Duration = Duration::from_secs(2);
/// How long the other Envoys wait for one that does not accept what they have.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(3);

/// One version of all pools' hosts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    /// Rises with each change.
    pub version: u64,
    /// Each address, with the URL by which the replica knows itself.
    pub hosts: BTreeMap<SocketAddr, ReplicaUrl>,
    /// The listener that retries go to.
    pub reentry: Option<SocketAddr>,
}

#[derive(Debug, Default)]
pub struct Endpoints {
    assignment: Assignment,
    /// When each host was last in a membership that filters may have had.
    needed_at: HashMap<SocketAddr, Time>,
    /// For each EDS stream, the version that its Envoy has accepted.
    accepted: HashMap<u64, u64>,
    /// The streams that are not waited for until they have caught up.
    late: HashSet<u64>,
    /// Since when some stream that is waited for has been behind another.
    behind_since: Option<Time>,
    /// The version that last brought a new host.
    required: u64,
}

impl Endpoints {
    /// Whether every Envoy that is waited for has every member's host.
    pub fn are_settled(&self) -> bool {
        let oldest = self.awaited().map(|(_, version)| *version).min();
        self.required > 0 && oldest.is_some_and(|version| version >= self.required)
    }

    pub fn accept(&mut self, stream: u64, version: u64) {
        self.accepted.insert(stream, version);
        if version >= self.required {
            self.late.remove(&stream);
        }
    }

    pub fn close(&mut self, stream: u64) {
        self.accepted.remove(&stream);
        self.late.remove(&stream);
    }

    /// Takes the hosts that the memberships need, and returns the assignment if it has changed.
    pub fn follow<'a>(
        &mut self,
        hosts: impl Iterator<Item = &'a (SocketAddr, ReplicaUrl)>,
        reentry: SocketAddr,
        now: Time,
    ) -> Option<&Assignment> {
        self.skip_late_streams(now);
        let mut next = Assignment {
            reentry: Some(reentry),
            ..self.assignment.clone()
        };
        for (address, origin) in hosts {
            next.hosts.insert(*address, origin.clone());
            self.needed_at.insert(*address, now);
        }
        if next != self.assignment {
            self.required = next.version + 1;
        }
        if !self.are_settled() {
            // Filters still route on an older membership.
            self.needed_at
                .values_mut()
                .for_each(|needed_at| *needed_at = now);
        }
        for (address, _) in self
            .needed_at
            .extract_if(|_, needed_at| now.since(*needed_at) > LINGER)
        {
            next.hosts.remove(&address);
        }
        (next != self.assignment).then(|| {
            next.version += 1;
            self.assignment = next;
            &self.assignment
        })
    }

    /// The streams that are waited for, each with the version that its Envoy has accepted.
    fn awaited(&self) -> impl Iterator<Item = (&u64, &u64)> {
        let streams = self.accepted.iter();
        streams.filter(|(stream, _)| !self.late.contains(*stream))
    }

    /// One clock serves all streams, so that a stream which reconnects cannot restart it.
    fn skip_late_streams(&mut self, now: Time) {
        let newest = self.accepted.values().copied().max().unwrap_or(0);
        let behind = self
            .awaited()
            .filter(|(_, version)| **version < newest.min(self.required));
        let behind = Vec::from_iter(behind.map(|(stream, _)| *stream));
        if behind.is_empty() {
            self.behind_since = None;
        } else if now.since(*self.behind_since.get_or_insert(now)) >= ACCEPT_TIMEOUT {
            tracing::warn!("an Envoy does not accept the replicas; the others go on without it");
            self.late.extend(behind);
            self.behind_since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(endpoints: &mut Endpoints, address: &str, second: u64) -> usize {
        let host = (
            address.parse().unwrap(),
            format!("http://{address}").parse().unwrap(),
        );
        endpoints.follow(
            [host].iter(),
            ([127, 0, 0, 1], 9).into(),
            Time::after_origin(Duration::from_secs(second)),
        );
        endpoints.assignment.hosts.len()
    }

    #[test]
    fn a_host_joins_before_filters_hear_of_it_and_leaves_after_they_forget_it() {
        let mut endpoints = Endpoints::default();
        follow(&mut endpoints, "127.0.0.1:1", 0);
        assert!(!endpoints.are_settled());
        endpoints.accept(1, 1);
        assert!(endpoints.are_settled());

        assert_eq!(follow(&mut endpoints, "127.0.0.1:2", 1), 2);
        assert_eq!(
            follow(&mut endpoints, "127.0.0.1:2", 60),
            2,
            "Envoy has not accepted the new host"
        );
        assert!(!endpoints.are_settled());
        endpoints.accept(1, 2);
        assert_eq!(follow(&mut endpoints, "127.0.0.1:2", 61), 2);
        assert_eq!(follow(&mut endpoints, "127.0.0.1:2", 63), 1);
        assert!(endpoints.are_settled());
    }

    #[test]
    fn an_envoy_that_never_accepts_holds_up_the_others_only_once() {
        let mut endpoints = Endpoints::default();
        follow(&mut endpoints, "127.0.0.1:1", 0);
        endpoints.accept(1, 1);
        // It comes back as a new stream every second.
        for second in 1..=4 {
            assert!(second == 1 || !endpoints.are_settled());
            endpoints.close(10 + second);
            endpoints.accept(11 + second, 0);
            follow(&mut endpoints, "127.0.0.1:1", second);
        }
        assert!(endpoints.are_settled());

        follow(&mut endpoints, "127.0.0.1:2", 5);
        assert!(!endpoints.are_settled());
        endpoints.accept(1, 2);
        assert!(endpoints.are_settled());

        // Once it has caught up, it counts again.
        endpoints.accept(15, 2);
        follow(&mut endpoints, "127.0.0.1:3", 6);
        endpoints.accept(1, 3);
        assert!(!endpoints.are_settled());
    }

    #[test]
    fn a_second_envoy_must_accept_too() {
        let mut endpoints = Endpoints::default();
        follow(&mut endpoints, "127.0.0.1:1", 0);
        endpoints.accept(1, 1);
        endpoints.accept(2, 0);
        assert!(!endpoints.are_settled());
        endpoints.close(2);
        assert!(endpoints.are_settled());
    }
}
