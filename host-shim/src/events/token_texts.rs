//! The text of each token, in a table that is read once for every token that an engine stores.

use hashbrown::HashMap;

/// A token beyond these has no text. The largest vocabularies are a quarter of it.
const MAX_TOKENS: usize = 1 << 20;
const INLINE_BYTES: usize = 15;
/// Lengths that stand for something else.
const LONG: u8 = u8::MAX - 1;
const UNKNOWN: u8 = u8::MAX;

#[derive(Default)]
pub struct Pieces {
    by_token: Vec<Piece>,
    long: HashMap<u32, Box<str>>,
}

/// Of one size, so that a copy needs neither a call nor a branch.
#[derive(Clone, Copy)]
struct Piece {
    bytes: [u8; INLINE_BYTES],
    length: u8,
}

impl Pieces {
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

    /// Appends the text of the leading tokens that have one, and tells how many those are.
    pub fn spell(&self, tokens: &[u32], text: &mut Vec<u8>) -> usize {
        for (count, token) in tokens.iter().enumerate() {
            let piece = self.get(*token);
            match piece.length {
                0 | UNKNOWN => return count,
                LONG => text.extend_from_slice(self.long[token].as_bytes()),
                length => {
                    let end = text.len() + usize::from(length);
                    text.extend_from_slice(&piece.bytes);
                    text.truncate(end);
                }
            }
        }
        tokens.len()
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
    fn pieces_of_any_length_are_spelt_up_to_the_first_without_text() {
        let mut pieces = Pieces::default();
        let texts = ["é", &"a".repeat(15), &"b".repeat(16), ""];
        for (token, text) in [9, 2, 700, 3].into_iter().zip(texts) {
            pieces.insert(token, text);
        }
        pieces.insert(u32::MAX, "beyond");
        for stop in [3, 4, 701, u32::MAX] {
            let mut text = Vec::new();
            assert_eq!(pieces.spell(&[9, 2, 700, stop, 9], &mut text), 3);
            assert_eq!(text, texts.concat().as_bytes());
            assert_eq!(pieces.lacks(stop), matches!(stop, 4 | 701));
        }
    }
}
