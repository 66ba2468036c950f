//! One pool as one worker sees it: its fleet, ledger, index and policy, joined into placements.

use std::collections::BTreeMap;

use prost::Message;

use super::shortlist::{Shortlist, WEIGH_ALL};
use super::waiters::{Wait, Waiters};
use crate::Rng;
use crate::classes::ClassId;
use crate::config::{Admission, PoolConfig, ReplicaUrl};
use crate::decide::{Decision, Leg, Supply, Threshold, Turn, View, decide};
use crate::fleet::{Fleet, Slot};
use crate::hints;
use crate::index::{Index, Path, Popularity};
use crate::ledger::{
    Booking, Claim, End, Headcount, Ledger, Outdated, Owner, Roster, Stamp, Touch,
};
use crate::link::{Membership, PoolReport, Traffic};
use crate::policy::{Candidate, Policy};
use crate::refusal::Refusal;
use crate::request::Request;
use crate::store::{self, Store};
use crate::time::Time;

/// How often a decision is made again because another worker booked the same replica.
const MAX_REDECISIONS: usize = 4;
/// A prompt is stamped again at its end if this fraction of the cache turned over while it ran.
const RESTAMP_FRACTION: u64 = 16;

pub(super) struct Pool {
    pub name: String,
    pub fleet: Fleet,
    pub admission: Admission,
    pub waiters: Waiters,
    pub headcount: Headcount,
    /// False while the shim is silent, when its verdicts on dead replicas go stale.
    pub trusts_shim: bool,
    policy: Box<dyn Policy>,
    ledger: Ledger,
    index: Index,
    popularity: Popularity,
    shortlist: Shortlist,
    traffic: BTreeMap<u32, Traffic>,
    /// Scratch space: the tokens of the current prompt that each slot holds.
    cached: Vec<u32>,
}

/// Why a request is being decided.
#[derive(Clone, Copy)]
pub(super) enum Ask {
    Arrive,
    /// It waited for the fleet or a gate, and now comes to the queue.
    Resume,
    /// Its turn has come, and `slot` is said to have room.
    Grant {
        slot: Option<Slot>,
    },
}

