//! A prompt as the router sees it: a size, and a chain of block hashes.

/// The [weight](Size::weight) of a token id. A byte of text weighs 1.
pub const TOKEN_ID_WEIGHT: u32 = 4;
/// The tokens assumed for an image, a sound or a file, whatever its encoded length.
pub const MEDIA_TOKENS: u32 = 512;

/// One block of a prompt. Its hash also covers all earlier blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Equal in two prompts when they agree up to the end of this block.
    pub hash: u64,
    /// The [weight](Size::weight) of the prompt up to the end of this block.
    pub end: u32,
}

/// A place in a prompt with tools, by which the prompt is recognised in an engine's cache events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anchor {
    /// A hash of the last few texts before this place that the model did not write.
    pub key: u64,
    /// How many blocks lie before this place.
    pub blocks: usize,
}

/// How much a prompt holds, by kind of content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// Bytes of decoded text.
    pub text_bytes: u32,
    /// Token ids given as such.
    pub token_ids: u32,
    /// Images, sounds and files.
    pub media_items: u32,
}

impl Size {
    /// One measure for all kinds of content, in units of about a byte of text.
    pub fn weight(self) -> u32 {
        self.text_bytes
            .saturating_add(self.known_tokens().saturating_mul(TOKEN_ID_WEIGHT))
    }

    /// The tokens that do not depend on a tokenizer.
    pub fn known_tokens(self) -> u32 {
        self.token_ids
            .saturating_add(self.media_items.saturating_mul(MEDIA_TOKENS))
    }
}

/// The part of a request that an engine prefills. Empty if the body was not understood.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    /// The blocks in the order that the model reads them.
    pub blocks: Vec<Block>,
    /// The whole prompt's size, including any part beyond the last block.
    pub size: Size,
}

impl Prompt {
    /// The hash of all blocks.
    pub(crate) fn hash(&self) -> u64 {
        self.blocks.last().map_or(0, |block| block.hash)
    }
}
