//! Mean first token against load, a panel for each workload.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::heat::Heat;
use super::tables::{Results, by_rate, mean, typical_if_any};

const PANEL: (u32, u32) = (460, 270);
const COLUMNS: usize = 2;

/// A name, a colour, and the figure of a heat.
type Line = (&'static str, RGBColor, fn(&Heat) -> Option<f64>);

const LINES: [Line; 7] = [
    ("Envoy", RGBColor(153, 153, 153), |heat| {
        best_of(heat, "Envoy")
    }),
    ("sglang-router", RGBColor(0, 114, 178), |heat| {
        best_of(heat, "sglang")
    }),
    ("vllm-router", RGBColor(86, 180, 233), |heat| {
        best_of(heat, "vllm")
    }),
    ("smg", RGBColor(0, 158, 115), |heat| best_of(heat, "smg")),
    ("llm-d, modelled", RGBColor(204, 121, 167), |heat| {
        Some(mean(&heat.llm_d))
    }),
    ("Pooled cache", RGBColor(0, 0, 0), |heat| {
        Some(mean(&heat.pooled))
    }),
    ("Warmpath", RGBColor(213, 94, 0), |heat| {
        Some(mean(&heat.warmpath))
    }),
];

/// The best of a peer's settings.
fn best_of(heat: &Heat, peer: &str) -> Option<f64> {
    let settings = heat.peers.iter().filter(|(name, _)| name.starts_with(peer));
    settings.map(|(_, figures)| mean(figures)).reduce(f64::min)
}

pub fn draw(results: &Results, path: &Path) -> Result<()> {
    let rows = results.len().div_ceil(COLUMNS).max(1);
    let sheet = SVGBackend::new(path, (PANEL.0 * COLUMNS as u32, PANEL.1 * rows as u32 + 30))
        .into_drawing_area();
    sheet.fill(&WHITE)?;
    let (legend, panels) = sheet.split_vertically(30);
    for ((name, colour, _), left) in LINES.into_iter().zip((20..).step_by(128)) {
        legend.draw(&PathElement::new(
            [(left, 15), (left + 16, 15)],
            colour.stroke_width(3),
        ))?;
        legend.draw(&Text::new(name, (left + 20, 9), ("sans-serif", 15)))?;
    }
    for ((scenario, heats), panel) in results.iter().zip(panels.split_evenly((rows, COLUMNS))) {
        let rungs = by_rate(heats);
        let lines = LINES.map(|(name, colour, figure)| {
            (
                name,
                colour,
                Vec::from_iter(
                    rungs
                        .iter()
                        .filter_map(|heats| Some((heats[0].rate, typical_if_any(heats, figure)?))),
                ),
            )
        });
        let times = || {
            lines
                .iter()
                .flat_map(|(.., points)| points)
                .map(|(_, seconds)| *seconds)
        };
        let range = 0.8 * times().fold(f64::MAX, f64::min)..1.2 * times().fold(0.0, f64::max);
        let fastest = heats.iter().map(|heat| heat.rate).fold(0.0, f64::max);
        let mut chart = ChartBuilder::on(&panel)
            .caption(scenario.key, ("sans-serif", 18))
            .margin(10)
            .x_label_area_size(34)
            .y_label_area_size(50)
            .build_cartesian_2d(0.0..1.02 * fastest, range.log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .x_labels(6)
            .x_label_formatter(&|rate| format!("{rate:.0}"))
            .y_label_formatter(&|seconds| format!("{}", *seconds as f32))
            .x_desc("requests a second")
            .y_desc(if scenario.stream {
                "mean first token, s"
            } else {
                "mean whole reply, s"
            })
            .draw()?;
        for (name, colour, points) in lines {
            chart.draw_series(
                LineSeries::new(
                    points,
                    colour.stroke_width(if name == "Warmpath" { 3 } else { 1 }),
                )
                .point_size(2),
            )?;
        }
    }
    Ok(sheet.present()?)
}
