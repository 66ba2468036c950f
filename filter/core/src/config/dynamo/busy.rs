//! The load beyond which Dynamo gives a worker no more requests.

use serde::Deserialize;

use crate::config::checks::require_range;
use crate::model::Candidate;
use crate::model::settings::{ConfigError, require};

/// A typical step of vLLM and SGLang on a large GPU.
const UNKNOWN_BATCH_TOKENS: u64 = 8192;

/// The load beyond which a replica gets no more requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(in crate::config) struct BusyThreshold {
    /// A replica whose running requests occupy more than this share of its KV cache gets no more,
    /// from 0 to 1.
    active_decode_blocks: Option<f64>,
    /// A replica with more tokens to prefill than this multiple of `max_num_batched_tokens` gets no
    /// more requests.
    active_prefill_tokens_frac: Option<f64>,
}

impl BusyThreshold {
    pub(super) fn validate(self) -> Result<Self, ConfigError> {
        let share = self.active_decode_blocks.unwrap_or_default();
        require_range("active_decode_blocks", share, 0.0..=1.0)?;
        let is_valid = self.active_prefill_tokens_frac.unwrap_or_default() >= 0.0;
        require(is_valid, "active_prefill_tokens_frac", "must be 0 or more").map(|()| self)
    }

    pub fn is_exceeded(&self, candidate: &Candidate) -> bool {
        let by_cache = |share| candidate.pins_more_than(share);
        let by_prefill = |batches| {
            candidate.active_prefill_tokens
                > tokens_in_batches(batches, candidate.max_num_batched_tokens)
        };
        self.active_decode_blocks.is_some_and(by_cache)
            || self.active_prefill_tokens_frac.is_some_and(by_prefill)
    }
}

/// The tokens in so many steps of an engine.
pub(in crate::config) fn tokens_in_batches(
    batches: f64,
    max_num_batched_tokens: Option<u64>,
) -> u64 {
    (batches * max_num_batched_tokens.unwrap_or(UNKNOWN_BATCH_TOKENS) as f64) as u64
}
