//! The limit on the memory of all request bodies that Envoy holds: arriving, waiting, or kept for a
//! retry.
//!
//! A body is charged for the bytes that have arrived, and never for those that it announces. Envoy
//! frees it only when its stream ends. Uploads that stall give way to others.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;

use crate::config::Config;
use crate::model::{BodyMemory, Overload, Refusal, RequestId, Time, WorkerId};
use crate::shared::body_memory::Lease;
use crate::shared::leases::LeaseTable;
use crate::shared::store::Store;

/// Envoy may buffer this much beyond `max_body_bytes`, so that the filter is the one to refuse.
pub const BUFFER_MARGIN: usize = 2 << 20;

/// An upload must deliver this many bytes a second, and may fall `MAX_LAG` behind that.
const MIN_RATE: u64 = 1024;
const MAX_LAG: Duration = Duration::from_secs(30);
/// While memory is short, an upload must deliver as much as it holds in this many seconds, and may
/// fall only `MAX_LAG_WHEN_SHORT` behind that.
const TURNOVER_SECONDS: u64 = 60;
const MAX_LAG_WHEN_SHORT: Duration = Duration::from_secs(2);
/// Memory counts as short for this long after a body has found no room.
const SHORTAGE: Duration = Duration::from_secs(2);
/// Most clients read nothing until they have sent everything, so a refusal waits this long for that.
const LINGER: Duration = Duration::from_secs(2);

/// How far a request's body has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Its `content-length`, or 0.
    pub announced: u64,
    /// The bytes so far.
    pub arrived: u64,
    /// Whether the filter waits for no more of it.
    pub is_over: bool,
}

/// One request's part of the memory.
#[derive(Default)]
pub(crate) struct Body {
    arrived: u64,
    charged: u64,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    New,
    Arriving(Lag),
    Whole,
    /// It is charged nothing, and is answered when it ends or after this long.
    Refused(Box<Refusal>, Duration),
}

/// How far an upload has fallen behind each of the two rates. Time adds to it, and bytes take from it.
#[derive(Clone, Copy, Default)]
struct Lag {
    always: Duration,
    when_short: Duration,
}

impl Lag {
    fn make_up(&mut self, bytes: u64, charged: u64) {
        let worth = |rate| Duration::from_micros(bytes.saturating_mul(1_000_000) / rate);
        self.always = self.always.saturating_sub(worth(MIN_RATE));
        let rate = MIN_RATE.max(charged / TURNOVER_SECONDS);
        self.when_short = self.when_short.saturating_sub(worth(rate));
    }

    fn is_stalled(self) -> bool {
        self.when_short >= MAX_LAG_WHEN_SHORT
    }
}

/// One worker's account of the memory. Its methods take the worker's open requests, each of which
/// has a [`Body`].
pub(crate) struct BodyLimiter {
    lease: Lease,
    memory: BodyMemory,
    /// Envoy keeps no more than this of a body that streams through.
    buffer_limit: u64,
    ticked_at: Time,
}

impl BodyLimiter {
    pub fn new(config: &Config, worker: WorkerId, now: Time) -> Self {
        Self {
            lease: Lease::new(worker),
            memory: BodyMemory::of(0),
            buffer_limit: (config.max_body_bytes + BUFFER_MARGIN) as u64,
            ticked_at: now,
        }
    }

    pub fn set_limit(&mut self, max_queued_bytes: u64) {
        self.memory = BodyMemory::of(max_queued_bytes);
        self.lease.spare = self.memory.spare();
    }

    pub fn audit(&mut self, store: &dyn Store, leases: &LeaseTable) {
        self.lease.audit(store, leases);
    }

    /// Charges `body` for what has arrived of it.
    pub fn charge(
        &mut self,
        store: &dyn Store,
        body: &mut Body,
        progress: Progress,
        others: &mut HashMap<RequestId, impl AsMut<Body>>,
    ) -> Result<(), Refusal> {
        if let State::Refused(refusal, _) = &body.state {
            return Err((**refusal).clone());
        }
        self.grow(store, body, progress, others)
            .inspect_err(|refusal| {
                self.release(store, body);
                body.state = State::Refused(refusal.clone().into(), LINGER);
            })
    }

