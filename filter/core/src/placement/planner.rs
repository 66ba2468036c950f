//! Takes one request through the buckets that it fits, with one decision for each group of
//! replicas that it tries, and books the result.

use std::rc::Rc;

use super::balancer::{Balancer, ReplicaGroup};
use super::booking::{Conditions, Legs};
use super::candidates::Scope;
use super::context::{DecisionContext, PlacementError, Trigger, Wait};
use super::conversations::{self, RoomCheck};
use super::decide::{self, Decision, Turn, View};
use super::eligibility::Threshold;
use super::explain::{self, DecisionRecorder};
use super::split::{self, Split};
use super::{affinity, batch};
use crate::model::messages::{Action, Explanation, Member};
use crate::model::{
    Api, Leg, PickReason, Purpose, Refusal, ReplicaId, Request, Rng, Slot, Stage, WaitCause,
};
use crate::policy::Candidate;
use crate::shared::ledger::Booking;
use crate::shared::queue_depth::QueueDepth;

/// How often a request is decided again because another worker has just booked the same replica.
const MAX_REDECISIONS: usize = 4;
/// After this many conflicts of any kind a request waits, so that the worker does not spin.
const MAX_DECISIONS: usize = 32;
/// Proxies take turns to send prompts whose prefill lasts this many rounds of turns. A shorter
/// prompt does little harm where it meets another proxy's, and would feel the wait.
const LONG_PREFILL_ROUNDS: f64 = 10.0;
/// A prefill that is shorter than this many round trips to the shim may pass the queue to an open
/// window. Otherwise a slow shim would keep a queue alive that has no other cause.
const SLIGHT_ROUND_TRIPS: f64 = 3.0;

/// The placement of one request, from its candidates to its booking.
pub(crate) struct Planner<'a> {
    pub balancer: &'a mut Balancer,
    pub request: &'a mut Request,
    pub context: DecisionContext<'a>,
    /// The longest prefix that a candidate has cached, which sets the request's class.
    pub cached_tokens: u32,
    queue_depth: &'a QueueDepth,
    scope: Scope,
    /// The groups of each bucket that the request fits, in the order in which it tries them.
    buckets: Vec<Legs<Rc<ReplicaGroup>>>,
    /// The candidates that gave `cached_tokens`, until a decision uses them.
    collected: Option<(Rc<ReplicaGroup>, Vec<Candidate>)>,
    recorder: Option<DecisionRecorder>,
}

/// A group that does not take the request now.
struct Miss {
    decision: Decision,
    group: Rc<ReplicaGroup>,
    /// The replica of the request's session, if that is healthy.
    session: Option<Slot>,
}

impl Miss {
    fn is_busy(&self) -> bool {
        matches!(
            self.decision,
            Decision::Wait(
                WaitCause::Busy
                    | WaitCause::Behind
                    | WaitCause::SpareCapacity
                    | WaitCause::Warm { .. }
            )
        )
    }

    /// Of several misses, the one with the highest rank says what becomes of the request.
    fn rank(&self) -> u8 {
        match self.decision {
            Decision::Refuse(Refusal::IndexerFailed(_)) => 4,
            Decision::Wait(WaitCause::Empty) => 1,
            Decision::Wait(_) => 3,
            Decision::Capped => 2,
            _ => 0,
        }
    }
}

impl<'a> Planner<'a> {
    /// Checks that the pool can serve `request` at all, matches its prefix and collects candidates.
    pub fn new(
        balancer: &'a mut Balancer,
        queue_depth: &'a QueueDepth,
        request: &'a mut Request,
        context: DecisionContext<'a>,
    ) -> Result<Self, PlacementError> {
        if balancer.fleet.membership().is_none() {
            return Err(Wait::new(WaitCause::FleetUnknown, context.now).into());
        }
        let refusal = balancer.refusal_for(request.model.as_deref());
        if let Some(refusal) = refusal.or_else(|| unsplittable(balancer, request)) {
            return Err(refusal.into());
        }
        let path = balancer.match_prefix(request);
        let (popularity, replicas) = (&mut balancer.popularity, balancer.fleet.size());
        request.popular_tokens = match context.trigger {
            Trigger::Arrival | Trigger::Observe if balancer.uses_prefixes => {
                popularity.observe(request, &path, replicas)
            }
            Trigger::Explain { .. } => popularity.clone().observe(request, &path, replicas),
            _ => request.popular_tokens,
        };
        if request.body.is_some() && balancer.has_indexer() {
            return Err(Wait::new(WaitCause::Lookup, context.now).into());
        }
        let scope = Scope::new(balancer, request, path, context);
        let buckets = buckets_for(balancer, request, context);
        let first = buckets.first().ok_or(Refusal::NoBucket)?;
        let group = first.prefill.as_ref().unwrap_or(&first.answer).clone();
        let candidates = scope.collect_candidates(balancer, request, &group, None, context);
        let cached_tokens = candidates.iter().map(Candidate::held_tokens).max();
        Ok(Self {
            cached_tokens: cached_tokens.unwrap_or(0),
            collected: Some((group, candidates)),
            recorder: None,
            balancer,
            request,
            context,
            queue_depth,
            scope,
            buckets,
        })
    }

