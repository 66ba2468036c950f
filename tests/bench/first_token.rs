//! Each router in turn in front of a fresh simulated fleet, replaying the same requests.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Result;
use warmpath_fleet::engine::EngineConfig;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{
    Length, MOONCAKE_BLOCK_SIZE, ReplayOptions, Report, Shape, Table, Workload, replay,
};

use crate::routers::{MODEL, Router};

pub const REPLICAS: usize = 8;
/// Fewer chunks leave the cores to the routers.
const TOKENS_PER_CHUNK: NonZeroU32 = NonZeroU32::new(32).unwrap();

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: Load,
    /// Warmpath is compared with these.
    #[arg(long, value_delimiter = ',', default_value = "round-robin,sglang,vllm")]
    peers: Vec<Router>,
}

/// The requests, and their pace.
#[derive(clap::Args)]
pub struct Load {
    /// A trace in Mooncake's format, by its absolute path.
    #[arg(long, required_unless_present = "workload")]
    trace: Option<PathBuf>,
    /// Multiplies the trace's arrival rate.
    #[arg(long, default_value_t = 1.0)]
    speed: f64,
    /// A generated workload instead.
    #[arg(long, conflicts_with = "trace")]
    workload: Option<Shape>,
    /// Its requests a second.
    #[arg(long, default_value_t = 10.0)]
    rate: f64,
    /// How many requests to generate, or to take from the trace.
    #[arg(long, default_value_t = 3000)]
    requests: usize,
    /// How many times faster than real time the fleet runs.
    #[arg(long, default_value_t = 8.0)]
    pub time_scale: f64,
}

impl Load {
    pub fn workload(&self) -> Result<Workload> {
        Ok(match (&self.trace, self.workload) {
            (Some(path), _) => {
                Workload::read_trace(path, MOONCAKE_BLOCK_SIZE)?.first(self.requests)
            }
            (None, shape) => Workload::generate(
                shape.unwrap_or(Shape::Chat),
                self.rate,
                Length::Requests(self.requests),
                1,
            )?,
        })
    }

    pub fn options(&self, url: &str) -> ReplayOptions {
        let mut options = ReplayOptions::new(url);
        options.model = Some(MODEL.into());
        options.speed = self.speed;
        options.time_scale = self.time_scale;
        options
    }
}

pub async fn run(args: Args) -> Result<()> {
    let workload = args.load.workload()?;
    let ours = measure(Router::Warmpath, &workload, &args.load).await?;
    let mut peers = Vec::new();
    for peer in &args.peers {
        peers.push((peer.name(), measure(*peer, &workload, &args.load).await?));
    }
    let columns = peers.iter().map(|(name, report)| (*name, report));
    println!(
        "{}",
        Table::new(columns.chain([(Router::Warmpath.name(), &ours)]))
    );
    for (name, report) in &peers {
        if let Some((own, other)) = ours.first_token.zip(report.first_token) {
            println!(
                "Warmpath over {name}: first token mean {:.3}, median {:.3}, p99 {:.3}; throughput {:.3}",
                own.mean / other.mean,
                own.p50 / other.p50,
                own.p99 / other.p99,
                ours.requests_per_second / report.requests_per_second
            );
        }
    }
    Ok(())
}

async fn measure(router: Router, workload: &Workload, load: &Load) -> Result<Report> {
    eprintln!("{}", router.name());
    let fleet = fresh_fleet(load.time_scale).await?;
    let running = router.start(&fleet.urls(), load.time_scale).await?;
    let report = replay(workload, &load.options(&running.url)).await?;
    let received: Vec<_> = fleet
        .iter()
        .map(|replica| replica.stats().received)
        .collect();
    eprintln!("  requests by replica: {received:?}");
    if let Some(warning) = report.lateness_warning() {
        eprintln!("  {warning}");
    }
    Ok(report)
}

pub async fn fresh_fleet(time_scale: f64) -> Result<Fleet> {
    Ok(Fleet::start(REPLICAS, replica_config(time_scale)).await?)
}

pub fn replica_config(time_scale: f64) -> ReplicaConfig {
    let engine = EngineConfig {
        stream_interval: TOKENS_PER_CHUNK,
        ..EngineConfig::default()
    };
    ReplicaConfig {
        time_scale,
        engine,
        ..ReplicaConfig::default()
    }
}
