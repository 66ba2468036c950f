//! Every router on every workload, from light load to overload.
//!
//! A *heat* is one workload at one rate. The first of a workload overloads every router, which shows
//! what the best peer sustains. The others are fractions of that.

mod figures;
mod heat;
mod plots;
mod scenarios;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use warmpath_loadgen::{MOONCAKE_BLOCK_SIZE, Workload};

use self::heat::{Contestant, Heat};
use self::scenarios::{SCENARIOS, Scenario};
use crate::routers::SCRATCH;

/// The share of the best peer's sustained throughput that counts as near saturation.
const NEAR_SATURATION: f64 = 0.9;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Shares of the best peer's sustained throughput, beside overload and near saturation.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "0.3,0.6,0.75,1.05")]
    loads: Vec<f64>,
    /// How often the heat near saturation is run.
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// Keep the heats that the directory has, and run only those that it lacks.
    #[arg(long)]
    resume: bool,
    /// The directory for the results, tables and plots, by its absolute path [default: target/tmp/suite]
    #[arg(long)]
    out: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct TuneArgs {
    #[command(flatten)]
    choice: Choice,
    /// The rate, as a share of the workload's overload.
    #[arg(long, default_value_t = 0.7)]
    load: f64,
}

#[derive(clap::Args)]
struct Choice {
    /// Mooncake's conversation trace, by its absolute path. Without it, that workload is left out.
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Only these workloads.
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.key)))]
    workloads: Vec<String>,
    /// How much work a second the machine is given. Raise it with more than two cores.
    #[arg(long, default_value_t = 900.0)]
    pace: f64,
}

impl Choice {
    fn trace(&self) -> Result<Option<Workload>> {
        let read = |path: &PathBuf| Workload::read_trace(path, MOONCAKE_BLOCK_SIZE);
        Ok(self.trace.as_ref().map(read).transpose()?)
    }

    fn scenarios(&self) -> impl Iterator<Item = &'static Scenario> {
        SCENARIOS
            .iter()
            .filter(|scenario| match self.workloads.is_empty() {
                true => scenario.shape.is_some() || self.trace.is_some(),
                false => self.workloads.iter().any(|key| key == scenario.key),
            })
    }
}

pub async fn run(args: Args) -> Result<()> {
    let out = args.out.unwrap_or_else(|| Path::new(SCRATCH).join("suite"));
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let trace = args.choice.trace()?;
    let path = |scenario: &Scenario| out.join(scenario.key).with_extension("json");
    let stored = |scenario| -> Result<Vec<Heat>> {
        match fs::read(path(scenario)) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .with_context(|| format!("cannot read {}", path(scenario).display())),
            Err(_) => Ok(Vec::new()),
        }
    };
    for scenario in args.choice.scenarios() {
        let mut heats = if args.resume {
            stored(scenario)?
        } else {
            Vec::new()
        };
        let near = std::iter::repeat_n(NEAR_SATURATION, args.repeats);
        let mut loads = Vec::from_iter(near.chain(args.loads.iter().copied()).map(Some));
        loads.insert(0, None);
        for (index, &load) in loads.iter().enumerate() {
            let wanted = loads[..=index]
                .iter()
                .filter(|other| **other == load)
                .count();
            if heats.iter().filter(|heat| heat.load == load).count() >= wanted {
                continue;
            }
            let rate = load.map_or(scenario.overload, |load| {
                load * heats[0].best(|figures| -figures.sustained).1.sustained
            });
            let workload = scenario.workload(rate, trace.as_ref())?;
            let heat = Heat::run(
                scenario,
                &Contestant::all(scenario),
                &workload,
                rate,
                args.choice.pace,
            )
            .await?;
            heats.push(Heat { load, ..heat });
            fs::write(path(scenario), serde_json::to_string(&heats)?)?;
        }
    }

    let mut results = Vec::new();
    for scenario in &SCENARIOS {
        results.extend(Some((scenario, stored(scenario)?)).filter(|(_, heats)| !heats.is_empty()));
    }
    let tables = tables::write(&results)?;
    print!("{tables}");
    fs::write(out.join("results.md"), tables)?;
    plots::draw(&results, &out.join("first-token.svg"))?;
    eprintln!("Written to {}", out.display());
    Ok(())
}

/// Runs each peer at several settings, to choose those in [`SCENARIOS`].
pub async fn tune(args: TuneArgs) -> Result<()> {
    let trace = args.choice.trace()?;
    for scenario in args.choice.scenarios() {
        let rate = args.load * scenario.overload;
        let workload = scenario.workload(rate, trace.as_ref())?;
        Heat::run(
            scenario,
            &Contestant::trials(),
            &workload,
            rate,
            args.choice.pace,
        )
        .await?;
    }
    Ok(())
}
