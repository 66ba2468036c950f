//! Fits the simulated engine's costs to the times of bursts.

use std::num::NonZeroU32;
use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;

use super::least_squares::{dot, solve};
use super::timing::{Timing, simulate};

const COSTS: usize = 7;
/// In a wider burst, first tokens also show how the API server queues, which is not simulated.
const MAX_WIDTH_FOR_FIRST_TOKENS: usize = 16;
/// Beyond this relative error a time counts linearly, so that a hiccup does not bend the fit.
const HUBER_THRESHOLD: f64 = 0.2;
const REWEIGHTINGS: usize = 5;
/// Errors are relative to at least this many seconds, which is the noise of a timer.
const MIN_TIME: f64 = 1e-3;
/// The largest cost in seconds, for which every simulated time is still valid.
const MAX_COSTS: [f64; COSTS] = [3600.0, 3600.0, 1e-3, 3600.0, 3600.0, 3600.0, 3600.0];

pub struct Fit {
    pub engine: EngineConfig,
    /// The mean relative error of the bursts' times.
    pub error: f64,
}

/// One measured time, and how often it includes each cost.
struct Row {
    counts: [f64; COSTS],
    seconds: f64,
    /// Each burst counts the same, however wide.
    weight: f64,
}

/// `sizes` with the costs that best explain `bursts`.
pub fn fit(sizes: EngineConfig, bursts: &[Vec<Timing>]) -> Fit {
    let rows = Vec::from_iter(bursts.iter().flat_map(|burst| rows(sizes, burst)));
    let mut expected = Vec::from_iter(rows.iter().map(|row| row.seconds));
    let mut costs = [0.0; COSTS];
    for _ in 0..REWEIGHTINGS {
        costs = solve(rows.iter().zip(&expected).map(|(row, expected)| {
            let scale = expected.max(MIN_TIME);
            let error = (row.seconds - expected).abs() / scale;
            let weight = row.weight * (HUBER_THRESHOLD / error).min(1.0) / (scale * scale);
            (row.counts, row.seconds, weight)
        }));
        expected = Vec::from_iter(rows.iter().map(|row| dot(&row.counts, &costs)));
    }
    let errors = rows.iter().zip(expected).map(|(row, expected)| {
        row.weight * (row.seconds - expected).abs() / row.seconds.max(expected).max(MIN_TIME)
    });
    Fit {
        engine: with_costs(sizes, costs),
        error: errors.sum::<f64>() / rows.iter().map(|row| row.weight).sum::<f64>(),
    }
}

fn with_costs(sizes: EngineConfig, seconds: [f64; COSTS]) -> EngineConfig {
    let seconds: [f64; COSTS] = std::array::from_fn(|cost| seconds[cost].min(MAX_COSTS[cost]));
    let time = |cost: usize| Duration::from_secs_f64(seconds[cost]);
    EngineConfig {
        step_base: time(0),
        per_prefill_token: time(1),
        per_prefill_position_ns: seconds[2] * 1e9,
        per_decoding_request: time(3),
        per_context_token: time(4),
        request_base: time(5),
        per_tokenized_token: time(6),
        ..sizes
    }
}

/// The simulated engine does the counting: a time grows by a cost as often as it includes it.
fn rows(sizes: EngineConfig, burst: &[Timing]) -> Vec<Row> {
    const UNIT: f64 = 1e-6;
    let sizes = EngineConfig {
        stream_interval: NonZeroU32::MAX,
        ..sizes
    };
    // Steps must take some time, or each request would end before the next arrived.
    let base = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
    let steps = simulate(with_costs(sizes, base), burst);
    let raised = [1, 2, 3, 4].map(|cost| {
        let mut costs = base;
        costs[cost] = UNIT;
        simulate(with_costs(sizes, costs), burst)
    });
    let row = |index: usize, time: fn(&Timing) -> f64, requests: f64| {
        let (steps, real) = (time(&steps[index]), &burst[index]);
        let [a, b, c, d] = (raised.each_ref()).map(|run| (time(&run[index]) - steps) / UNIT);
        Row {
            counts: [
                steps,
                a,
                b,
                c,
                d,
                requests,
                requests * f64::from(real.prompt),
            ],
            seconds: time(real),
            weight: 1.0 / burst.len() as f64,
        }
    };
    let all = 0..burst.len();
    let first_tokens = (all.clone())
        .filter(|_| burst.len() <= MAX_WIDTH_FOR_FIRST_TOKENS)
        .map(|index| row(index, |it| it.first_token, 1.0));
    let decodes = all.map(|index| row(index, |it| it.end_to_end - it.first_token, 0.0));
    first_tokens.chain(decodes).collect()
}
