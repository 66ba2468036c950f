//! One pool as one worker sees it: its fleet, ledger, index and policy, joined into placements.

mod survey;

use std::collections::BTreeMap;

use prost::Message;

use super::adapters::Placements;
use super::gatekeeper::{Approach, Gatekeeper, Halt};
use super::shortlist::Shortlist;
use super::waiters::{Wait, Waiters};
use crate::Rng;
use crate::config::{Admission, PoolConfig};
use crate::decide::{Cause, Decision, Leg, Supply, Threshold, Turn, View, decide};
use crate::fleet::{Fit, Fleet, Slot};
use crate::hints;
use crate::index::{Index, Path, Popularity};
use crate::ledger::{
    Booking, Claim, End, Headcount, Ledger, Outdated, Owner, Roster, Stamp, Touch,
};
use crate::link::{GateReport, Membership, PoolReport, QueueReport, Traffic};
use crate::policy::Policy;
use crate::refusal::{Overload, Refusal};
use crate::request::{Purpose, Request, RequestId};
use crate::store::{self, Store};
use crate::time::Time;

/// How often a decision is made again because another worker booked the same replica.
const MAX_REDECISIONS: usize = 4;
/// A prompt is stamped again at its end if this fraction of the cache turned over while it ran.
const RESTAMP_FRACTION: u64 = 16;

/// The most fulfilment times kept for a shim that is away.
const MAX_UNREPORTED: usize = 10_000;

pub(super) struct Pool {
    pub name: String,
    pub fleet: Fleet,
    pub admission: Admission,
    pub waiters: Waiters,
    pub headcount: Headcount,
    pub gatekeeper: Gatekeeper,
    /// False while the shim is silent, when its verdicts on dead replicas go stale.
    pub trusts_shim: bool,
    /// The reservations that this worker holds.
    pub reserved: u32,
    /// As the document has it.
    pub config: PoolConfig,
    /// The live settings in effect.
    settings: String,
    policy: Box<dyn Policy>,
    ledger: Ledger,
    index: Index,
    popularity: Popularity,
    shortlist: Shortlist,
    traffic: BTreeMap<u32, Traffic>,
    fulfilment_micros: Vec<u64>,
    /// Scratch space: the tokens of the current prompt that each slot holds.
    cached: Vec<u32>,
}

/// Why a request is being decided.
#[derive(Clone, Copy)]
pub(super) enum Ask {
    Arrive,
    /// It has its quotas, and arrives again.
    Return,
    /// It waited for the fleet, and now comes to the queue.
    Resume,
    /// Its turn has come, and `slot` is said to have room.
    Grant {
        slot: Option<Slot>,
    },
}

/// What may stop a booking.
#[derive(Clone, Copy)]
struct Terms {
    limit: Option<u32>,
    /// Book even if another worker has chosen the same replica since the decision.
    insist: bool,
}

/// Why a request got no booking.
pub(super) enum Unplaced {
    Wait(Wait),
    Refuse(Refusal),
}

impl Pool {
    pub fn new(config: &PoolConfig, owner: Owner) -> Self {
        Self {
            name: config.name.clone(),
            fleet: Fleet::default(),
            admission: config.admission.clone(),
            waiters: Waiters::default(),
            headcount: Headcount::new(&config.name, owner),
            gatekeeper: Gatekeeper::new(&config.name, owner),
            trusts_shim: true,
            reserved: 0,
            config: config.clone(),
            settings: String::new(),
            policy: config.policy.build(),
            ledger: Ledger::new(&config.name, owner, config.hang_timeout),
            fulfilment_micros: Vec::new(),
            index: Index::new(&config.name),
            popularity: Popularity::default(),
            shortlist: Shortlist::default(),
            traffic: BTreeMap::new(),
            cached: Vec::new(),
        }
    }

