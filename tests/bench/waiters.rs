//! Requests that wait behind one that never ends: what they take, and how soon they give it back.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use warmpath_fleet::Fault;

use crate::first_token::fresh_fleet;
use crate::routers::{MODEL, Options, Router, Running};

const WAITERS: u64 = 10_000;
const SMALL_BYTES: usize = 2 << 10;
const LARGE_BYTES: usize = 30 << 20;
const LARGE_ROUNDS: usize = 50;
const MIB: f64 = (1 << 20) as f64;

pub async fn run() -> Result<()> {
    let fleet = fresh_fleet(1.0).await?;
    let settings = json!({"max_ongoing_requests": 1});
    let proxy = Router::Warmpath
        .start_with(
            Options {
                settings,
                ..Options::default()
            },
            &fleet.urls()[..1],
            1.0,
        )
        .await?;
    fleet[0].set_fault(Fault::Hang);
    let _running = send(&proxy, SMALL_BYTES).await?;

    let idle = proxy.resident_bytes()?;
    let mut waiters = Vec::new();
    for count in 1..=WAITERS {
        waiters.push(send(&proxy, SMALL_BYTES).await?);
        if count % 1000 == 0 {
            waiting_becomes(&proxy, count).await?;
        }
    }
    let growth = proxy.resident_bytes()?.saturating_sub(idle);
    println!(
        "{WAITERS} waiters of 2 KiB: {:.0} MiB, or {} KiB each",
        growth as f64 / MIB,
        growth / WAITERS / 1024
    );
    drop(waiters);
    waiting_becomes(&proxy, 0).await?;

    let mut sizes = Vec::new();
    let mut delays = Vec::new();
    for _ in 0..LARGE_ROUNDS {
        let waiter = send(&proxy, LARGE_BYTES).await?;
        waiting_becomes(&proxy, 1).await?;
        sizes.push(proxy.resident_bytes()? as f64 / MIB);
        let left = Instant::now();
        drop(waiter);
        waiting_becomes(&proxy, 0).await?;
        delays.push(left.elapsed());
    }
    delays.sort();
    println!(
        "{LARGE_ROUNDS} waiters of 30 MiB, each abandoned: freed in {:.1?} (median); {:.0} MiB resident with the tenth, {:.0} MiB with the last",
        delays[LARGE_ROUNDS / 2],
        sizes[9],
        sizes[LARGE_ROUNDS - 1],
    );
    Ok(())
}

async fn send(proxy: &Running, bytes: usize) -> Result<TcpStream> {
    let body = format!(
        r#"{{"model":"{MODEL}","prompt":"{}"}}"#,
        "word".repeat(bytes / 4)
    );
    let head = format!(
        "POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let mut stream = TcpStream::connect(proxy.url.trim_start_matches("http://")).await?;
    stream.write_all((head + &body).as_bytes()).await?;
    Ok(stream)
}

async fn waiting_becomes(proxy: &Running, count: u64) -> Result<()> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_built_in_root_certs(false)
        .build()?;
    let started = Instant::now();
    loop {
        let state = client.get(format!("{}/state", proxy.admin)).send().await?;
        if state.json::<Value>().await?["waiting"] == count {
            return Ok(());
        }
        ensure!(
            started.elapsed() < Duration::from_secs(30),
            "{count} requests never waited"
        );
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
