//! `--target`: its value, and the sizes that were tried as text and as JSON.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use warmpath_sim::{Sizing, Target, Trial};

use crate::commands::terminal::{Page, seconds};

const BAR_WIDTH: usize = 40;
/// A bar's whole width, as a multiple of the limit. An overloaded fleet would dwarf the others.
const BAR_RANGE: usize = 4;

pub fn parse(text: &str) -> Result<Target> {
    let (metric, limit) = (text.split_once('='))
        .context("write it as METRIC=DURATION, such as first-token-p95=2s")?;
    let metric = metric
        .trim()
        .parse()
        .map_err(|cause: &str| anyhow!(cause))?;
    let limit = humantime::parse_duration(limit.trim())?;
    ensure!(!limit.is_zero(), "the duration must be above zero");
    Ok(Target { metric, limit })
}

pub fn describe(target: &Target) -> String {
    let limit = seconds(target.limit.as_secs_f64());
    format!("{} within {limit}", target.metric)
}

/// The answer, in words.
pub fn verdict(sizing: &Sizing) -> String {
    match (sizing.fewest(), sizing.outcome().replicas) {
        (Some(_), 1) => "1 replica".into(),
        (Some(_), replicas) => format!("{replicas} replicas"),
        (None, replicas) => format!("not met with up to {replicas} replicas"),
    }
}

/// A table for each router, with a row of bars for each size, and then the answers.
pub fn page(targets: &[Target], sizings: &[(&str, Sizing)]) -> Page {
    let mut page = Page::default();
    for (router, sizing) in sizings {
        page.line(router);
        let headings = targets.iter().map(describe);
        page.row(
            ["Replicas".into(), "Failed".into(), "Met".into()]
                .into_iter()
                .chain(headings),
        );
        for trial in &sizing.trials {
            let is_met = if trial.is_met { "yes" } else { "no" };
            let cells = [
                trial.replicas.to_string(),
                trial.failures.to_string(),
                is_met.into(),
            ];
            page.row(
                cells
                    .into_iter()
                    .chain(targets.iter().map(|it| bar(it, trial))),
            );
        }
        page.line("");
    }
    for (router, sizing) in sizings {
        page.line(format!("{router}: {}", verdict(sizing)));
    }
    page
}

/// The figure and its bar, with a line at the limit.
fn bar(target: &Target, trial: &Trial) -> String {
    let Some(value) = target.metric.of(&trial.report) else {
        return "-".into();
    };
    let limit = BAR_WIDTH / BAR_RANGE;
    let length = (value / target.limit.as_secs_f64() * limit as f64).ceil() as usize;
    let within = "█".repeat(length.min(limit));
    let beyond = "█".repeat(length.min(BAR_WIDTH).saturating_sub(limit));
    let cut = if length > BAR_WIDTH { "…" } else { "" };
    format!("{:>9} {within:<limit$}|{beyond}{cut}", seconds(value))
}

/// Fails, with the reason, if no size met the targets.
pub fn check_met(targets: &[Target], sizing: &Sizing) -> Result<()> {
    let Trial {
        replicas,
        report,
        failures,
        is_met,
        ..
    } = sizing.outcome();
    let missed = targets.iter().find_map(|target| {
        let value = target.metric.of(report)?;
        let is_over = value > target.limit.as_secs_f64();
        is_over.then(|| format!("{} is still {}", target.metric, seconds(value)))
    });
    let cause = match (failures, missed) {
        _ if *is_met => return Ok(()),
        (0, Some(missed)) => missed,
        (0, None) => "no request is answered in the measured time".into(),
        _ => format!("{failures} requests still fail or are refused"),
    };
    bail!("no size of fleet meets the target: with {replicas} replicas, {cause}")
}

pub fn to_json(sizing: &Sizing) -> Value {
    let trials = sizing.trials.iter().map(
        |trial| json!({"replicas": trial.replicas, "met": trial.is_met, "report": trial.report}),
    );
    let fewest = sizing.fewest().map(|trial| trial.replicas);
    json!({"replicas": fewest, "tried": Vec::from_iter(trials)})
}
