//! The bodies that Envoy holds for this worker's requests: arriving, waiting, or kept for a retry.
//!
//! A body is charged for the bytes that have come, and never for those that it announces. Envoy
//! frees it only when the stream ends.

use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;

use super::pool::Pool;
use super::{Outcome, Router, TICK};
use crate::admission::upload::{BUFFER_MARGIN, Lag, Lease, Progress};
use crate::config::Config;
use crate::model::{BodyMemory, Dialect, Overload, Refusal, Request, RequestId, Time, WorkerId};
use crate::shared::leases::LeaseTable;
use crate::shared::store::Store;

/// Most clients read nothing until they have sent everything, so a refusal waits this long for that.
const LINGER: Duration = Duration::from_secs(2);
/// Memory counts as short for this long after a body has found no room.
const SHORTAGE: Duration = Duration::from_secs(2);

pub(super) struct Bodies {
    by_id: HashMap<RequestId, Body>,
    lease: Lease,
    memory: BodyMemory,
    /// Envoy keeps no more than this of a body that flows through.
    buffer_limit: u64,
    ticked_at: Time,
}

#[derive(Default)]
struct Body {
    arrived: u64,
    held: u64,
    state: State,
    dialect: Dialect,
}

#[derive(Default)]
enum State {
    #[default]
    New,
    Arriving(Lag),
    Whole,
    /// It holds nothing, and is answered when it ends or after this long.
    Refused(Box<Refusal>, Duration),
}

impl Body {
    fn lag(&self) -> Option<Lag> {
        match self.state {
            State::Arriving(lag) => Some(lag),
            _ => None,
        }
    }
}

impl Router {
    /// Charges a body for what has arrived of it. The driver must call [`Self::finish`] for it.
    ///
    /// After an error the driver discards what arrives, and calls [`Self::refuse_body`] at the body's
    /// end. If that is slow to come, or an upload is too slow, [`Self::review_uploads`] has the refusal.
    pub fn hold_body(&mut self, id: RequestId, progress: Progress) -> Result<(), Refusal> {
        self.bodies.hold(&*self.store, id, progress)
    }

    pub(super) fn release_body(&mut self, id: RequestId) {
        if let Some(body) = self.bodies.by_id.remove(&id) {
            self.bodies.lease.give_back(&*self.store, body.held);
        }
    }

    /// Refuses a request whose body was not read, and whose pool is therefore unknown.
    pub fn refuse_body(&mut self, refusal: Refusal, now: Time) -> Outcome {
        let any = Request::default();
        let mut pools = self.pools.iter();
        let serving = pools.position(|pool| pool.outage(&any, None).is_none());
        self.refuse_in(serving.unwrap_or(0), refusal, (&any, None), now)
    }

    /// The uploads that the driver must now refuse. It asks once every [`TICK`].
    pub fn review_uploads(&mut self, now: Time) -> Vec<(RequestId, Outcome, Dialect)> {
        self.bodies.follow(&self.pools);
        let ended = self.bodies.tick(&*self.store, now).into_iter();
        ended
            .map(|(id, refusal, dialect)| (id, self.refuse_body(refusal, now), dialect))
            .collect()
    }
}

impl Bodies {
    pub fn new(config: &Config, pools: &[Pool], owner: WorkerId, now: Time) -> Self {
        let mut bodies = Self {
            by_id: HashMap::new(),
            lease: Lease::new(owner),
            memory: BodyMemory::of(0),
            buffer_limit: (config.max_body_bytes + BUFFER_MARGIN) as u64,
            ticked_at: now,
        };
        bodies.follow(pools);
        bodies
    }

    pub fn audit(&mut self, store: &dyn Store, roster: &LeaseTable) {
        self.lease.audit(store, roster);
    }

    /// A body's pool is known only once it has been read, so all pools share the largest limit.
    fn follow(&mut self, pools: &[Pool]) {
        let limits = pools.iter().map(|pool| pool.admission.max_queued_bytes);
        self.memory = BodyMemory::of(limits.max().unwrap_or(0));
        self.lease.spare = self.memory.spare();
    }

    fn hold(
        &mut self,
        store: &dyn Store,
        id: RequestId,
        progress: Progress,
    ) -> Result<(), Refusal> {
        let mut body = self.by_id.remove(&id).unwrap_or_default();
        body.dialect = progress.dialect;
        let grown = self.grow(store, &mut body, progress);
        if let Err(refusal) = &grown
            && !matches!(body.state, State::Refused(..))
        {
            self.lease.give_back(store, std::mem::take(&mut body.held));
            body.state = State::Refused(refusal.clone().into(), LINGER);
        }
        self.by_id.insert(id, body);
        grown
    }

