//! Tells a pool that is overloaded from one that has nothing to serve a request with.
//!
//! A queue fills up in both, but the client of the first should slow down, and that of the second
//! should go elsewhere.

use super::pool::Pool;
use super::waiters::Wait;
use crate::model::messages::{GateReason, Member};
use crate::model::{Overload, Refusal, Request, WaitCause};

/// Whether `refusal` says that the pool has too much work.
pub(super) fn blames_load(refusal: &Refusal) -> bool {
    match refusal {
        // A quota is the client's own, whatever the pool's state.
        Refusal::Overloaded {
            cause: Overload::Gate(shut),
            ..
        } => shut.reason == GateReason::GateClosed,
        refusal => matches!(refusal, Refusal::Overloaded { .. }),
    }
}

impl Pool {
    /// Why no replica could serve `request`, even if all were idle.
    pub(super) fn outage(&self, request: &Request, wait: Option<&Wait>) -> Option<Refusal> {
        if self.fleet.membership().is_none() {
            return Some(Refusal::FleetUnknown);
        }
        let model = request.model.as_deref();
        let is_up = |slots: &[_], does_the_work: fn(&Member) -> bool| {
            let mut members = slots.iter().filter_map(|slot| self.fleet.member(*slot));
            members.any(|member| does_the_work(member) && (member.reachable || !self.trusts_shim))
        };
        let serving = self.fleet.slots(model);
        let needs_prefill = request.may_split() && self.fleet.bootstraps(model);
        let has_its_own = |wait: &Wait| match (wait.pin, &*wait.subset) {
            // Its buckets have no engine. Every change of membership has that decided anew.
            _ if wait.cause == WaitCause::Empty && self.is_divided() => false,
            (Some(pin), _) => is_up(&[pin], |_| true),
            (None, subset) => subset.is_empty() || is_up(subset, |_| true),
        };
        let can_serve = is_up(serving, Member::decodes)
            && (!needs_prefill || is_up(serving, |member| member.prefills))
            && wait.is_none_or(has_its_own);
        (!can_serve).then_some(Refusal::NoReplica)
    }
}
