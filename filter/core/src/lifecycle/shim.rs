//! The router's dealings with the shim: its messages and commands, and the reports to it.

use super::open::Phase;
use super::outcome::{Forward, Outcome};
use super::router::Router;
use crate::admission::itinerary::Itinerary;
use crate::admission::pool::Pool;
use crate::admission::pools::PoolId;
use crate::inspect::Inspector;
use crate::link::commands::{CommandState, MAX_OPEN_COMMANDS, request_of};
use crate::model::messages::{
    AliasFallback, AliasUpdate, Command, Membership, PickRequest, PoolReport, QueueReport, Report,
    SILENCE, ShimCall, Task, ToFilterKind,
};
use crate::model::{
    BatchMark, Delivery, End, Fleet, Overload, PickReason, Purpose, Refusal, Request, RequestId,
    Slot, Time,
};
use crate::placement::context::{DecisionContext, Trigger};
use crate::placement::hints::{self, RoutingHints};
use crate::placement::{batch, peers, planner};
use crate::shared::reservations::{Reservation, Token};

/// The most fallbacks that are kept for the next report, as the shim may be away.
const MAX_UNREPORTED_FALLBACKS: usize = 10_000;

impl Router {
    /// Says whether a shim is answering.
    pub fn set_linked(&mut self, is_linked: bool) {
        self.link.is_linked = is_linked;
    }

    /// Starts the reports afresh on a new stream. Returns the memberships, which a new shim may lack.
    pub fn greet(&mut self, now: Time) -> Vec<Membership> {
        (self.link.is_eager, self.link.is_recording) = (false, false);
        self.abandon_commands(now);
        for id in self.pools.ids() {
            self.abandon_lookups(id, false, now);
            let Pool {
                balancer,
                queue,
                gates,
                ..
            } = &mut self.pools[id];
            let requests = self.requests.values().filter(|open| open.pool == id);
            gates.restart_reports(requests.clone().filter_map(|open| open.pass.as_deref()));
            balancer.report.forget_batch_work();
            for open in requests.filter(|open| open.request.is_batch) {
                if let Some(booked) = &open.booked {
                    // Its prefill has been paid for, and is probably over.
                    let mut leg = booked.booking.leg;
                    leg.uncached_tokens = 0;
                    batch::report_start(balancer, &open.request, &leg);
                }
            }
            queue.restart_reports();
            balancer.ledger.forget_reports();
        }
        self.pools
            .iter()
            .filter_map(|pool| pool.balancer.fleet.membership().cloned())
            .collect()
    }

    /// The aliases that are not in the document, which a new shim may lack.
    pub fn live_aliases(&self) -> AliasUpdate {
        self.pools.aliases.live().clone()
    }

    /// Adds to the next report.
    pub(crate) fn report_fallbacks(&mut self, more: Vec<AliasFallback>) {
        self.link.fallbacks.extend(more);
        self.link.fallbacks.truncate(MAX_UNREPORTED_FALLBACKS);
    }

    /// Reads the header of a batch job's line, if the shim has signed it.
    pub(crate) fn batch_mark(&self, header: &[u8], now: Time) -> Option<BatchMark> {
        BatchMark::verify(header, &self.link.batch_key?, now)
    }

    /// Takes a message from the shim.
    pub fn receive(&mut self, message: ToFilterKind, now: Time) {
        self.link.heard_at = now;
        self.pools
            .iter_mut()
            .for_each(|pool| pool.balancer.trusts_shim = true);
        // A message about a pool that this worker's document lacks is dropped.
        self.apply(message, now);
    }

