//! The tokens that a reply says it used.

use memchr::memmem;

/// The tokens that the end of a reply reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Those of the prompt.
    pub prompt_tokens: Option<u32>,
    /// The part of those that was cached.
    pub cached_tokens: Option<u32>,
    /// Those that were generated.
    pub output_tokens: Option<u32>,
}

impl Usage {
    /// Reads the last [`TAIL_BYTES`](super::TAIL_BYTES) of a reply.
    pub fn read(tail: &[u8]) -> Self {
        Self {
            prompt_tokens: tokens(tail, &[b"\"prompt", b"\"input"]),
            cached_tokens: tokens(tail, &[b"\"cached"]),
            output_tokens: output_tokens(tail),
        }
    }
}

/// The generated tokens that the end of a reply reports.
pub fn output_tokens(tail: &[u8]) -> Option<u32> {
    tokens(tail, &[b"\"completion", b"\"output"])
}

fn tokens(tail: &[u8], kinds: &[&[u8]]) -> Option<u32> {
    // From the end, past `"total_tokens"` and the like. Quotes inside generated text are escaped.
    memmem::rfind_iter(tail, b"_tokens\":").find_map(|at| {
        let (before, after) = tail.split_at_checked(at)?;
        kinds.iter().find(|kind| before.ends_with(kind))?;
        let value = after.get(b"_tokens\":".len()..)?.trim_ascii_start();
        let digits = value.split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}
