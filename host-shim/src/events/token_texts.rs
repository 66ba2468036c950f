//! The text of each token. The table is read for every token that an engine stores, so it is flat.

use hashbrown::HashMap;

/// Tokens from this id on have no text. The largest vocabularies are a quarter of this size.
const MAX_TOKENS: usize = 1 << 20;
const INLINE_BYTES: usize = 15;
/// Special lengths: the text is in [`TokenTexts::long`], or has not been fetched.
const LONG: u8 = u8::MAX - 1;
const UNKNOWN: u8 = u8::MAX;

#[derive(Default)]
pub struct TokenTexts {
    by_token: Vec<Piece>,
    long: HashMap<u32, Box<str>>,
}

/// What lies before the first token that has no text.
#[derive(Debug, PartialEq)]
pub struct Exact {
    pub tokens: usize,
    pub bytes: usize,
}

/// A token's text. Its size is fixed, so that copying it needs neither a call nor a branch.
#[derive(Clone, Copy)]
struct Piece {
    bytes: [u8; INLINE_BYTES],
    length: u8,
}

impl TokenTexts {
    /// `text` is empty for a token that is only a part of a character.
    pub fn insert(&mut self, token: u32, text: &str) {
        let (index, mut piece) = (token as usize, Piece::UNKNOWN);
        if index >= MAX_TOKENS {
            return;
        }
        self.by_token
            .resize(self.by_token.len().max(index + 1), piece);
        if let Some(bytes) = piece.bytes.get_mut(..text.len()) {
            bytes.copy_from_slice(text.as_bytes());
            piece.length = text.len() as u8;
        } else {
            self.long.insert(token, text.into());
            piece.length = LONG;
        }
        self.by_token[index] = piece;
    }

    pub fn lacks(&self, token: u32) -> bool {
        (token as usize) < MAX_TOKENS && self.get(token).length == UNKNOWN
    }

    /// Appends the text of `tokens`, with a replacement character for each that has none.
    pub fn detokenize(&self, tokens: &[u32], text: &mut Vec<u8>) -> Exact {
        let mut exact = None;
        for (count, token) in tokens.iter().enumerate() {
            let piece = self.get(*token);
            match piece.length {
                0 | UNKNOWN => {
                    exact.get_or_insert(Exact {
                        tokens: count,
                        bytes: text.len(),
                    });
                    text.extend_from_slice("\u{fffd}".as_bytes());
                }
                LONG => text.extend_from_slice(self.long[token].as_bytes()),
                length => {
                    let end = text.len() + usize::from(length);
                    text.extend_from_slice(&piece.bytes);
                    text.truncate(end);
                }
            }
        }
        exact.unwrap_or(Exact {
            tokens: tokens.len(),
            bytes: text.len(),
        })
    }

    fn get(&self, token: u32) -> &Piece {
        self.by_token.get(token as usize).unwrap_or(&Piece::UNKNOWN)
    }
}

impl Piece {
    const UNKNOWN: Self = Self {
        bytes: [0; INLINE_BYTES],
        length: UNKNOWN,
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_of_any_length_are_detokenized_exactly_up_to_the_first_without_text() {
        let mut table = TokenTexts::default();
        let texts = ["é", &"a".repeat(15), &"b".repeat(16), ""];
        for (token, text) in [9, 2, 700, 3].into_iter().zip(texts) {
            table.insert(token, text);
        }
        table.insert(u32::MAX, "beyond");
        for stop in [3, 4, 701, u32::MAX] {
            let mut text = Vec::new();
            let exact = table.detokenize(&[9, 2, 700, stop, 9], &mut text);
            assert_eq!((exact.tokens, exact.bytes), (3, texts.concat().len()));
            assert_eq!(text, (texts.concat() + "\u{fffd}é").as_bytes());
            assert_eq!(table.lacks(stop), matches!(stop, 4 | 701));
        }
    }
}
