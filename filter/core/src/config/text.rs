//! The text of a file that a person saved.

/// Bytes that are neither UTF-8, nor UTF-16 with a byte-order mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is not text in a known encoding; save it as UTF-8")]
pub struct NotText {
    line: usize,
}

/// Reads UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it. The mark is dropped.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    // What cannot be decoded becomes a NUL, as half of UTF-16 does when it is read as UTF-8.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        let units = units.iter().copied().map(unit);
        let chars = char::decode_utf16(units.chain(rest.iter().map(|_| 0)));
        chars.map(Result::unwrap_or_default).collect()
    };
    let text: String = match bytes {
        [0xFF, 0xFE, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, text @ ..] | text => text
            .utf8_chunks()
            .flat_map(|chunk| {
                [
                    chunk.valid(),
                    if chunk.invalid().is_empty() { "" } else { "\0" },
                ]
            })
            .collect(),
    };
    match text.split_once('\0') {
        Some((before, _)) => Err(NotText {
            line: before.split('\n').count(),
        }),
        // Files that were joined have a mark at each seam.
        None => Ok(text.replace("\n\u{feff}", "\n")),
    }
}
