//! The `warmpath bench` command.

use std::fs;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

pub use crate::replay::parse_header;
use crate::replay::parse_seconds;
use crate::{Length, MOONCAKE_BLOCK_SIZE, ReplayOptions, Shape, Table, Workload, replay};

const DEFAULT_DURATION: Duration = Duration::from_secs(60);

/// The flags of `warmpath bench`.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "bench")]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    options: ReplayOptions,
    /// Also write the report to this file as JSON. With -, print the JSON instead of the table.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Workload")]
    source: Source,
}

/// The flags that name a trace, or a workload to generate.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(about = None, long_about = None)]
pub struct Source {
    /// Replay this trace instead of generating a workload. The file is in Mooncake's JSON Lines
    /// format, which `warmpath record` writes, with at most a million requests and 512 MiB.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workload", "rate", "duration", "seed"])]
    trace: Option<PathBuf>,
    /// How many tokens each of the trace's hash ids stands for.
    #[arg(long, value_name = "N", requires = "trace", default_value_t = MOONCAKE_BLOCK_SIZE)]
    trace_block_size: NonZeroU32,
    /// The kind of workload to generate.
    #[arg(long, value_name = "NAME", value_enum, default_value = "chat")]
    workload: Shape,
    /// The average number of requests a second in the generated workload.
    #[arg(long, default_value_t = 10.0)]
    rate: f64,
    /// Generate requests that arrive over this many seconds [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, conflicts_with = "requests")]
    duration: Option<Duration>,
    /// Generate this many requests, or take this many from the start of the trace.
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
    /// The random seed. The same seed gives the same requests, and different seeds share no text.
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

impl Source {
    /// Reads the trace, or generates the workload.
    pub fn load(&self) -> Result<Workload, crate::Error> {
        let requests = self.requests.map(NonZeroUsize::get);
        if let Some(path) = &self.trace {
            let trace = Workload::read_trace(path, self.trace_block_size)?;
            return Ok(requests.map(|count| trace.first(count)).unwrap_or(trace));
        }
        let duration = Length::Duration(self.duration.unwrap_or(DEFAULT_DURATION));
        let length = requests.map_or(duration, Length::Requests);
        Workload::generate(self.workload, self.rate, length, self.seed)
    }
}

/// Runs the benchmark and prints its report. Fails if it cannot start or no request succeeds.
pub async fn run(args: Args) -> anyhow::Result<()> {
    check_json_path(args.json.as_deref())?;
    let workload = args.source.load()?;
    let report = replay(&workload, &args.options).await?;
    let table = Table::new([("Result", &report)]);
    publish(&table, &report, args.json.as_deref())?;

    for (cause, failures) in &report.errors {
        eprintln!("{cause}, for example: {}", failures.example);
    }
    if let Some(warning) = report.lateness_warning() {
        eprintln!("warning: {warning}");
    }
    ensure!(report.failed() < report.requests, "every request failed");
    Ok(())
}

/// Checks that the directory of `--json` exists, so that a long run is not lost at its end.
pub fn check_json_path(path: Option<&Path>) -> anyhow::Result<()> {
    let directory = path.and_then(Path::parent);
    if let Some(directory) = directory.filter(|directory| !directory.as_os_str().is_empty()) {
        ensure!(
            directory.is_dir(),
            "--json: there is no directory {}",
            directory.display()
        );
    }
    Ok(())
}

/// Prints the table, and writes the same figures as JSON if `--json` asks.
pub fn publish(
    table: &Table,
    report: &impl serde::Serialize,
    json_path: Option<&Path>,
) -> anyhow::Result<()> {
    let json = serde_json::to_string_pretty(report)? + "\n";
    let table = table.to_string();
    let (printed, file) = match json_path {
        Some(path) if path == "-" => (&json, None),
        path => (&table, path),
    };
    // Try both before failing, so that one broken output does not lose the run.
    let printing = io::stdout()
        .write_all(printed.as_bytes())
        .context("cannot print the report");
    if let Some(path) = file {
        fs::write(path, &json).with_context(|| format!("cannot write {}", path.display()))?;
    }
    printing
}
