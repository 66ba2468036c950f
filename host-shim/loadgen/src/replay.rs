//! Replay over HTTP, in an open loop or a closed one.
//!
//! Latency counts from the scheduled time and not from the actual send, so neither a slow server
//! nor a slow load generator can hide a queue.

mod body;
mod client;
mod closed;
mod open;
mod options;
mod pacer;
mod progress;
mod reply;

pub use self::closed::replay_users;
pub use self::open::{replay, replay_among, replay_each};
pub use self::options::{ReplayOptions, parse_header};
pub(crate) use self::options::{parse_seconds, parse_time};
