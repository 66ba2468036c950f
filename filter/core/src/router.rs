//! One worker's router: follows each request from its arrival to its end.
//!
//! Envoy runs one for each worker thread, all over the same [`Store`]. A simulation does the same
//! on virtual time. After any call the driver collects [`Router::take_released`] and
//! [`Router::take_mail`], and sends a report if [`Router::has_urgent_news`].

mod admission;
mod bodies;
mod booked;
mod commands;
mod dispatch;
mod engines;
mod gatekeeper;
mod lookups;
mod outage;
mod pool;
mod pools;
mod quotas;
mod replies;
mod reservations;
mod retries;
mod spans;
mod streams;
mod trial;
mod waiters;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hashbrown::HashMap;
use rand::SeedableRng;

pub use self::admission::FLEET_WAIT;
use self::bodies::Bodies;
use self::booked::Booked;
use self::commands::Commands;
pub use self::dispatch::RESERVATION_HEADER;
use self::pool::Pool;
use self::pools::keys::AcceptedKeys;
pub use self::pools::keys::{KeyCheck, KeyVerdict, Probe};
pub use self::retries::Retry;
use self::spans::Spans;
pub use self::spans::TRACE_HEADER;
use self::trial::Observed;
use crate::config::Config;
use crate::inspect::Bootstrap;
use crate::model::messages::{HEARTBEAT, Membership, Report, SILENCE, ToFilterKind};
use crate::model::{
    Attempt, BookingHolder, End, Headers, Refusal, ReplicaId, Request, RequestId, Rng, Time,
    WorkerId,
};
use crate::shared::leases::LeaseTable;
use crate::shared::store::{Contended, Store};

/// How often the driver calls [`Router::tick`].
pub const TICK: Duration = Duration::from_millis(100);

/// What the driver must do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Send it.
    Forward(Forward),
    /// Keep it paused until [`Router::take_released`] returns its outcome.
    Hold,
    /// Answer it.
    Refuse(Refusal),
}

/// Where a booked request goes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Forward {
    /// The replica.
    pub replica: ReplicaId,
    /// Its `ip:port`.
    pub address: String,
    /// Its data-parallel rank, if several share that address.
    pub rank: Option<u32>,
    /// The other leg, if another replica prefills.
    pub prefill: Option<Box<Prefill>>,
    /// The note that it carries there.
    pub attempt: Attempt,
}

/// How a request's prompt gets to the replica that prefills it.
#[derive(Clone, Debug, PartialEq)]
pub enum Prefill {
    /// llm-d's sidecar sends it to this `ip:port`, which a header names.
    Sidecar(String),
    /// The driver sends the same body there, and tells [`Router::prefill_ended`].
    Call {
        /// Its `ip:port`.
        address: String,
        /// Its data-parallel rank.
        rank: Option<u32>,
        /// What both bodies must hold.
        bootstrap: Bootstrap,
    },
}

/// Routes one worker's requests.
pub struct Router {
    store: Box<dyn Store>,
    /// Since the last report.
    conflicts: Rc<Cell<u64>>,
    rng: Rng,
    owner: WorkerId,
    table: u64,
    mailbox: u32,
    commands: Commands,
    /// Other workers' bookings that must end.
    mail: Vec<BookingHolder>,
    pools: Vec<Pool>,
    bodies: Bodies,
    booked: HashMap<RequestId, Booked>,
    /// The second legs.
    prefills: HashMap<RequestId, Booked>,
    observed: HashMap<RequestId, Observed>,
    accepted_keys: AcceptedKeys,
    spans: Spans,
    released: Vec<(RequestId, Outcome)>,
    reported_waiting: u32,
    refusals: BTreeMap<String, u64>,
    beat_at: Time,
    heard_shim_at: Time,
    /// Whether a shim answers tickets. Without one, this worker serves its own waiters.
    is_linked: bool,
    /// Whether the shim wants every change of load at once, because someone waits.
    is_eager: bool,
    /// Whether it wants every request that was served.
    is_recording: bool,
    /// Whether Envoy has its hosts from the shim.
    serves_hosts: bool,
}

