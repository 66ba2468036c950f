//! One pool's gates, as one worker applies them.
//!
//! A request first asks the shim for its quotas, and the answer classifies it. Then it is debited
//! to all of its budgets at once. Its [`Pass`] holds what it took until its reply ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::config::Admission;
use crate::config::gate::{Check, Classification, Gates, Unit, Verdict};
use crate::inspect::reply::Usage;
use crate::model::messages::{
    Allowance, GateReason, GateReport, GateStops, QuotaCharge, QuotaFailure, QuotaRequest,
    QuotaRequestId, QuotaResponse, Settlement,
};
use crate::model::{
    BookingHolder, CheckId, ClassId, End, GateRefusal, Overload, Purpose, Refusal, Request,
    RequestId, WaitCause, WorkerId,
};
use crate::placement::balancer::Balancer;
use crate::placement::context::{PlacementError, Wait};
use crate::placement::hints::RoutingHints;
use crate::placement::planner::Planner;
use crate::shared::debits::{Debits, Permit};
use crate::shared::store::Store;

/// The budgets of a pool's gates, and what the shim has yet to hear of its quotas.
pub(crate) struct GateState {
    pub allowances: BTreeMap<CheckId, Allowance>,
    pub debits: Debits,
    worker: WorkerId,
    /// The requests whose quota request has yet to go out.
    unsent: BTreeSet<RequestId>,
    /// The requests whose quota request has had no answer, from the shim or by an outage rule.
    unanswered: BTreeSet<RequestId>,
    settlements: Vec<Settlement>,
    /// The tokens that running requests have used beyond their estimates.
    progress: BTreeMap<RequestId, u64>,
    decisions: BTreeMap<(CheckId, GateReason), u64>,
}

/// How far one request has come through the gates, and what it has taken from them.
#[derive(Default)]
pub(crate) struct Pass {
    pub step: Step,
    /// What its reply has used.
    pub usage: Usage,
    /// As on arrival, so that the request stays in one class.
    cached_tokens: u32,
    prompt_tokens: u32,
    quotas: Option<QuotaRequest>,
    classification: Option<Classification>,
    permit: Permit,
    /// Whether the gates' metrics have counted it.
    is_counted: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Step {
    NeedsQuotas,
    #[default]
    NeedsBudgets,
    Passed,
    Sent,
}

/// What the shim's answer to a quota request means.
pub(crate) enum QuotaAnswer {
    Granted,
    Waiting(GateRefusal),
    Refused(GateRefusal),
}

/// A request, with all that says which checks apply to it.
struct GatedRequest<'a> {
    request: &'a Request,
    hints: &'a RoutingHints,
    admission: &'a Admission,
    class: ClassId,
    /// Its class if it were not batch work.
    unmarked_class: ClassId,
    /// Whether its class goes to the back of the queue where a gate would refuse it.
    is_deferrable: bool,
}

impl<'a> GatedRequest<'a> {
    fn new(
        request: &'a Request,
        hints: &'a RoutingHints,
        admission: &'a Admission,
        cached_tokens: u32,
    ) -> Self {
        let class = hints.classify(request, cached_tokens, admission);
        let is_deferrable = admission
            .classes
            .class(class)
            .is_some_and(|class| class.is_deferrable);
        Self {
            request,
            hints,
            admission,
            class,
            unmarked_class: admission.classes.classify(
                request.model.as_deref(),
                hints.class.as_deref(),
                request.tokens.saturating_sub(cached_tokens),
            ),
            is_deferrable,
        }
    }

    fn checks(&self) -> impl Iterator<Item = &Check> {
        let profile = self
            .admission
            .classes
            .profiles()
            .get(usize::from(self.class.profile));
        let hinted = profile.zip(self.hints.class.as_ref());
        let names_class = hinted.is_some_and(|(profile, hint)| profile.knows(hint));
        self.admission
            .gates
            .of_request([self.class, self.unmarked_class], names_class)
    }

    /// What `check` does with the request when it has no room.
    fn verdict(&self, check: &Check, classification: Option<Classification>) -> Verdict {
        let tier = check
            .tier_header
            .as_ref()
            .and_then(|header| self.hints.labels.get(header));
        check.verdict(classification, tier.map(String::as_str))
    }

    fn waits_after(&self, verdict: Verdict) -> bool {
        verdict == Verdict::Wait || (verdict == Verdict::Refuse && self.is_deferrable)
    }

