//! The requests that one worker holds for one pool. The shim decides their order from the tickets
//! that it gets. Their deadlines are kept here, so that they hold without a shim.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::config::Admission;
use crate::config::classes::Order;
use crate::model::messages::{Lookup, QueueReport, RoomRequest, Ticket};
use crate::model::{
    ClassId, Overload, Refusal, Request, RequestId, Slot, Time, WaitCause, WorkerId,
};
use crate::placement::balancer::Balancer;
use crate::placement::context::Wait;
use crate::placement::conversations::fingerprint;
use crate::placement::hints::{QueueHints, RoutingHints};
use crate::shared::queue_depth::QueueDepth;

/// The longest that a request is held for a shim that has never spoken.
pub const FLEET_WAIT: Duration = Duration::from_secs(10);
/// How long a request that declines to wait allows for the shim's yes or no.
const VERDICT_WAIT: Duration = Duration::from_secs(1);
/// Short prompts go first, but a prompt can be overtaken only for this many times its own prefill.
const AGEING: f64 = 10.0;
/// A request is parked for at most this share of its client's time-out. The rest is for its prefill.
const CLIENT_TIMEOUT_SHARE: f64 = 0.8;
/// A parked request that reaches its deadline keeps its place, so it should come back at once.
const PARKED_RETRY_AFTER: Duration = Duration::from_secs(1);
/// Puts a deferred request below every strict priority that a hint can give.
const DEFERRAL: i64 = 1 << 40;

/// What is kept of a request while it waits. Its headers are out of reach by then.
#[derive(Debug)]
pub(crate) struct Waiter {
    pub routing: RoutingHints,
    pub hints: QueueHints,
    pub wait: Wait,
    class: ClassId,
    arrived: Time,
    deadline: Time,
    /// The longest wait of its class, whatever the client has asked for.
    timeout: Duration,
    /// It has passed the queue's limits before, and keeps its place whatever they say now.
    is_admitted: bool,
    /// The limit that leaves it no room to wait. It stays only for the shim's yes or no.
    overflow: Option<Overload>,
    /// When it leaves for another of its alias's targets.
    falls_back_at: Option<Time>,
}

impl Waiter {
    pub fn new(
        request: &Request,
        routing: RoutingHints,
        mut hints: QueueHints,
        wait: Wait,
        admission: &Admission,
    ) -> Self {
        let class = routing.classify(request, wait.cached_tokens, admission);
        if let Some(Order::Edf { .. }) = admission.classes.class(class).map(|class| class.order) {
            hints.strict_priority = hints.objective_priority.into();
        }
        Self {
            class,
            arrived: request.arrived.unwrap_or(wait.since),
            deadline: wait.since,
            timeout: Duration::ZERO,
            is_admitted: !request.tried.is_empty(),
            overflow: None,
            falls_back_at: request.fallback.and_then(|fallback| fallback.deadline),
            routing,
            hints,
            wait,
        }
    }

    /// Whether it is in the shim's queue. Until then it waits for the fleet, or for an answer of the shim.
    pub fn has_ticket(&self) -> bool {
        self.wait.cause != WaitCause::FleetUnknown && !self.wait.cause.only_asks()
    }

    pub fn is_parked(&self) -> bool {
        self.wait.cause == WaitCause::CacheFull
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        self.deadline <= now
    }

    pub fn lane(&self, request: &Request) -> Lane {
        Lane {
            model: request.model.clone(),
            pin: self.wait.pin,
            subset: self.wait.subset.clone(),
            is_batch: request.is_batch,
            gates_of: (self.wait.cause == WaitCause::Gate).then_some(self.class),
        }
    }

    /// Whether its ticket still stands if it must now `wait` for another reason.
    pub fn keeps_ticket_for(&self, wait: &Wait) -> bool {
        let is_gated = |wait: &Wait| wait.cause == WaitCause::Gate;
        self.has_ticket()
            && !is_warm(wait)
            && (self.is_parked() || wait.cause != WaitCause::CacheFull)
            && (wait.pin, &wait.subset, is_gated(wait))
                == (self.wait.pin, &self.wait.subset, is_gated(&self.wait))
    }

