//! Keys by which a prompt with tools is recognised in an engine's cache events.
//!
//! Its blocks cannot be rebuilt from tokens, since chat templates reword tools and drop reasoning
//! and the ids of calls. But they copy the system prompt, the user's messages and the tools' results.
//! An [`Anchor`] is a hash of a few of those texts in a row, made from the hashes of their blocks.

use super::hash::{self, Digest};
use crate::model::{Anchor, Block};

/// Only the last texts of a prompt get an anchor.
const MAX_ANCHORS: usize = 8;
/// An anchor covers at least this many texts and bytes, or else all from the prompt's start.
const MIN_TEXTS: usize = 3;
const MIN_BYTES: u32 = 256;
/// Engines store only whole blocks of tokens, so they may lack this much of a prompt's end.
const UNSTORED_BYTES: u32 = 128;

/// A text that the model did not write.
#[derive(Clone, Copy)]
pub struct Text {
    /// All but the white space at its end, which some templates trim.
    whole: Digest,
    /// The part that an engine stores even if the text ends the prompt.
    stored: Digest,
    /// The weight up to the end of that part.
    pub end: u32,
}

/// The full blocks of a text that is being read.
#[derive(Default)]
pub struct OpenText {
    blocks: Digest,
    all_but_last: Digest,
}

impl OpenText {
    #[inline]
    pub fn push(&mut self, block: Digest) {
        self.all_but_last = self.blocks;
        self.blocks.include(block);
    }

    /// Ends the text with the trimmed `rest`, which starts at the weight `start`.
    pub fn close(self, rest: Digest, start: u32) -> Option<Text> {
        let mut whole = self.blocks;
        whole.include(rest);
        let blocks = match rest.bytes < UNSTORED_BYTES {
            true => self.all_but_last,
            false => self.blocks,
        };
        let stored = if blocks.is_blank() { whole } else { blocks };
        let end = (start.saturating_sub(self.blocks.bytes)).saturating_add(stored.bytes);
        (!whole.is_blank()).then_some(Text { whole, stored, end })
    }
}

/// The anchors of a prompt's `texts`. Both go from the last to the first.
pub fn of(
    mut texts: impl Iterator<Item = Text> + Clone,
    seed: u64,
    blocks: &[Block],
) -> Vec<Anchor> {
    let anchors = std::iter::from_fn(|| {
        let last = texts.next()?;
        let mut covered = last.stored;
        for (count, earlier) in (1..).zip(texts.clone()) {
            if count >= MIN_TEXTS && covered.bytes >= MIN_BYTES {
                break;
            }
            covered = covered.then(earlier.whole);
        }
        let before = blocks.partition_point(|block| block.end < last.end);
        Some(Anchor {
            key: hash::chain(seed, covered.hash),
            blocks: blocks.len().min(before + 1),
        })
    });
    anchors.take(MAX_ANCHORS).collect()
}
