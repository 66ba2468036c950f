//! How much of each gate's allowance is spent, over all workers.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::leases::LeaseTable;
use super::shares::ShareTable;
use super::store::{self, Store};
use crate::model::messages::{Allowance, Debit};
use crate::model::{CheckId, WorkerId};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    check: CheckId,
    epoch: u64,
    count: u64,
}

type Table = ShareTable<(), Share>;

/// The checks that one request was debited to, each with its epoch at the time.
#[derive(Debug, Default)]
pub(crate) struct Permit(Vec<(CheckId, u64)>);

/// One worker's handle on a pool's debits.
#[derive(Debug)]
pub(crate) struct Debits {
    key: String,
    worker: WorkerId,
    /// This worker's shares. The stored copies are restored from these.
    mine: BTreeMap<CheckId, Debit>,
    is_reported: bool,
}

impl Debits {
    pub fn new(pool: &str, worker: WorkerId) -> Self {
        Self {
            key: store::key(pool, "debits"),
            worker,
            mine: BTreeMap::new(),
            is_reported: true,
        }
    }

    /// The first of `allowances` that has no room.
    pub fn first_spent(
        &self,
        store: &dyn Store,
        allowances: &[(CheckId, Allowance)],
    ) -> Option<CheckId> {
        first_spent(&Table::read(store, &self.key), allowances)
    }

    /// Debits all of `allowances` or none. The error is the first that has no room.
    pub fn take(
        &mut self,
        store: &dyn Store,
        allowances: &[(CheckId, Allowance)],
    ) -> Result<Permit, CheckId> {
        let mut mine = self.mine.clone();
        let debits = allowances.iter().map(|&(check, Allowance { epoch, .. })| {
            let debit = mine.entry(check).or_default();
            if epoch > debit.epoch {
                *debit = Debit { epoch, count: 0 };
            }
            debit.count += 1;
            (check, debit.epoch)
        });
        let permit = Permit(debits.collect());
        Table::update(store, &self.key, |table| {
            if let Some(check) = first_spent(table, allowances) {
                return Err(check);
            }
            table.set(self.worker, shares(&mine));
            Ok(())
        })?;
        (self.mine, self.is_reported) = (mine, false);
        Ok(permit)
    }

    pub fn give_back(&mut self, store: &dyn Store, Permit(taken): Permit) {
        let mut is_changed = false;
        for (check, epoch) in taken {
            if let Some(debit) = self.mine.get_mut(&check)
                && debit.epoch == epoch
            {
                debit.count = debit.count.saturating_sub(1);
                is_changed = true;
            }
        }
        if is_changed {
            self.mine.retain(|_, debit| debit.count > 0);
            self.is_reported = false;
            self.write(store, |_| false);
        }
    }

    /// Removes the dead workers' shares, and restores this worker's.
    pub fn audit(&self, store: &dyn Store, leases: &LeaseTable) {
        self.write(store, |worker| leases.is_dead(worker));
    }

    pub fn has_news(&self) -> bool {
        !self.is_reported
    }

    pub fn take_report(&mut self) -> BTreeMap<CheckId, Debit> {
        self.is_reported = true;
        self.mine.clone()
    }

    pub fn forget_reports(&mut self) {
        self.is_reported = self.mine.is_empty();
    }

    fn write(&self, store: &dyn Store, is_dead: impl Fn(WorkerId) -> bool) {
        Table::update(store, &self.key, |table| {
            table.remove(|worker, _| is_dead(worker));
            table.set(self.worker, shares(&self.mine));
        });
    }
}

fn shares(debits: &BTreeMap<CheckId, Debit>) -> impl Iterator<Item = Share> {
    debits
        .iter()
        .map(|(&check, &Debit { epoch, count })| Share {
            check,
            epoch,
            count,
        })
}

fn first_spent(table: &Table, allowances: &[(CheckId, Allowance)]) -> Option<CheckId> {
    let spent = allowances.iter().find(|(check, allowance)| {
        let shares = table.iter().filter(|(_, share)| share.check == *check);
        let debits = shares.map(|(_, Share { epoch, count, .. })| Debit { epoch, count });
        allowance.spent(debits) >= allowance.count
    });
    spent.map(|(check, _)| *check)
}
