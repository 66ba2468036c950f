//! The controller's side of the long poll: the latest snapshot under each key.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::discovery::{Changes, Poll, Snapshot};

#[derive(Debug, Default)]
pub struct Board {
    /// Names this run, so that ids from another run cannot pass for current ones.
    pub host: String,
    /// How many snapshots followers were sent.
    pub transmissions: u64,
    /// Differs between runs too, for followers that ignore the host.
    first_id: i64,
    snapshots: BTreeMap<String, Snapshot>,
}

impl Board {
    pub fn new(run_id: u64) -> Self {
        Self {
            host: format!("{run_id:016x}"),
            first_id: (run_id % 1_000_000) as i64,
            ..Self::default()
        }
    }

    /// Returns whether `value` is new.
    pub fn post(&mut self, key: String, value: Value) -> bool {
        let id = match self.snapshots.get(&key) {
            Some(last) if last.value == value => return false,
            Some(last) => last.id + 1,
            None => self.first_id,
        };
        self.snapshots.insert(key, Snapshot { id, value });
        true
    }

    /// A key that was never posted is left out.
    pub fn answer(&mut self, poll: &Poll) -> Changes {
        let is_from_another_run = poll.host.as_ref().is_some_and(|host| *host != self.host);
        let updates = BTreeMap::from_iter(poll.keys.iter().filter_map(|(key, id)| {
            let snapshot = self.snapshots.get(key)?;
            (is_from_another_run || snapshot.id != *id).then(|| (key.clone(), snapshot.clone()))
        }));
        self.transmissions += updates.len() as u64;
        let host = Some(self.host.clone());
        Changes { host, updates }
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
            ..Board::new(1)
        }
    }

    fn ids(board: &mut Board, host: Option<&str>, targets: i64, config: i64) -> Vec<i64> {
        let keys = [("targets", targets), ("config", config), ("unknown", -1)];
        let poll = Poll {
            host: host.map(Into::into),
            keys: keys.map(|(key, id)| (key.into(), id)).into(),
        };
        board
            .answer(&poll)
            .updates
            .values()
            .map(|snapshot| snapshot.id)
            .collect()
    }

    #[test]
    fn example_1_a_poll_returns_the_latest_of_what_differs() {
        let mut first = board(812);
        assert_eq!(ids(&mut first, None, -1, -1), [40, 812]);
        assert_eq!(ids(&mut first, Some(&Board::new(1).host), 812, 40), [0; 0]);
        for (value, is_news) in [(1, true), (2, true), (2, false)] {
            assert_eq!(first.post("targets".into(), value.into()), is_news);
        }
        assert_eq!(ids(&mut first, None, 812, 40), [814]);
        assert_eq!(ids(&mut board(77), None, 814, 40), [77]);
    }

    #[test]
    fn ids_of_another_run_never_collide() {
        assert_eq!(
            ids(&mut board(812), Some(&Board::new(2).host), 812, 40),
            [40, 812]
        );
    }
}
