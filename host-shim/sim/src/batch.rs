//! A batch job beside interactive traffic, and the best fixed concurrency limit to compare it with.

use std::time::Duration;

use warmpath_core::config::BatchSlowdown;
use warmpath_loadgen::{Latency, Sample, Workload};

use crate::job::Job;
use crate::simulation::{Error, Router, Run, Simulation};

/// The job starts after this fraction of the interactive traffic, so that it finds the caches warm.
const START_FRACTION: u32 = 5;
/// The job keeps this many lines open for each replica when Warmpath does the pacing.
const LINES_PER_REPLICA: usize = 256;

/// What became of both kinds of work, from the start of the job to the last interactive request.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sharing {
    /// The interactive requests' times to their first token.
    pub first_token: Latency,
    /// Their times for each later token.
    pub per_token: Latency,
    /// How many of them failed.
    pub failed: usize,
    /// The job's lines that were answered, each second.
    pub lines_per_second: f64,
    /// How often a line was evicted.
    pub evictions: usize,
}

impl Sharing {
    /// How much longer the mean first token and the mean later token take than `alone`. 0.2 is a fifth.
    pub fn slowdown(&self, alone: &Self) -> (f64, f64) {
        (
            self.first_token.mean / alone.first_token.mean - 1.0,
            self.per_token.mean / alone.per_token.mean - 1.0,
        )
    }

    /// Whether both are within `bound`, and no more requests have failed.
    pub fn is_within(&self, bound: BatchSlowdown, alone: &Self) -> bool {
        let (first_token, per_token) = self.slowdown(alone);
        first_token <= bound.first_token
            && per_token <= bound.per_token
            && self.failed <= alone.failed
    }
}

/// A fleet with interactive traffic, to which a job is added.
pub struct BatchTrial<'a> {
    /// The fleet.
    pub simulation: &'a Simulation<'a>,
    /// The router of both kinds of work.
    pub router: &'a Router,
    /// The interactive requests.
    pub interactive: &'a Workload,
    /// The job's lines, which are sent in order and unstreamed. Their arrival times do not count.
    pub lines: &'a Workload,
}

impl BatchTrial<'_> {
    /// Marks the lines as batch work, and leaves the pacing to Warmpath.
    pub fn on_spare_capacity(&self) -> Result<Sharing, Error> {
        self.run(LINES_PER_REPLICA * self.simulation.engines.len(), true)
    }

    /// Sends the lines as ordinary requests, `limit` at a time. With 0, the interactive traffic is alone.
    pub fn with_limit(&self, limit: usize) -> Result<Sharing, Error> {
        self.run(limit, false)
    }

    /// The highest limit that keeps within `bound`, found by doubling and bisection, and its result.
    pub fn best_limit(
        &self,
        bound: BatchSlowdown,
        alone: &Sharing,
    ) -> Result<(usize, Sharing), Error> {
        let most = LINES_PER_REPLICA * self.simulation.engines.len();
        let (mut best, mut too_high) = ((0, *alone), None);
        loop {
            let limit = too_high.map_or((2 * best.0).clamp(1, most), |high| best.0.midpoint(high));
            if limit == best.0 {
                return Ok(best);
            }
            let result = self.with_limit(limit)?;
            match result.is_within(bound, alone) {
                true => best = (limit, result),
                false => too_high = Some(limit),
            }
        }
    }

    fn run(&self, concurrency: usize, is_marked: bool) -> Result<Sharing, Error> {
        let last = self.interactive.requests().last();
        let end = last.map_or(Duration::ZERO, |request| request.arrival);
        let job = Job {
            lines: self.lines.requests(),
            start: end / START_FRACTION,
            concurrency,
            is_marked,
        };
        let run = self
            .simulation
            .run_job(self.router, self.interactive, job)?;
        measure(&run, job.start.as_secs_f64(), end.as_secs_f64()).ok_or(Error::NoStreams)
    }
}

fn measure(run: &Run, start: f64, end: f64) -> Option<Sharing> {
    let samples = || run.samples.iter().filter(|sample| sample.arrival >= start);
    let per_token = |sample: &Sample| {
        let later = sample.result.as_ref().ok()?.output.saturating_sub(1);
        let seconds = sample.end_to_end - sample.first_token?;
        (later > 0).then(|| seconds / f64::from(later))
    };
    let answered = run.lines_answered.iter().filter(|at| **at <= end).count();
    Some(Sharing {
        first_token: Latency::of(samples().filter_map(|it| it.first_token).collect())?,
        per_token: Latency::of(samples().filter_map(per_token).collect())?,
        failed: samples().filter(|sample| sample.result.is_err()).count(),
        lines_per_second: answered as f64 / (end - start).max(f64::EPSILON),
        evictions: run.evictions,
    })
}
