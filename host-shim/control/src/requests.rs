//! The records of the requests that are open, and of those that have ended lately.

use std::collections::VecDeque;

use hashbrown::HashMap;
use memchr::memmem::Finder;
use prost::Message;
use serde::Deserialize;
use warmpath_core::model::messages::{RequestOutcome, RequestRecord};

use crate::output::StreamId;

/// How many records are kept of all requests, and how many more in each of the other lists.
const MAX_RECENT: usize = 50_000;
const MAX_NOTABLE: usize = 10_000;
/// Each list also has at most so many bytes for each record that it may hold.
const MEAN_RECORD_BYTES: usize = 512;

/// A selection of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum List {
    /// All that have ended.
    #[default]
    Recent,
    /// Those that [were slow](RequestRecord::is_slow), and did not fail.
    Slow,
    /// Those that a replica failed.
    Failed,
    /// Those that Warmpath or an engine turned down.
    Refused,
    /// Those that are open, and wait in the proxy.
    Waiting,
}

/// Slow, failed and refused requests have lists of their own, so that no flood of others pushes them out.
#[derive(Debug, Default)]
pub struct Requests {
    /// The requests whose filters had no room for their records.
    pub(crate) dropped: u64,
    /// By filter and serial.
    open: HashMap<(StreamId, u64), RequestRecord>,
    /// By [`List`].
    ended: [Ring; 4],
}

/// Oldest first. Encoded, a record takes a quarter of the memory, and can be searched as bytes.
#[derive(Debug, Default)]
struct Ring {
    records: VecDeque<Box<[u8]>>,
    bytes: usize,
}

impl Requests {
    /// Takes a filter's record. Returns it if it is that of a whole request that has ended.
    pub(crate) fn add(&mut self, stream: StreamId, record: RequestRecord) -> Option<RequestRecord> {
        if record.ended_nanos.is_none() {
            self.open.insert((stream, record.serial), record);
            return None;
        }
        self.open.remove(&(stream, record.serial));
        if record.is_reentry {
            return None;
        }
        let bytes = record.encode_to_vec().into_boxed_slice();
        let list = match record.outcome() {
            RequestOutcome::Failed => Some(List::Failed),
            RequestOutcome::Refused | RequestOutcome::Declined => Some(List::Refused),
            _ => record.is_slow().then_some(List::Slow),
        };
        if let Some(list) = list {
            self.ended[list as usize].push(bytes.clone(), MAX_NOTABLE);
        }
        self.ended[List::Recent as usize].push(bytes, MAX_RECENT);
        Some(record)
    }

    /// A filter that comes back reports its open requests again.
    pub(crate) fn disconnect(&mut self, stream: StreamId) {
        self.open.retain(|(own, _), _| *own != stream);
    }

    /// Up to `limit` requests with this id, newest first. Only ids that clients choose can repeat.
    pub fn find(&self, id: &str, limit: usize) -> Vec<RequestRecord> {
        let open = self.open.values().filter(|it| it.id == id).cloned();
        let ended = self.ended.iter().flat_map(|ring| {
            let found = ring.search(id).filter(|it| it.id == id);
            found.take(limit)
        });
        let mut found = Vec::from_iter(open.chain(ended));
        // A retry that is open says more than the first filter, which only waits for its reply.
        found.sort_by_key(|it| std::cmp::Reverse((it.arrived_nanos, it.serial)));
        found.dedup();
        found.truncate(limit);
        found
    }

    /// Up to `limit` requests of a list in whose records `text` occurs. Waiters come oldest first, and
    /// all others newest first.
    pub fn list(&self, list: List, text: &str, limit: usize) -> Vec<RequestRecord> {
        if list != List::Waiting {
            let is_health_check =
                |it: &RequestRecord| it.is_query && it.outcome() == RequestOutcome::Answered;
            let found = self.ended[list as usize].search(text);
            let shown = found.filter(|it| !text.is_empty() || !is_health_check(it));
            return shown.take(limit).collect();
        }
        let mut waiters = Vec::from_iter(self.open.values().filter(|it| it.waits_for.is_some()));
        waiters.sort_unstable_by_key(|it| it.arrived_nanos);
        let finder = Finder::new(text);
        let found = waiters.into_iter();
        let found = found.filter(|it| finder.find(&it.encode_to_vec()).is_some());
        found.take(limit).cloned().collect()
    }

    /// The open requests, each once.
    pub(crate) fn open(&self) -> impl Iterator<Item = &RequestRecord> {
        self.open.values().filter(|it| !it.is_reentry)
    }
}

impl Ring {
    fn push(&mut self, record: Box<[u8]>, capacity: usize) {
        self.bytes += record.len();
        self.records.push_back(record);
        while self.records.len() > capacity || self.bytes > capacity * MEAN_RECORD_BYTES {
            self.bytes -= self.records.pop_front().map_or(0, |oldest| oldest.len());
        }
    }

    /// Newest first.
    fn search(&self, text: &str) -> impl Iterator<Item = RequestRecord> {
        let finder = Finder::new(text);
        let records = self.records.iter().rev();
        let found = records.filter(move |bytes| finder.find(bytes).is_some());
        found.filter_map(|bytes| RequestRecord::decode(&**bytes).ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(id: &str, outcome: RequestOutcome, seconds: u64) -> RequestRecord {
        RequestRecord {
            id: id.into(),
            outcome: outcome.into(),
            ended_nanos: Some(seconds * 1_000_000_000),
            ..RequestRecord::default()
        }
    }

    #[test]
    fn slow_and_failed_requests_outlast_floods_of_quick_and_refused_ones() {
        let mut requests = Requests::default();
        requests.add(1, record("quick", RequestOutcome::Answered, 1));
        requests.add(1, record("slow", RequestOutcome::Answered, 40));
        requests.add(1, record("failed", RequestOutcome::Failed, 0));
        let found =
            |requests: &Requests| ["quick", "slow", "failed"].map(|id| requests.find(id, 9).len());
        assert_eq!(found(&requests), [1, 1, 1]);
        for _ in 0..MAX_RECENT / 2 {
            requests.add(1, record("slow and failed", RequestOutcome::Answered, 0));
            requests.add(1, record("", RequestOutcome::Refused, 40));
        }
        assert_eq!(found(&requests), [0, 1, 1]);
    }

    #[test]
    fn long_records_are_kept_in_the_same_memory() {
        let mut ring = Ring::default();
        (0..100).for_each(|_| ring.push(vec![0; 10 * MEAN_RECORD_BYTES].into(), 100));
        assert_eq!(ring.records.len(), 10);
    }

    #[test]
    fn an_open_request_is_forgotten_when_it_ends_or_its_filter_leaves() {
        let mut requests = Requests::default();
        let waiter = RequestRecord {
            waits_for: Some("full".into()),
            ..RequestRecord::default()
        };
        (1..=3).for_each(|stream| _ = requests.add(stream, waiter.clone()));
        requests.add(1, record("", RequestOutcome::Cancelled, 1));
        requests.disconnect(2);
        assert_eq!(requests.list(List::Waiting, "", 9).len(), 1);
    }
}
