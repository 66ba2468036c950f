//! The gates' messages: allowances come down and debits go up; claims on quotas go up and are answered.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use crate::model::ids::CheckId;

/// A reply that outgrows its debit is charged in steps of this many tokens while it runs.
pub const PROGRESS_TOKENS: u64 = 256;

/// What a pool's meters admit. One that has not been read yet is left out.
#[derive(Clone, PartialEq, Message)]
pub struct Allowances {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// By check.
    #[prost(btree_map = "fixed64, message", tag = "2")]
    pub checks: BTreeMap<CheckId, Allowance>,
}

/// What one reading admits.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Allowance {
    /// Rises with each new reading, which has seen the requests that were admitted before it.
    #[prost(uint64, tag = "1")]
    pub epoch: u64,
    /// How many of the requests that are admitted in this epoch may be in flight.
    #[prost(uint64, tag = "2")]
    pub count: u64,
}

/// One filter's use of an allowance.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Debit {
    /// The latest epoch in which it admitted any.
    #[prost(uint64, tag = "1")]
    pub epoch: u64,
    /// Those of them that are in flight.
    #[prost(uint64, tag = "2")]
    pub count: u64,
}

impl Allowance {
    /// How much of it `debits` have taken.
    pub fn spent(self, debits: impl Iterator<Item = Debit>) -> u64 {
        let unseen = debits.filter(|debit| debit.epoch >= self.epoch);
        unseen.map(|debit| debit.count).fold(0, u64::saturating_add)
    }
}

/// What happened at a pool's gates since a filter's last report.
#[derive(Clone, PartialEq, Message)]
pub struct GateReport {
    /// In order of arrival.
    #[prost(message, repeated, tag = "1")]
    pub quota_requests: Vec<QuotaRequest>,
    /// For the claims whose requests have ended.
    #[prost(message, repeated, tag = "2")]
    pub settlements: Vec<Settlement>,
    /// The requests that found a check shut.
    #[prost(message, repeated, tag = "3")]
    pub decisions: Vec<GateStops>,
    /// The tokens that running requests have used so far.
    #[prost(btree_map = "uint64, uint64", tag = "4")]
    pub progress: BTreeMap<u64, u64>,
}

/// What a request needs of its tenant's quotas.
#[derive(Clone, PartialEq, Message)]
pub struct QuotaRequest {
    /// The filter's name for the request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The filter's name among those of its Envoy.
    #[prost(uint64, tag = "2")]
    pub owner: u64,
    /// In the gate's order.
    #[prost(message, repeated, tag = "3")]
    pub charges: Vec<QuotaCharge>,
    /// It was granted on an earlier stream, and needs no answer.
    #[prost(bool, tag = "4")]
    pub is_held: bool,
    /// The [progress](GateReport::progress) that was reported on an earlier stream.
    #[prost(uint64, tag = "5")]
    pub used: u64,
    /// It only keeps room for a request that comes later.
    #[prost(bool, tag = "6")]
    pub is_reservation: bool,
    /// The reservation whose room it may use.
    #[prost(message, optional, tag = "7")]
    pub reservation: Option<QuotaRequestId>,
}

/// Names a claim among those of one Envoy.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct QuotaRequestId {
    /// Its [`QuotaRequest::request`].
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// Its [`QuotaRequest::owner`].
    #[prost(uint64, tag = "2")]
    pub owner: u64,
}

/// A claim's part for one quota.
#[derive(Clone, PartialEq, Message)]
pub struct QuotaCharge {
    /// The quota.
    #[prost(fixed64, tag = "1")]
    pub check: CheckId,
    /// The value of its attribute, or the client's address if that is not trusted. Empty if unknown.
    #[prost(string, tag = "2")]
    pub tenant: String,
    /// In the quota's unit.
    #[prost(uint64, tag = "3")]
    pub cost: u64,
    /// Whether the request waits if this quota stops it.
    #[prost(bool, tag = "4")]
    pub waits: bool,
}

/// A claim's request has ended.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Settlement {
    /// The request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// Whether it was sent to a replica. Otherwise all that it took is given back.
    #[prost(bool, tag = "2")]
    pub has_started: bool,
    /// The tokens that it used, if that is known.
    #[prost(uint64, optional, tag = "3")]
    pub tokens: Option<u64>,
}

/// The answer to a claim.
#[derive(Clone, PartialEq, Message)]
pub struct QuotaResponse {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The request.
    #[prost(uint64, tag = "2")]
    pub request: u64,
    /// The quotas that did not count it. If one of them stops it, it holds nothing of the others.
    #[prost(message, repeated, tag = "3")]
    pub failures: Vec<QuotaFailure>,
    /// It is stopped, but waits for another answer.
    #[prost(bool, tag = "4")]
    pub is_waiting: bool,
}

/// A quota that did not count a request.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct QuotaFailure {
    /// The quota.
    #[prost(fixed64, tag = "1")]
    pub check: CheckId,
    /// Why.
    #[prost(enumeration = "GateReason", tag = "2")]
    pub reason: i32,
    /// When it will have room, if time alone makes that.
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
    /// The requests. Each counts once, however long it waits.
    #[prost(uint64, tag = "3")]
    pub count: u64,
}

/// Why a gate stops a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum GateReason {
    /// The budget is spent.
    GateClosed = 0,
    /// Its tenant is over quota.
    QuotaExhausted = 1,
    /// It is interactive and over quota, and the budget is spent.
    Dropped = 2,
    /// The quota could not be checked.
    Error = 3,
    /// It needs more than the whole quota.
    TooLarge = 4,
}
