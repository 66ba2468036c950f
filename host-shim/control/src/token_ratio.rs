//! Bytes of text for each token, learned without a tokenizer and without seeing a prompt.
//!
//! Cache events give both figures for the same text. Without events, two counts are compared.
//! The filters count the bytes of the prompts that they send to a replica, and the engine counts
//! its prompts' tokens. While both count the same number of prompts, they count the same prompts.
//! Failing that, the usage in a sample of the replies gives the tokens.

use std::collections::BTreeMap;

use warmpath_core::model::messages::Traffic;

use crate::kv_events::TextSize;

const MIN_PROMPTS: f64 = 8.0;
/// The counts may differ by this share, as the two sides are not read at the same moment.
const TOLERANCE: f64 = 0.1;
/// The share of the counts that is kept at each poll that finds new prompts.
const KEPT: f64 = 0.97;
/// The ratio from cache events, or from usage, is that of about so many of the latest tokens.
const MEMORY_TOKENS: f64 = 200_000.0;
/// That ratio is used once it rests on so many tokens.
const MIN_TOKENS: f64 = 256.0;

/// The ratios of one pool's models.
#[derive(Debug, Default)]
pub struct TokenRatios {
    /// By model, where it has been learned.
    pub learned: BTreeMap<String, f64>,
    /// By model, the recent sums of each figure of a [`TextSize`].
    from_events: BTreeMap<String, [f64; 3]>,
}

impl TokenRatios {
    pub fn add_text(&mut self, model: String, text: TextSize) {
        let kept = MEMORY_TOKENS / (MEMORY_TOKENS + text.tokens as f64);
        let sums = self.from_events.entry(model).or_default();
        for (sum, more) in sums
            .iter_mut()
            .zip([text.bytes, text.tokens, text.tokens_with_tools])
        {
            *sum = *sum * kept + more as f64;
        }
    }

    /// Takes the counts of each model's replicas. Ratios are rounded, so that noise is not published.
    pub fn update(&mut self, counts: BTreeMap<&String, Vec<PromptCounts>>) {
        self.learned.retain(|model, _| counts.contains_key(model));
        for (model, counts) in counts {
            let [bytes, tokens, with_tools] =
                self.from_events.get(model).copied().unwrap_or_default();
            let read = (tokens >= MIN_TOKENS).then(|| (bytes / tokens * 50.0).round() / 50.0);
            let counted = bytes_per_token(counts.iter().copied());
            // With tools, a template adds and drops much, so only the counts fit the filter's bytes.
            let ratio = match with_tools > tokens / 2.0 {
                true => counted.or(read),
                false => read.or(counted),
            };
            if let Some(ratio) = ratio.or_else(|| from_usage(&counts)) {
                self.learned.insert(model.clone(), ratio);
            }
        }
    }
}

/// One replica's recent prompts, as both sides counted them.
#[derive(Clone, Copy, Debug, Default)]
pub struct PromptCounts {
    sent: f64,
    text_bytes: f64,
    prefilled: f64,
    /// The engine's tokens, less those that were not text.
    text_tokens: f64,
    /// The recent sums over the prompts whose usage was read.
    sampled_bytes: f64,
    sampled_tokens: f64,
}

impl PromptCounts {
    pub fn sent(&mut self, traffic: &Traffic) {
        let kept = MEMORY_TOKENS / (MEMORY_TOKENS + traffic.sampled_tokens as f64);
        self.sampled_bytes = self.sampled_bytes * kept + traffic.sampled_text_bytes as f64;
        self.sampled_tokens = self.sampled_tokens * kept + traffic.sampled_tokens as f64;
        self.sent += traffic.prefilled_prompts as f64;
        self.text_bytes += traffic.prefilled_text_bytes as f64;
        self.text_tokens -= traffic.prefilled_known_tokens as f64;
    }

