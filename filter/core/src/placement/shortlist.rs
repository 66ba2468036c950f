//! Which replicas of a large pool a decision compares, so that its cost does not grow with the pool.

use std::cell::Cell;

use crate::model::Slot;

/// Up to this many replicas are all compared.
pub(super) const COMPARE_ALL: usize = 32;
/// Otherwise this many neighbouring slots are, since they take up few pages of the ledger.
const NEIGHBOURS: usize = 8;
/// So many replicas are added because they have more of the prompt cached than a neighbour.
const CACHED: usize = 4;
/// To find those, this many entries of the index are tried.
const MAX_TRIED: usize = 64;
/// So many are added for having the adapter, and for each degree of nearness.
const PREFERRED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Shortlist {
    /// Moves on with each decision, so that every replica gets its turn.
    cursor: Cell<usize>,
}

impl Shortlist {
    /// Draws from `serving`, and returns the result in order of slot.
    ///
    /// `cached` gives the tokens of the prompt that a replica has, and `holders` the replicas that
    /// [may have more](crate::shared::index::Path::holders) than some number.
    pub fn draw<I: Iterator<Item = Slot>>(
        &self,
        serving: &[Slot],
        (cached, holders): (impl Fn(Slot) -> u32, impl Fn(u32, Slot) -> I),
        required: Option<Slot>,
        is_promising: impl Fn(Slot) -> bool,
        preferences: &[&dyn Fn(Slot) -> bool],
    ) -> Vec<Slot> {
        self.cursor.update(|cursor| cursor.wrapping_add(NEIGHBOURS));
        let (before, after) = serving.split_at(self.cursor.get() % serving.len().max(1));
        let in_turn = || after.iter().chain(before).copied();

        let mut slots: Vec<Slot> = in_turn()
            .filter(|slot| is_promising(*slot))
            .take(NEIGHBOURS)
            .collect();
        if slots.is_empty() {
            slots.extend(in_turn().take(NEIGHBOURS));
        }
        // A holder matters only if it has more of the prompt than a neighbour has.
        let common = slots.iter().copied().map(&cached).min().unwrap_or(0);
        let (neighbours, first) = (slots.len(), slots.last().map_or(0, |last| last + 1));
        let may_serve = |slot: &Slot| serving.binary_search(slot).is_ok() && is_promising(*slot);
        for slot in holders(common, first).filter(may_serve).take(MAX_TRIED) {
            if !slots.contains(&slot) && cached(slot) > common {
                slots.push(slot);
            }
            if slots.len() == neighbours + CACHED {
                break;
            }
        }
        for is_preferred in preferences {
            let preferred = in_turn().filter(|slot| is_preferred(*slot) && is_promising(*slot));
            slots.extend(preferred.take(PREFERRED));
        }
        slots.extend(required.filter(|slot| serving.binary_search(slot).is_ok()));
        slots.sort_unstable();
        slots.dedup();
        slots
    }
}
