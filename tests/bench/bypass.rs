//! Belief beside events, while every third request goes straight to a replica.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;
use warmpath_fleet::{Fleet, ReplicaConfig};
use warmpath_loadgen::{Report, Table, Workload, replay};

use crate::first_token::{Load, REPLICAS, replica_config};
use crate::routers::{Options, Router};

pub async fn run(load: Load) -> Result<()> {
    let workload = load.workload()?;
    let belief = measure(&workload, &load, false).await?;
    let events = measure(&workload, &load, true).await?;
    println!("{}", Table::new([("Belief", &belief), ("Events", &events)]));
    let mean = |report: &Report| {
        report
            .first_token
            .map(|latency| latency.mean)
            .context("no request succeeded")
    };
    println!(
        "Events over belief: first token mean {:.3}",
        mean(&events)? / mean(&belief)?
    );
    Ok(())
}

/// The report is of the requests that go through the proxy.
async fn measure(workload: &Workload, load: &Load, follows_events: bool) -> Result<Report> {
    let fleet = Fleet::start(
        REPLICAS,
        ReplicaConfig {
            kv_events: true,
            ..replica_config(load.time_scale)
        },
    )
    .await?;
    let proxy = Router::Warmpath
        .start_with(
            Options {
                settings: json!({"kv_events": follows_events}),
                ..Options::default()
            },
            &fleet.urls(),
            load.time_scale,
        )
        .await?;
    let send = async |url: String, is_its: &dyn Fn(usize) -> bool| {
        let share = workload
            .requests()
            .iter()
            .enumerate()
            .filter(|(index, _)| is_its(*index));
        replay(
            &Workload::new(share.map(|(_, request)| request.clone()).collect()),
            &load.options(&url),
        )
        .await
    };
    let past = fleet
        .urls()
        .into_iter()
        .enumerate()
        .map(async |(replica, url)| {
            send(url, &|index| index % (3 * REPLICAS) == 3 * replica).await
        });
    let (through, _) = tokio::try_join!(
        send(proxy.url.clone(), &|index| index % 3 != 0),
        try_join_all(past)
    )?;
    Ok(through)
}
