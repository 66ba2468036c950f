//! What is read from a reply: how it goes, what it used, and the id of what it made.

mod fault;
mod progress;
mod usage;

pub use self::fault::Fault;
pub use self::progress::Progress;
pub use self::usage::{Usage, output_tokens};

/// How much of the end of an unstreamed reply is searched for its usage.
pub const TAIL_BYTES: usize = 1024;
