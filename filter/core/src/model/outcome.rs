//! What becomes of a request: where it goes and why, why it waits, and how it ends.

use std::time::Duration;

use super::ids::{ReplicaId, Slot};
use super::time::Time;

/// The most times that one request is sent to a replica.
pub const MAX_ATTEMPTS: usize = 8;

/// The most of those attempts that an engine may have worked on.
pub const MAX_RUNS: u8 = 4;

/// One replica's part in a plan.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Leg {
    /// The replica.
    pub replica: ReplicaId,
    /// The leading tokens that it is believed to hold.
    pub cached_tokens: u32,
    /// The tokens that it must prefill.
    pub uncached_tokens: u32,
    /// The cache that the request keeps from eviction while it runs.
    pub pinned_tokens: u32,
    /// The replica's latest booking as the decision saw it.
    pub last_booked: Time,
    /// From the sending to the first token, as estimated.
    pub first_token_seconds: f64,
    /// Why it is this replica.
    pub reason: PickReason,
}

/// Why a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitCause {
    /// Envoy is up ahead of the shim.
    FleetUnknown,
    /// A remote indexer has yet to answer.
    Lookup,
    /// The shim has yet to grant its quotas.
    Quota,
    /// A gate's budget is spent.
    Gate,
    /// No replica serves its model now.
    Empty,
    /// Every replica is at its limit of requests, or backed off.
    Full,
    /// Every replica is too busy for its class.
    Busy,
    /// Others wait, here or perhaps in another proxy, and the scheduler must say who is first.
    Behind,
    /// The replica that holds its prefix is worth waiting for.
    Warm {
        /// That replica.
        slot: Slot,
        /// After this long, starting cold would have been better.
        patience: Duration,
    },
}

impl WaitCause {
    /// As explanations and spans have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::FleetUnknown => "fleet_unknown",
            Self::Lookup => "indexer",
            Self::Quota => "quota",
            Self::Gate => "gate",
            Self::Empty => "empty",
            Self::Full => "full",
            Self::Busy => "busy",
            Self::Behind => "behind",
            Self::Warm { .. } => "warm",
        }
    }

    /// Whether the request only awaits an answer of the shim, and has yet to come to the queue.
    pub(crate) fn only_asks(self) -> bool {
        matches!(self, Self::Lookup | Self::Quota)
    }
}

/// What set the chosen replica apart. The first that holds is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PickReason {
    /// The pool only observes, so the choice was not carried out.
    Observed,
    /// The request brought a reservation.
    Reserved,
    /// Envoy lacked the chosen host, and took this one.
    Fallback,
    /// A hint names it, or it holds the response that the request follows.
    Pinned,
    /// The request's session is bound to it.
    Session,
    /// There was no other.
    Only,
    /// It has the request's adapter loaded.
    Adapter,
    /// No other holds more of the prompt, and some hold less.
    Prefix,
    /// It is nearer than others.
    Locality,
    /// The policy took it for its load, or in turn.
    Balance,
}

impl PickReason {
    /// As headers, logs and spans have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Observed => "observed",
            Self::Reserved => "reserved",
            Self::Fallback => "fallback",
            Self::Pinned => "pinned",
            Self::Session => "session",
            Self::Only => "only",
            Self::Adapter => "adapter",
            Self::Prefix => "prefix",
            Self::Locality => "locality",
            Self::Balance => "balance",
        }
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The engine did the work.
    Answered {
        /// About how many tokens it generated, if that is known.
        output_tokens: Option<u32>,
    },
    /// The engine did the work, but how much is unknown.
    Relayed,
    /// The engine failed it, with a 5xx or a reset.
    Failed,
    /// The engine turned it down, or never got it. That counts neither for nor against it.
    Declined,
    /// The client left.
    Cancelled,
}
