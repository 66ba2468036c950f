//! How requests have ended over the last ten minutes, by pool and reason.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_core::Time;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::model::messages::{AttemptRecord, RequestOutcome, RequestRecord};

use crate::reasons;

const STEP: Duration = Duration::from_secs(2);
const MAX_STEPS: usize = 300;

#[derive(Debug, Default)]
pub(crate) struct Outcomes {
    /// Since the shim started, in the order of [`RequestOutcome::NAMES`].
    pub totals: [u64; 5],
    /// Oldest first. The last is still growing.
    steps: VecDeque<Step>,
}

#[derive(Debug)]
struct Step {
    began: Time,
    counts: BTreeMap<Ending, u64>,
}

/// One way in which requests end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ending {
    /// `None` for a request that was refused before it had a pool.
    pub pool: Option<String>,
    pub outcome: &'static str,
    pub reason: Option<String>,
}

impl Outcomes {
    pub fn add(&mut self, record: &RequestRecord, now: Time) {
        if !record.is_counted() {
            return;
        }
        self.tick(now);
        self.totals[record.outcome() as usize] += 1;
        let ending = Ending {
            pool: record.pool.clone(),
            outcome: record.outcome().name(),
            reason: reason(record),
        };
        if let Some(step) = self.steps.back_mut() {
            *step.counts.entry(ending).or_default() += 1;
        }
    }

    pub fn tick(&mut self, now: Time) {
        // A step also ends when the clock steps back.
        let is_current = |step: &Step| (step.began..step.began + STEP).contains(&now);
        if !self.steps.back().is_some_and(is_current) {
            if self.steps.len() > MAX_STEPS {
                self.steps.pop_front();
            }
            self.steps.push_back(Step {
                began: now,
                counts: BTreeMap::new(),
            });
        }
    }

    /// The counts of the last `span`.
    pub fn recent(&self, span: Duration, now: Time) -> BTreeMap<&Ending, u64> {
        let steps = self.steps.iter().rev();
        let steps = steps.take_while(|step| now.since(step.began) <= span);
        let mut sums = BTreeMap::new();
        for (ending, count) in steps.flat_map(|step| &step.counts) {
            *sums.entry(ending).or_default() += count;
        }
        sums
    }

    /// The steps of one pool, oldest first, with the requests that reached no pool.
    pub fn history(&self, pool: &str, now: Time) -> Vec<Value> {
        let ends = self.steps.iter().skip(1).map(|next| next.began);
        let steps = self.steps.iter().zip(ends.chain([now]));
        let step = |(step, end): (&Step, Time)| {
            let counts = step.counts.iter();
            let own = counts.filter(|(it, _)| it.pool.as_deref().is_none_or(|own| own == pool));
            let counts = own.map(
                |(
                    Ending {
                        outcome, reason, ..
                    },
                    count,
                )| {
                    json!({"outcome": outcome, "reason": reason, "count": count})
                },
            );
            json!({
                "at": end.since(Time::default()).as_secs_f64(),
                "seconds": end.seconds_since(step.began),
                "counts": Vec::from_iter(counts),
            })
        };
        steps.map(step).collect()
    }
}

/// Why a request was not answered: its refusal's code, or what its last replica did.
pub(crate) fn reason(record: &RequestRecord) -> Option<String> {
    match (record.outcome(), record.attempts.last()) {
        (RequestOutcome::Answered | RequestOutcome::Cancelled, _) => None,
        (RequestOutcome::Refused, _) => record.refusal.clone(),
        (_, Some(last)) => Some(reason_of_attempt(last)),
        (_, None) => Some(reasons::of_status(record.status)),
    }
}

/// Why an attempt that brought no answer did not.
pub(crate) fn reason_of_attempt(attempt: &AttemptRecord) -> String {
    match attempt.status {
        _ if attempt.fault.as_deref() == Some(Fault::Hung.name()) => "hung".into(),
        0 => "no_reply".into(),
        1..300 => "broken_reply".into(),
        status => reasons::of_status(status),
    }
}
