//! SGLang's ordering of engines by the load that they report.
//!
//! The order is not transitive if only some engines report a queue time, so callers scan for the
//! minimum and never sort.

use std::cmp::Ordering;

use rand::RngExt;

use super::{Candidate, Pick};
use crate::model::messages::{FullLoad, LoadReport};
use crate::model::{Rng, Stage};

/// Compares the engines of one set.
#[derive(Clone, Copy)]
pub(super) struct Pressure {
    stage: Stage,
    /// Whether every engine has a full report. If not, only the counts of requests are compared.
    pub all_report: bool,
}

pub(super) fn full_report(candidate: &Candidate) -> Option<(LoadReport, FullLoad)> {
    Some((candidate.report?, candidate.report?.full?))
}

impl Pressure {
    pub fn among<'a>(stage: Stage, mut set: impl Iterator<Item = &'a Candidate>) -> Self {
        Self {
            stage,
            all_report: set.all(|candidate| full_report(candidate).is_some()),
        }
    }

    pub fn compare(self, a: &Candidate, b: &Candidate) -> Ordering {
        let Some(((a_load, a_full), (b_load, b_full))) = full_report(a)
            .zip(full_report(b))
            .filter(|_| self.all_report)
        else {
            return a.requests.cmp(&b.requests);
        };
        let requests = (a_load.waiting, a_load.running).cmp(&(b_load.waiting, b_load.running));
        let reported = if self.stage == Stage::Decode {
            let used = |full: FullLoad| full.used_tokens as f64 / full.capacity_tokens as f64;
            requests
                .then(used(a_full).total_cmp(&used(b_full)))
                .then(a_full.used_tokens.cmp(&b_full.used_tokens))
        } else {
            let queues = a_full.queue_millis.zip(b_full.queue_millis);
            queues
                .map_or(Ordering::Equal, |(a, b)| a.total_cmp(&b))
                .then(
                    a_full
                        .waiting_uncached_tokens
                        .cmp(&b_full.waiting_uncached_tokens),
                )
                .then(requests)
        };
        reported.then(a.in_flight.cmp(&b.in_flight))
    }
}

/// The less loaded of two different engines, drawn at random from the `count` that `nth` gives.
pub(super) fn power_of_two<'a>(
    stage: Stage,
    count: usize,
    nth: impl Fn(usize) -> Option<&'a Candidate>,
    rng: &mut Rng,
) -> Pick {
    if count < 2 {
        return Pick(0);
    }
    let first = rng.random_range(0..count);
    let second = (first + rng.random_range(1..count)) % count;
    let is_second_better = nth(first).zip(nth(second)).is_some_and(|(first, second)| {
        Pressure::among(stage, [first, second].into_iter())
            .compare(second, first)
            .is_lt()
    });
    Pick(if is_second_better { second } else { first })
}