    /// Changes what it waits for. A new ticket keeps the token counts of the first, unless its
    /// prompt has been evicted or cached since.
    pub fn set_wait(&mut self, request: &Request, mut wait: Wait, admission: &Admission) {
        if self.has_ticket() && wait.cause != WaitCause::CacheFull && !is_warm(&wait) {
            (wait.cached_tokens, wait.prefill_rate) =
                (self.wait.cached_tokens, self.wait.prefill_rate);
        }
        self.class = self
            .routing
            .classify(request, wait.cached_tokens, admission);
        self.wait = wait;
        self.set_deadline(admission);
    }

    /// Whether it is sent at its deadline. Late binding is there to speed requests up, so by itself
    /// it fails none.
    pub fn goes_when_overdue(&self, admission: &Admission) -> bool {
        admission.sends_overdue
            && !admission.classes.is_batch(self.class)
            && self.hints.timeout.is_none()
            && self.falls_back_at.is_none()
            && self.has_ticket()
            && !matches!(self.wait.cause, WaitCause::Gate | WaitCause::CacheFull)
    }

    /// The answer when it can wait no longer.
    pub fn timeout_refusal(&self) -> Refusal {
        let gate = self.wait.gate.as_deref().cloned();
        let overload = match (self.overflow.clone(), gate) {
            (Some(overload), _) => overload,
            (_, Some(closed)) if self.hints.declines() => Overload::Gate(closed),
            (_, Some(closed)) => Overload::ExpiredAtGate(closed.gate),
            _ if self.wait.cause == WaitCause::FleetUnknown => return Refusal::FleetUnknown,
            _ if self.hints.declines() => Overload::Declined,
            _ if self.is_parked() => Overload::CacheFull {
                retry_after: PARKED_RETRY_AFTER,
            },
            _ => Overload::Expired,
        };
        overload.into()
    }

    /// The ticket that goes to the shim now.
    pub fn issue_ticket(&mut self, id: RequestId, request: &Request, now: Time) -> Ticket {
        let Self { hints, wait, .. } = &*self;
        let (slot, patience) = match wait.cause {
            WaitCause::Warm { slot, patience }
                if wait.pin.is_none()
                    && !hints.declines()
                    && (request.is_batch || now < wait.since + patience) =>
            {
                (
                    Some(slot),
                    (wait.since + patience)
                        .since(now)
                        .max(Duration::from_micros(1)),
                )
            }
            _ => (wait.pin, Duration::ZERO),
        };
        let prefill_seconds =
            f64::from(request.tokens.saturating_sub(wait.cached_tokens)) / wait.prefill_rate;
        let target = request.targets.first_token_millis;
        let target = target.map(|millis| Duration::from_millis(millis.into()));
        let due = (request.job_deadline).or(target.map(|target| self.arrived + target));
        // A request with a target can be overtaken only for as long as it could still meet that.
        let leeway = target.map_or(f64::MAX, |target| target.as_secs_f64() - prefill_seconds);
        let ticket = Ticket {
            due_nanos: due.map(Time::as_nanos),
            is_batch: request.is_batch,
            request: id,
            model: request.model.clone(),
            class_hint: self.routing.class.clone(),
            tokens: request.tokens,
            cached_tokens: wait.cached_tokens,
            tenant: hints.tenant,
            share: request.tenant.as_ref().map_or(1, |tenant| tenant.share),
            priority: hints.priority,
            strict_priority: hints.strict_priority - i64::from(wait.is_deferred) * DEFERRAL,
            is_gated: wait.cause == WaitCause::Gate,
            arrived_nanos: self.arrived.as_nanos(),
            handicap_micros: ((AGEING * prefill_seconds).min(leeway) * 1e6) as u64,
            slot: slot.map(u32::from),
            patience_micros: patience.as_micros() as u64,
            is_admitted: self.is_admitted,
            declines_to_wait: hints.declines(),
            subset: wait.subset.iter().copied().map(u32::from).collect(),
            room: self.is_parked().then(|| {
                Box::new(RoomRequest {
                    prompt: fingerprint(request),
                    tokens: request.tokens.saturating_sub(request.popular_tokens),
                    deadline_nanos: self.deadline.as_nanos(),
                    timeout_micros: self.timeout.as_micros() as u64,
                })
            }),
        };
        self.is_admitted = true;
        ticket
    }

