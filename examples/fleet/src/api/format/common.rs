//! The trait that each reply format implements, and the helpers that the formats share.

use std::{fmt::Display, fmt::Write, num::NonZeroU32, ops::Range};

use serde_json::Value;

use crate::process::Usage;

/// Every reply is this sentence over and over: one token a word, and nothing to escape in JSON.
const WORDS: [&str; 8] = [
    " a", " river", " runs", " down", " to", " the", " sea", " and",
];

/// How one API writes a reply. The streaming methods append events, in the order declared.
pub trait ReplyFormat: Send + Sync {
    /// The unstreamed reply.
    fn whole(&self, usage: Usage) -> Value;

    /// Sent at once, before any prefill.
    fn accepted(&mut self, _out: &mut String) {}

    /// Sent just ahead of the first token.
    fn prefilled(&mut self, _usage: Usage, _out: &mut String) {}

    /// The tokens from `sent` up to `usage.generated`.
    fn delta(&mut self, sent: u32, usage: Usage, out: &mut String);

    /// Sent after the last token.
    fn finished(&mut self, usage: Usage, out: &mut String);
}

/// The metadata of a reply.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub id: u64,
    pub created: u64,
    pub model: String,
    pub block_size: NonZeroU32,
    pub include_usage: bool,
}

impl Envelope {
    pub fn id(&self, prefix: &str) -> String {
        format!("{prefix}{:016x}", self.id)
    }
}

pub fn words(tokens: Range<u32>) -> impl Iterator<Item = &'static str> {
    tokens.map(|index| WORDS[index as usize % WORDS.len()])
}

pub fn text(tokens: Range<u32>) -> String {
    words(tokens).collect()
}

pub fn data(out: &mut String, data: impl Display) {
    // Writing to a string cannot fail.
    let _ = write!(out, "data: {data}\n\n");
}

/// An event that is named after its `type`.
pub fn named_event(out: &mut String, event: &Value) {
    out.extend(["event: ", event["type"].as_str().unwrap_or_default(), "\n"]);
    data(out, event);
}
