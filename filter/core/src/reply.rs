//! What is read from a reply: how it goes, what it used, and the id of what it made.

mod fault;
mod progress;
mod usage;

use memchr::memmem;

pub use self::fault::Fault;
pub use self::progress::Progress;
pub use self::usage::{Usage, output_tokens};

/// How much of the end of an unstreamed reply is searched for its usage.
pub const TAIL_BYTES: usize = 1024;

/// The id of the response that the start of a reply of the Responses API holds or announces.
pub fn response_id(head: &[u8]) -> Option<&[u8]> {
    let (_, value) = head.split_at_checked(memmem::find(head, b"\"id\":")? + b"\"id\":".len())?;
    let value = value.trim_ascii_start().strip_prefix(b"\"")?;
    value.get(..memchr::memchr(b'"', value)?)
}
