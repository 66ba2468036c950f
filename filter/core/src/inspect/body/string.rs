//! Decodes JSON strings, which hold nearly all of a request's bytes.
//!
//! SIMD finds all the escapes in a 64-byte window at once. The window is copied to the output
//! whole, and again from after each escape, overwriting what was copied too far. So no copy has a
//! variable length, and where the next window starts seldom depends on what this one held.
//!
//! Output goes to one small page that is handed over whenever it fills: it stays in the CPU's
//! first-level cache, and a string of any length needs no more memory.
//!
//! Bytes beyond ASCII pass through unchecked; whether they are UTF-8 is for the engine to judge.

use std::hint::black_box;

use wide::{i8x16, u8x16};

use crate::inspect::limits::BLOCK_WEIGHT;
use crate::model::Unreadable;

/// A whole number of blocks, so that none straddles two pages.
const PAGE_BYTES: usize = 16 * BLOCK_WEIGHT as usize;
const WINDOW_BYTES: usize = 64;
const VECTOR_BYTES: usize = 16;
const WINDOW_VECTORS: usize = WINDOW_BYTES / VECTOR_BYTES;

/// A window and the next, so that a window's worth can be copied from anywhere in the first.
type View = [u8; 2 * WINDOW_BYTES];

/// Room for a page of decoded text, and for the step that overruns it.
pub struct Page([u8; PAGE_BYTES + 2 * WINDOW_BYTES]);

impl Default for Page {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Decodes the string whose opening quote came just before `input`, and steps past its end.
///
/// Passes each full page of text to `on_page` and returns the remainder.
#[inline(always)]
pub fn decode<'text, 'body: 'text>(
    input: &mut &'body [u8],
    page: &'text mut Page,
    mut on_page: impl FnMut(&[u8]),
) -> Result<&'text [u8], Unreadable> {
    // Keys and roles are short and plain, and need no copy.
    if let Some(vector) = input.first_chunk()
        && let plain = Specials::VECTORS.find(vector).trailing_zeros() as usize
        && let Some((text, [b'"', rest @ ..])) = input.split_at_checked(plain)
        && plain < VECTOR_BYTES
    {
        *input = rest;
        return Ok(text);
    }

    let mut len = 0;
    loop {
        let closed;
        (len, closed) = page.fill(len, input)?;
        if len >= PAGE_BYTES {
            on_page(page.text(PAGE_BYTES));
            page.0.copy_within(PAGE_BYTES.., 0);
            len -= PAGE_BYTES;
        }
        if closed {
            return Ok(page.text(len));
        }
    }
}

impl Page {
    fn text(&self, len: usize) -> &[u8] {
        self.0.get(..len).unwrap_or_default()
    }

    /// Appends to the first `len` bytes until the page is full or the string ends. Returns the
    /// new length, and whether it ended.
    fn fill(&mut self, mut len: usize, input: &mut &[u8]) -> Result<(usize, bool), Unreadable> {
        let mut rest = *input;
        // V8 rebuilds a constant vector at every use, but keeps a loaded one in a register.
        let specials = *black_box(&Specials::VECTORS);
        while len < PAGE_BYTES {
            let read;
            (len, read) = match rest.first_chunk() {
                Some(view) => self.unescape_window(len, view, specials),
                None => self.unescape_last_window(len, rest),
            };
            rest = rest.get(read..).unwrap_or_default();
            if read >= WINDOW_BYTES {
                continue;
            }
            match rest {
                [b'"', after @ ..] => {
                    *input = after;
                    return Ok((len, true));
                }
                _ => (len, rest) = self.unescape_unicode(len, rest)?,
            }
        }
        *input = rest;
        Ok((len, false))
    }

    /// Appends a window's plain text and two-byte escapes, as far as anything else. Returns the
    /// new length and the number of bytes read.
    #[inline(always)]
    fn unescape_window(
        &mut self,
        mut len: usize,
        view: &View,
        specials: Specials,
    ) -> (usize, usize) {
        let mut special = 0;
        for (index, vector) in view.as_chunks().0.iter().take(WINDOW_VECTORS).enumerate() {
            special |= u64::from(specials.find(vector)) << (index * VECTOR_BYTES);
        }
        self.copy_window(len, view, 0);
        let mut read = 0;
        while special != 0 {
            let at = special.trailing_zeros() as usize;
            len += at - read;
            let byte = match view.get(at..) {
                Some([b'\\', letter, ..]) => look_up(&UNESCAPED, *letter),
                _ => INVALID,
            };
            if byte == INVALID {
                return (len, at);
            }
            self.write(len, [byte]);
            len += 1;
            read = at + 2;
            if read >= WINDOW_BYTES {
                return (len, read);
            }
            self.copy_window(len, view, read);
            special &= !(0b11 << at);
        }
        (len + WINDOW_BYTES - read, WINDOW_BYTES)
    }

    /// Pads the end of the body with zeros. They are control characters, so a scan stops at them.
    #[cold]
    #[inline(never)]
    fn unescape_last_window(&mut self, len: usize, rest: &[u8]) -> (usize, usize) {
        let mut view = [0; _];
        for (to, from) in view.iter_mut().zip(rest) {
            *to = *from;
        }
        self.unescape_window(len, &view, Specials::VECTORS)
    }