    fn apply(&mut self, message: ToFilterKind, now: Time) -> Option<()> {
        match message {
            ToFilterKind::Acknowledged(_) => {}
            ToFilterKind::Eager(is_eager) => self.link.is_eager = is_eager,
            ToFilterKind::Recording(is_recording) => self.link.is_recording = is_recording,
            ToFilterKind::BatchKey(key) => self.link.batch_key = key.try_into().ok(),
            ToFilterKind::Aliases(update) => self.pools.aliases.adopt(&update, &*self.store),
            ToFilterKind::Command(command) => self.run(command, now),
            ToFilterKind::Membership(membership) => self.adopt(membership, now),
            ToFilterKind::Readings(readings) => self
                .pool(&readings.pool)?
                .balancer
                .fleet
                .set_readings(readings),
            ToFilterKind::CacheChanges(caches) => {
                self.pool(&caches.pool)?.balancer.apply_cache_events(caches)
            }
            ToFilterKind::Allowances(allowances) => self
                .pool(&allowances.pool)?
                .gates
                .allowances
                .extend(allowances.checks),
            ToFilterKind::QueueDecisions(verdicts) => {
                self.apply_verdicts(self.pools.named(&verdicts.pool)?, verdicts, now)
            }
            ToFilterKind::Matches(matches) => {
                self.apply_matches(self.pools.named(&matches.pool)?, matches, now)
            }
            ToFilterKind::QuotaResponse(response) => {
                self.apply_quota_response(self.pools.named(&response.pool)?, &response, now)?
            }
        }
        Some(())
    }

    /// Takes a membership. By itself that is no sign of a shim that can be relied on.
    pub fn adopt(&mut self, membership: Membership, now: Time) {
        if let Some(pool) = self.pool(&membership.pool) {
            pool.balancer.adopt(membership);
            self.link.has_new_membership = true;
            self.review_waiters(now);
            self.wake(now);
        }
    }

    /// Whether a report would tell the shim anything.
    pub fn has_report(&self) -> bool {
        self.waiting() != self.link.reported_waiting
            || self.link.has_new_membership
            || !self.link.refusals.is_empty()
            || !self.link.fallbacks.is_empty()
            || !self.tracer.ended.is_empty()
            || !self.commands.results.is_empty()
            || self.pools.iter().any(Pool::has_report)
    }

    /// Whether a waiting request, or a caller of the admin API, depends on that report.
    pub fn has_urgent_report(&self) -> bool {
        let is_urgent = |pool: &Pool| {
            pool.queue.has_report()
                || pool.gates.has_urgent_report()
                || pool.balancer.report.is_urgent
                || (self.link.is_eager && pool.has_report())
        };
        !self.commands.results.is_empty() || self.pools.iter().any(is_urgent)
    }

    /// What has happened since the last report.
    pub fn take_report(&mut self, now: Time) -> Report {
        (self.link.reported_waiting, self.link.has_new_membership) = (self.waiting(), false);
        let fleets = self.pools.iter().map(|pool| &pool.balancer.fleet);
        let known_pools = fleets.filter_map(Fleet::membership).count() as u32;
        let requests = &mut self.requests;
        let pools = self
            .pools
            .iter_mut()
            .filter(|pool| pool.has_report())
            .map(|pool| {
                let queue = pool.queue.take_report(|id| {
                    let open = &mut **requests.get_mut(&id)?;
                    let Phase::Waiting(waiter) = &mut open.phase else {
                        return None;
                    };
                    Some(waiter.issue_ticket(id, &open.request, now))
                });
                let report = PoolReport {
                    pages: pool.balancer.ledger.take_changes(now),
                    queue: QueueReport {
                        debits: pool.gates.debits.take_report(),
                        ..queue
                    },
                    gates: pool
                        .gates
                        .take_report(|id| requests.get(&id)?.pass.as_deref()),
                    lookups: pool.queue.take_lookups(),
                    reserved: pool.reservations,
                    ..pool.balancer.report.take()
                };
                (pool.config().name.clone(), report)
            });
        Report {
            pools: pools.collect(),
            refusals: std::mem::take(&mut self.link.refusals),
            waiting: self.link.reported_waiting,
            commands: std::mem::take(&mut self.commands.results),
            retries: self.conflicts.take(),
            spans: std::mem::take(&mut self.tracer.ended),
            dropped_spans: std::mem::take(&mut self.tracer.dropped),
            known_pools,
            fallbacks: std::mem::take(&mut self.link.fallbacks),
            ..Report::default()
        }
    }

    /// What a silent shim last said about load and dead replicas goes stale.
    pub(super) fn check_shim_is_alive(&mut self, now: Time) {
        if now.since(self.link.heard_at) >= SILENCE {
            self.abandon_commands(now);
            self.pools.aliases.load(&*self.store);
            for Pool { balancer, .. } in self.pools.iter_mut() {
                balancer.trusts_shim = false;
                balancer.fleet.forget_stale_readings();
                balancer.load_membership();
            }
        }
    }

