//! The answers to claims on quotas.

use super::gatekeeper::Answer;
use super::{Outcome, Router};
use crate::model::messages::QuotaResponse;
use crate::model::{End, Overload, Time};

impl Router {
    pub(super) fn clear(&mut self, index: usize, clearance: &QuotaResponse, now: Time) {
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
            Some(Answer::Refused(shut)) if pool.gatekeeper.holds_reserved(id) => {
                let booked = self.booked.get(&id).map(|booked| booked.request.clone());
                let request = booked.unwrap_or_default();
                let refusal =
                    self.refuse_in(index, Overload::Gate(shut).into(), (&request, None), now);
                self.unbook(id, End::Declined, now);
                self.release(id, refusal, now);
            }
            Some(Answer::Refused(shut)) => {
                self.turn_away(id, index, Some(Overload::Gate(shut).into()), now);
            }
            Some(Answer::Cleared) => self.reenter(id, index, now),
            Some(Answer::Reserved(forward)) => self.release(id, Outcome::Forward(forward), now),
        }
        self.end_spent_reservations(index);
    }

    /// Without a shim, each quota's outage rule answers.
    pub(super) fn clear_unanswered(&mut self, index: usize, now: Time) {
        while let Some(pool) = self.pools.get_mut(index).filter(|_| !self.is_linked)
            && let Some(clearance) = pool.gatekeeper.next_outage(&pool.admission.gates)
        {
            self.clear(index, &clearance, now);
        }
        self.end_spent_reservations(index);
    }

    fn end_spent_reservations(&mut self, index: usize) {
        if let Some(pool) = self.pools.get_mut(index) {
            self.mail.append(&mut pool.gatekeeper.spent_reservations);
        }
    }
}
