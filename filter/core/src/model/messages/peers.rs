//! What the proxies of one fleet tell each other, between a filter and its own shim.

use std::collections::BTreeMap;

use prost::Message;

use super::CachedPrefix;

/// A filter's own choices, or those of other proxies for it to follow.
#[derive(Clone, PartialEq, Message)]
pub struct RoutingChoices {
    /// In the order in which they were made.
    #[prost(message, repeated, tag = "1")]
    pub placed: Vec<PlacedRequest>,
    /// The same.
    #[prost(message, repeated, tag = "2")]
    pub bindings: Vec<AffinityBinding>,
}

/// A request that was sent to a replica.
#[derive(Clone, PartialEq, Message)]
pub struct PlacedRequest {
    /// Its prompt, stamped with the time. It has no blocks in a pool that keeps no index.
    #[prost(message, required, tag = "1")]
    pub prompt: CachedPrefix,
    /// The prefill that it adds to the replica's line.
    #[prost(uint32, tag = "2")]
    pub uncached_tokens: u32,
}

/// A session or a stored response that belongs to a replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct AffinityBinding {
    /// The replica.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The hash of its name.
    #[prost(fixed64, tag = "2")]
    pub key: u64,
    /// Which of the two it is.
    #[prost(bool, tag = "3")]
    pub is_response: bool,
}

/// What the other proxies have done since the last such message.
#[derive(Clone, PartialEq, Message)]
pub struct PeerActivity {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// Their choices.
    #[prost(message, required, tag = "2")]
    pub choices: RoutingChoices,
    /// By slot, the uncached tokens of their requests that have shown no output, where that changed.
    #[prost(btree_map = "uint32, uint64", tag = "3")]
    pub prefill_tokens: BTreeMap<u32, u64>,
}
