//! One of the suite's heats, with peers of your choice.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use super::field::Peer;
use super::figures::Figures;
use super::heat::{self, Plan};
use super::scenarios::Scenario;
use super::tables::mean;
use crate::routers::Router;

#[derive(clap::Args)]
pub struct Args {
    /// One of the suite's workloads.
    #[arg(long)]
    workload: String,
    /// Requests a second.
    #[arg(long)]
    rate: f64,
    /// A router and its flags, such as `sglang --cache-threshold 0.8`. Repeat it for more.
    #[arg(long = "peer", required = true, value_parser = parse_peer)]
    peers: Vec<Peer>,
    /// Mooncake's conversation trace, by its absolute path.
    #[arg(long)]
    trace: Option<PathBuf>,
}

fn parse_peer(text: &str) -> Result<Peer, String> {
    let (router, flags) = text.split_once(' ').unwrap_or((text, ""));
    Ok(Peer {
        router: Router::from_str(router, false)?,
        flags: flags.to_owned().leak(),
    })
}

pub async fn run(args: Args) -> Result<()> {
    let scenario = Scenario::named(&args.workload)?;
    (args.peers.iter()).try_for_each(|peer| peer.router.install())?;
    let plan = Plan {
        load: None,
        rate: args.rate,
        peers: args.peers,
    };
    for heat in heat::run(scenario, &[plan], args.trace.as_deref()).await? {
        let end_to_end = |figures: &Figures| figures.end_to_end;
        println!(
            "| `{}` | {} | {:.3} | {:.2} | {:.2} | {:.2} | {:.2} | {} |",
            scenario.key,
            heat.rate,
            mean(&heat.warmpath),
            heat.ratio(mean),
            mean(&heat.warmpath) / mean(&heat.pooled),
            heat.ratio(|figures| figures.first_token.p99),
            heat.ratio(end_to_end),
            heat.warmpath.failed
        );
    }
    Ok(())
}
