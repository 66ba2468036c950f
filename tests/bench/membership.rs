//! What a live fleet costs: the delay of a change, and the shim's CPU for replicas that do nothing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::Latency;

use crate::routers::{MODEL, Options, Router, Running};

const CHANGES: usize = 50;
const IDLE_REPLICAS: usize = 1000;
const IDLE_TIME: Duration = Duration::from_secs(30);

pub async fn run() -> Result<()> {
    crate::routers::raise_descriptor_limit()?;
    let quick = ReplicaConfig {
        time_scale: 100.0,
        ..ReplicaConfig::default()
    };
    let fleet = Fleet::start(IDLE_REPLICAS + 2 * CHANGES, quick).await?;
    let urls = fleet.urls();
    let (idle, newcomers) = urls.split_at(IDLE_REPLICAS);
    for (replicas, newcomers) in [8, IDLE_REPLICAS]
        .into_iter()
        .zip(newcomers.chunks(CHANGES))
    {
        let proxy = Router::Warmpath
            .start_with(
                Options {
                    settings: json!({"trust_hints": true}),
                    ..Options::default()
                },
                &idle[..replicas],
                1.0,
            )
            .await?;
        let before = (proxy.own_cpu_time()?, proxy.cpu_time()?);
        tokio::time::sleep(IDLE_TIME).await;
        let cores =
            |after: Duration, before: Duration| (after - before).div_duration_f64(IDLE_TIME);
        println!(
            "{replicas} idle replicas: the shim takes {:.3} of a core, and {:.3} with Envoy",
            cores(proxy.own_cpu_time()?, before.0),
            cores(proxy.cpu_time()?, before.1)
        );

        let mut delays = Vec::new();
        for newcomer in newcomers {
            let name = fleet
                .iter()
                .find(|replica| replica.url() == *newcomer)
                .context("it is of the fleet")?
                .name();
            delays.push(
                time_to_join(&proxy, &idle[..replicas - 1], newcomer, &name)
                    .await?
                    .as_secs_f64(),
            );
        }
        let slowest = delays.iter().copied().fold(0.0, f64::max);
        let median = Latency::of(delays).context("there were changes")?.p50;
        println!(
            "  a new target answers its first request after {:.0} ms (median), {:.0} ms at most",
            1e3 * median,
            1e3 * slowest
        );
    }
    Ok(())
}

/// From the call that names `newcomer` to the first answer that it gives through the proxy.
async fn time_to_join(
    proxy: &Running,
    others: &[String],
    newcomer: &str,
    name: &str,
) -> Result<Duration> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_built_in_root_certs(false)
        .build()?;
    let targets = json!([others, &[newcomer.into()]].concat());
    let hello = json!({"model": MODEL, "prompt": "Hello", "max_tokens": 1});
    tokio::time::sleep(Duration::from_millis(200)).await;
    let started = Instant::now();
    client
        .put(format!("{}/v1/pools/default/targets", proxy.admin))
        .json(&targets)
        .send()
        .await?
        .error_for_status()?;
    loop {
        // A pin to a replica that the filter does not know yet is ignored.
        let request = client
            .post(format!("{}/v1/completions", proxy.url))
            .header("x-warmpath-replica", newcomer);
        let reply = request.json(&hello).send().await?.error_for_status()?;
        if reply.headers()["x-simulated-replica"] == name {
            return Ok(started.elapsed());
        }
        ensure!(
            started.elapsed() < Duration::from_secs(10),
            "{newcomer} never joined"
        );
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
