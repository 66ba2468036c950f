//! The messages about waiting requests. Filters send tickets, and the scheduler answers with grants
//! or rejections. No message holds any part of a prompt.

use std::collections::BTreeMap;

use prost::Message;

use super::{Debit, RoomRequest};
use crate::model::ids::CheckId;
use crate::model::time::Time;

/// What happened to a filter's waiting requests since its last report.
#[derive(Clone, PartialEq, Message)]
pub struct QueueReport {
    /// New waiters, in order of arrival.
    #[prost(message, repeated, tag = "1")]
    pub tickets: Vec<Ticket>,
    /// Requests that no longer wait: booked, refused, or cancelled by their clients.
    #[prost(uint64, repeated, tag = "2")]
    pub ended: Vec<u64>,
    /// Requests whose grant found no room. They keep their places.
    #[prost(uint64, repeated, tag = "3")]
    pub returned: Vec<u64>,
    /// By check, the filter's total use of the gates' allowances.
    #[prost(btree_map = "fixed64, message", tag = "4")]
    pub debits: BTreeMap<CheckId, Debit>,
}

/// A waiting request, as it was when it arrived.
#[derive(Clone, PartialEq, Message)]
pub struct Ticket {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The model that the request names.
    #[prost(string, optional, tag = "2")]
    pub model: Option<String>,
    /// The class or family that a trusted hint names.
    #[prost(string, optional, tag = "3")]
    pub class_hint: Option<String>,
    /// The prompt's length, in tokens.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// The longest prefix that any eligible replica has cached, in tokens.
    #[prost(uint32, tag = "5")]
    pub cached_tokens: u32,
    /// The hash of the tenant's name.
    #[prost(fixed64, tag = "6")]
    pub tenant: u64,
    /// Moves the request forward in its class's order.
    #[prost(sint32, tag = "7")]
    pub priority: i32,
    /// Puts the request ahead of all in its class that have a lower strict priority.
    #[prost(sint64, tag = "8")]
    pub strict_priority: i64,
    /// When the request first arrived, on Envoy's clock.
    #[prost(fixed64, tag = "9")]
    pub arrived_nanos: u64,
    /// In the order `eta`, the request counts as having arrived this much later.
    #[prost(uint64, tag = "10")]
    pub handicap_micros: u64,
    /// The replica that the request waits for, if it waits for a particular one.
    #[prost(uint32, optional, tag = "11")]
    pub slot: Option<u32>,
    /// How long the request waits for `slot` before any replica will do. Zero means for ever.
    #[prost(uint64, tag = "12")]
    pub patience_micros: u64,
    /// Whether the request has already passed the queue limits.
    #[prost(bool, tag = "13")]
    pub is_admitted: bool,
    /// Whether the request must be granted at once or rejected.
    #[prost(bool, tag = "14")]
    pub declines_to_wait: bool,
    /// The only slots that may serve the request, sorted. Empty if any may.
    #[prost(uint32, repeated, tag = "15")]
    pub subset: Vec<u32>,
    /// Whether the request has yet to pass the budgets of its pool and class.
    #[prost(bool, tag = "16")]
    pub is_gated: bool,
    /// Set if the request is parked until a replica's cache has room for it.
    #[prost(message, optional, boxed, tag = "17")]
    pub room: Option<Box<RoomRequest>>,
    /// When the request is due in the order `edf`, if it says so itself.
    #[prost(fixed64, optional, tag = "20")]
    pub due_nanos: Option<u64>,
    /// Whether the request is batch work.
    #[prost(bool, tag = "21")]
    pub is_batch: bool,
    /// The tenant's weight among other tenants. 0 counts as 1.
    #[prost(uint32, tag = "22")]
    pub share: u32,
}

impl Ticket {
    /// The tokens that a replica must prefill.
    pub fn uncached_tokens(&self) -> u32 {
        self.tokens.saturating_sub(self.cached_tokens)
    }

    /// When the request first arrived.
    pub fn arrived(&self) -> Time {
        Time::from_nanos(self.arrived_nanos)
    }
}

/// The scheduler's answers to one filter's tickets in one pool.
#[derive(Clone, PartialEq, Message)]
pub struct QueueDecisions {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// The requests that may start, in order.
    #[prost(message, repeated, tag = "2")]
    pub grants: Vec<Grant>,
    /// Requests that may not wait.
    #[prost(message, repeated, tag = "3")]
    pub rejections: Vec<Rejection>,
    /// The running batch requests that must make room for interactive ones.
    #[prost(uint64, repeated, tag = "4")]
    pub evictions: Vec<u64>,
}

/// Lets a waiting request start. The filter answers by ending the ticket or returning it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Grant {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// A replica that can take the request. The policy may pick another, unless the request was parked or is batch work.
    #[prost(uint32, tag = "2")]
    pub slot: u32,
    /// When the scheduler should have given it, from which the filter learns how late grants come.
    #[prost(uint64, optional, tag = "3")]
    pub due_nanos: Option<u64>,
}

/// A request that may not wait. If no reason is given, it declined to.
#[derive(Clone, PartialEq, Message)]
pub struct Rejection {
    /// The request's id in its filter.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The class's limit, if one was reached.
    #[prost(message, optional, tag = "2")]
    pub limit: Option<ClassLimit>,
    /// When to try again, if no cache would have room before the request's deadline.
    #[prost(uint64, optional, tag = "3")]
    pub retry_after_seconds: Option<u64>,
}

/// A policy class's queue limit that a request found reached.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct ClassLimit {
    /// The class's name.
    #[prost(string, tag = "1")]
    pub class: String,
    /// What is limited, as `details.limit_kind` has it.
    #[prost(string, tag = "2")]
    pub kind: String,
    /// The refusal's code.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// How much was waiting.
    #[prost(uint64, tag = "4")]
    pub current: u64,
    /// How much may wait.
    #[prost(uint64, tag = "5")]
    pub limit: u64,
}
