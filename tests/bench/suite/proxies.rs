//! One of the suite's workloads through one proxy, and through several that each get requests at random.
//! The three set-ups run side by side, each before a fleet of its own. `redis-server` must be on `PATH`.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::process::Command;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{ReplayOptions, Workload, replay_among};

use super::figures::Figures;
use super::scenarios::{SCENARIOS, Scenario, read_trace, warm_at};
use crate::routers::{MODEL, Options, Router, Running, free_port};

/// Keeps the set-ups' bursts apart.
const STAGGER: Duration = Duration::from_millis(137);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.key)))]
    workload: String,
    /// Requests a second.
    #[arg(long)]
    rate: f64,
    /// For `chat-trace`, by its absolute path.
    #[arg(long)]
    trace: Option<PathBuf>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(2..=16))]
    proxies: u16,
    /// How many times faster than real time the fleets run. Redis's delay and the proxies' turns grow as much.
    #[arg(long, default_value_t = 1.0)]
    time_scale: f64,
}

struct Setup {
    name: String,
    proxies: Vec<Running>,
    _fleet: Fleet,
}

pub async fn run(args: Args) -> Result<()> {
    let scenario = Scenario::named(&args.workload)?;
    let workload =
        scenario.workload(args.rate, None, read_trace(args.trace.as_deref())?.as_ref())?;
    let port = free_port()?.to_string();
    let mut redis = Command::new("redis-server");
    redis.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
    let _redis = redis
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .context("cannot run redis-server")?;

    let (many, peers) = (
        args.proxies,
        json!({"peers": {"address": format!("127.0.0.1:{port}")}}),
    );
    let setups = [
        Setup::start("One proxy".into(), 1, Value::Null, scenario, &args).await?,
        Setup::start(format!("{many} with Redis"), many, peers, scenario, &args).await?,
        Setup::start(format!("{many} alone"), many, Value::Null, scenario, &args).await?,
    ];
    let races = setups.iter().zip(0..).map(async |(setup, nth)| {
        tokio::time::sleep(STAGGER * nth).await;
        setup.race(&workload, scenario, args.time_scale).await
    });
    let figures = try_join_all(races).await?;
    for (setup, own) in setups.iter().zip(&figures) {
        let cpu = setup
            .proxies
            .iter()
            .map(Running::cpu_time)
            .sum::<Result<Duration>>()?;
        println!(
            "{own}  {}: {:.3} of the hit rate, {:.3} of the mean first token, {cpu:.1?} of CPU",
            setup.name,
            own.hit_rate / figures[0].hit_rate,
            own.first_token.mean / figures[0].first_token.mean,
        );
    }
    Ok(())
}

impl Setup {
    async fn start(
        name: String,
        count: u16,
        settings: Value,
        scenario: &Scenario,
        args: &Args,
    ) -> Result<Self> {
        let replica = |engine| ReplicaConfig {
            engine,
            time_scale: args.time_scale,
            ..ReplicaConfig::default()
        };
        let fleet = Fleet::start_each(scenario.engines().into_iter().map(replica)).await?;
        let (urls, options) = (
            fleet.urls(),
            Options {
                settings,
                ..Options::default()
            },
        );
        let proxies = (0..count)
            .map(|_| Router::Warmpath.start_with(options.clone(), &urls, args.time_scale));
        Ok(Self {
            name,
            proxies: try_join_all(proxies).await?,
            _fleet: fleet,
        })
    }

    async fn race(
        &self,
        workload: &Workload,
        scenario: &Scenario,
        time_scale: f64,
    ) -> Result<Figures> {
        let urls = Vec::from_iter(self.proxies.iter().map(|proxy| proxy.url.clone()));
        let mut options = ReplayOptions::new(&urls[0]);
        (options.model, options.stream, options.time_scale) =
            (Some(MODEL.into()), scenario.stream, time_scale);
        let samples = replay_among(workload, &options, &urls[1..]).await?;
        Ok(Figures::of(&samples, warm_at(workload)))
    }
}
