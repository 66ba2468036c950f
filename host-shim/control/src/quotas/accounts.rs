//! Tenants' accounts. An entry counts against a quota until it expires or is settled.
//!
//! [`Accounts`] keeps them in memory. The shim's Lua script does the same in Redis.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use warmpath_core::Time;
use warmpath_core::config::gate::LeasedRate;

use crate::throttle::Throttle;

/// An overdraft counts for at most so many windows.
pub const MAX_WINDOWS: u32 = 100;
/// The most accounts with live entries in memory.
const MAX_ACCOUNTS: usize = 1_000_000;

/// One request's charge to one account.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The account's key.
    pub account: String,
    /// An account in Redis whose entries count against the limit too.
    pub shared_account: Option<String>,
    /// Unique over all shims, so that a repeated action changes nothing.
    pub id: String,
    /// In the quota's unit.
    pub cost: u64,
    /// The most that the account's entries may add up to.
    pub limit: u64,
    /// How long the entry counts.
    pub lifetime: Duration,
    /// If set, the account is this rate's token bucket, and `limit` is above 1 only by the token
    /// that the request's reservation is about to give back.
    pub leased_rate: Option<Box<LeasedRate>>,
}

/// What to do with an entry.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Adds the entry if it fits.
    Take,
    /// Restarts the entry's lifetime, and adds the entry if it was lost.
    Renew,
    /// Adds what has been used already. Beyond the limit, the entry lasts longer in proportion.
    Charge,
    /// Changes the entry's cost. Zero removes it.
    Settle(u64),
    /// Removes the entry, even if the call that adds it has yet to arrive.
    Cancel,
}

/// The result of an action.
pub type CallResult = Result<Counted, CallError>;

/// An account after an action.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counted {
    /// `None` if the action is done, or else how soon the entry will fit.
    pub wait: Option<Duration>,
    /// What the entries add up to.
    pub used: u64,
    /// The time until the last of them expires.
    pub reset: Duration,
}

/// Why an action failed.
#[derive(Clone, Debug)]
pub struct CallError {
    /// For the log.
    pub cause: String,
    /// Whether the call was sent and got no answer, so that it may yet be carried out.
    pub is_unanswered: bool,
}

/// The accounts of the quotas that name no Redis server.
#[derive(Debug, Default)]
pub struct Accounts {
    by_name: HashMap<String, Account>,
    /// Empty accounts are dropped every ten seconds.
    sweep: Throttle<10_000>,
}

#[derive(Debug, Default)]
struct Account {
    /// The expiry, id and cost of each entry, in order of expiry.
    entries: VecDeque<(Time, String, u64)>,
    total: u128,
}

impl Accounts {
    /// No call is lost in memory, so nothing is cancelled.
    pub fn apply(&mut self, entry: &Entry, action: Action, now: Time) -> CallResult {
        if self.sweep.try_run(now) {
            self.by_name
                .retain(|_, account| !account.expire(now).entries.is_empty());
        }
        if self.by_name.len() >= MAX_ACCOUNTS && !self.by_name.contains_key(&entry.account) {
            return Err(CallError {
                cause: "a million tenants have a quota in memory; give the gate an `address`"
                    .into(),
                is_unanswered: false,
            });
        }
        let Account { entries, total } = self
            .by_name
            .entry_ref(&entry.account)
            .or_default()
            .expire(now);
        if matches!(action, Action::Renew)
            && let Some(place) = entries.iter().rposition(|(_, id, _)| *id == entry.id)
            && let Some((.., cost)) = entries.remove(place)
        {
            *total -= u128::from(cost);
        }
        let (mut needed, mut wait) = (*total + u128::from(entry.cost), None);
        match action {
            Action::Settle(used) => {
                if let Some((.., cost)) = entries.iter_mut().rfind(|(_, id, _)| *id == entry.id) {
                    *total = *total - u128::from(std::mem::replace(cost, used)) + u128::from(used);
                }
            }
            Action::Take if needed > entry.limit.into() => {
                let enough = entries.iter().find(|(.., cost)| {
                    needed -= u128::from(*cost);
                    needed <= entry.limit.into()
                });
                wait = Some(enough.map_or(entry.lifetime, |(expiry, ..)| expiry.since(now)));
            }
            Action::Take | Action::Charge | Action::Renew => {
                *total = needed;
                let windows =
                    (needed as f64 / entry.limit.max(1) as f64).clamp(1.0, MAX_WINDOWS.into());
                let expiry = now + entry.lifetime.mul_f64(windows);
                let place = entries.partition_point(|(other, ..)| *other <= expiry);
                entries.insert(place, (expiry, entry.id.clone(), entry.cost));
            }
            Action::Cancel => {}
        }
        let last = entries.back().filter(|_| *total > 0);
        Ok(Counted {
            wait,
            used: (*total).try_into().unwrap_or(u64::MAX),
            reset: last.map_or(Duration::ZERO, |(expiry, ..)| expiry.since(now)),
        })
    }
}

impl Account {
    fn expire(&mut self, now: Time) -> &mut Self {
        while let Some((.., cost)) = self.entries.pop_front_if(|(expiry, ..)| *expiry <= now) {
            self.total -= u128::from(cost);
        }
        self
    }
}
