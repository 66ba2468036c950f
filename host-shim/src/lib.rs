//! The `warmpath` command. It is a library so that another binary can add its own policies.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | `system` | Files, users, secrets and sockets |
//! | `engine` | Polls and probes an engine over HTTP |
//! | `events` | Follows an engine's KV cache events over ZeroMQ |
//! | `discovery` | Finds replicas in a file, DNS, Kubernetes or a controller |
//! | `gates` | Reads what gates depend on, from Prometheus, pages of metrics and Redis |
//! | `peers` | Exchanges updates with other proxies through Redis |
//! | `telemetry` | Exports spans and recorded traces |
//! | `preflight` | Checks that a configuration can run on this machine |
//! | `shim` | Connects the modules above to `warmpath-control`, and serves Envoy and the admin API |
//! | `envoy` | Finds, configures, checks and runs Envoy |
//! | `proxy` | Runs Envoy and the shim together |
//! | `commands` | The command line |

mod commands;
mod discovery;
mod engine;
mod envoy;
pub mod events;
mod gates;
mod peers;
mod preflight;
mod proxy;
mod shim;
mod system;
mod telemetry;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

pub use self::commands::up::default_workers;
pub use self::envoy::locate as locate_envoy;

/// An LLM request router that runs inside Envoy.
#[derive(Parser)]
#[command(name = "warmpath", version)]
enum Command {
    /// Start the router: Envoy with Warmpath's filter, and the shim, in the foreground.
    Up(commands::up::Args),
    /// Run only the shim, beside an Envoy that you run yourself.
    Shim(commands::shim::Args),
    /// Print an Envoy configuration that loads Warmpath's filter.
    EnvoyConfig(commands::envoy_config::Args),
    /// Write the filter's wasm module to a file, for your own Envoy to load.
    Wasm(commands::wasm::Args),
    /// Validate a configuration file, or an Envoy configuration that contains one. Warnings do not
    /// make it fail.
    Check(commands::check::Args),
    /// Print the state of a running router: its replicas, queues, gates and problems.
    Status(commands::status::Args),
    /// Ask a running router where it would send a request and why, without sending the request.
    Explain(commands::explain::Args),
    /// Record a running router's traffic as a trace for `simulate` and `bench`. A trace holds no
    /// prompts, and ends at a million requests or 500 MiB.
    Record(commands::record::Args),
    /// Stop sending new requests to a replica. Its requests in flight continue.
    Drain(commands::drain::Args),
    /// Send requests to a drained replica again.
    Resume(commands::drain::Target),
    /// Compare Warmpath with round robin on simulated replicas. It needs no GPU.
    Demo(commands::demo::Args),
    /// Send a trace or a generated workload to any OpenAI-style server, and report its latency.
    Bench(warmpath_loadgen::cli::Args),
    /// Predict how a configuration and a fleet size would serve a workload, on virtual time.
    Simulate(commands::simulate::Args),
    /// Run simulated vLLM replicas until Ctrl-C, and print their URLs, one on each line.
    Fleet(warmpath_fleet::cli::Args),
    /// Print the JSON Schema of the configuration file.
    Schema,
    /// Print a script that gives a shell tab completion for `warmpath`.
    Completions {
        /// The shell to write the script for.
        shell: clap_complete::Shell,
    },
}

/// The definition of the command line, from which the manual's reference is generated.
#[doc(hidden)]
pub fn command() -> clap::Command {
    Command::command()
}

/// Runs the command line, with `module` as the filter.
#[tokio::main]
pub async fn run(module: &'static [u8]) -> ExitCode {
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    system::net::raise_descriptor_limit();
    match run_command(module).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Reports a bad value in one line, like a bad setting. Other mistakes get clap's usage text.
fn parse() -> Result<Command> {
    Command::try_parse().map_err(|error| {
        if error.kind() != ErrorKind::ValueValidation {
            error.exit();
        }
        let message = error.to_string();
        let cause = message.lines().next().unwrap_or_default();
        anyhow!("{}", cause.trim_start_matches("error: "))
    })
}

async fn run_command(module: &'static [u8]) -> Result<()> {
    match parse()? {
        Command::Up(args) => commands::up::run(args, module).await,
        Command::Shim(args) => commands::shim::run(args).await,
        Command::EnvoyConfig(args) => commands::envoy_config::run(&args),
        Command::Wasm(args) => commands::wasm::run(&args, module),
        Command::Check(args) => commands::check::run(&args),
        Command::Status(args) => commands::status::run(&args).await,
        Command::Explain(args) => commands::explain::run(args).await,
        Command::Record(args) => commands::record::run(&args).await,
        Command::Drain(args) => commands::drain::drain(&args).await,
        Command::Resume(target) => commands::drain::resume(&target).await,
        Command::Demo(args) => commands::demo::run(args, module).await,
        Command::Bench(args) => warmpath_loadgen::cli::run(args).await,
        Command::Simulate(args) => commands::simulate::run(args),
        Command::Fleet(args) => warmpath_fleet::cli::run(args).await,
        Command::Schema => Ok(commands::terminal::print(
            format!("{:#}\n", warmpath_core::config::schema()).as_bytes(),
        )?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "warmpath", &mut script);
            Ok(commands::terminal::print(&script)?)
        }
    }
}
