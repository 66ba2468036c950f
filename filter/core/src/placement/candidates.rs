//! Collects a request's candidates: the replicas that may serve it, each with its load and with
//! how much of the prompt it has cached.

use std::borrow::Cow;

use super::balancer::{Balancer, ReplicaGroup};
use super::context::{DecisionContext, Trigger};
use super::{affinity, conversations, shortlist, tiers};
use crate::config::ReplicaUrl;
use crate::model::messages::{Member, Nearness};
use crate::model::{Request, Slot, Stage, Time};
use crate::policy::Candidate;
use crate::shared::adapters::RecentAdapters;
use crate::shared::index::Path;

/// Which of its model's replicas a request may go to, and which have its prefix.
pub(super) struct Scope {
    /// The one replica that a trusted hint names, or that has the object which the request names.
    pub pin: Option<Slot>,
    pub subset: Option<Vec<Slot>>,
    pub path: Path,
}

impl Scope {
    pub fn new(
        balancer: &Balancer,
        request: &Request,
        path: Path,
        context: DecisionContext<'_>,
    ) -> Self {
        let fleet = &balancer.fleet;
        let serving = fleet.slots(request.model.as_deref());
        let subset = request
            .subset
            .as_ref()
            .map(|subset| fleet.within(serving, subset));
        let allowed = subset.as_deref().unwrap_or(serving);
        let hinted = context.hints.replica.as_ref().and_then(|name| {
            let url = name.parse().map(|url: ReplicaUrl| url.to_string());
            let is_named =
                |member: &Member| member.name == *name || url.as_ref() == Ok(&member.url);
            allowed
                .iter()
                .copied()
                .find(|slot| fleet.member(*slot).is_some_and(is_named))
        });
        let pin = hinted.or_else(|| {
            affinity::find_object(balancer, request.response?, context.now)
                .filter(|slot| allowed.contains(slot))
        });
        Self { pin, subset, path }
    }

    /// The replicas of `group` that may take the request, in order of slot.
    pub fn allowed<'a>(
        &'a self,
        balancer: &'a Balancer,
        request: &Request,
        group: &ReplicaGroup,
    ) -> Cow<'a, [Slot]> {
        let (fleet, stage, model) = (
            &balancer.fleet,
            group.config.stage,
            request.model.as_deref(),
        );
        let only_prefills = |slot| fleet.member(slot).is_some_and(|member| !member.decodes());
        // A pin or a subset says which replica answers, and leaves the choice of prefiller free.
        let slots = match (&self.pin, &self.subset) {
            (Some(pin), _) if (stage == Stage::Prefill) == only_prefills(*pin) => {
                std::slice::from_ref(pin)
            }
            (_, Some(subset)) if stage != Stage::Prefill => subset,
            _ => fleet.slots(model),
        };
        if !balancer.is_divided() {
            return slots.into();
        }
        let bootstraps = stage != Stage::Plain && fleet.bootstraps(model);
        let belongs = |member: &Member| group.config.has(member) && member.bootstraps == bootstraps;
        let slots = slots.iter().copied();
        slots
            .filter(|slot| fleet.member(*slot).is_some_and(belongs))
            .collect()
    }

    /// The candidates of `group`, as shared data has them now. `session` is the session's replica.
    pub fn collect_candidates(
        &self,
        balancer: &mut Balancer,
        request: &Request,
        group: &ReplicaGroup,
        session: Option<Slot>,
        context: DecisionContext<'_>,
    ) -> Vec<Candidate> {
        let granted = match context.trigger {
            Trigger::Grant(slot) => slot,
            _ => None,
        };
        let slots = self.shortlist(balancer, request, group, session.or(granted), context.now);
        let mut candidates = describe(balancer, request, &self.path, &slots, context.now);
        let matches = group.matches(request);
        for candidate in &mut candidates {
            let caps = &group.config.caps;
            candidate.is_capped = caps.is_reached(candidate.report.as_ref(), candidate);
            if group.policy.indexer().is_some() {
                let cached =
                    matches.and_then(|matches| matches.tokens.get(&candidate.id.slot.into()));
                candidate.cached_tokens = cached.copied().unwrap_or(0);
                (candidate.host_tokens, candidate.disk_tokens) = (0, 0);
                candidate.load_tokens = 0;
            }
        }
        if group.policy.indexer().is_none() {
            tiers::offer_donor(balancer, request, &mut candidates);
        }
        candidates
    }

    fn shortlist(
        &self,
        balancer: &Balancer,
        request: &Request,
        group: &ReplicaGroup,
        required: Option<Slot>,
        now: Time,
    ) -> Vec<Slot> {
        let allowed = self.allowed(balancer, request, group);
        // SGLang's cache-aware rules speak of every engine in the group.
        let needs_all = || group.policy.goes_by_reports() && group.policy.uses_prefixes();
        if allowed.len() <= shortlist::COMPARE_ALL || needs_all() {
            return allowed.into_owned();
        }
        let fleet = &balancer.fleet;
        let cached = |slot| self.path.held(request, slot, balancer.watermark(slot));
        let holders = |beyond, first| self.path.holders(request, beyond, first);
        let is_promising = |slot| {
            let is_up = |member: &Member| member.reachable || !balancer.trusts_shim;
            !request.tried.contains(&slot)
                && fleet.member(slot).is_some_and(is_up)
                && (request.is_batch || !fleet.is_dedicated(slot))
        };
        let draw = |preferred: &[&dyn Fn(Slot) -> bool]| {
            balancer.shortlist.draw(
                &allowed,
                (cached, holders),
                required,
                is_promising,
                preferred,
            )
        };
        let is_at =
            |nearness| move |slot| fleet.member(slot).map(Member::nearness) == Some(nearness);
        match request.adapter {
            Some(adapter) => {
                let recent = RecentAdapters::read(&*balancer.store, &balancer.config.name, now);
                let sent_to = recent.slots_of(adapter);
                let has_loaded = |slot| {
                    fleet
                        .adapters(slot)
                        .is_some_and(|its| its.loaded.contains(&adapter))
                };
                draw(&[&|slot| sent_to.contains(&slot.into()) || has_loaded(slot)])
            }
            None if fleet.has_near_members() => {
                draw(&[&is_at(Nearness::Node), &is_at(Nearness::Zone)])
            }
            None => draw(&[]),
        }
    }
}

