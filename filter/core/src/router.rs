//! One worker's router: follows each request from its arrival to its end.
//!
//! Envoy runs one for each worker thread, all over the same [`Store`]. A simulation does the same
//! on virtual time.

mod pool;
mod shortlist;

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::HashMap;
use rand::SeedableRng;

use self::pool::{Pool, Unplaced};
use crate::Rng;
use crate::attempt::Attempt;
use crate::config::Config;
use crate::decide::Cause;
use crate::fleet::{ReplicaId, Slot};
use crate::gate::{Gate, Permit, Verdict};
use crate::ledger::{Booking, End, Owner, Roster};
use crate::link::{DownKind, HEARTBEAT, Membership, Report, SILENCE};
use crate::refusal::Refusal;
use crate::request::{Request, RequestId};
use crate::scheduler::{Action, Event};
use crate::store::Store;
use crate::time::Time;

/// How often the driver calls [`Router::tick`].
pub const TICK: Duration = Duration::from_millis(100);
/// The longest that a request is held.
pub const MAX_WAIT: Duration = Duration::from_secs(10);
/// The most requests that one worker holds.
const MAX_WAITING: usize = 10_000;

/// What the driver must do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Send it.
    Forward(Forward),
    /// Keep it paused. A later [`Router::tick`] or [`Router::receive`] returns its outcome.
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
    /// The replicas tried so far, this one last.
    pub tried: Vec<Slot>,
}

struct Open {
    pool: usize,
    request: Request,
    stage: Stage,
}

enum Stage {
    Waiting(Cause),
    Booked {
        booking: Booking,
        _permits: Vec<Permit>,
    },
}

/// Routes one worker's requests.
pub struct Router {
    store: Box<dyn Store>,
    rng: Rng,
    owner: Owner,
    table: u64,
    pools: Vec<Pool>,
    gates: Vec<Box<dyn Gate>>,
    open: HashMap<RequestId, Open>,
    waiting: usize,
    reported_waiting: usize,
    refusals: BTreeMap<String, u64>,
    beat_at: Time,
    heard_shim_at: Time,
}

impl Router {
    /// Signs in to `store` as a new owner of bookings.
    pub fn new(config: &Config, store: impl Store + 'static, seed: u64, now: Time) -> Self {
        let (roster, owner) = Roster::join(&store, now);
        let mut pools: Vec<Pool> = config
            .pools
            .iter()
            .map(|pool| Pool::new(pool, owner))
            .collect();
        pools.iter_mut().for_each(|pool| pool.recall(&store));
        Self {
            store: Box::new(store),
            rng: Rng::seed_from_u64(seed ^ owner.0.rotate_left(32)),
            owner,
            table: roster.table(),
            pools,
            gates: Vec::new(),
            open: HashMap::new(),
            waiting: 0,
            reported_waiting: 0,
            refusals: BTreeMap::new(),
            beat_at: now,
            heard_shim_at: now,
        }
    }

    /// Makes every request pass `gate`, after those added before it.
    pub fn add_gate(&mut self, gate: impl Gate + 'static) {
        self.gates.push(Box::new(gate));
    }

    /// The owner of this router's bookings.
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// Names the store, for [`Hello::table`](crate::link::Hello::table).
    pub fn table(&self) -> u64 {
        self.table
    }

    /// Takes a new request. Unless it is refused, the driver must call [`Self::finish`] for it.
    pub fn route(&mut self, id: RequestId, request: Request, now: Time) -> Outcome {
        let model = request.model.as_deref();
        let pool = self
            .pools
            .iter()
            .position(|pool| pool.fleet.serving(model).is_some())
            .unwrap_or(0);
        if let (Some(failed), Some(pool)) = (request.tried.last(), self.pools.get_mut(pool)) {
            pool.shun(&*self.store, *failed, now);
        }
        let outcome = self.admit(id, pool, request, now);
        if outcome == Outcome::Hold {
            self.schedule(
                pool,
                Event::Arrived {
                    id,
                    deadline: now + MAX_WAIT,
                },
                now,
            );
        }
        outcome
    }

    /// The request's first token is on its way to the client.
    pub fn first_token(&mut self, id: RequestId, now: Time) {
        if let Some(Open {
            pool,
            request,
            stage: Stage::Booked { booking, .. },
        }) = self.open.get_mut(&id)
            && let Some(pool) = self.pools.get_mut(*pool)
        {
            pool.first_token(&*self.store, request, booking, now);
        }
    }

    /// The request is over, for whatever reason. Calling this again changes nothing.
    pub fn finish(&mut self, id: RequestId, end: End, now: Time) {
        match self.close(id) {
            Some(Open {
                pool,
                request,
                stage: Stage::Booked { booking, .. },
            }) => {
                if let Some(pool) = self.pools.get_mut(pool) {
                    pool.settle(&*self.store, &request, booking, end, now);
                }
            }
            Some(Open { pool, .. }) => drop(self.schedule(pool, Event::Left(id), now)),
            None => {}
        }
    }

    /// An attempt failed and its request was routed anew. Ends the old booking, if it is ours.
    pub fn void(&mut self, attempt: &Attempt, now: Time) {
        if attempt.owner == self.owner {
            self.finish(attempt.request, End::Cut, now);
        }
    }

    /// Counts a refusal, also one that the driver made on the headers alone.
    pub fn refuse(&mut self, refusal: Refusal) -> Outcome {
        *self.refusals.entry(refusal.code().into()).or_default() += 1;
        Outcome::Refuse(refusal)
    }

    /// Does the periodic work, and returns the held requests whose wait is over.
    pub fn tick(&mut self, now: Time) -> Vec<(RequestId, Outcome)> {
        // Also after the clock steps back, or others would reap this owner.
        if now.since(self.beat_at) >= HEARTBEAT || now < self.beat_at {
            self.beat(now);
        }
        self.pools.iter_mut().for_each(Pool::review_speed);
        self.wake(now)
    }

