//! Bytes that outlive the process: small records that are replaced whole, and contents that grow.

mod directory;
mod interface;
mod redis;

pub use self::directory::Directory;
pub use self::interface::{Collection, Error, LEASE_DURATION, Lease, Result, Store};
pub use self::redis::{RedisServer, RedisStore};
