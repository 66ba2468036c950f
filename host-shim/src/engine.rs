//! What the shim learns by asking an engine: whether it answers, its models and its metrics.

mod client;
pub mod exposition;
pub mod indexer;
mod metrics;
mod models;
mod poller;
pub mod probe;
pub mod profile;
mod slots;
mod watcher;

pub use warmpath_control::engine::{
    Answer, EventSource, Listing, Metrics, Observation, Profile, loads,
};

pub use self::client::{Access, Client, Rejection};
pub use self::watcher::{Polling, watch};
