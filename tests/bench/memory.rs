//! The proxy's memory over many prompts and over large ones, and how often its workers collide.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::instant::{self, chat_body, drive};
use crate::routers::{Options, Router};

const MIB: f64 = (1 << 20) as f64;
const PROMPTS: u64 = 1_000_000;
const STEPS: u64 = 5;

/// The resident size of Envoy and the shim, as distinct prompts pass.
pub async fn prompts() -> Result<()> {
    let proxy = Router::Warmpath
        .start(&instant::fleet().await?, 1.0)
        .await?;
    let (body, mut sent) = (chat_body(2 << 10), 0);
    println!("| Distinct prompts | Resident, MiB |\n|---|---|");
    for _ in 0..STEPS {
        sent += drive(&proxy, &[&body], 32, |sent| sent < PROMPTS / STEPS).await?;
        println!("| {sent} | {:.1} |", proxy.resident_bytes()? as f64 / MIB);
    }
    Ok(())
}

/// One request at a time, up to the limit on a body.
pub async fn bodies() -> Result<()> {
    let replicas = instant::fleet().await?;
    println!("| Body, MiB | CPU, ms a MiB | Resident growth, over the body |\n|---|---|---|");
    for mebibytes in [2, 8, 31] {
        let options = Options {
            workers: Some(1),
            ..Options::default()
        };
        let proxy = Router::Warmpath.start_with(options, &replicas, 1.0).await?;
        let body = chat_body(mebibytes << 20);
        let (resident, cpu) = (proxy.resident_bytes()?, proxy.cpu_time()?);
        let requests = drive(&proxy, &[&body], 1, |sent| sent < 1000 / mebibytes as u64).await?;
        let millis = (proxy.cpu_time()? - cpu).as_secs_f64() * 1e3 / requests as f64;
        let growth = proxy.resident_bytes()?.saturating_sub(resident) as f64;
        println!(
            "| {mebibytes} | {:.2} | {:.1} |",
            millis / mebibytes as f64,
            growth / body.len() as f64
        );
    }
    Ok(())
}

/// Writes to shared data that are made again, with eight workers flat out on eight replicas.
pub async fn retries() -> Result<()> {
    let options = Options {
        workers: Some(8),
        ..Options::default()
    };
    let proxy = Router::Warmpath
        .start_with(options, &instant::fleet().await?, 1.0)
        .await?;
    let requests = drive(&proxy, &[chat_body(2 << 10)], 64, |sent| sent < 100_000).await?;
    // For the filters' last reports.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let metrics = instant::client()?
        .get(format!("{}/metrics", proxy.admin))
        .send()
        .await?
        .text()
        .await?;
    let retries = metrics
        .lines()
        .find_map(|line| line.strip_prefix("warmpath_shared_data_retries_total "));
    let retries: f64 = retries.context("the metric is missing")?.parse()?;
    println!(
        "{:.3} retries a request, over {requests} requests",
        retries / requests as f64
    );
    Ok(())
}
