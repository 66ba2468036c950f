//! Holds each top-level field's pieces until the body ends, and then chains them into blocks.
//!
//! A piece is hashed independently of what precedes it. Most pieces are one block of text. A
//! heavier piece, such as an image or a tool definition, becomes several blocks that only match
//! together.

use super::anchors::{self, OpenText, Text};
use super::hash::{self, Digest};
use crate::inspect::limits::{BLOCK_WEIGHT, MAX_BLOCKS};
use crate::model::{Anchor, Block, Prompt, Size};

/// A section keeps at least this many of its last texts.
const KEPT_TEXTS: usize = 64;

/// The parts of a prompt. A part's number goes into its blocks' hashes, so add new parts at the
/// end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Tools,
    System,
    Messages,
    Input,
    InputIds,
    Images,
    Videos,
    Sounds,
    LeadingIds,
    PromptIds,
    BillingBlock,
    Documents,
    Prefix,
    Suffix,
    Embeds,
}

/// The order in which the model reads the parts.
const ORDER: [Part; Part::Embeds as usize + 1] = [
    Part::LeadingIds,
    Part::PromptIds,
    Part::Tools,
    Part::BillingBlock,
    Part::System,
    Part::Documents,
    Part::Messages,
    Part::Prefix,
    Part::Input,
    Part::InputIds,
    Part::Suffix,
    Part::Embeds,
    // Only a tokenizer knows where in the text the media belong. At the end, they break no prefix.
    Part::Images,
    Part::Videos,
    Part::Sounds,
];

/// A stretch of a prompt, hashed on its own.
#[derive(Clone, Copy, Default)]
struct Piece {
    hash: u64,
    weight: u32,
}

impl Piece {
    fn then(self, next: Self) -> Self {
        Self {
            hash: hash::chain(self.hash, next.hash),
            weight: self.weight.saturating_add(next.weight),
        }
    }

    fn blocks(self) -> u32 {
        (self.weight / BLOCK_WEIGHT).max(1)
    }
}

/// How a chat began, which is the same in each of its turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening {
    /// The hash of the system prompt, and of the messages up to the first reply to the user.
    pub hash: u64,
    /// How many replies have followed.
    pub replies: u32,
}

/// A position in a section.
#[derive(Clone, Copy)]
pub struct Mark {
    pieces: usize,
    size: Size,
}

/// The pieces of one top-level field. Every piece has a weight above zero.
#[derive(Default)]
pub struct Section {
    pieces: Vec<Piece>,
    /// The last texts, which anchors are made of.
    texts: Vec<Text>,
    size: Size,
    /// Whether some value in the field had an unexpected type.
    rejected: bool,
    /// The field's length in the body.
    pub written_bytes: u32,
    /// How many prompts the field holds, if it may be a batch.
    pub prompts: u32,
    /// Claude Code's billing block, set aside until the engine is known.
    pub billing_block: Digest,
    /// How many pieces lie before the first reply to the user, and how many replies follow.
    opening: usize,
    replies: u32,
}

impl Section {
    /// An empty section for [`Self::append`], whose messages come too late to be part of the opening.
    pub fn after_a_reply() -> Self {
        Self {
            opening: 1,
            replies: 1,
            ..Self::default()
        }
    }

    /// Adds all that was read into a section made by [`Self::after_a_reply`].
    pub fn append(&mut self, later: &Self) {
        let room = MAX_BLOCKS - self.pieces.len();
        self.pieces.extend(later.pieces.iter().take(room));
        for &(mut text) in &later.texts {
            text.end = text.end.saturating_add(self.size.weight());
            self.keep_text(Some(text));
        }
        self.size = sum(self.size, later.size);
        self.rejected |= later.rejected;
        self.replies = self.replies.saturating_add(later.replies - 1);
    }

    pub fn has_replies(&self) -> bool {
        self.replies > 0
    }

