//! The admin API, the page's data, the Batch API and `simulate`, at a usual size and at ten and a hundred times it.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;

use crate::batch::{UNTIL_IDLE, run_job};
use crate::instant::{self, chat_body, drive};
use crate::median;
use crate::routers::{Options, Router, SCRATCH, raise_descriptor_limit};

const FLEETS: [usize; 3] = [8, 80, 800];
/// Enough to fill the shim's list of stories.
const EARLIER_REQUESTS: u64 = 50_000;
const CALLS: usize = 9;
const PATHS: [&str; 9] = [
    "/state",
    "/metrics",
    "/v1/pools/default/history",
    "/v1/pools/default/decisions",
    "/v1/requests?limit=1000",
    "/v1/requests?search=nothing",
    "/v1/requests?id=nothing",
    "/v1/pick",
    "/v1/explain",
];
/// The last is the most lines that a job may have, in nearly the largest file.
const JOBS: [usize; 2] = [5_000, 50_000];
const LINE_BYTES: usize = 3500;

pub async fn run() -> Result<()> {
    raise_descriptor_limit()?;
    admin().await?;
    jobs().await?;
    simulations()
}

async fn admin() -> Result<()> {
    let (client, body) = (instant::client()?, chat_body(2 << 10));
    let mut rows = PATHS.map(|path| format!("| `{path}` |"));
    let mut requests = "| CPU for a request of 2 KB |".to_owned();
    for size in FLEETS {
        let replicas = try_join_all((0..size).map(|_| instant::replica())).await?;
        let proxy = Router::Warmpath.start(&replicas, 1.0).await?;
        let before = proxy.cpu_time()?;
        let sent = drive(&proxy, &[&body], 8, |sent| sent < EARLIER_REQUESTS).await?;
        let millis = (proxy.cpu_time()? - before).as_secs_f64() * 1e3;
        requests += &format!(" {:.2} |", millis / sent as f64);
        for (path, row) in PATHS.iter().zip(&mut rows) {
            let (url, mut times) = (format!("{}{path}", proxy.admin), Vec::new());
            for _ in 0..CALLS {
                let request = match *path {
                    "/v1/pick" | "/v1/explain" => client.post(&url).body(body.clone()),
                    _ => client.get(&url),
                };
                let start = Instant::now();
                let request = request.header("content-type", "application/json");
                request.send().await?.error_for_status()?.bytes().await?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            *row += &format!(" {:.1} |", median(times));
        }
    }
    let sizes = FLEETS.map(|size| format!("{size} replicas")).join(" | ");
    println!("| Milliseconds | {sizes} |\n|---|--:|--:|--:|");
    println!("{requests}\n{}", rows.join("\n"));
    Ok(())
}

async fn jobs() -> Result<()> {
    let (replicas, store) = (instant::fleet().await?, tempfile::tempdir_in(SCRATCH)?);
    let flags = format!("--batch-dir {}", store.path().display());
    let options = Options {
        flags: &flags,
        ..Options::default()
    };
    let proxy = Router::Warmpath.start_with(options, &replicas, 1.0).await?;
    tokio::time::sleep(UNTIL_IDLE).await;
    println!("\n| Lines of a job | Seconds | CPU, ms a line |\n|--:|--:|--:|");
    for lines in JOBS {
        let line = |number: usize| {
            let body = chat_body(LINE_BYTES).replacen('#', &number.to_string(), 1);
            serde_json::from_str(&body)
        };
        let bodies = (0..lines).map(line).collect::<Result<Vec<Value>, _>>()?;
        let before = proxy.cpu_time()?;
        let elapsed = run_job(&instant::client()?, &proxy, &bodies).await?;
        let per_line: Duration = (proxy.cpu_time()? - before) / lines as u32;
        println!(
            "| {lines} | {:.1} | {:.2} |",
            elapsed.as_secs_f64(),
            per_line.as_secs_f64() * 1e3
        );
    }
    Ok(())
}

fn simulations() -> Result<()> {
    println!("\n| Simulated replicas | Requests | Seconds |\n|--:|--:|--:|");
    for (replicas, requests) in FLEETS.into_iter().zip([4_000, 40_000, 40_000]) {
        let rate = 3.5 * replicas as f64;
        let flags = format!(
            "simulate --workload agents -n {replicas} --rate {rate} --requests {requests} --against"
        );
        let mut command = Command::new(env!("CARGO_BIN_EXE_warmpath"));
        command.args(flags.split(' ')).stdout(Stdio::null());
        let start = Instant::now();
        ensure!(command.status()?.success(), "`warmpath {flags}` failed");
        let seconds = start.elapsed().as_secs_f64();
        println!("| {replicas} | {requests} | {seconds:.1} |");
    }
    Ok(())
}
