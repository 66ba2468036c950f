//! The `warmpath bench` command.

use std::{
    fs,
    io::{self, Write},
    num::{NonZeroU32, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};

use crate::{Length, MOONCAKE_BLOCK_SIZE, ReplayOptions, Shape, Table, Workload, replay};

const DEFAULT_DURATION: Duration = Duration::from_secs(60);

/// Replay a trace or a generated workload against an OpenAI-style server
#[derive(Clone, Debug, clap::Args)]
#[group(id = "bench")]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The server's base URL, with or without /v1
    #[arg(long)]
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// A bearer token for the server
    #[arg(
        long,
        value_name = "KEY",
        env = "WARMPATH_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// A header for every request, such as a class or a tenant. Repeat it for each.
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// Ask for whole replies, which give no first-token time
    #[arg(long)]
    no_stream: bool,
    /// Leave ignore_eos out of requests, for servers that refuse it
    #[arg(long)]
    no_ignore_eos: bool,
    /// Multiply the arrival rate
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    speed: f64,
    /// Match a simulated fleet's --time-scale, and report times on its clock
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    time_scale: f64,
    /// Give up on a request after this many real seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600")]
    timeout: Duration,
    /// Also write the report as JSON; with -, print that in place of the table
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten, next_help_heading = "Workload")]
    source: Source,
}

/// The flags that name a trace, or a workload to generate.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(about = None, long_about = None)]
pub struct Source {
    /// Replay this Mooncake-format trace
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workload", "rate", "duration", "seed"])]
    trace: Option<PathBuf>,
    /// Tokens for each of the trace's hash ids
    #[arg(long, value_name = "N", requires = "trace", default_value_t = MOONCAKE_BLOCK_SIZE)]
    trace_block_size: NonZeroU32,
    /// Generate this workload
    #[arg(long, value_name = "NAME", value_enum, default_value = "chat")]
    workload: Shape,
    /// Requests a second to generate
    #[arg(long, default_value_t = 10.0)]
    rate: f64,
    /// Seconds of arrivals to generate [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "requests")]
    duration: Option<Duration>,
    /// Requests to generate, or to take from the start of the trace
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
    /// The same seed gives the same requests; another shares no text with them
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds above zero")
}

impl Source {
    /// Reads or generates it.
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
    let options = ReplayOptions {
        url: args.url,
        api_key: args.api_key,
        headers: args.headers,
        model: args.model,
        stream: !args.no_stream,
        ignore_eos: !args.no_ignore_eos,
        speed: args.speed,
        time_scale: args.time_scale,
        timeout: args.timeout,
        progress: !args.quiet,
    };
    let report = replay(&workload, &options).await?;
    publish(
        &Table::new([("Result", &report)]),
        &report,
        args.json.as_deref(),
    )?;

    for (cause, failures) in &report.errors {
        eprintln!("{cause}, for example: {}", failures.example);
    }
    if let Some(warning) = report.lateness_warning() {
        eprintln!("warning: {warning}");
    }
    ensure!(report.failed() < report.requests, "every request failed");
    Ok(())
}

/// Better to learn this at the start than after an hour's run.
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

/// Reads `NAME: VALUE`.
pub fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once(':').ok_or("write it as NAME: VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}
