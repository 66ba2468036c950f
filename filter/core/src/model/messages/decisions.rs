//! What the filters report about single requests, for operators. No message holds text of a prompt.

use prost::{Enumeration, Message};

use super::CachedPrefix;

/// One decision, and the figures behind it.
#[derive(Clone, PartialEq, Message)]
pub struct Explanation {
    /// When the decision was made, in nanoseconds.
    #[prost(fixed64, tag = "1")]
    pub at_nanos: u64,
    /// What was decided.
    #[prost(enumeration = "Action", tag = "2")]
    pub action: i32,
    /// The [reason](crate::model::PickReason) for a pick, the cause of a wait, or a refusal's code.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// The model that the request names.
    #[prost(string, optional, tag = "4")]
    pub model: Option<String>,
    /// The request's policy class.
    #[prost(string, tag = "5")]
    pub class: String,
    /// The prompt's estimated length.
    #[prost(uint32, tag = "6")]
    pub tokens: u32,
    /// The prompt's leading tokens that much of the recent traffic shares.
    #[prost(uint32, tag = "7")]
    pub popular_tokens: u32,
    /// How long the request had waited.
    #[prost(uint64, tag = "8")]
    pub waited_micros: u64,
    /// One entry for each group of replicas that was tried.
    #[prost(message, repeated, tag = "9")]
    pub rounds: Vec<GroupDecision>,
}

/// What to do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
#[non_exhaustive]
pub enum Action {
    /// Send the request.
    Send = 0,
    /// Hold the request.
    Wait = 1,
    /// Answer the request in the proxy.
    Refuse = 2,
    /// Leave the request to Envoy's balancer, whichever replica was picked.
    Observe = 3,
}

/// The pick within one group of replicas.
#[derive(Clone, PartialEq, Message)]
pub struct GroupDecision {
    /// The id of the group's bucket, if the pool declares buckets.
    #[prost(string, optional, tag = "1")]
    pub bucket: Option<String>,
    /// The group's stage.
    #[prost(string, tag = "2")]
    pub stage: String,
    /// The group's policy.
    #[prost(string, tag = "3")]
    pub policy: String,
    /// The slot that was chosen, if one was.
    #[prost(uint32, optional, tag = "4")]
    pub chosen: Option<u32>,
    /// The best candidates, starting with the chosen one.
    #[prost(message, repeated, tag = "5")]
    pub estimates: Vec<Estimate>,
}

/// The figures of one replica for one request.
#[derive(Clone, PartialEq, Message)]
pub struct Estimate {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The request's leading tokens that the replica was estimated to have cached.
    #[prost(uint32, tag = "2")]
    pub cached_tokens: u32,
    /// The replica's requests in flight.
    #[prost(uint32, tag = "3")]
    pub requests: u32,
    /// The tokens that the replica had yet to prefill.
    #[prost(uint64, tag = "4")]
    pub backlog_tokens: u64,
    /// The estimated time from sending the request to its first token.
    #[prost(double, tag = "5")]
    pub first_token_seconds: f64,
    /// The policy's score, in the policy's own unit. Lower is better.
    #[prost(double, optional, tag = "6")]
    pub score: Option<f64>,
    /// Why the replica was not offered to the policy.
    #[prost(string, optional, tag = "7")]
    pub obstacle: Option<String>,
    /// The tokens after `cached_tokens` that the replica had in host memory.
    #[prost(uint32, tag = "8")]
    pub host_tokens: u32,
    /// The tokens after those that it had on disk.
    #[prost(uint32, tag = "9")]
    pub disk_tokens: u32,
    /// The tokens after those that it would pull.
    #[prost(uint32, tag = "10")]
    pub pulled_tokens: u32,
    /// The slot of the replica that it would pull them from.
    #[prost(uint32, optional, tag = "11")]
    pub donor: Option<u32>,
}

/// A request that an engine served, reported while the shim is recording.
#[derive(Clone, PartialEq, Message)]
pub struct ServedRequest {
    /// The prompt's blocks, stamped with the request's arrival.
    #[prost(message, required, tag = "1")]
    pub prompt: CachedPrefix,
    /// The model that the request names.
    #[prost(string, optional, tag = "2")]
    pub model: Option<String>,
    /// The [weight](crate::model::Size::weight) of the whole prompt.
    #[prost(uint32, tag = "3")]
    pub weight: u32,
    /// The prompt's estimated tokens.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// About how many tokens were generated.
    #[prost(uint32, tag = "5")]
    pub output_tokens: u32,
}

/// How Envoy's balancer compares with Warmpath's picks, in a pool that only observes.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Trial {
    /// The requests for which both replicas are known.
    #[prost(uint64, tag = "1")]
    pub requests: u64,
    /// The requests for which both were the same replica.
    #[prost(uint64, tag = "2")]
    pub agreements: u64,
    /// How many more tokens Warmpath's picks had cached than the replicas that served.
    #[prost(uint64, tag = "3")]
    pub forgone_cached_tokens: u64,
}

/// A request's time in the router, from the end of its body until it is sent or refused.
#[derive(Clone, PartialEq, Message)]
pub struct Span {
    /// The trace id, of 16 bytes.
    #[prost(bytes = "vec", tag = "1")]
    pub trace: Vec<u8>,
    /// The span's id.
    #[prost(fixed64, tag = "2")]
    pub id: u64,
    /// The id of the caller's span, if there is one.
    #[prost(fixed64, optional, tag = "3")]
    pub parent: Option<u64>,
    /// The caller's `tracestate`.
    #[prost(string, tag = "4")]
    pub state: String,
    /// The start, in nanoseconds.
    #[prost(fixed64, tag = "5")]
    pub started_nanos: u64,
    /// The end, in nanoseconds.
    #[prost(fixed64, tag = "6")]
    pub ended_nanos: u64,
    /// The model that the request names.
    #[prost(string, optional, tag = "7")]
    pub model: Option<String>,
    /// Where the request went. If there is neither this nor a refusal, the client left.
    #[prost(message, optional, tag = "8")]
    pub label: Option<Annotation>,
    /// The refusal's code, if the request was refused.
    #[prost(string, optional, tag = "9")]
    pub refusal: Option<String>,
}

/// Where a request was sent, and why.
#[derive(Clone, PartialEq, Message)]
pub struct Annotation {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The replica's name.
    #[prost(string, tag = "2")]
    pub replica: String,
    /// The [reason](crate::model::PickReason) for the pick.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// The prompt's estimated length.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// The prompt's tokens that were predicted to be cached.
    #[prost(uint32, tag = "5")]
    pub cached_tokens: u32,
    /// The time from the request's arrival until it was sent.
    #[prost(uint64, tag = "6")]
    pub waited_micros: u64,
    /// What the request last waited for.
    #[prost(string, optional, tag = "7")]
    pub waited_for: Option<String>,
    /// The slot of the replica that has the request, if that is known.
    #[prost(uint32, optional, tag = "8")]
    pub slot: Option<u32>,
    /// The name of the replica that prefills, if that is another.
    #[prost(string, optional, tag = "9")]
    pub prefiller: Option<String>,
    /// The predicted time from sending the request to its first token.
    #[prost(uint64, optional, tag = "10")]
    pub predicted_micros: Option<u64>,
}
