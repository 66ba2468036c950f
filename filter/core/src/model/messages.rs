//! The messages on the link: the gRPC stream between each filter VM and the shim.
//!
//! They are protocol buffers, so adding a field needs no new [`VERSION`]. Loads are absolute and
//! versioned, so reports may be skipped, or arrive in any order across streams.

mod aliases;
mod batch;
mod caches;
mod commands;
mod conversations;
mod decisions;
mod fleet;
mod gates;
mod peers;
mod requests;
mod tickets;

use std::collections::BTreeMap;
use std::time::Duration;

use prost::{Message, Oneof};

pub use self::aliases::{AliasFallback, AliasUpdate, TargetId};
pub use self::batch::{BatchReading, BatchReport, BatchRequest, ReplySample};
pub use self::caches::{
    CacheChanges, CachedPrefix, Lookup, Matches, SourceMatch, TierCosts, Watermarks,
};
pub use self::commands::{
    Command, CommandResult, PickRequest, RefusalReply, Reservation, ShimCall, Task,
};
pub use self::conversations::{
    CacheReading, Eviction, Fingerprint, RoomRequest, TurnEnd, TurnEvent, TurnKind,
};
pub use self::decisions::{
    Action, Annotation, Estimate, Explanation, GroupDecision, ServedRequest, Span, Trial,
};
pub use self::fleet::{
    Adapters, Engine, ForeignLoad, FullLoad, LoadReport, Member, Membership, ModelCard, Nearness,
    Readings,
};
pub use self::gates::{
    Allowance, Allowances, Balance, Debit, GateReason, GateReport, GateStops, PROGRESS_TOKENS,
    QuotaCharge, QuotaFailure, QuotaRequest, QuotaRequestId, QuotaResponse, RateLimits, Settlement,
};
pub use self::peers::{AffinityBinding, PeerActivity, PlacedRequest, RoutingChoices};
pub use self::requests::{AttemptRecord, RequestOutcome, RequestRecord};
pub use self::tickets::{ClassLimit, Grant, QueueDecisions, QueueReport, Rejection, Ticket};

/// The link's version, which changes when a filter and a shim could misread each other. [`Hello`]
/// and [`Membership`] mean the same in every version, so a filter still learns its replicas from a
/// shim of another version.
pub const VERSION: u32 = 1;
/// The gRPC service.
pub const SERVICE: &str = "warmpath.Link";
/// The service's only method, a bidirectional stream.
pub const METHOD: &str = "Attach";
/// A filter reports at least this often, and the shim acknowledges every report.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// A shim that is silent for this long is treated as frozen.
pub const SILENCE: Duration = Duration::from_secs(5);
/// How long filters keep reporting eagerly after the last waiter has gone. More are likely to come.
pub const EAGER_LINGER: Duration = Duration::from_millis(250);

/// A message from a filter to the shim.
#[derive(Clone, PartialEq, Message)]
pub struct ToShim {
    /// `None` for a kind that this version does not know.
    #[prost(oneof = "ToShimKind", tags = "1, 2")]
    pub kind: Option<ToShimKind>,
}

/// The kinds of message that a filter sends.
#[derive(Clone, PartialEq, Oneof)]
pub enum ToShimKind {
    /// The first message of a stream.
    #[prost(message, tag = "1")]
    Hello(Hello),
    /// Every message after the first.
    #[prost(message, tag = "2")]
    Report(Report),
}

/// A message from the shim to a filter.
#[derive(Clone, PartialEq, Message)]
pub struct ToFilter {
    /// `None` for a kind that this version does not know.
    #[prost(
        oneof = "ToFilterKind",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 20, 30"
    )]
    pub kind: Option<ToFilterKind>,
}

/// The kinds of message that the shim sends.
#[derive(Clone, PartialEq, Oneof)]
pub enum ToFilterKind {
    /// How many reports the shim has read on this stream.
    #[prost(uint64, tag = "1")]
    Acknowledged(u64),
    /// A pool's replicas changed.
    #[prost(message, tag = "2")]
    Membership(Membership),
    /// The engines' metrics changed.
    #[prost(message, tag = "3")]
    Readings(Readings),
    /// The scheduler granted or rejected some waiting requests.
    #[prost(message, tag = "4")]
    QueueDecisions(QueueDecisions),
    /// Whether to report every change of load at once. True while any request waits.
    #[prost(bool, tag = "5")]
    Eager(bool),
    /// Work that only a filter can do.
    #[prost(message, tag = "6")]
    Command(Command),
    /// The gates' allowances changed.
    #[prost(message, tag = "7")]
    Allowances(Allowances),
    /// The answer to a [`QuotaRequest`].
    #[prost(message, tag = "8")]
    QuotaResponse(QuotaResponse),
    /// The engines' caches changed.
    #[prost(message, tag = "9")]
    CacheChanges(CacheChanges),
    /// The answer to a [`Lookup`].
    #[prost(message, tag = "10")]
    Matches(Matches),
    /// Whether to report every [`ServedRequest`].
    #[prost(bool, tag = "11")]
    Recording(bool),
    /// The key that signs each [`BatchMark`](super::BatchMark).
    #[prost(bytes, tag = "20")]
    BatchKey(Vec<u8>),
    /// The live aliases changed.
    #[prost(message, tag = "30")]
    Aliases(AliasUpdate),
}