/// The replicas that a request is limited to, or that must be among its candidates.
#[derive(Clone, Copy)]
enum Scope {
    Any { including: Option<Slot> },
    Pinned(Slot),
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
            trusts_shim: true,
            policy: config.policy.build(&config.kv_cost),
            ledger: Ledger::new(&config.name, owner),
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
        request: &mut Request,
        routing: &hints::Routing,
        ask: Ask,
        now: Time,
        rng: &mut Rng,
    ) -> Result<Booking, Unplaced> {
        request.estimate_tokens(self.fleet.bytes_per_token(request.model.as_deref()));
        let mut path = Path::default();
        if self.policy.uses_prefixes() {
            path = self.index.look_up(store, request);
            if let Ask::Arrive = ask {
                let replicas = self.fleet.serving(None).map_or(0, <[Slot]>::len);
                request.popular_tokens = self.popularity.observe(request, &path, replicas);
            }
        }
        let pin = self.pin(request, routing);
        let including = if let Ask::Grant { slot } = ask {
            slot
        } else {
            None
        };
        let scope = pin.map_or(Scope::Any { including }, Scope::Pinned);
        let mut redecisions = 0;
        loop {
            let candidates = self.survey(store, request, &path, scope, now);
            let supply = match &candidates {
                _ if self.fleet.membership().is_none() => Supply::FleetUnknown,
                None => Supply::ModelUnknown,
                Some(candidates) => Supply::Candidates(candidates),
            };
            let candidates = candidates.as_deref().unwrap_or_default();
            let cached_tokens = candidates
                .iter()
                .map(|candidate| candidate.cached_tokens)
                .max()
                .unwrap_or(0);
            let turn = match ask {
                Ask::Grant { .. } => Turn::Granted,
                _ if request.is_query => Turn::Granted,
                _ => {
                    let threshold = Threshold::of(
                        &self.admission,
                        self.classify(request, routing, cached_tokens),
                    );
                    // With no threshold and no limit, it competes with no waiter for anything.
                    let competes = threshold.exists() || self.fleet.has_request_limits();
                    let is_behind = competes
                        && self
                            .headcount
                            .others_wait(store, matches!(ask, Ask::Resume));
                    Turn::Arriving {
                        threshold,
                        is_behind,
                    }
                }
            };
            let leg = match decide(
                request,
                &View {
                    supply,
                    policy: &*self.policy,
                    turn,
                },
                now,
                rng,
            ) {
                Decision::Go(plan) => plan.leg,
                Decision::Wait(cause) => {
                    let prefill_rate = self.ledger.pool_rate();
                    return Err(Unplaced::Wait(Wait {
                        cause,
                        since: now,
                        cached_tokens,
                        prefill_rate,
                        pin,
                    }));
                }
                Decision::Refuse(refusal) => return Err(Unplaced::Refuse(refusal)),
            };
            match self.book(
                store,
                request,
                &path,
                &leg,
                redecisions >= MAX_REDECISIONS,
                now,
            ) {
                Ok(booking) => {
                    self.record(store, request, path, leg.replica.slot, booking.stamp);
                    return Ok(booking);
                }
                Err(Outdated) => redecisions += 1,
            }
        }
    }

    pub fn classify(
        &self,
        request: &Request,
        routing: &hints::Routing,
        cached_tokens: u32,
    ) -> ClassId {
        let uncached = request.tokens.saturating_sub(cached_tokens);
        self.admission.classes.classify(
            request.model.as_deref(),
            routing.class.as_deref(),
            uncached,
        )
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
    pub fn back_off(&mut self, store: &dyn Store, slot: Slot, was_query: bool, now: Time) {
        if self.fleet.member(slot).is_some() {
            self.traffic(slot).reentries += 1;
            if !was_query {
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
    }

    pub fn review_speed(&mut self) {
        self.ledger.review_speed(&self.fleet);
    }

    pub fn has_news(&self) -> bool {
        !self.traffic.is_empty() || self.ledger.has_changes() || self.waiters.has_news()
    }

    pub fn take_report(&mut self, now: Time) -> PoolReport {
        PoolReport {
            pages: self.ledger.take_changes(now),
            traffic: std::mem::take(&mut self.traffic),
            queue: self.waiters.take_report(now),
        }
    }

    pub fn forget_reports(&mut self) {
        self.ledger.forget_reports();
        self.waiters.forget_reports();
    }

    fn follow(&mut self, store: &dyn Store, membership: Membership) {
        if self.fleet.adopt(membership)
            && let Some(membership) = self.fleet.membership()
        {
            self.ledger.follow(store, &membership.members);
        }
    }

    /// The replica that a trusted hint names, if it serves the request's model.
    fn pin(&self, request: &Request, routing: &hints::Routing) -> Option<Slot> {
        let url = routing
            .replica
            .as_ref()?
            .parse::<ReplicaUrl>()
            .ok()?
            .to_string();
        let mut serving = self
            .fleet
            .serving(request.model.as_deref())?
            .iter()
            .copied();
        serving.find(|slot| {
            self.fleet
                .member(*slot)
                .is_some_and(|member| member.url == url)
        })
    }

    /// The candidates as shared data has them now, or `None` for an unknown model.
    fn survey(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        scope: Scope,
        now: Time,
    ) -> Option<Vec<Candidate>> {
        let Self {
            fleet,
            ledger,
            cached,
            trusts_shim,
            ..
        } = self;
        let measure = |ledger: &Ledger, cached: &mut Vec<u32>| {
            cached.clear();
            cached.resize(fleet.slots(), 0);
            path.cached_tokens(request, |slot| ledger.horizon(slot), cached);
        };
        let mut slots = fleet.serving(request.model.as_deref())?;
        let shortlisted;
        if let Scope::Pinned(slot) = scope {
            shortlisted = vec![slot];
            slots = &shortlisted;
        } else if let Scope::Any { including } = scope
            && slots.len() > WEIGH_ALL
        {
            measure(ledger, cached);
            shortlisted = self.shortlist.draw(slots, cached, including, |slot| {
                !request.tried.contains(&slot)
                    && fleet
                        .member(slot)
                        .is_some_and(|member| member.reachable || !*trusts_shim)
            });
            slots = &shortlisted;
        }
        ledger.refresh(store, slots);
        measure(ledger, cached);

        let candidates = slots
            .iter()
            .filter_map(|slot| fleet.member(*slot))
            .map(|member| {
                let mut candidate = ledger.candidate(member, now);
                let foreign = fleet.foreign_load(candidate.id.slot);
                candidate.cached_tokens = cached
                    .get(usize::from(candidate.id.slot))
                    .copied()
                    .unwrap_or(0);
                candidate.requests = candidate.requests.saturating_add(foreign.requests);
                candidate.pinned_tokens = candidate
                    .pinned_tokens
                    .saturating_add(foreign.pinned_tokens);
                // Engines do not say how long their waiting prompts are; take them to be like this one.
                candidate.backlog_tokens += f64::from(foreign.waiting) * f64::from(request.tokens);
                candidate.reachable |= !*trusts_shim;
                candidate
            });
        Some(candidates.collect())
    }

    fn book(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
        leg: &Leg,
        insist: bool,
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
            max_ongoing_requests: self
                .fleet
                .member(slot)
                .and_then(|member| member.max_ongoing_requests),
            touch: self.is_indexed(request, slot).then_some(touch),
            insist,
        };
        let booking = self.ledger.book(store, &claim, now)?;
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

    /// An engine rejects a prompt that is larger than its cache, so that one evicts nothing.
    fn is_indexed(&self, request: &Request, slot: Slot) -> bool {
        self.policy.uses_prefixes()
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
