//! The slow path's messages: tickets go up, verdicts come down. None holds any of a prompt.

use std::collections::BTreeMap;

use prost::Message;

use super::Debit;
use crate::model::ids::CheckId;
use crate::model::time::Time;

/// What became of a filter's waiters since its last report.
#[derive(Clone, PartialEq, Message)]
pub struct QueueReport {
    /// New waiters, in order of arrival.
    #[prost(message, repeated, tag = "1")]
    pub tickets: Vec<Ticket>,
    /// Requests that no longer wait: booked, refused or left by their clients.
    #[prost(uint64, repeated, tag = "2")]
    pub ended: Vec<u64>,
    /// Requests whose grant found no room. They keep their places.
    #[prost(uint64, repeated, tag = "3")]
    pub returned: Vec<u64>,
    /// All that the filter has taken of the gates' allowances, by check.
    #[prost(btree_map = "fixed64, message", tag = "4")]
    pub debits: BTreeMap<CheckId, Debit>,
}

/// A waiter, as it was when it arrived.
#[derive(Clone, PartialEq, Message)]
pub struct Ticket {
    /// The filter's name for the request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The model that it names.
    #[prost(string, optional, tag = "2")]
    pub model: Option<String>,
    /// The class or family that a trusted hint names.
    #[prost(string, optional, tag = "3")]
    pub class_hint: Option<String>,
    /// The prompt's length.
    #[prost(uint32, tag = "4")]
    pub tokens: u32,
    /// The most that any of its replicas holds of that.
    #[prost(uint32, tag = "5")]
    pub cached_tokens: u32,
    /// The hash of its tenant's name.
    #[prost(fixed64, tag = "6")]
    pub tenant: u64,
    /// Moves it forward within its class's order.
    #[prost(sint32, tag = "7")]
    pub priority: i32,
    /// Puts it ahead of all in its class that have less.
    #[prost(sint64, tag = "8")]
    pub strict_priority: i64,
    /// Its first arrival, on Envoy's clock.
    #[prost(fixed64, tag = "9")]
    pub arrived_nanos: u64,
    /// How much later than its arrival it counts where the shortest go first.
    #[prost(uint64, tag = "10")]
    pub handicap_micros: u64,
    /// The one replica that it waits for.
    #[prost(uint32, optional, tag = "11")]
    pub slot: Option<u32>,
    /// How long it waits for that replica before any will do. Zero pins it for good.
    #[prost(uint64, tag = "12")]
    pub patience_micros: u64,
    /// It has passed the queue limits before.
    #[prost(bool, tag = "13")]
    pub is_admitted: bool,
    /// It wants a grant at once, or a rejection.
    #[prost(bool, tag = "14")]
    pub declines_to_wait: bool,
    /// The only slots that will do, in order. Empty if any will.
    #[prost(uint32, repeated, tag = "15")]
    pub subset: Vec<u32>,
    /// It has yet to pass the budgets of its pool and class.
    #[prost(bool, tag = "16")]
    pub is_gated: bool,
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

/// The waits of one filter and pool that are over.
#[derive(Clone, PartialEq, Message)]
pub struct QueueDecisions {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// In the order in which they should start.
    #[prost(message, repeated, tag = "2")]
    pub grants: Vec<Grant>,
    /// Requests that may not wait.
    #[prost(message, repeated, tag = "3")]
    pub rejections: Vec<Rejection>,
}

/// A request's turn. The filter answers by ending its ticket or returning it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Grant {
    /// The request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// A replica that has room for it. The policy may pick another.
    #[prost(uint32, tag = "2")]
    pub slot: u32,
}

/// A request that may not wait.
#[derive(Clone, PartialEq, Message)]
pub struct Rejection {
    /// The request.
    #[prost(uint64, tag = "1")]
    pub request: u64,
    /// The limit that it met, or `None` if it declined to wait.
    #[prost(message, optional, tag = "2")]
    pub limit: Option<ClassLimit>,
}

/// A policy class's limit, and its use when a request met it.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct ClassLimit {
    /// The class's name.
    #[prost(string, tag = "1")]
    pub class: String,
    /// What is limited, as `details.limit_kind` has it.
    #[prost(string, tag = "2")]
    pub kind: String,
    /// The same, as a refusal's code.
    #[prost(string, tag = "3")]
    pub reason: String,
    /// How much waits.
    #[prost(uint64, tag = "4")]
    pub current: u64,
    /// How much may.
    #[prost(uint64, tag = "5")]
    pub limit: u64,
}