    /// Picks replicas and books them.
    pub fn book(mut self, rng: &mut Rng) -> Result<Legs<Booking>, PlacementError> {
        let now = self.context.now;
        for redecisions in 0..MAX_DECISIONS {
            let legs = self.plan(rng)?;
            let conditions = match redecisions < MAX_REDECISIONS {
                true => Conditions::Unchanged,
                false => Conditions::WithinLimit,
            };
            let booked =
                self.balancer
                    .book_legs(self.request, &self.scope.path, &legs, conditions, now);
            let Ok(bookings) = booked else { continue };
            self.sample(&legs.prefill.unwrap_or(legs.answer));
            let Self {
                balancer,
                request,
                scope,
                ..
            } = self;
            balancer.commit(request, scope.path, &bookings.answer, now);
            if let Some(prefill) = &bookings.prefill {
                let path = balancer.index.look_up(&*balancer.store, request);
                balancer.commit(request, path, prefill, now);
            }
            return Ok(bookings);
        }
        Err(self.wait(WaitCause::Full).into())
    }

    /// Picks replicas but books nothing. Returns the leg that would prefill.
    pub fn dry_run(&mut self, rng: &mut Rng) -> Result<Leg, PlacementError> {
        let legs = self.plan(rng)?;
        let leg = legs.prefill.unwrap_or(legs.answer);
        if self.context.trigger == Trigger::Observe {
            self.sample(&leg);
        }
        Ok(leg)
    }

    /// A wait for the replicas that the request may go to.
    pub fn wait(&self, cause: WaitCause) -> Wait {
        Wait {
            cached_tokens: self.cached_tokens,
            prefill_rate: self.balancer.ledger.pool_rate(),
            pin: self.scope.pin,
            subset: self.scope.subset.clone().unwrap_or_default(),
            ..Wait::new(cause, self.context.now)
        }
    }

    /// Whether requests are waiting that this one must not overtake.
    pub fn others_wait(&self) -> bool {
        match self.context.trigger {
            Trigger::Grant(_) | Trigger::Overdue => false,
            // Batch work must not hold a gate's budget while it waits for spare capacity.
            _ if self.request.is_batch => true,
            trigger => self
                .queue_depth
                .others_wait(&*self.balancer.store, trigger == Trigger::FleetKnown),
        }
    }

    fn sample(&mut self, leg: &Leg) {
        if let Some(recorder) = self.recorder.take() {
            recorder.sample(self.balancer, self.request, leg, self.context);
        }
    }

    fn plan(&mut self, rng: &mut Rng) -> Result<Legs<Leg>, PlacementError> {
        self.recorder = DecisionRecorder::if_due(self.balancer, self.context);
        let mut misses = Vec::new();
        while let Some(bucket) = self.buckets.get(misses.len()) {
            let (prefill, answer) = (bucket.prefill.clone(), bucket.answer.clone());
            let planned = self.plan_in_bucket(prefill.as_ref(), &answer, rng);
            self.collected = None;
            let miss = match planned {
                Ok(legs) => return Ok(legs),
                Err(miss) => *miss,
            };
            // A busy group is about to have room, and is still better than the next bucket.
            let is_last = miss.is_busy()
                || matches!(miss.decision, Decision::Refuse(Refusal::IndexerFailed(_)));
            misses.push(miss);
            if is_last {
                break;
            }
        }
        Err(self.error_for(&misses))
    }

    fn plan_in_bucket(
        &mut self,
        prefill: Option<&Rc<ReplicaGroup>>,
        answer: &Rc<ReplicaGroup>,
        rng: &mut Rng,
    ) -> Result<Legs<Leg>, Box<Miss>> {
        let prefill = prefill.filter(|_| self.request.may_split());
        // Each of SGLang's engines runs one stage only. The prefill stage sets the pace.
        if let Some(prefill) = prefill.filter(|_| self.bootstraps()) {
            let prefill = Some(self.pick(prefill, true, rng)?);
            let answer = self.pick(answer, false, rng)?;
            return Ok(Legs { answer, prefill });
        }
        // vLLM's decode engines prefill what is not worth a split, or what no other can.
        let answer = self.pick(answer, true, rng)?;
        let prefill = match prefill {
            Some(group) => self.pick_prefiller(group, &answer, rng)?,
            None => None,
        };
        Ok(Legs { answer, prefill })
    }

