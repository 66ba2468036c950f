//! The little that is read from a reply. Its bytes pass through untouched.

use memchr::memmem;

/// How much of the end of an unstreamed reply is searched for its usage.
pub const TAIL_BYTES: usize = 1024;

/// Whether a chunk of an [announced stream](crate::Delivery::AnnouncedStream) holds generated text.
pub fn carries_token(chunk: &[u8]) -> bool {
    memmem::find(chunk, b"\"delta\"").is_some()
}

/// The generated tokens that the end of an unstreamed reply reports.
pub fn output_tokens(tail: &[u8]) -> Option<u32> {
    // From the end, past `"total_tokens"` and the like. Quotes inside generated text are escaped.
    memmem::rfind_iter(tail, b"_tokens\":").find_map(|at| {
        let (before, after) = tail.split_at_checked(at)?;
        if !before.ends_with(b"\"completion") && !before.ends_with(b"\"output") {
            return None;
        }
        let value = after.get(b"_tokens\":".len()..)?.trim_ascii_start();
        let digits = value.split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}
