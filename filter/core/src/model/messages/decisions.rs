//! What the filters tell of single requests, for operators. None of it holds any text of a prompt.

use prost::{Enumeration, Message};

use super::CachedPrefix;

/// One decision, and what it rested on.
#[derive(Clone, PartialEq, Message)]
pub struct Explanation {
    /// When it was made, in nanoseconds.
    #[prost(fixed64, tag = "1")]
    pub at_nanos: u64,
    /// What was to be done.
    #[prost(enumeration = "Action", tag = "2")]
    pub action: i32,
    /// The [grounds](crate::PickReason) of a choice, the cause of a wait, or the code of a refusal.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// The model that the request names.
    #[prost(string, optional, tag = "4")]
    pub model: Option<String>,
    /// Its policy class.
    #[prost(string, tag = "5")]
    pub class: String,
    /// The prompt's estimated length.
    #[prost(uint32, tag = "6")]
    pub tokens: u32,
    /// Its leading tokens that much of the recent traffic shares.
    #[prost(uint32, tag = "7")]
    pub popular_tokens: u32,
    /// How long it had waited.
    #[prost(uint64, tag = "8")]
    pub waited_micros: u64,
    /// One for each group of replicas that was tried.
    #[prost(message, repeated, tag = "9")]
    pub rounds: Vec<GroupDecision>,
}

/// What a decision calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
#[non_exhaustive]
pub enum Action {
    /// Send the request.
    Send = 0,
    /// Hold it.
    Wait = 1,
    /// Answer it in the proxy.
    Refuse = 2,
    /// Leave it to Envoy's balancer, whatever was chosen.
    Observe = 3,
}

/// The choice within one group.
#[derive(Clone, PartialEq, Message)]
pub struct GroupDecision {
    /// The id of its bucket, if the pool declares any.
    #[prost(string, optional, tag = "1")]
    pub bucket: Option<String>,
    /// Its stage.
    #[prost(string, tag = "2")]
    pub stage: String,
    /// Its policy.
    #[prost(string, tag = "3")]
    pub policy: String,
    /// The slot that was chosen, if one was.
    #[prost(uint32, optional, tag = "4")]
    pub chosen: Option<u32>,
    /// The best candidates, from the chosen one down.
    #[prost(message, repeated, tag = "5")]
    pub estimates: Vec<Estimate>,
}

/// How one replica stood for one request.
#[derive(Clone, PartialEq, Message)]
pub struct Estimate {
    /// The replica.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The request's leading tokens that it was believed to hold.
    #[prost(uint32, tag = "2")]
    pub cached_tokens: u32,
    /// Its requests in flight.
    #[prost(uint32, tag = "3")]
    pub requests: u32,
    /// The prefill that it had ahead.
    #[prost(uint64, tag = "4")]
    pub backlog_tokens: u64,
    /// From the sending to the first token.
    #[prost(double, tag = "5")]
    pub first_token_seconds: f64,
    /// In the policy's own unit, if it has one. The lower the better.
    #[prost(double, optional, tag = "6")]
    pub score: Option<f64>,
    /// Why the policy was not offered it.
    #[prost(string, optional, tag = "7")]
    pub obstacle: Option<String>,
}

/// A request that an engine took, while the shim is recording.
#[derive(Clone, PartialEq, Message)]
pub struct ServedRequest {
    /// Its prompt's blocks, stamped with its arrival.
    #[prost(message, required, tag = "1")]
    pub prompt: CachedPrefix,
    /// The model that it names.
    #[prost(string, optional, tag = "2")]
    pub model: Option<String>,
    /// The [weight](crate::model::Size::weight) of the whole prompt.
    #[prost(uint32, tag = "3")]
    pub weight: u32,
    /// Its estimated tokens.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// About how many were generated.
    #[prost(uint32, tag = "5")]
    pub output_tokens: u32,
}

/// How Envoy's balancing compares with the choices that were not carried out.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Trial {
    /// The requests for which both are known.
    #[prost(uint64, tag = "1")]
    pub requests: u64,
    /// Those for which they were the same.
    #[prost(uint64, tag = "2")]
    pub agreements: u64,
    /// The tokens that the chosen replicas held beyond those that served.
    #[prost(uint64, tag = "3")]
    pub forgone_cached_tokens: u64,
}

/// A request's time in the router, from its whole body to its departure.
#[derive(Clone, PartialEq, Message)]
pub struct Span {
    /// Sixteen bytes.
    #[prost(bytes = "vec", tag = "1")]
    pub trace: Vec<u8>,
    /// Its own id.
    #[prost(fixed64, tag = "2")]
    pub id: u64,
    /// That of the caller's span, if there is one.
    #[prost(fixed64, optional, tag = "3")]
    pub parent: Option<u64>,
    /// The caller's `tracestate`.
    #[prost(string, tag = "4")]
    pub state: String,
    /// Its start, in nanoseconds.
    #[prost(fixed64, tag = "5")]
    pub started_nanos: u64,
    /// Its end.
    #[prost(fixed64, tag = "6")]
    pub ended_nanos: u64,
    /// The model that the request names.
    #[prost(string, optional, tag = "7")]
    pub model: Option<String>,
    /// Where it went. With neither this nor a refusal, its client left.
    #[prost(message, optional, tag = "8")]
    pub label: Option<Annotation>,
    /// The code of its refusal.
    #[prost(string, optional, tag = "9")]
    pub refusal: Option<String>,
}

/// Where a request was sent and why, in brief.
#[derive(Clone, PartialEq, Message)]
pub struct Annotation {
    /// Its pool.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The name of its replica.
    #[prost(string, tag = "2")]
    pub replica: String,
    /// The [grounds](crate::PickReason) for that.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// The prompt's estimated length.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// The part of it that was predicted to be cached.
    #[prost(uint32, tag = "5")]
    pub cached_tokens: u32,
    /// From its arrival to its sending.
    #[prost(uint64, tag = "6")]
    pub waited_micros: u64,
    /// What it last waited for.
    #[prost(string, optional, tag = "7")]
    pub waited_for: Option<String>,
}
