//! What one request takes of one quota: an entry for its estimate, and more as its reply outgrows that.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use warmpath_core::config::gate::{Quota, Unit};
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{
    GateReason, PROGRESS_TOKENS, QuotaCharge, QuotaFailure, Settlement,
};

use super::book::{Action, Book, Entry};
use super::redis::Unanswered;

const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// When a failure was last logged.
pub type Complaints = Mutex<Option<Instant>>;

#[derive(Clone)]
pub struct Debit {
    pub check: CheckId,
    pub quota: Quota,
    /// Whether its request waits if the quota stops it.
    pub waits: bool,
    book: Book,
    entry: Entry,
    /// The entries of [`PROGRESS_TOKENS`] that follow the first.
    steps: u64,
    /// Whether a failed call may have left its entry in the book.
    is_in_doubt: bool,
    complaints: Arc<Complaints>,
}

impl Debit {
    pub fn new(
        demand: &QuotaCharge,
        quota: Quota,
        (book, entry): (Book, Entry),
        complaints: Arc<Complaints>,
    ) -> Self {
        Self {
            check: demand.check,
            quota,
            waits: demand.waits,
            book,
            entry,
            steps: 0,
            is_in_doubt: false,
            complaints,
        }
    }

    pub fn account(&self) -> &str {
        &self.entry.account
    }

    /// Goes on from where another shim had charged `used` tokens.
    pub fn resume(&mut self, used: u64) {
        self.steps = self.steps_in(used);
    }

    /// Uses the room that a reservation of this `age` holds, and is about to give back.
    pub fn succeed(&mut self, reserved: &Self, age: Duration, is_nameless: bool) {
        if is_nameless {
            self.entry.account.clone_from(&reserved.entry.account);
        }
        let still_counts = self.quota.unit == Unit::Concurrency || age < self.quota.window;
        if still_counts && self.entry.account == reserved.entry.account {
            self.entry.limit = self.entry.limit.saturating_add(reserved.entry.cost);
        }
    }

    pub async fn take(&mut self) -> Result<(), QuotaFailure> {
        let (reason, room_in) = if self.entry.cost > self.quota.limit {
            (GateReason::TooLarge, None)
        } else {
            match self.apply(&self.entry, Action::Take).await {
                Ok(None) => {
                    self.entry.limit = self.quota.limit;
                    return Ok(());
                }
                // A lease is renewed, so its expiry says nothing.
                Ok(room_in) => (
                    GateReason::QuotaExhausted,
                    room_in.filter(|_| self.quota.unit != Unit::Concurrency),
                ),
                Err(error) => {
                    self.is_in_doubt |= error.is::<Unanswered>();
                    (GateReason::Error, None)
                }
            }
        };
        Err(QuotaFailure {
            check: self.check,
            reason: reason.into(),
            room_in_millis: room_in.map(|delay| delay.as_micros().div_ceil(1000) as u64),
        })
    }

    /// Undoes [`Self::take`], which may be tried again.
    pub async fn give_back(&mut self) {
        self.is_in_doubt |= self.apply(&self.entry, Action::Settle(0)).await.is_err();
    }

    /// Its request will not hold it, so nothing of it may stay in the book.
    pub fn abandon(self) {
        if self.is_in_doubt {
            tokio::spawn(async move { self.book.correct(&self.entry, Action::Cancel).await });
        }
    }

    pub async fn renew(&self) {
        let _ = self.apply(&self.entry, Action::Renew).await;
    }

    /// Charges a request that has used so many tokens, and goes on.
    pub async fn grow(&mut self, used: u64) {
        while self.steps < self.steps_in(used) {
            if self
                .apply(&self.step(self.steps), Action::Charge)
                .await
                .is_err()
            {
                return;
            }
            self.steps += 1;
        }
    }

    /// Corrects the charge of a request that has ended. Without a settlement, its filter is gone.
    pub async fn settle(&self, settlement: Option<Settlement>) {
        let used = match (self.quota.unit, settlement) {
            (Unit::Concurrency, _) => Some(0),
            (_, Some(settlement)) if !settlement.has_started => Some(0),
            (Unit::Tokens { .. }, Some(settlement)) => settlement.tokens,
            _ => None,
        };
        let Some(used) = used else { return };
        let kept = self.steps.min(self.steps_in(used));
        for step in kept..self.steps {
            self.book.correct(&self.step(step), Action::Settle(0)).await;
        }
        // The first entry may have expired, so what goes beyond it counts from now.
        match used.checked_sub(self.entry.cost + kept * PROGRESS_TOKENS) {
            None => self.book.correct(&self.entry, Action::Settle(used)).await,
            Some(0) => {}
            Some(rest) => {
                self.book
                    .correct(&self.extra("rest", rest), Action::Charge)
                    .await
            }
        }
    }

    fn steps_in(&self, used: u64) -> u64 {
        match self.quota.unit {
            Unit::Tokens { .. } => used.saturating_sub(self.entry.cost) / PROGRESS_TOKENS,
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

    async fn apply(&self, entry: &Entry, action: Action) -> Result<Option<Duration>> {
        self.book.apply(entry, action).await.inspect_err(|error| {
            let mut last = crate::system::lock(&self.complaints);
            if last.is_none_or(|at| at.elapsed() > COMPLAINT_INTERVAL) {
                *last = Some(Instant::now());
                tracing::warn!("cannot count a quota: {error:#}");
            }
        })
    }
}