    fn new_pass(&self, id: RequestId, worker: WorkerId, cached_tokens: u32) -> Box<Pass> {
        let charges = self.checks().filter_map(|check| {
            let quota = check.quota()?;
            let tenant = self.hints.tenant(quota, self.request, self.admission);
            Some(QuotaCharge {
                check: check.id,
                cost: quota.cost(self.request, quota.limit_of(&tenant)?),
                tenant,
                waits: self.waits_after(self.verdict(check, Some(Classification::Overflow))),
            })
        });
        let quotas = QuotaRequest {
            request: id,
            owner: worker.0,
            charges: charges.collect(),
            is_reservation: self.request.purpose == Purpose::Reserve,
            ..QuotaRequest::default()
        };
        let has_quotas = !quotas.charges.is_empty();
        Box::new(Pass {
            step: if has_quotas {
                Step::NeedsQuotas
            } else {
                Step::NeedsBudgets
            },
            quotas: has_quotas.then_some(quotas),
            cached_tokens,
            prompt_tokens: self.request.tokens,
            ..Pass::default()
        })
    }
}

impl GateState {
    pub fn new(pool: &str, worker: WorkerId) -> Self {
        Self {
            allowances: BTreeMap::new(),
            debits: Debits::new(pool, worker),
            worker,
            unsent: BTreeSet::new(),
            unanswered: BTreeSet::new(),
            settlements: Vec::new(),
            progress: BTreeMap::new(),
            decisions: BTreeMap::new(),
        }
    }

    /// Takes the planner's request as far through the gates as it can go.
    pub fn admit(
        &mut self,
        id: RequestId,
        pass: &mut Option<Box<Pass>>,
        planner: &Planner<'_>,
    ) -> Result<(), PlacementError> {
        let (balancer, request) = (&*planner.balancer, &*planner.request);
        let (store, admission) = (&*balancer.store, &balancer.config.admission);
        // A retry has passed the gates with its first attempt.
        if admission.gates.checks().is_empty()
            || !request.purpose.needs_room()
            || !request.tried.is_empty()
        {
            return Ok(());
        }
        let cached_tokens = pass
            .as_ref()
            .map_or(planner.cached_tokens, |pass| pass.cached_tokens);
        let gated = GatedRequest::new(request, planner.context.hints, admission, cached_tokens);
        let pass = pass.get_or_insert_with(|| gated.new_pass(id, self.worker, cached_tokens));
        match pass.step {
            Step::NeedsQuotas => return Err(planner.wait(WaitCause::Quota).into()),
            Step::NeedsBudgets => {}
            Step::Passed | Step::Sent => return Ok(()),
        }

        let allowances = Vec::from_iter(gated.checks().filter_map(|check| {
            let published = self
                .allowances
                .get(&check.id)
                .filter(|_| balancer.trusts_shim);
            Some((check.id, check.allowance(published, balancer.fleet.size())?))
        }));
        let classification = pass.classification;
        let wait_at = |check, gate: Option<GateRefusal>| Wait {
            gate: gate.map(Box::new),
            is_deferred: gated.verdict(check, classification) == Verdict::Refuse,
            cached_tokens,
            ..planner.wait(WaitCause::Gate)
        };
        let waits_at = |check: &Check| gated.waits_after(gated.verdict(check, classification));
        let mut budgets = gated.checks().filter(|check| check.quota().is_none());
        let spent = match budgets.find(|check| waits_at(check)) {
            _ if allowances.is_empty() => None,
            // Whatever room there is belongs to those that already wait.
            Some(check) if planner.others_wait() => {
                let spent = self.debits.first_spent(store, &allowances);
                Some(spent.ok_or_else(|| wait_at(check, None))?)
            }
            _ => self
                .debits
                .take(store, &allowances)
                .map(|permit| pass.permit = permit)
                .err(),
        };
        let Some(check) = spent.and_then(|spent| admission.gates.check(spent)) else {
            pass.step = Step::Passed;
            return Ok(());
        };

        let reason = match (gated.verdict(check, classification), classification) {
            (Verdict::Drop, _) => GateReason::Dropped,
            (_, Some(Classification::Overflow)) => GateReason::QuotaExhausted,
            _ => GateReason::GateClosed,
        };
        let closed = self.stop(pass, check, reason, None);
        Err(match waits_at(check) {
            true => wait_at(check, Some(closed)).into(),
            false => Refusal::from(Overload::Gate(closed)).into(),
        })
    }

