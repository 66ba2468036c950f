//! Each request's use of its quotas, from its arrival to its settlement.
//!
//! A quota in memory is counted at once. For a quota in Redis, the request pauses until a driver has
//! made a [`Call`]. Requests that wait stand in a line for each tenant, and only the head of a line
//! asks again. So a tenant over its quota holds up no other, and costs Redis the same however many
//! requests it sends.

mod accounts;
mod balances;
mod debit;
mod request;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::RedisAddress;
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{
    GateReason, GateReport, QuotaFailure, QuotaRequest, QuotaResponse,
};

pub use self::accounts::{Accounts, Action, CallError, CallResult, Counted, Entry, MAX_WINDOWS};
pub(crate) use self::balances::{Balances, Standing};
use self::debit::Debit;
use self::request::{Id, Phase, Request};
use crate::throttle::Throttle;

/// How often the head of a line asks, when only a request's end at another shim can make room.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// The head asks at least this often, since another shim's refund can come early.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const RENEWALS_PER_LEASE: u32 = 3;
/// A correction is retried for its entry's lifetime, within these bounds.
const MIN_CORRECTION_TIME: Duration = Duration::from_secs(10);
const MAX_CORRECTION_TIME: Duration = Duration::from_secs(600);

/// Work for a Redis server. The driver answers with the result of the last operation.
#[derive(Debug)]
pub struct Call {
    /// Names the call in [`Control::quota_call_ended`](crate::Control::quota_call_ended).
    pub id: u64,
    /// The pool, for its Redis settings.
    pub pool: Arc<PoolConfig>,
    /// The server.
    pub address: RedisAddress,
    /// To be applied in order.
    pub operations: Vec<(Entry, Action)>,
    /// For how long an operation that fails is tried again.
    pub retry_for: Option<Duration>,
}

#[derive(Debug, Default)]
pub(crate) struct Quotas {
    /// For the driver.
    pub calls: Vec<Call>,
    /// For the filters, by stream.
    pub responses: Vec<(u64, QuotaResponse)>,
    pub balances: Balances,
    accounts: Accounts,
    requests: HashMap<Id, Request>,
    /// By stream, pool and the filter's name for the request.
    unsettled: BTreeMap<(u64, String, u64), Id>,
    /// The reservations that hold their quotas, and since when, by the id of their entries.
    reservations: HashMap<String, (Id, Time)>,
    lines: HashMap<String, Line>,
    open_calls: HashMap<u64, Caller>,
    /// The requests that may be able to take a step.
    runnable: VecDeque<Id>,
    timers: BTreeSet<(Time, Id)>,
    last_id: u64,
    /// A clock that never steps back, so that leases are renewed in time, and its lead on the wall clock.
    now: Time,
    lead: Duration,
    warning: Throttle<10_000>,
}

#[derive(Debug, Default)]
struct Line {
    requests: BTreeSet<Id>,
    /// What stops the head, and so all behind it.
    failure: Option<QuotaFailure>,
    /// The requests whose filters have yet to hear of that.
    untold: BTreeSet<Id>,
}

/// Who awaits a call.
#[derive(Debug)]
enum Caller {
    /// A request, for the debit at this index.
    Request(Id, usize, Action),
    /// A line, for which a correction to this account of a check may make room.
    Line(String, (CheckId, String)),
}

impl Quotas {
    /// Takes a filter's report on one pool. `table` names the filter's Envoy. The proxy `is_alone`
    /// while the Redis server of the pool's peers is out of reach.
    pub fn report(
        &mut self,
        stream: u64,
        table: u64,
        pool: &Arc<PoolConfig>,
        report: &GateReport,
        is_alone: bool,
        now: Time,
    ) {
        self.set_clock(now);
        let key = |request| (stream, pool.name.clone(), request);
        for settlement in &report.settlements {
            if let Some(id) = self.unsettled.remove(&key(settlement.request)) {
                self.update(id, |request| request.end = Some(Some(*settlement)));
            }
        }
        for (request, used) in &report.progress {
            if let Some(&id) = self.unsettled.get(&key(*request)) {
                let set_progress = |debit: &mut Debit| debit.set_progress(*used);
                self.update(id, |request| {
                    request.debits.iter_mut().for_each(set_progress)
                });
            }
        }
        for message in &report.quota_requests {
            let id = self.open(stream, table, pool, message, is_alone);
            if let Some(replaced) = self.unsettled.insert(key(message.request), id) {
                self.update(replaced, |request| request.end = Some(None));
            }
            self.runnable.push_back(id);
        }
    }