impl Router {
    /// Signs in to `store` as a new owner of bookings.
    pub fn new(config: &Config, store: impl Store + 'static, seed: u64, now: Time) -> Self {
        let (roster, owner) = LeaseTable::join(&store, now);
        let mut pools: Vec<Pool> = config
            .pools
            .iter()
            .map(|pool| Pool::new(pool, owner))
            .collect();
        pools.iter_mut().for_each(|pool| pool.recall(&store));
        let conflicts = Rc::<Cell<u64>>::default();
        Self {
            store: Box::new(Contended {
                store,
                conflicts: conflicts.clone(),
            }),
            conflicts,
            rng: Rng::seed_from_u64(seed ^ owner.0.rotate_left(32)),
            owner,
            table: roster.table(),
            mailbox: 0,
            commands: Commands::default(),
            mail: Vec::new(),
            bodies: Bodies::new(config, &pools, owner, now),
            pools,
            booked: HashMap::new(),
            prefills: HashMap::new(),
            observed: HashMap::new(),
            accepted_keys: AcceptedKeys::default(),
            spans: Spans::new(config),
            released: Vec::new(),
            reported_waiting: 0,
            refusals: BTreeMap::new(),
            beat_at: now,
            heard_shim_at: now,
            is_linked: false,
            is_eager: false,
            is_recording: false,
            serves_hosts: config.envoy.eds,
        }
    }

    /// The owner of this router's bookings.
    pub fn owner(&self) -> WorkerId {
        self.owner
    }

    /// Names the store, for [`Hello::table`](crate::model::messages::Hello::table).
    pub fn table(&self) -> u64 {
        self.table
    }

    /// Names the shared queue on which other workers' mail for this one arrives.
    pub fn set_mailbox(&mut self, mailbox: u32) {
        self.mailbox = mailbox;
    }

