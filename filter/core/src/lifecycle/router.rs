//! The table of one worker's open requests: how a request enters it, and how it leaves.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use hashbrown::HashMap;
use rand::SeedableRng;

use super::in_flight::InFlight;
use super::open::{Open, Phase};
use super::outcome::Outcome;
use super::retry::Retry;
use crate::admission::bodies::{BodyLimiter, Progress};
use crate::admission::gates::Step;
use crate::admission::pool::Pool;
use crate::admission::pools::Pools;
use crate::config::Config;
use crate::link::commands::{CommandState, Commands};
use crate::link::status::LinkStatus;
use crate::model::messages::{HEARTBEAT, Span};
use crate::model::{
    BatchMark, BookingHolder, End, Headers, PickReason, Refusal, Request, RequestId, Rng, Time,
    WorkerId,
};
use crate::placement::booking::Legs;
use crate::placement::context::{DecisionContext, Trigger};
use crate::placement::hints::{self, RoutingHints};
use crate::placement::planner::Planner;
use crate::shared::leases::LeaseTable;
use crate::shared::reservations::{Reservation, Token};
use crate::shared::store::{Contended, Store};
use crate::telemetry::Tracer;

/// How often the driver calls [`Router::tick`].
pub const TICK: Duration = Duration::from_millis(100);
/// The header that carries the token of a reservation.
pub const RESERVATION_HEADER: &str = "x-warmpath-reservation";

/// Routes one worker's requests.
///
/// Envoy runs one for each worker thread, all over the same [`Store`], and a simulation does the
/// same on virtual time. After any call, the driver collects [`Self::take_released`],
/// [`Self::take_evicted`] and [`Self::take_outbox`], and sends a report if [`Self::has_urgent_report`]. It calls
/// [`Self::close`] for every id that it has shown the router.
pub struct Router {
    pub(super) requests: HashMap<RequestId, Box<Open>>,
    pub(super) pools: Pools,
    pub(super) store: Rc<dyn Store>,
    pub(super) link: LinkStatus,
    pub(super) commands: Commands,
    pub(super) tracer: Tracer,
    pub(super) rng: Rng,
    /// The held requests whose wait is over.
    pub(super) released: Vec<(RequestId, Outcome)>,
    /// The running requests that must make room.
    pub(super) evicted: Vec<RequestId>,
    /// The bookings that their workers must cancel.
    pub(super) outbox: Vec<BookingHolder>,
    /// The failed compare-and-swaps since the last report.
    pub(super) conflicts: Rc<Cell<u64>>,
    bodies: BodyLimiter,
    worker: WorkerId,
    table: u64,
    mailbox: u32,
    renewed_at: Time,
}

impl Router {
    /// Joins the workers that share `store`.
    pub fn new(config: &Config, store: impl Store + 'static, seed: u64, now: Time) -> Self {
        let (leases, worker) = LeaseTable::join(&store, now);
        let conflicts = Rc::<Cell<u64>>::default();
        let store: Rc<dyn Store> = Rc::new(Contended {
            store,
            conflicts: conflicts.clone(),
        });
        let sample_ratio = config.tracing.as_ref().map(|tracing| tracing.sample_ratio);
        let mut router = Self {
            requests: HashMap::new(),
            pools: Pools::new(config, &store, worker),
            store,
            link: LinkStatus {
                heard_at: now,
                ..LinkStatus::default()
            },
            commands: Commands::default(),
            tracer: Tracer {
                sample_ratio,
                ..Tracer::default()
            },
            rng: Rng::seed_from_u64(seed ^ worker.0.rotate_left(32)),
            released: Vec::new(),
            evicted: Vec::new(),
            outbox: Vec::new(),
            conflicts,
            bodies: BodyLimiter::new(config, worker, now),
            worker,
            table: leases.table(),
            mailbox: 0,
            renewed_at: now,
        };
        router.update_body_limit();
        router
    }

    /// The id under which this worker books.
    pub fn worker_id(&self) -> WorkerId {
        self.worker
    }

    /// Identifies the store, so that the shim can tell which workers share one.
    pub fn table(&self) -> u64 {
        self.table
    }

