//! The figures of a run. Times are in seconds on the fleet's clock: real ones times the time scale.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::sample::{Failure, Sample, TurnSample};

/// Lateness is worth a warning when its mean passes this share of the mean latency...
const LATENESS_SHARE: f64 = 0.05;
/// ...and these many real seconds, which waking a thread can take anyway.
const LATENESS_FLOOR: f64 = 0.001;

/// The upper bounds of the prompt sizes that a closed loop reports apart, in tokens.
const PROMPT_SIZES: [Option<u32>; 5] = [
    Some(32_000),
    Some(64_000),
    Some(128_000),
    Some(192_000),
    None,
];

/// What a replay measured. Latency, tokens and throughput cover the requests that succeeded.
///
/// In a closed loop a request is a turn with all of its tries, and `first_token` covers every turn:
/// one that failed, or was still waiting at the end, counts for as long as it had waited.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Requests sent.
    pub requests: u64,
    /// Failed requests, by cause.
    pub errors: BTreeMap<String, Failures>,
    /// Cached tokens over prompt tokens, if the server reports cached tokens.
    pub hit_rate: Option<f64>,
    /// From scheduled arrival to the first content, if replies were streamed.
    pub first_token: Option<Latency>,
    /// From scheduled arrival to the end of the reply.
    pub end_to_end: Option<Latency>,
    /// From scheduled arrival to sending: the load generator's own share of the two latencies
    /// above.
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
    /// What only a closed loop measures.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turns: Option<Turns>,
}

impl Report {
    /// Summarizes a run whose real times were multiplied by `time_scale`.
    pub fn of(samples: &[Sample], time_scale: f64) -> Self {
        let start = samples.iter().map(|sample| sample.arrival).reduce(f64::min);
        let ends = samples.iter().map(|it| it.arrival + it.end_to_end);
        let end = ends.reduce(f64::max);
        let duration = start.zip(end).map_or(0.0, |(start, end)| end - start);
        Self::over(duration, samples, time_scale)
    }

    /// Summarizes the turns of a closed loop that was measured for `duration`.
    pub(crate) fn of_turns(
        turns: &[TurnSample],
        users: usize,
        duration: Duration,
        time_scale: f64,
    ) -> Self {
        let ended = Vec::from_iter(turns.iter().filter_map(|turn| {
            Some(Sample {
                arrival: turn.arrival,
                lateness: turn.lateness,
                first_token: turn.first_token,
                end_to_end: turn.elapsed,
                result: turn.result.clone()?,
            })
        }));
        let report = Self::over(duration.as_secs_f64(), &ended, time_scale);
        let size_of = |turn: &TurnSample| {
            let mut bounds = PROMPT_SIZES.into_iter().flatten();
            bounds.find(|bound| turn.prompt_tokens < *bound)
        };
        let by_prompt = PROMPT_SIZES.into_iter().filter_map(|below| {
            let turns = turns.iter().filter(|turn| size_of(turn) == below);
            let waits = Vec::from_iter(turns.map(TurnSample::wait));
            Some(PromptSize {
                below,
                count: waits.len() as u64,
                first_token: Latency::of(waits)?,
            })
        });
        Self {
            requests: turns.len() as u64,
            first_token: Latency::of(turns.iter().map(TurnSample::wait).collect()),
            turns: Some(Turns {
                users,
                per_second: report.requests_per_second,
                retries: turns.iter().map(|turn| u64::from(turn.retries)).sum(),
                unfinished: (turns.len() - ended.len()) as u64,
                first_token_by_prompt: by_prompt.collect(),
            }),
            ..report
        }
    }

