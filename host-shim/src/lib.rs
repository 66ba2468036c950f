//! The shim, and the commands around it. It is a library so that a binary can add its own policies.

mod commands;
mod discovery;
mod engine;
mod envoy;
pub mod events;
mod exposition;
mod files;
mod gates;
mod indexer;
mod net;
mod otlp;
mod peers;
mod proxy;
mod recording;
mod secret;
mod shim;
mod users;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

pub use self::commands::up::default_workers;
pub use self::envoy::locate as locate_envoy;

/// An LLM request router that lives inside Envoy.
#[derive(Parser)]
#[command(name = "warmpath", version)]
enum Command {
    /// Run Envoy and the shim together, in the foreground.
    Up(commands::up::Args),
    /// Run the shim alone, beside your own Envoy.
    Shim(commands::shim::Args),
    /// Print the Envoy YAML.
    EnvoyConfig(commands::envoy_config::Args),
    /// Write the filter's wasm module.
    Wasm(commands::wasm::Args),
    /// Validate a Warmpath document, or an Envoy YAML that holds one.
    Check(commands::check::Args),
    /// Print the fleet, as a running shim sees it.
    Status(commands::status::Args),
    /// Say where a request would go and why, without sending it.
    Explain(commands::explain::Args),
    /// Write a trace of the live traffic, with no prompts in it, for `simulate`.
    Record(commands::record::Args),
    /// Give a replica no new requests, and let those in flight finish.
    Drain(commands::drain::Args),
    /// Undo `drain`.
    Resume(commands::drain::Target),
    /// Compare Warmpath with round robin on a simulated fleet.
    Demo(commands::demo::Args),
    /// Replay a trace or a generated workload against any URL.
    Bench(warmpath_loadgen::cli::Args),
    /// Try a configuration and a fleet size on a trace, on virtual time.
    Simulate(commands::simulate::Args),
    /// Serve simulated vLLM replicas.
    Fleet(warmpath_fleet::cli::Args),
    /// Print the JSON Schema of the document.
    Schema,
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line, with `module` as the filter.
#[tokio::main]
pub async fn run(module: &'static [u8]) -> ExitCode {
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    net::raise_descriptor_limit();
    match run_command(module).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// A bad value is reported in one line, like a bad setting. Other mistakes get clap's usage text.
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
            clap_complete::generate(shell, &mut Command::command(), "warmpath", &mut script);
            Ok(commands::terminal::print(&script)?)
        }
    }
}

/// A panic in one task must not stop the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
