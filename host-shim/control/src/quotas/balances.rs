//! What each tenant had left of each quota when it was last counted.

use std::collections::BTreeMap;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::CheckId;

use super::accounts::Counted;
use super::debit::Debit;
use crate::throttle::Throttle;

/// Beyond so many accounts, only those that are spent are added, up to twice as many.
const MAX_ACCOUNTS: usize = 25_000;

#[derive(Debug, Default)]
pub struct Balances {
    by_account: BTreeMap<(CheckId, String), Account>,
    sweep: Throttle<10_000>,
}

#[derive(Debug)]
struct Account {
    /// `None` if all pools share the account.
    pool: Option<String>,
    tenant: String,
    limit: u64,
    used: u64,
    reset_at: Time,
    /// When the request that was last turned away would fit.
    spent_until: Time,
}

/// One tenant's use of one quota.
#[derive(Clone, Copy, Debug)]
pub struct Standing<'a> {
    pub tenant: &'a str,
    pub remaining: u64,
    pub limit: u64,
    /// Whether its requests are being turned away or held.
    pub is_spent: bool,
}

impl Balances {
    /// A request has tried to take `debit`, or to change it.
    pub fn note(&mut self, pool: &str, debit: &Debit, counted: Counted, now: Time) {
        if self.sweep.try_run(now) {
            self.by_account.retain(|_, account| account.reset_at > now);
        }
        let key = (debit.check, debit.entry.account.clone());
        let has_room = self.by_account.len() < MAX_ACCOUNTS << u8::from(counted.wait.is_some());
        if debit.quota.leased_rate.is_none() && (has_room || self.by_account.contains_key(&key)) {
            let account = Account {
                pool: debit.quota.tenant_limits.is_none().then(|| pool.into()),
                tenant: debit.tenant.clone(),
                limit: debit.quota.limit,
                used: counted.used,
                reset_at: now + counted.reset,
                spent_until: now + counted.wait.unwrap_or(Duration::ZERO),
            };
            self.by_account.insert(key, account);
        }
    }

    /// A request has ended, and its charge was corrected.
    pub fn correct(&mut self, key: &(CheckId, String), counted: Counted, now: Time) {
        if let Some(account) = self.by_account.get_mut(key) {
            if counted.used < account.used {
                account.spent_until = now;
            }
            (account.used, account.reset_at) = (counted.used, now + counted.reset);
        }
    }

    /// The tenants that have used any of a pool's quota.
    pub fn of(&self, pool: &str, check: CheckId, now: Time) -> impl Iterator<Item = Standing<'_>> {
        let accounts = self.by_account.range((check, String::new())..);
        let accounts = accounts.take_while(move |((own, _), _)| *own == check);
        let accounts = accounts.map(|(_, account)| account).filter(move |account| {
            account.reset_at > now && account.pool.as_deref().is_none_or(|own| own == pool)
        });
        accounts.map(move |account| Standing {
            tenant: &account.tenant,
            remaining: account.limit.saturating_sub(account.used),
            limit: account.limit,
            // One request that asks for nearly all of a quota does not spend it.
            is_spent: account.used >= account.limit
                || (account.spent_until > now && account.used > account.limit / 2),
        })
    }
}

impl Standing<'_> {
    /// The share that further requests can use.
    pub fn budget(self) -> f64 {
        match self.is_spent {
            true => 0.0,
            false => self.remaining as f64 / self.limit as f64,
        }
    }
}