    /// The leg that prefills for `answer`, unless its replica does that itself.
    fn pick_prefiller(
        &mut self,
        group: &Rc<ReplicaGroup>,
        answer: &Leg,
        rng: &mut Rng,
    ) -> Result<Option<Leg>, Box<Miss>> {
        let is_settled = match Split::of(self.balancer, self.request, answer) {
            Split::Never => return Ok(None),
            Split::Always => true,
            Split::IfItPays => false,
        };
        // A request that weighs the prefiller's queue does not wait, or that queue would be hidden.
        match self.pick(group, is_settled, rng) {
            Err(miss) if miss.is_busy() => Err(miss),
            Ok(leg) if leg.replica != answer.replica => {
                let (legs, now) = ((&leg, answer), self.context.now);
                let pays = is_settled || split::pays(self.balancer, self.request, legs, rng, now);
                Ok(pays.then_some(leg))
            }
            _ => Ok(None),
        }
    }

    /// Decides within one group, and binds the request's session to the pick.
    fn pick(
        &mut self,
        group: &Rc<ReplicaGroup>,
        waits_if_busy: bool,
        rng: &mut Rng,
    ) -> Result<Leg, Box<Miss>> {
        let DecisionContext { trigger, now, .. } = self.context;
        let is_dry_run = matches!(trigger, Trigger::Observe | Trigger::Explain { .. });
        let miss = |decision, session| {
            Box::new(Miss {
                decision,
                group: group.clone(),
                session,
            })
        };
        for _ in 0..MAX_DECISIONS {
            let session = self.session(group);
            let mut candidates = self.candidates(group, session.and_then(|(_, replica)| replica));
            if self.request.is_batch
                && let Err(cause) = batch::narrow(&mut candidates, self.request, trigger)
            {
                return Err(miss(Decision::Wait(cause), None));
            }
            let mut leg = match self.decide(group, &candidates, waits_if_busy, rng) {
                Decision::Go(leg) => leg,
                decision => {
                    let bound = candidates
                        .iter()
                        .find(|candidate| candidate.is_bound && is_healthy(candidate));
                    return Err(miss(decision, bound.map(|candidate| candidate.id.slot)));
                }
            };
            if self.balancer.fleet.has_batch_work() {
                self.request.forgone_tokens = batch::forgone_tokens(&candidates, &leg);
            }
            if self.scope.pin == Some(leg.replica.slot) {
                leg.reason = PickReason::Pinned;
            }
            // If another worker has bound the session meanwhile, decide again.
            let to_bind = session.zip(group.policy.sessions()).filter(|_| !is_dry_run);
            if to_bind.is_none_or(|(session, settings)| {
                affinity::bind_session(self.balancer, settings, session, leg.replica, now)
            }) {
                return Ok(leg);
            }
        }
        Err(miss(Decision::Wait(WaitCause::Full), None))
    }

    /// The key of the request's session in `group`, and the replica that it is bound to.
    fn session(&self, group: &ReplicaGroup) -> Option<(u64, Option<ReplicaId>)> {
        let settings = group.policy.sessions()?;
        let name = self.context.hints.labels.get(&settings.session_id_header);
        let name = name.filter(|name| !name.is_empty())?;
        // Peers store these keys too, so their format must not change.
        let key = format!(
            "{:?}",
            (
                group.config.stage,
                &self.request.model,
                &group.bucket_id,
                name
            )
        );
        let key = xxhash_rust::xxh64::xxh64(key.as_bytes(), 0);
        Some((
            key,
            affinity::sessions(self.balancer, settings).get(key, self.context.now),
        ))
    }

    fn candidates(
        &mut self,
        group: &Rc<ReplicaGroup>,
        session: Option<ReplicaId>,
    ) -> Vec<Candidate> {
        let mut candidates = match self.collected.take_if(|(of, _)| Rc::ptr_eq(of, group)) {
            Some((_, candidates)) if session.is_none() => candidates,
            _ => {
                let slot = session.map(|replica| replica.slot);
                self.scope.collect_candidates(
                    self.balancer,
                    self.request,
                    group,
                    slot,
                    self.context,
                )
            }
        };
        // An unhealthy prefiller would fail or delay a request that could have run unsplit.
        if group.config.stage == Stage::Prefill && !self.bootstraps() {
            candidates.retain(is_healthy);
        }
        for candidate in &mut candidates {
            candidate.is_bound = Some(candidate.id) == session;
        }
        candidates
    }

