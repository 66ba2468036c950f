//! How much of each gate's allowance is spent, over all workers.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::leases::LeaseTable;
use crate::model::messages::{Allowance, Debit};
use crate::model::{CheckId, WorkerId};
use crate::shared::store::{self, Store};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Share {
    owner: WorkerId,
    check: CheckId,
    epoch: u64,
    count: u64,
}

/// The checks that one request was debited to, each with the epoch.
#[derive(Debug, Default)]
pub(crate) struct Permit(Vec<(CheckId, u64)>);

/// One worker's handle on a pool's debits.
#[derive(Debug)]
pub(crate) struct Debits {
    key: String,
    owner: WorkerId,
    /// The truth about this owner's shares.
    mine: BTreeMap<CheckId, Debit>,
    is_reported: bool,
}

impl Debits {
    pub fn new(pool: &str, owner: WorkerId) -> Self {
        Self {
            key: store::key(pool, "debits"),
            owner,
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
        first_spent(&store.get(&self.key).bytes, allowances)
    }

    /// Debits all of `allowances`, or none and names the first that has no room.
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
        store::update(store, &self.key, |bytes| {
            match first_spent(bytes, allowances) {
                Some(check) => (bytes.to_vec(), Err(check)),
                None => (self.rewrite(bytes, &mine, |_| true), Ok(())),
            }
        })?;
        (self.mine, self.is_reported) = (mine, false);
        Ok(permit)
    }

    pub fn give_back(&mut self, store: &dyn Store, Permit(taken): Permit) {
        let mut is_changed = false;
        for (check, epoch) in taken {
            if let Some(debit) = self
                .mine
                .get_mut(&check)
                .filter(|debit| debit.epoch == epoch)
            {
                debit.count = debit.count.saturating_sub(1);
                is_changed = true;
            }
        }
        if is_changed {
            self.mine.retain(|_, debit| debit.count > 0);
            self.is_reported = false;
            self.write(store, |_| true);
        }
    }

    /// Drops the dead owners' shares, and restores this owner's.
    pub fn audit(&self, store: &dyn Store, roster: &LeaseTable) {
        self.write(store, |owner| !roster.is_dead(owner));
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

    fn write(&self, store: &dyn Store, lives: impl Fn(WorkerId) -> bool) {
        store::update(store, &self.key, |bytes| {
            (self.rewrite(bytes, &self.mine, &lives), ())
        });
    }

    fn rewrite(
        &self,
        bytes: &[u8],
        mine: &BTreeMap<CheckId, Debit>,
        lives: impl Fn(WorkerId) -> bool,
    ) -> Vec<u8> {
        let owner = self.owner;
        let others = shares(bytes).filter(|share| share.owner != owner && lives(share.owner));
        let mine = mine.iter().map(|(&check, &Debit { epoch, count })| Share {
            owner,
            check,
            epoch,
            count,
        });
        bytemuck::cast_slice(&Vec::from_iter(others.chain(mine))).to_vec()
    }
}

fn shares(bytes: &[u8]) -> impl Iterator<Item = Share> {
    bytes
        .chunks_exact(size_of::<Share>())
        .map(bytemuck::pod_read_unaligned)
}

fn first_spent(bytes: &[u8], allowances: &[(CheckId, Allowance)]) -> Option<CheckId> {
    let spent = allowances.iter().find(|(check, allowance)| {
        let shares = shares(bytes).filter(|share| share.check == *check);
        allowance.spent(shares.map(|Share { epoch, count, .. }| Debit { epoch, count }))
            >= allowance.count
    });
    spent.map(|(check, _)| *check)
}
