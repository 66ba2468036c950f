//! vLLM's and SGLang's cache events, decoded.

use std::sync::Arc;

/// The events of one message.
#[derive(Debug, PartialEq)]
pub struct Batch {
    /// On the engine's clock, in seconds.
    pub timestamp: f64,
    /// `None` stands for an event that is malformed or unknown.
    pub events: Vec<Option<Event>>,
    /// The data-parallel rank that sent them.
    pub rank: Option<u64>,
}

/// One change to a cache.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// Blocks were added.
    Stored(Store),
    /// Blocks were evicted.
    Removed {
        /// The blocks.
        hashes: Vec<u64>,
        /// `None` is every tier.
        tier: Option<Tier>,
        /// See [`Store::group`].
        group: u64,
    },
    /// The cache was emptied.
    Cleared,
}

/// A run of blocks that were stored.
#[derive(Debug, PartialEq)]
pub struct Store {
    /// The blocks, in order.
    pub hashes: Vec<u64>,
    /// The block before the first.
    pub parent: Option<u64>,
    /// Empty if the engine leaves the tokens out, or pairs them for speculative decoding.
    pub tokens: Arc<[u32]>,
    /// The tokens in a block.
    pub block_size: u32,
    /// Where the blocks are.
    pub tier: Tier,
    /// A hybrid model has a group for each kind of layer.
    pub group: u64,
    /// Whether the group's layers attend to the whole prompt.
    pub is_full_attention: bool,
    /// The namespace of the prompt.
    pub namespace: Namespace,
}

/// What keeps equal tokens apart in the cache.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    /// The LoRA adapter.
    pub adapter: Option<String>,
    /// The request's `cache_salt`.
    pub salt: Option<String>,
    /// Whether something else does too, such as an image.
    pub is_opaque: bool,
}

/// Where an engine keeps a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The accelerator's memory.
    Gpu,
    /// The host's memory.
    Host,
    /// A disk or external storage.
    Disk,
}