    /// Decides, books and records the choice. The prefix is matched anew each time.
    pub fn place(
        &mut self,
        store: &dyn Store,
        (id, request): (RequestId, &mut Request),
        routing: &hints::Routing,
        ask: Ask,
        now: Time,
        rng: &mut Rng,
    ) -> Result<Booking, Unplaced> {
        let path = self.match_prefix(store, request);
        if matches!(ask, Ask::Arrive) && self.policy.uses_prefixes() {
            let replicas = self.fleet.serving(None).map_or(0, <[Slot]>::len);
            request.popular_tokens = self.popularity.observe(request, &path, replicas);
        }
        let scope = self.scope(request, routing, ask);
        let mut redecisions = 0;
        loop {
            let candidates = self.survey(store, request, &path, &scope, now);
            let supply = match &candidates {
                _ if self.fleet.membership().is_none() => Supply::FleetUnknown,
                None => Supply::ModelUnknown,
                _ if self.fleet.is_unavailable() => Supply::Unavailable,
                Some(candidates) => Supply::Candidates(candidates),
            };
            let candidates = candidates.as_deref().unwrap_or_default();
            let cached_tokens = candidates
                .iter()
                .map(|candidate| candidate.cached_tokens)
                .max()
                .unwrap_or(0);
            let wait = |cause| Wait {
                cached_tokens,
                prefill_rate: self.ledger.pool_rate(),
                pin: scope.pin,
                subset: scope.subset.clone().unwrap_or_default(),
                ..Wait::undecided(cause, now)
            };
            let others_wait = || match ask {
                Ask::Grant { .. } => false,
                _ => self
                    .headcount
                    .others_wait(store, matches!(ask, Ask::Resume)),
            };
            let is_gated = !self.admission.gates.checks().is_empty()
                && matches!(supply, Supply::Candidates(_))
                && request.purpose.needs_room()
                && request.tried.is_empty();
            if is_gated {
                let approach = Approach {
                    id,
                    request,
                    routing,
                    cached_tokens,
                    admission: &self.admission,
                    replicas: self.fleet.serving(None).map_or(0, <[Slot]>::len),
                    trusts_shim: self.trusts_shim,
                    is_behind: &others_wait,
                };
                self.gatekeeper
                    .admit(store, &approach)
                    .map_err(|halt| match halt {
                        Halt::Claim => Unplaced::Wait(wait(Cause::Quota)),
                        Halt::Wait {
                            shut,
                            is_deferred,
                            cached_tokens,
                        } => Unplaced::Wait(Wait {
                            shut: shut.map(Box::new),
                            is_deferred,
                            cached_tokens,
                            ..wait(Cause::Gate)
                        }),
                        Halt::Refuse(shut) => Unplaced::Refuse(Overload::Gate(shut).into()),
                    })?;
            }
            let class = routing.classify(request, cached_tokens, &self.admission);
            let threshold = Threshold::of(&self.admission, class);
            let turn = match ask {
                Ask::Arrive | Ask::Return | Ask::Resume if request.purpose.needs_room() => {
                    // With no threshold and no limit, it competes with no waiter for anything.
                    let competes = threshold.exists() || self.fleet.has_request_limits();
                    Turn::Arriving {
                        is_behind: competes && others_wait(),
                    }
                }
                _ => Turn::Granted,
            };
            let view = View {
                supply,
                policy: &*self.policy,
                threshold,
                turn,
            };
            let leg = match decide(request, &view, now, rng) {
                Decision::Go(plan) => plan.leg,
                Decision::Wait(cause) => return Err(Unplaced::Wait(wait(cause))),
                Decision::Refuse(refusal) => return Err(Unplaced::Refuse(refusal)),
            };
            let limit = self
                .fleet
                .member(leg.replica.slot)
                .and_then(|member| member.max_ongoing_requests);
            let terms = Terms {
                limit,
                insist: redecisions >= MAX_REDECISIONS,
            };
            match self.book(store, request, &path, &leg, terms, now) {
                Ok(booking) => return Ok(self.commit(store, request, path, booking, now)),
                Err(Outdated) => redecisions += 1,
            }
        }
    }

    /// Books a request whose replica is settled already, whatever its limits say.
    pub fn impose(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        slot: Slot,
        now: Time,
    ) -> Option<Booking> {
        let path = self.match_prefix(store, request);
        let candidate = self.candidates(store, request, &path, &[slot], now).pop()?;
        let terms = Terms {
            limit: None,
            insist: true,
        };
        let booking = self
            .book(
                store,
                request,
                &path,
                &Leg::on(&candidate, request),
                terms,
                now,
            )
            .ok()?;
        Some(self.commit(store, request, path, booking, now))
    }

    pub fn fit(&self, model: Option<&str>) -> Fit {
        let is_declared = self
            .config
            .models
            .iter()
            .any(|declared| Some(&**declared) == model);
        self.fleet
            .fit(model)
            .max(if is_declared { Fit::Known } else { Fit::None })
    }

