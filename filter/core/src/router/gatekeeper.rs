//! One pool's gates as one worker sees them, and how far each request has come through them.
//!
//! A request first claims its quotas from the shim, which classifies it. Then it is debited to all
//! of its budgets at once. It keeps what it took until its reply ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hashbrown::HashMap;

use super::Forward;
use crate::config::Admission;
use crate::config::gate::{Check, Classification, Gates, Unit, Verdict};
use crate::inspect::reply::Usage;
use crate::model::messages::{
    Allowance, GateReason, GateReport, GateStops, QuotaCharge, QuotaFailure, QuotaRequest,
    QuotaRequestId, QuotaResponse, Settlement,
};
use crate::model::{
    BookingHolder, CheckId, ClassId, End, GateRefusal, Purpose, Request, RequestId, WorkerId,
};
use crate::placement::hints::Routing;
use crate::shared::debits::{Debits, Permit};
use crate::shared::store::Store;

pub(super) struct Gatekeeper {
    pub allowances: BTreeMap<CheckId, Allowance>,
    pub debits: Debits,
    owner: WorkerId,
    passes: HashMap<RequestId, Pass>,
    /// The claims that have yet to go out.
    unsent: BTreeSet<RequestId>,
    /// Those that have had no word, from the shim or from an outage rule.
    unanswered: BTreeSet<RequestId>,
    settlements: Vec<Settlement>,
    /// The tokens of running requests, of which the shim has yet to hear.
    progress: BTreeMap<RequestId, u64>,
    /// The reservations whose requests have ended or have their own quotas.
    pub spent_reservations: Vec<BookingHolder>,
    decisions: BTreeMap<(CheckId, GateReason), u64>,
}

#[derive(Default)]
struct Pass {
    progress: Progress,
    /// As on arrival, so that it stays in one class.
    cached_tokens: u32,
    prompt_tokens: u32,
    claim: Option<QuotaRequest>,
    classification: Option<Classification>,
    permit: Permit,
    /// Whether it is among the decisions.
    is_counted: bool,
    usage: Usage,
    /// Where it goes once it has its quotas, and the reservation that it spends.
    reserved: Option<Box<(Forward, BookingHolder)>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    #[default]
    New,
    Claiming,
    /// It has its quotas, and needs its budgets.
    Cleared,
    Through,
    Started,
}

/// A request before a pool's gates.
pub(super) struct Approach<'a> {
    pub id: RequestId,
    pub request: &'a Request,
    pub routing: &'a Routing,
    pub cached_tokens: u32,
    pub admission: &'a Admission,
    pub replicas: usize,
    /// False while the shim is silent, when its readings go stale.
    pub trusts_shim: bool,
    /// Whether there are waiters that it must not overtake.
    pub is_behind: bool,
}

/// Why a request is not through.
pub(super) enum Halt {
    /// Its claim must be [lodged](Gatekeeper::lodge).
    QuotaRequest,
    Wait {
        /// `None` if the gate is open, but others are ahead.
        shut: Option<GateRefusal>,
        is_deferred: bool,
        cached_tokens: u32,
    },
    Refuse(GateRefusal),
}

/// What a clearance means for its request.
pub(super) enum Answer {
    Cleared,
    /// It has its quotas, and a reservation had given it a replica.
    Reserved(Forward),
    Waiting(GateRefusal),
    Refused(GateRefusal),
}

impl Approach<'_> {
    fn verdict(&self, check: &Check, classification: Option<Classification>) -> Verdict {
        let tier = check
            .tier_header
            .as_ref()
            .and_then(|header| self.routing.labels.get(header));
        check.verdict(classification, tier.map(String::as_str))
    }

    /// Its checks, in order.
    fn checks(&self, class: ClassId) -> impl Iterator<Item = &Check> + Clone {
        let profiles = self.admission.classes.profiles();
        let named = profiles
            .get(usize::from(class.profile))
            .zip(self.routing.class.as_ref());
        let names_class = named.is_some_and(|(profile, hint)| profile.knows(hint));
        self.admission.gates.of_request(class, names_class)
    }

    /// `None` if it is under no quota.
    fn claim(&self, owner: WorkerId, class: ClassId, is_deferrable: bool) -> Option<QuotaRequest> {
        let charges = self.checks(class).filter_map(|check| {
            let quota = check.quota()?;
            let verdict = self.verdict(check, Some(Classification::Overflow));
            Some(QuotaCharge {
                check: check.id,
                tenant: self.routing.tenant(quota, self.admission),
                cost: quota.cost(self.request),
                waits: waits(verdict, is_deferrable),
            })
        });
        let claim = QuotaRequest {
            request: self.id,
            owner: owner.0,
            charges: charges.collect(),
            is_reservation: self.request.purpose == Purpose::Reserve,
            ..QuotaRequest::default()
        };
        Some(claim).filter(|claim| !claim.charges.is_empty())
    }
}

