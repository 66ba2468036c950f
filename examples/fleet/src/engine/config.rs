//! An engine's sizes, and the cost model that turns a batch into a step time.

use std::{num::NonZeroU32, time::Duration};

use clap::ValueEnum;

/// The size and speed of an engine, which are also flags. Names follow vLLM's where it has one.
///
/// The defaults resemble a mid-size model on one modern GPU: about 10,500 prefill tokens a
/// second, and 10 ms a decode step alone or 21 ms with 32 requests of 12,000 tokens.
#[derive(Clone, Copy, Debug, PartialEq, clap::Args)]
#[command(about = None, long_about = None, arg = preset_flag())]
pub struct EngineConfig {
    /// Tokens in one block of the KV cache.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.block_size)]
    pub block_size: NonZeroU32,
    /// Tokens that each replica's KV cache holds, rounded down to whole blocks.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.cache_tokens, default_value_ifs = by_preset(|it| it.cache_tokens))]
    pub cache_tokens: u32,
    /// Tokens that each replica also keeps in host memory, as under vLLM's offloading connector.
    /// They include those in its KV cache. A replica with such a tier can pull from another's.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.host_cache_tokens)]
    pub host_cache_tokens: u32,
    /// The most tokens in a prompt and its output together.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_model_len, default_value_ifs = by_preset(|it| it.max_model_len))]
    pub max_model_len: u32,
    /// The most requests that a replica runs at once.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_num_seqs)]
    pub max_num_seqs: u32,
    /// The most tokens in one engine step, for prefill and decoding together. A higher limit lets
    /// prefill stall decoding for longer.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.max_num_batched_tokens, default_value_ifs = by_preset(|it| it.max_num_batched_tokens))]
    pub max_num_batched_tokens: u32,
    /// Tokens in each streamed chunk after the first. A higher number saves CPU.
    #[arg(long, value_name = "N", default_value_t = DEFAULT.stream_interval)]
    pub stream_interval: NonZeroU32,
    /// The time that every engine step takes, however small its batch.
    #[arg(long = "step-base-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "10000", default_value_ifs = by_preset(|it| in_micros(it.step_base)))]
    pub step_base: Duration,
    /// The time added to a step for each prompt token that it computes.
    #[arg(long = "per-prefill-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "90", default_value_ifs = by_preset(|it| in_micros(it.per_prefill_token)))]
    pub per_prefill_token: Duration,
    /// The time added to each prompt token that a step computes, for each token before it. This
    /// makes the end of a long prompt slower than its start.
    #[arg(long, value_name = "NANOSECONDS", default_value_t = DEFAULT.per_prefill_position_ns, default_value_ifs = by_preset(|it| it.per_prefill_position_ns))]
    pub per_prefill_position_ns: f64,
    /// The time added to a step for each request that it decodes.
    #[arg(long = "per-decoding-request-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "100", default_value_ifs = by_preset(|it| in_micros(it.per_decoding_request)))]
    pub per_decoding_request: Duration,
    /// The time added to a step for each token in its requests' contexts.
    #[arg(long = "per-context-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "0.02", default_value_ifs = by_preset(|it| in_micros(it.per_context_token)))]
    pub per_context_token: Duration,
    /// The time that every request spends in the API server before it can join a step.
    #[arg(long = "request-base-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "0")]
    pub request_base: Duration,
    /// The time added to that for each token of the prompt, cached or not.
    #[arg(long = "per-tokenized-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "0")]
    pub per_tokenized_token: Duration,
    /// The time to load a token from host memory.
    #[arg(long = "per-loaded-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "1.2")]
    pub per_loaded_token: Duration,
    /// The time that every pull from a peer takes, however small.
    #[arg(long = "pull-base-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "26000")]
    pub pull_base: Duration,
    /// The time to pull a token into host memory, from where it must still be loaded.
    #[arg(long = "per-pulled-token-us", value_name = "MICROSECONDS", value_parser = micros, default_value = "3")]
    pub per_pulled_token: Duration,
    /// Divides every step's time: 0.5 is a GPU half as fast.
    #[arg(skip = DEFAULT.speed)]
    pub speed: f64,
}

const DEFAULT: EngineConfig = EngineConfig {
    block_size: NonZeroU32::new(16).unwrap(),
    cache_tokens: 1 << 20,
    host_cache_tokens: 0,
    max_model_len: 1 << 17,
    max_num_seqs: 256,
    max_num_batched_tokens: 2048,
    stream_interval: NonZeroU32::MIN,
    step_base: Duration::from_millis(10),
    per_prefill_token: Duration::from_micros(90),
    per_prefill_position_ns: 0.0,
    per_decoding_request: Duration::from_micros(100),
    per_context_token: Duration::from_nanos(20),
    request_base: Duration::ZERO,
    per_tokenized_token: Duration::ZERO,
    per_loaded_token: Duration::from_nanos(1200),
    pull_base: Duration::from_millis(26),
    per_pulled_token: Duration::from_micros(3),
    speed: 1.0,
};

