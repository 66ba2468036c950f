//! Models a replica's LRU cache with one number: its eviction watermark.
//!
//! Each replica has a clock that counts the prompt tokens sent to it. Each token of a prompt is
//! stamped with a reading of that clock, and the first token gets the highest stamp. An LRU cache
//! that evicts the ends of prompts first then holds exactly the tokens whose latest stamp is above
//! some watermark. To find the watermark, it is enough to know how many tokens have their latest
//! stamp in each of a few spans of the clock.
//!
//! A smaller cache in front of it, such as the GPU's in front of host memory, holds the most recent
//! of the same tokens. So the same spans give its watermark too.
//!
//! Eviction writes nothing to the prefix index, and works without the shim.

use bytemuck::{Pod, Zeroable};

const SPANS: usize = 16;
/// A span is closed when it holds this fraction of the cache, which bounds the watermark's error.
const SPANS_PER_CACHE: u64 = 12;
/// The most recently used fraction of the cache, in which a miss does not move the watermark.
const YOUNG_FRACTION: u64 = 8;

/// A reading of a replica's clock.
pub(crate) type Stamp = u64;

/// Cached tokens that a prompt uses again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reuse {
    /// The stamp of the first of the tokens.
    pub stamp: Stamp,
    pub tokens: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct EvictionModel {
    watermark: Stamp,
    /// The end of each span, oldest first. The last span is open, and ends at the clock's reading.
    ends: [Stamp; SPANS],
    tokens: [u32; SPANS],
}

impl EvictionModel {
    /// Tokens stamped at or below this have been evicted.
    pub fn watermark(&self) -> Stamp {
        self.watermark
    }

    /// The watermark of a cache that sees the same prompts, but holds only `capacity` tokens.
    pub fn watermark_within(mut self, capacity: u64) -> Stamp {
        self.evict(self.tokens().saturating_sub(capacity));
        self.watermark
    }

    /// How many of the `reused` tokens were in the older half of a cache that has begun to evict.
    pub fn old_tokens(&self, reused: &[Reuse]) -> u32 {
        let middle = self.watermark.midpoint(self.clock());
        let is_old = |reuse: &&Reuse| self.watermark > 0 && reuse.stamp < middle;
        reused.iter().filter(is_old).map(|reuse| reuse.tokens).sum()
    }

    pub fn clock(&self) -> Stamp {
        self.ends[SPANS - 1]
    }

    pub fn tokens(&self) -> u64 {
        self.tokens.iter().copied().map(u64::from).sum()
    }

    /// Forgets everything. The clock runs on, so old stamps stay below the watermark.
    pub fn clear(&mut self) {
        self.watermark = self.clock();
        self.ends = [self.watermark; SPANS];
        self.tokens = [0; SPANS];
    }

    /// Moves the clock on without any tokens.
    pub fn skip_to(&mut self, stamp: Stamp) {
        self.ends[SPANS - 1] = self.clock().max(stamp);
    }

    /// The token with this stamp was not in the cache, so no older token is either.
    ///
    /// A miss on a recent token is ignored: the prompt probably differed in a way that the router
    /// cannot see.
    pub fn missed(&mut self, stamp: Stamp) {
        let age = self.clock().saturating_sub(stamp);
        if stamp <= self.watermark
            || age < self.clock().saturating_sub(self.watermark) / YOUNG_FRACTION
        {
            return;
        }
        for (end, held) in self.ends.iter().zip(&mut self.tokens) {
            let (span, left) = (
                end.saturating_sub(self.watermark),
                end.saturating_sub(stamp),
            );
            *held = (f64::from(*held) * (left as f64 / span.max(1) as f64).min(1.0)) as u32;
            self.watermark = self.watermark.max(stamp.min(*end));
        }
    }

    /// Writes `tokens` to the cache, and returns the stamp of the first.
    pub fn access(&mut self, tokens: u32, reused: &[Reuse], capacity: u64) -> Stamp {
        for reuse in reused.iter().filter(|reuse| reuse.stamp > self.watermark) {
            let span = self.ends.partition_point(|end| *end < reuse.stamp);
            if let Some(held) = self.tokens.get_mut(span) {
                *held = held.saturating_sub(reuse.tokens);
            }
        }
        if u64::from(self.tokens[SPANS - 1]) >= capacity / SPANS_PER_CACHE {
            self.open_span();
        }
        self.ends[SPANS - 1] = self.clock().saturating_add(tokens.into());
        self.tokens[SPANS - 1] = self.tokens[SPANS - 1].saturating_add(tokens);
        self.evict(self.tokens().saturating_sub(capacity));
        self.clock()
    }

    /// Makes room for a new span by merging the two neighbours that hold least.
    fn open_span(&mut self) {
        let pairs = self
            .tokens
            .array_windows()
            .map(|[older, newer]| older.saturating_add(*newer));
        let Some((older, merged)) = pairs.enumerate().min_by_key(|(_, held)| *held) else {
            return;
        };
        self.ends.copy_within(older + 1.., older);
        self.tokens.copy_within(older + 1.., older);
        if let Some(held) = self.tokens.get_mut(older) {
            *held = merged;
        }
        self.tokens[SPANS - 1] = 0;
    }

    fn evict(&mut self, mut excess: u64) {
        for (end, held) in self.ends.iter().zip(&mut self.tokens) {
            if excess == 0 {
                return;
            }
            let evicted = excess.min(u64::from(*held));
            // Assume that a span's tokens are spread evenly over it.
            let share = if *held == 0 {
                1.0
            } else {
                evicted as f64 / f64::from(*held)
            };
            let passed = (end.saturating_sub(self.watermark) as f64 * share) as u64;
            self.watermark = self.watermark.saturating_add(passed);
            *held -= evicted as u32;
            excess -= evicted;
        }
    }
}
