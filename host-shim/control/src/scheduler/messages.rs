//! What the scheduler is told, and what it answers.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Turns;
use warmpath_core::RequestId;
use warmpath_core::config::Admission;
use warmpath_core::model::messages::{
    Allowance, ClassLimit, Grant, Membership, QueueDecisions, QueueReport, Readings, Rejection,
    ReplicaLoad,
};
use warmpath_core::model::{CheckId, ClassId, Slot};

/// Names a waiter among those of all filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TicketId {
    /// The driver's name for the filter.
    pub filter: u64,
    /// The filter's name for the request.
    pub request: RequestId,
}

/// Something that bears on the waiters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A filter reported. The loads already hold the bookings that it confirms.
    Report {
        /// Which filter.
        filter: u64,
        /// The replicas whose load changed.
        loads: Vec<ReplicaLoad>,
        /// Its waiters' news.
        queue: QueueReport,
    },
    /// A filter's stream ended. It sends its tickets again if it returns.
    FilterGone(u64),
    /// The replicas changed.
    Membership(Membership),
    /// The engines have reported their load.
    Readings(Readings),
    /// The settings changed.
    Configured(Admission),
    /// The meters were read.
    Allowances(BTreeMap<CheckId, Allowance>),
    /// The proxies that it takes turns with changed.
    Turns(Option<Turns>),
    /// [`next_deadline`](super::Scheduler::next_deadline) has come.
    Timer,
}

/// What the driver must tell a filter.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The request may start.
    Grant {
        /// The request.
        ticket: TicketId,
        /// A replica that has room for it.
        slot: Slot,
        /// The class in which it waited.
        class: ClassId,
        /// The time since it first arrived.
        waited: Duration,
    },
    /// The request may not wait.
    Reject {
        /// The request.
        ticket: TicketId,
        /// The class that it would have waited in.
        class: ClassId,
        /// The limit that it met, or `None` if it declined to wait.
        limit: Option<ClassLimit>,
    },
}

impl Action {
    /// The waiter that it is about.
    pub fn ticket(&self) -> TicketId {
        let (Self::Grant { ticket, .. } | Self::Reject { ticket, .. }) = self;
        *ticket
    }

    /// Adds it to the message for that waiter's filter.
    pub fn add_to(self, verdicts: &mut QueueDecisions) {
        let request = self.ticket().request;
        match self {
            Self::Grant { slot, .. } => verdicts.grants.push(Grant {
                request,
                slot: slot.into(),
            }),
            Self::Reject { limit, .. } => verdicts.rejections.push(Rejection { request, limit }),
        }
    }
}
