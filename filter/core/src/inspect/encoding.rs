//! Recognises the encodings other than UTF-8 in which an engine would read a body.

use super::Result;
use crate::model::Unreadable;

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// No JSON in UTF-8 starts as these do.
#[inline]
pub fn check(body: &[u8]) -> Result<()> {
    match body {
        _ if body.starts_with(&ZSTD_MAGIC) => Err(Unreadable::Compressed),
        // zstd's skippable frame, which may stand before the first.
        [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Err(Unreadable::Compressed),
        [0 | 0xfe | 0xff, ..] | [_, 0, ..] if opens_an_object(body) => Err(Unreadable::NotUtf8),
        _ => Ok(()),
    }
}

/// In UTF-16 and UTF-32, ASCII is padded with zeros, and may follow a byte-order mark.
fn opens_an_object(body: &[u8]) -> bool {
    let is_padding = |byte: &u8| matches!(byte, 0 | 0xfe | 0xff) || byte.is_ascii_whitespace();
    body.iter().find(|byte| !is_padding(byte)) == Some(&b'{')
}
