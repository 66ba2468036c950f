//! A pull reader for JSON that checks the syntax as it goes and keeps nothing.
//!
//! Callers [`peek`](Reader::peek) at each value and then consume it, with the method for its kind
//! or with [`skip`](Reader::skip). The reader counts depth, which bounds their recursion too.
//!
//! As in Python, `NaN`, `Infinity` and `-Infinity` are numbers.

use super::hash::Digest;
use super::string::{self, Page};
use crate::model::{MAX_DEPTH, Unreadable};

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub type Result<T> = std::result::Result<T, Unreadable>;

/// What the next value is, going by its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    True,
    False,
    Number,
    String,
    Array,
    Object,
}

/// A string that is compared with known names, such as a key.
pub struct Word<'a> {
    /// The decoded text. Empty if the text is longer than a page, and so than any known name.
    pub name: &'a [u8],
    /// The digest of the whole text.
    pub digest: Digest,
}

/// A position in a JSON document.
pub struct Reader<'a> {
    rest: &'a [u8],
    page: &'a mut Page,
    depth: usize,
    /// Whether an array or object has just opened, so that no comma is expected.
    opened: bool,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a [u8], page: &'a mut Page) -> Self {
        Self {
            rest: document,
            page,
            depth: 0,
            opened: false,
        }
    }

    /// How many bytes are left.
    pub fn unread(&self) -> usize {
        self.rest.len()
    }

    /// Where the next value is, for [`seek`](Self::seek).
    pub fn position(&self) -> &'a [u8] {
        self.rest
    }

    /// Goes back to the start of the value that was just consumed, or past values that are known.
    pub fn seek(&mut self, position: &'a [u8]) {
        self.rest = position;
    }

    /// Consumes a value with `read`, and also returns it as written.
    pub fn with_text<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, &'a [u8])> {
        let start = self.rest;
        let value = read(self)?;
        let text = start.get(..start.len() - self.rest.len());
        Ok((value, text.unwrap_or_default()))
    }

    /// How many arrays open in a row at the next value.
    pub fn arrays_ahead(&self) -> usize {
        let syntax = self.rest.iter().filter(|byte| !byte.is_ascii_whitespace());
        syntax.take_while(|byte| **byte == b'[').count()
    }

    /// Whether only whitespace is left.
    pub fn at_end(&mut self) -> bool {
        skip_whitespace(&mut self.rest);
        self.rest.is_empty()
    }

    /// Checks that nothing follows the document's one value.
    pub fn finish(&mut self) -> Result<()> {
        require(self.at_end())
    }

    /// Moves to the start of the next value.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Kind> {
        skip_whitespace(&mut self.rest);
        match self.rest.first() {
            Some(b'"') => Ok(Kind::String),
            Some(b'{') => Ok(Kind::Object),
            Some(b'[') => Ok(Kind::Array),
            Some(b'-' | b'0'..=b'9' | b'N' | b'I') => Ok(Kind::Number),
            Some(b'n') => Ok(Kind::Null),
            Some(b't') => Ok(Kind::True),
            Some(b'f') => Ok(Kind::False),
            _ => Err(Unreadable::NotJson),
        }
    }

    /// Steps into an array or object. Call [`next_element`](Self::next_element) or
    /// [`next_key`](Self::next_key) until it ends.
    #[inline(always)]
    pub fn enter(&mut self) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(Unreadable::TooDeep);
        }
        self.depth += 1;
        self.opened = true;
        self.rest.split_off_first();
        Ok(())
    }

    /// Steps into the next value if it is an object, and otherwise skips it.
    pub fn enter_object(&mut self) -> Result<bool> {
        match self.peek()? {
            Kind::Object => self.enter().map(|()| true),
            _ => self.skip().map(|()| false),
        }
    }

    /// Whether the array has another element. If not, steps out of it.
    #[inline(always)]
    pub fn next_element(&mut self) -> Result<bool> {
        self.next_before(b']')
    }

    /// The object's next key. If there is none, steps out of it.
    #[inline(always)]
    pub fn next_key(&mut self) -> Result<Option<Word<'_>>> {
        if !self.next_before(b'}')? {
            return Ok(None);
        }
        let key = word(&mut self.rest, self.page)?;
        require(eat(&mut self.rest, b':'))?;
        Ok(Some(key))
    }

    #[inline(always)]
    fn next_before(&mut self, closer: u8) -> Result<bool> {
        let first = std::mem::take(&mut self.opened);
        if !first && eat(&mut self.rest, b',') {
            return Ok(true);
        }
        if eat(&mut self.rest, closer) {
            self.depth -= 1;
            return Ok(false);
        }
        require(first).map(|()| true)
    }

    /// Decodes a string. Passes each full page of it to `on_page` and returns the remainder.
    pub fn string(&mut self, on_page: impl FnMut(&[u8])) -> Result<&[u8]> {
        require(eat(&mut self.rest, b'"'))?;
        string::decode(&mut self.rest, self.page, on_page)
    }

    /// Decodes and hashes a string.
    pub fn word(&mut self) -> Result<Word<'_>> {
        word(&mut self.rest, self.page)
    }

    /// Consumes a number, `true`, `false` or `null`, and returns it as written.
    pub fn literal(&mut self) -> Result<&'a [u8]> {
        let start = self.rest;
        self.rest = match start {
            [b'n', b'u', b'l', b'l', rest @ ..]
            | [b't', b'r', b'u', b'e', rest @ ..]
            | [b'f', b'a', b'l', b's', b'e', rest @ ..] => rest,
            _ => (after_number(start).or_else(|| after_non_finite(start)))
                .ok_or(Unreadable::NotJson)?,
        };
        start
            .get(..start.len() - self.rest.len())
            .ok_or(Unreadable::NotJson)
    }

    /// Consumes an array's elements while they are token ids, and passes `on_id` a value that
    /// identifies each. Returns whether the array has ended; if not, another element is next.
    pub fn token_ids(&mut self, mut on_id: impl FnMut(u64)) -> Result<bool> {
        loop {
            let mut rest = self.rest;
            while let Some((id, after)) = short_id(rest) {
                on_id(id);
                rest = after;
            }
            self.rest = rest;

            if self.peek()? != Kind::Number {
                return Ok(false);
            }
            let digits = self.literal()?;
            if !digits.iter().all(u8::is_ascii_digit) {
                self.rest = rest;
                return Ok(false);
            }
            on_id(digits.iter().fold(0, pack_digit));
            if !self.next_element()? {
                return Ok(true);
            }
            skip_whitespace(&mut self.rest);
        }
    }

    /// Consumes a value of any kind.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek()? {
            Kind::String => _ = self.string(|_| ())?,
            Kind::Array => {
                self.enter()?;
                while self.next_element()? {
                    self.skip()?;
                }
            }
            Kind::Object => {
                self.enter()?;
                while self.next_key()?.is_some() {
                    self.skip()?;
                }
            }
            Kind::Null | Kind::True | Kind::False | Kind::Number => _ = self.literal()?,
        }
        Ok(())
    }
}

