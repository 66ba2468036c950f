//! Each router's own CPU time, with replicas that answer at once and prompts that never repeat.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;

use crate::instant::{self, CHUNKS, chat_body, drive};
use crate::median;
use crate::routers::{Options, Router};

const CONNECTIONS: usize = 8;
const CONVERSATIONS: u64 = 16;
const STREAMS: usize = 64;
/// The routers take turns this short, so that a slow spell of the machine meets them all.
const TURN: Duration = Duration::from_millis(700);

#[derive(clap::Args)]
pub struct Args {
    /// Each router is measured this many times, in turn, and the median counts.
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// The prompts' sizes. With 0, the cost of a streamed chunk is measured.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "2,48,512,0")]
    kilobytes: Vec<usize>,
    /// The sizes of the agents' conversations whose next turn is measured.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "400")]
    turn_kilobytes: Vec<usize>,
    /// The worker threads of Warmpath and of every other Envoy [default: Warmpath's]
    #[arg(long)]
    workers: Option<u32>,
    /// How Warmpath runs: `warmpath` for the filter, `picker` or `buffered-picker`.
    #[arg(long, default_value = "warmpath")]
    router: Router,
    /// Flags for Warmpath's command, such as `--policy round-robin`.
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    flags: String,
    /// Warmpath is compared with these.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "envoy-round-robin,buffering,sglang,vllm,smg"
    )]
    peers: Vec<Router>,
}

pub async fn run(args: Args) -> Result<()> {
    let replicas = instant::fleet().await?;
    let routers = [&args.peers[..], &[args.router]].concat();
    let names = Vec::from_iter(routers.iter().map(|router| router.name()));
    println!(
        "| CPU, µs (Warmpath's ratio) | {} |\n|---{}|",
        names.join(" | "),
        "|---".repeat(names.len())
    );
    let requests = args.kilobytes.iter().map(|kilobytes| match kilobytes {
        0 => (
            "A streamed chunk".into(),
            vec![instant::streamed_body()],
            STREAMS,
            CHUNKS,
        ),
        _ => (
            format!("A request of {kilobytes} KB"),
            vec![chat_body(kilobytes << 10)],
            CONNECTIONS,
            1,
        ),
    });
    let turns = args.turn_kilobytes.iter().map(|kilobytes| {
        let bodies = (0..CONVERSATIONS).map(|id| instant::turn_body(id, kilobytes << 10));
        (
            format!("An agent's next turn of {kilobytes} KB"),
            bodies.collect(),
            CONNECTIONS,
            1,
        )
    });
    for (label, bodies, connections, units) in requests.chain(turns) {
        let start = |router: &Router| {
            let flags = if *router == args.router {
                &args.flags
            } else {
                ""
            };
            router.start_with(
                Options {
                    flags,
                    workers: args.workers,
                    ..Options::default()
                },
                &replicas,
                1.0,
            )
        };
        let running = try_join_all(routers.iter().map(start)).await?;
        let mut costs = vec![Vec::new(); routers.len()];
        // The first round warms up.
        for round in 0..=args.rounds {
            for (router, costs) in running.iter().zip(&mut costs) {
                let (before, deadline) = (router.cpu_time()?, Instant::now() + TURN);
                let requests =
                    drive(router, &bodies, connections, |_| Instant::now() < deadline).await?;
                let micros = (router.cpu_time()? - before).as_secs_f64() * 1e6;
                costs.extend((round > 0).then_some(micros / requests as f64 / units as f64));
            }
        }
        let own = costs.pop().unwrap_or_default();
        print!("| {label} |");
        for peer in costs {
            let ratio = median(
                own.iter()
                    .zip(&peer)
                    .map(|(own, peer)| own / peer)
                    .collect(),
            );
            print!(" {:.1} ({ratio:.2}) |", median(peer));
        }
        println!(" {:.1} |", median(own));
    }
    Ok(())
}