    /// Ends the requests of a filter that has left.
    pub fn disconnect(&mut self, stream: u64) {
        let gone = self.unsettled.extract_if(.., |(own, ..), _| *own == stream);
        for (_, id) in Vec::from_iter(gone) {
            self.update(id, |request| request.end = Some(None));
        }
    }

    pub fn call_ended(&mut self, call: u64, result: CallResult, now: Time) {
        self.set_clock(now);
        match self.open_calls.remove(&call) {
            Some(Caller::Request(id, debit, action)) => {
                if let Some(mut request) = self.requests.remove(&id) {
                    request.open_calls -= 1;
                    self.record(&mut request, debit, action, &result);
                    self.requests.insert(id, request);
                    self.runnable.push_back(id);
                }
            }
            Some(Caller::Line(name, account)) => self.corrected(&name, &account, &result),
            None => {}
        }
    }

    /// Takes every request as far as it can go.
    pub fn poll(&mut self, now: Time) {
        self.set_clock(now);
        while let Some(&(_, id)) = self.timers.first().filter(|(due, _)| *due <= self.now) {
            self.timers.pop_first();
            self.update(id, |request| request.is_due = true);
        }
        while let Some(id) = self.runnable.pop_front() {
            let Some(mut request) = self.requests.remove(&id) else {
                continue;
            };
            while request.open_calls == 0 && self.step(&mut request) {}
            if request.phase != Phase::Closed {
                self.requests.insert(id, request);
            }
        }
    }