    fn decide(
        &mut self,
        group: &ReplicaGroup,
        candidates: &[Candidate],
        waits_if_busy: bool,
        rng: &mut Rng,
    ) -> Decision {
        let matches = group.matches(self.request);
        if let Some(status) = matches.and_then(|matches| matches.failure.clone()) {
            return Decision::Refuse(Refusal::IndexerFailed(status));
        }
        self.request.stage = group.config.stage;
        let (threshold, turn) = match waits_if_busy {
            true => {
                let threshold = self.threshold();
                (threshold, self.turn(threshold))
            }
            false => (Threshold::default(), Turn::Granted),
        };
        let view = View {
            candidates,
            policy: &*group.policy,
            threshold,
            turn,
            room: self.room_check(threshold, candidates),
        };
        let (request, now) = (&*self.request, self.context.now);
        let narrowed = decide::finalists(request, &view, now);
        let (decision, finalists) = match &narrowed {
            Ok(narrowed) => (
                decide::pick(request, &view, narrowed, rng),
                &*narrowed.finalists,
            ),
            Err(decision) => (decision.clone(), &[][..]),
        };
        let round = |_| {
            explain::round(
                self.balancer,
                group,
                request,
                &view,
                finalists,
                &decision,
                now,
            )
        };
        if let Some((round, recorder)) = self
            .recorder
            .as_ref()
            .map(round)
            .zip(self.recorder.as_mut())
        {
            recorder.rounds.push(round);
        }
        decision
    }

    fn threshold(&self) -> Threshold<'_> {
        let admission = &self.balancer.config.admission;
        let class = self
            .context
            .hints
            .classify(self.request, self.cached_tokens, admission);
        Threshold::of(admission, class)
    }

    fn turn(&self, threshold: Threshold<'_>) -> Turn {
        let has_turn = matches!(
            self.context.trigger,
            Trigger::Grant(_)
                | Trigger::Overdue
                | Trigger::Observe
                | Trigger::Explain { has_waited: true }
        );
        if has_turn || !self.request.purpose.needs_room() {
            return Turn::Granted;
        }
        let Balancer { fleet, ledger, .. } = &*self.balancer;
        let uncached = self.request.tokens.saturating_sub(self.cached_tokens);
        let prefill_seconds = f64::from(uncached) / ledger.pool_rate();
        let is_slight = self.balancer.config.admission.is_classless
            && prefill_seconds < SLIGHT_ROUND_TRIPS * ledger.round_trip(self.context.now);
        // With no threshold and no limit, it competes with no waiting request for anything.
        let competes = (threshold.exists() && !is_slight) || fleet.has_request_limits();
        let awaits_proxys_turn = fleet
            .round()
            .is_some_and(|round| prefill_seconds > LONG_PREFILL_ROUNDS * round.as_secs_f64());
        Turn::Arriving {
            is_behind: (competes && self.others_wait())
                || (threshold.binds_late && awaits_proxys_turn),
        }
    }

    fn room_check(&self, threshold: Threshold<'_>, candidates: &[Candidate]) -> RoomCheck {
        let request = &*self.request;
        let was_parked = request.waited_for == Some(WaitCause::CacheFull);
        let could_evict = |candidate| conversations::could_evict(candidate, request);
        // A retry was admitted on its first attempt.
        let may_park = || {
            threshold.binds_late
                && request.purpose == Purpose::Work
                && request.tried.is_empty()
                && !request.is_batch
                && self.balancer.admits_conversations()
                && candidates.iter().any(could_evict)
        };
        match self.context.trigger {
            Trigger::Grant(Some(slot)) if was_parked => RoomCheck::Granted(slot),
            Trigger::Grant(None) | Trigger::Observe | Trigger::Explain { has_waited: true } => {
                RoomCheck::None
            }
            _ if !may_park() => RoomCheck::None,
            // Overdue requests leave in a burst, which the published room does not count yet.
            Trigger::Overdue => RoomCheck::Warm,
            _ if self.queue_depth.any_is_parked(&*self.balancer.store) => RoomCheck::Warm,
            _ => RoomCheck::WarmOrRoom,
        }
    }

    fn bootstraps(&self) -> bool {
        self.balancer
            .fleet
            .bootstraps(self.request.model.as_deref())
    }

    /// What becomes of a request that no bucket takes now.
    fn error_for(&self, misses: &[Miss]) -> PlacementError {
        let Some(worst) = misses.iter().max_by_key(|miss| miss.rank()) else {
            return Refusal::NoBucket.into();
        };
        let may_queue = self.request.purpose != Purpose::Pick && self.threshold().exists();
        let mut wait = self.wait(match &worst.decision {
            Decision::Refuse(refusal) => return refusal.clone().into(),
            Decision::Wait(WaitCause::Empty)
                if self.balancer.config.buckets.is_declared() && !may_queue =>
            {
                return Refusal::EmptyStage(worst.group.config.stage.name()).into();
            }
            Decision::Wait(cause) => *cause,
            _ if may_queue => WaitCause::Full,
            _ => return Refusal::Capped.into(),
        });
        let session = worst.session.filter(|_| misses.len() == 1);
        if self.balancer.is_divided() {
            // Only room in one of the groups that it missed can help.
            (wait.pin, wait.subset) = (session, Vec::new());
            for miss in misses {
                wait.subset
                    .extend(&*self.scope.allowed(self.balancer, self.request, &miss.group));
            }
            wait.subset.sort_unstable();
            wait.subset.dedup();
        } else {
            wait.pin = wait.pin.or(session);
        }
        wait.into()
    }
}

