//! Reads the tokens that a reply used from its last bytes.

use memchr::memmem;

use super::event::{Parser, Usage};
use super::lexer::{Lexer, Token};

/// The members with which an engine's counts begin.
const FIRST_KEYS: [&[u8]; 4] = [
    b"\"usage\"",
    b"\"meta_info\"",
    b"\"timings\"",
    b"\"prompt_eval_count\"",
];

impl Usage {
    /// The usage that the last [`TAIL_BYTES`](super::TAIL_BYTES) of a reply report.
    ///
    /// This is cheap, and good enough for a sample. Quotas need the exact count of a
    /// [`TokenCounter`](crate::inspect::tokens::TokenCounter).
    pub fn read(tail: &[u8]) -> Self {
        // In a stream the counts may be in an event's `response`. Deeper keys may be the client's.
        let max_depth = if tail.ends_with(b"\n\n") { 2 } else { 1 };
        // Quotes inside generated text are escaped, so no key is found there.
        let mut starts = FIRST_KEYS
            .iter()
            .flat_map(|key| memmem::rfind_iter(tail, key));
        let usage = starts.find_map(|start| {
            let (usage, depth) = Self::of_members(tail.get(start..)?);
            (usage != Self::default() && depth <= max_depth).then_some(usage)
        });
        usage.unwrap_or_default()
    }

    /// Reads the rest of an object, and tells how many objects and arrays were open at the start.
    fn of_members(members: &[u8]) -> (Self, i32) {
        let (mut parser, mut event, mut depth) = (Parser::inside(), None, 0);
        Lexer::inside().read(members, |token| {
            match token {
                Token::Open { .. } => depth -= 1,
                Token::Close => depth += 1,
                _ => {}
            }
            if event.is_none() {
                event = parser.push(token);
            }
        });
        (event.as_ref().unwrap_or(parser.unfinished()).usage(), depth)
    }
}

/// The generated tokens that the end of a reply reports.
///
/// Every unstreamed reply passes here for a sample of speed, so it looks only for the last such key.
pub fn output_tokens(tail: &[u8]) -> Option<u32> {
    const KEYS: [&[u8]; 4] = [
        b"\"completion_tokens\"",
        b"\"output_tokens\"",
        b"\"eval_count\"",
        b"\"predicted_n\"",
    ];
    memchr::memrchr_iter(b':', tail).find_map(|at| {
        let (before, after) = tail.split_at_checked(at)?;
        KEYS.iter().find(|key| before.ends_with(key))?;
        let value = after.get(1..)?.trim_ascii_start();
        let digits = value.split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}
