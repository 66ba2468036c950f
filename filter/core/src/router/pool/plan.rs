//! A request's way through its buckets and their stages, with one decision for each group that it tries.

use super::survey::Scope;
use super::{Ask, Pool};
use crate::config::buckets::{Bucket, Group};
use crate::model::messages::Member;
use crate::model::{Leg, PickReason, Purpose, Refusal, Request, Rng, Slot, Stage, Time, WaitCause};
use crate::placement::decide::{Decision, Threshold, Turn, View, decide_watched};
use crate::placement::hints::Routing;
use crate::policy::{Candidate, Policy};
use crate::shared::index::Path;
use crate::shared::store::Store;

/// A group, with an instance of its policy.
pub(super) struct Crew {
    pub group: Group,
    pub policy: Box<dyn Policy>,
    /// The index of its bucket.
    pub bucket: usize,
}

/// The crews of one bucket: the one that prefills, if another does, and the one that answers.
pub(super) type Stop = (Option<usize>, usize);

impl Crew {
    pub fn all_of(buckets: &[Bucket]) -> Vec<Self> {
        let crews = buckets.iter().enumerate().flat_map(|(bucket, groups)| {
            groups.groups().map(move |group| Self {
                group: group.clone(),
                policy: group.policy.build(),
                bucket,
            })
        });
        crews.collect()
    }
}

/// All that stays the same while one request is decided.
pub(super) struct Inquiry<'a> {
    pub store: &'a dyn Store,
    pub routing: &'a Routing,
    pub path: &'a Path,
    pub scope: &'a Scope,
    pub ask: Ask,
    pub now: Time,
}

/// Where a request goes.
pub(super) struct Plan {
    /// The leg that answers the client.
    pub leg: Leg,
    /// The leg that prefills for it, if another replica does.
    pub prefill: Option<Leg>,
}

/// Why there is no plan.
pub(super) enum Setback {
    Wait {
        cause: WaitCause,
        /// The only replicas whose room it needs, if not all of its scope's.
        slots: Vec<Slot>,
        /// The replica of its session.
        bound: Option<Slot>,
    },
    Refuse(Refusal),
    /// Another worker bound its session meanwhile.
    Outdated,
}

/// Why one group does not take a request.
struct Miss {
    decision: Decision,
    crew: usize,
    bound: Option<Slot>,
}

enum Failure {
    Miss(Box<Miss>),
    Outdated,
}

impl Pool {
    /// The crews that a request tries: for each bucket a plain one, or a prefill and a decode one.
    pub(super) fn itinerary(&self, request: &Request, routing: &Routing) -> Vec<Stop> {
        let is_staged = self
            .fleet
            .any_stage(request.model.as_deref(), Member::is_staged);
        if !self.buckets.is_declared() && !is_staged {
            return vec![(None, 0)];
        }
        // What has no prompt may go to any replica that answers.
        let order = match request.prompt.blocks.is_empty() || request.response.is_some() {
            true => Vec::from_iter(0..self.buckets.all().len()),
            false => self.buckets.order(request, routing.slo),
        };
        let crews = order.into_iter().filter_map(|bucket| {
            let of = |stage| {
                self.crews
                    .iter()
                    .position(|crew| crew.bucket == bucket && crew.group.stage == stage)
            };
            let staged = of(Stage::Decode).map(|decode| (of(Stage::Prefill), decode));
            staged.or(of(Stage::Plain).map(|plain| (None, plain)))
        });
        crews.collect()
    }

