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
//! | `batch` | Runs batch jobs beside the shim, and serves their API |
//! | `envoy` | Finds, configures, checks and runs Envoy |
//! | `proxy` | Runs Envoy and the shim together |
//! | `picker` | Runs the core's workers beside the shim, as a gateway's endpoint picker |
//! | `commands` | The command line |

mod batch;
mod commands;
mod discovery;
mod engine;
mod envoy;
pub mod events;
mod gates;
mod peers;
mod picker;
mod preflight;
mod proxy;
mod shim;
mod system;
mod telemetry;

use std::io::IsTerminal;
use std::process::ExitCode;

pub use self::commands::profile::read_engine as read_profile;
pub use self::commands::{command, default_workers};
pub use self::envoy::locate as locate_envoy;

/// Runs the command line, with `module` as the filter.
#[tokio::main]
pub async fn run(module: &'static [u8]) -> ExitCode {
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    system::net::raise_descriptor_limit();
    match commands::run(module).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}