/// Introduces a filter, with everything that a restarted shim needs to carry on.
#[derive(Clone, PartialEq, Message)]
pub struct Hello {
    /// The filter's link [`VERSION`].
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// Identifies the Envoy's shared data. During a hot restart two Envoys overlap, each with its
    /// own.
    #[prost(uint64, tag = "2")]
    pub table: u64,
    /// The configuration document, as Envoy handed it over.
    #[prost(bytes = "vec", tag = "3")]
    pub configuration: Vec<u8>,
    /// When Envoy handed the document over, in nanoseconds. The newest configuration wins.
    #[prost(uint64, tag = "4")]
    pub configured_at: u64,
    /// The memberships that the filter routes on.
    #[prost(message, repeated, tag = "5")]
    pub memberships: Vec<Membership>,
    /// The live aliases that the filter routes on.
    #[prost(message, required, tag = "30")]
    pub aliases: AliasUpdate,
}

/// What happened since a filter's last report.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    /// By name, the pools that have something to report.
    #[prost(btree_map = "string, message", tag = "1")]
    pub pools: BTreeMap<String, PoolReport>,
    /// Refused requests, by the refusal's code.
    #[prost(btree_map = "string, uint64", tag = "2")]
    pub refusals: BTreeMap<String, u64>,
    /// The requests that this filter holds now.
    #[prost(uint32, tag = "3")]
    pub waiting: u32,
    /// The results of the commands that have finished.
    #[prost(message, repeated, tag = "4")]
    pub commands: Vec<CommandResult>,
    /// The writes to shared data that were retried after a conflict.
    #[prost(uint64, tag = "5")]
    pub retries: u64,
    /// The spans that have ended.
    #[prost(message, repeated, tag = "6")]
    pub spans: Vec<Span>,
    /// The spans that were dropped because the buffer was full.
    #[prost(uint64, tag = "7")]
    pub dropped_spans: u64,
    /// How many pools' memberships the filter has.
    #[prost(uint32, tag = "8")]
    pub known_pools: u32,
    /// The requests that have ended, and those that are open and have changed.
    #[prost(message, repeated, tag = "9")]
    pub requests: Vec<RequestRecord>,
    /// The requests whose records were dropped because the buffer was full.
    #[prost(uint64, tag = "10")]
    pub dropped_requests: u64,
    /// The requests that have left one target of an alias for another.
    #[prost(message, repeated, tag = "31")]
    pub fallbacks: Vec<AliasFallback>,
}

/// The part of a [`Report`] for one pool.
#[derive(Clone, PartialEq, Message)]
pub struct PoolReport {
    /// The ledger's pages that changed.
    #[prost(message, repeated, tag = "1")]
    pub pages: Vec<PageLoad>,
    /// By slot, what the filter sent to each replica.
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub traffic: BTreeMap<u32, Traffic>,
    /// Changes to the waiting requests. `pages` already includes the bookings of those that
    /// started.
    #[prost(message, required, tag = "3")]
    pub queue: QueueReport,
    /// The reservations that this filter holds now.
    #[prost(uint32, tag = "4")]
    pub reserved: u32,
    /// For each request that was given its first replica, how long it had waited.
    #[prost(uint64, repeated, tag = "5")]
    pub fulfilment_micros: Vec<u64>,
    /// What happened at the gates.
    #[prost(message, optional, tag = "6")]
    pub gates: Option<GateReport>,
    /// Queries for the remote indexers.
    #[prost(message, repeated, tag = "7")]
    pub lookups: Vec<Lookup>,
    /// For each stream, the time from its arrival to its first token.
    #[prost(uint64, repeated, tag = "8")]
    pub first_token_micros: Vec<u64>,
    /// The predicted times to the first token, for the streams whose replica the filter chose.
    #[prost(uint64, repeated, tag = "9")]
    pub predicted_micros: Vec<u64>,
    /// A sample of the decisions.
    #[prost(message, repeated, tag = "10")]
    pub explanations: Vec<Explanation>,
    /// The requests that were served, while the shim is recording.
    #[prost(message, repeated, tag = "11")]
    pub served: Vec<ServedRequest>,
    /// The comparison with Envoy's balancer, while the pool only observes.
    #[prost(message, optional, tag = "12")]
    pub trial: Option<Trial>,
    /// The turns of conversations and, if the pool has peers, the other choices that they must know.
    #[prost(message, optional, tag = "13")]
    pub choices: Option<RoutingChoices>,
    /// The batch work, and how fast the replies beside it came.
    #[prost(message, optional, tag = "30")]
    pub batch: Option<BatchReport>,
}

/// One page of the ledger, summed over all workers.
#[derive(Clone, PartialEq, Message)]
pub struct PageLoad {
    /// The page's number.
    #[prost(uint32, tag = "1")]
    pub page: u32,
    /// Increases with each write.
    #[prost(uint64, tag = "2")]
    pub version: u64,
    /// The replicas on the page.
    #[prost(message, repeated, tag = "3")]
    pub replicas: Vec<ReplicaLoad>,
}

