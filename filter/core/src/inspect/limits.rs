//! The sizes to which prompts and names are cut.

/// The weight of a full block: 256 bytes of text, or 64 token ids.
pub const BLOCK_WEIGHT: u32 = 256;

/// The most blocks in a prompt. Beyond them only its size grows.
pub const MAX_BLOCKS: usize = 16_384;

/// The most bytes kept of a model's name.
pub const MAX_MODEL_BYTES: usize = 1024;
