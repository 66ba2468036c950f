//! `--plot`: latency against the size of the fleet, with a panel for each target.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use warmpath_sim::{Sizing, Target, Trial};

use super::target::{describe, verdict};

const PANEL: (u32, u32) = (720, 400);
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
];
/// The least time on the logarithmic axis, in seconds.
const MIN_TIME: f64 = 1e-4;

pub fn parse_path(text: &str) -> Result<PathBuf> {
    let is_svg = text.to_ascii_lowercase().ends_with(".svg");
    ensure!(is_svg, "the plot is SVG, so end its name with .svg");
    Ok(text.into())
}

pub fn svg(targets: &[Target], sizings: &[(&str, Sizing)]) -> Result<String> {
    let mut svg = String::new();
    {
        let size = (PANEL.0, PANEL.1 * targets.len() as u32);
        let sheet = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        sheet.fill(&WHITE)?;
        for (target, panel) in targets.iter().zip(sheet.split_evenly((targets.len(), 1))) {
            draw(&panel, target, sizings)?;
        }
        sheet.present()?;
    }
    Ok(svg)
}

fn draw(
    panel: &DrawingArea<SVGBackend, Shift>,
    target: &Target,
    sizings: &[(&str, Sizing)],
) -> Result<()> {
    let point = |trial: &Trial| {
        Some((
            trial.replicas,
            target.metric.of(&trial.report)?.max(MIN_TIME),
        ))
    };
    let trials = || sizings.iter().flat_map(|(_, sizing)| &sizing.trials);
    let limit = target.limit.as_secs_f64().max(MIN_TIME);
    let times = || trials().filter_map(point).map(|(_, time)| time);
    // Whole powers of ten, so that the axis always has labels.
    let low = (times().fold(limit, f64::min) / 1.2).log10().floor();
    let high = (times().fold(limit, f64::max) * 1.2).log10().ceil();
    let range = 10_f64.powf(low)..10_f64.powf(high);
    let right = trials().map(|trial| trial.replicas).max().unwrap_or(0) + 1;

    let mut chart = ChartBuilder::on(panel)
        .caption(describe(target), ("sans-serif", 20))
        .margin(15)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(0..right, range.log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .label_style(("sans-serif", 15))
        .y_label_formatter(&|seconds| tick_label(*seconds as f32))
        .x_desc("replicas (a filled point meets every target, without a failed request)")
        .y_desc("seconds")
        .draw()?;
    let limit = [(0, limit), (right, limit)];
    chart.draw_series(DashedLineSeries::new(limit, 6, 4, BLACK.into()))?;
    for ((router, sizing), colour) in sizings.iter().zip(COLOURS) {
        let line = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(
                sizing.trials.iter().filter_map(point),
                line,
            ))?
            .label(format!("{router}: {}", verdict(sizing)))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], line));
        chart.draw_series(sizing.trials.iter().filter_map(|trial| {
            let style = if trial.is_met {
                colour.filled()
            } else {
                colour.into()
            };
            Some(Circle::new(point(trial)?, 4, style))
        }))?;
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15));
    Ok(legend.background_style(WHITE.mix(0.8)).draw()?)
}

/// Labels for 6 to 9 would overlap on a logarithmic axis.
fn tick_label(seconds: f32) -> String {
    match format!("{seconds:.0e}").starts_with(['1', '2', '5']) {
        true => seconds.to_string(),
        false => String::new(),
    }
}