    /// A request may shorten its class's deadline, but not extend it.
    fn set_deadline(&mut self, admission: &Admission) {
        let class = admission.classes.class(self.class);
        self.timeout = admission.timeout(class, self.is_parked());
        let mut timeout = self.timeout;
        if let Some(limit) = self.hints.client_timeout.filter(|_| self.is_parked()) {
            timeout = timeout.min(limit.min(2 * timeout).mul_f64(CLIENT_TIMEOUT_SHARE));
        }
        if let Some(asked) = self.hints.timeout {
            timeout = timeout.min(if asked.is_zero() { VERDICT_WAIT } else { asked });
        }
        if self.wait.cause == WaitCause::FleetUnknown {
            timeout = timeout.min(FLEET_WAIT);
        }
        self.deadline = self.arrived + timeout;
        if let Some(at) = self.falls_back_at.filter(|_| !self.wait.is_for_quota()) {
            self.deadline = self.deadline.min(at);
        }
    }
}

/// Of the requests that have a ticket, only batch work is told to wait for a warm replica.
fn is_warm(wait: &Wait) -> bool {
    matches!(wait.cause, WaitCause::Warm { .. })
}

/// The waiters that need the same replicas and gates. If the first finds no room, neither will the rest.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    model: Option<String>,
    pin: Option<Slot>,
    subset: Vec<Slot>,
    is_batch: bool,
    gates_of: Option<ClassId>,
}

/// Requests, in the order of a time.
pub(crate) type Ordered = BTreeSet<(Time, RequestId)>;

/// Indexes a pool's waiters. Each [`Waiter`] itself is part of its request's record.
#[derive(Debug)]
pub(crate) struct Queue {
    /// The count over all workers.
    pub depth: QueueDepth,
    /// Batch work is counted apart, so that no other request takes it to be ahead.
    pub batch_depth: QueueDepth,
    by_deadline: Ordered,
    /// Those with a ticket.
    lanes: HashMap<Lane, Ordered>,
    awaiting_fleet: Ordered,
    awaiting_lookup: BTreeSet<RequestId>,
    unsent_tickets: Ordered,
    unsent_lookups: BTreeMap<RequestId, Lookup>,
    ended: Vec<RequestId>,
    returned: Vec<RequestId>,
}

impl Queue {
    pub fn new(pool: &str, worker: WorkerId) -> Self {
        Self {
            depth: QueueDepth::new(pool, "waiting", worker),
            batch_depth: QueueDepth::new(pool, "waiting-batch", worker),
            by_deadline: Ordered::new(),
            lanes: HashMap::new(),
            awaiting_fleet: Ordered::new(),
            awaiting_lookup: BTreeSet::new(),
            unsent_tickets: Ordered::new(),
            unsent_lookups: BTreeMap::new(),
            ended: Vec::new(),
            returned: Vec::new(),
        }
    }

    /// The count that `request` is in while it waits.
    pub fn depth_of(&mut self, request: &Request) -> &mut QueueDepth {
        match request.is_batch {
            true => &mut self.batch_depth,
            false => &mut self.depth,
        }
    }

    /// Counts a new waiter in, unless it declines to wait or the queue is at a limit.
    pub fn admit(
        &mut self,
        balancer: &Balancer,
        request: &Request,
        waiter: &mut Waiter,
        is_linked: bool,
    ) -> Result<(), Refusal> {
        let admission = &balancer.config.admission;
        let (cause, now) = (waiter.wait.cause, waiter.wait.since);
        // A busy shortlist or another request's wait proves nothing: the shim knows if it could start.
        let asks_shim = is_linked && waiter.has_ticket() && !waiter.is_admitted;
        if waiter.hints.declines() && !asks_shim && !cause.only_asks() {
            return Err(waiter.timeout_refusal());
        }
        waiter.set_deadline(admission);
        // If its deadline could pass before this proxy's turn comes, it asks to go out of turn.
        let round = balancer
            .fleet
            .round()
            .filter(|_| cause == WaitCause::Behind);
        let mut may_wait = round.is_none_or(|round| waiter.arrived + round <= waiter.deadline);

        let mut enter = |limits| {
            self.depth_of(request)
                .enter(&*balancer.store, request.body_bytes, limits, now)
        };
        let has_limits = !waiter.is_admitted && !cause.only_asks();
        if let Err(overload) = enter(has_limits.then(|| admission.max_queued(request.is_batch))) {
            // A queue that is full of another model's or class's waiters must not bar free capacity.
            let has_room = match cause {
                _ if request.is_batch => false,
                WaitCause::Gate => waiter.wait.gate.is_none(),
                _ => matches!(cause, WaitCause::Behind | WaitCause::Warm { .. }),
            };
            if !(has_room && asks_shim) {
                return Err(overload.into());
            }
            enter(None)?;
            (waiter.overflow, may_wait) = (Some(overload), false);
        }
        if !may_wait {
            waiter.hints.timeout = Some(Duration::ZERO);
            waiter.set_deadline(admission);
        }
        Ok(())
    }

