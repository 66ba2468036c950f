//! Interactive traffic alone, and then beside batch traffic at twice the fleet's capacity.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use warmpath_core::config::parse_document;
use warmpath_loadgen::{Length, ReplayOptions, Report, Shape, Table, Workload, replay};

use crate::first_token::fresh_fleet;
use crate::routers::{MODEL, Router};

const POLICY: &str = include_str!("../../examples/configs/interactive-and-batch.yaml");
const TIME_SCALE: f64 = 4.0;
const LENGTH: Length = Length::Duration(Duration::from_secs(120));
const INTERACTIVE_RATE: f64 = 4.0;
/// The fleet sustains about 33 of these requests a second.
const BATCH_RATE: f64 = 66.0;

pub async fn run() -> Result<()> {
    let interactive = Workload::generate(Shape::NoSharing, INTERACTIVE_RATE, LENGTH, 1)?;
    let batch = Workload::generate(Shape::NoSharing, BATCH_RATE, LENGTH, 2)?;
    let (alone, _) = measure(&interactive, None).await?;
    let (flooded, batch) = measure(&interactive, Some(&batch)).await?;
    let batch = batch.context("the flood ran")?;
    println!(
        "{}",
        Table::new([
            ("Alone", &alone),
            ("In the flood", &flooded),
            ("Batch", &batch)
        ])
    );
    let p95 = |report: &Report| {
        report
            .first_token
            .map(|latency| latency.p95)
            .context("no request succeeded")
    };
    let (alone, flooded) = (p95(&alone)?, p95(&flooded)?);
    println!(
        "Interactive p95 first token: {alone:.3} s alone, {flooded:.3} s in the flood, ratio {:.2}",
        flooded / alone
    );
    Ok(())
}

async fn measure(
    interactive: &Workload,
    batch: Option<&Workload>,
) -> Result<(Report, Option<Report>)> {
    let fleet = fresh_fleet(TIME_SCALE).await?;
    let settings: Value = parse_document(POLICY.as_bytes())?;
    let running = Router::Warmpath
        .start_with(settings, &fleet.urls(), TIME_SCALE)
        .await?;
    let send = async |workload, class: &str| {
        let mut options = ReplayOptions::new(&running.url);
        options.model = Some(MODEL.into());
        options.time_scale = TIME_SCALE;
        options
            .headers
            .push(("x-dynamo-meta-policy-class".into(), class.into()));
        replay(workload, &options).await
    };
    let flood = async {
        match batch {
            Some(batch) => send(batch, "batch").await.map(Some),
            None => Ok(None),
        }
    };
    Ok(tokio::try_join!(send(interactive, "interactive"), flood)?)
}
