//! A histogram that the shim exports in Prometheus's format.

/// Counts of observed values, by range.
#[derive(Clone, Debug)]
pub struct Histogram {
    /// The sum of all values.
    pub sum: f64,
    /// The number of values.
    pub count: u64,
    /// Each range's upper bound, and the values that fell into it. The last bound is `f64::MAX`.
    pub buckets: Vec<(f64, u64)>,
}

impl Histogram {
    pub(crate) fn new(bounds: impl IntoIterator<Item = f64>) -> Self {
        let bounds = bounds.into_iter().chain([f64::MAX]);
        Self {
            sum: 0.0,
            count: 0,
            buckets: bounds.map(|bound| (bound, 0)).collect(),
        }
    }

    pub(crate) fn exponential(start: f64, factor: f64, length: u16) -> Self {
        Self::new((0..length).map(|power| start * factor.powf(power.into())))
    }

    pub(crate) fn observe(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
        if let Some((_, count)) = self.buckets.iter_mut().find(|(bound, _)| value <= *bound) {
            *count += 1;
        }
    }
}
