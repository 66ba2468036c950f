//! An engine's KV cache, as its events describe it.
//!
//! A [`Feed`] puts one rank's [batches](Batch) in order and applies them to a mirror of the cache.
//! Evictions become [watermarks](warmpath_core::model::messages::Watermarks), and stores become
//! [chains](Chain) of tokens, which the shim reads back into prompts for the prefix index.

mod batch;
mod feed;
mod mirror;

pub use self::batch::{Batch, Event, Namespace, Store, Tier};
pub use self::feed::{CacheUpdate, Feed, TextSize, Totals};
pub use self::mirror::Chain;
