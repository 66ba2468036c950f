//! One pool as one worker sees it: its fleet, ledger, index and policy, joined into placements.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;

use super::shortlist::{Shortlist, WEIGH_ALL};
use crate::Rng;
use crate::config::PoolConfig;
use crate::decide::{Cause, Decision, Leg, Supply, View, decide};
use crate::fleet::{Fleet, Slot};
use crate::index::{Index, Path, Popularity};
use crate::ledger::{Booking, Claim, End, Ledger, Outdated, Owner, Roster, Stamp, Touch};
use crate::link::{Membership, PoolReport, Traffic};
use crate::policy::{Candidate, Policy};
use crate::refusal::Refusal;
use crate::request::{Delivery, Request};
use crate::scheduler::Scheduler;
use crate::store::{self, Store};
use crate::time::Time;

/// Long enough for the shim to probe a replica that refused a connection and give its own verdict.
const SHUN: Duration = Duration::from_secs(2);
/// How often a decision is made again because another worker booked the same replica.
const MAX_REDECISIONS: usize = 4;
/// A prompt is stamped again at its end if this fraction of the cache turned over while it ran.
const RESTAMP_FRACTION: u64 = 16;

pub(super) struct Pool {
    pub name: String,
    pub fleet: Fleet,
    pub scheduler: Scheduler,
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

/// Why a request got no booking.
pub(super) enum Unplaced {
    Wait(Cause),
    Refuse(Refusal),
}

impl Pool {
    pub fn new(config: &PoolConfig, owner: Owner) -> Self {
        Self {
            name: config.name.clone(),
            fleet: Fleet::default(),
            scheduler: Scheduler::default(),
            trusts_shim: true,
            policy: config.policy.build(),
            ledger: Ledger::new(&config.name, owner),
            index: Index::new(&config.name),
            popularity: Popularity::default(),
            shortlist: Shortlist::default(),
            traffic: BTreeMap::new(),
            cached: Vec::new(),
        }
    }

    /// Decides, books and records the choice.
    pub fn place(
        &mut self,
        store: &dyn Store,
        request: &mut Request,
        now: Time,
        rng: &mut Rng,
    ) -> Result<Booking, Unplaced> {
        request.estimate_tokens(self.fleet.bytes_per_token(request.model.as_deref()));
        let mut path = Path::default();
        if self.policy.uses_prefixes() {
            path = self.index.look_up(store, request);
            let replicas = self.fleet.serving(None).map_or(0, <[Slot]>::len);
            request.popular_tokens = self.popularity.observe(request, &path, replicas);
        }
        let mut redecisions = 0;
        loop {
            let candidates = self.survey(store, request, &path, now);
            let supply = match &candidates {
                _ if self.fleet.membership().is_none() => Supply::FleetUnknown,
                None => Supply::ModelUnknown,
                Some(candidates) => Supply::Candidates(candidates),
            };
            let leg = match decide(
                request,
                &View {
                    supply,
                    policy: &*self.policy,
                },
                now,
                rng,
            ) {
                Decision::Go(plan) => plan.leg,
                Decision::Wait(cause) => return Err(Unplaced::Wait(cause)),
                Decision::Refuse(refusal) => return Err(Unplaced::Refuse(refusal)),
            };
            match self.book(
                store,
                request,
                &path,
                &leg,
                redecisions == MAX_REDECISIONS,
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

    /// A connection to `slot`'s replica failed.
    pub fn shun(&mut self, store: &dyn Store, slot: Slot, now: Time) {
        if self.fleet.member(slot).is_some() {
            self.ledger.shun(store, slot, now + SHUN);
            self.traffic(slot).connection_failures += 1;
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
    }

    pub fn review_speed(&mut self) {
        self.ledger.review_speed(&self.fleet);
    }

    pub fn has_news(&self) -> bool {
        !self.traffic.is_empty() || self.ledger.has_changes()
    }

    pub fn take_report(&mut self, now: Time) -> PoolReport {
        PoolReport {
            pages: self.ledger.take_changes(now),
            traffic: std::mem::take(&mut self.traffic),
        }
    }

    pub fn forget_reports(&mut self) {
        self.ledger.forget_reports();
    }

    fn follow(&mut self, store: &dyn Store, membership: Membership) {
        if self.fleet.adopt(membership)
            && let Some(membership) = self.fleet.membership()
        {
            self.ledger.follow(store, &membership.members);
        }
    }

    /// The candidates as shared data has them now, or `None` for an unknown model.
    fn survey(
        &mut self,
        store: &dyn Store,
        request: &Request,
        path: &Path,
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
        if slots.len() > WEIGH_ALL {
            measure(ledger, cached);
            shortlisted = self.shortlist.draw(slots, cached, |slot| {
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
            signals_first_token: request.delivery != Delivery::Whole,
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
