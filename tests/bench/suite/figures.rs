//! What is kept of one router's run.

use serde::{Deserialize, Serialize};
use warmpath_loadgen::{Latency, Report, Sample};

/// A request that fails or is refused counts as having taken this long, which is the OpenAI client's time-out.
const FAILURE_SECONDS: f64 = 600.0;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    /// Of an unstreamed reply, the whole of it.
    pub first_token: Latency,
    pub end_to_end: f64,
    pub failed: u64,
    pub hit_rate: f64,
    /// Answers a second, from the end of the warm-up until nine tenths of all are in.
    pub sustained: f64,
    /// The load generator's own mean delay, which is part of both latencies.
    pub lateness: f64,
}

impl Figures {
    /// Of the requests that arrive from `warm_at` on, of which there must be some.
    pub fn of(samples: &[Sample], warm_at: f64) -> Self {
        let counted = Vec::from_iter(
            samples
                .iter()
                .filter(|sample| sample.arrival >= warm_at)
                .cloned(),
        );
        let latency = |seconds: fn(&Sample) -> f64| {
            let charged = |sample: &Sample| {
                if sample.result.is_ok() {
                    seconds(sample)
                } else {
                    FAILURE_SECONDS
                }
            };
            Latency::of(counted.iter().map(charged).collect()).expect("some requests count")
        };
        let answered = samples.iter().filter(|sample| sample.result.is_ok());
        let mut ends = Vec::from_iter(answered.map(|sample| sample.arrival + sample.end_to_end));
        ends.sort_by(f64::total_cmp);
        ends.truncate(samples.len() * 9 / 10);
        ends.retain(|end| *end > warm_at);
        let report = Report::of(&counted, 1.0);
        Self {
            first_token: latency(|sample| sample.first_token.unwrap_or(sample.end_to_end)),
            end_to_end: latency(|sample| sample.end_to_end).mean,
            failed: report.failed(),
            lateness: report.lateness.map_or(0.0, |lateness| lateness.mean),
            hit_rate: report.hit_rate.unwrap_or(0.0),
            sustained: ends
                .last()
                .map_or(0.0, |last| ends.len() as f64 / (last - warm_at)),
        }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Latency { mean, p90, p99, .. } = self.first_token;
        write!(
            f,
            "mean {mean:7.3}  p90 {p90:7.3}  p99 {p99:7.3}  end to end {:7.2}  hits {:4.1}%  {:6.2}/s  {} failed  {:4.1} ms late",
            self.end_to_end,
            100.0 * self.hit_rate,
            self.sustained,
            self.failed,
            1e3 * self.lateness
        )
    }
}
