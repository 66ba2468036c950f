//! The tenants' accounts, in Redis or in memory. An entry counts until it expires or is settled.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use redis::Script;
use tokio::time::{Instant, timeout};

use super::redis::Server;

/// The most accounts with live entries in memory.
const MAX_ACCOUNTS: usize = 1_000_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// An overdraft counts for at most so many windows.
const MAX_WINDOWS: u32 = 100;
/// A correction is tried for its entry's lifetime, within these bounds.
const MIN_PATIENCE: Duration = Duration::from_secs(10);
const MAX_PATIENCE: Duration = Duration::from_secs(600);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("book.lua")));

#[derive(Clone)]
pub enum Book {
    Redis(Arc<Server>),
    Memory(Arc<Mutex<Accounts>>),
}

/// One request's place in one account.
#[derive(Clone, Debug)]
pub struct Entry {
    pub account: String,
    /// An account in Redis whose entries count against the limit too.
    pub shared_account: Option<String>,
    /// Unique over all shims, so that a repeated action changes nothing.
    pub id: String,
    pub cost: u64,
    pub limit: u64,
    pub lifetime: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Adds it if it fits.
    Take,
    /// Starts its lifetime anew, and adds it if it was lost.
    Renew,
    /// Adds what has been used already. Beyond the limit, it lasts longer in proportion.
    Charge,
    /// Changes its cost. Zero removes it.
    Settle(u64),
    /// Removes it, even if the call that adds it has yet to arrive.
    Cancel,
}

impl Book {
    /// If the entry does not fit, returns how soon it will.
    pub async fn apply(&self, entry: &Entry, action: Action) -> Result<Option<Duration>> {
        let server = match self {
            Self::Memory(accounts) => {
                return crate::system::lock(accounts).apply(entry, action, Instant::now());
            }
            Self::Redis(server) => server,
        };
        let (name, used) = match action {
            Action::Take => ("take", 0),
            Action::Renew => ("renew", 0),
            Action::Charge => ("charge", 0),
            Action::Settle(used) => ("settle", used),
            Action::Cancel => ("cancel", 0),
        };
        let mut call = SCRIPT.key(&entry.account);
        call.key(&entry.shared_account).arg((
            name,
            &entry.id,
            entry.cost,
            entry.limit,
            entry.lifetime.as_millis() as u64,
            used,
            MAX_WINDOWS,
        ));
        let wait: u64 = server
            .call(|mut connection| async move { call.invoke_async(&mut connection).await })
            .await?;
        Ok((wait > 0).then(|| Duration::from_millis(wait)))
    }

    /// Applies a correction, again after each failure, for as long as the entry would count.
    pub async fn correct(&self, entry: &Entry, action: Action) {
        let attempts = async {
            while self.apply(entry, action).await.is_err()
                && let Self::Redis(server) = self
            {
                server.pause().await;
            }
        };
        let _ = timeout(entry.lifetime.clamp(MIN_PATIENCE, MAX_PATIENCE), attempts).await;
    }
}

#[derive(Default)]
pub struct Accounts {
    by_name: HashMap<String, Account>,
    swept_at: Option<Instant>,
}

#[derive(Default)]
struct Account {
    /// The expiry, id and cost of each, in order of expiry.
    entries: VecDeque<(Instant, String, u64)>,
    total: u64,
}

impl Accounts {
    /// Only windows are kept here, and no call is lost, so nothing is renewed or cancelled.
    fn apply(&mut self, entry: &Entry, action: Action, now: Instant) -> Result<Option<Duration>> {
        if self.swept_at.is_none_or(|at| now - at > SWEEP_INTERVAL) {
            self.swept_at = Some(now);
            self.by_name
                .retain(|_, account| !account.expire(now).entries.is_empty());
        }
        ensure!(
            self.by_name.len() < MAX_ACCOUNTS || self.by_name.contains_key(&entry.account),
            "a million tenants have a quota in memory; give the gate an `address`"
        );
        let account = self
            .by_name
            .entry(entry.account.clone())
            .or_default()
            .expire(now);
        match action {
            Action::Settle(used) => {
                if let Some((.., cost)) = account
                    .entries
                    .iter_mut()
                    .rfind(|(_, id, _)| *id == entry.id)
                {
                    account.total = account.total - std::mem::replace(cost, used) + used;
                }
            }
            Action::Take if account.total + entry.cost > entry.limit => {
                let mut total = account.total + entry.cost;
                let enough = account.entries.iter().find(|(.., cost)| {
                    total -= cost;
                    total <= entry.limit
                });
                return Ok(Some(
                    enough.map_or(entry.lifetime, |(expiry, ..)| *expiry - now),
                ));
            }
            Action::Take | Action::Charge => {
                account.total += entry.cost;
                let windows = account.total as f64 / entry.limit as f64;
                let expiry = now
                    + entry
                        .lifetime
                        .mul_f64(windows.clamp(1.0, MAX_WINDOWS.into()));
                let place = account
                    .entries
                    .partition_point(|(other, ..)| *other <= expiry);
                account
                    .entries
                    .insert(place, (expiry, entry.id.clone(), entry.cost));
            }
            Action::Renew | Action::Cancel => {}
        }
        Ok(None)
    }
}

impl Account {
    fn expire(&mut self, now: Instant) -> &mut Self {
        while let Some((.., cost)) = self.entries.pop_front_if(|(expiry, ..)| *expiry <= now) {
            self.total -= cost;
        }
        self
    }
}
