//! The waiting room of one pool: whatever the cause of a wait, it ends in order or at its deadline.

use std::collections::VecDeque;

use crate::request::RequestId;
use crate::time::Time;

/// Something that bears on the waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// A request cannot start yet.
    Arrived { id: RequestId, deadline: Time },
    /// A waiter started, was refused or lost its client.
    Left(RequestId),
    /// Time passed or the fleet changed, so a wait may be over.
    Changed,
}

/// What the driver must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Decide again.
    Offer(RequestId),
    /// Refuse it: its deadline has passed.
    Expire(RequestId),
}

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    /// In order of arrival.
    waiters: VecDeque<(RequestId, Time)>,
}

impl Scheduler {
    pub fn handle(&mut self, now: Time, event: Event, actions: &mut Vec<Action>) {
        match event {
            Event::Arrived { id, deadline } => self.waiters.push_back((id, deadline)),
            Event::Left(id) => {
                if let Some(place) = self.waiters.iter().position(|(waiter, _)| *waiter == id) {
                    self.waiters.remove(place);
                }
            }
            Event::Changed => actions.extend(self.waiters.iter().map(|&(id, deadline)| {
                if deadline <= now {
                    Action::Expire(id)
                } else {
                    Action::Offer(id)
                }
            })),
        }
    }
}
