//! Coding agents in a closed loop on virtual time: Warmpath beside Dynamo's own router, and beside
//! the model of llm-d.
//!
//! The flags and the tables are those of the benchmark `agents`. `docs/benchmarks.md` has the method.

mod router;
#[path = "../../agents/setup.rs"]
mod setup;
#[path = "../../agents/tables.rs"]
mod tables;

use anyhow::Result;
use clap::Parser;
use dynamo_kv_router::KvRouterConfig;
use warmpath_loadgen::Workload;
use warmpath_sim::{Router, Run, Simulation};

use self::router::Dynamo;
use self::setup::Setup;
use self::tables::{Outcome, Round};

#[derive(Parser)]
struct Args {
    /// The weight of prefill against active blocks in "Dynamo, tuned". Dynamo's default is 1.
    #[arg(long, default_value_t = 10.0)]
    prefill_load_scale: f64,
    /// The credit for each cached block in "Dynamo, tuned". Dynamo's default is 1.
    #[arg(long, default_value_t = 3.0)]
    overlap_score_credit: f64,
    #[command(flatten)]
    setup: Setup,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let setup = &args.setup;
    let simulation = Simulation::new(setup.engines());
    let no_other = Workload::default();
    let mut rounds = Vec::new();
    for users in setup.closed_loops()? {
        eprintln!("{} users", users.users);
        let outcome = |router, run: Run| Outcome {
            router,
            report: run.report_users(&users),
        };
        let warmpath = simulation.run_users(&Router::warmpath("")?, &users, &no_other)?;
        let llm_d = simulation.run_users(&Router::LlmD, &users, &no_other)?;
        let dynamo = |config| {
            let mut router = Dynamo::new(config, simulation.engines.len(), setup.engine.block_size);
            simulation.run_with(&mut router, &no_other, Some(&users))
        };
        let tuned = KvRouterConfig {
            prefill_load_scale: args.prefill_load_scale,
            overlap_score_credit: args.overlap_score_credit,
            ..KvRouterConfig::default()
        };
        rounds.push(Round {
            users: users.users,
            warmpath: outcome("Warmpath", warmpath),
            peers: vec![
                outcome("Dynamo", dynamo(KvRouterConfig::default())?),
                outcome("Dynamo, tuned", dynamo(tuned)?),
                outcome("llm-d, modelled", llm_d),
            ],
        });
    }
    tables::print(&rounds);
    Ok(())
}
