//! A histogram that the shim exports in Prometheus's format.

const LATENCY_SECONDS: [f64; 19] = [
    0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0,
    120.0, 240.0,
];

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

    pub(crate) fn of_latencies() -> Self {
        Self::new(LATENCY_SECONDS)
    }

    pub(crate) fn exponential(start: f64, factor: f64, length: u16) -> Self {
        Self::new((0..length).map(|power| start * factor.powf(power.into())))
    }

    pub(crate) fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }

    pub(crate) fn observe(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
        if let Some((_, count)) = self.buckets.iter_mut().find(|(bound, _)| value <= *bound) {
            *count += 1;
        }
    }
}