fn waits(verdict: Verdict, is_deferrable: bool) -> bool {
    verdict == Verdict::Wait || (verdict == Verdict::Refuse && is_deferrable)
}

impl Gatekeeper {
    pub fn new(pool: &str, owner: WorkerId) -> Self {
        Self {
            allowances: BTreeMap::new(),
            debits: Debits::new(pool, owner),
            owner,
            passes: HashMap::new(),
            unsent: BTreeSet::new(),
            unanswered: BTreeSet::new(),
            settlements: Vec::new(),
            progress: BTreeMap::new(),
            spent_reservations: Vec::new(),
            decisions: BTreeMap::new(),
        }
    }

    /// Takes a request as far through the gates as it can go.
    pub fn admit(&mut self, store: &dyn Store, approach: &Approach<'_>) -> Result<(), Halt> {
        let Approach {
            id,
            request,
            routing,
            admission,
            ..
        } = *approach;
        let pass = self.passes.entry(id).or_insert_with(|| Pass {
            cached_tokens: approach.cached_tokens,
            prompt_tokens: request.tokens,
            ..Pass::default()
        });
        let class = routing.classify(request, pass.cached_tokens, admission);
        let is_deferrable = admission
            .classes
            .class(class)
            .is_some_and(|class| class.is_deferrable);
        let checks = approach.checks(class);
        if pass.progress == Progress::New {
            pass.claim = approach.claim(self.owner, class, is_deferrable);
            pass.progress = pass
                .claim
                .as_ref()
                .map_or(Progress::Cleared, |_| Progress::Claiming);
        }
        match pass.progress {
            Progress::New | Progress::Claiming => return Err(Halt::QuotaRequest),
            Progress::Cleared => {}
            Progress::Through | Progress::Started => return Ok(()),
        }

        let allowance = |check: &Check| {
            let published = self
                .allowances
                .get(&check.id)
                .filter(|_| approach.trusts_shim);
            Some((check.id, check.allowance(published, approach.replicas)?))
        };
        let allowances = Vec::from_iter(checks.clone().filter_map(allowance));
        let verdict = |check: &Check| approach.verdict(check, pass.classification);
        let mut budgets = checks.filter(|check| check.quota().is_none());
        let would_wait = budgets.find(|check| waits(verdict(check), is_deferrable));
        let spent = match would_wait {
            _ if allowances.is_empty() => None,
            Some(check) if approach.is_behind => {
                let spent = self.debits.first_spent(store, &allowances);
                Some(spent.ok_or(Halt::Wait {
                    shut: None,
                    is_deferred: verdict(check) == Verdict::Refuse,
                    cached_tokens: pass.cached_tokens,
                })?)
            }
            _ => self
                .debits
                .take(store, &allowances)
                .map(|permit| pass.permit = permit)
                .err(),
        };
        let Some(check) = spent.and_then(|spent| admission.gates.check(spent)) else {
            pass.progress = Progress::Through;
            return Ok(());
        };

        let verdict = approach.verdict(check, pass.classification);
        let reason = match (verdict, pass.classification) {
            (Verdict::Drop, _) => GateReason::Dropped,
            (_, Some(Classification::Overflow)) => GateReason::QuotaExhausted,
            _ => GateReason::GateClosed,
        };
        pass.count(check.id, reason, &mut self.decisions);
        let shut = GateRefusal {
            gate: check.name.clone(),
            reason,
            room_in: None,
        };
        Err(match waits(verdict, is_deferrable) {
            true => Halt::Wait {
                shut: Some(shut),
                is_deferred: verdict == Verdict::Refuse,
                cached_tokens: pass.cached_tokens,
            },
            false => Halt::Refuse(shut),
        })
    }