impl Default for EngineConfig {
    fn default() -> Self {
        DEFAULT
    }
}

/// Hardware whose costs are fitted to llm-d's measurements of Qwen3-Coder-480B in FP8 on vLLM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Preset {
    /// Eight H200s for each replica
    H200,
    /// Eight B200s for each replica
    B200,
}

fn preset_flag() -> clap::Arg {
    clap::Arg::new("preset")
        .long("preset")
        .value_name("NAME")
        .value_parser(clap::value_parser!(Preset))
        .help("Take the defaults of the engine's flags from measurements of Qwen3-Coder-480B on this hardware")
}

/// A flag's default under each `--preset`.
fn by_preset<T: ToString>(
    field: fn(EngineConfig) -> T,
) -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    // Clap takes only static strings.
    let leak = |text: String| &*text.leak();
    Preset::value_variants().iter().filter_map(move |preset| {
        let name = preset.to_possible_value()?.get_name().to_owned();
        let value = field(EngineConfig::preset(*preset)).to_string();
        Some(("preset", leak(name), leak(value)))
    })
}

fn in_micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn micros(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().map_or(f64::NAN, |micros: f64| micros / 1e6);
    Duration::try_from_secs_f64(seconds).map_err(|_| "expected a number of microseconds, 0 or more")
}

impl EngineConfig {
    /// The engine of `--preset`. Decoding was measured only on the B200, so both use its costs.
    pub fn preset(preset: Preset) -> Self {
        let (cache_tokens, micros_per_token, per_prefill_position_ns) = match preset {
            Preset::H200 => (2_209_344, 34, 0.64),
            Preset::B200 => (3_403_712, 26, 0.28),
        };
        Self {
            cache_tokens,
            max_model_len: 1 << 18,
            max_num_batched_tokens: 8192,
            step_base: Duration::from_millis(7),
            per_prefill_token: Duration::from_micros(micros_per_token),
            per_prefill_position_ns,
            per_decoding_request: Duration::ZERO,
            per_context_token: Duration::from_nanos(6),
            ..DEFAULT
        }
    }

    /// Blocks in the cache.
    pub fn cache_blocks(&self) -> usize {
        (self.cache_tokens / self.block_size) as usize
    }

    /// The tokens that the engine keeps on its GPU or in host memory.
    pub fn memory_tokens(&self) -> u32 {
        self.cache_tokens.max(self.host_cache_tokens)
    }

    pub(crate) fn usable_cache_tokens(&self) -> u32 {
        self.cache_tokens - self.cache_tokens % self.block_size
    }

    /// Checks that an engine can run with these settings.
    pub fn validate(&self) -> Result<(), InvalidConfig> {
        check_factor("speed", self.speed)?;
        let (max_model_len, max_num_seqs) = (self.max_model_len, self.max_num_seqs);
        let max_num_batched_tokens = self.max_num_batched_tokens;
        let cache_tokens = self.usable_cache_tokens();
        let costs = [
            self.step_base,
            self.per_prefill_token,
            self.per_decoding_request,
            self.per_context_token,
            self.request_base,
            self.per_tokenized_token,
            self.per_loaded_token,
            self.pull_base,
            self.per_pulled_token,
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
            "each part of the cost of a request, a step or a transfer must be at most an hour"
                .to_owned()
        } else if !(0.0..=1e6).contains(&self.per_prefill_position_ns) {
            let cost = self.per_prefill_position_ns;
            format!("per_prefill_position_ns is {cost}; it must be from 0 to 1000000")
        } else {
            return Ok(());
        };
        Err(InvalidConfig(problem))
    }

    pub(super) fn step_time(&self, batch: &Batch) -> Duration {
        let seconds = self.step_base.as_secs_f64()
            + self.per_prefill_token.as_secs_f64() * f64::from(batch.prefill_tokens)
            + self.per_prefill_position_ns / 1e9 * batch.prefill_positions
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
    /// The sum of the prefilled tokens' positions in their prompts.
    pub prefill_positions: f64,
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

    fn parse(line: &str) -> EngineConfig {
        let command = EngineConfig::augment_args(clap::Command::new("fleet"));
        EngineConfig::from_arg_matches(&command.get_matches_from(line.split(' '))).unwrap()
    }

    #[test]
    fn the_flags_default_to_the_default_engine() {
        assert_eq!(parse("fleet"), EngineConfig::default());
    }

    #[test]
    fn a_preset_sets_the_flags_that_are_not_given() {
        assert_eq!(
            parse("fleet --preset b200"),
            EngineConfig::preset(Preset::B200)
        );
        let expected = EngineConfig {
            cache_tokens: 500_000,
            ..EngineConfig::preset(Preset::H200)
        };
        assert_eq!(parse("fleet --cache-tokens 500000 --preset h200"), expected);
    }
}
