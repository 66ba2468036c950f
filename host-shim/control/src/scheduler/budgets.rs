//! The scheduler's picture of the gates' budgets: the filters' debits, plus the open grants.

use std::collections::BTreeMap;

use warmpath_core::config::gate::Check;
use warmpath_core::model::messages::{Allowance, Debit, Ticket};
use warmpath_core::model::{CheckId, ClassId};

#[derive(Debug, Default)]
pub struct Budgets {
    pub allowances: BTreeMap<CheckId, Allowance>,
    /// By filter.
    pub debits: BTreeMap<u64, BTreeMap<CheckId, Debit>>,
    /// The open grants of waiters at a gate.
    granted: BTreeMap<ClassId, u64>,
}

impl Budgets {
    pub fn grant(&mut self, class: ClassId, ticket: &Ticket) {
        if ticket.is_gated {
            *self.granted.entry(class).or_default() += 1;
        }
    }

    pub fn settle(&mut self, class: ClassId, ticket: &Ticket) {
        if let Some(granted) = self.granted.get_mut(&class).filter(|_| ticket.is_gated) {
            *granted = granted.saturating_sub(1);
        }
    }

    pub fn room(&self, check: &Check, replicas: usize) -> Option<u64> {
        let allowance = check.allowance(self.allowances.get(&check.id), replicas)?;
        let debits = self
            .debits
            .values()
            .filter_map(|debits| debits.get(&check.id));
        let granted = match check.class {
            Some(class) => self.granted.get(&class).copied().unwrap_or(0),
            None => self.granted.values().sum(),
        };
        Some(
            allowance
                .count
                .saturating_sub(allowance.spent(debits.copied()))
                .saturating_sub(granted),
        )
    }
}
