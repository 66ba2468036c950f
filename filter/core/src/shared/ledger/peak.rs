//! A running estimate of the high end of a noisy figure.

use bytemuck::{Pod, Zeroable};

use crate::model::Time;

/// The weights of a sample above the estimate, and of one below it.
const RISE: f64 = 0.25;
const FALL: f64 = 0.03;
/// A high estimate can stop the samples that would lower it, so it also fades with time.
const MEMORY_SECONDS: f64 = 60.0;

/// Rises quickly and falls slowly, so that it settles near the 90th percentile.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Peak {
    value: f64,
    as_of: Time,
}

impl Peak {
    pub fn at(self, now: Time) -> f64 {
        self.value / (1.0 + now.seconds_since(self.as_of) / MEMORY_SECONDS)
    }

    /// For a figure whose samples are rare, and all of them too low.
    pub fn raise_to(&mut self, sample: f64, now: Time) {
        (self.value, self.as_of) = (self.at(now).max(sample), now);
    }

    pub fn add(&mut self, sample: f64, now: Time) {
        let value = self.at(now);
        let weight = if sample > value { RISE } else { FALL };
        (self.value, self.as_of) = (value + weight * (sample - value), now);
    }
}
