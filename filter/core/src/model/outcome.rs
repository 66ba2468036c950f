//! What becomes of a request: where it goes and why, why it waits, and how it ends.

use std::time::Duration;

use strum::IntoStaticStr;

use super::ids::{ReplicaId, Slot};
use super::time::Time;

/// The most times that one request is sent to a replica.
pub const MAX_ATTEMPTS: usize = 8;

/// The most attempts of one request that an engine may have started work on.
pub const MAX_RUNS: u8 = 4;

/// The most other hosts that are named to a proxy whose retry cannot ask for a new decision.
pub const MAX_FALLBACKS: usize = 2;

/// The replica that was picked for one stage of a request.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Leg {
    /// The replica.
    pub replica: ReplicaId,
    /// The leading tokens that the replica is estimated to have cached, in any tier.
    pub cached_tokens: u32,
    /// What the replica is to pull from a peer.
    pub pull: Option<Pull>,
    /// The time to load and pull tokens before the prefill, in tokens of prefill.
    pub transfer_tokens: u32,
    /// The tokens that the replica must prefill.
    pub uncached_tokens: u32,
    /// The tokens of KV cache that the request pins while it runs.
    pub pinned_tokens: u32,
    /// The time of the replica's latest booking, as the decision saw it.
    pub last_booked: Time,
    /// The estimated time from sending the request to its first token.
    pub first_token_seconds: f64,
    /// Why this replica was picked.
    pub reason: PickReason,
}

/// A part of a prompt that a replica fetches from a peer's host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pull {
    /// The peer.
    pub donor: Slot,
    /// The tokens to fetch.
    pub tokens: u32,
    /// The time that it takes, in tokens of prefill.
    pub cost_tokens: u32,
}

/// Why a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum WaitCause {
    /// The shim has not sent the pool's replicas yet.
    FleetUnknown,
    /// A remote indexer has yet to answer.
    #[strum(serialize = "indexer")]
    Lookup,
    /// The shim has yet to grant the request's quotas.
    Quota,
    /// A gate's budget is spent.
    Gate,
    /// No replica serves the model now.
    Empty,
    /// Every replica is at its limit of requests, or backed off.
    Full,
    /// Every replica is too busy for the request's class.
    Busy,
    /// The prompt would evict conversations that are expected back, so the request is parked.
    CacheFull,
    /// The request is batch work, which starts only where the scheduler finds capacity to spare.
    SpareCapacity,
    /// Other requests are waiting, here or in another proxy, so the scheduler must order them.
    Behind,
    /// The replica that has the prefix cached is busy, but worth waiting for.
    Warm {
        /// That replica.
        slot: Slot,
        /// How long to wait for that replica. After this, a cold start would have been quicker.
        patience: Duration,
    },
}

impl WaitCause {
    /// The name in explanations and spans.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether the request only awaits an answer from the shim, and is not in the queue yet.
    pub(crate) fn only_asks(self) -> bool {
        matches!(self, Self::Lookup | Self::Quota)
    }
}

/// Why a replica was picked. If several reasons apply, the first in this list is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum PickReason {
    /// The pool only observes, so the pick was not carried out.
    Observed,
    /// The request brought a reservation.
    Reserved,
    /// Envoy did not have the picked host, and sent the request to this replica instead.
    Fallback,
    /// A hint names the replica, or it stores the response that the request follows.
    Pinned,
    /// The request's session is bound to the replica.
    Session,
    /// There was no other candidate.
    Only,
    /// The replica has the request's adapter loaded.
    Adapter,
    /// The replica has the longest cached prefix, and not all candidates tie.
    Prefix,
    /// The replica is nearer than some other candidates.
    Locality,
    /// The policy picked the replica for its load, or because it was its turn.
    Balance,
}

impl PickReason {
    /// The name in headers, logs and spans.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The engine did the work.
    Answered {
        /// About how many tokens the engine generated, if known.
        output_tokens: Option<u32>,
    },
    /// The engine did the work, and nothing is known about the output.
    Relayed,
    /// The engine failed the request, with a 5xx or a reset.
    Failed,
    /// The engine turned the request down, or never got it. This does not affect its health.
    Declined,
    /// The client left.
    Cancelled,
}
