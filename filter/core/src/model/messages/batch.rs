//! The messages with which the shim keeps batch work to the spare capacity.

use prost::Message;

/// What the filters must know while a pool has batch work. They send [`ReplySample`]s meanwhile.
#[derive(Clone, PartialEq, Message)]
pub struct BatchReading {
    /// The slots of the replicas that batch work has to itself, sorted.
    #[prost(uint32, repeated, tag = "1")]
    pub dedicated: Vec<u32>,
}

/// What happened since a filter's last report.
#[derive(Clone, PartialEq, Message)]
pub struct BatchReport {
    /// The batch requests that have started or ended, in order.
    #[prost(message, repeated, tag = "1")]
    pub requests: Vec<BatchRequest>,
    /// The interactive replies that have ended.
    #[prost(message, repeated, tag = "2")]
    pub replies: Vec<ReplySample>,
}

/// A batch request on a replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct BatchRequest {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The replica's slot.
    #[prost(uint32, tag = "2")]
    pub slot: u32,
    /// The tokens that the replica must prefill.
    #[prost(uint32, tag = "3")]
    pub uncached_tokens: u32,
    /// The tokens of KV cache that the request pins.
    #[prost(uint32, tag = "4")]
    pub pinned_tokens: u32,
    /// Whether the request has left the replica.
    #[prost(bool, tag = "5")]
    pub has_ended: bool,
}

/// How fast an interactive reply came, and what else its replica did meanwhile.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ReplySample {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The tokens that the replica had to prefill for the request.
    #[prost(uint32, tag = "2")]
    pub uncached_tokens: u32,
    /// How many of those were cached on a replica that batch work has to itself.
    #[prost(uint32, tag = "3")]
    pub forgone_tokens: u32,
    /// The tokens after the first.
    #[prost(uint32, tag = "4")]
    pub decoded_tokens: u32,
    /// How long those took.
    #[prost(uint64, tag = "5")]
    pub decode_micros: u64,
    /// The tokens that the replica prefilled for other requests in that time.
    #[prost(uint64, tag = "6")]
    pub prefilled_tokens: u64,
    /// The replica's requests: those at the reply's start, plus those at its end.
    #[prost(uint64, tag = "7")]
    pub requests_twice: u64,
    /// The tokens that they pinned, summed in the same way.
    #[prost(uint64, tag = "8")]
    pub pinned_tokens_twice: u64,
    /// The cached tokens that a cache which keeps prompts for half as long would have lost.
    #[prost(uint32, tag = "11")]
    pub old_cached_tokens: u32,
    /// The request's target for its first token.
    #[prost(uint32, optional, tag = "9")]
    pub first_token_target_millis: Option<u32>,
    /// Its target for each later token.
    #[prost(uint32, optional, tag = "10")]
    pub per_token_target_millis: Option<u32>,
}
