//! Holds each top-level field's pieces until the body ends, and then chains them into blocks.
//!
//! A piece is hashed without regard to what precedes it. Most are one block's worth of text. A
//! heavier one, such as an image or a tool definition, becomes several blocks that match together.

use super::digest::Digest;
use super::{BLOCK_WEIGHT, MAX_BLOCKS, hash};
use crate::model::{Block, Prompt, Size};

/// The places in a prompt. A slot's number is part of its blocks' hashes, so a new one goes last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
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

/// The order in which the model reads them.
const ORDER: [Slot; Slot::Embeds as usize + 1] = [
    Slot::LeadingIds,
    Slot::PromptIds,
    Slot::Tools,
    Slot::BillingBlock,
    Slot::System,
    Slot::Documents,
    Slot::Messages,
    Slot::Prefix,
    Slot::Input,
    Slot::InputIds,
    Slot::Suffix,
    Slot::Embeds,
    // Only a tokenizer knows where in the text these belong. Last, they hide no shared prefix.
    Slot::Images,
    Slot::Videos,
    Slot::Sounds,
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

/// A position in a section.
#[derive(Clone, Copy)]
pub struct Mark {
    pieces: usize,
    size: Size,
}

/// The pieces of one top-level field. None is weightless.
#[derive(Default)]
pub struct Section {
    pieces: Vec<Piece>,
    size: Size,
    /// Something in it had an unexpected type.
    rejected: bool,
    /// The field's length in the body.
    pub written_bytes: u32,
    /// How many prompts it holds, if its field may be a batch.
    pub prompts: u32,
    /// Claude Code's billing block, set aside until the engine is known.
    pub billing_block: Digest,
}

impl Section {
    fn clear(&mut self) {
        self.pieces.clear();
        self.size = Size::default();
        self.rejected = false;
        (self.written_bytes, self.prompts) = (0, 0);
        self.billing_block = Digest::default();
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

    /// Puts something in front of all that follows `mark`, as part of the first piece there.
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
        (hash, size)
    }
}

/// A section for each [`Slot`].
#[derive(Default)]
pub struct Sections([Section; ORDER.len()]);

impl Sections {
    pub fn clear(&mut self) {
        self.0.iter_mut().for_each(Section::clear);
    }

    /// Empties a slot's section for filling, so that the last of a repeated key wins.
    #[expect(clippy::indexing_slicing, reason = "there is a section for every slot")]
    pub fn restart(&mut self, slot: Slot) -> &mut Section {
        let section = &mut self.0[slot as usize];
        section.clear();
        section
    }

    #[expect(clippy::indexing_slicing, reason = "there is a section for every slot")]
    fn get(&self, slot: Slot) -> &Section {
        &self.0[slot as usize]
    }

    pub fn has(&self, slot: Slot) -> bool {
        !self.get(slot).pieces.is_empty()
    }

    /// Empties all other slots.
    pub fn keep_only(&mut self, kept: Slot) {
        for slot in ORDER.into_iter().filter(|slot| *slot != kept) {
            self.restart(slot);
        }
    }

    /// Puts the billing block back, in front of the system prompt.
    pub fn keep_billing_block(&mut self) {
        let block = self.get(Slot::System).billing_block;
        let size = Size {
            text_bytes: block.bytes,
            ..Size::default()
        };
        self.restart(Slot::BillingBlock).push(block.hash, size);
    }

    /// How many prompts there are, if their fields may be batches.
    pub fn prompts(&self) -> u32 {
        let counts = self.0.iter().map(|section| section.prompts);
        counts.fold(0, u32::saturating_add)
    }

    /// The weight of all of them. A field that was not understood counts at its length in the body.
    pub fn weight(&self) -> u32 {
        let weights = self.0.iter().map(|section| match section.rejected {
            true => section.written_bytes,
            false => section.size.weight(),
        });
        weights.fold(0, u32::saturating_add)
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
        for slot in ORDER {
            for piece in &self.get(slot).pieces {
                // With the weight in it, equal hashes mean equal ends.
                let hash = piece.hash ^ (u64::from(piece.weight) << 8 | slot as u64);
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
