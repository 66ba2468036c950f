//! A whole calibration: measure, fit and check.

use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;

use super::bursts::{Bursts, Measurements};
use super::check::{Check, CheckTraffic, PARTS};
use super::client::{CalibrationError, Client, EngineLimits, MIN_CONTEXT, Server};
use super::fit::{Fit, fit};

/// The share of the time for the check. The bursts get the rest.
const CHECK_SHARE: f64 = 1.0 / 3.0;
/// The most series of bursts after each part of the check, for an engine that answers in no time.
const MAX_SERIES: usize = 8;
/// The budgets of tokens in a step that are tried.
const BUDGETS: [u32; 9] = [256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768, 65_536];

/// A simulated engine that behaves like a real one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Calibration {
    /// Its settings. Those of the host tier are the defaults.
    pub engine: EngineConfig,
    /// How close it comes.
    pub check: Check,
    /// For the user: what could not be measured.
    pub notes: Vec<String>,
}

/// Measures an idle engine for about `duration`. A new `seed` gives prompts that it has not cached.
pub fn calibrate(
    server: &mut dyn Server,
    mut limits: EngineLimits,
    duration: Duration,
    seed: u64,
) -> Result<Calibration, CalibrationError> {
    let whole_blocks = limits.cache_tokens - limits.cache_tokens % limits.block_size;
    limits.max_model_len = limits.max_model_len.min(whole_blocks);
    if limits.max_model_len < MIN_CONTEXT {
        return Err(CalibrationError::ShortContext(limits.max_model_len));
    }
    let budgets = (limits.max_num_batched_tokens).map_or(BUDGETS.into(), |given| vec![given]);
    let largest = budgets[budgets.len() - 1];
    sizes(limits, 1, largest).validate()?;

    let seconds = duration.as_secs_f64();
    let client = Client::new(server, limits.max_model_len, seed);
    let mut bursts = Bursts::start(client, limits, seconds)?;
    let found = &bursts.found;
    let rough = fit(sizes(limits, running(found), largest), &found.bursts).engine;
    let mut traffic = CheckTraffic::new(rough, found, CHECK_SHARE * seconds);
    let started = bursts.client.elapsed;
    for part in 1..=PARTS {
        traffic.send_part(&mut bursts.client)?;
        // The last series runs over, so it starts no later than this.
        let end = started + (0.95 * seconds - started) * f64::from(part) / f64::from(PARTS);
        for series in 0..MAX_SERIES {
            if (part, series) == (1, 0) || bursts.client.elapsed < end {
                bursts.send_more()?;
            }
        }
    }

    let found = &bursts.found;
    let candidates = budgets
        .iter()
        .map(|&budget| sizes(limits, running(found), budget));
    let valid = candidates.filter(|sizes| sizes.validate().is_ok());
    let fits = Vec::from_iter(valid.map(|sizes| fit(sizes, &found.bursts)));
    // Budgets that no burst filled fit equally well. The first is the least that the engine has.
    let best = fits.iter().min_by(|a, b| a.error.total_cmp(&b.error));
    let best = best.expect("the largest budget is valid");
    Ok(Calibration {
        engine: best.engine,
        check: traffic.compare(best.engine),
        notes: notes(limits, found, best, &fits),
    })
}

/// The engine's limit on running requests, or else a guess that no burst contradicts.
fn running(found: &Measurements) -> u32 {
    match found.is_running_limited {
        true => found.most_running,
        false => (found.most_running).max(EngineConfig::default().max_num_seqs),
    }
}

fn sizes(limits: EngineLimits, running: u32, budget: u32) -> EngineConfig {
    EngineConfig {
        block_size: limits.block_size,
        cache_tokens: limits.cache_tokens,
        max_model_len: limits.max_model_len,
        max_num_seqs: limits.max_num_seqs.unwrap_or(running.min(budget).max(1)),
        max_num_batched_tokens: budget,
        ..EngineConfig::default()
    }
}

fn notes(limits: EngineLimits, found: &Measurements, best: &Fit, fits: &[Fit]) -> Vec<String> {
    let (engine, mut notes) = (best.engine, Vec::new());
    if limits.max_num_seqs.is_none() && !found.is_running_limited {
        notes.push(format!(
            "the engine ran {} requests at once and showed no limit, so max_num_seqs is assumed to be {}",
            found.most_running, engine.max_num_seqs
        ));
    }
    let is_unbounded = fits.last().is_some_and(|last| last.error == best.error);
    if limits.max_num_batched_tokens.is_none() && is_unbounded {
        notes.push(format!(
            "no burst filled a step, so max_num_batched_tokens may be more than {}",
            engine.max_num_batched_tokens
        ));
    }
    if found.longest_prompt < engine.max_model_len / 2 {
        notes.push(format!(
            "the longest prompt had {} tokens, so the times of longer ones are extrapolated",
            found.longest_prompt
        ));
    }
    if !found.has_prefix_cache {
        notes
            .push("the engine showed no prefix cache, but the simulated one always has one".into());
    }
    notes
}