    /// `first` is the survey of the first crew that prefills, if that is still current.
    pub(super) fn plan(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &mut Request,
        itinerary: &[Stop],
        mut first: Option<Vec<Candidate>>,
        cached_tokens: u32,
        rng: &mut Rng,
    ) -> Result<Plan, Setback> {
        let mut misses: Vec<Miss> = Vec::new();
        for &(prefill, answering) in itinerary {
            let mut pick = |pool: &mut Self, crew, request: &mut Request, may_be_busy| {
                let surveyed = first.take_if(|_| crew == prefill.unwrap_or(answering));
                pool.pick(
                    inquiry,
                    request,
                    (crew, surveyed),
                    (cached_tokens, may_be_busy),
                    rng,
                )
            };
            let attempt = match prefill.filter(|_| request.may_split()) {
                None => pick(self, answering, request, true).map(|leg| Plan { leg, prefill: None }),
                // SGLang's engines each run one stage and no other.
                Some(prefill) if self.fleet.bootstraps(request.model.as_deref()) => {
                    pick(self, prefill, request, true).and_then(|prefill| {
                        Ok(Plan {
                            leg: pick(self, answering, request, false)?,
                            prefill: Some(prefill),
                        })
                    })
                }
                // Behind llm-d's sidecar, a decode engine prefills what is short, or what no other can.
                Some(prefill) => pick(self, answering, request, true).and_then(|leg| {
                    let is_long = leg.uncached_tokens >= self.non_cached_tokens;
                    match (is_long && request.gains_by_split())
                        .then(|| pick(self, prefill, request, true))
                        .transpose()
                    {
                        Err(Failure::Miss(miss)) if !is_busy(&miss.decision) => {
                            Ok(Plan { leg, prefill: None })
                        }
                        prefill => Ok(Plan {
                            prefill: prefill?.filter(|prefill| prefill.replica != leg.replica),
                            leg,
                        }),
                    }
                }),
            };
            first = None;
            match attempt {
                Ok(plan) => return Ok(plan),
                Err(Failure::Outdated) => return Err(Setback::Outdated),
                Err(Failure::Miss(miss)) => {
                    // A busy group is about to have room, and is still the better one.
                    let is_last = is_busy(&miss.decision)
                        || matches!(miss.decision, Decision::Refuse(Refusal::IndexerFailed(_)));
                    misses.push(*miss);
                    if is_last {
                        break;
                    }
                }
            }
        }
        Err(self.setback(inquiry, request, misses, cached_tokens))
    }

    fn pick(
        &mut self,
        inquiry: &Inquiry<'_>,
        request: &mut Request,
        (index, surveyed): (usize, Option<Vec<Candidate>>),
        (cached_tokens, may_be_busy): (u32, bool),
        rng: &mut Rng,
    ) -> Result<Leg, Failure> {
        let Inquiry {
            store, ask, now, ..
        } = *inquiry;
        let session = self
            .crews
            .get(index)
            .and_then(|crew| self.session(inquiry, request, crew));
        let bound = session.and_then(|(_, bound)| bound);
        let mut candidates = surveyed
            .filter(|_| bound.is_none())
            .unwrap_or_else(|| self.survey(inquiry, request, index, bound));
        // Its sidecar would fail the request, which its decode replica can run alone.
        if self
            .crews
            .get(index)
            .is_some_and(|crew| crew.group.stage == Stage::Prefill)
            && !self.fleet.bootstraps(request.model.as_deref())
        {
            candidates.retain(|candidate| candidate.health() == (true, true));
        }
        candidates
            .iter_mut()
            .for_each(|candidate| candidate.is_bound = Some(candidate.id) == bound);
        let is_healthy =
            |candidate: &&Candidate| candidate.is_bound && candidate.health() == (true, true);
        let miss = |decision| {
            let bound = candidates
                .iter()
                .find(is_healthy)
                .map(|candidate| candidate.id.slot);
            Failure::Miss(Box::new(Miss {
                decision,
                crew: index,
                bound,
            }))
        };
        let crew = self
            .crews
            .get(index)
            .ok_or_else(|| miss(Decision::Reject))?;
        let source = crew
            .policy
            .indexer()
            .and_then(|indexer| request.matches.as_ref()?.sources.get(&indexer.id()));
        if let Some(status) = source.and_then(|source| source.failure.clone()) {
            return Err(miss(Decision::Refuse(Refusal::IndexerFailed(status))));
        }

        request.stage = crew.group.stage;
        let class = inquiry
            .routing
            .classify(request, cached_tokens, &self.admission);
        let threshold = if may_be_busy {
            Threshold::of(&self.admission, class)
        } else {
            Threshold::default()
        };
        let turn = match ask {
            Ask::Arrive | Ask::Return | Ask::Resume | Ask::Explain { has_waited: false }
                if may_be_busy && request.purpose.needs_room() =>
            {
                // With no threshold and no limit, it competes with no waiter for anything.
                let competes = threshold.exists() || self.fleet.has_request_limits();
                Turn::Arriving {
                    is_behind: competes && self.others_wait(store, ask)
                        || threshold.binds_late
                            && self.awaits_turn(request.tokens.saturating_sub(cached_tokens)),
                }
            }
            _ => Turn::Granted,
        };
        let view = View {
            candidates: &candidates,
            policy: &*crew.policy,
            threshold,
            turn,
        };
        let mut finalists = Vec::new();
        let decision = decide_watched(request, &view, now, rng, |tier| {
            if self.witness.is_watching() {
                finalists.extend(tier);
            }
        });
        let round = (self.witness.is_watching())
            .then(|| self.round(crew, request, (&view, &finalists), &decision, now));
        let session = session.zip(
            crew.policy
                .sessions()
                .filter(|_| !matches!(ask, Ask::Observe | Ask::Explain { .. })),
        );
        let picked = match (decision, session) {
            (Decision::Go(leg), Some(((key, seen), sessions))) => {
                if !self
                    .sessions(store, sessions)
                    .bind(key, seen, leg.replica, now)
                {
                    return Err(Failure::Outdated);
                }
                self.share_tie(key, false, leg.replica);
                Ok(leg)
            }
            (Decision::Go(leg), None) => Ok(leg),
            (decision, _) => Err(miss(decision)),
        };
        if let Some(round) = round {
            self.witnessed(round);
        }
        picked.map(|leg| match inquiry.scope.pin == Some(leg.replica.slot) {
            true => Leg {
                reason: PickReason::Pinned,
                ..leg
            },
            false => leg,
        })
    }