    pub fn heap_bytes(&self) -> usize {
        self.pieces.capacity() * size_of::<Piece>() + self.texts.capacity() * size_of::<Text>()
    }

    fn clear(&mut self) {
        self.pieces.clear();
        self.texts.clear();
        self.size = Size::default();
        self.rejected = false;
        (self.written_bytes, self.prompts) = (0, 0);
        self.billing_block = Digest::default();
        (self.opening, self.replies) = (0, 0);
    }

    /// Notes that a message of the user's has ended.
    pub fn note_user(&mut self) {
        if self.replies == 0 {
            self.opening = self.pieces.len();
        }
    }

    /// Notes a reply. One that comes before the user has spoken is the same greeting for everyone.
    pub fn note_reply(&mut self) {
        self.replies = self.replies.saturating_add((self.opening > 0).into());
    }

    /// Makes the whole prompt count as not understood.
    pub fn reject(&mut self) {
        self.rejected = true;
    }

    pub fn mark(&self) -> Mark {
        Mark {
            pieces: self.pieces.len(),
            size: self.size,
        }
    }

    /// Appends a piece.
    #[inline]
    pub fn push(&mut self, hash: u64, size: Size) {
        self.size = sum(self.size, size);
        let weight = size.weight();
        if weight > 0 && self.pieces.len() < MAX_BLOCKS {
            self.pieces.push(Piece { hash, weight });
        }
    }

    /// Notes a text whose full blocks have just been pushed. `rest` is the remainder, trimmed.
    pub fn close_text(&mut self, text: OpenText, rest: Digest) {
        self.keep_text(text.close(rest, self.size.weight()));
    }

    fn keep_text(&mut self, text: Option<Text>) {
        if self.texts.len() == 2 * KEPT_TEXTS {
            self.texts.drain(..KEPT_TEXTS);
        }
        self.texts.extend(text);
    }

    /// Keeps the texts after `mark` out of anchors.
    pub fn forget_texts(&mut self, mark: Mark) {
        let start = mark.size.weight();
        while self.texts.pop_if(|text| text.end > start).is_some() {}
    }

    /// Merges a hash and a size into the front of the first piece after `mark`.
    pub fn prepend(&mut self, mark: Mark, hash: u64, size: Size) {
        match self.pieces.get_mut(mark.pieces) {
            Some(first) => {
                *first = Piece {
                    hash,
                    weight: size.weight(),
                }
                .then(*first);
                self.size = sum(self.size, size);
            }
            None => self.push(hash, size),
        }
    }

    /// Removes all that follows `mark`, and returns its hash and size.
    pub fn take(&mut self, mark: Mark) -> (u64, Size) {
        let taken = self.pieces.drain(mark.pieces.min(self.pieces.len())..);
        let hash = taken.fold(Piece::default(), Piece::then).hash;
        let size = combine(self.size, mark.size, u32::saturating_sub);
        self.size = mark.size;
        self.forget_texts(mark);
        (hash, size)
    }
}

/// A section for each [`Part`].
#[derive(Default)]
pub struct Sections([Section; ORDER.len()]);

impl Sections {
    pub fn clear(&mut self) {
        self.0.iter_mut().for_each(Section::clear);
    }

    /// Empties a part's section for filling, so that the last occurrence of a repeated key wins.
    #[expect(clippy::indexing_slicing, reason = "there is a section for every part")]
    pub fn restart(&mut self, part: Part) -> &mut Section {
        let section = &mut self.0[part as usize];
        section.clear();
        section
    }

    #[expect(clippy::indexing_slicing, reason = "there is a section for every part")]
    fn get(&self, part: Part) -> &Section {
        &self.0[part as usize]
    }

    pub fn has(&self, part: Part) -> bool {
        !self.get(part).pieces.is_empty()
    }

    /// Empties all other parts.
    pub fn keep_only(&mut self, kept: Part) {
        for part in ORDER.into_iter().filter(|part| *part != kept) {
            self.restart(part);
        }
    }

