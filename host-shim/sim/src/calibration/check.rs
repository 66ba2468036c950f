//! Compares the fitted engine with the real one on Poisson arrivals, which the fit has not seen.
//!
//! They are sent in parts between the bursts, so that both meet the same drift in a machine's speed.

use std::time::Duration;

use rand::RngExt;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::Latency;

use super::bursts::Measurements;
use super::client::{CalibrationError, Client};
use super::timing::{Timing, duration, simulate};

pub const PARTS: u32 = 3;
/// The load, as a share of the engine's throughput. Requests queue, but the queue does not grow.
const LOAD: f64 = 0.5;
const OUTPUT_TOKENS: u32 = 16;
/// The mean lengths of prompt to choose from. The longest is taken that leaves time for
/// `WANTED_REQUESTS`.
const PROMPT_TOKENS: [u32; 7] = [4096, 2048, 1024, 512, 256, 128, 64];
const WANTED_REQUESTS: f64 = 60.0;
/// The limits for the requests of one part.
const MIN_REQUESTS: usize = 4;
const MAX_REQUESTS: usize = 1000;
/// Faster arrivals would measure the API server.
const MAX_RATE: f64 = 50.0;

/// The same requests on the real engine and on the simulated one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Check {
    /// How many requests there were.
    pub requests: usize,
    /// Their mean rate, in requests a second.
    pub rate: f64,
    /// The real times to the first token, and the simulated ones.
    pub first_token: [Latency; 2],
    /// The real times to the end of the reply, and the simulated ones.
    pub end_to_end: [Latency; 2],
}

/// The requests of the check, and the real engine's times for them.
pub struct CheckTraffic {
    mean_prompt: u32,
    shared_start: u32,
    rate: f64,
    /// The requests in each part.
    count: usize,
    parts: Vec<Vec<Timing>>,
}

impl CheckTraffic {
    /// About `seconds` of traffic for an engine like `rough`. No prompt is longer than a burst's.
    pub fn new(rough: EngineConfig, found: &Measurements, seconds: f64) -> Self {
        let lengths = PROMPT_TOKENS.map(|tokens| tokens.min(found.longest_prompt * 2 / 3));
        let loads = lengths.map(|it| (it, (LOAD * throughput(rough, it)).min(MAX_RATE)));
        let in_time = loads
            .iter()
            .find(|(_, rate)| rate * seconds >= WANTED_REQUESTS);
        let (mean_prompt, rate) = *in_time.unwrap_or(&loads[loads.len() - 1]);
        let count = (rate * seconds / f64::from(PARTS)) as usize;
        Self {
            mean_prompt,
            shared_start: found.shared_start,
            rate,
            count: count.clamp(MIN_REQUESTS, MAX_REQUESTS),
            parts: Vec::new(),
        }
    }

    pub fn send_part(&mut self, client: &mut Client) -> Result<(), CalibrationError> {
        let (mut next, tokens) = (Duration::ZERO, self.mean_prompt);
        let requests = Vec::from_iter((0..self.count).map(|_| {
            let arrival = next;
            next += Duration::from_secs_f64(-(1.0 - client.rng.random::<f64>()).ln() / self.rate);
            let tokens = client.rng.random_range(tokens / 2..=tokens * 3 / 2);
            (arrival, vec![client.text(tokens)])
        }));
        let part = client.send(requests, OUTPUT_TOKENS, self.shared_start)?;
        self.parts.push(part);
        Ok(())
    }

    /// Some part must have been sent.
    pub fn compare(&self, engine: EngineConfig) -> Check {
        let real = self.parts.concat();
        let simulated = Vec::from_iter(self.parts.iter().flat_map(|part| simulate(engine, part)));
        let both = |time: fn(&Timing) -> f64| {
            [&real, &simulated]
                .map(|run| Latency::of(run.iter().map(time).collect()).expect("there are requests"))
        };
        Check {
            requests: real.len(),
            rate: self.rate,
            first_token: both(|it| it.first_token),
            end_to_end: both(|it| it.end_to_end),
        }
    }
}

/// The requests a second that the engine answers when it has a few at once.
fn throughput(engine: EngineConfig, prompt: u32) -> f64 {
    let request = Timing {
        prompt,
        output: OUTPUT_TOKENS,
        ..Timing::default()
    };
    let burst = [request; 8];
    burst.len() as f64 / duration(&simulate(engine, &burst))
}