    pub fn insert(&mut self, id: RequestId, request: &mut Request, waiter: &Waiter) {
        let place = (waiter.arrived, id);
        self.by_deadline.insert((waiter.deadline, id));
        if waiter.has_ticket() {
            self.unsent_tickets.insert(place);
            self.lanes
                .entry(waiter.lane(request))
                .or_default()
                .insert(place);
        } else if waiter.wait.cause == WaitCause::FleetUnknown {
            self.awaiting_fleet.insert(place);
        } else if waiter.wait.cause == WaitCause::Lookup {
            let (model, body) = (
                request.model.clone(),
                request.body.take().unwrap_or_default(),
            );
            self.unsent_lookups.insert(
                id,
                Lookup {
                    request: id,
                    model,
                    body,
                },
            );
            self.awaiting_lookup.insert(id);
        }
    }

    pub fn remove(&mut self, id: RequestId, request: &Request, waiter: &Waiter) {
        let place = (waiter.arrived, id);
        if let Entry::Occupied(mut lane) = self.lanes.entry(waiter.lane(request)) {
            lane.get_mut().remove(&place);
            if lane.get().is_empty() {
                lane.remove();
            }
        }
        self.by_deadline.remove(&(waiter.deadline, id));
        self.awaiting_fleet.remove(&place);
        self.awaiting_lookup.remove(&id);
        self.unsent_lookups.remove(&id);
        if waiter.has_ticket() && !self.unsent_tickets.remove(&place) {
            self.ended.push(id);
        }
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.by_deadline.iter().map(|(_, id)| *id)
    }

    pub fn first_expired(&self, now: Time) -> Option<RequestId> {
        let (deadline, id) = self.by_deadline.first()?;
        (*deadline <= now).then_some(*id)
    }

    /// In order of arrival: those that wait for the fleet and, `with_lanes`, the first of each lane.
    pub fn heads(&self, with_lanes: bool) -> Ordered {
        let mut heads = self.awaiting_fleet.clone();
        if with_lanes {
            heads.extend(self.lanes.values().filter_map(BTreeSet::first));
        }
        heads
    }

    pub fn head_of(&self, lane: &Lane) -> Option<(Time, RequestId)> {
        self.lanes.get(lane)?.first().copied()
    }

    /// The waiters whose lookup has gone out or, `with_unsent`, all that wait for a lookup.
    pub fn open_lookups(&self, with_unsent: bool) -> Vec<RequestId> {
        let all = self.awaiting_lookup.iter().copied();
        all.filter(|id| with_unsent || !self.unsent_lookups.contains_key(id))
            .collect()
    }

    pub fn return_grant(&mut self, id: RequestId) {
        self.returned.push(id);
    }

    pub fn has_report(&self) -> bool {
        !(self.unsent_tickets.is_empty()
            && self.unsent_lookups.is_empty()
            && self.ended.is_empty()
            && self.returned.is_empty())
    }

    pub fn take_report(
        &mut self,
        mut ticket_of: impl FnMut(RequestId) -> Option<Ticket>,
    ) -> QueueReport {
        let unsent = std::mem::take(&mut self.unsent_tickets).into_iter();
        QueueReport {
            tickets: unsent.filter_map(|(_, id)| ticket_of(id)).collect(),
            ended: std::mem::take(&mut self.ended),
            returned: std::mem::take(&mut self.returned),
            ..QueueReport::default()
        }
    }

    pub fn take_lookups(&mut self) -> Vec<Lookup> {
        std::mem::take(&mut self.unsent_lookups)
            .into_values()
            .collect()
    }

    /// Makes the next report complete, for a shim that knows nothing yet.
    pub fn restart_reports(&mut self) {
        self.unsent_tickets.extend(self.lanes.values().flatten());
        self.ended.clear();
        self.returned.clear();
    }
}
