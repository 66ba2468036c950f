//! An engine's cache events, turned into what the prefix index understands.
//!
//! Evictions become a [watermark](warmpath_core::model::messages::Watermarks), which needs no link between the
//! engine's blocks and the index's. Stores are read back into the prompts that they came from, and
//! hashed as the filter would hash those. So traffic that bypasses the proxy counts like its own.

mod packed;
mod prompt_hasher;
mod subscriber;
mod template;
mod token_texts;
mod vocab_cache;
mod wire;

pub use warmpath_control::kv_events::{CacheUpdate, Chain, Feed, Totals};

pub use self::prompt_hasher::PromptHasher;
pub use self::subscriber::{Subscription, follow};
pub use self::template::Template;
pub use self::vocab_cache::{VocabCache, VocabCaches};
pub use self::wire::decode;

#[cfg(test)]
mod tests;
