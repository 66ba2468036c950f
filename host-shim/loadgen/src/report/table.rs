//! Reports as text: a row for each figure, a column for each report.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, iter,
};

use super::summary::{Latency, Report};

/// Named reports side by side. Display it; the text ends with a line break.
#[derive(Clone, Debug)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    /// Lays out one column for each report, under its name.
    pub fn new<'a>(columns: impl IntoIterator<Item = (&'a str, &'a Report)>) -> Self {
        let (names, reports): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let mut rows = vec![iter::once("").chain(names).map(str::to_owned).collect()];
        let mut row = |label: &str, cell: &dyn Fn(&Report) -> Option<String>| {
            let cells = reports
                .iter()
                .map(|report| cell(report).unwrap_or_else(|| "-".to_owned()));
            rows.push(iter::once(label.to_owned()).chain(cells).collect());
        };

        let is_closed = reports.iter().any(|report| report.turns.is_some());
        let (unit, errors) = match is_closed {
            true => ("Turns", "Failed turns"),
            false => ("Requests", "Errors"),
        };
        row(unit, &|report| Some(report.requests.to_string()));
        row(errors, &|report| Some(report.failed().to_string()));
        for cause in BTreeSet::from_iter(reports.iter().flat_map(|report| report.errors.keys())) {
            row(&format!("  {cause}"), &|report| {
                Some(report.errors.get(cause)?.count.to_string())
            });
        }
        if is_closed {
            row("Retried refusals", &|report| {
                Some(report.turns.as_ref()?.retries.to_string())
            });
            row("Unfinished at the end", &|report| {
                Some(report.turns.as_ref()?.unfinished.to_string())
            });
        }
        row("Cache hit rate", &|report| {
            Some(format!("{:.1}%", report.hit_rate? * 100.0))
        });
        for (name, of) in STATISTICS {
            row(&format!("First token, {name}"), &|report| {
                Some(time(of(report.first_token?)))
            });
        }
        if is_closed {
            row("First token, max", &|report| {
                Some(time(report.first_token?.max))
            });
        }
        for (name, of) in STATISTICS {
            row(&format!("End to end, {name}"), &|report| {
                Some(time(of(report.end_to_end?)))
            });
        }
        row(&format!("{unit}/s"), &|report| {
            Some(format!("{:.2}", report.requests_per_second))
        });
        row("Output tokens/s", &|report| {
            Some(format!("{:.0}", report.output_tokens_per_second))
        });
        if reports.iter().any(|report| report.lateness.is_some()) {
            row("Sent late, mean", &|report| {
                Some(time(report.lateness?.mean))
            });
        }
        for label in prompt_sizes(&reports) {
            let size = |report: &Report| {
                let mut sizes = report.turns.as_ref()?.first_token_by_prompt.iter();
                sizes.find(|size| size.label() == label).cloned()
            };
            row(&format!("Prompts {label}"), &|report| {
                Some(size(report)?.count.to_string())
            });
            for (name, of) in STATISTICS_BY_SIZE {
                row(&format!("  First token, {name}"), &|report| {
                    Some(time(of(size(report)?.first_token)))
                });
            }
        }
        Self { rows }
    }
}

type Statistic = (&'static str, fn(Latency) -> f64);

const STATISTICS: [Statistic; 4] = [
    ("mean", |all| all.mean),
    ("p50", |all| all.p50),
    ("p90", |all| all.p90),
    ("p99", |all| all.p99),
];

const STATISTICS_BY_SIZE: [Statistic; 4] = [
    STATISTICS[0],
    STATISTICS[1],
    STATISTICS[3],
    ("max", |all| all.max),
];

/// The labels of the prompt sizes that any report has, smallest first.
fn prompt_sizes(reports: &[&Report]) -> Vec<String> {
    let turns = reports.iter().filter_map(|report| report.turns.as_ref());
    let sizes = turns.flat_map(|turns| &turns.first_token_by_prompt);
    let labels = sizes.map(|size| (size.below.unwrap_or(u32::MAX), size.label()));
    BTreeMap::from_iter(labels).into_values().collect()
}

fn time(seconds: f64) -> String {
    match seconds {
        ..0.01 => format!("{:.1} ms", seconds * 1e3),
        0.01..1.0 => format!("{:.0} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            let widths = self.rows.iter().map(|row| row[column].chars().count());
            widths.max().unwrap_or(0)
        };
        for row in &self.rows {
            write!(f, "{:<1$}", row[0], width(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(f, "   {cell:>0$}", width(column))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
