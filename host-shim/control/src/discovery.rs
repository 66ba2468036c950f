//! What a source of replicas says, and the long-poll protocol between a controller and its followers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Where a follower polls for snapshots.
pub const POLL_PATH: &str = "/v1/poll";
/// Where a follower reports its load.
pub const LOAD_PATH: &str = "/v1/load";
/// A poll that finds no change is held for a time from this range, so that followers fall out of step.
pub const HOLD: Range<Duration> = Duration::from_secs(30)..Duration::from_secs(60);
/// The id of a snapshot that a follower has never had.
pub const NO_ID: i64 = -1;

/// One message from a pool's source.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// The replicas, for [`Targets::read`](warmpath_core::config::Targets::read).
    Targets(Value),
    /// The settings that override the document's.
    Settings(Value),
    /// The priority of each objective that the source defines, by name.
    Objectives(BTreeMap<String, i32>),
    /// Why the source cannot be read, or `None` once it can.
    Trouble(Option<String>),
}

/// The key of the snapshot that holds a pool's replicas.
pub fn targets_key(pool: &str) -> String {
    format!("targets/{pool}")
}

/// The key of the snapshot that holds a pool's live settings.
pub fn config_key(pool: &str) -> String {
    format!("config/{pool}")
}

/// The snapshots that a follower has.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Poll {
    /// The run of the controller that gave the ids.
    pub host: Option<String>,
    /// The id of each snapshot, by key.
    pub keys: BTreeMap<String, i64>,
}

/// The snapshots that differ from a follower's.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Changes {
    /// Names this run of the controller.
    pub host: Option<String>,
    /// By key.
    pub updates: BTreeMap<String, Snapshot>,
}

/// One version of a key's value.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Snapshot {
    /// Rises with each change.
    pub id: i64,
    /// The whole value.
    pub value: Value,
}

/// One follower's load on one pool.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct LoadReport {
    /// Names this run of the follower.
    pub router: String,
    /// The pool's name at the controller.
    pub pool: String,
    /// In Unix seconds.
    pub timestamp: f64,
    /// The seconds until the next report.
    pub interval_s: f64,
    /// The requests that wait.
    pub queued: Series,
    /// The requests in flight, by the replica's id.
    pub running: BTreeMap<String, Series>,
}

/// A count over the look-back window.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Series {
    /// The mean of the samples.
    pub average: f64,
    /// Oldest first. The last sample is the current count.
    pub samples: Vec<u64>,
}
