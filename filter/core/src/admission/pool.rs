//! One pool as one worker sees it: its replicas, its gates and its queue.

use std::rc::Rc;
use std::time::Duration;

use super::gates::{GateState, Pass};
use super::queue::Queue;
use crate::config::PoolConfig;
use crate::model::messages::{GateReason, Member};
use crate::model::{
    GateRefusal, Overload, Refusal, Request, RequestId, Rng, Slot, Time, WaitCause, WorkerId,
};
use crate::placement::balancer::Balancer;
use crate::placement::booking::Legs;
use crate::placement::context::{DecisionContext, PlacementError, Wait};
use crate::placement::planner::Planner;
use crate::shared::leases::LeaseTable;
use crate::shared::ledger::Booking;
use crate::shared::store::Store;

pub(crate) struct Pool {
    pub balancer: Balancer,
    pub gates: GateState,
    pub queue: Queue,
    /// How many reservations this worker holds in the pool.
    pub reservations: u32,
}

impl Pool {
    pub fn new(config: &PoolConfig, store: Rc<dyn Store>, worker: WorkerId) -> Self {
        Self {
            balancer: Balancer::new(config, store, worker),
            gates: GateState::new(&config.name, worker),
            queue: Queue::new(&config.name, worker),
            reservations: 0,
        }
    }

    pub fn config(&self) -> &PoolConfig {
        &self.balancer.config
    }

    /// Collects candidates, passes the gates, picks replicas and books them.
    pub fn place(
        &mut self,
        id: RequestId,
        request: &mut Request,
        pass: &mut Option<Box<Pass>>,
        context: DecisionContext<'_>,
        rng: &mut Rng,
    ) -> Result<Legs<Booking>, PlacementError> {
        let planner = Planner::new(&mut self.balancer, &self.queue.depth, request, context)?;
        let admission = &planner.balancer.config.admission;
        let class = (context.hints).classify(planner.request, planner.cached_tokens, admission);
        planner.request.class = Some(class);
        self.gates.admit(id, pass, &planner)?;
        planner.book(rng)
    }

    /// Gives an overload the pool's status and a `Retry-After`, unless its true cause is an outage.
    pub fn complete_refusal(
        &self,
        refusal: Refusal,
        request: &Request,
        wait: Option<&Wait>,
        now: Time,
    ) -> Refusal {
        let Refusal::Overloaded {
            cause, mut status, ..
        } = refusal
        else {
            return refusal;
        };
        let gate = match &cause {
            Overload::Gate(closed) => Some(closed),
            _ => None,
        };
        // A quota is the client's own, whatever state the pool is in.
        if gate.is_none_or(|closed| closed.reason == GateReason::GateClosed)
            && let Some(outage) = self.outage(request, wait)
        {
            return outage;
        }
        if !gate.is_some_and(GateRefusal::is_final) {
            status = self.config().admission.refusal_status;
        }
        // Codex retries a 5xx, but not a 429.
        if status == 429 && wait.is_some_and(|wait| wait.cause == WaitCause::CacheFull) {
            status = 503;
        }
        let room_in = match cause {
            Overload::CacheFull { retry_after } => Some(retry_after),
            _ => gate.and_then(|closed| closed.room_in),
        };
        let retry_after = match room_in {
            Some(delay) => Duration::from_secs(delay.as_secs_f64().ceil().max(1.0) as u64),
            None => self.queue.depth.time_to_clear(&*self.balancer.store, now),
        };
        Refusal::Overloaded {
            cause,
            status,
            retry_after,
        }
    }

    /// Why no replica could serve `request` even if all were idle. The queue fills up in an outage
    /// as in an overload, but then the client should go elsewhere, and not just slow down.
    pub fn outage(&self, request: &Request, wait: Option<&Wait>) -> Option<Refusal> {
        let Balancer {
            fleet, trusts_shim, ..
        } = &self.balancer;
        if fleet.membership().is_none() {
            return Some(Refusal::FleetUnknown);
        }
        let any_is_up = |slots: &[Slot], can_do_it: fn(&Member) -> bool| {
            let mut members = slots.iter().filter_map(|slot| fleet.member(*slot));
            members.any(|member| can_do_it(member) && (member.reachable || !trusts_shim))
        };
        let awaited_is_up = |wait: &Wait| match (wait.pin, &*wait.subset) {
            // Its buckets have no engine.
            _ if wait.cause == WaitCause::Empty && self.balancer.is_divided() => false,
            (Some(pin), _) => any_is_up(&[pin], |_| true),
            (None, subset) => subset.is_empty() || any_is_up(subset, |_| true),
        };
        let model = request.model.as_deref();
        let needs_prefiller = request.may_split() && fleet.bootstraps(model);
        let can_serve = any_is_up(fleet.slots(model), Member::decodes)
            && (!needs_prefiller || any_is_up(fleet.slots(model), |member| member.prefills))
            && wait.is_none_or(awaited_is_up);
        (!can_serve).then_some(Refusal::NoReplica)
    }

    /// Why a request that could fall back should do so at once, and not begin to `wait`.
    pub fn reason_not_to_wait(&self, request: &Request, wait: &Wait) -> Option<Refusal> {
        let is_too_slow = |deadline: Time| {
            let queue = (self.queue.depth).seconds_to_clear(&*self.balancer.store, wait.since);
            matches!(wait.cause, WaitCause::Full | WaitCause::Busy)
                && queue >= deadline.seconds_since(wait.since)
        };
        let deadline = request.fallback.filter(|_| !wait.is_for_quota())?.deadline;
        let too_slow = deadline.is_some_and(is_too_slow);
        (self.outage(request, Some(wait))).or(too_slow.then(|| Overload::Expired.into()))
    }

    /// Drops what dead workers have left in shared data, and restores this worker's shares.
    pub fn audit(&mut self, leases: &LeaseTable) {
        let store = &*self.balancer.store;
        self.balancer.ledger.audit(store, leases);
        self.queue.depth.audit(store, leases);
        self.queue.batch_depth.audit(store, leases);
        self.gates.debits.audit(store, leases);
    }

    pub fn has_report(&self) -> bool {
        !self.balancer.report.is_empty()
            || self.balancer.ledger.has_changes()
            || self.queue.has_report()
            || self.gates.has_report()
    }
}
