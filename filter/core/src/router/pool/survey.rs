//! The candidates for one request: which replicas are weighed, and how each stands.

use std::borrow::Cow;

use super::adapters::Sendings;
use super::plan::{Crew, Inquiry};
use super::shortlist::WEIGH_ALL;
use super::{Ask, Pool};
use crate::config::ReplicaUrl;
use crate::model::messages::{Member, Nearness};
use crate::model::{ReplicaId, Request, Slot, Stage, Time};
use crate::placement::hints;
use crate::policy::Candidate;
use crate::shared::index::Path;
use crate::shared::store::Store;

/// What limits a request to some of its model's replicas.
pub(super) struct Scope {
    pub pin: Option<Slot>,
    pub subset: Option<Vec<Slot>>,
    /// The replica of its grant, which must be among the candidates.
    granted: Option<Slot>,
}

impl Pool {
    pub(super) fn scope(
        &self,
        store: &dyn Store,
        request: &Request,
        routing: &hints::Routing,
        ask: Ask,
        now: Time,
    ) -> Scope {
        let serving = self.fleet.slots(request.model.as_deref());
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
        let holder = request
            .response
            .and_then(|response| self.holder_of(store, response, now));
        let pin = pin.or(holder.filter(|slot| subset.as_deref().unwrap_or(serving).contains(slot)));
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

    /// The replicas of a crew that may take the request, in order of slot.
    pub(super) fn allowed<'a>(
        &'a self,
        request: &Request,
        scope: &'a Scope,
        crew: &Crew,
    ) -> Cow<'a, [Slot]> {
        let is_prefill = |slot: &Slot| {
            self.fleet
                .member(*slot)
                .is_some_and(|member| !member.decodes())
        };
        // A pin or a subset says who answers. It leaves the prefill free.
        let slots = match (&scope.pin, &scope.subset) {
            (Some(pin), _) if (crew.group.stage == Stage::Prefill) == is_prefill(pin) => {
                std::slice::from_ref(pin)
            }
            (_, Some(subset)) if crew.group.stage != Stage::Prefill => subset,
            _ => self.fleet.slots(request.model.as_deref()),
        };
        if !self.is_divided() {
            return slots.into();
        }
        let bootstraps =
            crew.group.stage != Stage::Plain && self.fleet.bootstraps(request.model.as_deref());
        let belongs = |member: &Member| crew.group.has(member) && member.bootstraps == bootstraps;
        slots
            .iter()
            .copied()
            .filter(|slot| self.fleet.member(*slot).is_some_and(belongs))
            .collect()
    }

    /// A crew's candidates as shared data has them now.
    pub(super) fn survey(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &Request,
        crew: usize,
        bound: Option<ReplicaId>,
    ) -> Vec<Candidate> {
        let slots = self.shortlist(inquiry, request, crew, bound);
        let mut candidates =
            self.candidates(inquiry.store, request, inquiry.path, &slots, inquiry.now);
        let Some(Crew { group, policy, .. }) = self.crews.get(crew) else {
            return candidates;
        };
        let source = policy.indexer().map(|indexer| {
            request
                .matches
                .as_ref()
                .and_then(|all| all.sources.get(&indexer.id()))
        });
        for candidate in &mut candidates {
            candidate.is_capped = group
                .caps
                .is_reached(candidate.report.as_ref(), candidate.in_flight);
            if let Some(source) = source {
                let matched =
                    source.and_then(|source| source.tokens.get(&candidate.id.slot.into()));
                (candidate.host_tokens, candidate.disk_tokens) = (0, 0);
                candidate.cached_tokens = matched.copied().unwrap_or(0);
            }
        }
        candidates
    }

    fn shortlist(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &Request,
        crew: usize,
        bound: Option<ReplicaId>,
    ) -> Vec<Slot> {
        let Inquiry {
            store,
            path,
            scope,
            now,
            ..
        } = *inquiry;
        let Some(crew) = self.crews.get(crew) else {
            return Vec::new();
        };
        let allowed = &*self.allowed(request, scope, crew);
        // Its rules speak of every engine in the group.
        if allowed.len() <= WEIGH_ALL
            || (crew.policy.goes_by_reports() && crew.policy.uses_prefixes())
        {
            return allowed.to_vec();
        }
        let including = bound.map(|bound| bound.slot).or(scope.granted);
        let (fleet, trusts_shim) = (&self.fleet, self.trusts_shim);
        let held = |slot| path.held(request, slot, self.watermark(slot));
        let holders = |beyond, first| path.holders(request, beyond, first);
        let has = |slot, quality: &dyn Fn(&Member) -> bool| fleet.member(slot).is_some_and(quality);
        let is_promising = |slot| {
            !request.tried.contains(&slot) && has(slot, &|member| member.reachable || !trusts_shim)
        };
        let draw = |favourites: &[&dyn Fn(Slot) -> bool]| {
            self.shortlist.draw(
                allowed,
                (held, holders),
                including,
                is_promising,
                favourites,
            )
        };
        let is_at = |nearness| move |slot| has(slot, &|member| member.nearness() == nearness);
        match request.adapter {
            Some(adapter) => {
                let sent_to = Sendings::read(store, &self.name, now).slots_of(adapter);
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
    }

    pub(super) fn candidates(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        slots: &[Slot],
        now: Time,
    ) -> Vec<Candidate> {
        self.ledger.refresh(store, slots);
        let Self { fleet, ledger, .. } = &*self;
        let sendings = request
            .adapter
            .map(|adapter| (adapter, Sendings::read(store, &self.name, now)));

        let members = slots.iter().filter_map(|slot| fleet.member(*slot));
        let candidates = members.map(|member| {
            let mut candidate = ledger.candidate(member, now);
            let slot = candidate.id.slot;
            let foreign = fleet.foreign_load(slot);
            let held = |watermark| path.held(request, slot, watermark);
            let cached = held(self.watermark(slot));
            let [on_host, on_disk] = self.reported(slot).map_or([0; 2], |tiers| {
                [tiers.host, tiers.disk].map(|tier| tier.map_or(0, held))
            });
            candidate.cached_tokens = cached;
            candidate.host_tokens = on_host.saturating_sub(cached);
            candidate.disk_tokens = on_disk.saturating_sub(cached.max(on_host));
            candidate.report = fleet.report(slot, now);
            candidate.requests = candidate.requests.saturating_add(foreign.requests);
            candidate.pinned_tokens = candidate
                .pinned_tokens
                .saturating_add(foreign.pinned_tokens);
            // Engines do not say how long their waiting prompts are; take them to be like this one.
            candidate.backlog_tokens += f64::from(foreign.waiting) * f64::from(request.tokens);
            candidate.reachable |= !self.trusts_shim;
            candidate.coldness = fleet.coldness(slot);
            if let Some((adapter, sendings)) = &sendings {
                sendings.describe(&mut candidate, *adapter, fleet.adapters(slot), now);
            }
            candidate
        });
        let mut all = Vec::with_capacity(slots.len());
        all.extend(candidates);
        all
    }
}
