//! The shim's HTTP calls to engines.
//!
//! `watcher` polls one replica for ever, and `poller` makes one poll. `metrics`, `models` and
//! `profile` parse the answers. `probe` tests an engine that seems hung, and `indexer` calls
//! SGLang's remote prefix indexer.

mod client;
pub mod exposition;
pub mod indexer;
mod metrics;
mod models;
mod poller;
pub mod probe;
pub mod profile;
mod watcher;

pub use self::client::{Access, Client, Rejection, client_builder};
pub use self::watcher::{Polling, watch};