    /// Takes a new request. Unless it is refused, the driver must call [`Self::finish`] for it.
    pub fn route(
        &mut self,
        id: RequestId,
        request: Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Outcome {
        // A token is spent by the first attempt.
        if request.tried.is_empty()
            && let Some(token) = headers(RESERVATION_HEADER)
        {
            return self.dispatch(id, request, &token, headers, now);
        }
        let Some(pool) = self.pool_for(&request, now) else {
            return self.refuse(Refusal::NoPool);
        };
        if let (Some(failed), Some(pool)) = (request.tried.last(), self.pools.get_mut(pool)) {
            pool.back_off(&*self.store, *failed, request.purpose, now);
        }
        let outcome = self.arrive(id, pool, request, headers, now);
        if matches!(outcome, Outcome::Refuse(_)) {
            self.close_pass(id, End::Declined);
        }
        outcome
    }

    /// The request's first token is on its way to the client.
    pub fn first_token(&mut self, id: RequestId, now: Time) {
        self.end_sidecar_prefill(
            id,
            End::Answered {
                output_tokens: None,
            },
            now,
        );
        if let Some(booked) = self
            .booked
            .get_mut(&id)
            .filter(|booked| booked.booking.is_prefilling())
            && let Some(pool) = self.pools.get_mut(booked.pool)
        {
            let observed = now.since(booked.request.arrived.unwrap_or(now));
            pool.news.first_token(observed, booked.predicted());
            pool.first_token(&*self.store, &booked.request, &mut booked.booking, now);
        }
    }

    /// The request is over, for whatever reason. Calling this again changes nothing.
    pub fn finish(&mut self, id: RequestId, end: End, now: Time) {
        self.close_span(id, None, || now);
        self.release_body(id);
        if self.is_observed(id) {
            self.observed.remove(&id);
        }
        if self.is_recording
            && let Some(booked) = self.booked.get(&id)
            && let Some((pool, served)) =
                self.pools.get_mut(booked.pool).zip(booked.served(end, now))
        {
            pool.news.served(served);
        }
        self.close_pass(id, end);
        self.unbook(id, end, now);
    }

    /// Takes mail: the booking's request was routed anew, or its reservation was spent or released.
    pub fn void(&mut self, holder: BookingHolder, now: Time) {
        // A waiter that mail ended would never be answered.
        if holder.owner == self.owner && self.booked.contains_key(&holder.request) {
            self.abandon(holder.request, now);
        }
    }

    /// The mail for other workers, or this one, to pass to their [`Self::void`].
    pub fn take_mail(&mut self) -> Vec<BookingHolder> {
        std::mem::take(&mut self.mail)
    }

    /// Counts a refusal, also one that the driver made on the headers alone.
    pub fn refuse(&mut self, refusal: Refusal) -> Outcome {
        *self.refusals.entry(refusal.code().into()).or_default() += 1;
        Outcome::Refuse(refusal)
    }

    /// The held requests whose wait is over.
    pub fn take_released(&mut self) -> Vec<(RequestId, Outcome)> {
        std::mem::take(&mut self.released)
    }

    /// Does the periodic work.
    pub fn tick(&mut self, now: Time) {
        // Also after the clock steps back, or others would reap this owner.
        if now.since(self.beat_at) >= HEARTBEAT || now < self.beat_at {
            self.beat(now);
        }
        self.pools.iter_mut().for_each(Pool::review_speed);
        self.expire_reservations(now);
        self.wake(now);
    }

    /// Says whether a shim is answering.
    pub fn set_linked(&mut self, is_linked: bool) {
        self.is_linked = is_linked;
    }

    /// Takes a message from the shim.
    pub fn receive(&mut self, message: ToFilterKind, now: Time) {
        self.heard_shim_at = now;
        self.pools
            .iter_mut()
            .for_each(|pool| pool.trusts_shim = true);
        match message {
            ToFilterKind::Acknowledged(_) => {}
            ToFilterKind::Command(command) => self.run_command(command, now),
            ToFilterKind::Eager(is_eager) => self.is_eager = is_eager,
            ToFilterKind::Recording(is_recording) => self.is_recording = is_recording,
            ToFilterKind::Membership(membership) => self.adopt(membership, now),
            ToFilterKind::Readings(readings) => {
                if let Some(pool) = named(&mut self.pools, &readings.pool) {
                    pool.fleet.set_readings(readings);
                }
            }
            ToFilterKind::Allowances(allowances) => {
                if let Some(pool) = named(&mut self.pools, &allowances.pool) {
                    pool.gatekeeper.allowances.extend(allowances.checks);
                }
            }
            ToFilterKind::QueueDecisions(verdicts) => {
                if let Some(pool) = self.pool_named(&verdicts.pool) {
                    self.obey(pool, verdicts, now);
                }
            }
            ToFilterKind::CacheChanges(caches) => {
                if let Some(pool) = named(&mut self.pools, &caches.pool) {
                    pool.observe_caches(&*self.store, caches);
                }
            }
            ToFilterKind::Matches(matches) => {
                if let Some(pool) = self.pool_named(&matches.pool) {
                    self.matched(pool, matches, now);
                }
            }
            ToFilterKind::QuotaResponse(clearance) => {
                if let Some(pool) = self.pool_named(&clearance.pool) {
                    self.clear(pool, &clearance, now);
                }
            }
        }
    }

    /// Takes a membership. By itself that is no sign of a shim that can be relied on.
    pub fn adopt(&mut self, membership: Membership, now: Time) {
        if let Some(pool) = named(&mut self.pools, &membership.pool) {
            pool.adopt(&*self.store, membership);
            self.review_waiters(now);
            self.wake(now);
        }
    }

    /// Starts reporting afresh, and returns the memberships to tell a shim that may know none.
    pub fn greet(&mut self, now: Time) -> Vec<Membership> {
        (self.is_eager, self.is_recording) = (false, false);
        self.abandon_commands(now);
        (0..self.pools.len()).for_each(|pool| self.restart_lookups(pool, now));
        self.pools.iter_mut().for_each(Pool::forget_reports);
        self.pools
            .iter()
            .filter_map(|pool| pool.fleet.membership().cloned())
            .collect()
    }

    /// Whether a report would tell the shim anything.
    pub fn has_news(&self) -> bool {
        self.waiting() != self.reported_waiting
            || !self.refusals.is_empty()
            || !self.spans.ended.is_empty()
            || !self.commands.results.is_empty()
            || self.pools.iter().any(Pool::has_news)
    }

    /// Whether a waiter depends on that report.
    pub fn has_urgent_news(&self) -> bool {
        !self.commands.results.is_empty()
            || self.pools.iter().any(|pool| {
                pool.waiters.has_news()
                    || pool.gatekeeper.has_urgent_news()
                    || pool.lookups.has_news()
                    || (self.is_eager && pool.has_news())
            })
    }

    /// What happened since the last report.
    pub fn take_report(&mut self, now: Time) -> Report {
        self.reported_waiting = self.waiting();
        let with_news = self.pools.iter_mut().filter(|pool| pool.has_news());
        Report {
            pools: with_news
                .map(|pool| (pool.name.clone(), pool.take_report(now)))
                .collect(),
            refusals: std::mem::take(&mut self.refusals),
            waiting: self.reported_waiting,
            commands: std::mem::take(&mut self.commands.results),
            retries: self.conflicts.take(),
            spans: std::mem::take(&mut self.spans.ended),
            dropped_spans: std::mem::take(&mut self.spans.dropped),
        }
    }

    /// Ends a request's booking or its wait. What it holds of the gates stays.
    fn unbook(&mut self, id: RequestId, end: End, now: Time) {
        // What went wrong may have been either replica's fault.
        self.end_sidecar_prefill(
            id,
            if matches!(end, End::Answered { .. }) {
                End::Relayed
            } else {
                End::Declined
            },
            now,
        );
        match self.booked.remove(&id) {
            Some(Booked {
                pool,
                request,
                booking,
                ..
            }) => {
                if let Some(pool) = self.pools.get_mut(pool) {
                    pool.settle(&*self.store, &request, booking, end, now);
                }
                if !self.is_linked {
                    self.wake(now);
                }
            }
            None => (0..self.pools.len()).for_each(|pool| drop(self.dismiss(id, pool, None))),
        }
    }

    fn close_pass(&mut self, id: RequestId, end: End) {
        for pool in &mut self.pools {
            pool.gatekeeper.close(&*self.store, id, end);
        }
    }

    fn pool_named(&self, name: &str) -> Option<usize> {
        self.pools.iter().position(|pool| pool.name == name)
    }

    fn holder(&self, request: RequestId) -> BookingHolder {
        BookingHolder {
            mailbox: self.mailbox.into(),
            owner: self.owner,
            request,
        }
    }

    fn waiting(&self) -> u32 {
        self.pools
            .iter()
            .map(|pool| pool.waiters.len() as u32)
            .sum()
    }

    fn beat(&mut self, now: Time) {
        self.beat_at = now;
        let roster = LeaseTable::renew(&*self.store, self.owner, now);
        self.bodies.audit(&*self.store, &roster);
        let shim_is_silent = now.since(self.heard_shim_at) >= SILENCE;
        if shim_is_silent {
            self.abandon_commands(now);
        }
        for pool in &mut self.pools {
            if shim_is_silent {
                pool.trusts_shim = false;
                pool.fleet.forget_stale_readings();
                pool.recall(&*self.store);
            }
            pool.audit(&*self.store, &roster);
        }
    }
}

fn named<'a>(pools: &'a mut [Pool], name: &str) -> Option<&'a mut Pool> {
    pools.iter_mut().find(|pool| pool.name == name)
}
