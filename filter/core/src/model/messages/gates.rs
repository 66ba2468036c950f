//! The gates' messages. The shim sends allowances and filters report their debits. Filters ask for
//! quota, and the shim answers.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use crate::model::ids::CheckId;

/// A reply that outgrows its debit is charged in steps of this many tokens while it runs.
pub const PROGRESS_TOKENS: u64 = 256;

/// What a pool's meters admit. A meter that has not been read yet is left out.
#[derive(Clone, PartialEq, Message)]
pub struct Allowances {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The allowance of each check.
    #[prost(btree_map = "fixed64, message", tag = "2")]
    pub checks: BTreeMap<CheckId, Allowance>,
}

/// How many requests one reading of a meter admits.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Allowance {
    /// Increases with each new reading. A reading reflects the requests admitted in earlier epochs.
    #[prost(uint64, tag = "1")]
    pub epoch: u64,
    /// How many requests that were admitted in this epoch may be in flight.
    #[prost(uint64, tag = "2")]
    pub count: u64,
}

/// One filter's use of an allowance.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Debit {
    /// The latest epoch in which the filter admitted a request.
    #[prost(uint64, tag = "1")]
    pub epoch: u64,
    /// The requests of that epoch that are in flight.
    #[prost(uint64, tag = "2")]
    pub count: u64,
}

impl Allowance {
    /// How much of the allowance `debits` have taken.
    pub fn spent(self, debits: impl Iterator<Item = Debit>) -> u64 {
        let unseen = debits.filter(|debit| debit.epoch >= self.epoch);
        unseen.map(|debit| debit.count).fold(0, u64::saturating_add)
    }
}

/// What happened at a pool's gates since a filter's last report.
#[derive(Clone, PartialEq, Message)]
pub struct GateReport {
    /// New requests for quota, in order of arrival.
    #[prost(message, repeated, tag = "1")]
    pub quota_requests: Vec<QuotaRequest>,
    /// The requests with quota that have ended.
    #[prost(message, repeated, tag = "2")]
    pub settlements: Vec<Settlement>,
    /// How many requests each check stopped.
    #[prost(message, repeated, tag = "3")]
    pub decisions: Vec<GateStops>,
    /// By request, the tokens that running requests have used so far.
    #[prost(btree_map = "uint64, uint64", tag = "4")]
    pub progress: BTreeMap<u64, u64>,
}

/// Asks for what a request needs of its tenant's quotas.
#[derive(Clone, PartialEq, Message)]
pub struct QuotaRequest {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The filter's worker id.
    #[prost(uint64, tag = "2")]
    pub owner: u64,
    /// One charge for each quota, in the gate's order.
    #[prost(message, repeated, tag = "3")]
    pub charges: Vec<QuotaCharge>,
    /// Whether the quota was already granted on an earlier stream, so that no answer is needed.
    #[prost(bool, tag = "4")]
    pub is_held: bool,
    /// The [progress](GateReport::progress) that was reported on an earlier stream.
    #[prost(uint64, tag = "5")]
    pub used: u64,
    /// Whether the quota is only reserved for a request that comes later.
    #[prost(bool, tag = "6")]
    pub is_reservation: bool,
    /// The reservation whose quota this request may use.
    #[prost(message, optional, tag = "7")]
    pub reservation: Option<QuotaRequestId>,
}

/// Identifies a [`QuotaRequest`] within one Envoy.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct QuotaRequestId {
    /// See [`QuotaRequest::request`].
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// See [`QuotaRequest::owner`].
    #[prost(uint64, tag = "2")]
    pub owner: u64,
}

/// What a request costs under one quota.
#[derive(Clone, PartialEq, Message)]
pub struct QuotaCharge {
    /// The quota.
    #[prost(fixed64, tag = "1")]
    pub check: CheckId,
    /// The value of the quota's header if that is trusted, or the tenant's name in `tenants`, or the
    /// client's address. Empty if the tenant is unknown.
    #[prost(string, tag = "2")]
    pub tenant: String,
    /// The cost, in the quota's unit.
    #[prost(uint64, tag = "3")]
    pub cost: u64,
    /// Whether the request waits if this quota stops it.
    #[prost(bool, tag = "4")]
    pub waits: bool,
}

/// Reports that a request with quota has ended.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Settlement {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// Whether the request was sent to a replica. If not, its charges are refunded.
    #[prost(bool, tag = "2")]
    pub has_started: bool,
    /// The tokens that the request used, if known.
    #[prost(uint64, optional, tag = "3")]
    pub tokens: Option<u64>,
}

/// The answer to a [`QuotaRequest`].
#[derive(Clone, PartialEq, Message)]
pub struct QuotaResponse {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The request's id in its filter.
    #[prost(uint64, tag = "2")]
    pub request: u64,
    /// The quotas that did not charge the request. If any of them stops it, none is charged.
    #[prost(message, repeated, tag = "3")]
    pub failures: Vec<QuotaFailure>,
    /// Whether the request is stopped for now, and another answer will follow.
    #[prost(bool, tag = "4")]
    pub is_waiting: bool,
    /// What is left of the quotas that were asked.
    #[prost(message, optional, boxed, tag = "5")]
    pub rate_limits: Option<Box<RateLimits>>,
}

/// For each unit, the quota of which a tenant has least left.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct RateLimits {
    /// Of the quotas of requests in a window.
    #[prost(message, optional, tag = "1")]
    pub requests: Option<Balance>,
    /// Of the quotas of tokens.
    #[prost(message, optional, tag = "2")]
    pub tokens: Option<Balance>,
}

/// What is left of one tenant's quota.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Balance {
    /// The whole quota.
    #[prost(uint64, tag = "1")]
    pub limit: u64,
    /// The part that is not used.
    #[prost(uint64, tag = "2")]
    pub remaining: u64,
    /// The time until all of it is free again.
    #[prost(uint64, tag = "3")]
    pub reset_millis: u64,
}

/// A quota that did not charge a request.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct QuotaFailure {
    /// The quota.
    #[prost(fixed64, tag = "1")]
    pub check: CheckId,
    /// Why the request was not charged.
    #[prost(enumeration = "GateReason", tag = "2")]
    pub reason: i32,
    /// When the quota will have room, if waiting is enough.
    #[prost(uint64, optional, tag = "3")]
    pub room_in_millis: Option<u64>,
}

/// How many requests one check stopped for one reason.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct GateStops {
    /// The check.
    #[prost(fixed64, tag = "1")]
    pub check: CheckId,
    /// The reason.
    #[prost(enumeration = "GateReason", tag = "2")]
    pub reason: i32,
    /// The number of requests. Each counts once, however long it waits.
    #[prost(uint64, tag = "3")]
    pub count: u64,
}

/// Why a gate stops a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum GateReason {
    /// The budget is spent.
    GateClosed = 0,
    /// The tenant is over quota.
    QuotaExhausted = 1,
    /// The request is interactive and over quota, and the budget is spent.
    Dropped = 2,
    /// The quota could not be checked.
    Error = 3,
    /// The request needs more than the whole quota.
    TooLarge = 4,
}