    /// Hands the outcome of a wait to the driver or, for a command, to the shim.
    pub(super) fn release(&mut self, id: RequestId, outcome: Outcome, now: Time) {
        match outcome {
            Outcome::Hold => {}
            _ if !self.is_command(id) => self.released.push((id, outcome)),
            Outcome::Forward(forward) => self.conclude(id, forward, now),
            Outcome::Refuse(refusal) => {
                self.close(id, End::Declined, now);
                self.commands.answer(id, Some(&refusal));
            }
        }
    }

    fn run(&mut self, Command { id, task }: Command, now: Time) {
        // Under a client's id, or one that is in use, it would end or lose another request's booking.
        if id <= u32::MAX.into() || (self.is_command(id) && task != Some(Task::Cancel(()))) {
            return;
        }
        match task {
            Some(Task::Pick(choice)) => self.choose(id, &choice, now),
            Some(Task::Explain(choice)) => {
                if let Err(refusal) = self.explain(id, &choice, now) {
                    self.commands.answer(id, Some(&refusal));
                }
            }
            Some(Task::Release(token)) => {
                let token = Token::parse(token.as_bytes());
                let reservation =
                    token.and_then(|token| Reservation::take(&*self.store, token, now));
                self.outbox
                    .extend(reservation.map(|reservation| reservation.holder));
                self.commands.answer(
                    id,
                    reservation
                        .is_none()
                        .then_some(&Refusal::InvalidReservation),
                );
            }
            Some(Task::ApplyPeerActivity(update)) => {
                let pool = self
                    .pool(&update.pool)
                    .filter(|pool| pool.balancer.fleet.membership().is_some());
                let applied = pool.map(|pool| peers::apply(&mut pool.balancer, &update, now));
                self.commands
                    .answer(id, applied.is_none().then_some(&Refusal::FleetUnknown));
            }
            Some(Task::CountLoad(occupation)) => _ = self.occupy(id, &occupation, now),
            Some(Task::Cancel(())) => self.close(id, End::Declined, now),
            None => {}
        }
    }

    /// Picks or reserves a replica for a caller of the admin API.
    fn choose(&mut self, id: RequestId, choice: &PickRequest, now: Time) {
        let command = CommandState::of(choice);
        let is_pick = matches!(command, CommandState::Picking);
        let request = Request {
            body: self.pools.needs_bodies().then(|| choice.body.clone()),
            purpose: if is_pick {
                Purpose::Pick
            } else {
                Purpose::Reserve
            },
            // No first token will come of it.
            delivery: Delivery::Whole,
            ..request_of(choice)
        };
        self.requests.entry(id).or_default().command = Some(command);
        self.commands.open += 1;
        let outcome = match self.pools.pool_for(&request, now) {
            None => self.refuse(Refusal::NoPool),
            Some(pool) => match self.command_limit(pool, is_pick) {
                Some(overload) => self.refuse(self.pools[pool].complete_refusal(
                    overload.into(),
                    &request,
                    None,
                    now,
                )),
                None => self.arrive(
                    id,
                    pool,
                    request,
                    &|name| choice.headers.get(name).cloned(),
                    now,
                ),
            },
        };
        self.release(id, outcome, now);
    }

    fn command_limit(&self, pool: PoolId, is_pick: bool) -> Option<Overload> {
        if self.commands.open > MAX_OPEN_COMMANDS {
            return Some(Overload::Reservations);
        }
        // A pick never waits, but its caller must not add to a pool whose queue is full.
        let pool = &self.pools[pool];
        let current = is_pick.then(|| pool.queue.depth.count(&*self.store))?;
        let limit = pool.config().admission.max_queued_requests;
        (current >= limit.max(1)).then_some(Overload::QueueFull { current, limit })
    }

