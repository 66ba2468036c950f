//! Every router on every workload, from light load to overload.
//!
//! A workload's first heat overloads the routers, which shows what the best peer sustains. The
//! second has every peer at every setting near saturation. The best of those run the rest.

mod field;
mod figures;
mod heat;
pub mod lane;
mod plots;
pub mod proxies;
pub mod race;
mod scenarios;
pub mod single;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use self::heat::{Heat, Plan};
use self::scenarios::{NEAR_SATURATION, SCENARIOS, Scenario};
use crate::routers::SCRATCH;

#[derive(clap::Args)]
pub struct Args {
    /// Mooncake's conversation trace, by its absolute path. Without it, that workload is left out.
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Run only these. The tables also show the others' last results in the same directory.
    #[arg(long, value_delimiter = ',', num_args = 0.., value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.key)))]
    workloads: Option<Vec<String>>,
    /// Shares of the best peer's sustained throughput, beside overload and near saturation.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "0.3,0.6,0.75,1.05")]
    loads: Vec<f64>,
    /// How often the heat near saturation is run.
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// How many of the best peers near saturation run the other heats. With 12, all do.
    #[arg(long, default_value_t = 2)]
    finalists: usize,
    /// The directory for the results, by its absolute path [default: target/tmp/suite]
    #[arg(long)]
    out: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<()> {
    let out = args
        .out
        .clone()
        .unwrap_or_else(|| Path::new(SCRATCH).join("suite"));
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    field::everyone()
        .iter()
        .try_for_each(|peer| peer.router.install())?;
    let mut results = Vec::new();
    for scenario in &SCENARIOS {
        let path = out.join(scenario.key).with_extension("json");
        if args.includes(scenario) {
            fs::write(&path, serde_json::to_string(&args.heats(scenario).await?)?)?;
        }
        if let Ok(stored) = fs::read(&path) {
            results.push((
                scenario,
                serde_json::from_slice(&stored)
                    .with_context(|| format!("cannot read {}", path.display()))?,
            ));
        }
    }
    let tables = tables::write(&results)?;
    print!("{tables}");
    fs::write(out.join("README.md"), tables)?;
    plots::draw(&results, &out.join("first-token.svg"))?;
    eprintln!("Written to {}", out.display());
    Ok(())
}

impl Args {
    fn includes(&self, scenario: &Scenario) -> bool {
        match &self.workloads {
            Some(keys) => keys.iter().any(|key| key == scenario.key),
            None => scenario.shape.is_some() || self.trace.is_some(),
        }
    }

    async fn heats(&self, scenario: &Scenario) -> Result<Vec<Heat>> {
        let run = async |plans: &[Plan]| heat::run(scenario, plans, self.trace.as_deref()).await;
        let mut heats = run(&[Plan {
            load: None,
            rate: scenario.overload,
            peers: field::calibrators(),
        }])
        .await?;
        let sustained = heats[0].best(|figures| -figures.sustained).1.sustained;
        let plan = |load, peers| Plan {
            load: Some(load),
            rate: load * sustained,
            peers,
        };
        heats.extend(run(&[plan(NEAR_SATURATION, field::everyone())]).await?);

        let finalists = field::finalists(&heats[1], self.finalists);
        let loads = std::iter::repeat_n(&NEAR_SATURATION, self.repeats.saturating_sub(1))
            .chain(&self.loads);
        heats.extend(
            run(&Vec::from_iter(
                loads.map(|load| plan(*load, finalists.clone())),
            ))
            .await?,
        );
        Ok(heats)
    }
}
