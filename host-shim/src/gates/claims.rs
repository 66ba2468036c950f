//! A request's claim on its quotas, from its arrival to its end.
//!
//! Claims that wait stand in a line for each tenant, and only the first in a line asks again. So a
//! tenant that is over its quota holds up no other, and costs Redis the same however many it sends.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::Unit;
use warmpath_core::model::messages::{self, GateReason, QuotaFailure, Settlement};

use super::book::{Accounts, Book, Entry};
use super::debit::{Complaints, Debit};
use super::{Servers, Services};

/// How often the first in a line asks, when only a request's end at another shim can make room.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// It asks at least this often, since another shim's refund can come early.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const RENEWALS_PER_LEASE: u32 = 3;
/// The tenant of the clients whose address is not known.
const UNKNOWN_ADDRESS: &str = "unknown";

/// What all claims share.
#[derive(Default)]
pub struct Quotas {
    pub servers: Servers,
    accounts: Arc<Mutex<Accounts>>,
    lines: Mutex<HashMap<String, Weak<Line>>>,
    reservations: Arc<Reservations>,
    complaints: Arc<Complaints>,
}

/// What each open reservation holds, and since when, by the id of its claim.
type Reservations = Mutex<HashMap<String, (Instant, Vec<Debit>)>>;

/// The claims on one set of accounts.
#[derive(Default)]
struct Line {
    /// Held by the first in line. It is fair, so the others follow in order.
    turn: tokio::sync::Mutex<()>,
    /// What stops the first in line, if anything does.
    misses: watch::Sender<Vec<QuotaFailure>>,
    settled: Notify,
}

pub struct QuotaRequest {
    id: String,
    debits: Vec<Debit>,
    line: Arc<Line>,
    is_held: bool,
    /// Where to list it, if it is a reservation's.
    reservations: Option<Arc<Reservations>>,
    progress: watch::Sender<u64>,
}

enum Attempt {
    /// It holds all but the misses.
    Granted(Vec<QuotaFailure>),
    Refused(QuotaFailure),
    Waiting(QuotaFailure),
}

impl Quotas {
    /// `table` names the Envoy that the claim comes from.
    pub fn claim(
        &self,
        pool: &PoolConfig,
        ca_file: Option<&str>,
        table: u64,
        claim: &messages::QuotaRequest,
    ) -> QuotaRequest {
        let services = Services::of(pool, ca_file);
        let id = |owner, request| format!("{table:x}.{owner:x}.{request:x}");
        let reserved = claim.reservation.and_then(|reservation| {
            let id = id(reservation.owner, reservation.request);
            crate::system::lock(&self.reservations).get(&id).cloned()
        });
        let id = id(claim.owner, claim.request);
        let debits = claim.charges.iter().filter_map(|demand| {
            let quota = pool.admission.gates.check(demand.check)?.quota()?.clone();
            let goes_by_address = !pool.admission.trust_hints;
            let key = quota.key(match &*demand.tenant {
                "" if goes_by_address => UNKNOWN_ADDRESS,
                tenant => tenant,
            });
            let (book, account) = match &quota.address {
                Some(address) => (Book::Redis(self.servers.get(address, &services)), key),
                None => (
                    Book::Memory(self.accounts.clone()),
                    format!("{}/{}/{key}", pool.name, demand.check),
                ),
            };
            let entry = Entry {
                account,
                // Release 0.1 counts all untrusted clients there.
                shared_account: goes_by_address.then(|| quota.key("")),
                id: id.clone(),
                cost: demand.cost,
                limit: quota.limit,
                lifetime: quota.window,
            };
            let mut debit = Debit::new(demand, quota, (book, entry), self.complaints.clone());
            debit.resume(claim.used);
            if let Some((since, reserved)) = &reserved
                && let Some(reserved) = reserved.iter().find(|debit| debit.check == demand.check)
            {
                debit.succeed(reserved, since.elapsed(), demand.tenant.is_empty());
            }
            Some(debit)
        });
        let debits = Vec::from_iter(debits);
        let accounts = debits
            .iter()
            .map(|debit| format!("{} {} ", debit.check, debit.account()));
        QuotaRequest {
            id,
            line: self.line(pool.name.clone() + &String::from_iter(accounts)),
            debits,
            is_held: claim.is_held,
            reservations: claim.is_reservation.then(|| self.reservations.clone()),
            progress: watch::Sender::default(),
        }
    }

    fn line(&self, name: String) -> Arc<Line> {
        let mut lines = crate::system::lock(&self.lines);
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| line.strong_count() > 0);
            let alive = lines.len();
            lines.reserve(alive);
        }
        let known = lines.entry(name).or_default();
        let line = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&line);
        line
    }
}

impl QuotaRequest {
    /// Takes the tokens that its request has used so far.
    pub fn progress(&self) -> watch::Sender<u64> {
        self.progress.clone()
    }

