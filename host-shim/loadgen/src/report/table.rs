//! Reports as text: a row for each figure, a column for each report.

use std::{collections::BTreeSet, fmt, iter};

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

        row("Requests", &|report| Some(report.requests.to_string()));
        row("Errors", &|report| Some(report.failed().to_string()));
        for cause in BTreeSet::from_iter(reports.iter().flat_map(|report| report.errors.keys())) {
            row(&format!("  {cause}"), &|report| {
                Some(report.errors.get(cause)?.count.to_string())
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
        for (name, of) in STATISTICS {
            row(&format!("End to end, {name}"), &|report| {
                Some(time(of(report.end_to_end?)))
            });
        }
        row("Requests/s", &|report| {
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