    pub fn prefilled(&mut self, prompts: u64, tokens: u64) {
        if prompts > 0 {
            *self = Self {
                sent: self.sent * KEPT,
                text_bytes: self.text_bytes * KEPT,
                prefilled: (self.prefilled + prompts as f64) * KEPT,
                text_tokens: (self.text_tokens + tokens as f64) * KEPT,
                ..*self
            };
        }
    }

    fn agree(&self) -> bool {
        self.prefilled >= MIN_PROMPTS
            && (self.sent - self.prefilled).abs() <= TOLERANCE * self.prefilled
    }
}

/// The ratio over those of one model's replicas whose counts agree.
fn bytes_per_token(replicas: impl Iterator<Item = PromptCounts>) -> Option<f64> {
    let (bytes, tokens) = replicas
        .filter(PromptCounts::agree)
        .fold((0.0, 0.0), |(bytes, tokens), counts| {
            (bytes + counts.text_bytes, tokens + counts.text_tokens)
        });
    plausible(bytes, tokens)
}

fn from_usage(replicas: &[PromptCounts]) -> Option<f64> {
    let tokens: f64 = replicas.iter().map(|it| it.sampled_tokens).sum();
    let bytes = replicas.iter().map(|it| it.sampled_bytes).sum();
    plausible(bytes, tokens).filter(|_| tokens >= MIN_TOKENS)
}

fn plausible(bytes: f64, tokens: f64) -> Option<f64> {
    Some((bytes / tokens * 20.0).round() / 20.0).filter(|ratio| (1.0..=10.0).contains(ratio))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(sent: Traffic, prompts: u64, tokens: u64) -> PromptCounts {
        let mut counts = PromptCounts::default();
        counts.sent(&sent);
        counts.prefilled(prompts, tokens);
        counts
    }

    const SENT: Traffic = Traffic {
        interactive_requests: 0,
        interactive_tokens: 0,
        requests: 20,
        prompt_tokens: 0,
        cached_tokens: 0,
        reentries: 0,
        continued_streams: 0,
        cut_streams: 0,
        failures: 0,
        short_request_tokens: 0,
        pulled_tokens: 0,
        sampled_text_bytes: 0,
        sampled_tokens: 0,
        prefilled_prompts: 20,
        prefilled_text_bytes: 30_000,
        prefilled_known_tokens: 2_000,
    };

    #[test]
    fn token_ids_are_left_out_of_the_ratio() {
        assert_eq!(
            bytes_per_token([counts(SENT, 20, 12_000)].into_iter()),
            Some(3.0)
        );
    }

    #[test]
    fn events_overrule_the_counts_unless_their_prompts_have_tools() {
        for (tokens_with_tools, expected) in [(0, 5.0), (1000, 3.0)] {
            let (mut ratios, model) = (TokenRatios::default(), String::from("m"));
            let text = TextSize {
                bytes: 5000,
                tokens: 1000,
                tokens_with_tools,
            };
            ratios.add_text(model.clone(), text);
            ratios.update([(&model, vec![counts(SENT, 20, 12_000)])].into());
            assert_eq!(ratios.learned[&model], expected);
        }
    }

    #[test]
    fn without_metrics_the_usage_in_replies_gives_the_ratio_unless_it_is_absurd() {
        for (sampled_tokens, expected) in [(1000, Some(3.5)), (100, None), (9000, None)] {
            let (mut ratios, model) = (TokenRatios::default(), String::from("m"));
            let sent = Traffic {
                sampled_text_bytes: 3500,
                sampled_tokens,
                ..SENT
            };
            ratios.update([(&model, vec![counts(sent, 0, 0)])].into());
            assert_eq!(ratios.learned.get(&model).copied(), expected);
        }
    }

    #[test]
    fn a_replica_with_foreign_traffic_teaches_nothing() {
        let shared = counts(SENT, 30, 20_000);
        assert_eq!(bytes_per_token([shared].into_iter()), None);
        assert_eq!(
            bytes_per_token([shared, counts(SENT, 20, 12_000)].into_iter()),
            Some(3.0)
        );
    }
}
