//! What the proxies of one fleet share, as it passes between a filter and its own shim.

use std::collections::BTreeMap;

use prost::Message;

use super::{CachedPrefix, TurnEvent};

/// The choices that a filter made, or that other proxies made.
#[derive(Clone, PartialEq, Message)]
pub struct RoutingChoices {
    /// The requests that were sent, in order.
    #[prost(message, repeated, tag = "1")]
    pub placed: Vec<PlacedRequest>,
    /// The sessions and stored responses that were bound to a replica, in order.
    #[prost(message, repeated, tag = "2")]
    pub bindings: Vec<AffinityBinding>,
    /// The turns of conversations that started or ended, in order. Only shims read these.
    #[prost(message, repeated, tag = "3")]
    pub turns: Vec<TurnEvent>,
}

/// A request that was sent to a replica.
#[derive(Clone, PartialEq, Message)]
pub struct PlacedRequest {
    /// The prompt, stamped with the time. It has no blocks if the pool keeps no prefix index.
    #[prost(message, required, tag = "1")]
    pub prompt: CachedPrefix,
    /// The tokens that the request adds to the replica's prefill backlog.
    #[prost(uint32, tag = "2")]
    pub uncached_tokens: u32,
}

/// Binds a session or a stored response to a replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct AffinityBinding {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The hash of the session's or response's id.
    #[prost(fixed64, tag = "2")]
    pub key: u64,
    /// True for a stored response, false for a session.
    #[prost(bool, tag = "3")]
    pub is_response: bool,
}

/// What the other proxies have done since the last such message.
#[derive(Clone, PartialEq, Message)]
pub struct PeerActivity {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The other proxies' choices.
    #[prost(message, required, tag = "2")]
    pub choices: RoutingChoices,
    /// By slot, the uncached tokens of the other proxies' requests that have shown no output yet.
    /// Only the slots that changed are listed.
    #[prost(btree_map = "uint32, uint64", tag = "3")]
    pub prefill_tokens: BTreeMap<u32, u64>,
}
