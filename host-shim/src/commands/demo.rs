//! `warmpath demo`

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::cli::check_answered;
use warmpath_loadgen::{
    ClosedLoop, Conversations, Length, ReplayOptions, Report, Shape, Table, Workload, replay,
    replay_users,
};

use super::flags::{AdminArgs, DEFAULT_LISTEN, DocumentArgs, ServingArgs};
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

/// About twice the users whose conversations fit in the caches of these replicas.
const AGENT_USERS: usize = 48;
const AGENT_REPLICAS: usize = 2;
const AGENT_DURATION: Duration = Duration::from_secs(1600);
const AGENT_TIME_SCALE: f64 = 50.0;
/// The default of `conversation_timeout`, which the proxy would count in real time.
const CONVERSATION_TIMEOUT: Duration = Duration::from_secs(480);

#[derive(clap::Args)]
pub struct Args {
    /// Instead of comparing, keep Warmpath running in front of the simulated replicas, so that you
    /// can try it with curl.
    #[arg(long)]
    serve: bool,
    /// Run only this comparison [default: both]
    #[arg(long, value_name = "NAME", conflicts_with = "serve")]
    only: Option<Comparison>,
    /// With --serve, the address that clients send their requests to.
    #[arg(long, value_name = "HOST:PORT", requires = "serve", default_value = DEFAULT_LISTEN, value_parser = net::parse_address)]
    listen: SocketAddr,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Comparison {
    /// Warmpath's choice of replicas against round robin
    Routing,
    /// More coding agents than the caches can hold, without conversation admission and with it
    Admission,
}

pub async fn run(args: Args, module: &'static [u8]) -> Result<()> {
    let mut signals = StopSignals::new()?;
    if args.serve {
        return serve(args, signals, module).await;
    }
    tokio::select! {
        compared = compare(args.only, module) => compared,
        () = signals.next() => Ok(()),
    }
}

async fn compare(only: Option<Comparison>, module: &'static [u8]) -> Result<()> {
    if only != Some(Comparison::Admission) {
        compare_routing(module).await?;
    }
    if only != Some(Comparison::Routing) {
        compare_admission(module).await?;
    }
    Ok(())
}

async fn compare_routing(module: &'static [u8]) -> Result<()> {
    let length = Length::Requests(REQUESTS);
    let workload = Workload::generate(Shape::Agents, REQUESTS_PER_SECOND, length, 1)?;
    println!(
        "{REQUESTS} agent requests through a real Envoy to {REPLICAS} simulated vLLM replicas."
    );
    println!(
        "The fleet runs {TIME_SCALE} times faster than real time, and times are on its clock.\n"
    );
    let round_robin = measure_routing(&workload, "round-robin", module).await?;
    let warmpath = measure_routing(&workload, "eta", module).await?;
    let table = Table::new([("Round robin", &round_robin), ("Warmpath", &warmpath)]);
    println!("\n{table}");
    let failed = round_robin.failed() + warmpath.failed();
    ensure!(failed == 0, "some requests failed");
    Ok(())
}

async fn measure_routing(
    workload: &Workload,
    policy: &str,
    module: &'static [u8],
) -> Result<Report> {
    eprintln!("Routing by {policy}");
    let fleet = Fleet::start(REPLICAS, replica(TIME_SCALE)).await?;
    let document = json!({"replicas": fleet.urls(), "policy": policy});
    let (proxy, options) = start_proxy(document, TIME_SCALE, module).await?;
    let report = replay(workload, &options).await?;
    proxy.envoy.stop().await;
    Ok(report)
}

async fn compare_admission(module: &'static [u8]) -> Result<()> {
    let users = ClosedLoop::new(Conversations::coding_agents(1), AGENT_USERS, AGENT_DURATION);
    println!(
        "{AGENT_USERS} coding agents, each resending about 100,000 tokens a turn, to {AGENT_REPLICAS} simulated replicas \
         whose caches cannot hold them all.\n\
         The fleet runs {AGENT_TIME_SCALE} times faster than real time, and times are on its clock.\n"
    );
    let without = measure_admission(&users, false, module).await?;
    let with = measure_admission(&users, true, module).await?;
    let table = Table::new([("Routing alone", &without), ("With admission", &with)]);
    println!("\n{table}");
    println!(
        "With admission, the same fleet answers {:.1} times the turns. The price is that some turns wait for minutes.",
        with.requests_per_second / without.requests_per_second
    );
    check_answered(&with)
}

async fn measure_admission(
    users: &ClosedLoop,
    admits: bool,
    module: &'static [u8],
) -> Result<Report> {
    eprintln!("Routing with conversation_admission: {admits}");
    let mut replica = replica(AGENT_TIME_SCALE);
    replica.engine.max_model_len = users.context;
    let fleet = Fleet::start(AGENT_REPLICAS, replica).await?;
    let timeout = CONVERSATION_TIMEOUT.div_f64(AGENT_TIME_SCALE);
    let document = json!({
        "replicas": fleet.urls(),
        "conversation_admission": admits,
        "conversation_timeout": format!("{}ms", timeout.as_millis()),
    });
    let (proxy, options) = start_proxy(document, AGENT_TIME_SCALE, module).await?;
    let turns = replay_users(users, &options, &[]).await?;
    proxy.envoy.stop().await;
    Ok(users.report(&turns, AGENT_TIME_SCALE))
}

fn replica(time_scale: f64) -> ReplicaConfig {
    let mut replica = ReplicaConfig::default();
    (replica.time_scale, replica.engine.stream_interval) = (time_scale, TOKENS_PER_CHUNK);
    replica
}

/// Starts a proxy on free ports, and returns it with the options of a replay against it.
async fn start_proxy(
    document: Value,
    time_scale: f64,
    module: &'static [u8],
) -> Result<(Proxy, ReplayOptions)> {
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let admin = net::listen(any_port, "--admin")?;
    let proxy = Proxy::start(document, launch(any_port, admin, module)).await?;
    let mut options = ReplayOptions::new(format!("http://{}", proxy.listen));
    (options.time_scale, options.progress) = (time_scale, true);
    Ok((proxy, options))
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
    let serving = ServingArgs {
        workers: None,
        drain_timeout: Duration::from_secs(10),
    };
    up::serve(proxy, &no_flags, no_files, signals, &serving).await
}

fn launch(listen: SocketAddr, admin: TcpListener, module: &'static [u8]) -> Launch {
    Launch {
        listen,
        admin,
        workers: WORKERS,
        locality: Locality::default(),
        access_log: None,
        has_batch_api: false,
        module,
    }
}
