//! An engine's sizes, and the cost model that turns a batch into a step time.

use std::{num::NonZeroU32, time::Duration};

/// The shape and speed of an engine. Names follow vLLM's flags where it has one.
///
/// The defaults resemble a mid-size model on one modern GPU: about 10,500 prefill tokens a
/// second, and 10 ms a decode step alone or 21 ms with 32 requests of 12,000 tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EngineConfig {
    /// Tokens in a cache block. Default 16.
    pub block_size: NonZeroU32,
    /// Tokens that the cache holds, rounded down to whole blocks. Default 1,048,576.
    pub cache_tokens: u32,
    /// The most tokens in a prompt and its output together. Default 131,072.
    pub max_model_len: u32,
    /// The most requests that run at once. Default 256.
    pub max_num_seqs: u32,
    /// A step's token budget. Raising it makes prefill stall decoding longer. Default 2,048.
    pub max_num_batched_tokens: u32,
    /// Output tokens in each report after the first. Raising it saves CPU. Default 1.
    pub stream_interval: NonZeroU32,
    /// What every step costs: reading the weights. Default 10 ms.
    pub step_base: Duration,
    /// What a step costs for each prompt token that it computes. Default 90 µs.
    pub per_prefill_token: Duration,
    /// What a step costs for each request that it decodes. Default 100 µs.
    pub per_decoding_request: Duration,
    /// What a step costs for each token of its requests' contexts. Default 20 ns.
    pub per_context_token: Duration,
    /// Divides every step's time: 0.5 is a GPU half as fast. Default 1.
    pub speed: f64,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            block_size: const { NonZeroU32::new(16).unwrap() },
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
        }
    }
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
        let Self {
            max_model_len,
            max_num_seqs,
            max_num_batched_tokens,
            ..
        } = *self;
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

/// Settings that describe no possible engine. The message names the setting and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidConfig(String);

/// Keeps a factor on time within bounds where no `Duration` overflows.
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
    budget: u32,
    pub prefill_tokens: u32,
    pub decoding: u32,
    pub context_tokens: u64,
}

impl Batch {
    pub fn new(budget: u32) -> Self {
        Self {
            budget,
            ..Self::default()
        }
    }

    pub fn budget_left(&self) -> u32 {
        self.budget - self.prefill_tokens - self.decoding
    }
}
