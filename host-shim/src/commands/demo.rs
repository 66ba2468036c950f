//! `warmpath demo`

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::net::TcpListener;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{Length, ReplayOptions, Report, Shape, Table, Workload, replay};

use super::flags::{AdminArgs, DEFAULT_LISTEN, DocumentArgs};
use super::up;
use crate::proxy::{Launch, Proxy};
use crate::shim::Locality;
use crate::system::files::Watch;
use crate::system::net;
use crate::system::signals::StopSignals;

const REPLICAS: usize = 8;
const WORKERS: u32 = 2;
const REQUESTS: usize = 800;
const REQUESTS_PER_SECOND: f64 = 10.0;
const TIME_SCALE: f64 = 8.0;
/// Fewer chunks leave a laptop's cores to the proxy.
const TOKENS_PER_CHUNK: NonZeroU32 = NonZeroU32::new(16).unwrap();

#[derive(clap::Args)]
pub struct Args {
    /// Instead of comparing, keep Warmpath running in front of the simulated replicas, so that you
    /// can try it with curl.
    #[arg(long)]
    serve: bool,
    /// With --serve, the address that clients send their requests to.
    #[arg(long, value_name = "HOST:PORT", requires = "serve", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    #[command(flatten)]
    admin: AdminArgs,
}

pub async fn run(args: Args, module: &'static [u8]) -> Result<()> {
    let mut signals = StopSignals::new()?;
    if args.serve {
        return serve(args, signals, module).await;
    }
    tokio::select! {
        compared = compare(module) => compared,
        () = signals.next() => Ok(()),
    }
}

async fn compare(module: &'static [u8]) -> Result<()> {
    let length = Length::Requests(REQUESTS);
    let workload = Workload::generate(Shape::Agents, REQUESTS_PER_SECOND, length, 1)?;
    println!(
        "{REQUESTS} agent requests through a real Envoy to {REPLICAS} simulated vLLM replicas."
    );
    println!(
        "The fleet runs {TIME_SCALE} times faster than real time, and times are on its clock.\n"
    );
    let round_robin = measure(&workload, "round-robin", module).await?;
    let warmpath = measure(&workload, "eta", module).await?;
    let table = Table::new([("Round robin", &round_robin), ("Warmpath", &warmpath)]);
    println!("\n{table}");
    let failed = round_robin.failed() + warmpath.failed();
    ensure!(failed == 0, "some requests failed");
    Ok(())
}

/// Replays the workload on a fresh fleet.
async fn measure(workload: &Workload, policy: &str, module: &'static [u8]) -> Result<Report> {
    eprintln!("Routing by {policy}");
    let mut replica = ReplicaConfig::default();
    (replica.time_scale, replica.engine.stream_interval) = (TIME_SCALE, TOKENS_PER_CHUNK);
    let fleet = Fleet::start(REPLICAS, replica).await?;
    let document = json!({"replicas": fleet.urls(), "policy": policy});
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let admin = net::listen(any_port, "--admin")?;
    let proxy = Proxy::start(document, launch(any_port, admin, module)).await?;
    let mut options = ReplayOptions::new(format!("http://{}", proxy.listen));
    options.time_scale = TIME_SCALE;
    options.progress = true;
    let report = replay(workload, &options).await?;
    proxy.envoy.stop().await;
    Ok(report)
}

async fn serve(args: Args, signals: StopSignals, module: &'static [u8]) -> Result<()> {
    let fleet = Fleet::start(REPLICAS, ReplicaConfig::default()).await?;
    let document = json!({"replicas": fleet.urls(), "annotations": {"response_headers": true}});
    let proxy = Proxy::start(document, launch(args.listen, args.admin.listen()?, module)).await?;
    let Proxy { listen, admin, .. } = &proxy;
    println!(
        r#"Warmpath is in front of {REPLICAS} simulated replicas. Ctrl-C stops it.

The live page is at http://{admin}/. To give it something to show:

  curl -i http://{listen}/v1/chat/completions -H 'content-type: application/json' \
    -d '{{"model": "sim", "messages": [{{"role": "user", "content": "Hello"}}]}}'
  warmpath bench --url http://{listen} --workload agents --rate 6 --requests 2000
  warmpath status --admin {admin}
"#
    );
    let (no_flags, no_files) = (DocumentArgs::default(), Watch::default());
    up::serve(proxy, &no_flags, no_files, signals, Duration::from_secs(10)).await
}

fn launch(listen: SocketAddr, admin: TcpListener, module: &'static [u8]) -> Launch {
    Launch {
        listen,
        admin,
        workers: WORKERS,
        locality: Locality::default(),
        access_log: None,
        module,
    }
}
