//! The candidates for one request: which replicas are weighed, and how each stands.

use super::{Ask, Pool};
use crate::config::ReplicaUrl;
use crate::fleet::Slot;
use crate::hints;
use crate::index::Path;
use crate::link::{Member, Nearness};
use crate::policy::Candidate;
use crate::request::Request;
use crate::router::adapters::Placements;
use crate::router::shortlist::WEIGH_ALL;
use crate::store::Store;
use crate::time::Time;

/// What limits a request to some of its model's replicas.
pub(super) struct Scope {
    pub pin: Option<Slot>,
    pub subset: Option<Vec<Slot>>,
    /// The replica of its grant, which must be among the candidates.
    granted: Option<Slot>,
}

impl Pool {
    pub(super) fn scope(&self, request: &Request, routing: &hints::Routing, ask: Ask) -> Scope {
        let serving = self
            .fleet
            .serving(request.model.as_deref())
            .unwrap_or_default();
        let subset = request
            .subset
            .as_ref()
            .map(|subset| self.fleet.within(serving, subset));
        let pin = routing.replica.as_ref().and_then(|named| {
            let url = named.parse().map(|url: ReplicaUrl| url.to_string());
            let is_named =
                |member: &Member| member.name == *named || url.as_ref() == Ok(&member.url);
            let mut allowed = subset.as_deref().unwrap_or(serving).iter().copied();
            allowed.find(|slot| self.fleet.member(*slot).is_some_and(is_named))
        });
        let granted = if let Ask::Grant { slot } = ask {
            slot
        } else {
            None
        };
        Scope {
            pin,
            subset,
            granted,
        }
    }

    /// The candidates as shared data has them now, or `None` for an unknown model.
    pub(super) fn survey(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        scope: &Scope,
        now: Time,
    ) -> Option<Vec<Candidate>> {
        let serving = self.fleet.serving(request.model.as_deref())?;
        let allowed = match scope {
            Scope {
                pin: Some(slot), ..
            } => std::slice::from_ref(slot),
            Scope { subset, .. } => subset.as_deref().unwrap_or(serving),
        };
        let slots = if allowed.len() <= WEIGH_ALL {
            allowed.to_vec()
        } else {
            let (fleet, ledger, trusts_shim) = (&self.fleet, &self.ledger, self.trusts_shim);
            let cached = &mut self.cached;
            cached.clear();
            cached.resize(fleet.slots(), 0);
            path.cached_tokens(request, |slot| ledger.horizon(slot), cached);
            let has =
                |slot, quality: &dyn Fn(&Member) -> bool| fleet.member(slot).is_some_and(quality);
            let is_promising = |slot| {
                !request.tried.contains(&slot)
                    && has(slot, &|member| member.reachable || !trusts_shim)
            };
            let mut draw = |favourites: &[&dyn Fn(Slot) -> bool]| {
                self.shortlist
                    .draw(allowed, cached, scope.granted, is_promising, favourites)
            };
            let is_at = |nearness| move |slot| has(slot, &|member| member.nearness() == nearness);
            match request.adapter {
                Some(adapter) => {
                    let sent_to = Placements::read(store, &self.name, now).slots_of(adapter);
                    let reports = |slot| {
                        fleet
                            .adapters(slot)
                            .is_some_and(|its| its.loaded.contains(&adapter))
                    };
                    draw(&[&|slot| sent_to.contains(&slot.into()) || reports(slot)])
                }
                None if fleet.has_near_members() => {
                    draw(&[&is_at(Nearness::Node), &is_at(Nearness::Zone)])
                }
                None => draw(&[]),
            }
        };
        Some(self.candidates(store, request, path, &slots, now))
    }

    pub(super) fn candidates(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        slots: &[Slot],
        now: Time,
    ) -> Vec<Candidate> {
        let Self {
            fleet,
            ledger,
            cached,
            ..
        } = self;
        ledger.refresh(store, slots);
        cached.clear();
        cached.resize(fleet.slots(), 0);
        path.cached_tokens(request, |slot| ledger.horizon(slot), cached);
        let placements = request
            .adapter
            .map(|adapter| (adapter, Placements::read(store, &self.name, now)));

        let members = slots.iter().filter_map(|slot| fleet.member(*slot));
        let candidates = members.map(|member| {
            let mut candidate = ledger.candidate(member, now);
            let slot = candidate.id.slot;
            let foreign = fleet.foreign_load(slot);
            candidate.cached_tokens = cached.get(usize::from(slot)).copied().unwrap_or(0);
            candidate.requests = candidate.requests.saturating_add(foreign.requests);
            candidate.pinned_tokens = candidate
                .pinned_tokens
                .saturating_add(foreign.pinned_tokens);
            // Engines do not say how long their waiting prompts are; take them to be like this one.
            candidate.backlog_tokens += f64::from(foreign.waiting) * f64::from(request.tokens);
            candidate.reachable |= !self.trusts_shim;
            candidate.coldness = fleet.coldness(slot);
            if let Some((adapter, placements)) = &placements {
                placements.describe(&mut candidate, *adapter, fleet.adapters(slot), now);
            }
            candidate
        });
        candidates.collect()
    }
}
