//! Each router's own CPU time, with replicas that answer at once and prompts that never repeat.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;

use crate::instant::{self, CHUNKS, chat_body, drive};
use crate::median;
use crate::routers::{Options, Router};

const CONNECTIONS: usize = 8;
const STREAMS: usize = 64;
/// The routers take turns this short, so that a slow spell of the machine meets them all.
const TURN: Duration = Duration::from_millis(700);

#[derive(clap::Args)]
pub struct Args {
    /// Each router is measured this many times, in turn, and the median counts.
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// The prompts' sizes. With 0, the cost of a streamed chunk is measured.
    #[arg(long, value_delimiter = ',', default_value = "2,48,512,0")]
    kilobytes: Vec<usize>,
    /// How Warmpath runs: `warmpath` for the filter, `picker` or `buffered-picker`.
    #[arg(long, default_value = "warmpath")]
    router: Router,
    /// Flags for Warmpath's command, such as `--workers 2`.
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
    for kilobytes in args.kilobytes.iter().copied() {
        let (label, body, connections, units) = match kilobytes {
            0 => (
                "A streamed chunk".into(),
                instant::streamed_body(),
                STREAMS,
                CHUNKS,
            ),
            _ => (
                format!("A request of {kilobytes} KB"),
                chat_body(kilobytes << 10),
                CONNECTIONS,
                1,
            ),
        };
        let start = |router: &Router| {
            let flags = if *router == args.router {
                &args.flags
            } else {
                ""
            };
            router.start_with(
                Options {
                    flags,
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
                    drive(router, &body, connections, |_| Instant::now() < deadline).await?;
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