/// What would become of `request` if it arrived now, apart from the gates. Nothing changes.
pub(crate) fn explain(
    balancer: &mut Balancer,
    queue_depth: &QueueDepth,
    request: &mut Request,
    context: DecisionContext<'_>,
    rng: &mut Rng,
) -> (Explanation, Option<Refusal>) {
    let mut recorder = None;
    let mut dry_run = |trigger| {
        let context = DecisionContext { trigger, ..context };
        let mut planner = Planner::new(balancer, queue_depth, request, context)?;
        let leg = planner.dry_run(rng);
        recorder = planner.recorder;
        leg
    };
    let placed = dry_run(context.trigger);
    let (verdict, refusal) = match &placed {
        Ok(leg) => ((Action::Send, leg.reason.name()), None),
        Err(PlacementError::Refuse(refusal)) => {
            ((Action::Refuse, refusal.code()), Some(refusal.clone()))
        }
        Err(PlacementError::Wait(wait)) => {
            // Show where it would go from the queue.
            let _ = dry_run(Trigger::Explain { has_waited: true });
            ((Action::Wait, wait.cause.name()), None)
        }
    };
    let explanation = recorder
        .unwrap_or_default()
        .finish(balancer, request, verdict, context);
    (explanation, refusal)
}

/// For each bucket that `request` tries, its prefill and decode groups, or else its plain one.
fn buckets_for(
    balancer: &Balancer,
    request: &Request,
    context: DecisionContext<'_>,
) -> Vec<Legs<Rc<ReplicaGroup>>> {
    let buckets = &balancer.config.buckets;
    let is_staged = buckets.is_declared()
        || balancer
            .fleet
            .any_stage(request.model.as_deref(), Member::is_staged);
    let groups_of = |bucket| {
        let group = |stage| {
            let mut groups = balancer.groups.iter();
            groups
                .find(|group| group.bucket == bucket && group.config.stage == stage)
                .cloned()
        };
        match is_staged.then(|| group(Stage::Decode)).flatten() {
            Some(answer) => Some(Legs {
                answer,
                prefill: group(Stage::Prefill),
            }),
            None => Some(Legs {
                answer: group(Stage::Plain)?,
                prefill: None,
            }),
        }
    };
    // A request with no prompt to size, or one that names a stored object, may go to any bucket.
    match !is_staged || request.prompt.blocks.is_empty() || request.response.is_some() {
        true => (0..buckets.all().len()).filter_map(groups_of).collect(),
        false => buckets
            .order(request, context.hints.slo)
            .into_iter()
            .filter_map(groups_of)
            .collect(),
    }
}

/// Why SGLang's split fleet, whose engines each run one stage only, could not serve `request`.
fn unsplittable(balancer: &Balancer, request: &Request) -> Option<Refusal> {
    let refusal = match request.api {
        _ if request.purpose != Purpose::Work => None,
        // These take no bootstrap fields.
        Api::Scoring | Api::Vertex | Api::OllamaChat | Api::OllamaGenerate => {
            Some(Refusal::UnsplittableRoute)
        }
        _ => request.unsplittable.map(Refusal::UnsplittableField),
    };
    refusal.filter(|_| balancer.fleet.bootstraps(request.model.as_deref()))
}

fn is_healthy(candidate: &Candidate) -> bool {
    candidate.reachable && !candidate.is_ailing
}
