//! The `warmpath bench` command.

use std::fs;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};

pub use crate::replay::parse_header;
use crate::replay::{parse_seconds, parse_time};
use crate::{
    ClosedLoop, Conversations, Error, Length, MOONCAKE_BLOCK_SIZE, ReplayOptions, Report, Shape,
    Table, Workload, replay, replay_users,
};

const DEFAULT_DURATION: Duration = Duration::from_secs(60);
const DEFAULT_CLOSED_DURATION: Duration = Duration::from_secs(3600);
const CODING_AGENTS: &str = "coding-agents";
/// Each flag of a closed loop lists these, as clap waives `requires` when its target conflicts.
const OPEN_LOOP_FLAGS: [&str; 3] = ["rate", "requests", "speed"];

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
    /// Replay this trace instead of generating a workload. It is a file in Mooncake's JSON Lines
    /// format, which `warmpath record` writes. With --users, it may also be a file or a directory in
    /// kv-cache-tester's format. The limits are a million requests, and 512 MiB a file.
    #[arg(long, value_name = "PATH", conflicts_with_all = ["workload", "rate"])]
    trace: Option<PathBuf>,
    /// How many tokens each hash id stands for in a trace in Mooncake's format.
    #[arg(long, value_name = "N", requires = "trace", default_value_t = MOONCAKE_BLOCK_SIZE)]
    trace_block_size: NonZeroU32,
    /// The kind of workload to generate [default: chat, or coding-agents with --users]
    #[arg(long, value_name = "NAME", value_parser = workload_names())]
    workload: Option<String>,
    /// The average number of requests a second in the generated workload.
    #[arg(long, default_value_t = 10.0)]
    rate: f64,
    /// Generate requests that arrive over this many seconds, or with --users run for this long [default: 60, or 3600 with --users]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, conflicts_with = "requests")]
    duration: Option<Duration>,
    /// Generate this many requests, or take this many from the start of the trace.
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
    /// The random seed. The same seed gives the same requests, and different seeds share no text [default: 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run a closed loop with this many users, up to 10,000. Each replays conversations, and sends a
    /// turn only after the previous answer and a pause.
    #[arg(long, value_name = "N", conflicts_with_all = OPEN_LOOP_FLAGS)]
    users: Option<usize>,
    /// With --users, leave this many seconds at the start out of the report [default: a quarter of the duration]
    #[arg(long, value_name = "SECONDS", value_parser = parse_time, requires = "users", conflicts_with_all = OPEN_LOOP_FLAGS)]
    warm_up: Option<Duration>,
    /// With --users, cut longer pauses between turns to this many seconds. `none` keeps them whole [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_max_pause, requires = "users", conflicts_with_all = OPEN_LOOP_FLAGS)]
    max_pause: Option<Duration>,
    /// With --users, end each conversation before its first turn that needs more tokens than this [default: 262144, or the simulation's --max-model-len]
    #[arg(long, value_name = "TOKENS", requires = "users", conflicts_with_all = OPEN_LOOP_FLAGS)]
    context: Option<u32>,
    /// With --users, send Claude Code's headers that name the session and the subagent.
    #[arg(long, requires = "users", conflicts_with_all = OPEN_LOOP_FLAGS)]
    session_headers: bool,
}

/// The traffic that the flags ask for.
#[derive(Clone, Debug)]
pub enum Traffic {
    /// Requests that are sent on schedule.
    Open(Workload),
    /// Users who wait for their answers.
    Closed(ClosedLoop),
}

impl Source {
    /// Reads the trace, or generates the workload. `context` is the default of `--context`.
    pub fn load(&self, context: u32) -> Result<Traffic, Error> {
        match self.users {
            Some(users) => self.closed_loop(users, context).map(Traffic::Closed),
            None => self.open_loop().map(Traffic::Open),
        }
    }

    fn open_loop(&self) -> Result<Workload, Error> {
        let requests = self.requests.map(NonZeroUsize::get);
        if let Some(path) = &self.trace {
            if self.duration.is_some() || self.seed.is_some() {
                let problem =
                    "--duration and --seed cannot be used with --trace, except with --users";
                return Err(Error::InvalidSetting(problem.to_owned()));
            }
            let trace = Workload::read_trace(path, self.trace_block_size)?;
            return Ok(requests.map(|count| trace.first(count)).unwrap_or(trace));
        }
        let name = self.workload.as_deref().unwrap_or("chat");
        let shape = Shape::from_str(name, false)
            .map_err(|_| Error::InvalidSetting(format!("the workload {name} needs --users")))?;
        let duration = Length::Duration(self.duration.unwrap_or(DEFAULT_DURATION));
        let length = requests.map_or(duration, Length::Requests);
        Workload::generate(shape, self.rate, length, self.seed())
    }