    /// Debits a request whose `reservation` has passed the budgets on its behalf. It still needs
    /// quotas of its own, since it may ask for more than was reserved.
    pub fn admit_reserved(
        &mut self,
        id: RequestId,
        balancer: &Balancer,
        request: &Request,
        hints: &RoutingHints,
        cached_tokens: u32,
        reservation: BookingHolder,
    ) -> Box<Pass> {
        let gated = GatedRequest::new(request, hints, &balancer.config.admission, cached_tokens);
        let unlimited = Vec::from_iter(gated.checks().filter_map(|check| {
            let epoch = check.allowance(self.allowances.get(&check.id), 0)?.epoch;
            Some((
                check.id,
                Allowance {
                    epoch,
                    count: u64::MAX,
                },
            ))
        }));
        let mut pass = gated.new_pass(id, self.worker, cached_tokens);
        if !unlimited.is_empty() {
            pass.permit = self
                .debits
                .take(&*balancer.store, &unlimited)
                .unwrap_or_default();
        }
        if let Some(quotas) = &mut pass.quotas {
            let (request, worker) = (reservation.request, reservation.owner.0);
            quotas.reservation = Some(QuotaRequestId {
                request,
                owner: worker,
            });
        }
        pass
    }

    /// Has the pass's quota request sent to the shim.
    pub fn request_quotas(&mut self, pass: &mut Pass, may_wait: bool) {
        if let Some(quotas) = &mut pass.quotas {
            quotas
                .charges
                .iter_mut()
                .for_each(|charge| charge.waits &= may_wait);
            self.unsent.insert(quotas.request);
            self.unanswered.insert(quotas.request);
        }
    }

    /// Returns `None` if the response changes nothing for its request.
    pub fn apply_response(
        &mut self,
        pass: &mut Pass,
        response: &QuotaResponse,
        gates: &Gates,
    ) -> Option<QuotaAnswer> {
        self.unanswered.remove(&response.request);
        if pass.step != Step::NeedsQuotas {
            return None;
        }
        let mut classification = Classification::Reserved;
        for failure in &response.failures {
            let Some((check, quota)) = gates
                .check(failure.check)
                .and_then(|check| Some((check, check.quota()?)))
            else {
                continue;
            };
            let reason = failure.reason();
            if quota.stops(reason) {
                let closed = self.stop(
                    pass,
                    check,
                    reason,
                    failure.room_in_millis.map(Duration::from_millis),
                );
                return Some(match response.is_waiting {
                    true => QuotaAnswer::Waiting(closed),
                    false => QuotaAnswer::Refused(closed),
                });
            }
            if reason == GateReason::Error {
                *self.decisions.entry((check.id, reason)).or_default() += 1;
            }
            if quota.is_exceeded_by(reason) {
                classification = Classification::Overflow;
            }
        }
        let quotas = pass.quotas.as_mut().filter(|_| !response.is_waiting)?;
        // A leased rate says nothing of the request's tenant.
        let mut checks = quotas
            .charges
            .iter()
            .filter_map(|charge| gates.check(charge.check));
        let has_tenant = checks.any(|check| check.tenant_header().is_some());
        quotas.charges.retain(|charge| {
            response
                .failures
                .iter()
                .all(|failure| failure.check != charge.check)
        });
        quotas.is_held = true;
        (pass.step, pass.classification) =
            (Step::NeedsBudgets, has_tenant.then_some(classification));
        Some(QuotaAnswer::Granted)
    }

    /// Takes the next request that needs its [`Pass::outage_response`].
    pub fn pop_unanswered(&mut self) -> Option<RequestId> {
        self.unanswered.pop_first()
    }

    /// Has the shim told what a running reply has used, once that exceeds the estimate.
    pub fn report_progress(&mut self, pass: &mut Pass, usage: Usage) {
        if let Some((tokens, quotas)) = pass.tokens(usage).zip(pass.quotas.as_mut())
            && quotas.charges.iter().any(|charge| charge.cost < tokens)
        {
            quotas.used = tokens;
            self.progress.insert(quotas.request, tokens);
        }
    }

