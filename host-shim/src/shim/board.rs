//! The controller's side of the long poll: the latest snapshot under each key.

use std::collections::HashMap;

use serde_json::Value;

use super::random;
use crate::discovery::protocol::{Changes, Poll, Snapshot};

#[derive(Debug)]
pub struct Board {
    /// Names this run, so that ids from another cannot pass for current ones.
    host: String,
    snapshots: HashMap<String, Snapshot>,
}

impl Default for Board {
    fn default() -> Self {
        Self {
            host: format!("{:016x}", random() as u64),
            snapshots: HashMap::new(),
        }
    }
}

impl Board {
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Tells whether `value` is news.
    pub fn post(&mut self, key: String, value: Value) -> bool {
        let id = match self.snapshots.get(&key) {
            Some(last) if last.value == value => return false,
            Some(last) => last.id + 1,
            // For followers that ignore the host.
            None => (random() % 1_000_000) as i64,
        };
        self.snapshots.insert(key, Snapshot { id, value });
        true
    }

    /// A key that was never posted is left out, and waits.
    pub fn changes(&self, poll: &Poll) -> Changes {
        let is_stranger = poll.host.as_ref().is_some_and(|host| *host != self.host);
        let updates = poll.keys.iter().filter_map(|(key, id)| {
            let snapshot = self
                .snapshots
                .get(key)
                .filter(|snapshot| is_stranger || snapshot.id != *id)?;
            Some((key.clone(), snapshot.clone()))
        });
        Changes {
            host: Some(self.host.clone()),
            updates: updates.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn board(targets: i64) -> Board {
        let snapshots = [("targets", targets), ("config", 40)];
        let snapshots = snapshots.map(|(key, id)| {
            (
                key.into(),
                Snapshot {
                    id,
                    value: Value::Null,
                },
            )
        });
        Board {
            snapshots: snapshots.into(),
            ..Board::default()
        }
    }

    fn ids(board: &Board, host: Option<&str>, targets: i64, config: i64) -> Vec<i64> {
        let keys = [("targets", targets), ("config", config), ("unknown", -1)];
        let poll = Poll {
            host: host.map(Into::into),
            keys: keys.map(|(key, id)| (key.into(), id)).into(),
        };
        board
            .changes(&poll)
            .updates
            .values()
            .map(|snapshot| snapshot.id)
            .collect()
    }

    #[test]
    fn example_1_a_poll_returns_the_latest_of_what_differs() {
        let mut first = board(812);
        assert_eq!(ids(&first, None, -1, -1), [40, 812]);
        assert_eq!(ids(&first, Some(first.host()), 812, 40), [0; 0]);
        for (value, is_news) in [(1, true), (2, true), (2, false)] {
            assert_eq!(first.post("targets".into(), value.into()), is_news);
        }
        assert_eq!(ids(&first, None, 812, 40), [814]);
        assert_eq!(ids(&board(77), None, 814, 40), [77]);
    }

    #[test]
    fn ids_of_another_run_never_collide() {
        assert_eq!(
            ids(&board(812), Some(board(812).host()), 812, 40),
            [40, 812]
        );
    }
}
