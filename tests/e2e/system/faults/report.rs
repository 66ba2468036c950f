//! Finds the cause of each failure, judges whether Warmpath may have it, and prints the figures.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::answers::End;
use super::clients::Record;
use super::replicas::{Fault, Replicas, overlap};

/// How often the manual lets a request run.
const MAX_RUNS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// It passed its deadline in a queue.
    Overload,
    /// It was open when a VM crashed, which may have been that of another worker.
    FilterCrash,
    /// So many replicas failed under it that it may be what breaks them.
    OutOfRuns,
    Replica,
    Unknown,
}

/// All the requests to one router.
pub struct Report {
    name: &'static str,
    /// With the cause, for those that failed.
    records: Vec<(Record, Option<Cause>)>,
    /// How many were whole after they had reached a second replica.
    survivors: usize,
    /// The requests that were sent again though their replica had no fault.
    repeated: Vec<String>,
}

impl Report {
    pub fn new(
        name: &'static str,
        records: Vec<Record>,
        replicas: &Replicas,
        crashes: &[Range<Instant>],
    ) -> Self {
        let mut arrivals = replicas.take_arrivals();
        let mut report = Self {
            name,
            records: Vec::new(),
            survivors: 0,
            repeated: Vec::new(),
        };
        for record in records {
            let runs = arrivals.remove(&record.id).unwrap_or_default();
            let ends = runs
                .iter()
                .skip(1)
                .map(|(at, _)| *at)
                .chain([record.open.end]);
            let faults = runs.iter().zip(ends);
            let faults =
                faults.map(|((at, index), end)| replicas.fault_during(*index, &(*at..end)));
            let faults = Vec::from_iter(faults);
            if faults.iter().rev().skip(1).any(Option::is_none) {
                report.repeated.push(format!("{}: {faults:?}", record.id));
            }
            let moves = runs.iter().map(|(at, _)| *at).chain([record.open.end]);
            let unlogged = moves
                .flat_map(|at| replicas.stopped_just_before(at))
                .filter(|stopped| runs.iter().all(|(_, index)| index != stopped));
            let unlogged = BTreeSet::from_iter(unlogged).into_iter();
            let faults = faults.into_iter().flatten();
            let faults = Vec::from_iter(faults.chain(unlogged.map(|_| Fault::Kill)));
            report.survivors += usize::from(runs.len() > 1 && record.end == End::Whole);
            let cause = cause_of(&record, &faults, crashes);
            report.records.push((record, cause));
        }
        report
    }

    /// Checks Warmpath's promises.
    pub fn assert_sound(&self) {
        let is_broken = |(record, cause): &&(Record, Option<Cause>)| match cause {
            _ if record.end.is_hidden_loss() || record.end == End::Hung => true,
            None | Some(Cause::Overload | Cause::FilterCrash | Cause::OutOfRuns) => false,
            Some(Cause::Replica) => record.can_continue || record.end != End::ErrorEvent,
            Some(Cause::Unknown) => true,
        };
        let broken = self.records.iter().filter(is_broken);
        let broken = broken.map(|(record, cause)| (&record.id, &record.end, cause));
        let (name, broken) = (self.name, Vec::from_iter(broken));
        assert!(
            broken.is_empty(),
            "{name}: these must not fail so: {broken:?}"
        );
        assert_eq!(self.repeated, [""; 0], "{name}: these ran twice");
        assert!(self.survivors > 0, "{name}: no request outlived a fault");
    }

    fn count(&self, row: &(End, bool)) -> usize {
        let records = self.records.iter();
        records.filter(|(record, _)| row_of(record) == *row).count()
    }
}

fn cause_of(record: &Record, faults: &[Fault], crashes: &[Range<Instant>]) -> Option<Cause> {
    let deaths = faults.iter().filter(|fault| **fault == Fault::Kill).count();
    Some(match &record.end {
        End::Whole | End::Abandoned => return None,
        End::Status(429, code) if code == "queue_timeout" => Cause::Overload,
        End::QueueTimeoutEvent => Cause::Overload,
        _ if crashes.iter().any(|crash| overlap(crash, &record.open)) => Cause::FilterCrash,
        _ if deaths > 1 || faults.len() >= MAX_RUNS => Cause::OutOfRuns,
        _ if faults.is_empty() => Cause::Unknown,
        _ => Cause::Replica,
    })
}

/// How a request ended, and whether it was a stream that cannot be continued and did fail.
fn row_of(record: &Record) -> (End, bool) {
    let has_failed = !matches!(record.end, End::Whole | End::Abandoned);
    (record.end.clone(), has_failed && !record.can_continue)
}

fn label((end, has_two_choices): &(End, bool)) -> String {
    match has_two_choices {
        true => format!("{end}, on a stream with `n: 2`"),
        false => end.to_string(),
    }
}

/// The ends by cause, in Markdown.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = BTreeMap::<_, (usize, Duration)>::new();
        for (record, cause) in &self.records {
            let (count, longest) = rows.entry((*cause, row_of(record))).or_default();
            *count += 1;
            *longest = (record.open.end - record.open.start).max(*longest);
        }
        writeln!(
            f,
            "| {} | Cause | Count | The longest |\n|---|---|--:|--:|",
            self.name
        )?;
        for ((cause, row), (count, longest)) in rows {
            let cause = cause.map_or(String::new(), |cause| format!("{cause:?}"));
            let longest = longest.as_secs_f64();
            writeln!(
                f,
                "| {} | {cause} | {count} | {longest:.1} s |",
                label(&row)
            )?;
        }
        writeln!(
            f,
            "\n{} whole replies took more than one run.",
            self.survivors
        )
    }
}

/// A Markdown table with a column for each router.
pub fn compare(reports: &[Report]) -> String {
    let line = |label: &str, cell: &dyn Fn(&Report) -> String| {
        let cells = Vec::from_iter(reports.iter().map(cell));
        format!("| {label} | {} |\n", cells.join(" | "))
    };
    let mut table = line("", &|report| report.name.into());
    table += &format!("|---|{}\n", "--:|".repeat(reports.len()));
    table += &line("Requests", &|report| report.records.len().to_string());
    let records = reports.iter().flat_map(|report| &report.records);
    for row in BTreeSet::from_iter(records.map(|(record, _)| row_of(record))) {
        table += &line(&label(&row), &|report| report.count(&row).to_string());
    }
    table
}
