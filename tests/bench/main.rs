//! Warmpath beside its peers, on the same fleet and the same requests, in one run.
//!
//! `docs/benchmarks.md` has the method and the figures.

mod agents;
mod batch;
mod burst;
mod bypass;
mod cpu;
mod events;
mod first_token;
mod flood;
mod grants;
mod instant;
mod interfaces;
mod membership;
mod memory;
mod micro;
mod routers;
mod spare;
mod suite;
mod waiters;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// Passed by `cargo bench`.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Every router on every workload, from light load to overload, with tables and plots.
    Suite(suite::Args),
    /// One of the suite's workloads at one rate, beside the peers that you name.
    Heat(suite::single::Args),
    /// One router's part in the suite, which starts these itself.
    #[command(hide = true)]
    Lane { orders: String },
    /// Time to the first token, for one workload at one rate.
    FirstToken(first_token::Args),
    /// Coding agents in a closed loop, from a fleet's knee to far beyond it.
    Agents(Box<agents::Args>),
    /// Three proxies before one fleet, with and without Redis, beside one proxy.
    Proxies(suite::proxies::Args),
    /// Every router in turn before real engines.
    Race(suite::race::Args),
    /// The router's CPU time for each request.
    Cpu(cpu::Args),
    /// The hot path piece by piece, natively and in V8.
    Micro(micro::Args),
    /// The admin API, the Batch API and `simulate`, as the fleet and the input grow.
    Interfaces,
    /// Memory over a million distinct prompts.
    Memory,
    /// Time and memory as bodies grow.
    Bodies,
    /// Small requests beside a burst of large bodies.
    Burst(burst::Args),
    /// Writes to shared data that eight workers make again.
    Retries,
    /// An interactive class beside a flood of batch traffic.
    Flood,
    /// Batch traffic on the spare capacity of a half-idle fleet.
    HalfIdle,
    /// Batch work on spare capacity beside the best fixed concurrency limit, on virtual time.
    Spare(spare::Args),
    /// A shuffled batch over shared documents, as a job and in file order through the peers.
    Batch(batch::Args),
    /// What a grant costs the scheduler as the queue grows.
    Grants,
    /// The memory that waiting requests take.
    Waiters,
    /// The delay of a change of targets, and the CPU for idle replicas.
    Membership,
    /// Belief beside cache events, while a third of the traffic bypasses the proxy.
    Bypass(first_token::Load),
    /// How many cache events the shim takes a second.
    Events,
}

#[tokio::main]
async fn main() -> Result<()> {
    match Args::parse().benchmark {
        Benchmark::Suite(args) => suite::run(args).await,
        Benchmark::Heat(args) => suite::single::run(args).await,
        Benchmark::Lane { orders } => suite::lane::run(&orders).await,
        Benchmark::Agents(args) => agents::run(*args).await,
        Benchmark::Proxies(args) => suite::proxies::run(args).await,
        Benchmark::Race(args) => suite::race::run(args).await,
        Benchmark::Micro(args) => micro::run(args).await,
        Benchmark::Interfaces => interfaces::run().await,
        Benchmark::Memory => memory::prompts().await,
        Benchmark::Bodies => memory::bodies().await,
        Benchmark::Burst(args) => burst::run(args).await,
        Benchmark::Retries => memory::retries().await,
        Benchmark::FirstToken(args) => first_token::run(args).await,
        Benchmark::Cpu(args) => cpu::run(args).await,
        Benchmark::Flood => flood::classes().await,
        Benchmark::HalfIdle => flood::half_idle().await,
        Benchmark::Spare(args) => spare::run(&args),
        Benchmark::Batch(args) => batch::run(args).await,
        Benchmark::Membership => membership::run().await,
        Benchmark::Bypass(load) => bypass::run(load).await,
        Benchmark::Events => events::run(),
        Benchmark::Grants => grants::run(),
        Benchmark::Waiters => waiters::run().await,
    }
}

/// There must be at least one value.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}
