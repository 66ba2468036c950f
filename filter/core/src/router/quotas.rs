//! The answers to claims on quotas, and the usage that corrects them.

use super::Router;
use super::gatekeeper::Answer;
use super::pool::Ask;
use crate::link::Clearance;
use crate::refusal::Overload;
use crate::reply::Usage;
use crate::request::RequestId;
use crate::time::Time;

impl Router {
    /// Whether a quota wants to hear of the request's [usage](Self::used).
    pub fn counts_tokens(&self, id: RequestId) -> bool {
        self.pools
            .iter()
            .any(|pool| pool.gatekeeper.counts_tokens(id, &pool.admission.gates))
    }

    /// Says what the end of the request's reply reports. Call it before [`Self::finish`].
    pub fn used(&mut self, id: RequestId, usage: Usage) {
        self.pools
            .iter_mut()
            .for_each(|pool| pool.gatekeeper.used(id, usage));
    }

    pub(super) fn clear(&mut self, index: usize, clearance: &Clearance, now: Time) {
        let id = clearance.request;
        let Some(pool) = self.pools.get_mut(index) else {
            return;
        };
        match pool.gatekeeper.answer(clearance, &pool.admission.gates) {
            None => {}
            Some(Answer::Waiting(shut)) => {
                if let Some(waiter) = pool.waiters.get_mut(id) {
                    waiter.wait.shut = Some(shut.into());
                }
            }
            Some(Answer::Refused(shut)) => {
                self.dismiss(id, index, None);
                self.release_refused(id, index, Overload::Gate(shut).into(), now);
            }
            // It only now comes to the queue, and meets its limits like any other.
            Some(Answer::Cleared) => {
                if let Some(waiter) = self.dismiss(id, index, None) {
                    let entrant = (waiter.request, waiter.routing);
                    let outcome =
                        self.enter(id, index, entrant, Ask::Return, |_, _| waiter.hints, now);
                    self.release(id, outcome, now);
                }
            }
        }
    }

    /// Without a shim, each quota's outage rule answers.
    pub(super) fn clear_unanswered(&mut self, index: usize, now: Time) {
        while let Some(pool) = self.pools.get_mut(index).filter(|_| !self.is_linked)
            && let Some(clearance) = pool.gatekeeper.next_outage(&pool.admission.gates)
        {
            self.clear(index, &clearance, now);
        }
    }
}