    /// A pick or a reservation has its replica.
    fn conclude(
        &mut self,
        id: RequestId,
        Forward {
            replica, attempt, ..
        }: Forward,
        now: Time,
    ) {
        if let Some(open) = self.requests.get_mut(&id)
            && let Some(CommandState::Reserving { token, lifetime }) = open.command
        {
            let expires = now + lifetime;
            Reservation::new(token, attempt.holder, &attempt.pool, replica, expires)
                .open(&*self.store, now);
            open.command = Some(CommandState::Reserved { token, expires });
            self.pools[open.pool].reservations += 1;
            self.commands.expiries.insert((expires, id));
        } else {
            // A pick is booked only so that it takes its turn and enters the index.
            self.close(id, End::Declined, now);
        }
        let result = self.commands.answer(id, None);
        (result.pool, result.slot) = (attempt.pool, replica.slot.into());
    }

    fn explain(&mut self, id: RequestId, choice: &PickRequest, now: Time) -> Result<(), Refusal> {
        let mut request = request_of(choice);
        request = self.for_target(&request, choice, now).unwrap_or(request);
        let pool = self.pools.pool_for(&request, now).ok_or(Refusal::NoPool)?;
        let Pool {
            balancer, queue, ..
        } = &mut self.pools[pool];
        let hints = &RoutingHints::read(
            &|name| choice.headers.get(name).cloned(),
            &mut request,
            balancer,
        )?;
        let context = DecisionContext {
            hints,
            trigger: Trigger::Explain { has_waited: false },
            now,
        };
        // With a copy of the generator, a random policy makes the draw that the next request gets.
        let rng = &mut self.rng.clone();
        let (explanation, refusal) =
            planner::explain(balancer, &queue.depth, &mut request, context, rng);
        let result = self.commands.answer(id, refusal.as_ref());
        (result.pool, result.explanation) = (balancer.config.name.clone(), Some(explanation));
        Ok(())
    }

    /// The request as it would be routed, if it is for an alias.
    fn for_target(&self, request: &Request, choice: &PickRequest, now: Time) -> Option<Request> {
        let (asked, pool) = (request.model.as_deref()?, request.pool.as_deref());
        let mut itinerary = Itinerary::new(&self.pools, asked, pool)?;
        let (mut inspector, rng) = (Inspector::default(), &mut self.rng.clone());
        inspector.inspect(request.api, &choice.body).ok()?;
        let session = hints::session(&|name| choice.headers.get(name).cloned());
        itinerary.choose(
            &self.pools,
            request,
            (session, inspector.opening()),
            true,
            rng,
            now,
        );
        Some(request_of(&PickRequest {
            pool: itinerary.pool(),
            path: choice.path.clone(),
            body: inspector.with_model(&choice.body, itinerary.model()).ok()?,
            ..PickRequest::default()
        }))
    }

    fn occupy(&mut self, id: RequestId, occupation: &ShimCall, now: Time) -> Option<()> {
        let (pool, slot) = (self.pools.named(&occupation.pool)?, occupation.slot as Slot);
        let mut request = Request {
            purpose: Purpose::Reserve,
            ..Request::default()
        };
        let booking =
            self.pools[pool]
                .balancer
                .force_book(&mut request, slot, PickReason::Reserved, now)?;
        let open = self.requests.entry(id).or_default();
        (open.pool, open.request, open.booked) = (pool, request, Some(booking.into()));
        open.command = Some(CommandState::Occupying);
        self.commands.open += 1;
        Some(())
    }

    /// The callers of open commands have gone with the shim. Reservations are in callers' hands, and stay.
    fn abandon_commands(&mut self, now: Time) {
        let is_orphan = |command| !matches!(command, CommandState::Reserved { .. });
        let orphans = self
            .requests
            .iter()
            .filter(|(_, open)| open.command.is_some_and(is_orphan));
        for id in Vec::from_iter(orphans.map(|(id, _)| *id)) {
            self.close(id, End::Declined, now);
        }
        self.commands.results.clear();
    }

    fn is_command(&self, id: RequestId) -> bool {
        self.requests
            .get(&id)
            .is_some_and(|open| open.command.is_some())
    }

    fn pool(&mut self, name: &str) -> Option<&mut Pool> {
        let id = self.pools.named(name)?;
        Some(&mut self.pools[id])
    }

    fn waiting(&self) -> u32 {
        self.pools
            .iter()
            .map(|pool| pool.queue.ids().len() as u32)
            .sum()
    }
}
