//! A profile: a YAML file of the simulated engine's flags, which `calibrate` writes.
//!
//! Its keys are the flags' names, so it is read by turning it into flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, Id};
use serde_json::Value;
use warmpath_fleet::engine::EngineConfig;

use crate::system::files::read_document;

const FLAG: &str = "profile";

pub fn flag() -> Arg {
    Arg::new(FLAG)
        .long(FLAG)
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .conflicts_with("preset")
        .help_heading("Engine")
        .help("Take the defaults of the engine's flags from this file, which `warmpath calibrate` writes")
}

/// The flags that a command's `--profile` adds to those that it was `given`.
pub fn flags(given: &ArgMatches) -> Result<Vec<String>> {
    let Ok(Some(path)) = given.try_get_one::<PathBuf>(FLAG) else {
        return Ok(Vec::new());
    };
    let is_absent = |id: &str| given.value_source(id) != Some(ValueSource::CommandLine);
    let settings = read(&read_document(path)?).with_context(|| path.display().to_string())?;
    let settings = settings.into_iter().filter(|(id, _)| is_absent(id));
    Ok(settings.map(|(_, flag)| flag).collect())
}

/// Each setting as its argument's id, and as a flag with its value.
pub fn read(document: &Value) -> Result<Vec<(String, String)>> {
    let settings = document.as_object().filter(|it| !it.is_empty());
    let settings =
        settings.context("a profile must be a map of settings, such as `cache_tokens: 400000`")?;
    let (keys, mut engine) = (keys(), engine());
    let read = |(key, value): (&String, _)| setting(key, value, &keys, &mut engine);
    settings.iter().map(read).collect()
}

/// The engine that the profile in this file describes.
pub fn read_engine(path: &Path) -> Result<EngineConfig> {
    let settings = read(&read_document(path)?).with_context(|| path.display().to_string())?;
    let given = engine().try_get_matches_from(settings.into_iter().map(|(_, flag)| flag))?;
    Ok(EngineConfig::from_arg_matches(&given)?)
}

/// Each key that a profile may have, with its argument's id.
pub fn keys() -> Vec<(String, Id)> {
    let key = |flag: &Arg| Some((flag.get_long()?.replace('-', "_"), flag.get_id().clone()));
    let engine = engine();
    let arguments = engine.get_arguments().filter(|it| it.get_id() != "preset");
    arguments.filter_map(key).collect()
}

fn engine() -> Command {
    EngineConfig::augment_args(Command::new(FLAG).no_binary_name(true))
}

fn setting(
    key: &str,
    value: &Value,
    keys: &[(String, Id)],
    engine: &mut Command,
) -> Result<(String, String)> {
    let Some((_, id)) = keys.iter().find(|(known, _)| known == key) else {
        let known = Vec::from_iter(keys.iter().map(|(known, _)| known.as_str())).join(", ");
        bail!("unknown key {key:?}; the keys are {known}");
    };
    let number = match value {
        Value::String(text) => text.trim().parse().ok(),
        value => value.as_f64(),
    };
    ensure!(!value.is_null(), "{key} has no value");
    let number = number
        .with_context(|| format!("{key} is {value}; write a plain number, such as 2048 or 0.5"))?;
    let flag = format!("--{}={number}", key.replace('_', "-"));
    if let Err(error) = engine.try_get_matches_from_mut([&flag]) {
        let cause = std::error::Error::source(&error).map(ToString::to_string);
        let cause = cause.unwrap_or_else(|| error.kind().to_string());
        return Err(anyhow!("{key} cannot be {number}: {cause}"));
    }
    Ok((id.to_string(), flag))
}

/// The settings that a calibration finds, as the lines of a profile.
pub fn render(engine: &EngineConfig) -> String {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let sizes = [
        ("block_size", engine.block_size.get()),
        ("cache_tokens", engine.cache_tokens),
        ("max_model_len", engine.max_model_len),
        ("max_num_seqs", engine.max_num_seqs),
        ("max_num_batched_tokens", engine.max_num_batched_tokens),
    ];
    let costs = [
        ("step_base_us", micros(engine.step_base)),
        ("per_prefill_token_us", micros(engine.per_prefill_token)),
        ("per_prefill_position_ns", engine.per_prefill_position_ns),
        (
            "per_decoding_request_us",
            micros(engine.per_decoding_request),
        ),
        ("per_context_token_us", micros(engine.per_context_token)),
        ("request_base_us", micros(engine.request_base)),
        ("per_tokenized_token_us", micros(engine.per_tokenized_token)),
    ];
    let sizes = sizes.map(|(key, size)| format!("{key}: {size}\n"));
    let costs = costs.map(|(key, cost)| format!("{key}: {}\n", rounded(cost)));
    sizes.concat() + &costs.concat()
}

/// To four significant digits.
fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
