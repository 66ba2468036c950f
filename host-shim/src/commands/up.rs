//! `warmpath up`

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::flags::{AdminArgs, DEFAULT_LISTEN, DocumentArgs};
use crate::proxy::{Launch, Proxy};
use crate::shim::Locality;
use crate::system::files::Watch;
use crate::system::net;
use crate::system::signals::StopSignals;

/// One worker handles thousands of requests a second, and each one needs its own wasm VM. Fewer,
/// busier workers also keep their CPU caches warm, and so spend less on each request.
const MAX_DEFAULT_WORKERS: u32 = 4;
/// How often the configuration files are checked for changes.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentArgs,
    /// The address that clients send their requests to. Port 0 picks a free port, which the log
    /// names.
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    #[command(flatten)]
    admin: AdminArgs,
    #[command(flatten)]
    locality: Locality,
    /// The number of Envoy's worker threads, from 1 to 256 [default: one for every two cores, up to
    /// 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    workers: Option<u32>,
    /// After SIGTERM or Ctrl-C, how long to wait for the requests in flight. A second signal stops
    /// at once.
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
}

/// How many threads `warmpath up` gives Envoy on this machine.
pub fn default_workers() -> u32 {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    (cores / 2).clamp(1, MAX_DEFAULT_WORKERS)
}

pub async fn run(args: Args, module: &'static [u8]) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let workers = args.workers.unwrap_or_else(default_workers);
    let watch = Watch::from_now(args.document.files());
    let document = args.document.load()?;
    let launch = Launch {
        listen: args.listen,
        admin: args.admin.listen()?,
        workers,
        locality: args.locality,
        access_log: args.document.access_log.clone(),
        module,
    };
    let proxy = tokio::select! {
        proxy = Proxy::start(document, launch) => proxy?,
        () = signals.next() => return Ok(()),
    };
    let (listen, admin) = (proxy.listen, proxy.admin);
    tracing::info!("listening on http://{listen}; admin on http://{admin}");
    serve(proxy, &args.document, watch, signals, args.drain_timeout).await
}

/// Runs until a signal, then drains. A second signal stops at once.
pub(super) async fn serve(
    mut proxy: Proxy,
    document: &DocumentArgs,
    mut watch: Watch,
    mut signals: StopSignals,
    drain_timeout: Duration,
) -> Result<()> {
    loop {
        tokio::select! {
            cause = proxy.envoy.exited() => return Err(cause),
            () = signals.next() => break,
            () = sleep(WATCH_INTERVAL) => {
                if let Err(error) = apply_changes(&mut proxy, document, &mut watch) {
                    proxy.shim.set_config_problem(Some(format!("{error:#}")));
                }
            }
        }
    }
    tracing::info!("draining; signal again to stop at once");
    proxy.shim.set_in_service(false);
    tokio::select! {
        () = proxy.envoy.drain() => {}
        () = sleep(drain_timeout) => tracing::warn!("cutting off the requests that outlasted --drain-timeout"),
        () = signals.next() => {}
    }
    proxy.envoy.stop().await;
    Ok(())
}

fn apply_changes(proxy: &mut Proxy, document: &DocumentArgs, watch: &mut Watch) -> Result<()> {
    proxy.follow_live_settings()?;
    let mut reload = || {
        if let Some(changed) = watch.read_if_changed(|| document.load())? {
            if proxy.reconfigure(changed?)? {
                tracing::info!("the changed configuration was sent to Envoy");
            }
            proxy.shim.set_config_problem(None);
        }
        anyhow::Ok(())
    };
    reload().context("the last good configuration stays in use")
}
