//! A policy picks one replica among those that may take a request.
//!
//! To add a built-in policy, implement [`Policy`] in a file here and list it in `catalog.rs`.

mod basic;
mod cache_aware;
mod catalog;
mod eta;
mod indexer;
mod interface;
mod kv_cost;
mod prefix_aware;
mod pressure;
#[cfg(feature = "schema")]
pub(crate) mod schema;
mod session_aware;
mod sessions;
mod two_tier;

pub use self::cache_aware::{CacheAware, Ground};
pub use self::catalog::{PolicyChoice, register};
pub use self::indexer::Indexer;
pub use self::interface::{Pick, Policy, cheapest};
pub use self::kv_cost::KvCost;
pub use self::sessions::Sessions;
pub use crate::model::Candidate;