    /// Takes a message from the shim, and returns the held requests whose wait is over.
    pub fn receive(&mut self, message: DownKind, now: Time) -> Vec<(RequestId, Outcome)> {
        self.heard_shim_at = now;
        self.pools
            .iter_mut()
            .for_each(|pool| pool.trusts_shim = true);
        match message {
            DownKind::Acknowledged(_) => return Vec::new(),
            DownKind::Membership(membership) => {
                if let Some(pool) = self
                    .pools
                    .iter_mut()
                    .find(|pool| pool.name == membership.pool)
                {
                    pool.adopt(&*self.store, membership);
                }
            }
            DownKind::Readings(readings) => {
                if let Some(pool) = self
                    .pools
                    .iter_mut()
                    .find(|pool| pool.name == readings.pool)
                {
                    pool.fleet.set_readings(readings);
                }
            }
        }
        self.wake(now)
    }

    /// Starts reporting afresh, and returns the memberships to tell a shim that may know none.
    pub fn greet(&mut self) -> Vec<Membership> {
        self.pools.iter_mut().for_each(Pool::forget_reports);
        self.pools
            .iter()
            .filter_map(|pool| pool.fleet.membership().cloned())
            .collect()
    }

    /// Whether a report would tell the shim anything.
    pub fn has_news(&self) -> bool {
        self.waiting != self.reported_waiting
            || !self.refusals.is_empty()
            || self.pools.iter().any(Pool::has_news)
    }

    /// What happened since the last report.
    pub fn take_report(&mut self, now: Time) -> Report {
        self.reported_waiting = self.waiting;
        let with_news = self.pools.iter_mut().filter(|pool| pool.has_news());
        Report {
            pools: with_news
                .map(|pool| (pool.name.clone(), pool.take_report(now)))
                .collect(),
            refusals: std::mem::take(&mut self.refusals),
            waiting: self.waiting as u32,
        }
    }

    /// Passes the gates, then places the request or parks it.
    fn admit(
        &mut self,
        id: RequestId,
        pool_index: usize,
        mut request: Request,
        now: Time,
    ) -> Outcome {
        let Some(pool) = self.pools.get_mut(pool_index) else {
            return self.refuse(Refusal::NoReplica);
        };
        let permits = self
            .gates
            .iter_mut()
            .map(|gate| match gate.admit(&request, now) {
                Verdict::Continue(permit) => Ok(permit),
                Verdict::Wait => Err(Unplaced::Wait(Cause::Gate)),
                Verdict::Refuse(refusal) => Err(Unplaced::Refuse(refusal)),
            });
        let placed = permits.collect::<Result<Vec<_>, _>>().and_then(|permits| {
            Ok((
                pool.place(&*self.store, &mut request, now, &mut self.rng)?,
                permits,
            ))
        });
        let (stage, outcome) = match placed {
            Ok((booking, _permits)) => {
                let replica = booking.replica();
                let address = pool
                    .fleet
                    .member(replica.slot)
                    .map(|member| member.address.clone())
                    .unwrap_or_default();
                let mut tried = std::mem::take(&mut request.tried);
                tried.push(replica.slot);
                (
                    Stage::Booked { booking, _permits },
                    Outcome::Forward(Forward {
                        replica,
                        address,
                        tried,
                    }),
                )
            }
            Err(Unplaced::Wait(cause)) if self.waiting >= MAX_WAITING => {
                return self.refuse(cause.expired());
            }
            Err(Unplaced::Wait(cause)) => {
                self.waiting += 1;
                (Stage::Waiting(cause), Outcome::Hold)
            }
            Err(Unplaced::Refuse(refusal)) => return self.refuse(refusal),
        };
        self.open.insert(
            id,
            Open {
                pool: pool_index,
                request,
                stage,
            },
        );
        outcome
    }

    fn close(&mut self, id: RequestId) -> Option<Open> {
        let open = self.open.remove(&id)?;
        self.waiting -= usize::from(matches!(open.stage, Stage::Waiting(_)));
        Some(open)
    }

    fn wake(&mut self, now: Time) -> Vec<(RequestId, Outcome)> {
        let mut outcomes = Vec::new();
        for pool in 0..self.pools.len() {
            for action in self.schedule(pool, Event::Changed, now) {
                let (Action::Offer(id) | Action::Expire(id)) = action;
                let Some(Open {
                    request,
                    stage: Stage::Waiting(cause),
                    ..
                }) = self.close(id)
                else {
                    continue;
                };
                let outcome = match action {
                    Action::Offer(_) => self.admit(id, pool, request, now),
                    Action::Expire(_) => self.refuse(cause.expired()),
                };
                if outcome != Outcome::Hold {
                    self.schedule(pool, Event::Left(id), now);
                    outcomes.push((id, outcome));
                }
            }
        }
        outcomes
    }

    fn schedule(&mut self, pool: usize, event: Event, now: Time) -> Vec<Action> {
        let mut actions = Vec::new();
        if let Some(pool) = self.pools.get_mut(pool) {
            pool.scheduler.handle(now, event, &mut actions);
        }
        actions
    }

    fn beat(&mut self, now: Time) {
        self.beat_at = now;
        let roster = Roster::beat(&*self.store, self.owner, now);
        let shim_is_silent = now.since(self.heard_shim_at) >= SILENCE;
        for pool in &mut self.pools {
            if shim_is_silent {
                pool.trusts_shim = false;
                pool.fleet.forget_foreign_load();
                pool.recall(&*self.store);
            }
            pool.audit(&*self.store, &roster);
        }
    }
}
