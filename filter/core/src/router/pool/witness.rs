//! Explanations: of a sample of the real decisions, and of decisions that are only rehearsed.

use std::time::Duration;

use super::plan::{Crew, Inquiry};
use super::{Ask, Pool, Unplaced};
use crate::model::messages::{Action, Estimate, Explanation, GroupDecision};
use crate::model::{Leg, Refusal, Request, Rng, Time};
use crate::placement::decide::{Decision, View, obstacle};
use crate::placement::hints::Routing;
use crate::policy::Candidate;
use crate::shared::store::Store;

/// A worker explains one decision in this time, and after a lull so many at once.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLE_BURST: u32 = 16;
/// The most candidates that one round lists.
const MAX_ESTIMATES: usize = 32;

/// Watches a pool's decisions.
#[derive(Default)]
pub(super) struct Witness {
    /// Those of the decision in hand, if that is to be explained.
    rounds: Option<Vec<GroupDecision>>,
    /// When the samples taken so far are paid for.
    paid_at: Time,
}

impl Witness {
    /// A decision begins.
    pub fn attend(&mut self, ask: Ask, now: Time) {
        let is_due = self.paid_at.since(now) < SAMPLE_INTERVAL * SAMPLE_BURST;
        self.rounds = (is_due || matches!(ask, Ask::Explain { .. })).then(Vec::new);
    }

    pub fn is_watching(&self) -> bool {
        self.rounds.is_some()
    }
}

impl Pool {
    /// One group's part in the decision in hand.
    pub(super) fn round(
        &self,
        crew: &Crew,
        request: &Request,
        (view, finalists): (&View<'_>, &[Candidate]),
        decision: &Decision,
        now: Time,
    ) -> GroupDecision {
        let chosen = match decision {
            Decision::Go(leg) => Some(leg.replica.slot.into()),
            _ => None,
        };
        // The finalists keep the candidates' order.
        let scores = view.policy.scores(request, finalists);
        let mut left = finalists.iter().enumerate().peekable();
        let ranked = view.candidates.iter().map(|candidate| {
            let finalist = left.next_if(|(_, finalist)| finalist.id == candidate.id);
            let score = finalist.and_then(|(rank, _)| scores.get(rank).copied());
            let tier = (Some(candidate.id.slot.into()) != chosen, finalist.is_none());
            (
                tier,
                score.unwrap_or(candidate.first_token_seconds(request)),
                score,
                candidate,
            )
        });
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let estimates = ranked
            .into_iter()
            .take(MAX_ESTIMATES)
            .map(|(.., score, candidate)| Estimate {
                slot: candidate.id.slot.into(),
                cached_tokens: candidate.cached_tokens,
                requests: candidate.requests,
                backlog_tokens: candidate.backlog_tokens as u64,
                first_token_seconds: candidate.first_token_seconds(request),
                score,
                obstacle: obstacle(request, candidate, finalists, view.threshold, now)
                    .map(Into::into),
            });
        let bucket = self.buckets.all().get(crew.bucket);
        GroupDecision {
            bucket: bucket
                .filter(|_| self.buckets.is_declared())
                .map(|bucket| bucket.id.clone()),
            stage: crew.group.stage.name().into(),
            policy: crew.group.policy.name().into(),
            chosen,
            estimates: estimates.collect(),
        }
    }

    pub(super) fn witnessed(&mut self, round: GroupDecision) {
        self.witness.rounds.get_or_insert_default().push(round);
    }

    /// Reports the decision in hand, if it is one of the sample.
    pub(super) fn sample(&mut self, inquiry: &Inquiry<'_>, request: &Request, leg: &Leg) {
        let Inquiry {
            routing, ask, now, ..
        } = *inquiry;
        if self.witness.is_watching() && request.purpose.needs_room() {
            self.witness.paid_at = self.witness.paid_at.max(now) + SAMPLE_INTERVAL;
            let course = if matches!(ask, Ask::Observe) {
                Action::Observe
            } else {
                Action::Send
            };
            let explanation = self.testify(request, routing, (course, leg.reason.name()), now);
            self.news.explained(explanation);
        }
    }

    /// What would become of `request` if it arrived now, but for the gates. Nothing changes.
    pub fn explain(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        routing: &Routing,
        now: Time,
        rng: &mut Rng,
    ) -> (Explanation, Option<Refusal>) {
        let mut rehearse = |has_waited| {
            self.rehearse(
                store,
                request,
                routing,
                Ask::Explain { has_waited },
                now,
                rng,
            )
        };
        let rehearsed = rehearse(false);
        if matches!(rehearsed, Err(Unplaced::Wait(_))) {
            // For its rounds, which show where it would go from the queue.
            let _ = rehearse(true);
        }
        let verdict = match &rehearsed {
            Ok(leg) => (Action::Send, leg.reason.name()),
            Err(Unplaced::Wait(wait)) => (Action::Wait, wait.cause.name()),
            Err(Unplaced::Refuse(refusal)) => (Action::Refuse, refusal.code()),
        };
        let explanation = self.testify(request, routing, verdict, now);
        match rehearsed {
            Err(Unplaced::Refuse(refusal)) => (explanation, Some(refusal)),
            _ => (explanation, None),
        }
    }

    fn testify(
        &mut self,
        request: &Request,
        routing: &Routing,
        (course, reason): (Action, &str),
        now: Time,
    ) -> Explanation {
        let rounds = self.witness.rounds.take().unwrap_or_default();
        let first = rounds
            .first()
            .into_iter()
            .flat_map(|round| &round.estimates);
        let cached_tokens = first.map(|estimate| estimate.cached_tokens).max();
        let class = routing.classify(request, cached_tokens.unwrap_or(0), &self.admission);
        let class = self.admission.classes.class(class);
        Explanation {
            at_nanos: now.as_nanos(),
            action: course.into(),
            reason: reason.into(),
            model: request.model.clone(),
            class: class.map(|class| class.name.clone()).unwrap_or_default(),
            tokens: request.tokens,
            popular_tokens: request.popular_tokens,
            waited_micros: now.since(request.arrived.unwrap_or(now)).as_micros() as u64,
            rounds,
        }
    }
}
