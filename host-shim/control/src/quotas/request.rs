//! The state of one request that uses quotas.

use std::sync::Arc;

use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::Unit;
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{QuotaFailure, QuotaResponse, RateLimits, Settlement};

use super::debit::Debit;

/// Numbers requests in order of arrival.
pub type Id = u64;

#[derive(Debug)]
pub struct Request {
    pub id: Id,
    pub stream: u64,
    pub pool: Arc<PoolConfig>,
    /// The filter's name for the request.
    pub request: u64,
    /// The id of its entries, if it is a reservation.
    pub reservation: Option<String>,
    pub debits: Vec<Debit>,
    /// Names the line of the requests with the same accounts.
    pub line: String,
    pub phase: Phase,
    /// The request takes no step until these have ended, or it could not know what to give back.
    pub open_calls: usize,
    /// Whether it is time to ask again, or to renew the leases.
    pub is_due: bool,
    pub timer: Option<Time>,
    /// The quota that the filter was last told the request waits for.
    pub waits_for: Option<CheckId>,
    /// Set when the request has ended. There is no settlement if its filter is gone.
    pub end: Option<Option<Settlement>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The request waits for its turn in the line, or for room.
    Waiting,
    /// The request takes its debits in order. So many have been asked for.
    Taking(usize),
    /// A quota has stopped the request, which gives back what it took of the others.
    Stopped {
        failure: QuotaFailure,
        waits: bool,
    },
    /// The request runs, renews its leases and is charged for its progress.
    Holding,
    Closed,
}

impl Request {
    /// A response for the request's filter, with that filter's stream.
    pub fn response(&self, failures: Vec<QuotaFailure>, is_waiting: bool) -> (u64, QuotaResponse) {
        let least = |is_wanted: fn(Unit) -> bool| {
            let debits = self.debits.iter().filter(|it| is_wanted(it.quota.unit));
            debits
                .filter_map(|it| it.balance)
                .min_by_key(|it| it.remaining)
        };
        let limits = RateLimits {
            requests: least(|unit| unit == Unit::Requests),
            tokens: least(|unit| matches!(unit, Unit::Tokens { .. })),
        };
        let response = QuotaResponse {
            rate_limits: (limits != RateLimits::default()).then(|| limits.into()),
            pool: self.pool.name.clone(),
            request: self.request,
            failures,
            is_waiting,
        };
        (self.stream, response)
    }
}
