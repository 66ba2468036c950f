//! The headers that must not pass between a client and an engine.

mod addresses;
mod steering;

pub use self::addresses::{is_about_replica, without_replica};
pub use self::steering::{never_passes, steers};
