//! What goes into a placement besides the request, and what comes out if it fails.

use super::hints::RoutingHints;
use crate::model::messages::GateReason;
use crate::model::{GateRefusal, Refusal, Slot, Time, WaitCause};

/// What stays the same while one request is placed.
#[derive(Clone, Copy)]
pub(crate) struct DecisionContext<'a> {
    pub hints: &'a RoutingHints,
    pub trigger: Trigger,
    pub now: Time,
}

/// Why a request is being placed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    Arrival,
    /// The shim has answered its quota request or its indexer lookup.
    ShimAnswered,
    /// It waited for the fleet to be known, and comes to the queue only now.
    FleetKnown,
    /// Its turn has come. The shim, if there is one, names a replica that can take it.
    Grant(Option<Slot>),
    /// It has waited until its deadline, and only late binding holds it.
    Overdue,
    /// It goes wherever Envoy sends it, and the pick is only recorded.
    Observe,
    /// It is not sent at all, and is treated as if it had just arrived or had waited for its turn.
    Explain {
        has_waited: bool,
    },
}

/// Why a request got no booking.
pub(crate) enum PlacementError {
    Wait(Wait),
    Refuse(Refusal),
}

impl From<Wait> for PlacementError {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl From<Refusal> for PlacementError {
    fn from(refusal: Refusal) -> Self {
        Self::Refuse(refusal)
    }
}

/// Why a request must wait, and for which replicas.
#[derive(Clone, Debug)]
pub(crate) struct Wait {
    pub cause: WaitCause,
    pub since: Time,
    /// The longest prefix that any of its replicas has cached.
    pub cached_tokens: u32,
    /// The pool's typical speed, in tokens a second.
    pub prefill_rate: f64,
    /// The one replica that it needs, because of a trusted hint, a stored object or its session.
    pub pin: Option<Slot>,
    /// The only replicas that will do. Empty if any will.
    pub subset: Vec<Slot>,
    /// The gate that holds it.
    pub gate: Option<Box<GateRefusal>>,
    /// Whether that gate has sent it to the back of the queue.
    pub is_deferred: bool,
}

impl Wait {
    /// Whether it waits for its tenant's own quota, and not for the pool.
    pub fn is_for_quota(&self) -> bool {
        let reason = self.gate.as_ref().map(|closed| closed.reason);
        self.cause == WaitCause::Quota || reason.is_some_and(|it| it != GateReason::GateClosed)
    }

    /// A wait that began before any replica was looked at.
    pub fn new(cause: WaitCause, now: Time) -> Self {
        Self {
            cause,
            since: now,
            cached_tokens: 0,
            prefill_rate: 1.0,
            pin: None,
            subset: Vec::new(),
            gate: None,
            is_deferred: false,
        }
    }
}
