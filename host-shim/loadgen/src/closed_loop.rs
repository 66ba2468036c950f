//! Users who replay conversations, and send each turn only after the previous answer has ended.
//!
//! [`Users`] decides what is sent and when. It does no I/O and reads no clock, so a replay over HTTP
//! and a simulation drive the same clients.

mod playlist;
mod settings;
mod users;

pub use self::settings::ClosedLoop;
pub use self::users::{AgentId, Attempt, HEADERS_TIMEOUT, Users};
