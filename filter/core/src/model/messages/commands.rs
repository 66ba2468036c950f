//! Work that the shim has a filter do, because only filters can write the ledger.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

use super::{Explanation, PeerActivity};

/// One piece of work.
#[derive(Clone, PartialEq, Message)]
pub struct Command {
    /// It also serves as a request's id, so it is above 2³² and never repeats, even after a restart.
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
    /// Give up the reservation of this token.
    #[prost(string, tag = "3")]
    Release(String),
    /// Count a call of the shim's own as load, until the command is abandoned. It has no result.
    #[prost(message, tag = "4")]
    CountLoad(ShimCall),
    /// End whatever the earlier command of this id still holds. It has no result.
    #[prost(message, tag = "5")]
    Cancel(()),
    /// Say what would become of a request, and change nothing.
    #[prost(message, tag = "6")]
    Explain(PickRequest),
    /// Enter what the other proxies have done. It is refused while the filter knows no replicas.
    #[prost(message, tag = "7")]
    ApplyPeerActivity(PeerActivity),
}

/// A request that a caller will send later.
#[derive(Clone, PartialEq, Message)]
pub struct PickRequest {
    /// The pool, if the caller names it.
    #[prost(string, optional, tag = "1")]
    pub pool: Option<String>,
    /// The path that it will have.
    #[prost(string, tag = "2")]
    pub path: String,
    /// Its headers, for their hints.
    #[prost(btree_map = "string, bytes", tag = "3")]
    pub headers: BTreeMap<String, Vec<u8>>,
    /// Its body, which may be empty.
    #[prost(bytes = "vec", tag = "4")]
    pub body: Vec<u8>,
    /// The slot to hold for it. Without one, the replica is only picked.
    #[prost(message, optional, tag = "5")]
    pub reservation: Option<Reservation>,
}

/// The terms on which a slot is held.
#[derive(Clone, PartialEq, Message)]
pub struct Reservation {
    /// 32 random hexadecimal digits.
    #[prost(string, tag = "1")]
    pub token: String,
    /// Counted from the moment of the choice.
    #[prost(uint64, tag = "2")]
    pub lifetime_millis: u64,
}

/// A replica that the shim calls.
#[derive(Clone, PartialEq, Message)]
pub struct ShimCall {
    /// Its pool.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// Its slot.
    #[prost(uint32, tag = "2")]
    pub slot: u32,
}

/// How a command went.
#[derive(Clone, PartialEq, Message)]
pub struct CommandResult {
    /// Which command.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The pool of the replica that was chosen.
    #[prost(string, tag = "2")]
    pub pool: String,
    /// That replica's slot.
    #[prost(uint32, tag = "3")]
    pub slot: u32,
    /// The answer for the caller, if the command was refused.
    #[prost(message, optional, tag = "4")]
    pub refusal: Option<RefusalReply>,
    /// If one was asked for.
    #[prost(message, optional, tag = "5")]
    pub explanation: Option<Explanation>,
}

/// A refusal, rendered.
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
