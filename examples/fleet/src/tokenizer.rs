//! A word-piece rule that stands in for a tokeniser, and a chat template over it.
//!
//! A token is an optional space followed by either up to six letters and digits or any one other
//! byte. Its id is a hash of those bytes. No vocabulary is needed, and token boundaries bear no
//! relation to a router's byte blocks, just as with a real model.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

const MAX_PIECE: usize = 6;
const VOCABULARY: u32 = 1 << 17;
const TURN_START: u32 = 1;
const TURN_END: u32 = 2;
const FIRST_ORDINARY_ID: u32 = 3;

/// What an image costs, whatever its size in bytes.
const IMAGE_TOKENS: u64 = 256;

/// Starts a system block that Claude Code changes on every request, and that engines drop.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// Token ids under construction.
#[derive(Debug, Default)]
pub(crate) struct Tokens(pub Vec<u32>);

impl Tokens {
    pub fn text(&mut self, text: &str) {
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii();
        let mut rest = text.as_bytes();
        self.0.reserve(rest.len() / 4);
        while let Some(&first) = rest.first() {
            let space = usize::from(first == b' ');
            let word = rest[space..]
                .iter()
                .take(MAX_PIECE)
                .take_while(|byte| is_word(byte));
            let length = (space + word.count().max(1)).min(rest.len());
            let (piece, after) = rest.split_at(length);
            self.push_hash(xxh3_64(piece));
            rest = after;
        }
    }

    /// Renders one turn of a conversation, at a cost of three tokens beyond its content.
    pub fn turn<'a>(&mut self, role: &str, contents: impl IntoIterator<Item = &'a Value>) {
        self.open_turn(role);
        for content in contents {
            self.content(content);
        }
        self.0.push(TURN_END);
    }

    pub fn open_turn(&mut self, role: &str) {
        self.0.push(TURN_START);
        self.push_hash(xxh3_64(role.as_bytes()));
    }

    /// Renders what a model would see of a string, a list of parts, a tool or a tool call.
    fn content(&mut self, content: &Value) {
        match content {
            Value::Null => {}
            Value::String(text) if text.starts_with(BILLING_HEADER) => {}
            Value::String(text) => self.text(text),
            Value::Array(parts) => parts.iter().for_each(|part| self.content(part)),
            Value::Object(_) if is_image(content) => {
                let image = xxh3_64(content.to_string().as_bytes());
                (0..IMAGE_TOKENS).for_each(|patch| self.push_hash(image ^ patch));
            }
            Value::Object(fields) => {
                let mut shown: Vec<_> = fields
                    .iter()
                    .filter(|(key, _)| !matches!(key.as_str(), "role" | "type" | "cache_control"))
                    .collect();
                // `serde_json` keeps the writer's order if any crate in the build asks it to.
                shown.sort_by_key(|&(key, _)| key);
                shown.into_iter().for_each(|(_, value)| self.content(value));
            }
            Value::Bool(_) | Value::Number(_) => self.text(&content.to_string()),
        }
    }

    fn push_hash(&mut self, hash: u64) {
        self.0
            .push(FIRST_ORDINARY_ID + hash as u32 % (VOCABULARY - FIRST_ORDINARY_ID));
    }
}

fn is_image(part: &Value) -> bool {
    matches!(
        part["type"].as_str(),
        Some("image" | "image_url" | "input_image")
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn count(text: &str) -> usize {
        let mut tokens = Tokens::default();
        tokens.text(text);
        tokens.0.len()
    }

    fn turn(message: Value) -> Vec<u32> {
        let mut tokens = Tokens::default();
        tokens.turn("user", [&message]);
        tokens.0
    }

    #[test]
    fn words_split_into_pieces_and_punctuation_stands_alone() {
        assert_eq!(count(""), 0);
        assert_eq!(count("What is a river?"), 5);
        assert_eq!(count("internationalisation"), 4);
        assert_eq!(count("he said \"no\"\n "), 7);
        assert_eq!(count("日本語です"), 3);
    }

    #[test]
    fn markers_that_engines_drop_change_nothing() {
        let marked = json!([
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f3a"},
            {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
        ]);
        assert_eq!(turn(marked), turn(json!("Hello")));
    }

    #[test]
    fn images_differ_but_cost_the_same() {
        let image = |url: &str| turn(json!([{"type": "image_url", "image_url": {"url": url}}]));
        let (small, large) = (image("a"), image(&"b".repeat(100_000)));
        assert_eq!(small.len(), large.len());
        assert_ne!(small, large);
    }
}
