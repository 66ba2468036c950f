//! Deficit round robin between classes.
//!
//! Classes take turns. Each turn credits a class its quantum of tokens, and lasts while that credit
//! covers its next request. A class that offers nothing is passed over and earns nothing.
//!
//! A quantum may be far below a request's cost, so the rounds in which nobody could pay are credited
//! in bulk. The outcome is that of walking the ring one class at a time.

use std::num::NonZeroU64;

/// The request that a class would dispatch.
pub(super) struct Offer<K> {
    pub class: usize,
    pub cost: u64,
    pub key: K,
}

#[derive(Debug)]
pub(super) struct Ring {
    seats: Vec<Seat>,
    /// The class that dispatched last. Its turn outlasts any selection without offers, or capacity
    /// that frees one request at a time would make classes alternate whatever their quanta.
    cursor: Option<usize>,
}

#[derive(Debug)]
struct Seat {
    quantum: NonZeroU64,
    deficit: u64,
}

impl Ring {
    pub fn new(quanta: impl Iterator<Item = NonZeroU64>) -> Self {
        let seat = |quantum| Seat {
            quantum,
            deficit: 0,
        };
        Self {
            seats: quanta.map(seat).collect(),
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
        let seat = self.seats.get_mut(winner.class)?;
        seat.deficit = seat.deficit.saturating_sub(winner.cost);
        self.cursor = Some(winner.class);
        Some(winner.key)
    }

    pub fn deficit(&self, class: usize) -> u64 {
        self.seats.get(class).map_or(0, |seat| seat.deficit)
    }

    pub fn reset(&mut self, class: usize) {
        if let Some(seat) = self.seats.get_mut(class) {
            seat.deficit = 0;
        }
    }

    pub fn refund(&mut self, class: usize, cost: u64) {
        if let Some(seat) = self.seats.get_mut(class) {
            seat.deficit = seat.deficit.saturating_add(cost);
        }
    }

    /// Goes round `offers` until one can be paid for, and returns that.
    fn credit_until_affordable<'a, K>(&mut self, offers: &'a [Offer<K>]) -> Option<&'a Offer<K>> {
        let rounds_needed = offers.iter().map(|offer| self.turns_needed(offer).max(1));
        let (rounds, winner) = rounds_needed.zip(0..).min()?;
        for (position, offer) in offers.iter().enumerate() {
            // The last round stops at the winner. Crediting the rest too would skew the weights.
            let turns = if position > winner {
                rounds - 1
            } else {
                rounds.min(self.turns_needed(offer))
            };
            let seat = self.seats.get_mut(offer.class)?;
            let credit = seat.quantum.get().saturating_mul(turns);
            seat.deficit = seat.deficit.saturating_add(credit);
        }
        offers.get(winner)
    }

    fn turns_needed<K>(&self, offer: &Offer<K>) -> u64 {
        self.seats.get(offer.class).map_or(0, |seat| {
            let shortfall = offer.cost.saturating_sub(seat.deficit);
            shortfall.div_ceil(seat.quantum.get())
        })
    }
}
