//! Which replicas a decision weighs, so that its cost does not grow with the pool.

use std::cell::Cell;

use crate::model::Slot;

/// Up to this many replicas are all weighed.
pub(super) const WEIGH_ALL: usize = 32;
/// Otherwise this many neighbours are, which take up few pages of the ledger…
const NEIGHBOURS: usize = 8;
/// …and this many of those that hold most of the prompt.
const HOLDERS: usize = 4;
/// To find those, this many entries of the index are tried.
const TRIED_HOLDERS: usize = 64;
/// So many are added for their adapter, and for each degree of nearness.
const FAVOURITES: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Shortlist {
    /// Moves on with each decision, so that every replica gets its turn.
    cursor: Cell<usize>,
}

impl Shortlist {
    /// Picks from `serving`, in order of slot. `held` gives the tokens that a replica has of the prompt, and
    /// `holders` those that [may have more](crate::shared::index::Path::holders). Some of each kind of `favourites` are added.
    pub fn draw<I: Iterator<Item = Slot>>(
        &self,
        serving: &[Slot],
        (held, holders): (impl Fn(Slot) -> u32, impl Fn(u32, Slot) -> I),
        including: Option<Slot>,
        is_promising: impl Fn(Slot) -> bool,
        favourites: &[&dyn Fn(Slot) -> bool],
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
        let common = slots.iter().copied().map(&held).min().unwrap_or(0);
        let (neighbours, first) = (slots.len(), slots.last().map_or(0, |last| last + 1));
        let may_serve = |slot: &Slot| serving.binary_search(slot).is_ok() && is_promising(*slot);
        for slot in holders(common, first).filter(may_serve).take(TRIED_HOLDERS) {
            if !slots.contains(&slot) && held(slot) > common {
                slots.push(slot);
            }
            if slots.len() == neighbours + HOLDERS {
                break;
            }
        }
        for is_favourite in favourites {
            let favoured = in_turn().filter(|slot| is_favourite(*slot) && is_promising(*slot));
            slots.extend(favoured.take(FAVOURITES));
        }
        slots.extend(including.filter(|slot| serving.binary_search(slot).is_ok()));
        slots.sort_unstable();
        slots.dedup();
        slots
    }
}
