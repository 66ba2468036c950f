//! The fleets, the workloads and the bounds. They stay fixed while Warmpath is tuned.

use std::path::Path;

use anyhow::{Context, Result};
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Length, MOONCAKE_BLOCK_SIZE, Shape, Workload};

/// The share of the best peer's sustained throughput that counts as near saturation.
pub const NEAR_SATURATION: f64 = 0.9;
const REPLICAS: usize = 8;
const SEED: u64 = 1;
/// This part of the requests comes first, at half the rate, to fill the caches. It does not count.
const WARM_UP_FRACTION: usize = 4;

pub struct Scenario {
    pub key: &'static str,
    /// `None` for the Mooncake trace.
    pub shape: Option<Shape>,
    pub requests: usize,
    /// The replicas' speeds, repeating. All else is the simulated fleet's default.
    pub speeds: &'static [f64],
    /// Each request's system prompt is one of this many, all equally likely, in place of the shape's.
    pub prefixes: Option<u64>,
    pub stream: bool,
    /// Requests a second that no router sustains.
    pub overload: f64,
    /// The bound on the p90 of the first token, in seconds.
    pub bound: f64,
    /// The fleet's clock runs at most this fast, so that real delays stay small beside a first token.
    pub max_time_scale: f64,
}

const PLAIN: Scenario = Scenario {
    key: "",
    shape: None,
    requests: 4000,
    speeds: &[1.0],
    prefixes: None,
    stream: true,
    overload: 0.0,
    bound: 1.0,
    max_time_scale: 4.0,
};

pub static SCENARIOS: [Scenario; 10] = [
    Scenario {
        key: "agents",
        shape: Some(Shape::Agents),
        overload: 44.0,
        ..PLAIN
    },
    Scenario {
        key: "mixed-speeds",
        shape: Some(Shape::Agents),
        speeds: &[1.0, 0.5],
        overload: 34.0,
        ..PLAIN
    },
    Scenario {
        key: "slow-replicas",
        shape: Some(Shape::Agents),
        requests: 2000,
        speeds: &[0.81, 0.27],
        overload: 26.0,
        bound: 2.0,
        ..PLAIN
    },
    Scenario {
        key: "chat-trace",
        requests: 3000,
        overload: 9.0,
        bound: 5.0,
        max_time_scale: 8.0,
        ..PLAIN
    },
    Scenario {
        key: "system-prompts",
        shape: Some(Shape::SystemPrompts),
        requests: 6000,
        overload: 140.0,
        ..PLAIN
    },
    Scenario {
        key: "equal-prefixes",
        shape: Some(Shape::HotPrefix),
        prefixes: Some(150),
        overload: 170.0,
        ..PLAIN
    },
    Scenario {
        key: "hot-prefix",
        shape: Some(Shape::HotPrefix),
        overload: 170.0,
        ..PLAIN
    },
    Scenario {
        key: "no-sharing",
        shape: Some(Shape::NoSharing),
        requests: 3000,
        overload: 38.0,
        max_time_scale: 8.0,
        ..PLAIN
    },
    Scenario {
        key: "long-decodes",
        shape: Some(Shape::LongDecodes),
        overload: 24.0,
        max_time_scale: 12.0,
        ..PLAIN
    },
    Scenario {
        key: "unstreamed",
        shape: Some(Shape::Chat),
        stream: false,
        overload: 56.0,
        bound: 20.0,
        max_time_scale: 12.0,
        ..PLAIN
    },
];

impl Scenario {
    pub fn named(key: &str) -> Result<&'static Self> {
        let found = SCENARIOS.iter().find(|scenario| scenario.key == key);
        found.with_context(|| format!("no workload is called {key}"))
    }

    pub fn engines(&self) -> Vec<EngineConfig> {
        // Fewer chunks leave the cores to the routers.
        let stream_interval = if self.shape == Some(Shape::LongDecodes) {
            512
        } else {
            128
        };
        let engine = EngineConfig {
            stream_interval: stream_interval.try_into().expect("it is not zero"),
            ..EngineConfig::default()
        };
        self.speeds
            .iter()
            .cycle()
            .take(REPLICAS)
            .map(|&speed| EngineConfig { speed, ..engine })
            .collect()
    }

    /// Its requests at `rate` a second, after the warm-up. A light `load` has fewer, and so takes no longer.
    pub fn workload(
        &self,
        rate: f64,
        load: Option<f64>,
        trace: Option<&Workload>,
    ) -> Result<Workload> {
        let count = (self.requests as f64
            * load.map_or(1.0, |load| (load / NEAR_SATURATION).min(1.0)))
            as usize;
        let steady = match self.shape {
            Some(shape) => Workload::generate(shape, rate, Length::Requests(count), SEED)?,
            None => {
                let trace = trace.context("this workload needs --trace")?.first(count);
                let span = trace
                    .requests()
                    .last()
                    .context("the trace is empty")?
                    .arrival;
                trace.at_speed(rate * span.as_secs_f64() / trace.requests().len() as f64)?
            }
        };
        let mut requests = steady.requests().to_vec();
        if let Some(prefixes) = self.prefixes {
            let mut rng = fastrand::Rng::with_seed(SEED);
            for request in &mut requests {
                request.messages[0].segments[0].id = rng.u64(..prefixes);
            }
        }
        let warm = requests[requests.len() / WARM_UP_FRACTION].arrival;
        requests
            .iter_mut()
            .for_each(|request| request.arrival += request.arrival.min(warm));
        Ok(Workload::new(requests))
    }
}

pub fn read_trace(path: Option<&Path>) -> Result<Option<Workload>> {
    Ok(path
        .map(|path| Workload::read_trace(path, MOONCAKE_BLOCK_SIZE))
        .transpose()?)
}

/// When the warm-up of a scenario's workload ends, in seconds.
pub fn warm_at(workload: &Workload) -> f64 {
    workload.requests()[workload.requests().len() / WARM_UP_FRACTION]
        .arrival
        .as_secs_f64()
}
