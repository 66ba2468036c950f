//! Requests that wait to hear from a remote indexer. Without a shim they go on as misses.

use std::collections::BTreeSet;

use super::Router;
use crate::model::messages::{Lookup, Matches};
use crate::model::{Request, RequestId, Time};

#[derive(Default)]
pub(super) struct Lookups {
    unsent: Vec<Lookup>,
    unanswered: BTreeSet<RequestId>,
}

impl Lookups {
    pub fn lodge(&mut self, id: RequestId, request: &mut Request) {
        let (model, body) = (
            request.model.clone(),
            request.body.take().unwrap_or_default(),
        );
        self.unsent.push(Lookup {
            request: id,
            model,
            body,
        });
        self.unanswered.insert(id);
    }

    pub fn has_news(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_report(&mut self) -> Vec<Lookup> {
        std::mem::take(&mut self.unsent)
    }
}

impl Router {
    /// Whether a request must bring its [body](Request::body).
    pub fn needs_bodies(&self) -> bool {
        self.pools.iter().any(|pool| pool.has_indexer())
    }

    pub(super) fn matched(&mut self, index: usize, matches: Matches, now: Time) {
        let id = matches.request;
        if let Some(pool) = self.pools.get_mut(index)
            && pool.lookups.unanswered.remove(&id)
            && let Some(waiter) = pool.waiters.get_mut(id)
        {
            waiter.request.matches = Some(matches.into());
            self.reenter(id, index, now);
        }
    }

    /// What was asked on an earlier stream gets no answer. The rest goes out on the new one.
    pub(super) fn restart_lookups(&mut self, index: usize, now: Time) {
        let Some(pool) = self.pools.get(index) else {
            return;
        };
        let mut lost = pool.lookups.unanswered.clone();
        for lookup in &pool.lookups.unsent {
            lost.remove(&lookup.request);
        }
        self.miss(index, lost, now);
    }

    /// No shim will answer.
    pub(super) fn miss_lookups(&mut self, index: usize, now: Time) {
        let Some(pool) = self.pools.get_mut(index) else {
            return;
        };
        pool.lookups.unsent.clear();
        let lost = pool.lookups.unanswered.clone();
        self.miss(index, lost, now);
    }

    fn miss(&mut self, index: usize, requests: BTreeSet<RequestId>, now: Time) {
        for request in requests {
            self.matched(
                index,
                Matches {
                    request,
                    ..Matches::default()
                },
                now,
            );
        }
    }
}
