//! The aliases that change while the proxy runs, and what the filters report of their use.

use prost::{Enumeration, Message};

/// The aliases that are not in the document. The filters keep them for a shim that restarts.
#[derive(Clone, PartialEq, Message)]
pub struct AliasUpdate {
    /// Increases with each change, also across restarts of the shim. 0 if there has been none.
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// The [aliases](crate::config::LiveAliases).
    #[prost(string, tag = "2")]
    pub json: String,
}

/// What became of the requests for aliases.
#[derive(Clone, PartialEq, Message)]
pub struct AliasReport {
    /// Those that have ended, each under the target that had it last.
    #[prost(message, repeated, tag = "1")]
    pub requests: Vec<AliasedRequest>,
    /// Those that have left a target for another.
    #[prost(message, repeated, tag = "2")]
    pub fallbacks: Vec<AliasFallback>,
}

/// One of an alias's targets, by its configured names.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct TargetId {
    /// The alias's name or pattern.
    #[prost(string, tag = "1")]
    pub alias: String,
    /// The target's [label](crate::config::AliasTarget::label).
    #[prost(string, tag = "2")]
    pub target: String,
}

/// A request for an alias.
#[derive(Clone, PartialEq, Message)]
pub struct AliasedRequest {
    /// Its target.
    #[prost(message, required, tag = "1")]
    pub target: TargetId,
    /// How it ended.
    #[prost(enumeration = "AliasOutcome", tag = "2")]
    pub outcome: i32,
    /// From its arrival to its first token, if it was streamed.
    #[prost(uint64, optional, tag = "3")]
    pub first_token_micros: Option<u64>,
    /// From its arrival to its end.
    #[prost(uint64, tag = "4")]
    pub duration_micros: u64,
    /// The prompt's estimated length, if a replica replied.
    #[prost(uint32, tag = "5")]
    pub prompt_tokens: u32,
    /// The prompt's tokens that were predicted to be cached.
    #[prost(uint32, tag = "6")]
    pub cached_tokens: u32,
    /// About how many tokens were generated.
    #[prost(uint32, tag = "7")]
    pub output_tokens: u32,
}

/// How a request for an alias ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum AliasOutcome {
    /// The engine did the work.
    Answered = 0,
    /// The engine failed it, or cut the reply short.
    Failed = 1,
    /// The engine turned it down.
    Declined = 2,
    /// Warmpath turned it down.
    Refused = 3,
    /// The client left before any output.
    Cancelled = 4,
}

impl AliasOutcome {
    /// The names in metrics, in the order of the variants.
    pub const NAMES: [&str; 5] = ["answered", "failed", "declined", "refused", "cancelled"];
}

/// A request that has left a target.
#[derive(Clone, PartialEq, Message)]
pub struct AliasFallback {
    /// The target that it has left.
    #[prost(message, required, tag = "1")]
    pub target: TargetId,
    /// The [cause](crate::model::FallbackCause).
    #[prost(string, tag = "2")]
    pub cause: String,
}