    /// Gives back all that `pass` holds.
    pub fn release(&mut self, store: &dyn Store, pass: Pass, end: End) {
        if let Some(quotas) = &pass.quotas {
            let id = quotas.request;
            self.unanswered.remove(&id);
            self.progress.remove(&id);
            // Anthropic's streams announce one token before there is any.
            let has_output = pass.usage.output_tokens > Some(1);
            let settlement = Settlement {
                request: id,
                // The request that spends a reservation is charged in its place.
                has_started: pass.step == Step::Sent && !quotas.is_reservation,
                tokens: match end {
                    End::Declined | End::Failed if !has_output => Some(0),
                    _ => pass.tokens(pass.usage),
                },
            };
            if !self.unsent.remove(&id) {
                self.settlements.push(settlement);
            }
        }
        self.debits.give_back(store, pass.permit);
    }

    /// Whether a request, or another of its tenant's, waits for the next report.
    pub fn has_urgent_report(&self) -> bool {
        !self.unsent.is_empty() || !self.settlements.is_empty()
    }

    pub fn has_report(&self) -> bool {
        self.has_urgent_report()
            || !self.decisions.is_empty()
            || !self.progress.is_empty()
            || self.debits.has_news()
    }

    pub fn take_report<'a>(
        &mut self,
        pass_of: impl Fn(RequestId) -> Option<&'a Pass>,
    ) -> Option<GateReport> {
        let unsent = std::mem::take(&mut self.unsent).into_iter();
        let decisions = std::mem::take(&mut self.decisions).into_iter();
        let decisions = decisions.map(|((check, reason), count)| GateStops {
            check,
            reason: reason.into(),
            count,
        });
        let report = GateReport {
            quota_requests: unsent
                .filter_map(|id| pass_of(id)?.quotas.clone())
                .collect(),
            settlements: std::mem::take(&mut self.settlements),
            progress: std::mem::take(&mut self.progress),
            decisions: decisions.collect(),
        };
        (report != GateReport::default()).then_some(report)
    }

    /// Makes the next report complete, for a shim that knows nothing yet.
    pub fn restart_reports<'a>(&mut self, passes: impl Iterator<Item = &'a Pass>) {
        self.unsent
            .extend(passes.filter_map(|pass| Some(pass.quotas.as_ref()?.request)));
        self.settlements.clear();
        self.debits.forget_reports();
    }

    /// `check` stops the request. The metrics count each request once.
    fn stop(
        &mut self,
        pass: &mut Pass,
        check: &Check,
        reason: GateReason,
        room_in: Option<Duration>,
    ) -> GateRefusal {
        if !std::mem::replace(&mut pass.is_counted, true) {
            *self.decisions.entry((check.id, reason)).or_default() += 1;
        }
        GateRefusal {
            gate: check.name.clone(),
            reason,
            room_in,
        }
    }
}

impl Pass {
    pub fn has_token_quota(&self, gates: &Gates) -> bool {
        let charges = self.quotas.iter().flat_map(|quotas| &quotas.charges);
        let mut quotas = charges.filter_map(|charge| gates.check(charge.check)?.quota());
        quotas.any(|quota| matches!(quota.unit, Unit::Tokens { .. }))
    }

    /// What the quotas' outage rules answer in place of a shim.
    pub fn outage_response(&self, gates: &Gates) -> Option<QuotaResponse> {
        let QuotaRequest {
            request, charges, ..
        } = self.quotas.as_ref()?;
        let stops = |charge: &&QuotaCharge| {
            let quota = gates.check(charge.check).and_then(Check::quota);
            quota.is_some_and(|quota| quota.stops(GateReason::Error))
        };
        let failure = |charge: &QuotaCharge| QuotaFailure {
            check: charge.check,
            reason: GateReason::Error.into(),
            room_in_millis: None,
        };
        Some(QuotaResponse {
            request: *request,
            failures: charges.iter().map(failure).collect(),
            is_waiting: charges
                .iter()
                .find(stops)
                .is_some_and(|charge| charge.waits),
            ..QuotaResponse::default()
        })
    }

    /// The prompt and the output together, if the output is known.
    fn tokens(&self, usage: Usage) -> Option<u64> {
        // Engines that do not count report a prompt of no tokens.
        let prompt = usage.prompt_tokens.filter(|tokens| *tokens > 0);
        Some(u64::from(prompt.unwrap_or(self.prompt_tokens)) + u64::from(usage.output_tokens?))
    }
}
