//! Reads replies: their progress, their errors and the tokens that they used.

pub(super) mod event;
mod events;
mod fault;
pub(super) mod lexer;
mod prefilled;
mod progress;
mod renamer;
mod usage;

pub use self::event::Usage;
pub use self::events::Events;
pub use self::fault::Fault;
pub use self::prefilled::Prefilled;
pub use self::progress::{CUT_ERROR, Progress};
pub use self::renamer::Renamer;
pub use self::usage::output_tokens;

/// How much of the end of an unstreamed reply is searched for its usage.
pub const TAIL_BYTES: usize = 1024;
