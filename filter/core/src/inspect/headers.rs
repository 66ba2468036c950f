//! The headers that must not pass between a client and an engine.

mod addresses;
mod steering;

pub use self::addresses::{reveals_replica, strip_replica_urls};
pub use self::steering::{is_always_removed, steers};