    /// The time by which [`Self::balances`] go.
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let (due, _) = self.timers.first()?;
        Some(Time::after_origin(due.since(Time::after_origin(self.lead))))
    }

    fn set_clock(&mut self, now: Time) {
        self.lead += self.now.since(now + self.lead);
        self.now = now + self.lead;
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn update(&mut self, id: Id, change: impl FnOnce(&mut Request)) {
        if let Some(request) = self.requests.get_mut(&id) {
            change(request);
            self.runnable.push_back(id);
        }
    }

    fn open(
        &mut self,
        stream: u64,
        table: u64,
        pool: &Arc<PoolConfig>,
        message: &QuotaRequest,
        is_alone: bool,
    ) -> Id {
        let id = self.next_id();
        let entry_id = |owner, request| format!("{table:x}.{owner:x}.{request:x}");
        let reserved = message.reservation.and_then(|reservation| {
            let (id, since) = self
                .reservations
                .get(&entry_id(reservation.owner, reservation.request))?;
            Some((&self.requests.get(id)?.debits, self.now.since(*since)))
        });
        let entry_id = entry_id(message.owner, message.request);
        let debits = Vec::from_iter(message.charges.iter().filter_map(|charge| {
            let mut debit = Debit::new(pool, charge, &entry_id, message.used, is_alone)?;
            if let Some((reserved, age)) = reserved
                && let Some(reserved) = reserved.iter().find(|other| other.check == debit.check)
            {
                debit.inherit(reserved, age, charge.tenant.is_empty());
            }
            Some(debit)
        }));
        let accounts = debits
            .iter()
            .map(|debit| format!("{} {} ", debit.check, debit.entry.account));
        let mut request = Request {
            id,
            stream,
            pool: pool.clone(),
            request: message.request,
            reservation: message.is_reservation.then_some(entry_id),
            line: pool.name.clone() + &String::from_iter(accounts),
            debits,
            phase: Phase::Waiting,
            open_calls: 0,
            is_due: true,
            timer: None,
            waits_for: None,
            end: None,
        };
        if message.is_held {
            self.hold(&mut request);
        } else if request
            .debits
            .iter()
            .any(|debit| debit.waits && debit.quota.is_blocking)
        {
            let line = self.lines.entry_ref(&request.line).or_default();
            request.is_due = line.requests.is_empty();
            line.requests.insert(id);
            match line.failure {
                Some(failure) => self.responses.push(request.response(vec![failure], true)),
                None => line.untold.extend((!request.is_due).then_some(id)),
            }
        }
        self.requests.insert(id, request);
        id
    }

    /// Returns whether the request may be able to take another step.
    fn step(&mut self, request: &mut Request) -> bool {
        match (request.phase, request.end) {
            (Phase::Waiting, Some(_)) => self.close(request),
            (Phase::Waiting, None) if request.is_due => {
                request
                    .debits
                    .iter_mut()
                    .for_each(|debit| debit.failure = None);
                (request.phase, request.is_due) = (Phase::Taking(0), false);
            }
            (Phase::Taking(asked), _) => self.take_next(request, asked),
            (
                Phase::Stopped {
                    failure,
                    waits: true,
                },
                _,
            ) => self.wait(request, failure),
            (
                Phase::Stopped {
                    failure,
                    waits: false,
                },
                _,
            ) => {
                self.responses.push(request.response(vec![failure], false));
                self.close(request);
            }
            (Phase::Holding, Some(settlement)) => {
                for debit in std::mem::take(&mut request.debits) {
                    self.correct(request, &debit, debit.corrections(settlement));
                }
                self.close(request);
            }
            (Phase::Holding, None) => return self.keep_up(request),
            (Phase::Waiting | Phase::Closed, _) => return false,
        }
        true
    }

    fn take_next(&mut self, request: &mut Request, asked: usize) {
        let last = asked.checked_sub(1).map(|last| &request.debits[last]);
        if let Some((failure, waits)) =
            last.and_then(|last| Some((last.blocking_failure()?, last.waits)))
        {
            let waits = waits && failure.reason() != GateReason::TooLarge;
            request.phase = Phase::Stopped { failure, waits };
            for index in 0..asked {
                if request.debits[index].failure.is_none() {
                    self.call(request, index, None, Action::Settle(0));
                }
            }
        } else if let Some(debit) = request.debits.get_mut(asked) {
            request.phase = Phase::Taking(asked + 1);
            match debit.entry.cost > debit.quota.limit {
                true => debit.set_failure(GateReason::TooLarge, None),
                false => self.call(request, asked, None, Action::Take),
            }
        } else {
            let failures = request.debits.iter().filter_map(|debit| debit.failure);
            self.responses
                .push(request.response(failures.collect(), false));
            let failed = request.debits.extract_if(.., |it| it.failure.is_some());
            let failed = Vec::from_iter(failed);
            self.leave_line(request);
            self.abandon(request, failed);
            self.hold(request);
            self.schedule_renewal(request);
        }
    }

    /// The head of a line is stopped, and tells its own filter and those of the requests behind it.
    fn wait(&mut self, request: &mut Request, failure: QuotaFailure) {
        if request.waits_for.replace(failure.check) != Some(failure.check) {
            self.responses.push(request.response(vec![failure], true));
        }
        if let Some(line) = self.lines.get_mut(&request.line) {
            line.failure = Some(failure);
            let behind = std::mem::take(&mut line.untold).into_iter();
            let behind = behind.filter_map(|id| self.requests.get(&id));
            self.responses
                .extend(behind.map(|other| other.response(vec![failure], true)));
        }
        let pause = failure
            .room_in_millis
            .map_or(RETRY_INTERVAL, Duration::from_millis);
        self.set_timer(request, Some(pause.min(MAX_RETRY_INTERVAL)));
        request.phase = Phase::Waiting;
    }

    fn hold(&mut self, request: &mut Request) {
        request.phase = Phase::Holding;
        if let Some(name) = &request.reservation {
            self.reservations
                .insert(name.clone(), (request.id, self.now));
        }
    }

    /// Renews a running request's leases and charges its progress. Returns whether either was due.
    fn keep_up(&mut self, request: &mut Request) -> bool {
        let mut was_due = false;
        for index in 0..request.debits.len() {
            let debit = &request.debits[index];
            if request.is_due && debit.is_lease() {
                self.call(request, index, None, Action::Renew);
            } else if let Some(step) = debit.next_step() {
                self.call(request, index, Some(step), Action::Charge);
                was_due = true;
            }
        }
        if request.is_due {
            self.schedule_renewal(request);
        }
        was_due
    }

    fn schedule_renewal(&mut self, request: &mut Request) {
        let leases = request.debits.iter().filter(|debit| debit.is_lease());
        let shortest = leases.map(|debit| debit.quota.window).min();
        self.set_timer(request, shortest.map(|lease| lease / RENEWALS_PER_LEASE));
        request.is_due = false;
    }

    /// The only way out. Debits that the request still has are not held.
    fn close(&mut self, request: &mut Request) {
        request.phase = Phase::Closed;
        self.set_timer(request, None);
        self.leave_line(request);
        let debits = std::mem::take(&mut request.debits);
        self.abandon(request, debits);
        if request.end.is_none() {
            self.unsettled
                .remove(&(request.stream, request.pool.name.clone(), request.request));
        }
        if let Some(name) = &request.reservation
            && self
                .reservations
                .get(name)
                .is_some_and(|(id, _)| *id == request.id)
        {
            self.reservations.remove(name);
        }
    }

    /// The request will not hold these debits, so nothing of them may stay in the accounts.
    fn abandon(&mut self, request: &Request, debits: Vec<Debit>) {
        for debit in debits.iter().filter(|debit| debit.is_in_doubt) {
            self.correct(request, debit, vec![(debit.entry.clone(), Action::Cancel)]);
        }
    }

    fn leave_line(&mut self, request: &Request) {
        let Some(line) = self.lines.get_mut(&request.line) else {
            return;
        };
        let was_head = line.requests.first() == Some(&request.id);
        line.requests.remove(&request.id);
        line.untold.remove(&request.id);
        if line.requests.is_empty() {
            self.lines.remove(&request.line);
        } else if was_head {
            line.failure = None;
            self.wake_head(&request.line);
        }
    }

    fn wake_head(&mut self, line: &str) {
        if let Some(&head) = self.lines.get(line).and_then(|line| line.requests.first()) {
            self.update(head, |request| request.is_due = true);
        }
    }

    fn set_timer(&mut self, request: &mut Request, delay: Option<Duration>) {
        let timer = delay.map(|delay| self.now + delay);
        if let Some(earlier) = std::mem::replace(&mut request.timer, timer) {
            self.timers.remove(&(earlier, request.id));
        }
        self.timers.extend(timer.map(|timer| (timer, request.id)));
    }

    /// Applies `action` to a debit's first entry, or to one of its `step`s.
    fn call(&mut self, request: &mut Request, index: usize, step: Option<Entry>, action: Action) {
        let debit = &request.debits[index];
        let entry = step.as_ref().unwrap_or(&debit.entry);
        let Some(address) = &debit.quota.address else {
            let result = self.accounts.apply(entry, action, self.now);
            return self.record(request, index, action, &result);
        };
        let caller = Caller::Request(request.id, index, action);
        self.call_redis(
            caller,
            &request.pool,
            address,
            vec![(entry.clone(), action)],
        );
        request.open_calls += 1;
    }

    /// Applies corrections for which the request does not wait. They may make room for its line.
    fn correct(&mut self, request: &Request, debit: &Debit, operations: Vec<(Entry, Action)>) {
        let account = (debit.check, debit.entry.account.clone());
        match &debit.quota.address {
            _ if operations.is_empty() => {}
            Some(address) => {
                let caller = Caller::Line(request.line.clone(), account);
                self.call_redis(caller, &request.pool, address, operations);
            }
            None => {
                for (entry, action) in operations {
                    let result = self.accounts.apply(&entry, action, self.now);
                    self.corrected(&request.line, &account, &result);
                }
            }
        }
    }

    fn record(&mut self, request: &mut Request, index: usize, action: Action, result: &CallResult) {
        self.log_failure(result);
        let debit = &mut request.debits[index];
        debit.record(action, result);
        if let Ok(counted) = result {
            self.balances
                .note(&request.pool.name, debit, *counted, self.now);
        }
    }

    fn corrected(&mut self, line: &str, account: &(CheckId, String), result: &CallResult) {
        self.log_failure(result);
        if let Ok(counted) = result {
            self.balances.correct(account, *counted, self.now);
        }
        self.wake_head(line);
    }

    fn call_redis(
        &mut self,
        caller: Caller,
        pool: &Arc<PoolConfig>,
        address: &RedisAddress,
        operations: Vec<(Entry, Action)>,
    ) {
        let id = self.next_id();
        let correction = operations
            .first()
            .filter(|_| matches!(caller, Caller::Line(..)));
        self.calls.push(Call {
            id,
            pool: pool.clone(),
            address: address.clone(),
            retry_for: correction.map(|(entry, _)| {
                entry
                    .lifetime
                    .clamp(MIN_CORRECTION_TIME, MAX_CORRECTION_TIME)
            }),
            operations,
        });
        self.open_calls.insert(id, caller);
    }

    fn log_failure(&mut self, result: &CallResult) {
        if let Err(error) = result
            && self.warning.try_run(self.now)
        {
            tracing::warn!("cannot count a quota: {}", error.cause);
        }
    }
}

#[cfg(test)]
mod tests;
