//! Batch work on spare capacity, beside the highest fixed concurrency limit that keeps the same bound.

use std::time::Duration;

use anyhow::Result;
use warmpath_core::config::BatchSlowdown;
use warmpath_fleet::engine::{EngineConfig, Preset};
use warmpath_loadgen::Shape::{Agents, Chat, HotPrefix, LongDecodes, NoSharing, SystemPrompts};
use warmpath_loadgen::{Length, Shape, Workload};
use warmpath_sim::{BatchTrial, Router, Simulation};

const LENGTH: Duration = Duration::from_secs(900);
/// More than any fleet here answers.
const LINES: usize = 30_000;

#[derive(Clone, Copy, Debug)]
enum Engines {
    Default,
    /// Every second one is half as fast.
    Mixed,
    H200,
}

/// The replicas, the interactive traffic with its requests a second, and the batch's lines.
const CASES: [(usize, Engines, Shape, f64, Shape); 14] = [
    (8, Engines::Default, NoSharing, 8.0, NoSharing),
    (8, Engines::Default, NoSharing, 16.0, NoSharing),
    (8, Engines::Default, NoSharing, 24.0, NoSharing),
    (8, Engines::Default, Chat, 8.0, NoSharing),
    (8, Engines::Default, Chat, 16.0, LongDecodes),
    (8, Engines::Default, Agents, 8.0, NoSharing),
    (8, Engines::Default, SystemPrompts, 16.0, NoSharing),
    (8, Engines::Default, LongDecodes, 4.0, SystemPrompts),
    (8, Engines::Default, HotPrefix, 40.0, NoSharing),
    (8, Engines::Mixed, Agents, 8.0, NoSharing),
    (4, Engines::H200, Agents, 12.0, NoSharing),
    (2, Engines::Default, Chat, 1.0, NoSharing),
    (2, Engines::Default, Agents, 2.0, NoSharing),
    (1, Engines::Default, Chat, 1.0, NoSharing),
];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 100)]
    seed: u64,
}

pub fn run(Args { seed }: &Args) -> Result<()> {
    println!(
        "| Replicas | Interactive | Batch | First token | Each token | Lines a second | Best limit | Its lines | Ratio |\n\
         |---|---|---|--:|--:|--:|--:|--:|--:|"
    );
    let router = Router::warmpath("")?;
    for (replicas, kind, shape, rate, lines) in CASES {
        let engines = (0..replicas).map(|index| engine(kind, index));
        let trial = BatchTrial {
            simulation: &Simulation::new(engines.collect()),
            router: &router,
            interactive: &Workload::generate(shape, rate, Length::Duration(LENGTH), *seed)?,
            lines: &Workload::generate(lines, 1.0, Length::Requests(LINES), seed + 1)?,
        };
        let (alone, own) = (trial.with_limit(0)?, trial.on_spare_capacity()?);
        let (first_token, per_token) = own.slowdown(&alone);
        let (limit, best) = trial.best_limit(BatchSlowdown::default(), &alone)?;
        println!(
            "| {replicas} {kind:?} | {shape:?}, {rate}/s | {lines:?} | {:+.0}% | {:+.0}% | {:.2} | {limit} | {:.2} | {:.2} |",
            100.0 * first_token,
            100.0 * per_token,
            own.lines_per_second,
            best.lines_per_second,
            own.lines_per_second / best.lines_per_second
        );
    }
    Ok(())
}

fn engine(kind: Engines, index: usize) -> EngineConfig {
    let mut engine = match kind {
        Engines::H200 => EngineConfig::preset(Preset::H200),
        _ => EngineConfig::default(),
    };
    if matches!(kind, Engines::Mixed) && index % 2 == 1 {
        engine.speed = 0.5;
    }
    // Both only make the run shorter.
    engine.stream_interval = u32::MAX.try_into().expect("it is not zero");
    engine.block_size = 64.try_into().expect("it is not zero");
    engine
}
