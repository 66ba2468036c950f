//! `warmpath simulate`

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Map, json};
use warmpath_core::config::Config;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::Table;
use warmpath_loadgen::cli::{Source, check_json_path, parse_header, publish};
use warmpath_sim::{Router, Simulation};

use super::DocumentArgs;

const DEFAULT_REPLICAS: usize = 8;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A Warmpath document, in YAML or JSON. It needs no replicas.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A policy, in place of the document's.
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// The size of the fleet [default: the document's replicas, or 8]
    #[arg(long, short = 'n', value_name = "N")]
    replicas: Option<NonZeroU16>,
    /// Each replica's speed, repeating: 1,0.5 makes every second one half as fast.
    #[arg(
        long,
        value_name = "FACTORS",
        value_delimiter = ',',
        default_value = "1"
    )]
    replica_speed: Vec<f64>,
    /// How many proxies take the requests, each at random. With `peers` in the document they hear of each other.
    #[arg(long, value_name = "N", default_value_t = 1)]
    proxies: usize,
    /// What else runs the same requests. Without a value, nothing does.
    #[arg(long, value_name = "NAMES", value_delimiter = ',', num_args = 0.., default_value = "round-robin,llm-d,pooled")]
    against: Vec<Baseline>,
    /// Multiply the arrival rate.
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    speed: f64,
    /// Ask for whole replies, which give no first-token time.
    #[arg(long)]
    no_stream: bool,
    /// A header for every request, such as a class. Repeat it for each.
    #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// Also write the reports as JSON; with -, print that in place of the table.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Workload")]
    source: Source,
    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineConfig,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Baseline {
    /// Each replica in turn
    RoundRobin,
    /// A model of llm-d's default scoring
    LlmD,
    /// The limit: one cache for the whole fleet
    Pooled,
}

pub fn run(args: Args) -> Result<()> {
    check_json_path(args.json.as_deref())?;
    let (config, written_replicas) = args.config()?;
    let workload = args.source.load()?.at_speed(args.speed)?;
    let engine = args.engine;
    let count = args
        .replicas
        .map(|count| count.get().into())
        .or(written_replicas)
        .unwrap_or(DEFAULT_REPLICAS);
    let speeds = args.replica_speed.iter().cycle().take(count);
    let mut simulation = Simulation::new(
        speeds
            .map(|&speed| EngineConfig { speed, ..engine })
            .collect(),
    );
    simulation.proxies = args.proxies;
    let headers = |_, wanted: &str| {
        let (_, value) = args
            .headers
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
        Some(value.clone().into_bytes())
    };
    (simulation.stream, simulation.headers) = (!args.no_stream, &headers);

    let routers = [
        (
            None,
            "warmpath",
            "Warmpath",
            Router::Warmpath(Box::new(config)),
        ),
        (
            Some(Baseline::RoundRobin),
            "round-robin",
            "Round robin",
            Router::warmpath("policy: round-robin")?,
        ),
        (
            Some(Baseline::LlmD),
            "llm-d",
            "llm-d, modelled",
            Router::LlmD,
        ),
        (
            Some(Baseline::Pooled),
            "pooled",
            "Pooled cache",
            Router::Pooled,
        ),
    ];
    let (mut columns, mut by_key) = (Vec::new(), Map::new());
    for (baseline, key, heading, router) in routers {
        if baseline.is_none_or(|baseline| args.against.contains(&baseline)) {
            let report = simulation.run(&router, &workload)?.report();
            by_key.insert(key.into(), json!(report));
            columns.push((heading, report));
        }
    }
    let table = Table::new(columns.iter().map(|(heading, report)| (*heading, report)));
    publish(&table, &by_key, args.json.as_deref())?;
    let (_, own) = &columns[0];
    for (cause, failures) in &own.errors {
        eprintln!("{cause}, for example: {}", failures.example);
    }
    ensure!(own.failed() < own.requests, "every request failed");
    Ok(())
}

impl Args {
    /// The document, and the number of its replicas if it lists any.
    fn config(&self) -> Result<(Config, Option<usize>)> {
        let flags = DocumentArgs {
            config: self.config.clone(),
            policy: self.policy.clone(),
            ..DocumentArgs::default()
        };
        let mut document = flags.load()?;
        if document["replicas"] == json!([]) && document.get("pools").is_none() {
            document["replicas"] = json!(["http://simulated"]);
            return Ok((Config::from_document(&document)?, None));
        }
        let config = Config::from_document(&document)?;
        let written = config.pools.first().map(|pool| pool.replicas.len());
        Ok((config, written.filter(|count| *count > 0)))
    }
}