    fn closed_loop(&self, users: usize, context: u32) -> Result<ClosedLoop, Error> {
        let conversations = match (&self.trace, self.workload.as_deref()) {
            (Some(path), _) => Conversations::read(path, self.trace_block_size)?,
            (None, None | Some(CODING_AGENTS)) => Conversations::coding_agents(self.seed()),
            (None, Some(name)) => {
                return Err(Error::InvalidSetting(format!(
                    "the workload {name} has a --rate, and cannot be used with --users"
                )));
            }
        };
        let duration = self.duration.unwrap_or(DEFAULT_CLOSED_DURATION);
        let defaults = ClosedLoop::new(conversations, users, duration);
        Ok(ClosedLoop {
            warm_up: self.warm_up.unwrap_or(defaults.warm_up),
            max_pause: self.max_pause.unwrap_or(defaults.max_pause),
            context: self.context.unwrap_or(context),
            seed: self.seed(),
            session_headers: self.session_headers,
            ..defaults
        })
    }

    fn seed(&self) -> u64 {
        self.seed.unwrap_or(1)
    }
}

fn workload_names() -> PossibleValuesParser {
    let shapes = Shape::value_variants().iter();
    let agents =
        PossibleValue::new(CODING_AGENTS).help("Long conversations of coding agents, for --users");
    PossibleValuesParser::new(shapes.filter_map(Shape::to_possible_value).chain([agents]))
}

fn parse_max_pause(text: &str) -> Result<Duration, &'static str> {
    match text {
        "none" => Ok(Duration::MAX),
        seconds => parse_time(seconds).map_err(|_| "expected a number of seconds, or none"),
    }
}

/// Runs the benchmark and prints its report. Fails if it cannot start or no request succeeds.
pub async fn run(args: Args) -> anyhow::Result<()> {
    check_output_path("--json", args.json.as_deref())?;
    let options = &args.options;
    let report = match args.source.load(ClosedLoop::DEFAULT_CONTEXT)? {
        Traffic::Open(workload) => replay(&workload, options).await?,
        Traffic::Closed(users) => {
            ensure!(options.stream, "--no-stream cannot be used with --users");
            let turns = replay_users(&users, options, &[]).await?;
            users.report(&turns, options.time_scale)
        }
    };
    let table = Table::new([("Result", &report)]);
    publish(&table, &report, args.json.as_deref())?;

    for (cause, failures) in &report.errors {
        eprintln!("{cause}, for example: {}", failures.example);
    }
    if let Some(warning) = report.lateness_warning() {
        eprintln!("warning: {warning}");
    }
    check_answered(&report)
}

/// Fails if no request of the report succeeded.
pub fn check_answered(report: &Report) -> anyhow::Result<()> {
    match &report.turns {
        Some(turns) => ensure!(
            turns.per_second > 0.0,
            "no turn was answered after the warm-up"
        ),
        None => ensure!(report.failed() < report.requests, "every request failed"),
    }
    Ok(())
}

/// Checks that the directory of `flag`'s file exists, so that a long run is not lost at its end.
pub fn check_output_path(flag: &str, path: Option<&Path>) -> anyhow::Result<()> {
    let directory = path.and_then(Path::parent);
    if let Some(directory) = directory.filter(|directory| !directory.as_os_str().is_empty()) {
        ensure!(
            directory.is_dir(),
            "{flag}: there is no directory {}",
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
    publish_with(|| print(&table.to_string()), report, json_path)
}

/// Like [`publish`], for figures that `print_text` prints.
pub fn publish_with(
    print_text: impl FnOnce() -> anyhow::Result<()>,
    report: &impl serde::Serialize,
    json_path: Option<&Path>,
) -> anyhow::Result<()> {
    let json = serde_json::to_string_pretty(report)? + "\n";
    // Try both before failing, so that one broken output does not lose the run.
    let (printing, file) = match json_path {
        Some(path) if path == "-" => (print(&json), None),
        path => (print_text(), path),
    };
    if let Some(path) = file {
        fs::write(path, &json).with_context(|| format!("cannot write {}", path.display()))?;
    }
    printing
}

fn print(text: &str) -> anyhow::Result<()> {
    let printing = io::stdout().write_all(text.as_bytes());
    printing.context("cannot print the report")
}
