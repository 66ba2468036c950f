//! What the shim knows of the engines' caches: from their events, or from a remote indexer.

use std::collections::BTreeMap;

use prost::Message;

/// What a pool's cache events have shown since the last such message.
#[derive(Clone, PartialEq, Message)]
pub struct CacheChanges {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// By slot, for the replicas whose watermarks have moved.
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub watermarks: BTreeMap<u32, Watermarks>,
    /// For the index. Of each Envoy, only one filter gets them.
    #[prost(message, repeated, tag = "3")]
    pub stores: Vec<CachedPrefix>,
}

/// How far one replica has evicted.
///
/// Its tokens are stamped with the time of their last use, in nanoseconds, less their depth in the
/// prompt. That is the order in which an engine evicts, so one stamp divides what it holds from the rest.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Watermarks {
    /// Tells it from the slot's other occupants.
    #[prost(uint32, tag = "1")]
    pub generation: u32,
    /// Tokens with this stamp or a lower one have left the GPU.
    #[prost(fixed64, tag = "2")]
    pub gpu: u64,
    /// The same for host memory, if it offloads there.
    #[prost(fixed64, optional, tag = "3")]
    pub host: Option<u64>,
    /// The same for disk or external storage.
    #[prost(fixed64, optional, tag = "4")]
    pub disk: Option<u64>,
    /// False while events may have been missed, when more may have gone.
    #[prost(bool, tag = "5")]
    pub is_exact: bool,
}

/// The start of a prompt that a replica has stored, whoever sent it.
#[derive(Clone, PartialEq, Message)]
pub struct CachedPrefix {
    /// The replica.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The stamp of its first token.
    #[prost(fixed64, tag = "2")]
    pub stamp: u64,
    /// The tokens in `hashes`.
    #[prost(uint32, tag = "3")]
    pub tokens: u32,
    /// Its [blocks](crate::model::Block).
    #[prost(fixed64, repeated, tag = "4")]
    pub hashes: Vec<u64>,
    /// Where each ends.
    #[prost(uint32, repeated, tag = "5")]
    pub ends: Vec<u32>,
}

/// Asks the shim to tokenise a request and put it to the pool's indexers. No other message of a
/// client's request holds its prompt.
#[derive(Clone, PartialEq, Message)]
pub struct Lookup {
    /// The filter's name for the request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The model that it names.
    #[prost(string, optional, tag = "2")]
    pub model: Option<String>,
    /// Its body.
    #[prost(bytes = "vec", tag = "3")]
    pub body: Vec<u8>,
}

/// The answer to a lookup.
#[derive(Clone, PartialEq, Message)]
pub struct Matches {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The request.
    #[prost(uint64, tag = "2")]
    pub request: u64,
    /// The prompt's length, if it could be tokenised.
    #[prost(uint32, optional, tag = "3")]
    pub tokens: Option<u32>,
    /// By [indexer](crate::policy::Indexer::id). One that is absent missed.
    #[prost(btree_map = "fixed64, message", tag = "4")]
    pub sources: BTreeMap<u64, SourceMatch>,
}

/// One indexer's answer.
#[derive(Clone, PartialEq, Message)]
pub struct SourceMatch {
    /// By slot, the leading tokens that a replica holds.
    #[prost(btree_map = "uint32, uint32", tag = "1")]
    pub tokens: BTreeMap<u32, u32>,
    /// The gRPC status of an error that is no mere outage.
    #[prost(string, optional, tag = "2")]
    pub failure: Option<String>,
}