    fn grow(
        &mut self,
        store: &dyn Store,
        body: &mut Body,
        progress: Progress,
    ) -> Result<(), Refusal> {
        let held = progress.arrived.min(self.buffer_limit);
        let size = progress.announced.min(self.buffer_limit).max(held);
        let mut lag = match &body.state {
            State::Refused(refusal, _) => return Err((**refusal).clone()),
            _ if size > self.memory.for_large() => {
                let limit = self.memory.for_large();
                return Err(Refusal::BodyOverMemory { limit });
            }
            // One that cannot fit must not crowd out those that are halfway in.
            State::New if !self.memory.is_small(size) => {
                self.take(store, size, size, false)?;
                self.lease.give_back(store, size);
                Lag::default()
            }
            _ => body.lag().unwrap_or_default(),
        };
        if held > body.held {
            let is_whole = progress.is_over || progress.arrived == progress.announced;
            self.take(store, held - body.held, size, is_whole)?;
            body.held = held;
        }
        lag.make_up(progress.arrived.saturating_sub(body.arrived), held);
        body.arrived = progress.arrived;
        body.state = match progress.is_over {
            true => State::Whole,
            false => State::Arriving(lag),
        };
        Ok(())
    }

    /// Takes `bytes` more for a body of `size`, from other uploads if need be.
    fn take(
        &mut self,
        store: &dyn Store,
        bytes: u64,
        size: u64,
        is_whole: bool,
    ) -> Result<(), Refusal> {
        let ceiling = self.memory.ceiling(size, is_whole);
        let Err(current) = self.lease.take(store, bytes, ceiling) else {
            return Ok(());
        };
        self.lease.report_full(store, self.ticked_at);
        let full = Refusal::from(Overload::BytesFull {
            current,
            limit: self.memory.0,
        });
        // Uploads that are too new to be called stalled must not starve small bodies either.
        let is_small = self.memory.is_small(size);
        let uploads = self.by_id.values_mut();
        let mut uploads: Vec<(Lag, &mut Body)> = uploads
            .filter_map(|body| Some((body.lag()?, body)))
            .filter(|(lag, body)| body.held > 0 && (is_small || lag.is_stalled()))
            .collect();
        let mut lacking = current.saturating_add(bytes).saturating_sub(ceiling);
        if uploads.iter().map(|(_, body)| body.held).sum::<u64>() < lacking {
            return Err(full);
        }
        uploads.sort_by_key(|(lag, body)| Reverse((lag.when_short, body.held)));
        for (lag, body) in uploads {
            let refusal = match lag.is_stalled() {
                true => Refusal::UploadTooSlow,
                false => full.clone(),
            };
            body.state = State::Refused(refusal.into(), Duration::ZERO);
            lacking = lacking.saturating_sub(body.held);
            self.lease.give_back(store, std::mem::take(&mut body.held));
            if lacking == 0 {
                break;
            }
        }
        self.lease.take(store, bytes, ceiling).or(Err(full))
    }

    /// Returns the uploads to end. It counts ticks, so that a worker's own stall is no client's fault.
    fn tick(&mut self, store: &dyn Store, now: Time) -> Vec<(RequestId, Refusal, Dialect)> {
        self.ticked_at = now;
        let is_short = std::cell::LazyCell::new(|| {
            let (held, full_at) = self.lease.pressure(store);
            held > self.memory.0 / 2 || now.since(full_at) <= SHORTAGE
        });
        let mut ended = Vec::new();
        for (id, body) in &mut self.by_id {
            let refusal = match &mut body.state {
                State::Arriving(lag) => {
                    lag.grow(TICK);
                    (lag.is_timed_out() || lag.is_stalled() && body.held > 0 && *is_short)
                        .then_some(Refusal::UploadTooSlow)
                }
                State::Refused(refusal, left) => {
                    *left = left.saturating_sub(TICK);
                    left.is_zero().then(|| (**refusal).clone())
                }
                State::New | State::Whole => None,
            };
            if let Some(refusal) = refusal {
                body.state = State::Whole;
                ended.push((*id, refusal, body.dialect));
            }
        }
        ended
    }
}