    /// Answers with the misses and whether it goes on waiting, and holds what it took until `ended`.
    ///
    /// If that is dropped, the filter is gone: leases are freed, and windows keep their entries.
    pub async fn serve(
        mut self,
        mut ended: oneshot::Receiver<Settlement>,
        answer: impl Fn(Vec<QuotaFailure>, bool),
    ) {
        let misses = match self.is_held {
            true => {
                self.renew().await;
                None
            }
            false => {
                let misses = self.acquire(&mut ended, &answer).await;
                let is_missed = |debit: &mut Debit| {
                    let misses = misses.as_ref();
                    misses.is_none_or(|misses| misses.iter().any(|miss| miss.check == debit.check))
                };
                self.debits
                    .extract_if(.., is_missed)
                    .for_each(Debit::abandon);
                let Some(misses) = misses else { return };
                Some(misses)
            }
        };
        if let Some(reservations) = &self.reservations {
            let held = (Instant::now(), self.debits.clone());
            crate::system::lock(reservations).insert(self.id.clone(), held);
        }
        if let Some(misses) = misses {
            answer(misses, false);
        }
        let settlement = self.hold(ended).await;
        if let Some(reservations) = &self.reservations {
            crate::system::lock(reservations).remove(&self.id);
        }
        join_all(self.debits.iter().map(|debit| debit.settle(settlement))).await;
        self.line.settled.notify_one();
    }

    /// Renews its leases and charges its progress, until its request ends.
    async fn hold(&mut self, mut ended: oneshot::Receiver<Settlement>) -> Option<Settlement> {
        let leases = self.leases().map(|debit| debit.quota.window);
        let interval = leases.min().unwrap_or(Duration::MAX) / RENEWALS_PER_LEASE;
        let mut renewal = pin!(sleep(interval));
        let mut progress = self.progress.subscribe();
        loop {
            tokio::select! {
                settlement = &mut ended => return settlement.ok(),
                () = &mut renewal => {
                    self.renew().await;
                    renewal.set(sleep(interval));
                }
                Ok(()) = progress.changed() => {
                    let used = *progress.borrow_and_update();
                    for debit in &mut self.debits {
                        debit.grow(used).await;
                    }
                }
            }
        }
    }

    /// `None` if it is refused or ends first.
    async fn acquire(
        &mut self,
        ended: &mut oneshot::Receiver<Settlement>,
        answer: &impl Fn(Vec<QuotaFailure>, bool),
    ) -> Option<Vec<QuotaFailure>> {
        let waits = self
            .debits
            .iter()
            .any(|debit| debit.waits && debit.quota.is_blocking);
        let line = self.line.clone();
        let turn = match waits {
            true => tokio::select! {
                turn = line.wait(answer) => Some(turn),
                _ = &mut *ended => return None,
            },
            false => None,
        };
        let mut told = None;
        loop {
            // Never cancelled, or it could not know what to give back.
            let attempt = self.attempt().await;
            if turn.is_some() {
                let stopped_by = if let Attempt::Waiting(miss) = attempt {
                    vec![miss]
                } else {
                    Vec::new()
                };
                self.line.misses.send_replace(stopped_by);
            }
            let miss = match attempt {
                Attempt::Granted(misses) => return Some(misses),
                Attempt::Refused(miss) => {
                    answer(vec![miss], false);
                    return None;
                }
                Attempt::Waiting(miss) => miss,
            };
            if told.replace(miss.check) != Some(miss.check) {
                answer(vec![miss], true);
            }
            let pause = miss
                .room_in_millis
                .map_or(RETRY_INTERVAL, Duration::from_millis);
            tokio::select! {
                _ = timeout(pause.min(MAX_RETRY_INTERVAL), self.line.settled.notified()) => {}
                _ = &mut *ended => {
                    self.line.misses.send_replace(Vec::new());
                    return None;
                }
            }
        }
    }

    async fn attempt(&mut self) -> Attempt {
        let mut misses = Vec::new();
        let mut taken: Vec<&mut Debit> = Vec::new();
        for debit in &mut self.debits {
            let Err(miss) = debit.take().await else {
                taken.push(debit);
                continue;
            };
            if debit.quota.stops(miss.reason()) {
                for debit in taken.into_iter().rev() {
                    debit.give_back().await;
                }
                return match debit.waits && miss.reason() != GateReason::TooLarge {
                    true => Attempt::Waiting(miss),
                    false => Attempt::Refused(miss),
                };
            }
            misses.push(miss);
        }
        Attempt::Granted(misses)
    }

    async fn renew(&self) {
        for debit in self.leases() {
            debit.renew().await;
        }
    }

    fn leases(&self) -> impl Iterator<Item = &Debit> {
        self.debits
            .iter()
            .filter(|debit| debit.quota.unit == Unit::Concurrency)
    }
}

impl Line {
    /// Until its turn comes. What stops the first in line stops it too, and it says so.
    async fn wait(
        &self,
        answer: &impl Fn(Vec<QuotaFailure>, bool),
    ) -> tokio::sync::MutexGuard<'_, ()> {
        let mut turn = pin!(self.turn.lock());
        let mut misses = self.misses.subscribe();
        let stopped = async {
            misses
                .wait_for(|misses| !misses.is_empty())
                .await
                .map(|misses| misses.clone())
        };
        tokio::select! {
            biased;
            turn = &mut turn => return turn,
            Ok(misses) = stopped => answer(misses, true),
        }
        turn.await
    }
}
