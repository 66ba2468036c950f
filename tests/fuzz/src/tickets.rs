//! Watches the link, to check that the scheduler decides only on tickets that await a decision.

use std::collections::BTreeMap;

use warmpath_control::StreamId;
use warmpath_core::RequestId;
use warmpath_core::model::messages::{Report, ToFilterKind};
use warmpath_rig::Tap;

use crate::setup::POOL;

/// The tickets that the scheduler holds, and whether each has been granted.
#[derive(Default)]
pub struct Tickets(BTreeMap<(StreamId, RequestId), bool>);

impl Tickets {
    pub fn open_grants(&self) -> usize {
        self.0.values().filter(|is_granted| **is_granted).count()
    }
}

impl Tap for Tickets {
    fn on_report(&mut self, stream: StreamId, report: &mut Report) {
        let Some(pool) = report.pools.get(POOL) else {
            return;
        };
        for request in &pool.queue.returned {
            let ticket = self.0.entry((stream, *request));
            ticket.and_modify(|is_granted| *is_granted = false);
        }
        for request in &pool.queue.ended {
            self.0.remove(&(stream, *request));
        }
        for ticket in &pool.queue.tickets {
            self.0.insert((stream, ticket.request), false);
        }
    }

    fn on_message(&mut self, stream: StreamId, message: &ToFilterKind) {
        let ToFilterKind::QueueDecisions(decisions) = message else {
            return;
        };
        for grant in &decisions.grants {
            let was_granted = self.0.insert((stream, grant.request), true);
            assert_eq!(was_granted, Some(false), "no ticket awaits {grant:?}");
        }
        for rejection in &decisions.rejections {
            let was_granted = self.0.remove(&(stream, rejection.request));
            assert_eq!(was_granted, Some(false), "no ticket awaits {rejection:?}");
        }
    }

    fn on_disconnect(&mut self, stream: StreamId) {
        self.0.retain(|(owner, _), _| *owner != stream);
    }
}
