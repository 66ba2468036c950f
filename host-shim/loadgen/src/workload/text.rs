//! The text of a segment: nonsense that looks like prose, always the same for the same id.
//!
//! Every piece written is one token to the simulated fleet: a word of at most six letters with its
//! leading space, or one punctuation mark. The words are common, so real tokenizers count about the
//! same.

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::request::Segment;

#[rustfmt::skip]
const WORDS: [&str; 64] = [
    "the", "of", "and", "to", "in", "a", "is", "that", "for", "it", "as", "with", "was", "on",
    "by", "at", "from", "this", "but", "not", "they", "we", "all", "can", "when", "more", "old",
    "new", "over", "each", "time", "way", "day", "hand", "road", "town", "ship", "door", "map",
    "runs", "holds", "keeps", "finds", "takes", "turns", "long", "cold", "near", "slow", "river",
    "stone", "light", "water", "field", "paper", "house", "train", "cloud", "garden", "bridge",
    "market", "winter", "engine", "window",
];
const CONSONANTS: &[u8; 16] = b"bdfghklmnprstvwz";
const VOWELS: &[u8; 4] = b"aeio";

impl Segment {
    /// Appends this segment's text, about 4.3 bytes a token.
    pub fn write_text(&self, out: &mut String) {
        if self.tokens == 0 {
            return;
        }
        out.reserve(self.tokens as usize * 5);
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.id);
        write_name(rng.next_u64(), out);
        let mut writer = Writer {
            place: Place::AfterWord,
            quoting: false,
        };
        for _ in 1..self.tokens {
            writer.write_token(rng.next_u64(), out);
        }
    }
}

/// Starts a segment with one of 262,144 made-up names, so that segments differ from the first word.
fn write_name(random: u64, out: &mut String) {
    // The space keeps the name from merging with the end of the previous segment.
    out.push(' ');
    let start = out.len();
    for byte in &random.to_le_bytes()[..3] {
        let byte = usize::from(*byte);
        out.extend([CONSONANTS[byte % 16], VOWELS[byte / 16 % 4]].map(char::from));
    }
    out[start..=start].make_ascii_uppercase();
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    AfterWord,
    AfterComma,
    AfterSentence,
    /// After a line break or an opening quote, where a word takes no space.
    Opening,
}

struct Writer {
    place: Place,
    quoting: bool,
}

impl Writer {
    fn write_token(&mut self, random: u64, out: &mut String) {
        let percent = (random >> 32) % 100;
        let (mark, place) = match (self.place, percent) {
            (Place::AfterWord, 0..8) => (".", Place::AfterSentence),
            (Place::AfterWord, 8..14) => (",", Place::AfterComma),
            (Place::AfterSentence, _) if self.quoting => {
                self.quoting = false;
                ("\"", Place::AfterSentence)
            }
            (Place::AfterSentence, 0..20) => ("\n", Place::Opening),
            (Place::AfterSentence, 20..30) => {
                self.quoting = true;
                (" \"", Place::Opening)
            }
            _ => return self.write_word(WORDS[random as usize % WORDS.len()], out),
        };
        out.push_str(mark);
        self.place = place;
    }

    fn write_word(&mut self, word: &str, out: &mut String) {
        if self.place != Place::Opening {
            out.push(' ');
        }
        let start = out.len();
        out.push_str(word);
        if matches!(self.place, Place::Opening | Place::AfterSentence) {
            out[start..=start].make_ascii_uppercase();
        }
        self.place = Place::AfterWord;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn text(id: u64, tokens: u32) -> String {
        let mut out = String::new();
        Segment { id, tokens }.write_text(&mut out);
        out
    }

    #[test]
    fn text_has_the_density_and_the_escapes_of_prose() {
        let text = text(1, 10_000);
        assert!(
            (40_000..45_000).contains(&text.len()),
            "{} bytes",
            text.len()
        );
        assert!(text.contains('\n') && text.contains('"'));
    }

    #[test]
    fn a_shorter_segment_starts_the_longer_one() {
        assert!(text(7, 512).starts_with(&text(7, 100)));
        assert_eq!(text(7, 0), "");
    }

    #[test]
    fn segments_part_within_their_first_words() {
        let openings: HashSet<_> = (0..10_000).map(|id| text(id, 4)).collect();
        assert_eq!(openings.len(), 10_000);
    }
}
