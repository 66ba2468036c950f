//! Fair shares between a class's tenants, by start-time fair queueing.
//!
//! A tenant's virtual time counts the tokens that it was served, over its share, and the lowest goes first. The floor
//! is the virtual time at which the latest dispatch started. A tenant that fell below the floor, by
//! being idle or blocked, continues from there, so no tenant can save up for a burst.

use std::collections::{BTreeMap, BTreeSet};

/// How many tenants without a waiter each class remembers. Those served least are forgotten first.
pub const MAX_IDLE_TENANTS: usize = 1024;

#[derive(Debug, Default)]
pub struct Tenants {
    accounts: BTreeMap<u64, Account>,
    /// The virtual time and name of each tenant with no waiter. Without this memory, a tenant that
    /// sends one request at a time would never pay.
    idle: BTreeSet<(u64, u64)>,
    floor: u64,
    /// Where an unknown tenant starts: at most one request's cost above the floor. Were it the floor
    /// itself, a stream of new names would pin the floor and starve everyone who was served once.
    entry: u64,
}

#[derive(Debug)]
struct Account {
    virtual_time: u64,
    waiters: usize,
}

impl Tenants {
    pub fn virtual_time(&self, tenant: u64) -> u64 {
        let account = self.accounts.get(&tenant);
        account.map_or(self.entry, |account| account.virtual_time)
    }

    /// Counts one more waiter of `tenant`.
    pub fn join(&mut self, tenant: u64) {
        let account = self.accounts.entry(tenant).or_insert(Account {
            virtual_time: self.entry,
            waiters: 0,
        });
        if self.idle.remove(&(account.virtual_time, tenant)) {
            account.virtual_time = account.virtual_time.max(self.floor);
        }
        account.waiters = account.waiters.saturating_add(1);
    }

    /// Counts one waiter fewer.
    pub fn leave(&mut self, tenant: u64) {
        let Some(account) = self.accounts.get_mut(&tenant) else {
            return;
        };
        account.waiters = account.waiters.saturating_sub(1);
        if account.waiters == 0 {
            self.idle.insert((account.virtual_time, tenant));
        }
        if self.idle.len() > MAX_IDLE_TENANTS
            && let Some((_, forgotten)) = self.idle.pop_first()
        {
            self.accounts.remove(&forgotten);
        }
    }

    /// Charges a tenant that has a waiter.
    pub fn charge(&mut self, tenant: u64, cost: u64) {
        let contenders = self.accounts.len().saturating_sub(self.idle.len()).max(1);
        let Some(account) = self.accounts.get_mut(&tenant) else {
            return;
        };
        self.floor = self.floor.max(account.virtual_time);
        account.virtual_time = self.floor.saturating_add(cost);

        let even_share = cost.div_ceil(contenders as u64);
        let advanced = self
            .entry
            .saturating_add(even_share)
            .min(account.virtual_time);
        self.entry = self.entry.max(advanced).max(self.floor);
    }

    pub fn refund(&mut self, tenant: u64, cost: u64) {
        let Some(account) = self.accounts.get_mut(&tenant) else {
            return;
        };
        let was_idle = self.idle.remove(&(account.virtual_time, tenant));
        account.virtual_time = account.virtual_time.saturating_sub(cost);
        if was_idle {
            self.idle.insert((account.virtual_time, tenant));
        }
    }
}