    /// Debits a request whose `reservation` has passed the budgets for it.
    ///
    /// Its quotas it must claim itself, since it may ask for more than was reserved. If it has any,
    /// the caller must [hold](Self::hold_reserved) it, and this returns true.
    pub fn impose(
        &mut self,
        store: &dyn Store,
        approach: &Approach<'_>,
        reservation: BookingHolder,
    ) -> bool {
        let Approach {
            request,
            routing,
            admission,
            ..
        } = *approach;
        let class = routing.classify(request, approach.cached_tokens, admission);
        let unlimited = |check: &Check| {
            let epoch = check.allowance(self.allowances.get(&check.id), 0)?.epoch;
            let count = u64::MAX;
            Some((check.id, Allowance { epoch, count }))
        };
        let allowances = Vec::from_iter(approach.checks(class).filter_map(unlimited));
        let claim = approach
            .claim(self.owner, class, false)
            .map(|claim| QuotaRequest {
                reservation: Some(QuotaRequestId {
                    request: reservation.request,
                    owner: reservation.owner.0,
                }),
                ..claim
            });
        let has_quotas = claim.is_some();
        if has_quotas || !allowances.is_empty() {
            let pass = Pass {
                permit: self.debits.take(store, &allowances).unwrap_or_default(),
                prompt_tokens: request.tokens,
                claim,
                ..Pass::default()
            };
            self.passes.insert(approach.id, pass);
        }
        has_quotas
    }

    /// Keeps a booked request back, and its `reservation` open, until its claim is answered.
    pub fn hold_reserved(&mut self, id: RequestId, forward: Forward, reservation: BookingHolder) {
        if let Some(pass) = self.passes.get_mut(&id) {
            pass.progress = Progress::Claiming;
            pass.reserved = Some(Box::new((forward, reservation)));
            self.lodge(id, false);
        }
    }

    /// Has a request's claim sent to the shim.
    pub fn lodge(&mut self, id: RequestId, may_wait: bool) {
        if let Some(claim) = self
            .passes
            .get_mut(&id)
            .and_then(|pass| pass.claim.as_mut())
        {
            claim
                .charges
                .iter_mut()
                .for_each(|demand| demand.waits &= may_wait);
            self.unsent.insert(id);
            self.unanswered.insert(id);
        }
    }

    /// `None` if the request no longer needs an answer.
    pub fn answer(&mut self, clearance: &QuotaResponse, gates: &Gates) -> Option<Answer> {
        self.unanswered.remove(&clearance.request);
        let pass = self
            .passes
            .get_mut(&clearance.request)
            .filter(|pass| pass.progress == Progress::Claiming)?;
        let mut classification = Classification::Reserved;
        for miss in &clearance.failures {
            let Some((check, quota)) = gates
                .check(miss.check)
                .and_then(|check| Some((check, check.quota()?)))
            else {
                continue;
            };
            let reason = miss.reason();
            if quota.stops(reason) {
                pass.count(check.id, reason, &mut self.decisions);
                let shut = GateRefusal {
                    gate: check.name.clone(),
                    reason,
                    room_in: miss.room_in_millis.map(Duration::from_millis),
                };
                return Some(if clearance.is_waiting {
                    Answer::Waiting(shut)
                } else {
                    Answer::Refused(shut)
                });
            }
            if reason == GateReason::Error {
                *self.decisions.entry((check.id, reason)).or_default() += 1;
            }
            if quota.is_exceeded_by(reason) {
                classification = Classification::Overflow;
            }
        }
        if clearance.is_waiting {
            return None;
        }
        let claim = pass.claim.as_mut()?;
        let is_missed = |demand: &QuotaCharge| {
            clearance
                .failures
                .iter()
                .any(|miss| miss.check == demand.check)
        };
        claim.charges.retain(|demand| !is_missed(demand));
        claim.is_held = true;
        (pass.progress, pass.classification) = (Progress::Cleared, Some(classification));
        let Some((forward, reservation)) = pass.reserved.take().map(|reserved| *reserved) else {
            return Some(Answer::Cleared);
        };
        pass.progress = Progress::Started;
        self.spent_reservations.push(reservation);
        Some(Answer::Reserved(forward))
    }

    /// The outage rules' answer to a claim that no shim has answered.
    pub fn next_outage(&mut self, gates: &Gates) -> Option<QuotaResponse> {
        let request = self.unanswered.pop_first()?;
        let charges = &self.passes.get(&request)?.claim.as_ref()?.charges;
        let stops = |demand: &&QuotaCharge| {
            let quota = gates.check(demand.check).and_then(Check::quota);
            quota.is_some_and(|quota| quota.stops(GateReason::Error))
        };
        let miss = |demand: &QuotaCharge| QuotaFailure {
            check: demand.check,
            reason: GateReason::Error.into(),
            room_in_millis: None,
        };
        Some(QuotaResponse {
            request,
            failures: charges.iter().map(miss).collect(),
            is_waiting: charges
                .iter()
                .find(stops)
                .is_some_and(|demand| demand.waits),
            ..QuotaResponse::default()
        })
    }