    /// Copies a vector at a time: in wasm, one larger copy would be a call to the runtime.
    #[inline(always)]
    fn copy_window(&mut self, to: usize, view: &View, from: usize) {
        let source = view.get(from..from + WINDOW_BYTES);
        let target = self.0.get_mut(to..to + WINDOW_BYTES);
        if let (Some(source), Some(target)) = (source, target) {
            let targets = target.as_chunks_mut().0.iter_mut();
            for (target, source) in targets.zip(source.as_chunks().0) {
                *target = u8x16::from_array(*source).to_array();
            }
        }
    }

    /// Decodes a run of `\uXXXX` escapes, which is how Python sends everything beyond ASCII.
    #[inline(always)]
    fn unescape_unicode<'a>(
        &mut self,
        mut len: usize,
        mut rest: &'a [u8],
    ) -> Result<(usize, &'a [u8]), Unreadable> {
        let mut next = code_unit(rest).ok_or(Unreadable::NotJson)?;
        loop {
            let mut code;
            (code, rest) = next;
            if let 0xd800..0xdc00 = code
                && let Some((low @ 0xdc00..0xe000, after)) = code_unit(rest)
            {
                code = 0x1_0000 + ((code & 0x3ff) << 10 | low & 0x3ff);
                rest = after;
            }
            let (bytes, width) = utf8(code);
            self.write(len, bytes.to_le_bytes());
            len += width;
            match code_unit(rest) {
                Some(unit) if len < PAGE_BYTES => next = unit,
                _ => return Ok((len, rest)),
            }
        }
    }

    /// Every step starts inside the page and writes less than the room beyond it, so this fits.
    #[inline(always)]
    fn write<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        if let Some(room) = self.0.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
            *room = bytes;
        }
    }
}

/// Finds the bytes that do not stand for themselves: quotes, backslashes and control characters.
#[derive(Clone, Copy)]
struct Specials {
    backslash: i8x16,
    flip: i8x16,
    lowest_plain: i8x16,
}

impl Specials {
    /// Flipping 0x02 puts the quote, 0x22, next to the control characters, 0x00 to 0x1f. Flipping
    /// 0x80 lets a signed comparison, the only kind that x86 has, find them all.
    const FLIP: u8 = 0x82;
    const VECTORS: Self = Self {
        backslash: i8x16::splat(b'\\'.cast_signed()),
        flip: i8x16::splat(Self::FLIP.cast_signed()),
        lowest_plain: i8x16::splat((b'#' ^ Self::FLIP).cast_signed()),
    };

    /// A bit for each special byte.
    #[inline(always)]
    fn find(self, bytes: &[u8; VECTOR_BYTES]) -> u32 {
        let bytes = u8x16::from_array(*bytes).cast_signed();
        let quote_or_control = (bytes ^ self.flip).simd_lt(self.lowest_plain);
        (quote_or_control | bytes.simd_eq(self.backslash)).to_bitmask()
    }
}

/// Splits off a leading `\uXXXX`.
#[inline(always)]
fn code_unit(input: &[u8]) -> Option<(u32, &[u8])> {
    let ([b'\\', b'u', digits @ ..], rest) = input.split_first_chunk::<6>()? else {
        return None;
    };
    // An invalid digit is negative, which makes the whole unit so.
    let unit = digits.iter().fold(0, |unit, digit| {
        unit << 4 | i32::from(look_up(&HEX_DIGITS, *digit).cast_signed())
    });
    Some((u32::try_from(unit).ok()?, rest))
}

/// A code point's UTF-8 bytes, first byte lowest, and their number. Unlike [`char`] this takes
/// lone surrogates, as Python does.
#[inline(always)]
fn utf8(code: u32) -> (u32, usize) {
    let six_bits = |from: u32| code >> from & 0x3f;
    match code {
        ..0x80 => (code, 1),
        0x80..0x800 => (0x80c0 | code >> 6 | six_bits(0) << 8, 2),
        0x800..0x1_0000 => (
            0x80_80e0 | code >> 12 | six_bits(6) << 8 | six_bits(0) << 16,
            3,
        ),
        _ => {
            let tail = six_bits(12) << 8 | six_bits(6) << 16 | six_bits(0) << 24;
            (0x8080_80f0 | code >> 18 | tail, 4)
        }
    }
}

// Tables, because a `match` on which escape comes next is a branch that the CPU cannot predict.
type Table = [u8; 256];
const INVALID: u8 = 0xff;
static UNESCAPED: Table = table(br#""\/bfnrt"#, b"\"\\/\x08\x0c\n\r\t");
static HEX_DIGITS: Table = table(
    b"0123456789abcdefABCDEF",
    &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 10, 11, 12, 13, 14, 15,
    ],
);

#[expect(clippy::indexing_slicing, reason = "runs at compile time")]
const fn table<const N: usize>(keys: &[u8; N], values: &[u8; N]) -> Table {
    let mut table = [INVALID; _];
    let mut index = 0;
    while index < N {
        table[keys[index] as usize] = values[index];
        index += 1;
    }
    table
}

#[inline(always)]
fn look_up(table: &Table, key: u8) -> u8 {
    table.get(usize::from(key)).copied().unwrap_or(INVALID)
}
