//! The shim's commands. Each goes the way of a request, and its outcome goes back over the link.

use std::collections::BTreeSet;
use std::time::Duration;

use hashbrown::HashMap;

use super::reservations::{Reserved, Token};
use super::{Booked, Forward, Outcome, Router, named};
use crate::inspect::Inspector;
use crate::inspect::route::Path;
use crate::model::messages::{
    Command, CommandResult, PeerActivity, PickRequest, RefusalReply, ShimCall, Task,
};
use crate::model::{
    Delivery, Dialect, End, Overload, PickReason, Purpose, Refusal, Request, RequestId, Slot, Time,
};

/// The most commands that one worker keeps open, reservations included.
const MAX_OPEN: usize = 100_000;

#[derive(Default)]
pub(super) struct Commands {
    open: HashMap<RequestId, Open>,
    expiries: BTreeSet<(Time, RequestId)>,
    pub results: Vec<CommandResult>,
}

impl Commands {
    fn answer(&mut self, id: RequestId, refusal: Option<&Refusal>) {
        self.results.push(CommandResult {
            id,
            refusal: refusal.map(render),
            ..CommandResult::default()
        });
    }
}

#[derive(Clone, Copy)]
enum Open {
    Picking,
    Reserving {
        token: Token,
        lifetime: Duration,
    },
    Reserved {
        token: Token,
        pool: usize,
        expires: Time,
    },
    Occupying,
}

impl Router {
    pub(super) fn run_command(&mut self, Command { id, task }: Command, now: Time) {
        // Under an id that is a client's or in use, it would end or lose another's booking.
        let is_taken = self.commands.open.contains_key(&id) && task != Some(Task::Cancel(()));
        if id <= u32::MAX.into() || is_taken {
            return;
        }
        match task {
            Some(Task::Pick(choice)) => self.choose(id, choice, now),
            Some(Task::Release(token)) => {
                let reserved = Token::parse(token.as_bytes())
                    .and_then(|token| Reserved::take(&*self.store, token, now));
                self.mail.extend(reserved.map(|reserved| reserved.holder));
                self.commands.answer(
                    id,
                    reserved.is_none().then_some(&Refusal::InvalidReservation),
                );
            }
            Some(Task::CountLoad(occupation)) => self.occupy(id, &occupation, now),
            Some(Task::Cancel(())) => self.abandon(id, now),
            Some(Task::Explain(choice)) => self.explain(id, &choice, now),
            Some(Task::ApplyPeerActivity(news)) => self.follow(id, &news, now),
            None => {}
        }
    }

    /// Hands a waiter's outcome to whoever asked for it.
    pub(super) fn release(&mut self, id: RequestId, outcome: Outcome, now: Time) {
        if matches!(outcome, Outcome::Refuse(_)) {
            self.close_pass(id, End::Declined);
        }
        match outcome {
            Outcome::Hold => {}
            _ if !self.commands.open.contains_key(&id) => self.released.push((id, outcome)),
            Outcome::Forward(forward) => self.conclude(id, forward, now),
            Outcome::Refuse(refusal) => {
                self.commands.open.remove(&id);
                self.commands.answer(id, Some(&refusal));
            }
        }
    }

    /// Ends whatever `id` holds or waits for, with no blame on its replica.
    pub(super) fn abandon(&mut self, id: RequestId, now: Time) {
        let command = self.commands.open.remove(&id);
        if let Some(Open::Reserved {
            token,
            pool,
            expires,
        }) = command
        {
            self.commands.expiries.remove(&(expires, id));
            Reserved::take(&*self.store, token, now);
            if let Some(pool) = self.pools.get_mut(pool) {
                pool.reserved -= 1;
            }
        }
        // A client's request lives on in its next attempt, which does not pass the gates again.
        if command.is_some() {
            self.close_pass(id, End::Relayed);
        }
        self.unbook(id, End::Declined, now);
    }

    /// Their callers went with the shim. Reservations are in callers' hands, and stay.
    pub(super) fn abandon_commands(&mut self, now: Time) {
        let open = self.commands.open.iter();
        let orphans = open.filter(|(_, open)| !matches!(open, Open::Reserved { .. }));
        for id in Vec::from_iter(orphans.map(|(id, _)| *id)) {
            self.abandon(id, now);
        }
        self.commands.results.clear();
    }

    pub(super) fn expire_reservations(&mut self, now: Time) {
        while let Some(&(_, id)) = self
            .commands
            .expiries
            .first()
            .filter(|(expires, _)| *expires <= now)
        {
            self.commands.expiries.pop_first();
            self.abandon(id, now);
        }
    }

