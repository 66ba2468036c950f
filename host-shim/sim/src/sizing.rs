//! Finds the fewest replicas that meet latency targets.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use warmpath_core::model::MAX_REPLICAS;
use warmpath_loadgen::{Latency, Report};

use crate::simulation::Run;

/// A fleet twice as large must miss by less than this share as much, or it did not help.
const IMPROVEMENT: f64 = 0.99;

type Distribution = (&'static str, fn(&Report) -> Option<Latency>);
type Statistic = (&'static str, fn(Latency) -> f64);

const DISTRIBUTIONS: [Distribution; 2] = [
    ("first-token", |report| report.first_token),
    ("end-to-end", |report| report.end_to_end),
];

const STATISTICS: [Statistic; 6] = [
    ("mean", |all| all.mean),
    ("p50", |all| all.p50),
    ("p90", |all| all.p90),
    ("p95", |all| all.p95),
    ("p99", |all| all.p99),
    ("max", |all| all.max),
];

/// A figure of a report, such as `first-token-p95`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    latency: usize,
    statistic: usize,
}

impl Metric {
    /// Its value in seconds, if any request had one.
    pub fn of(self, report: &Report) -> Option<f64> {
        DISTRIBUTIONS[self.latency].1(report).map(STATISTICS[self.statistic].1)
    }

    /// Whether only streamed replies have it.
    pub fn needs_stream(self) -> bool {
        self.latency == 0
    }
}

impl FromStr for Metric {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let metric = text.rsplit_once('-').and_then(|(latency, statistic)| {
            Some(Self {
                latency: DISTRIBUTIONS
                    .iter()
                    .position(|(name, _)| *name == latency)?,
                statistic: STATISTICS.iter().position(|(name, _)| *name == statistic)?,
            })
        });
        metric.ok_or(
            "a metric is first-token or end-to-end, and then -mean, -p50, -p90, -p95, -p99 or -max",
        )
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (latency, statistic) = (DISTRIBUTIONS[self.latency].0, STATISTICS[self.statistic].0);
        write!(f, "{latency}-{statistic}")
    }
}

/// The most that a metric may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's description says it")]
pub struct Target {
    pub metric: Metric,
    pub limit: Duration,
}

/// How a fleet of one size did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The size.
    pub replicas: usize,
    /// Its figures.
    pub report: Report,
    /// The requests that failed, and the refusals that a user tried again.
    pub failures: u64,
    /// Whether it met every target without a failure.
    pub is_met: bool,
}

/// The outcome of a search.
#[derive(Clone, Debug)]
pub struct Sizing {
    /// Every size that was tried, smallest first. There is at least one.
    pub trials: Vec<Trial>,
}

impl Sizing {
    /// Doubles the fleet until it meets `targets`, and then bisects. `simulate` runs one size.
    ///
    /// Gives up when there is a replica for every open request and doubling no longer helps, but
    /// not below `at_least` replicas, with which every pool and role has some.
    pub fn search<E>(
        targets: &[Target],
        at_least: usize,
        mut simulate: impl FnMut(usize) -> Result<(Run, Report), E>,
    ) -> Result<Self, E> {
        let mut trials: Vec<Trial> = Vec::new();
        let (mut too_few, mut enough) = (0, None);
        loop {
            let replicas = match enough {
                None if too_few == MAX_REPLICAS => break,
                None => (2 * too_few).clamp(1, MAX_REPLICAS),
                Some(enough) if enough == too_few + 1 => break,
                Some(enough) => usize::midpoint(too_few, enough),
            };
            let (run, report) = simulate(replicas)?;
            let trial = Trial::new(replicas, report, targets);
            let is_hopeless = enough.is_none()
                && too_few >= at_least.max(most_open(&run))
                && (trials.last()).is_some_and(|half| !trial.improves_on(half, targets));
            match trial.is_met {
                true => enough = Some(replicas),
                false => too_few = replicas,
            }
            trials.push(trial);
            if is_hopeless && enough.is_none() {
                break;
            }
        }
        trials.sort_by_key(|trial| trial.replicas);
        Ok(Self { trials })
    }

    /// The smallest fleet that met the targets. One replica fewer missed them.
    pub fn fewest(&self) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.is_met)
    }

    /// That fleet, or else the largest that was tried.
    pub fn outcome(&self) -> &Trial {
        (self.fewest().or(self.trials.last())).expect("a search tries some size")
    }
}

impl Trial {
    fn new(replicas: usize, report: Report, targets: &[Target]) -> Self {
        let failures = report.failed() + report.turns.as_ref().map_or(0, |turns| turns.retries);
        // Turns that never ended count in the first-token figures, for as long as the run lasted.
        let is_answered = report.end_to_end.is_some();
        Self {
            replicas,
            failures,
            is_met: is_answered && failures == 0 && excess(&report, targets) <= 1.0,
            report,
        }
    }

    fn improves_on(&self, other: &Self, targets: &[Target]) -> bool {
        self.failures < other.failures
            || excess(&self.report, targets) < IMPROVEMENT * excess(&other.report, targets)
    }
}

/// The greatest ratio of a metric to its limit.
fn excess(report: &Report, targets: &[Target]) -> f64 {
    let ratios = targets.iter().map(|target| {
        target.metric.of(report).unwrap_or(f64::INFINITY) / target.limit.as_secs_f64()
    });
    ratios.fold(0.0, f64::max)
}

/// The most requests that were open at once.
fn most_open(run: &Run) -> usize {
    let requests = run.samples.iter().map(|it| (it.arrival, it.end_to_end));
    let spans = requests.chain(run.turns.iter().map(|it| (it.arrival, it.elapsed)));
    let changes = spans.flat_map(|(start, length)| [(start, 1), (start + length, -1)]);
    let mut changes: Vec<(f64, isize)> = changes.collect();
    changes.sort_by(|a, b| a.0.total_cmp(&b.0));
    let open = changes.into_iter().scan(0, |open, (_, change)| {
        *open += change;
        Some(*open)
    });
    open.max().unwrap_or(0).unsigned_abs()
}