    fn over(duration: f64, samples: &[Sample], time_scale: f64) -> Self {
        let mut report = Self {
            requests: samples.len() as u64,
            time_scale,
            ..Self::default()
        };
        let mut cached_tokens = None;
        for sample in samples {
            match &sample.result {
                Ok(tokens) => {
                    report.prompt_tokens += u64::from(tokens.prompt);
                    report.output_tokens += u64::from(tokens.output);
                    // Some servers leave the count out when it is zero, so every prompt counts above.
                    if let Some(cached) = tokens.cached {
                        *cached_tokens.get_or_insert(0) += u64::from(cached);
                    }
                }
                Err(Failure { cause, detail, .. }) => {
                    let first = Failures {
                        count: 0,
                        example: detail.clone(),
                    };
                    report.errors.entry(cause.clone()).or_insert(first).count += 1;
                }
            }
        }
        let ratio = |amount: u64, whole: f64| match whole > 0.0 {
            true => amount as f64 / whole,
            false => 0.0,
        };
        let answered = || samples.iter().filter(|sample| sample.result.is_ok());
        Self {
            duration,
            hit_rate: cached_tokens.map(|cached| ratio(cached, report.prompt_tokens as f64)),
            requests_per_second: ratio(answered().count() as u64, duration),
            output_tokens_per_second: ratio(report.output_tokens, duration),
            first_token: Latency::of(answered().filter_map(|sample| sample.first_token).collect()),
            end_to_end: Latency::of(answered().map(|sample| sample.end_to_end).collect()),
            lateness: Latency::of(samples.iter().map(|sample| sample.lateness).collect()),
            ..report
        }
    }

    /// Requests that failed, whatever the cause.
    pub fn failed(&self) -> u64 {
        self.errors.values().map(|failures| failures.count).sum()
    }

    /// A warning for the user, if requests were sent late enough to distort the figures.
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

/// The figures of a closed loop, after its warm-up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turns {
    /// How many users there were.
    pub users: usize,
    /// Turns that were answered, over the duration.
    pub per_second: f64,
    /// Refusals that were retried.
    pub retries: u64,
    /// Turns that were under way when the run ended.
    pub unfinished: u64,
    /// The sizes that occurred, smallest first.
    pub first_token_by_prompt: Vec<PromptSize>,
}

/// The turns whose prompts were within one range of sizes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PromptSize {
    /// The end of the range in tokens: 32,000, 64,000, 128,000, 192,000 or none.
    pub below: Option<u32>,
    /// How many turns there were.
    pub count: u64,
    /// Their times to first token.
    pub first_token: Latency,
}

impl PromptSize {
    /// The range in words, such as `32k to 64k`.
    pub fn label(&self) -> String {
        let bounds = PROMPT_SIZES.into_iter().take_while(|it| *it != self.below);
        let from = bounds.flatten().last().unwrap_or(0) / 1000;
        match (from, self.below.map(|below| below / 1000)) {
            (0, Some(below)) => format!("under {below}k"),
            (_, Some(below)) => format!("{from}k to {below}k"),
            (_, None) => format!("{from}k or more"),
        }
    }
}

/// The requests that failed for one cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failures {
    /// How many requests failed.
    pub count: u64,
    /// The detail of the first failure.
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
    pub p95: f64,
    pub p99: f64,
    #[serde(default)]
    pub max: f64,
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
            max: percentile(100),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tokens;

    fn one_request(lateness: f64) -> Report {
        let sample = Sample {
            arrival: 7.0,
            lateness,
            first_token: Some(2.5),
            end_to_end: 5.0,
            result: Ok(Tokens::default()),
        };
        Report::of(&[sample], 10.0)
    }

    #[test]
    fn times_count_from_the_schedule_in_fleet_seconds() {
        let report = one_request(1.0);
        assert_eq!(report.first_token.unwrap().mean, 2.5);
        assert_eq!(report.end_to_end.unwrap().p99, 5.0);
        assert_eq!(report.requests_per_second, 0.2);
        assert_eq!(report.hit_rate, None);
    }

    #[test]
    fn only_lateness_that_matters_is_warned_of() {
        assert_eq!(one_request(0.02).lateness_warning(), None);
        assert!(one_request(1.0).lateness_warning().unwrap().contains("40%"));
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
                p99: 10.0,
                max: 10.0
            })
        );
        assert_eq!(Latency::of(Vec::new()), None);
    }
}