    /// Names the shared queue on which this worker hears from the others.
    pub fn set_mailbox(&mut self, mailbox: u32) {
        self.mailbox = mailbox;
    }

    /// The pools, which say how a request must be read.
    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The pools, and the generator with which a side of a split is drawn.
    pub(crate) fn pools_and_rng(&mut self) -> (&Pools, &mut Rng) {
        (&self.pools, &mut self.rng)
    }

    /// How many requests are open, the shim's commands included.
    pub fn open_requests(&self) -> usize {
        self.requests.len()
    }

    /// The open request with this id.
    pub fn in_flight(&mut self, id: RequestId) -> Option<InFlight<'_>> {
        let open = self.requests.get_mut(&id)?;
        Some(InFlight {
            pool: &mut self.pools[open.pool],
            open,
            is_recording: self.link.is_recording,
        })
    }

    /// Charges a request's body for what has arrived of it.
    ///
    /// After an error the driver discards the rest, and calls [`Self::refuse_unrouted`] at its end. If
    /// that is slow to come, [`Self::review_uploads`] returns the refusal.
    pub fn hold_body(&mut self, id: RequestId, progress: Progress) -> Result<(), Refusal> {
        let mut open = self.requests.remove(&id).unwrap_or_default();
        let charged =
            self.bodies
                .charge(&*self.store, &mut open.body, progress, &mut self.requests);
        self.requests.insert(id, open);
        charged
    }

    /// Refuses a request that has not been routed, and whose pool is therefore unknown.
    pub fn refuse_unrouted(&mut self, refusal: Refusal, now: Time) -> Outcome {
        let any = Request::default();
        let serving = self
            .pools
            .ids()
            .find(|id| self.pools[*id].outage(&any, None).is_none());
        self.refuse(
            self.pools[serving.unwrap_or_default()].complete_refusal(refusal, &any, None, now),
        )
    }

    /// The uploads that the driver must refuse now. It asks once every [`TICK`].
    pub fn review_uploads(&mut self, now: Time) -> Vec<(RequestId, Outcome)> {
        self.update_body_limit();
        let refused = self
            .bodies
            .tick(&*self.store, &mut self.requests, TICK, now)
            .into_iter();
        refused
            .map(|(id, refusal)| (id, self.refuse_unrouted(refusal, now)))
            .collect()
    }

    /// Starts the request's span if it is traced, and returns the `traceparent` for its replica.
    pub fn open_span(
        &mut self,
        id: RequestId,
        request: &Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Option<String> {
        let (span, header) = self.tracer.start(request, headers, now, &mut self.rng)?;
        self.requests.entry(id).or_default().span = Some(span.into());
        Some(header)
    }

    /// Ends the request's span, as it leaves for a replica or with its `refusal`.
    pub fn close_span(&mut self, id: RequestId, refusal: Option<&Refusal>, now: Time) {
        if self.tracer.sample_ratio.is_some()
            && let Some(request) = self.in_flight(id)
            && let Some(span) = request.open.span.take()
        {
            let (label, refusal) = (
                request.label(),
                refusal.map(|refusal| refusal.code().into()),
            );
            self.tracer.end(Span {
                ended_nanos: now.as_nanos(),
                label,
                refusal,
                ..*span
            });
        }
    }

    /// Books, holds or refuses a request that has been read.
    pub fn route(
        &mut self,
        id: RequestId,
        mut request: Request,
        headers: Headers<'_>,
        now: Time,
    ) -> Outcome {
        let mark = headers(BatchMark::HEADER).and_then(|header| self.batch_mark(&header, now));
        let headers = &|name: &str| match &mark {
            Some(mark) => hints::job_header(mark, headers, name),
            None => headers(name),
        };
        (request.id, request.job_deadline) = (id, mark.as_ref().map(|mark| mark.deadline));
        // A reservation is spent by the first attempt.
        if request.tried.is_empty()
            && let Some(token) = headers(RESERVATION_HEADER)
        {
            let spent = self.spend_reservation(id, request, &token, headers, now);
            return spent.unwrap_or_else(|refusal| self.refuse(refusal));
        }
        let Some(pool) = self.pools.pool_for(&request, now) else {
            return self.refuse(Refusal::NoPool);
        };
        if let Some(failed) = request.tried.last() {
            self.pools[pool]
                .balancer
                .back_off(*failed, request.purpose, now);
        }
        self.arrive(id, pool, request, headers, now)
    }

    /// Records where a request would go, and leaves it to Envoy's load balancer. The driver calls
    /// [`InFlight::served_by`] once it knows the host.
    pub fn observe(
        &mut self,
        id: RequestId,
        mut request: Request,
        headers: Headers<'_>,
        now: Time,
    ) {
        let Some(pool) = self.pools.pool_for(&request, now) else {
            return;
        };
        let Pool {
            balancer, queue, ..
        } = &mut self.pools[pool];
        (request.arrived, request.body) = (Some(now), None);
        let hints = &RoutingHints::read(headers, &mut request, balancer).unwrap_or_default();
        request.is_batch = false;
        let context = DecisionContext {
            hints,
            trigger: Trigger::Observe,
            now,
        };
        let planner = Planner::new(balancer, &queue.depth, &mut request, context);
        let pick = planner.and_then(|mut planner| planner.dry_run(&mut self.rng));
        let open = self.requests.entry(id).or_default();
        (open.pool, open.request, open.phase) = (pool, request, Phase::Observed(pick.ok()));
    }

    /// Counts a refusal, also one that the driver has made on the headers alone.
    pub fn refuse(&mut self, refusal: Refusal) -> Outcome {
        *self.link.refusals.entry(refusal.code().into()).or_default() += 1;
        Outcome::Refuse(refusal)
    }

    /// Counts the attempt before `retry` as a failure of its replica.
    pub fn blame(&mut self, retry: Retry, now: Time) {
        self.pools[retry.pool]
            .balancer
            .count_failure(retry.replica, now);
    }

    /// The driver's [call to a prefill engine](super::Prefill) is over.
    pub fn prefill_ended(&mut self, id: RequestId, end: End, now: Time) {
        if let Some(open) = self.requests.get_mut(&id) {
            open.release_prefill(&mut self.pools[open.pool].balancer, end, now);
            if matches!(open.phase, Phase::Closed) {
                self.requests.remove(&id);
            }
        }
    }

    /// Ends a request, for whatever reason, and gives back all that it holds. A second call does nothing.
    pub fn close(&mut self, id: RequestId, end: End, now: Time) {
        self.close_span(id, None, now);
        let Some(mut open) = self.requests.remove(&id) else {
            return;
        };
        let pool = &mut self.pools[open.pool];
        if self.link.is_recording
            && let Some(served) = open.served(end, now)
        {
            pool.balancer.report.served(served);
        }
        self.bodies
            .release(&*self.store, &mut std::mem::take(&mut open.body));
        let frees_room = open.booked.is_some();
        self.outbox.extend(open.release(pool, end, now));
        open.phase = Phase::Closed;
        if let Some(command) = open.command.take() {
            self.commands.open -= 1;
            if let CommandState::Reserved { token, expires } = command {
                self.commands.expiries.remove(&(expires, id));
                Reservation::take(&*self.store, token, now);
                pool.reservations -= 1;
            }
        }
        if open.prefill.is_some() {
            self.requests.insert(id, open);
        }
        if frees_room && !self.link.is_linked {
            self.wake(now);
        }
    }

    /// Takes an entry of some worker's [outbox](Self::take_outbox): a request has been routed anew,
    /// or a reservation has been spent or released.
    pub fn cancel_booking(&mut self, holder: BookingHolder, now: Time) {
        let open = self
            .requests
            .get_mut(&holder.request)
            .filter(|_| holder.owner == self.worker);
        let Some(open) = open.filter(|open| matches!(open.phase, Phase::Sent)) else {
            return;
        };
        if open.command.is_some() {
            return self.close(holder.request, End::Declined, now);
        }
        // The request lives on in its next attempt, which does not pass the gates again.
        open.release_booking(&mut self.pools[open.pool].balancer, End::Declined, now);
        if !self.link.is_linked {
            self.wake(now);
        }
    }

    /// The bookings that the driver must pass to [`Self::cancel_booking`] on their workers.
    pub fn take_outbox(&mut self) -> Vec<BookingHolder> {
        std::mem::take(&mut self.outbox)
    }

    /// The held requests whose wait is over.
    pub fn take_released(&mut self) -> Vec<(RequestId, Outcome)> {
        std::mem::take(&mut self.released)
    }

    /// The running batch requests that the driver should stop, and have sent again.
    pub fn take_evicted(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.evicted)
    }

    /// Does the periodic work.
    pub fn tick(&mut self, now: Time) {
        // Also after the clock steps back, or the other workers would take this one for dead.
        if now.since(self.renewed_at) >= HEARTBEAT || now < self.renewed_at {
            self.renewed_at = now;
            let leases = LeaseTable::renew(&*self.store, self.worker, now);
            self.check_shim_is_alive(now);
            self.bodies.audit(&*self.store, &leases);
            self.pools.iter_mut().for_each(|pool| pool.audit(&leases));
        }
        for Pool { balancer, .. } in self.pools.iter_mut() {
            balancer.ledger.update_pool_rate(&balancer.fleet);
        }
        while let Some(&(expires, id)) = self.commands.expiries.first()
            && expires <= now
        {
            self.commands.expiries.pop_first();
            self.close(id, End::Declined, now);
        }
        self.wake(now);
    }

    pub(super) fn holder(&self, request: RequestId) -> BookingHolder {
        BookingHolder {
            mailbox: self.mailbox.into(),
            owner: self.worker,
            request,
        }
    }

    /// A body's pool is known only once it has been read, so all pools share the largest limit.
    fn update_body_limit(&mut self) {
        let limits = self
            .pools
            .iter()
            .map(|pool| pool.config().admission.max_queued_bytes);
        self.bodies.set_limit(limits.max().unwrap_or(0));
    }

    /// The reservation ends only after the request has its own booking, so no other can take the room.
    fn spend_reservation(
        &mut self,
        id: RequestId,
        mut request: Request,
        token: &[u8],
        headers: Headers<'_>,
        now: Time,
    ) -> Result<Outcome, Refusal> {
        let reservation =
            Token::parse(token).and_then(|token| Reservation::take(&*self.store, token, now));
        let reservation = reservation.ok_or(Refusal::InvalidReservation)?;
        self.outbox.push(reservation.holder);
        let (replica, holder) = (reservation.replica(), self.holder(id));
        let has_replica = |pool: &Pool| {
            reservation.is_in(&pool.config().name) && pool.balancer.member(replica).is_some()
        };
        let pool_id = self.pools.ids().find(|id| has_replica(&self.pools[*id]));
        let pool_id = pool_id.ok_or(Refusal::ReservedReplicaGone)?;
        let pool = &mut self.pools[pool_id];
        let hints = RoutingHints::read(headers, &mut request, &pool.balancer)?;
        let answer =
            pool.balancer
                .force_book(&mut request, replica.slot, PickReason::Reserved, now);
        let answer = answer.ok_or(Refusal::ReservedReplicaGone)?;
        let cached_tokens = answer.leg.cached_tokens;
        let mut pass = pool.gates.admit_reserved(
            id,
            &pool.balancer,
            &request,
            &hints,
            cached_tokens,
            reservation.holder,
        );

        let open = self.requests.entry(id).or_default();
        (open.pool, open.request) = (pool_id, request);
        let forward = open.send(
            pool,
            Legs {
                answer,
                prefill: None,
            },
            holder,
            now,
            &mut self.rng,
        );
        let outcome = if pass.step == Step::NeedsQuotas {
            pool.gates.request_quotas(&mut pass, false);
            // The reservation's quotas pass to the request, so it must last until they have.
            self.outbox.pop();
            open.phase = Phase::Reserved(forward.into(), reservation.holder);
            Outcome::Hold
        } else {
            pass.step = Step::Sent;
            Outcome::Forward(forward)
        };
        open.pass = Some(pass);
        Ok(outcome)
    }
}