    /// A request got its first replica.
    pub fn fulfilled(&mut self, arrived: Time, now: Time) {
        if self.fulfilment_micros.len() < MAX_UNREPORTED {
            self.fulfilment_micros
                .push(now.since(arrived).as_micros() as u64);
        }
    }

    pub fn first_token(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: &mut Booking,
        now: Time,
    ) {
        if booking.is_prefilling() {
            self.count_prefill(request, booking);
            self.ledger.first_token(store, booking, now);
        }
    }

    pub fn settle(
        &mut self,
        store: &dyn Store,
        request: &Request,
        booking: Booking,
        end: End,
        now: Time,
    ) {
        let slot = booking.replica().slot;
        let End::Answered { output_tokens } = end else {
            if end == End::Failed && self.fleet.member(slot).is_some() {
                self.traffic(slot).failures += 1;
            }
            self.ledger.settle(store, booking, end, None, now);
            return;
        };
        if booking.is_prefilling() {
            self.count_prefill(request, &booking);
        }
        let output = output_tokens.unwrap_or(0);
        let cache_tokens = self.cache_tokens(slot);
        // An engine pins a running prompt, which starts to age only now.
        let turnover = self.ledger.clock(slot).saturating_sub(booking.stamp);
        if self.is_indexed(request, slot) && turnover > cache_tokens / RESTAMP_FRACTION {
            let path = self.index.look_up(store, request);
            let reused = &path.reuse(request, slot, self.ledger.horizon(slot));
            let touch = Touch {
                tokens: request.tokens.saturating_add(output),
                reused,
                cache_tokens,
            };
            if let Some(stamp) = self.ledger.settle(store, booking, end, Some(touch), now) {
                self.record(store, request, path, slot, stamp);
            }
        } else {
            let touch = Touch {
                tokens: output,
                reused: &[],
                cache_tokens,
            };
            self.ledger.settle(
                store,
                booking,
                end,
                self.is_indexed(request, slot).then_some(touch),
                now,
            );
        }
    }

    /// `slot`'s replica refused the connection or the work. Envoy does not say which.
    pub fn back_off(&mut self, store: &dyn Store, slot: Slot, purpose: Purpose, now: Time) {
        if self.fleet.member(slot).is_some() {
            self.traffic(slot).reentries += 1;
            if purpose.needs_room() {
                self.ledger
                    .back_off(store, slot, self.admission.backoff, now);
            }
        }
    }

    /// Takes a membership from the shim, and keeps it for workers that start while the shim is away.
    pub fn adopt(&mut self, store: &dyn Store, membership: Membership) {
        let key = store::key(&self.name, "members");
        store::update(store, &key, store.get(&key), |stored| {
            let is_newer =
                Membership::decode(stored).is_ok_and(|stored| stored.version >= membership.version);
            (
                if is_newer {
                    stored.to_vec()
                } else {
                    membership.encode_to_vec()
                },
                (),
            )
        });
        self.follow(store, membership);
    }

    /// Takes the membership that another worker kept.
    pub fn recall(&mut self, store: &dyn Store) {
        if let Ok(stored) =
            Membership::decode(&*store.get(&store::key(&self.name, "members")).bytes)
        {
            self.follow(store, stored);
        }
    }

    pub fn audit(&mut self, store: &dyn Store, roster: &Roster) {
        self.ledger.audit(store, roster);
        self.headcount.audit(store, roster);
        self.gatekeeper.debits.audit(store, roster);
    }

    pub fn review_speed(&mut self) {
        self.ledger.review_speed(&self.fleet);
    }

    pub fn has_news(&self) -> bool {
        !self.traffic.is_empty()
            || self.ledger.has_changes()
            || self.waiters.has_news()
            || self.gatekeeper.has_news()
    }

    pub fn take_report(&mut self, now: Time) -> PoolReport {
        PoolReport {
            pages: self.ledger.take_changes(now),
            traffic: std::mem::take(&mut self.traffic),
            queue: QueueReport {
                debits: self.gatekeeper.debits.take_report(),
                ..self.waiters.take_report(now)
            },
            gates: Some(self.gatekeeper.take_report())
                .filter(|news| *news != GateReport::default()),
            reserved: self.reserved,
            fulfilment_micros: std::mem::take(&mut self.fulfilment_micros),
        }
    }

