//! The figures of a run. Times are in seconds on the fleet's clock: real ones times the time scale.

mod table;

use std::{collections::BTreeMap, ops::Range, time::Instant};

use serde::{Deserialize, Serialize};

use crate::replay::{Answer, Failure, Outcome};
pub use table::Table;

/// Lateness is worth a warning when its mean passes this share of the mean latency...
const LATENESS_SHARE: f64 = 0.05;
/// ...and these many real seconds, which waking a thread can take anyway.
const LATENESS_FLOOR: f64 = 0.001;

/// What a replay measured. Latency, tokens and throughput cover the requests that succeeded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Requests sent.
    pub requests: u64,
    /// Those that failed, by cause.
    pub errors: BTreeMap<String, Failures>,
    /// Cached tokens over prompt tokens, if the server reports cached tokens.
    pub hit_rate: Option<f64>,
    /// From scheduled arrival to the first content, if replies were streamed.
    pub first_token: Option<Latency>,
    /// From scheduled arrival to the end of the reply.
    pub end_to_end: Option<Latency>,
    /// From scheduled arrival to sending: the generator's own share of the two above.
    pub lateness: Option<Latency>,
    /// From the first scheduled arrival to the end of the last reply.
    pub duration: f64,
    /// Prompt tokens, as the server counted them.
    pub prompt_tokens: u64,
    /// Output tokens, as the server counted them.
    pub output_tokens: u64,
    /// Successful requests over the duration.
    pub requests_per_second: f64,
    /// Output tokens over the duration.
    pub output_tokens_per_second: f64,
    /// What real times were multiplied by.
    pub time_scale: f64,
}

impl Report {
    /// Requests that failed, whatever the cause.
    pub fn failed(&self) -> u64 {
        self.errors.values().map(|failures| failures.count).sum()
    }

    /// A sentence for the user, if the generator was late enough to colour the figures.
    pub fn lateness_warning(&self) -> Option<String> {
        let late = self.lateness?.mean;
        let latency = self.first_token.or(self.end_to_end)?.mean;
        (late > LATENESS_SHARE * latency && late > LATENESS_FLOOR * self.time_scale).then(|| {
            format!(
                "requests left {:.0} ms late on average, which is {:.0}% of their latency; \
                 give the load generator more CPU, or lower the rate or the time scale",
                late * 1e3,
                late / latency * 100.0,
            )
        })
    }
}

/// The requests that failed for one cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failures {
    /// How many.
    pub count: u64,
    /// What the first of them was told.
    pub example: String,
}

/// A distribution of times, in seconds. Percentiles are by nearest rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    /// The 95th percentile.
    pub p95: f64,
    pub p99: f64,
}

impl Latency {
    /// Summarises samples, if there are any.
    pub fn of(mut seconds: Vec<f64>) -> Option<Self> {
        seconds.sort_by(f64::total_cmp);
        let count = seconds.len();
        let percentile = |percent: usize| seconds[(count * percent).div_ceil(100) - 1];
        (count > 0).then(|| Self {
            mean: seconds.iter().sum::<f64>() / count as f64,
            p50: percentile(50),
            p90: percentile(90),
            p95: percentile(95),
            p99: percentile(99),
        })
    }
}

/// A report in the making.
#[derive(Default)]
pub(crate) struct Tally {
    report: Report,
    span: Option<Range<Instant>>,
    cached_tokens: Option<u64>,
    first_token: Vec<f64>,
    end_to_end: Vec<f64>,
    lateness: Vec<f64>,
}

impl Tally {
    pub fn new(time_scale: f64) -> Self {
        Self {
            report: Report {
                time_scale,
                ..Report::default()
            },
            ..Self::default()
        }
    }

    pub fn requests(&self) -> u64 {
        self.report.requests
    }

    pub fn failed(&self) -> u64 {
        self.report.failed()
    }

    pub fn record(
        &mut self,
        Outcome {
            due,
            sent,
            ended,
            result,
        }: Outcome,
    ) {
        self.report.requests += 1;
        self.lateness.push(self.seconds(due..sent));
        let span = self.span.get_or_insert(due..ended);
        *span = span.start.min(due)..span.end.max(ended);
        match result {
            Ok(answer) => self.record_answer(answer, due..ended),
            Err(Failure { cause, detail }) => {
                let first = Failures {
                    count: 0,
                    example: detail,
                };
                self.report.errors.entry(cause).or_insert(first).count += 1;
            }
        }
    }

    pub fn into_report(self) -> Report {
        let duration = self.span.clone().map_or(0.0, |span| self.seconds(span));
        let ratio = |amount: u64, whole: f64| {
            if whole > 0.0 {
                amount as f64 / whole
            } else {
                0.0
            }
        };
        let Report {
            prompt_tokens,
            output_tokens,
            ..
        } = self.report;
        Report {
            duration,
            hit_rate: self
                .cached_tokens
                .map(|cached| ratio(cached, prompt_tokens as f64)),
            requests_per_second: ratio(self.end_to_end.len() as u64, duration),
            output_tokens_per_second: ratio(output_tokens, duration),
            first_token: Latency::of(self.first_token),
            end_to_end: Latency::of(self.end_to_end),
            lateness: Latency::of(self.lateness),
            ..self.report
        }
    }

    fn record_answer(&mut self, answer: Answer, span: Range<Instant>) {
        if let Some(first_token) = answer.first_token {
            self.first_token.push(self.seconds(span.start..first_token));
        }
        self.end_to_end.push(self.seconds(span));
        let Some(usage) = answer.usage else { return };
        self.report.prompt_tokens += u64::from(usage.prompt_tokens);
        self.report.output_tokens += u64::from(usage.completion_tokens.unwrap_or(0));
        // Some servers leave the count out when it is zero, so every prompt counts above.
        if let Some(cached) = usage.cached_tokens() {
            *self.cached_tokens.get_or_insert(0) += u64::from(cached);
        }
    }

    fn seconds(&self, span: Range<Instant>) -> f64 {
        span.end.duration_since(span.start).as_secs_f64() * self.report.time_scale
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn one_request(late_ms: u64) -> Report {
        let due = Instant::now();
        let at = |millis| due + Duration::from_millis(millis);
        let result = Ok(Answer {
            first_token: Some(at(250)),
            usage: None,
        });
        let mut tally = Tally::new(10.0);
        tally.record(Outcome {
            due,
            sent: at(late_ms),
            ended: at(500),
            result,
        });
        tally.into_report()
    }

    #[test]
    fn times_count_from_the_schedule_in_fleet_seconds() {
        let report = one_request(100);
        assert_eq!(report.first_token.unwrap().mean, 2.5);
        assert_eq!(report.end_to_end.unwrap().p99, 5.0);
        assert_eq!(report.requests_per_second, 0.2);
        assert_eq!(report.hit_rate, None);
    }

    #[test]
    fn only_lateness_that_matters_is_warned_of() {
        assert_eq!(one_request(2).lateness_warning(), None);
        assert!(one_request(100).lateness_warning().unwrap().contains("40%"));
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let latency = Latency::of((1..=10).rev().map(f64::from).collect());
        assert_eq!(
            latency,
            Some(Latency {
                mean: 5.5,
                p50: 5.0,
                p90: 9.0,
                p95: 10.0,
                p99: 10.0
            })
        );
        assert_eq!(Latency::of(Vec::new()), None);
    }
}
