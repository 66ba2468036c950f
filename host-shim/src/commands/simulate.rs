//! `warmpath simulate`: runs a workload through Warmpath and its baselines, on virtual time.

mod plot;
mod target;

use std::collections::HashMap;
use std::fs;
use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::ArgPredicate;
use clap::{Arg, ValueEnum};
use serde_json::{Map, json};
use warmpath_core::config::{Config, PoolConfig};
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::cli::{
    Source, Traffic, check_answered, check_output_path, parse_header, publish, publish_with,
};
use warmpath_loadgen::{ClosedLoop, Report, Table, Workload};
use warmpath_sim::{Router, Run, Simulation, Sizing, Target, fleet_size};

use super::flags::DocumentArgs;

#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    mut_arg("max_model_len", with_context_for_users)
)]
pub struct Args {
    /// A configuration file, in YAML or JSON. It need not list any replicas.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The routing policy. Overrides the one in the configuration file.
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// The number of simulated replicas over all pools, up to 4,096. If the file lists fewer, their settings repeat [default: those listed, and 8 for each pool that lists none]
    #[arg(long, short = 'n', value_name = "N")]
    replicas: Option<NonZeroU16>,
    /// Find the fewest replicas with which no request fails and this figure is within the duration, such as first-token-p95=2s. A metric is first-token or end-to-end, and then -mean, -p50, -p90, -p95, -p99 or -max. Repeat the flag for more targets.
    #[arg(long = "target", value_name = "METRIC=DURATION", value_parser = target::parse, conflicts_with = "replicas")]
    targets: Vec<Target>,
    /// With --target, also draw the sizes that were tried in this SVG file.
    #[arg(long, value_name = "FILE", value_parser = plot::parse_path, requires = "targets", conflicts_with = "replicas")]
    plot: Option<PathBuf>,
    /// Each replica's relative speed. The list repeats: 1,0.5 makes every second replica half as fast.
    #[arg(
        long,
        value_name = "FACTORS",
        value_delimiter = ',',
        default_value = "1"
    )]
    replica_speed: Vec<f64>,
    /// The number of proxies, up to 64. Each request goes to a random one, and each user stays on one. They share their state if the file has `peers`.
    #[arg(long, value_name = "N", default_value_t = 1)]
    proxies: usize,
    /// The baselines to compare with. Each ignores the file and uses the whole fleet. Without a value, only Warmpath runs. With --target, the default is round-robin.
    #[arg(long, value_name = "NAMES", value_delimiter = ',', num_args = 0.., default_value = "round-robin,llm-d,pooled", default_value_if("targets", ArgPredicate::IsPresent, "round-robin"))]
    against: Vec<Baseline>,
    /// Multiply the arrival rate.
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    speed: f64,
    /// Ask for unstreamed replies. The report then has no first-token times.
    #[arg(long, conflicts_with = "users")]
    no_stream: bool,
    /// The model that requests name, which picks their pool. Several are used in turn; prompts that start alike get the same one.
    #[arg(long = "model", value_name = "NAMES", value_delimiter = ',')]
    models: Vec<String>,
    /// The path or Envoy route that requests arrive on, for pools with `routes`. Several are used in turn, as models are.
    #[arg(long = "route", value_name = "ROUTES", value_delimiter = ',')]
    routes: Vec<String>,
    /// A header for every request, such as its class. Repeat the flag for more headers.
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// Also write the reports to this file as JSON. With -, print the JSON instead of the table.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Workload")]
    source: Source,
    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineConfig,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Baseline {
    /// Warmpath with the policy round-robin
    RoundRobin,
    /// A model of the profile that llm-d recommends
    LlmD,
    /// The best case: one cache that the whole fleet shares
    Pooled,
}

impl Baseline {
    fn column(self) -> Result<Column> {
        Ok(match self {
            Self::RoundRobin => (
                "round-robin",
                "Round robin",
                Router::warmpath("policy: round-robin")?,
            ),
            Self::LlmD => ("llm-d", "llm-d, modelled", Router::LlmD),
            Self::Pooled => ("pooled", "Pooled cache", Router::Pooled),
        })
    }
}

/// A router's key in the JSON, its heading in the table, and the router.
type Column = (&'static str, &'static str, Router);

pub fn run(args: &Args) -> Result<()> {
    check_output_path("--json", args.json.as_deref())?;
    check_output_path("--plot", args.plot.as_deref())?;
    let config = args.config()?;
    let traffic = match args.source.load(args.engine.max_model_len)? {
        Traffic::Open(workload) => Traffic::Open(workload.at_speed(args.speed)?),
        users @ Traffic::Closed(_) => users,
    };
    let size = (args.replicas).map_or_else(|| fleet_size(&config), |count| count.get().into());
    let scenario = Scenario {
        args,
        traffic,
        pulls: config.pools.iter().any(PoolConfig::pulls),
    };
    let mut routers = vec![("warmpath", "Warmpath", Router::Warmpath(Box::new(config)))];
    for baseline in Baseline::value_variants() {
        if args.against.contains(baseline) {
            routers.push(baseline.column()?);
        }
    }
    match args.targets.is_empty() {
        true => scenario.compare(&routers, size),
        false => scenario.size(&routers, size),
    }
}

