//! An engine's sizes, and the cost model that turns a batch into a step time.

use std::{num::NonZeroU32, time::Duration};

/// The size and speed of an engine, which are also flags. Names follow vLLM's where it has one.
///
/// The defaults resemble a mid-size model on one modern GPU: about 10,500 prefill tokens a
/// second, and 10 ms a decode step alone or 21 ms with 32 requests of 12,000 tokens.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
#[command(about = None, long_about = None)]
pub struct EngineConfig {
    /// Tokens in one block of the KV cache.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.block_size)]
    pub block_size: NonZeroU32,
    /// Tokens that each replica's KV cache holds, rounded down to whole blocks.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.cache_tokens)]
    pub cache_tokens: u32,
    /// The most tokens in a prompt and its output together.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_model_len)]
    pub max_model_len: u32,
    /// The most requests that a replica runs at once.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_num_seqs)]
    pub max_num_seqs: u32,
    /// The most tokens in one engine step, for prefill and decoding together. A higher limit lets
    /// prefill stall decoding for longer.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_num_batched_tokens)]
    pub max_num_batched_tokens: u32,
    /// Tokens in each streamed chunk after the first. A higher number saves CPU.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.stream_interval)]
    pub stream_interval: NonZeroU32,
    /// The time that every engine step takes, however small its batch.
    #[arg(long = "step-base-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "10000")]
    pub step_base: Duration,
    /// The time added to a step for each prompt token that it computes.
    #[arg(long = "per-prefill-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "90")]
    pub per_prefill_token: Duration,
    /// The time added to a step for each request that it decodes.
    #[arg(long = "per-decoding-request-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "100")]
    pub per_decoding_request: Duration,
    /// The time added to a step for each token in its requests' contexts.
    #[arg(long = "per-context-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "0.02")]
    pub per_context_token: Duration,
    /// Divides every step's time: 0.5 is a GPU half as fast.
    #[arg(skip = DEFAULT.speed)]
    pub speed: f64,
}

const DEFAULT: EngineConfig = EngineConfig {
    block_size: NonZeroU32::new(16).unwrap(),
    cache_tokens: 1 << 20,
    max_model_len: 1 << 17,
    max_num_seqs: 256,
    max_num_batched_tokens: 2048,
    stream_interval: NonZeroU32::MIN,
    step_base: Duration::from_millis(10),
    per_prefill_token: Duration::from_micros(90),
    per_decoding_request: Duration::from_micros(100),
    per_context_token: Duration::from_nanos(20),
    speed: 1.0,
};

impl Default for EngineConfig {
    fn default() -> Self {
        DEFAULT
    }
}

fn micros(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().map_or(f64::NAN, |micros: f64| micros / 1e6);
    Duration::try_from_secs_f64(seconds).map_err(|_| "expected a number of microseconds, 0 or more")
}

impl EngineConfig {
    /// Blocks in the cache.
    pub fn cache_blocks(&self) -> usize {
        (self.cache_tokens / self.block_size) as usize
    }

    pub(crate) fn usable_cache_tokens(&self) -> u32 {
        self.cache_tokens - self.cache_tokens % self.block_size
    }

    pub(super) fn validate(&self) -> Result<(), InvalidConfig> {
        check_factor("speed", self.speed)?;
        let (max_model_len, max_num_seqs) = (self.max_model_len, self.max_num_seqs);
        let max_num_batched_tokens = self.max_num_batched_tokens;
        let cache_tokens = self.usable_cache_tokens();
        let costs = [
            self.step_base,
            self.per_prefill_token,
            self.per_decoding_request,
            self.per_context_token,
        ];
        let problem = if max_model_len < 2 {
            format!("max_model_len is {max_model_len}; it must be at least 2")
        } else if cache_tokens < max_model_len {
            format!(
                "a cache of {cache_tokens} tokens cannot hold one request of {max_model_len}; \
                 raise cache_tokens or lower max_model_len"
            )
        } else if !(1..=max_num_batched_tokens).contains(&max_num_seqs) {
            format!(
                "max_num_seqs is {max_num_seqs}; it must be from 1 to \
                 max_num_batched_tokens, which is {max_num_batched_tokens}"
            )
        } else if costs.iter().any(|&cost| cost > Duration::from_secs(3600)) {
            "each part of a step's cost must be at most an hour".to_owned()
        } else {
            return Ok(());
        };
        Err(InvalidConfig(problem))
    }

    pub(super) fn step_time(&self, batch: &Batch) -> Duration {
        let seconds = self.step_base.as_secs_f64()
            + self.per_prefill_token.as_secs_f64() * f64::from(batch.prefill_tokens)
            + self.per_decoding_request.as_secs_f64() * f64::from(batch.decoding)
            + self.per_context_token.as_secs_f64() * batch.context_tokens as f64;
        Duration::from_secs_f64(seconds / self.speed)
    }
}

/// Invalid engine settings. The message names the setting and says how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidConfig(String);

/// Checks that a time factor is within bounds where no `Duration` overflows.
pub(crate) fn check_factor(name: &str, value: f64) -> Result<(), InvalidConfig> {
    if (1e-3..=1e6).contains(&value) {
        return Ok(());
    }
    Err(InvalidConfig(format!(
        "{name} is {value}; it must be from 0.001 to 1000000"
    )))
}

/// The work of one step.
#[derive(Debug, Default)]
pub(super) struct Batch {
    pub budget: u32,
    pub prefill_tokens: u32,
    pub decoding: u32,
    pub context_tokens: u64,
}

impl Batch {
    pub fn budget_left(&self) -> u32 {
        self.budget - self.prefill_tokens - self.decoding
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    #[test]
    fn the_flags_default_to_the_default_engine() {
        let command = EngineConfig::augment_args(clap::Command::new("fleet"));
        let parsed = EngineConfig::from_arg_matches(&command.get_matches_from(["fleet"]));
        assert_eq!(parsed.unwrap(), EngineConfig::default());
    }
}
