//! Turns served requests into a trace in Mooncake's format, from which no prompt can be guessed.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmpath_core::Time;
use warmpath_core::model::TOKEN_ID_WEIGHT;
use warmpath_core::model::messages::ServedRequest;
use warmpath_loadgen::MOONCAKE_BLOCK_SIZE;

/// Every JSON parser keeps this many bits of a number.
const ID_BITS: u32 = 53;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// In milliseconds since the recording began.
    pub timestamp: u64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
    /// From the arrival until the shim heard of the end. The pause before the next turn starts then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    duration_ms: Option<u64>,
}

pub struct Recording {
    began: Time,
    /// Its random key is never stored, so no id can be checked against a guessed prompt.
    hasher: RandomState,
    /// By model, as first seen. If a ratio changed, the boundaries of the blocks would move.
    bytes_per_token: HashMap<u64, f64>,
}

impl Recording {
    pub fn new(began: Time) -> Self {
        Self {
            began,
            hasher: RandomState::new(),
            bytes_per_token: HashMap::new(),
        }
    }

    /// `None` for a request that arrived before the recording began. `learned` is the current
    /// estimate of its model's bytes per token.
    pub fn line(&mut self, served: &ServedRequest, learned: f64, now: Time) -> Option<Line> {
        let ServedRequest { prompt, weight, .. } = served;
        let elapsed = Duration::from_nanos(prompt.stamp.checked_sub(self.began.as_nanos())?);
        // Clients choose model names, so the names are hashed into a bounded number of entries.
        let model = self.hasher.hash_one(&served.model) % 4096;
        let ratio = match served.tokens.checked_mul(TOKEN_ID_WEIGHT) == Some(*weight) {
            true => f64::from(TOKEN_ID_WEIGHT),
            false => *self.bytes_per_token.entry(model).or_insert(learned),
        };
        let input_length = ((f64::from(*weight) / ratio).ceil() as u32).max(1);
        let id = |block: u32| {
            let end = f64::from(block) * f64::from(MOONCAKE_BLOCK_SIZE.get()) * ratio;
            let covering = prompt.ends.partition_point(|own| f64::from(*own) < end);
            let id = match prompt.hashes.get(covering) {
                Some(hash) => self.hasher.hash_one((block, hash)),
                // A prompt's partial last block is shared only with identical prompts.
                None => self.hasher.hash_one((block, prompt.hashes.last(), weight)),
            };
            id >> (u64::BITS - ID_BITS)
        };
        let blocks = input_length.div_ceil(MOONCAKE_BLOCK_SIZE.get());
        Some(Line {
            timestamp: elapsed.as_millis() as u64,
            input_length,
            output_length: served.output_tokens,
            hash_ids: (1..=blocks).map(id).collect(),
            duration_ms: Some(now.since(self.began).saturating_sub(elapsed).as_millis() as u64),
        })
    }
}

#[cfg(test)]
mod tests {
    use warmpath_core::model::messages::CachedPrefix;

    use super::*;

    fn ended() -> Time {
        Time::after_origin(Duration::from_secs(4))
    }

    /// Blocks of 256 bytes, of which those from `fork` on belong to `branch`.
    fn served(blocks: u32, fork: u32, branch: u64) -> ServedRequest {
        let hash = |block| u64::from(block) + if block < fork { 0 } else { branch << 32 };
        ServedRequest {
            prompt: CachedPrefix {
                stamp: 2_500_000_000,
                hashes: (0..blocks).map(hash).collect(),
                ends: (1..=blocks).map(|block| block * 256).collect(),
                ..CachedPrefix::default()
            },
            weight: blocks * 256 + 100,
            tokens: 1,
            output_tokens: 7,
            model: None,
        }
    }

    #[test]
    fn prompts_share_the_ids_of_their_common_start_even_as_the_ratio_moves() {
        let mut recording = Recording::new(Time::after_origin(Duration::from_secs(1)));
        // At five bytes a token, an id stands for ten blocks.
        let first = recording.line(&served(35, 25, 1), 5.0, ended()).unwrap();
        let second = recording.line(&served(35, 25, 2), 3.0, ended()).unwrap();
        assert_eq!(
            (first.timestamp, first.input_length, first.output_length),
            (1500, 1812, 7)
        );
        assert_eq!(first.duration_ms, Some(1500));
        let agree = first
            .hash_ids
            .iter()
            .zip(&second.hash_ids)
            .map(|(a, b)| a == b);
        assert_eq!(Vec::from_iter(agree), [true, true, false, false]);
    }

    #[test]
    fn two_recordings_have_no_id_in_common() {
        let ids = || {
            Recording::new(Time::default())
                .line(&served(20, 0, 0), 4.0, ended())
                .unwrap()
                .hash_ids
        };
        let (first, second) = (ids(), ids());
        assert!(first.iter().all(|id| !second.contains(id)));
    }

    #[test]
    fn what_arrived_earlier_is_left_out() {
        let mut recording = Recording::new(Time::after_origin(Duration::from_secs(3)));
        assert_eq!(recording.line(&served(1, 0, 0), 4.0, ended()), None);
    }
}
