//! `warmpath demo`

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::net::TcpListener;
use warmpath_fleet::engine::EngineConfig;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{Length, ReplayOptions, Report, Shape, Table, Workload, replay};

use super::{AdminArgs, DEFAULT_LISTEN, DocumentArgs, StopSignals, up};
use crate::proxy::{Launch, Proxy};
use crate::shim::Locality;
use crate::system::files::Watch;
use crate::system::net;

const REPLICAS: usize = 8;
const WORKERS: u32 = 2;
const REQUESTS: usize = 800;
const REQUESTS_PER_SECOND: f64 = 10.0;
const TIME_SCALE: f64 = 8.0;
/// Fewer chunks leave a laptop's cores to the proxy.
const TOKENS_PER_CHUNK: NonZeroU32 = NonZeroU32::new(16).unwrap();

#[derive(clap::Args)]
pub struct Args {
    /// Stay up in front of the fleet, to be tried with curl.
    #[arg(long)]
    serve: bool,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "HOST:PORT", requires = "serve", value_parser = net::parse_address)]
    listen: Option<SocketAddr>,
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
    let workload = Workload::generate(
        Shape::Agents,
        REQUESTS_PER_SECOND,
        Length::Requests(REQUESTS),
        1,
    )?;
    println!(
        "{REQUESTS} agent requests through a real Envoy to {REPLICAS} simulated vLLM replicas."
    );
    println!(
        "The fleet runs {TIME_SCALE} times faster than real time, and times are on its clock.\n"
    );
    let round_robin = measure(&workload, "round-robin", module).await?;
    let warmpath = measure(&workload, "eta", module).await?;
    println!(
        "\n{}",
        Table::new([("Round robin", &round_robin), ("Warmpath", &warmpath)])
    );
    ensure!(
        round_robin.failed() + warmpath.failed() == 0,
        "some requests failed"
    );
    Ok(())
}

/// Replays the workload on a fresh fleet.
async fn measure(workload: &Workload, policy: &str, module: &'static [u8]) -> Result<Report> {
    eprintln!("Routing by {policy}");
    let engine = EngineConfig {
        stream_interval: TOKENS_PER_CHUNK,
        ..EngineConfig::default()
    };
    let fleet = Fleet::start(
        REPLICAS,
        ReplicaConfig {
            time_scale: TIME_SCALE,
            engine,
            ..ReplicaConfig::default()
        },
    )
    .await?;
    let document = json!({"replicas": fleet.urls(), "policy": policy});
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let proxy = Proxy::start(
        document,
        launch(any_port, net::listen(any_port, "--admin")?, module),
    )
    .await?;
    let mut options = ReplayOptions::new(format!("http://{}", proxy.listen));
    options.time_scale = TIME_SCALE;
    options.progress = true;
    let report = replay(workload, &options).await?;
    proxy.envoy.stop().await;
    Ok(report)
}

async fn serve(args: Args, signals: StopSignals, module: &'static [u8]) -> Result<()> {
    let fleet = Fleet::start(REPLICAS, ReplicaConfig::default()).await?;
    let listen = args
        .listen
        .map_or_else(|| net::parse_address(DEFAULT_LISTEN), Ok)?;
    let proxy = Proxy::start(
        json!({"replicas": fleet.urls(), "annotations": {"response_headers": true}}),
        launch(listen, args.admin.listen()?, module),
    )
    .await?;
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
    let unwatched = (&DocumentArgs::default(), Watch::from_now(Vec::new()));
    up::serve(proxy, unwatched, signals, Duration::from_secs(10)).await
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