    pub fn release(&mut self, store: &dyn Store, body: &mut Body) {
        self.lease
            .give_back(store, std::mem::take(&mut body.charged));
    }

    /// Returns the uploads that must be refused now. `elapsed` is a nominal tick and not the clock's
    /// reading, so that a stall of the worker is not held against its clients.
    pub fn tick(
        &mut self,
        store: &dyn Store,
        requests: &mut HashMap<RequestId, impl AsMut<Body>>,
        elapsed: Duration,
        now: Time,
    ) -> Vec<(RequestId, Refusal)> {
        self.ticked_at = now;
        let is_short = LazyCell::new(|| {
            let (charged, full_at) = self.lease.pressure(store);
            charged > self.memory.0 / 2 || now.since(full_at) <= SHORTAGE
        });
        let refusals = requests.iter_mut().filter_map(|(id, request)| {
            let body = request.as_mut();
            let refusal = match &mut body.state {
                State::Arriving(lag) => {
                    lag.always += elapsed;
                    lag.when_short += elapsed;
                    let must_give_way = lag.is_stalled() && body.charged > 0 && *is_short;
                    (lag.always >= MAX_LAG || must_give_way).then_some(Refusal::UploadTooSlow)
                }
                State::Refused(refusal, linger) => {
                    *linger = linger.saturating_sub(elapsed);
                    linger.is_zero().then(|| (**refusal).clone())
                }
                State::New | State::Whole => None,
            }?;
            body.state = State::Whole;
            Some((*id, refusal))
        });
        refusals.collect()
    }

    fn grow(
        &mut self,
        store: &dyn Store,
        body: &mut Body,
        progress: Progress,
        others: &mut HashMap<RequestId, impl AsMut<Body>>,
    ) -> Result<(), Refusal> {
        let buffered = progress.arrived.min(self.buffer_limit);
        let size = progress.announced.min(self.buffer_limit).max(buffered);
        let limit = self.memory.for_large();
        if size > limit {
            return Err(Refusal::BodyOverMemory { limit });
        }
        // A large body that cannot fit must not crowd out those that are halfway in.
        if matches!(body.state, State::New) && !self.memory.is_small(size) {
            self.take(store, size, size, false, others)?;
            self.lease.give_back(store, size);
        }
        if buffered > body.charged {
            let is_whole = progress.is_over || progress.arrived == progress.announced;
            self.take(store, buffered - body.charged, size, is_whole, others)?;
            body.charged = buffered;
        }
        let mut lag = match body.state {
            State::Arriving(lag) => lag,
            _ => Lag::default(),
        };
        lag.make_up(progress.arrived.saturating_sub(body.arrived), buffered);
        body.arrived = progress.arrived;
        body.state = if progress.is_over {
            State::Whole
        } else {
            State::Arriving(lag)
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
        others: &mut HashMap<RequestId, impl AsMut<Body>>,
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
        // A small body displaces any upload, since those that are too new to count as stalled
        // could starve it too.
        let is_small = self.memory.is_small(size);
        let victims = others
            .values_mut()
            .map(AsMut::as_mut)
            .filter_map(|body| match body.state {
                State::Arriving(lag) if body.charged > 0 && (is_small || lag.is_stalled()) => {
                    Some((lag, body))
                }
                _ => None,
            });
        let mut victims = Vec::from_iter(victims);
        let mut lacking = current.saturating_add(bytes).saturating_sub(ceiling);
        if victims.iter().map(|(_, body)| body.charged).sum::<u64>() < lacking {
            return Err(full);
        }
        victims.sort_unstable_by_key(|(lag, body)| Reverse((lag.when_short, body.charged)));
        for (lag, body) in victims {
            let refusal = if lag.is_stalled() {
                Refusal::UploadTooSlow
            } else {
                full.clone()
            };
            lacking = lacking.saturating_sub(body.charged);
            self.release(store, body);
            body.state = State::Refused(refusal.into(), Duration::ZERO);
            if lacking == 0 {
                break;
            }
        }
        self.lease.take(store, bytes, ceiling).or(Err(full))
    }
}
