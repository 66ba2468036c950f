//! What a pool has done lately, for the live page and the metrics of first tokens.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::model::messages::{PoolReport, RequestOutcome, RequestRecord, Trial};

use crate::decision::Decision;
use crate::histogram::Histogram;
use crate::replica::CacheUse;

/// The history covers ten minutes.
const STEP: Duration = Duration::from_secs(2);
const MAX_STEPS: usize = 300;
const MAX_DECISIONS: usize = 50;

#[derive(Debug)]
pub struct Journal {
    /// Oldest first.
    pub history: VecDeque<Step>,
    /// Newest first.
    pub decisions: VecDeque<Decision>,
    /// Milliseconds from each request's arrival until it got a replica.
    pub routing_times: Histogram,
    /// Seconds from each stream's arrival to its first token, as measured and as predicted.
    pub first_tokens: Histogram,
    pub predictions: Histogram,
    /// Seconds from each unstreamed request's arrival to its answer.
    pub whole_replies: Histogram,
    pub trial: Trial,
    current: Step,
    began: Time,
}

/// Sums over a short time.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Step {
    /// Its end, in Unix seconds.
    at: f64,
    seconds: f64,
    requests: u64,
    predicted_cache: CacheUse,
    observed_cache: CacheUse,
    predicted_first_token: Times,
    observed_first_token: Times,
    /// The answers that were not streamed.
    whole_reply: Times,
    /// The requests that one replica prefilled for another.
    splits: u64,
    /// The requests that waited at its end, and those that ran.
    queued: u64,
    running: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Times {
    count: u64,
    seconds: f64,
}

impl Times {
    fn add(&mut self, micros: &[u64], histogram: &mut Histogram) {
        for seconds in micros.iter().map(|micros| *micros as f64 / 1e6) {
            self.count += 1;
            self.seconds += seconds;
            histogram.observe(seconds);
        }
    }
}

fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

impl Journal {
    pub fn new(now: Time) -> Self {
        Self {
            history: VecDeque::new(),
            decisions: VecDeque::new(),
            routing_times: Histogram::exponential(1.0, 3.8, 11),
            first_tokens: Histogram::of_latencies(),
            predictions: Histogram::of_latencies(),
            whole_replies: Histogram::of_latencies(),
            trial: Trial::default(),
            current: Step::default(),
            began: now,
        }
    }

    pub fn report(&mut self, report: &PoolReport) {
        let step = &mut self.current;
        for traffic in report.traffic.values() {
            add(&mut step.requests, traffic.requests);
            add(
                &mut step.predicted_cache.queried_tokens,
                traffic.prompt_tokens,
            );
            add(
                &mut step.predicted_cache.cached_tokens,
                traffic.cached_tokens,
            );
        }
        step.observed_first_token
            .add(&report.first_token_micros, &mut self.first_tokens);
        step.predicted_first_token
            .add(&report.predicted_micros, &mut self.predictions);
        for micros in &report.fulfilment_micros {
            self.routing_times.observe(*micros as f64 / 1000.0);
        }
        let trial = report.trial.unwrap_or_default();
        add(&mut self.trial.requests, trial.requests);
        add(&mut self.trial.agreements, trial.agreements);
        add(
            &mut self.trial.forgone_cached_tokens,
            trial.forgone_cached_tokens,
        );
    }

    /// A request of the pool has ended.
    pub fn add_request(&mut self, record: &RequestRecord) {
        let is_split = record
            .attempts
            .iter()
            .any(|it| it.label.prefiller.is_some());
        self.current.splits += u64::from(is_split);
        let is_whole = record.first_token_nanos.is_none() && !record.is_query;
        if is_whole && record.outcome() == RequestOutcome::Answered {
            let micros = record.elapsed(record.ended_nanos()).as_micros() as u64;
            (self.current.whole_reply).add(&[micros], &mut self.whole_replies);
        }
    }

    /// An engine's totals have grown from `before`.
    pub fn observe_cache(&mut self, before: CacheUse, after: CacheUse) {
        let sums = &mut self.current.observed_cache;
        sums.queried_tokens += after.queried_tokens - before.queried_tokens;
        sums.cached_tokens += after.cached_tokens - before.cached_tokens;
    }

    pub fn add_decision(&mut self, decision: Decision) {
        // Workers report in turns, so their decisions arrive out of order.
        let place = self
            .decisions
            .partition_point(|other| other.at > decision.at);
        self.decisions.insert(place, decision);
        self.decisions.truncate(MAX_DECISIONS);
    }

    pub fn sample(&mut self, queued: u64, running: u64, now: Time) {
        // A step also ends when the clock steps back.
        if now.since(self.began) < STEP && now >= self.began {
            return;
        }
        if self.history.len() == MAX_STEPS {
            self.history.pop_front();
        }
        self.history.push_back(Step {
            at: now.since(Time::default()).as_secs_f64(),
            seconds: now
                .since(std::mem::replace(&mut self.began, now))
                .as_secs_f64(),
            queued,
            running,
            ..std::mem::take(&mut self.current)
        });
    }
}