#[inline(always)]
fn word<'text, 'body: 'text>(rest: &mut &'body [u8], page: &'text mut Page) -> Result<Word<'text>> {
    require(eat(rest, b'"'))?;
    let mut pages = Digest::default();
    let tail = string::decode(rest, page, |page| {
        pages = pages.then(Digest::of_bytes(page))
    })?;
    let digest = Digest::of_bytes(tail);
    Ok(match pages.is_blank() {
        true => Word { name: tail, digest },
        false => Word {
            name: &[],
            digest: pages.then(digest),
        },
    })
}

#[inline(always)]
fn require(valid: bool) -> Result<()> {
    valid.then_some(()).ok_or(Unreadable::NotJson)
}

#[inline(always)]
fn skip_whitespace(input: &mut &[u8]) {
    while let [b' ' | b'\n' | b'\r' | b'\t', rest @ ..] = *input {
        *input = rest;
    }
}

/// Consumes `punctuation` if it comes next.
#[inline(always)]
fn eat(input: &mut &[u8], punctuation: u8) -> bool {
    skip_whitespace(input);
    match *input {
        [first, rest @ ..] if *first == punctuation => {
            *input = rest;
            true
        }
        _ => false,
    }
}

/// Ids only need to be distinct, so they are not converted: each digit takes a byte, the last
/// lowest.
fn pack_digit(id: u64, digit: &u8) -> u64 {
    id.rotate_left(8) ^ u64::from(digit ^ b'0')
}

/// Splits off an id of up to seven digits and the separator after it, packed as by [`pack_digit`].
///
/// Ids vary in length at random, so a loop over their digits would mispredict on most of them.
#[inline(always)]
fn short_id(input: &[u8]) -> Option<(u64, &[u8])> {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    let view = input.first_chunk::<16>()?;
    let values = u64::from_le_bytes(*view.first_chunk()?) ^ (EACH_BYTE * u64::from(b'0'));
    let above_nine = (values | values.wrapping_add(EACH_BYTE * 6)) & (EACH_BYTE * 0xf0);
    let digits = above_nine.trailing_zeros() as usize / 8;
    if !(1..8).contains(&digits) || matches!(view, [b'0', b'0'..=b'9', ..]) {
        return None;
    }
    let ([b',', b' ', rest @ ..] | [b',', rest @ ..]) = input.get(digits..)? else {
        return None;
    };
    Some((values.swap_bytes() >> (64 - 8 * digits), rest))
}

fn after_number(input: &[u8]) -> Option<&[u8]> {
    let mut rest = match input.strip_prefix(b"-").unwrap_or(input) {
        [b'0', rest @ ..] => rest,
        unsigned => after_digits(unsigned)?,
    };
    if let [b'.', fraction @ ..] = rest {
        rest = after_digits(fraction)?;
    }
    if let [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] = rest {
        rest = after_digits(exponent)?;
    }
    Some(rest)
}

#[cold]
fn after_non_finite(input: &[u8]) -> Option<&[u8]> {
    let names = ["NaN", "Infinity", "-Infinity"];
    names
        .iter()
        .find_map(|name| input.strip_prefix(name.as_bytes()))
}

fn after_digits(input: &[u8]) -> Option<&[u8]> {
    let digits = input
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    input.get(digits..).filter(|_| digits > 0)
}
