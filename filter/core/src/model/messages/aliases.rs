//! The aliases that change while the proxy runs, and what the filters report of their use.

use prost::Message;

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
