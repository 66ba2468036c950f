//! What the shim learns by asking an engine: whether it answers, its models and its metrics.

mod client;
mod metrics;
mod watcher;

use std::net::SocketAddr;

pub use self::client::Access;
pub use self::metrics::Metrics;
pub use self::watcher::watch;

/// The result of one poll.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// Its name does not resolve.
    Unresolved { cause: String },
    /// It takes no connection.
    Unreachable { address: SocketAddr, cause: String },
    /// It took a connection, but did not answer in time. A busy engine does that.
    Silent { address: SocketAddr },
    /// It answered, if only with an error.
    Answered {
        address: SocketAddr,
        metrics: Option<Metrics>,
        models: Option<Vec<String>>,
    },
}