/// The replicas in `slots`, as candidates for `request`.
pub(super) fn describe(
    balancer: &mut Balancer,
    request: &Request,
    path: &Path,
    slots: &[Slot],
    now: Time,
) -> Vec<Candidate> {
    balancer.ledger.refresh(&*balancer.store, slots);
    let Balancer {
        store,
        config,
        fleet,
        ledger,
        ..
    } = &*balancer;
    let recent = |adapter| (adapter, RecentAdapters::read(&**store, &config.name, now));
    let adapter = request.adapter.map(recent);
    let mut candidates = Vec::with_capacity(slots.len());
    for member in slots.iter().filter_map(|slot| fleet.member(*slot)) {
        let mut candidate = ledger.candidate(member, now);
        let slot = candidate.id.slot;
        let cached_above = |watermark| path.held(request, slot, watermark);
        let cache = fleet.cache(slot);
        let kept = cache.and_then(|cache| conversations::kept_tokens(cache, request));
        candidate.cached_tokens =
            cached_above(balancer.watermark(slot)).min(kept.unwrap_or(u32::MAX));
        tiers::split(balancer, member, &mut candidate, cached_above);

        let foreign = fleet.foreign_load(slot);
        candidate.requests = candidate.requests.saturating_add(foreign.requests);
        candidate.pinned_tokens = candidate
            .pinned_tokens
            .saturating_add(foreign.pinned_tokens);
        // Engines do not say how long their waiting prompts are, so assume that they are like this one.
        candidate.backlog_tokens += f64::from(foreign.waiting) * f64::from(request.tokens);

        candidate.report = fleet.report(slot, now);
        candidate.reachable |= !balancer.trusts_shim;
        candidate.is_dedicated = !request.is_batch && fleet.is_dedicated(slot);
        candidate.coldness = fleet.coldness(slot);
        candidate.is_overfull = cache.is_some_and(|cache| cache.is_overfull);
        candidate.room_tokens = cache.map(|cache| cache.room_tokens.cast_signed());
        if let Some((adapter, recent)) = &adapter {
            recent.describe(&mut candidate, *adapter, fleet.adapters(slot), now);
        }
        candidates.push(candidate);
    }
    candidates
}