    pub fn started(&mut self, id: RequestId) {
        if let Some(pass) = self.passes.get_mut(&id) {
            pass.progress = Progress::Started;
        }
    }

    pub fn counts_tokens(&self, id: RequestId, gates: &Gates) -> bool {
        let claim = self.passes.get(&id).and_then(|pass| pass.claim.as_ref());
        let charges = claim.iter().flat_map(|claim| &claim.charges);
        let mut quotas = charges.filter_map(|demand| gates.check(demand.check)?.quota());
        quotas.any(|quota| matches!(quota.unit, Unit::Tokens { .. }))
    }

    pub fn holds_reserved(&self, id: RequestId) -> bool {
        self.passes
            .get(&id)
            .is_some_and(|pass| pass.reserved.is_some())
    }

    pub fn is_using(&mut self, id: RequestId, usage: Usage) {
        if let Some(pass) = self.passes.get_mut(&id)
            && let Some(tokens) = pass.tokens(usage)
            && let Some(claim) = &mut pass.claim
            && claim.charges.iter().any(|demand| demand.cost < tokens)
        {
            claim.used = tokens;
            self.progress.insert(id, tokens);
        }
    }

    pub fn used(&mut self, id: RequestId, usage: Usage) {
        if let Some(pass) = self.passes.get_mut(&id) {
            pass.usage = usage;
        }
    }

    /// Gives back what a request holds.
    pub fn close(&mut self, store: &dyn Store, id: RequestId, end: End) {
        let Some(pass) = self.passes.remove(&id) else {
            return;
        };
        self.unanswered.remove(&id);
        self.progress.remove(&id);
        self.spent_reservations
            .extend(pass.reserved.as_ref().map(|reserved| reserved.1));
        if let Some(claim) = &pass.claim
            && !self.unsent.remove(&id)
        {
            // Anthropic's streams announce one token before there is any.
            let has_output = pass.usage.output_tokens > Some(1);
            self.settlements.push(Settlement {
                request: id,
                // The request that spends a reservation has a claim of its own.
                has_started: pass.progress == Progress::Started && !claim.is_reservation,
                tokens: match end {
                    End::Declined | End::Failed if !has_output => Some(0),
                    _ => pass.tokens(pass.usage),
                },
            });
        }
        self.debits.give_back(store, pass.permit);
    }

    /// Whether a request, this one or another of its tenant's, waits on the next report.
    pub fn has_urgent_news(&self) -> bool {
        !self.unsent.is_empty() || !self.settlements.is_empty()
    }

    pub fn has_news(&self) -> bool {
        self.has_urgent_news()
            || !self.decisions.is_empty()
            || !self.progress.is_empty()
            || self.debits.has_news()
    }

    pub fn take_report(&mut self) -> GateReport {
        let unsent = std::mem::take(&mut self.unsent).into_iter();
        let decisions = std::mem::take(&mut self.decisions).into_iter();
        GateReport {
            quota_requests: unsent
                .filter_map(|id| self.passes.get(&id)?.claim.clone())
                .collect(),
            settlements: std::mem::take(&mut self.settlements),
            progress: std::mem::take(&mut self.progress),
            decisions: decisions
                .map(|((check, reason), count)| GateStops {
                    check,
                    reason: reason.into(),
                    count,
                })
                .collect(),
        }
    }

    /// A new stream knows of no claim.
    pub fn forget_reports(&mut self) {
        let claimants = self.passes.iter().filter(|(_, pass)| pass.claim.is_some());
        self.unsent = claimants.map(|(id, _)| *id).collect();
        self.settlements.clear();
        self.debits.forget_reports();
    }
}

impl Pass {
    /// `None` if the output is unknown.
    fn tokens(&self, usage: Usage) -> Option<u64> {
        // Engines that do not count report a prompt of no tokens.
        let prompt = usage.prompt_tokens.filter(|tokens| *tokens > 0);
        Some(u64::from(prompt.unwrap_or(self.prompt_tokens)) + u64::from(usage.output_tokens?))
    }

    fn count(
        &mut self,
        check: CheckId,
        reason: GateReason,
        decisions: &mut BTreeMap<(CheckId, GateReason), u64>,
    ) {
        if !std::mem::replace(&mut self.is_counted, true) {
            *decisions.entry((check, reason)).or_default() += 1;
        }
    }
}