/// The load that is booked on one replica, and what the ledger has learned about the replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct ReplicaLoad {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// The replica's generation in that slot.
    #[prost(uint32, tag = "2")]
    pub generation: u32,
    /// Requests in flight.
    #[prost(uint64, tag = "3")]
    pub requests: u64,
    /// Uncached tokens of the streams that are waiting for their first token.
    #[prost(uint64, tag = "4")]
    pub prefill_tokens: u64,
    /// Tokens of KV cache that the requests in flight pin.
    #[prost(uint64, tag = "5")]
    pub pinned_tokens: u64,
    /// Tokens estimated to be in the replica's cache.
    #[prost(uint64, tag = "6")]
    pub indexed_tokens: u64,
    /// The learned prefill speed, in tokens a second.
    #[prost(double, tag = "7")]
    pub prefill_rate: f64,
    /// Uncached tokens of all requests that have shown no output yet, streamed or not.
    #[prost(uint64, tag = "8")]
    pub active_prefill_tokens: u64,
    /// The room in the late-binding window. It grows at `prefill_rate`.
    #[prost(double, tag = "9")]
    pub headroom_tokens: f64,
    /// The most that `headroom_tokens` can grow to before another first token arrives.
    #[prost(double, tag = "10")]
    pub max_headroom_tokens: f64,
    /// How much longer the replica is backed off.
    #[prost(uint64, tag = "11")]
    pub backoff_micros: u64,
    /// How much longer the replica is ejected for its failures.
    #[prost(uint64, tag = "12")]
    pub ejected_micros: u64,
    /// The time until the replica counts as hung, unless it shows output.
    #[prost(uint64, optional, tag = "13")]
    pub answer_due_micros: Option<u64>,
    /// Whether the replica's own first tokens have gone into `prefill_rate`.
    #[prost(bool, tag = "14")]
    pub is_rate_measured: bool,
}

impl ReplicaLoad {
    /// How full the late-binding window is, from 0 to 1, when the report is `age` old.
    pub fn window_fill(&self, age: Duration) -> f64 {
        let headroom = self.headroom_tokens + self.prefill_rate * age.as_secs_f64();
        match self.max_headroom_tokens {
            _ if self.requests == 0 => 0.0,
            ..=0.0 => 1.0,
            window => (1.0 - headroom / window).clamp(0.0, 1.0),
        }
    }

    /// Whether the replica is ejected or hung, when the report is `age` old.
    pub fn is_unhealthy(&self, age: Duration) -> bool {
        let age = age.as_micros();
        age < self.ejected_micros.into()
            || self.answer_due_micros.is_some_and(|due| age >= due.into())
    }
}

/// What a filter sent to one replica.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Traffic {
    /// Requests booked.
    #[prost(uint64, tag = "1")]
    pub requests: u64,
    /// The estimated prompt tokens of those requests.
    #[prost(uint64, tag = "2")]
    pub prompt_tokens: u64,
    /// The prompt tokens that were predicted to be cached.
    #[prost(uint64, tag = "3")]
    pub cached_tokens: u64,
    /// Requests that came back because the replica refused the connection or the work.
    #[prost(uint64, tag = "4")]
    pub reentries: u64,
    /// Prompts that the engine is known to have prefilled.
    #[prost(uint64, tag = "5")]
    pub prefilled_prompts: u64,
    /// The bytes of text in the prefilled prompts.
    #[prost(uint64, tag = "6")]
    pub prefilled_text_bytes: u64,
    /// The tokens in the prefilled prompts that were not text.
    #[prost(uint64, tag = "7")]
    pub prefilled_known_tokens: u64,
    /// Requests that the replica failed, with a 5xx or a reset.
    #[prost(uint64, tag = "8")]
    pub failures: u64,
    /// The tokens that requests too short to count as conversations have added to the replica's cache.
    #[prost(uint64, tag = "9")]
    pub short_request_tokens: u64,
    /// The bytes of text in a sample of the prompts whose replies reported their usage.
    #[prost(uint64, tag = "10")]
    pub sampled_text_bytes: u64,
    /// The tokens in those prompts, as the replies reported them.
    #[prost(uint64, tag = "11")]
    pub sampled_tokens: u64,
    /// Streams that broke on the replica, or were moved off it, and that another was asked to carry on.
    #[prost(uint64, tag = "15")]
    pub continued_streams: u64,
    /// Streams that broke on the replica, and ended in an error.
    #[prost(uint64, tag = "16")]
    pub cut_streams: u64,
    /// The tokens that the replica was told to pull from its peers.
    #[prost(uint64, tag = "20")]
    pub pulled_tokens: u64,
    /// The requests that the engine was to run, other than batch work.
    #[prost(uint64, tag = "30")]
    pub interactive_requests: u64,
    /// The tokens that it had to prefill for those.
    #[prost(uint64, tag = "31")]
    pub interactive_tokens: u64,
}