    fn choose(&mut self, id: RequestId, choice: PickRequest, now: Time) {
        let terms = choice.reservation.as_ref().and_then(|terms| {
            let lifetime = Duration::from_millis(terms.lifetime_millis);
            Some(Open::Reserving {
                token: Token::parse(terms.token.as_bytes())?,
                lifetime,
            })
        });
        let request = Request {
            body: self.needs_bodies().then(|| choice.body.clone()),
            purpose: terms.map_or(Purpose::Pick, |_| Purpose::Reserve),
            // No first token will come of it.
            delivery: Delivery::Whole,
            ..choice.request()
        };
        self.commands
            .open
            .insert(id, terms.unwrap_or(Open::Picking));
        let outcome = match self.pool_for(&request, now) {
            None => self.refuse(Refusal::NoPool),
            Some(pool) => match self.entry_limit(pool, request.purpose) {
                Some(overload) => self.refuse_in(pool, overload.into(), (&request, None), now),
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

    fn explain(&mut self, id: RequestId, choice: &PickRequest, now: Time) {
        let (mut request, headers) = (choice.request(), |name: &str| {
            choice.headers.get(name).cloned()
        });
        let Some(pool) = self
            .pool_for(&request, now)
            .and_then(|index| self.pools.get_mut(index))
        else {
            return self.commands.answer(id, Some(&Refusal::NoPool));
        };
        let routing = match pool.read_routing(&headers, &mut request) {
            Ok(routing) => routing,
            Err(refusal) => return self.commands.answer(id, Some(&refusal)),
        };
        // A policy that draws lots makes the draw that the next request would get.
        let (explanation, refusal) = pool.explain(
            &*self.store,
            &mut request,
            &routing,
            now,
            &mut self.rng.clone(),
        );
        self.commands.results.push(CommandResult {
            id,
            pool: pool.name.clone(),
            refusal: refusal.as_ref().map(render),
            explanation: Some(explanation),
            ..CommandResult::default()
        });
    }

    fn follow(&mut self, id: RequestId, news: &PeerActivity, now: Time) {
        let pool = named(&mut self.pools, &news.pool);
        match pool.filter(|pool| pool.fleet.membership().is_some()) {
            Some(pool) => {
                pool.follow_peers(&*self.store, news, now);
                self.commands.answer(id, None);
            }
            None => self.commands.answer(id, Some(&Refusal::FleetUnknown)),
        }
    }

    /// A pick never waits, but its caller must not add to a pool whose queue is full.
    fn entry_limit(&self, pool: usize, purpose: Purpose) -> Option<Overload> {
        if self.commands.open.len() > MAX_OPEN {
            return Some(Overload::Reservations);
        }
        let pool = self.pools.get(pool).filter(|_| purpose == Purpose::Pick)?;
        let (current, limit) = (
            pool.queue_depth.count(&*self.store),
            pool.admission.max_queued_requests,
        );
        (current >= limit.max(1)).then_some(Overload::QueueFull { current, limit })
    }

    fn conclude(
        &mut self,
        id: RequestId,
        Forward {
            replica, attempt, ..
        }: Forward,
        now: Time,
    ) {
        let pool = self
            .pools
            .iter_mut()
            .enumerate()
            .find(|(_, pool)| pool.name == attempt.pool);
        if let (Some(&Open::Reserving { token, lifetime }), Some((index, pool))) =
            (self.commands.open.get(&id), pool)
        {
            let expires = now + lifetime;
            Reserved::new(token, attempt.holder, &pool.name, replica, expires)
                .open(&*self.store, now);
            pool.reserved += 1;
            self.commands.open.insert(
                id,
                Open::Reserved {
                    token,
                    pool: index,
                    expires,
                },
            );
            self.commands.expiries.insert((expires, id));
        } else {
            // A pick is booked only so that it takes its turn and teaches the index.
            self.abandon(id, now);
        }
        self.commands.results.push(CommandResult {
            id,
            pool: attempt.pool,
            slot: replica.slot.into(),
            ..CommandResult::default()
        });
    }

    fn occupy(&mut self, id: RequestId, occupation: &ShimCall, now: Time) {
        let mut request = Request {
            purpose: Purpose::Reserve,
            ..Request::default()
        };
        let mut pools = self.pools.iter_mut().enumerate();
        if let Some((index, pool)) = pools.find(|(_, pool)| pool.name == occupation.pool)
            && let Some(booking) = pool.impose(
                &*self.store,
                &mut request,
                (occupation.slot as Slot, PickReason::Reserved),
                now,
            )
        {
            self.commands.open.insert(id, Open::Occupying);
            self.booked.insert(id, Booked::new(index, request, booking));
        }
    }
}

impl PickRequest {
    fn request(&self) -> Request {
        let api = Path::new(self.path.as_bytes()).api();
        let inspection = Inspector::default().inspect(api, &self.body);
        Request {
            pool: self.pool.clone(),
            body_bytes: self.body.len() as u64,
            ..Request::new(api, inspection.unwrap_or_default())
        }
    }
}

fn render(refusal: &Refusal) -> RefusalReply {
    let headers = refusal.headers().into_iter();
    RefusalReply {
        status: refusal.status().into(),
        headers: headers.map(|(name, value)| (name.into(), value)).collect(),
        body: refusal.body(Dialect::OpenAi),
    }
}