    pub fn forget_reports(&mut self) {
        self.ledger.forget_reports();
        self.waiters.forget_reports();
        self.gatekeeper.forget_reports();
    }

    fn follow(&mut self, store: &dyn Store, membership: Membership) {
        if self.fleet.adopt(membership)
            && let Some(membership) = self.fleet.membership()
        {
            self.ledger.follow(store, &membership.members);
            if membership.settings != self.settings {
                self.settings = membership.settings.clone();
                self.reconfigure();
            }
        }
    }

    /// The shim has checked the settings, but against a newer document perhaps.
    fn reconfigure(&mut self) {
        let live = serde_json::from_str(&self.settings).ok();
        let live = live.and_then(|live| self.config.with_settings(&live).ok());
        let config = live.as_ref().unwrap_or(&self.config);
        self.policy = config.policy.build();
        self.admission = config.admission.clone();
        self.ledger.set_hang_timeout(config.hang_timeout);
    }

    /// Fills in what the pool knows of `request`, and looks its prompt up.
    fn match_prefix(&self, store: &dyn Store, request: &mut Request) -> Path {
        let model = request.model.as_deref();
        request.adapter = request.adapter.or_else(|| self.fleet.adapter(model?));
        request.estimate_tokens(self.fleet.bytes_per_token(model));
        match self.policy.uses_prefixes() {
            true => self.index.look_up(store, request),
            false => Path::default(),
        }
    }

    /// Lets the next decision know what `booking` puts on its replica.
    fn commit(
        &self,
        store: &dyn Store,
        request: &Request,
        path: Path,
        booking: Booking,
        now: Time,
    ) -> Booking {
        self.record(store, request, path, booking.replica().slot, booking.stamp);
        if let Some(adapter) = request.adapter {
            Placements::record(store, &self.name, adapter, booking.replica(), now);
        }
        booking
    }

    fn book(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        leg: &Leg,
        terms: Terms,
        now: Time,
    ) -> Result<Booking, Outdated> {
        let slot = leg.replica.slot;
        let reused = &path.reuse(request, slot, self.ledger.horizon(slot));
        let touch = Touch {
            tokens: request.tokens,
            reused,
            cache_tokens: self.cache_tokens(slot),
        };
        let claim = Claim {
            leg,
            request,
            max_ongoing_requests: terms.limit,
            touch: self.is_indexed(request, slot).then_some(touch),
            insist: terms.insist,
        };
        let booking = self.ledger.book(store, &claim, now)?;
        if request.purpose == Purpose::Reserve {
            return Ok(booking);
        }
        let traffic = self.traffic(slot);
        traffic.requests += 1;
        traffic.prompt_tokens += u64::from(request.tokens);
        traffic.cached_tokens += u64::from(leg.cached_tokens);
        Ok(booking)
    }

    fn record(&self, store: &dyn Store, request: &Request, path: Path, slot: Slot, stamp: Stamp) {
        if self.is_indexed(request, slot) {
            // A replica that has left holds nothing.
            let horizon = |slot| {
                self.fleet
                    .member(slot)
                    .map_or(Stamp::MAX, |_| self.ledger.horizon(slot))
            };
            self.index
                .record(store, request, path, (slot, stamp), horizon);
        }
    }

    /// An engine rejects a prompt that is larger than its cache, so that one evicts nothing. Nor does
    /// a reservation, until it is spent.
    fn is_indexed(&self, request: &Request, slot: Slot) -> bool {
        self.policy.uses_prefixes()
            && request.purpose != Purpose::Reserve
            && (1..=self.cache_tokens(slot)).contains(&request.tokens.into())
    }

    fn cache_tokens(&self, slot: Slot) -> u64 {
        self.fleet
            .member(slot)
            .map_or(0, |member| member.cache_tokens)
    }

    fn count_prefill(&mut self, request: &Request, booking: &Booking) {
        let size = request.prompt.size;
        if size.weight() > 0 {
            let traffic = self.traffic(booking.replica().slot);
            traffic.prefilled_prompts += 1;
            traffic.prefilled_text_bytes += u64::from(size.text_bytes);
            traffic.prefilled_known_tokens += u64::from(size.known_tokens());
        }
    }

    fn traffic(&mut self, slot: Slot) -> &mut Traffic {
        self.traffic.entry(slot.into()).or_default()
    }
}
