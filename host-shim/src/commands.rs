//! The command line, with one module for each command.

mod admin_client;
mod calibrate;
mod check;
mod demo;
mod drain;
mod envoy_config;
mod explain;
mod flags;
mod key;
mod picker;
pub(crate) mod profile;
mod record;
mod shim;
mod simulate;
mod status;
mod story;
mod terminal;
mod up;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

pub use self::flags::default_workers;

/// An LLM request router that runs inside Envoy.
#[derive(Parser)]
#[command(name = "warmpath", version)]
enum Command {
    /// Start the router: Envoy with Warmpath's filter, and the shim, in the foreground.
    Up(up::Args),
    /// Run only the shim, beside an Envoy that you run yourself.
    Shim(shim::Args),
    /// Run as the endpoint picker of a gateway, which calls it over Envoy's ext_proc protocol.
    Picker(picker::Args),
    /// Print an Envoy configuration that loads Warmpath's filter.
    EnvoyConfig(envoy_config::Args),
    /// Write the filter's wasm module to a file, for your own Envoy to load.
    Wasm {
        /// The file to write the module to.
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Validate a configuration, or another file that you edit: a policy file, targets, Envoy's
    /// configuration, the Kubernetes manifests, a gateway's recipe or Helm values. Warnings do not
    /// make it fail.
    Check(check::Args),
    /// Make an API key for a tenant, and print it with the hash that goes into `tenants`.
    Key(key::Args),
    /// Print the state of a running router: its alarms, replicas, tenants, queues and gates.
    Status(status::Args),
    /// Ask a running router where it would send a request and why, without sending the request. Or,
    /// with --request, what became of one that it has had.
    Explain(explain::Args),
    /// Record a running router's traffic as a trace for `simulate` and `bench`. A trace holds no
    /// prompts, and ends at a million requests or 500 MiB.
    Record(record::Args),
    /// Stop sending new requests to a replica. Its requests in flight continue.
    Drain(drain::Args),
    /// Send requests to a drained replica again.
    Resume(drain::Target),
    /// Show what routing and conversation admission gain, on simulated replicas. It needs no GPU.
    Demo(demo::Args),
    /// Send a trace or a generated workload to any OpenAI-style server, and report its latency.
    Bench(warmpath_loadgen::cli::Args),
    /// Measure a real engine, and write the profile with which `simulate` and `fleet` imitate it.
    Calibrate(calibrate::Args),
    /// Predict how a configuration and a fleet size would serve a workload, on virtual time, or
    /// find the fewest replicas that meet a latency target.
    #[command(arg = profile::flag())]
    Simulate(simulate::Args),
    /// Run simulated vLLM replicas until Ctrl-C, and print their URLs, one on each line.
    #[command(arg = profile::flag())]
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

fn parse() -> Result<Command> {
    let given = command().try_get_matches().map_err(usage_error)?;
    let added = given.subcommand().map(|(_, flags)| profile::flags(flags));
    let added = added.transpose()?.into_iter().flatten().map(Into::into);
    Command::try_parse_from(std::env::args_os().chain(added)).map_err(usage_error)
}

/// Reports a bad value in one line, like a bad setting. Other mistakes get clap's usage text.
fn usage_error(error: clap::Error) -> anyhow::Error {
    if error.kind() != ErrorKind::ValueValidation {
        error.exit();
    }
    let message = error.to_string();
    let cause = message.lines().next().unwrap_or_default();
    anyhow!("{}", cause.trim_start_matches("error: "))
}

pub async fn run(module: &'static [u8]) -> Result<()> {
    match parse()? {
        Command::Up(args) => up::run(args, module).await,
        Command::Shim(args) => shim::run(args).await,
        Command::Picker(args) => picker::run(args).await,
        Command::EnvoyConfig(args) => envoy_config::run(args),
        Command::Wasm { out } => {
            std::fs::write(&out, module).with_context(|| format!("cannot write {}", out.display()))
        }
        Command::Check(args) => check::run(&args),
        Command::Key(args) => key::run(&args),
        Command::Status(args) => status::run(&args).await,
        Command::Explain(args) => explain::run(args).await,
        Command::Record(args) => record::run(&args).await,
        Command::Drain(args) => drain::drain(&args).await,
        Command::Resume(target) => drain::resume(&target).await,
        Command::Demo(args) => demo::run(args, module).await,
        Command::Bench(args) => warmpath_loadgen::cli::run(args).await,
        Command::Calibrate(args) => calibrate::run(args).await,
        Command::Simulate(args) => simulate::run(&args),
        Command::Fleet(args) => warmpath_fleet::cli::run(args).await,
        Command::Schema => terminal::print_json(&warmpath_core::config::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "warmpath", &mut script);
            terminal::print(&script)
        }
    }
}
