//! The results as Markdown. Where a heat was repeated, each figure is the median.

use std::fmt::{self, Write};

use super::field;
use super::figures::Figures;
use super::heat::Heat;
use super::scenarios::{NEAR_SATURATION, Scenario};
use crate::median;

pub type Results = [(&'static Scenario, Vec<Heat>)];

pub fn write(results: &Results) -> Result<String, fmt::Error> {
    let mut out = String::from(
        "# Results\n\nWritten by `cargo bench --bench peers -- suite`, whose [method](../benchmarks.md#first-token) is on its own page.\n\
         The routers are real and the GPU fleet is simulated. Times are in seconds. A ratio is Warmpath's\n\
         figure over the best that any real peer has in the same heat.\n\n![Mean first token against load](first-token.svg)\n",
    );
    near_saturation(results, &mut out)?;
    within_the_bound(results, &mut out)?;
    every_load(results, &mut out)?;
    every_router(results, &mut out)?;
    Ok(out)
}

/// A scenario's heats, those of one rate together, from the lightest.
pub fn by_rate(heats: &[Heat]) -> Vec<Vec<&Heat>> {
    let mut sorted = Vec::from_iter(heats);
    sorted.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    sorted
        .chunk_by(|a, b| a.rate == b.rate)
        .map(<[_]>::to_vec)
        .collect()
}

fn typical(heats: &[&Heat], figure: impl Fn(&Heat) -> f64) -> f64 {
    median(heats.iter().map(|heat| figure(heat)).collect())
}

/// The same, over the heats that have the figure.
pub fn typical_if_any(heats: &[&Heat], figure: impl Fn(&Heat) -> Option<f64>) -> Option<f64> {
    let figures = Vec::from_iter(heats.iter().filter_map(|heat| figure(heat)));
    (!figures.is_empty()).then(|| median(figures))
}

pub fn mean(figures: &Figures) -> f64 {
    figures.first_token.mean
}

fn near(results: &Results) -> impl Iterator<Item = (&'static str, Vec<&Heat>)> {
    let near = results.iter().map(|(scenario, heats)| {
        (
            scenario.key,
            Vec::from_iter(
                heats
                    .iter()
                    .filter(|heat| heat.load == Some(NEAR_SATURATION)),
            ),
        )
    });
    near.filter(|(_, heats)| !heats.is_empty())
}

fn table(out: &mut String, title: &str, columns: &[&str]) -> fmt::Result {
    writeln!(
        out,
        "\n## {title}\n\n| {} |\n{}|",
        columns.join(" | "),
        "|---".repeat(columns.len())
    )
}

fn near_saturation(results: &Results, out: &mut String) -> fmt::Result {
    let columns = [
        "Workload",
        "Requests/s",
        "Runs",
        "Mean first token",
        "Ratio (range)",
        "p99 ratio",
        "Over the pooled cache",
        "Over virtual time",
    ];
    table(out, "Near saturation", &columns)?;
    for (key, heats) in near(results) {
        let ratios = || heats.iter().map(|heat| heat.ratio(mean));
        writeln!(
            out,
            "| {key} | {:.1} | {} | {:.3} | {:.2} ({:.2}–{:.2}) | {:.2} | {:.2} | {:.2} |",
            heats[0].rate,
            heats.len(),
            typical(&heats, |heat| mean(&heat.warmpath)),
            median(ratios().collect()),
            ratios().fold(f64::MAX, f64::min),
            ratios().fold(0.0, f64::max),
            typical(&heats, |heat| heat.ratio(|figures| figures.first_token.p99)),
            typical(&heats, |heat| mean(&heat.warmpath) / mean(&heat.pooled)),
            typical(&heats, |heat| mean(&heat.warmpath) / mean(&heat.simulated)),
        )?;
    }
    Ok(())
}

fn within_the_bound(results: &Results, out: &mut String) -> fmt::Result {
    table(
        out,
        "The highest rate within the bound",
        &[
            "Workload",
            "Bound on p90",
            "Best peer",
            "Its requests/s",
            "Warmpath",
            "Ratio",
            "Pooled cache",
        ],
    )?;
    for (scenario, heats) in results {
        let highest = |of: &dyn Fn(&Heat) -> Option<Figures>| {
            let rungs = by_rate(heats).into_iter().filter_map(|heats| {
                Some((
                    heats[0].rate,
                    typical_if_any(&heats, |heat| Some(of(heat)?.first_token.p90))?,
                ))
            });
            crossing(rungs, scenario.bound)
        };
        let peers = field::everyone().into_iter().map(|peer| {
            (
                peer.router.name(),
                highest(&|heat| heat.peers.get(&peer.name()).copied()),
            )
        });
        let Some((name, best)) = peers.max_by(|a, b| a.1.total_cmp(&b.1)) else {
            continue;
        };
        let (own, pooled) = (
            highest(&|heat| Some(heat.warmpath)),
            highest(&|heat| Some(heat.pooled)),
        );
        writeln!(
            out,
            "| {} | {} | {name} | {best:.1} | {own:.1} | {:.2} | {pooled:.1} |",
            scenario.key,
            scenario.bound,
            own / best
        )?;
    }
    Ok(())
}

/// The rate at which the p90 first passes `bound`, taking it to grow exponentially between two rungs.
fn crossing(rungs: impl Iterator<Item = (f64, f64)>, bound: f64) -> f64 {
    let mut within: Option<(f64, f64)> = None;
    for (rate, p90) in rungs {
        if p90 > bound {
            return within.map_or(0.0, |(below, its_p90)| {
                below + (rate - below) * (bound / its_p90).ln() / (p90 / its_p90).ln()
            });
        }
        within = Some((rate, p90));
    }
    within.map_or(0.0, |(rate, _)| rate)
}

fn every_load(results: &Results, out: &mut String) -> fmt::Result {
    let columns = [
        "Workload",
        "Load",
        "Requests/s",
        "Mean first token",
        "Ratio",
        "Pooled cache",
        "Virtual time",
        "Mean end to end",
        "Ratio",
        "Failed",
    ];
    table(out, "Every load", &columns)?;
    for (scenario, heats) in results {
        for heats in by_rate(heats) {
            writeln!(
                out,
                "| {} | {} | {:.1} | {:.3} | {:.2} | {:.3} | {:.3} | {:.2} | {:.2} | {} |",
                scenario.key,
                heats[0]
                    .load
                    .map_or("Overload".into(), |load| format!("{:.0}%", 100.0 * load)),
                heats[0].rate,
                typical(&heats, |heat| mean(&heat.warmpath)),
                typical(&heats, |heat| heat.ratio(mean)),
                typical(&heats, |heat| mean(&heat.pooled)),
                typical(&heats, |heat| mean(&heat.simulated)),
                typical(&heats, |heat| heat.warmpath.end_to_end),
                typical(&heats, |heat| heat.ratio(|figures| figures.end_to_end)),
                heats.iter().map(|heat| heat.warmpath.failed).sum::<u64>(),
            )?;
        }
    }
    Ok(())
}

fn every_router(results: &Results, out: &mut String) -> fmt::Result {
    let near = Vec::from_iter(near(results));
    let columns = Vec::from_iter([""].into_iter().chain(near.iter().map(|(key, _)| *key)));
    table(
        out,
        "Every router near saturation: mean and p99 first token",
        &columns,
    )?;
    let mut row = |name: &str, of: &dyn Fn(&Heat) -> Option<Figures>| {
        write!(out, "| {name} |")?;
        for (_, heats) in &near {
            let figure = |figure: fn(&Figures) -> f64| {
                typical_if_any(heats, |heat| of(heat).as_ref().map(figure))
            };
            match figure(mean).zip(figure(|figures| figures.first_token.p99)) {
                Some((mean, p99)) => write!(out, " {mean:.2}, {p99:.1} |")?,
                None => write!(out, " Behind |")?,
            }
        }
        writeln!(out)
    };
    let mut names = Vec::from_iter(field::everyone().into_iter().map(field::Peer::name));
    names.sort();
    for name in names {
        row(&name, &|heat| heat.peers.get(&name).copied())?;
    }
    row("llm-d, modelled", &|heat| Some(heat.llm_d))?;
    row("**Warmpath**", &|heat| Some(heat.warmpath))?;
    row("Pooled cache, modelled", &|heat| Some(heat.pooled))
}
