//! Interactive traffic alone, and then beside batch traffic at twice the fleet's capacity.

use std::time::Duration;

use anyhow::{Context, Result};
use warmpath_core::config::parse_document;
use warmpath_loadgen::{Length, ReplayOptions, Report, Shape, Table, Workload, replay};

use crate::first_token::fresh_fleet;
use crate::routers::{MODEL, Options, Router};

const WEIGHTED: &str = include_str!("../../examples/configs/interactive-and-batch.yaml");
const SPARE: &str = include_str!("../../examples/configs/spare-capacity.yaml");
const TIME_SCALE: f64 = 4.0;
const LENGTH: Duration = Duration::from_secs(120);
/// Left out of the throughput, while the engines' batches fill.
const WARM_UP: Duration = Duration::from_secs(40);
/// About the requests a second that the fleet sustains.
const CAPACITY: f64 = 33.0;

struct Run {
    interactive: Report,
    p95: f64,
    /// The mean times to the first token, and from there to the end.
    first_token: f64,
    rest: f64,
    /// Of all traffic.
    prompt_tokens_per_second: f64,
}

/// A class without a threshold beside one that binds late.
pub async fn classes() -> Result<()> {
    let alone = measure(WEIGHTED, 4.0, false).await?;
    let flooded = measure(WEIGHTED, 4.0, true).await?;
    println!(
        "{}",
        Table::new([
            ("Alone", &alone.interactive),
            ("In the flood", &flooded.interactive)
        ])
    );
    let ratio = flooded.p95 / alone.p95;
    println!(
        "p95 first token: {:.3} s alone, {:.3} s in the flood, ratio {ratio:.2}",
        alone.p95, flooded.p95
    );
    Ok(())
}

/// A half-idle fleet, whose rest goes to batch work. A class with only a weight shows what is full.
pub async fn half_idle() -> Result<()> {
    let runs = [
        ("Alone", measure(SPARE, CAPACITY / 2.0, false).await?),
        (
            "On spare capacity",
            measure(SPARE, CAPACITY / 2.0, true).await?,
        ),
        ("By weight", measure(WEIGHTED, CAPACITY / 2.0, true).await?),
    ];
    println!(
        "{}",
        Table::new(runs.iter().map(|(name, run)| (*name, &run.interactive)))
    );
    let [(_, alone), _, (_, full)] = &runs;
    for (name, run) in &runs {
        println!(
            "{name}: utilisation {:.1}%, mean first token {:.2} and rest of the reply {:.2} of alone",
            100.0 * run.prompt_tokens_per_second / full.prompt_tokens_per_second,
            run.first_token / alone.first_token,
            run.rest / alone.rest
        );
    }
    Ok(())
}

async fn measure(document: &str, interactive_rate: f64, with_batch: bool) -> Result<Run> {
    let fleet = fresh_fleet(TIME_SCALE).await?;
    let mut settings = parse_document(document.as_bytes())?;
    settings["replicas"] = fleet.urls().into();
    let running = Router::Warmpath
        .start_with(
            Options {
                settings,
                ..Options::default()
            },
            &fleet.urls(),
            TIME_SCALE,
        )
        .await?;
    let send = async |class: &str, rate, seed| {
        let workload = Workload::generate(Shape::NoSharing, rate, Length::Duration(LENGTH), seed)?;
        let mut options = ReplayOptions::new(&running.url);
        options.model = Some(MODEL.into());
        options.time_scale = TIME_SCALE;
        options
            .headers
            .push(("x-dynamo-meta-policy-class".into(), class.into()));
        anyhow::Ok(replay(&workload, &options).await?)
    };
    let flood = async {
        if with_batch {
            send("batch", 2.0 * CAPACITY, 2).await?;
        }
        std::future::pending().await
    };
    let prefilled_after = async |delay: Duration| {
        tokio::time::sleep(delay.div_f64(TIME_SCALE)).await;
        fleet
            .iter()
            .map(|replica| replica.stats().prompt_tokens)
            .sum::<u64>()
    };
    let measured = async {
        tokio::join!(
            send("interactive", interactive_rate, 1),
            prefilled_after(WARM_UP),
            prefilled_after(LENGTH)
        )
    };
    let (interactive, before, after) = tokio::select! {
        measured = measured => measured,
        failure = flood => return failure,
    };
    let interactive = interactive?;
    let latencies = interactive.first_token.zip(interactive.end_to_end);
    let (first_token, end_to_end) = latencies.context("no request succeeded")?;
    Ok(Run {
        p95: first_token.p95,
        first_token: first_token.mean,
        rest: end_to_end.mean - first_token.mean,
        interactive,
        prompt_tokens_per_second: (after - before) as f64 / (LENGTH - WARM_UP).as_secs_f64(),
    })
}
