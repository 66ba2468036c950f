//! What the shim learns by asking an engine: whether it answers, its models and its metrics.

mod client;
pub mod loads;
mod metrics;
mod models;
mod poller;
pub mod probe;
mod profile;
mod slots;
mod watcher;

use std::net::SocketAddr;
use std::time::Duration;

use warmpath_core::model::messages::Engine;

pub use self::client::{Access, Client, Rejection};
pub use self::metrics::Metrics;
pub use self::models::{Listing, Model};
pub use self::profile::{EventSource, MAX_RANKS, Profile};
pub use self::watcher::{Polling, watch};

/// The result of one poll.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// Its name does not resolve.
    Unresolved { cause: String },
    /// Its machine says that no engine is there.
    Absent { address: SocketAddr, cause: String },
    /// It says that it is still starting.
    Loading { address: SocketAddr },
    /// It cannot be reached, for any other reason.
    Unreachable { address: SocketAddr, cause: String },
    /// It has answered nothing for so long.
    Silent {
        address: SocketAddr,
        waited: Duration,
    },
    /// It answered, if only with an error.
    Answered {
        address: SocketAddr,
        answer: Box<Answer>,
    },
}

impl Observation {
    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Unresolved { .. } => None,
            Self::Absent { address, .. }
            | Self::Loading { address }
            | Self::Unreachable { address, .. }
            | Self::Silent { address, .. }
            | Self::Answered { address, .. } => Some(*address),
        }
    }
}

/// What an engine said. `None` is a read that failed or was not made, and changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub engine: Engine,
    pub listing: Option<Listing>,
    pub metrics: Option<Metrics>,
    /// Whether it wants new requests.
    pub is_ready: Option<bool>,
    /// Whenever it may have changed.
    pub profile: Option<Profile>,
    /// SGLang's, by rank.
    pub loads: Vec<loads::Load>,
}
