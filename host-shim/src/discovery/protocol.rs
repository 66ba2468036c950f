//! The long-poll protocol between a controller and its followers. `docs/controller.md` describes it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const POLL_PATH: &str = "/v1/poll";
pub const LOAD_PATH: &str = "/v1/load";
/// A poll with no news is held for a time from this range, so that followers fall out of step.
pub const HOLD: Range<Duration> = Duration::from_secs(30)..Duration::from_secs(60);
/// The id of a snapshot that a follower has never had.
pub const NO_ID: i64 = -1;

pub fn targets_key(pool: &str) -> String {
    format!("targets/{pool}")
}

pub fn config_key(pool: &str) -> String {
    format!("config/{pool}")
}

/// What a follower has.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Poll {
    /// The run of the controller that gave the ids.
    pub host: Option<String>,
    pub keys: BTreeMap<String, i64>,
}

/// The snapshots that differ from a follower's.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Changes {
    pub host: Option<String>,
    pub updates: BTreeMap<String, Snapshot>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Snapshot {
    pub id: i64,
    pub value: Value,
}

/// One follower's load on one pool.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct LoadReport {
    /// Names this run of the follower.
    pub router: String,
    pub pool: String,
    /// In Unix seconds.
    pub timestamp: f64,
    /// The seconds until the next report.
    pub interval_s: f64,
    pub queued: Series,
    /// By the replica's id.
    pub running: BTreeMap<String, Series>,
}

/// A count over the look-back window.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Series {
    pub average: f64,
    /// The oldest first. The last is the count now.
    pub samples: Vec<u64>,
}
