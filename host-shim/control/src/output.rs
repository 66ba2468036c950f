//! What the control asks its driver to do.

use warmpath_core::model::ReplicaId;
use warmpath_core::model::messages::{CommandResult, Lookup, ServedRequest, ToFilterKind};

use crate::endpoints::Assignment;
use crate::quotas::Call;

/// Names one filter's connection.
pub type StreamId = u64;

/// One piece of work for a driver. Each `String` is a pool's name.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Output {
    /// Send a message to a filter. The messages of one stream must keep their order.
    Send(StreamId, ToFilterKind),
    /// The command of this id is done. There is no result if its filter has left.
    CommandEnded(u64, Option<CommandResult>),
    /// Ask the pool's remote indexers about a request, and answer on the stream.
    Lookup {
        stream: StreamId,
        pool: String,
        lookup: Lookup,
    },
    /// Count a quota in Redis.
    QuotaCall(Call),
    /// Serve these hosts to Envoy by EDS.
    Hosts(Assignment),
    /// Poll a replica ahead of its interval.
    PollNow { pool: String, replica: ReplicaId },
    /// There are [updates for the peers](crate::Control::take_peer_updates).
    PeerUpdatesReady(String),
    /// A request waits on an empty pool, so push the pool's load to its controller at once.
    PushLoad(String),
    /// Add a request to the recordings.
    ServedRequest(String, ServedRequest),
    /// Pools, replicas or settings have changed, so look again at what to poll, probe and read.
    Revised,
    /// Followers' long polls may have an answer.
    BoardChanged,
}