    /// What becomes of a request that no bucket takes now.
    fn setback(
        &self,
        inquiry: &Inquiry<'_>,
        request: &Request,
        misses: Vec<Miss>,
        cached_tokens: u32,
    ) -> Setback {
        let class = inquiry
            .routing
            .classify(request, cached_tokens, &self.admission);
        let queues =
            request.purpose != Purpose::Pick && Threshold::of(&self.admission, class).exists();
        let stage = |miss: &Miss| {
            self.crews
                .get(miss.crew)
                .map_or(Stage::Plain, |crew| crew.group.stage)
        };
        // The least of these says what happens, and of equals the last.
        let weight = |miss: &&Miss| match &miss.decision {
            Decision::Refuse(Refusal::IndexerFailed(_)) => 0,
            Decision::Wait(WaitCause::Empty) => 3,
            Decision::Wait(_) => 1,
            Decision::Reject => 2,
            _ => 4,
        };
        let Some(telling) = misses.iter().rev().min_by_key(weight) else {
            return Setback::Refuse(Refusal::NoBucket);
        };
        let cause = match &telling.decision {
            Decision::Refuse(refusal) => return Setback::Refuse(refusal.clone()),
            Decision::Wait(WaitCause::Empty) if self.buckets.is_declared() && !queues => {
                return Setback::Refuse(Refusal::EmptyStage(stage(telling).name()));
            }
            Decision::Wait(cause) => *cause,
            _ if queues => WaitCause::Full,
            _ => return Setback::Refuse(Refusal::Capped),
        };
        let mut slots = Vec::new();
        if self.is_divided() {
            let crews = misses.iter().filter_map(|miss| self.crews.get(miss.crew));
            crews.for_each(|crew| slots.extend(self.allowed(request, inquiry.scope, crew).iter()));
            slots.sort_unstable();
            slots.dedup();
        }
        Setback::Wait {
            cause,
            slots,
            bound: telling.bound.filter(|_| misses.len() == 1),
        }
    }
}

fn is_busy(decision: &Decision) -> bool {
    matches!(
        decision,
        Decision::Wait(WaitCause::Busy | WaitCause::Behind | WaitCause::Warm { .. })
    )
}