/// What all runs have in common.
struct Scenario<'a> {
    args: &'a Args,
    traffic: Traffic,
    /// Whether replicas pull from their peers.
    pulls: bool,
}

impl Scenario<'_> {
    fn simulate(&self, router: &Router, replicas: usize) -> Result<(Run, Report)> {
        let (args, engine) = (self.args, self.args.engine);
        let speeds = args.replica_speed.iter().cycle().take(replicas);
        let engines = speeds.map(|&speed| EngineConfig { speed, ..engine });
        let mut simulation = Simulation::new(engines.collect());
        simulation.proxies = args.proxies;
        simulation.baseline_pulls = self.pulls;
        (simulation.models, simulation.routes) = (args.models.clone(), args.routes.clone());
        let headers = |_, wanted: &str| {
            let (_, value) = args
                .headers
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.clone().into_bytes())
        };
        (simulation.stream, simulation.headers) = (!args.no_stream, &headers);
        Ok(match &self.traffic {
            Traffic::Open(workload) => {
                let run = simulation.run(router, workload)?;
                let report = run.report();
                (run, report)
            }
            Traffic::Closed(users) => {
                let run = simulation.run_users(router, users, &Workload::default())?;
                let report = run.report_users(users);
                (run, report)
            }
        })
    }

    fn compare(&self, routers: &[Column], replicas: usize) -> Result<()> {
        let (mut columns, mut by_key) = (Vec::new(), Map::new());
        for (key, heading, router) in routers {
            let (run, report) = self.simulate(router, replicas)?;
            print_notes(&run.notes);
            by_key.insert((*key).into(), json!(report));
            columns.push((*heading, report));
        }
        let table = Table::new(columns.iter().map(|(heading, report)| (*heading, report)));
        publish(&table, &by_key, self.args.json.as_deref())?;
        let (_, own) = &columns[0];
        print_errors(own);
        check_answered(own)
    }

    /// `listed` is the size of the fleet in the configuration.
    fn size(&self, routers: &[Column], listed: usize) -> Result<()> {
        let (args, targets) = (self.args, &self.args.targets);
        ensure!(
            !(args.no_stream && targets.iter().any(|it| it.metric.needs_stream())),
            "with --no-stream there are no first-token times; use a target for end-to-end"
        );
        let (mut sizings, mut by_key) = (Vec::new(), Map::new());
        for (key, heading, router) in routers {
            let mut notes = HashMap::new();
            let sizing = Sizing::search(targets, listed, |replicas| {
                let (run, report) = self.simulate(router, replicas)?;
                notes.insert(replicas, run.notes.clone());
                anyhow::Ok((run, report))
            })?;
            print_notes(&notes[&sizing.outcome().replicas]);
            by_key.insert((*key).into(), target::to_json(&sizing));
            sizings.push((*heading, sizing));
        }
        let page = target::page(targets, &sizings);
        publish_with(|| page.print(), &by_key, args.json.as_deref())?;
        if let Some(path) = &args.plot {
            fs::write(path, plot::svg(targets, &sizings)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let (_, own) = &sizings[0];
        print_errors(&own.outcome().report);
        target::check_met(targets, own)
    }
}

fn print_notes(notes: &[String]) {
    notes.iter().for_each(|note| eprintln!("note: {note}"));
}

fn print_errors(report: &Report) {
    for (cause, failures) in &report.errors {
        eprintln!("{cause}, for example: {}", failures.example);
    }
}

/// Agents need a longer context than the default engine has.
fn with_context_for_users(flag: Arg) -> Arg {
    let context: &str = ClosedLoop::DEFAULT_CONTEXT.to_string().leak();
    flag.default_value_if("users", ArgPredicate::IsPresent, context)
        .help("The most tokens in a prompt and its output together. With --users, the default is 262144")
}

impl Args {
    fn config(&self) -> Result<Config> {
        let flags = DocumentArgs {
            config: self.config.clone(),
            policy: self.policy.clone(),
            ..DocumentArgs::default()
        };
        let mut document = flags.load()?;
        // A pool needs some source of replicas to be valid. The simulation replaces that source.
        if document["replicas"] == json!([])
            && document.get("pools").is_none()
            && document["discovery"].is_null()
        {
            document["discovery"] = json!("api");
        }
        Ok(Config::from_document(&document)?)
    }
}
