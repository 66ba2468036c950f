//! Deficit round robin between classes.
//!
//! Classes take turns. Each turn credits a class its quantum of tokens, and lasts while that credit
//! covers its next request. A class that offers nothing is skipped and earns nothing.
//!
//! A quantum may be far below a request's cost, so the rounds in which nobody could pay are credited
//! in bulk. The outcome is that of going round one class at a time.

use std::num::NonZeroU64;

/// The request that a class would dispatch.
pub struct Offer<K> {
    pub class: usize,
    pub cost: u64,
    pub key: K,
}

#[derive(Debug)]
pub struct RoundRobin {
    /// Each class's unspent credit, in tokens.
    pub deficits: Vec<u64>,
    quanta: Vec<u64>,
    /// The class that dispatched last. Its turn outlasts any selection without offers, or capacity
    /// that frees one request at a time would make classes alternate whatever their quanta.
    cursor: Option<usize>,
}

impl RoundRobin {
    pub fn new(quanta: impl Iterator<Item = NonZeroU64>) -> Self {
        let quanta = Vec::from_iter(quanta.map(NonZeroU64::get));
        Self {
            deficits: vec![0; quanta.len()],
            quanta,
            cursor: None,
        }
    }

    /// Picks one of `offers`, which are sorted by class, and charges its class.
    pub fn select<K: Copy>(&mut self, mut offers: Vec<Offer<K>>) -> Option<K> {
        let passed = offers.partition_point(|offer| Some(offer.class) <= self.cursor);
        offers.rotate_left(passed);
        let winner = match offers.last() {
            Some(last) if Some(last.class) == self.cursor && self.turns_needed(last) == 0 => last,
            _ => self.credit_until_affordable(&offers)?,
        };
        let deficit = &mut self.deficits[winner.class];
        *deficit = deficit.saturating_sub(winner.cost);
        self.cursor = Some(winner.class);
        Some(winner.key)
    }

    /// Goes round `offers` until one can be paid for, and returns that offer.
    fn credit_until_affordable<'a, K>(&mut self, offers: &'a [Offer<K>]) -> Option<&'a Offer<K>> {
        let rounds_needed = offers.iter().map(|offer| self.turns_needed(offer).max(1));
        let (rounds, winner) = rounds_needed.zip(0..).min()?;
        for (position, offer) in offers.iter().enumerate() {
            // The last round stops at the winner. Crediting the rest too would skew the weights.
            let turns = match position > winner {
                true => rounds - 1,
                false => rounds.min(self.turns_needed(offer)),
            };
            let deficit = &mut self.deficits[offer.class];
            *deficit = deficit.saturating_add(self.quanta[offer.class].saturating_mul(turns));
        }
        offers.get(winner)
    }

    fn turns_needed<K>(&self, offer: &Offer<K>) -> u64 {
        let shortfall = offer.cost.saturating_sub(self.deficits[offer.class]);
        shortfall.div_ceil(self.quanta[offer.class])
    }
}
