//! Gates say *when* a request may start, whichever replica would take it.

use crate::refusal::Refusal;
use crate::request::Request;
use crate::time::Time;

/// Admission ahead of the choice of a replica. See [`Router::add_gate`](crate::Router::add_gate).
pub trait Gate {
    /// Asked on arrival, and again each time that a waiting request gets another chance.
    fn admit(&mut self, request: &Request, now: Time) -> Verdict;
}

/// A gate's answer.
#[non_exhaustive]
pub enum Verdict {
    /// Go on. The permit lives as long as the request's booking.
    Continue(Permit),
    /// Hold the request and ask again.
    Wait,
    /// Answer it now.
    Refuse(Refusal),
}

/// A share of a gate's budget. Dropping it gives the share back, however the request ends.
#[derive(Default)]
pub struct Permit(Option<Box<dyn FnOnce()>>);

impl Permit {
    /// A permit that calls `release` when it is dropped.
    pub fn new(release: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(release)))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(release) = self.0.take() {
            release();
        }
    }
}
