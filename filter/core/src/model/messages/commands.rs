//! Work that the shim asks a filter to do, because only filters can write the ledger.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

use super::{Explanation, PeerActivity};

/// One piece of work for a filter.
#[derive(Clone, PartialEq, Message)]
pub struct Command {
    /// Also serves as a request id, so it is above 2³² and never repeats, even after a restart.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// `None` for a kind that this version does not know.
    #[prost(oneof = "Task", tags = "2, 3, 4, 5, 6, 7")]
    pub task: Option<Task>,
}

/// What to do.
#[derive(Clone, PartialEq, Oneof)]
pub enum Task {
    /// Decide where a request would go.
    #[prost(message, tag = "2")]
    Pick(PickRequest),
    /// Release the reservation that has this token.
    #[prost(string, tag = "3")]
    Release(String),
    /// Count a call by the shim as load, until the command is cancelled. There is no result.
    #[prost(message, tag = "4")]
    CountLoad(ShimCall),
    /// Release whatever the earlier command with this id still holds. There is no result.
    #[prost(message, tag = "5")]
    Cancel(()),
    /// Explain what would happen to a request, without changing anything.
    #[prost(message, tag = "6")]
    Explain(PickRequest),
    /// Record what the other proxies have done. Refused while the filter knows no replicas.
    #[prost(message, tag = "7")]
    ApplyPeerActivity(PeerActivity),
}

/// A request that a caller will send later.
#[derive(Clone, PartialEq, Message)]
pub struct PickRequest {
    /// The pool, if the caller names it.
    #[prost(string, optional, tag = "1")]
    pub pool: Option<String>,
    /// The request's path.
    #[prost(string, tag = "2")]
    pub path: String,
    /// The request's headers, which may carry hints.
    #[prost(btree_map = "string, bytes", tag = "3")]
    pub headers: BTreeMap<String, Vec<u8>>,
    /// The request's body, which may be empty.
    #[prost(bytes = "vec", tag = "4")]
    pub body: Vec<u8>,
    /// The reservation to make. Without one, a replica is picked and nothing is held.
    #[prost(message, optional, tag = "5")]
    pub reservation: Option<Reservation>,
}

/// Holds room on a replica for a request that comes later.
#[derive(Clone, PartialEq, Message)]
pub struct Reservation {
    /// 32 random hexadecimal digits.
    #[prost(string, tag = "1")]
    pub token: String,
    /// How long the reservation lasts, from the moment that its replica is chosen.
    #[prost(uint64, tag = "2")]
    pub lifetime_millis: u64,
}

/// A call that the shim makes to a replica.
#[derive(Clone, PartialEq, Message)]
pub struct ShimCall {
    /// The replica's pool.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The replica's slot.
    #[prost(uint32, tag = "2")]
    pub slot: u32,
}

/// The result of a [`Command`].
#[derive(Clone, PartialEq, Message)]
pub struct CommandResult {
    /// The command's id.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The pool of the replica that was chosen.
    #[prost(string, tag = "2")]
    pub pool: String,
    /// The slot of the replica that was chosen.
    #[prost(uint32, tag = "3")]
    pub slot: u32,
    /// The answer for the caller, if the command was refused.
    #[prost(message, optional, tag = "4")]
    pub refusal: Option<RefusalReply>,
    /// The explanation, if the command asked for one.
    #[prost(message, optional, tag = "5")]
    pub explanation: Option<Explanation>,
}

/// A refusal as an HTTP reply.
#[derive(Clone, PartialEq, Message)]
pub struct RefusalReply {
    /// The HTTP status.
    #[prost(uint32, tag = "1")]
    pub status: u32,
    /// The headers.
    #[prost(btree_map = "string, string", tag = "2")]
    pub headers: BTreeMap<String, String>,
    /// The JSON body.
    #[prost(string, tag = "3")]
    pub body: String,
}
