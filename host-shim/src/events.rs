//! Follows an engine's KV cache events, and turns them into updates for the prefix index.
//!
//! The `subscriber` receives batches, `wire` decodes them, and a [`Feed`] mirrors the cache.
//! Stored blocks arrive as token ids, but the filter hashes text. So the [`PromptHasher`] turns the
//! tokens back into the request that they came from, using the [`VocabCache`] and the chat
//! [`Template`]. Traffic that bypasses the proxy then counts like the proxy's own. A prompt with
//! tools cannot be rebuilt, so only its last texts are hashed, which `delimiters` finds.

mod delimiters;
mod prompt_hasher;
mod subscriber;
mod template;
mod token_texts;
mod vocab_cache;
mod vocab_fetcher;
mod wire;

pub use warmpath_control::kv_events::Feed;

pub use self::prompt_hasher::PromptHasher;
pub use self::subscriber::{Subscription, follow};
pub use self::template::Template;
pub use self::vocab_cache::{VocabCache, VocabCaches};
pub use self::wire::decode;

#[cfg(test)]
mod tests;
