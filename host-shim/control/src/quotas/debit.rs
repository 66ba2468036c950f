//! What one request takes of one quota: an entry for its estimate, and more as its reply outgrows that.

use std::time::Duration;

use warmpath_core::config::PoolConfig;
use warmpath_core::config::gate::{Quota, Unit};
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{
    Balance, GateReason, PROGRESS_TOKENS, QuotaCharge, QuotaFailure, Settlement,
};

use super::accounts::{Action, CallResult, Entry};

/// The tenant of the clients whose address is not known.
const UNKNOWN_ADDRESS: &str = "unknown";
/// Tokens beyond so many steps are charged only when the request ends.
const MAX_STEPS: u64 = 4096;

#[derive(Debug)]
pub struct Debit {
    pub check: CheckId,
    /// With the tenant's own limit.
    pub quota: Quota,
    pub tenant: String,
    /// What the tenant had left after the latest action.
    pub balance: Option<Balance>,
    /// Whether the request waits if this quota stops it.
    pub waits: bool,
    pub entry: Entry,
    /// Why the latest attempt did not take the entry.
    pub failure: Option<QuotaFailure>,
    /// Whether a failed call may have left the entry in the account.
    pub is_in_doubt: bool,
    /// How many entries of [`PROGRESS_TOKENS`] follow the first, and how many should.
    steps: u64,
    wanted_steps: u64,
}

impl Debit {
    /// `None` if the pool has no such quota. An earlier shim may have charged `used` tokens already.
    /// While the proxy `is_alone`, it counts its tenants' limits by itself.
    pub fn new(
        pool: &PoolConfig,
        charge: &QuotaCharge,
        id: &str,
        used: u64,
        is_alone: bool,
    ) -> Option<Self> {
        let mut quota = pool.admission.gates.check(charge.check)?.quota()?.clone();
        quota.limit = quota.limit_of(&charge.tenant)?;
        let is_of_tenants = quota.tenant_limits.is_some();
        quota.address.take_if(|_| is_of_tenants && is_alone);
        let goes_by_address = !pool.admission.trust_hints && !is_of_tenants;
        let key = quota.key(match &*charge.tenant {
            "" if goes_by_address => UNKNOWN_ADDRESS,
            tenant => tenant,
        });
        let entry = Entry {
            account: match quota.address {
                None if !is_of_tenants => format!("{}/{}/{key}", pool.name, charge.check),
                _ => key,
            },
            // Release 0.1 counts all untrusted clients there.
            shared_account: goes_by_address.then(|| quota.key("")),
            id: id.into(),
            cost: charge.cost,
            limit: quota.limit,
            lifetime: quota.window,
            leased_rate: quota.leased_rate.clone(),
        };
        let mut debit = Self {
            check: charge.check,
            quota,
            tenant: charge.tenant.clone(),
            balance: None,
            waits: charge.waits,
            entry,
            failure: None,
            is_in_doubt: false,
            steps: 0,
            wanted_steps: 0,
        };
        debit.steps = debit.steps_in(used);
        Some(debit)
    }

    /// Uses the room that a reservation of this `age` holds, and is about to give back.
    pub fn inherit(&mut self, reserved: &Self, age: Duration, has_no_tenant: bool) {
        if has_no_tenant {
            self.entry.account.clone_from(&reserved.entry.account);
        }
        let still_counts = self.is_lease() || age < self.quota.window;
        if still_counts && self.entry.account == reserved.entry.account {
            self.entry.limit = self.entry.limit.saturating_add(reserved.entry.cost);
        }
    }

    /// Whether the entry must be renewed for as long as the request runs.
    pub fn is_lease(&self) -> bool {
        self.quota.unit == Unit::Concurrency
    }

    /// The failure that keeps the request from starting, if there is one.
    pub fn blocking_failure(&self) -> Option<QuotaFailure> {
        self.failure
            .filter(|failure| self.quota.stops(failure.reason()))
    }

    pub fn set_failure(&mut self, reason: GateReason, room_in: Option<Duration>) {
        self.failure = Some(QuotaFailure {
            check: self.check,
            reason: reason.into(),
            room_in_millis: room_in.map(|delay| delay.as_micros().div_ceil(1000) as u64),
        });
    }

    /// The request has used so many tokens, and goes on.
    pub fn set_progress(&mut self, used: u64) {
        self.wanted_steps = self.steps_in(used);
    }

    /// The next entry to charge for the request's progress.
    pub fn next_step(&self) -> Option<Entry> {
        (self.steps < self.wanted_steps).then(|| self.step(self.steps))
    }

    /// Takes the result of an action on one of its entries.
    pub fn record(&mut self, action: Action, result: &CallResult) {
        if let (Ok(counted), None) = (result, &self.quota.leased_rate) {
            self.balance = Some(Balance {
                limit: self.quota.limit,
                remaining: self.quota.limit.saturating_sub(counted.used),
                reset_millis: counted.reset.as_millis() as u64,
            });
        }
        match (action, &result.as_ref().map(|counted| counted.wait)) {
            (Action::Take, Ok(None)) => self.entry.limit = self.quota.limit,
            (Action::Take, Ok(room_in)) if self.entry.leased_rate.is_some() => {
                self.set_failure(GateReason::GateClosed, *room_in);
            }
            // A lease is renewed, so its expiry says nothing.
            (Action::Take, Ok(room_in)) => {
                self.set_failure(
                    GateReason::QuotaExhausted,
                    room_in.filter(|_| !self.is_lease()),
                );
            }
            (Action::Take, Err(error)) => {
                self.is_in_doubt |= error.is_unanswered;
                self.set_failure(GateReason::Error, None);
            }
            (Action::Settle(_), Err(_)) => self.is_in_doubt = true,
            (Action::Charge, Ok(_)) => self.steps += 1,
            // The next report of progress tries again.
            (Action::Charge, Err(_)) => self.wanted_steps = self.steps,
            _ => {}
        }
    }

    /// What corrects the charge of a request that has ended. Without a settlement its filter is
    /// gone: a lease is freed, and a window keeps its entries.
    pub fn corrections(&self, settlement: Option<Settlement>) -> Vec<(Entry, Action)> {
        let used = match (self.quota.unit, settlement) {
            (Unit::Concurrency, _) => Some(0),
            (_, Some(settlement)) if !settlement.has_started => Some(0),
            (Unit::Tokens { .. }, Some(settlement)) => settlement.tokens,
            _ => None,
        };
        let Some(used) = used else { return Vec::new() };
        let kept = self.steps.min(self.steps_in(used));
        let refunds = (kept..self.steps).map(|step| (self.step(step), Action::Settle(0)));
        // The first entry may have expired, so what goes beyond it counts from now.
        let last = match used.checked_sub(self.entry.cost + kept * PROGRESS_TOKENS) {
            None => Some((self.entry.clone(), Action::Settle(used))),
            Some(0) => None,
            Some(rest) => Some((self.extra("rest", rest), Action::Charge)),
        };
        refunds.chain(last).collect()
    }

    fn steps_in(&self, used: u64) -> u64 {
        match self.quota.unit {
            Unit::Tokens { .. } => {
                MAX_STEPS.min(used.saturating_sub(self.entry.cost) / PROGRESS_TOKENS)
            }
            Unit::Requests | Unit::Concurrency => 0,
        }
    }

    fn step(&self, step: u64) -> Entry {
        self.extra(&format!("{step:x}"), PROGRESS_TOKENS)
    }

    fn extra(&self, name: &str, cost: u64) -> Entry {
        Entry {
            id: format!("{}.{name}", self.entry.id),
            cost,
            ..self.entry.clone()
        }
    }
}