    /// Puts the billing block back, in front of the system prompt.
    pub fn keep_billing_block(&mut self) {
        let block = self.get(Part::System).billing_block;
        let size = Size {
            text_bytes: block.bytes,
            ..Size::default()
        };
        self.restart(Part::BillingBlock).push(block.hash, size);
    }

    /// How many prompts there are, if their fields may be batches.
    pub fn prompts(&self) -> u32 {
        let counts = self.0.iter().map(|section| section.prompts);
        counts.fold(0, u32::saturating_add)
    }

    /// The total weight. A field that was not understood counts with its length in the body.
    pub fn weight(&self) -> u32 {
        let weights = self.0.iter().map(|section| match section.rejected {
            true => section.written_bytes,
            false => section.size.weight(),
        });
        weights.fold(0, u32::saturating_add)
    }

    /// The anchors of the prompt that has these `blocks`.
    pub fn anchors(&self, seed: u64, blocks: &[Block]) -> Vec<Anchor> {
        // No two prompts that start with a billing block share a cache.
        if blocks.is_empty() || !self.has(Part::Tools) || self.has(Part::BillingBlock) {
            return Vec::new();
        }
        let texts = |part: Part| {
            let earlier = ORDER.into_iter().take_while(|earlier| *earlier != part);
            let sizes = earlier.map(|earlier| self.get(earlier).size);
            let start = sizes.fold(Size::default(), sum).weight();
            self.get(part).texts.iter().rev().map(move |&(mut text)| {
                text.end = text.end.saturating_add(start);
                text
            })
        };
        anchors::of(
            texts(Part::Messages).chain(texts(Part::System)),
            seed,
            blocks,
        )
    }

    /// `None` unless the prompt has a message of the user's.
    pub fn opening(&self) -> Option<Opening> {
        let messages = self.get(Part::Messages);
        let first = messages.pieces.iter().take(messages.opening);
        let pieces = self.get(Part::System).pieces.iter().chain(first);
        (messages.opening > 0).then(|| Opening {
            hash: pieces.copied().fold(Piece::default(), Piece::then).hash,
            replies: messages.replies,
        })
    }

    /// The prompt that the sections make up.
    pub fn chain(&self, seed: u64) -> Prompt {
        if self.0.iter().any(|section| section.rejected) {
            return Prompt::default();
        }
        let size = self
            .0
            .iter()
            .map(|section| section.size)
            .fold(Size::default(), sum);
        let count = (self.0.iter().flat_map(|section| &section.pieces)).fold(0, |count, piece| {
            MAX_BLOCKS.min(count + piece.blocks() as usize)
        });

        let mut blocks = Vec::with_capacity(count);
        let mut last = Block { hash: seed, end: 0 };
        for part in ORDER {
            for piece in &self.get(part).pieces {
                // The hash includes the weight, so blocks with equal hashes have equal ends.
                let hash = piece.hash ^ (u64::from(piece.weight) << 8 | part as u64);
                let mut weight = piece.weight - (piece.blocks() - 1) * BLOCK_WEIGHT;
                for _ in 0..piece.blocks() {
                    if blocks.len() == count {
                        return Prompt { blocks, size };
                    }
                    last = Block {
                        hash: hash::chain(last.hash, hash),
                        end: last.end + weight,
                    };
                    blocks.push(last);
                    weight = BLOCK_WEIGHT;
                }
            }
        }
        Prompt { blocks, size }
    }
}

/// Adds two sizes.
pub fn sum(a: Size, b: Size) -> Size {
    combine(a, b, u32::saturating_add)
}

fn combine(a: Size, b: Size, operation: impl Fn(u32, u32) -> u32) -> Size {
    Size {
        text_bytes: operation(a.text_bytes, b.text_bytes),
        token_ids: operation(a.token_ids, b.token_ids),
        media_items: operation(a.media_items, b.media_items),
    }
}
