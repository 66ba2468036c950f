//! Reads small values as leniently as engines do. Each function consumes one value of any kind.

use super::json::{Kind, Reader, Result};
use crate::inspect::limits::MAX_MODEL_BYTES;

/// A non-empty string, cut to [`MAX_MODEL_BYTES`].
pub fn short_text(json: &mut Reader) -> Result<Option<String>> {
    if json.peek()? != Kind::String {
        return json.skip().map(|()| None);
    }
    let cut = |text: &[u8]| {
        let text = String::from_utf8_lossy(text);
        let kept = text.get(..text.floor_char_boundary(MAX_MODEL_BYTES));
        kept.filter(|name| !name.is_empty()).map(str::to_owned)
    };
    let mut name = None;
    let tail = json.string(|page| name = name.take().or_else(|| cut(page)))?;
    Ok(name.or_else(|| cut(tail)))
}

/// Whether the value is the literal `true`.
pub fn is_true(json: &mut Reader) -> Result<bool> {
    let kind = json.peek()?;
    json.skip()?;
    Ok(kind == Kind::True)
}

/// Whether the value is anything but null.
pub fn is_set(json: &mut Reader) -> Result<bool> {
    let kind = json.peek()?;
    json.skip()?;
    Ok(kind != Kind::Null)
}

/// A boolean as pydantic reads it, which takes `1` and `"yes"` too.
pub fn flag(json: &mut Reader) -> Result<Option<bool>> {
    if json.peek()? != Kind::String {
        let number = number(json)?.filter(|number| [0.0, 1.0].contains(number));
        return Ok(number.map(|number| number == 1.0));
    }
    Ok(match &*json.word()?.name.to_ascii_lowercase() {
        b"1" | b"on" | b"t" | b"true" | b"y" | b"yes" => Some(true),
        b"0" | b"off" | b"f" | b"false" | b"n" | b"no" => Some(false),
        _ => None,
    })
}

/// A number as pydantic reads it, which takes `true` and `" 1_000 "` too.
pub fn number(json: &mut Reader) -> Result<Option<f64>> {
    let parse = |text| str::from_utf8(text).ok();
    Ok(match json.peek()? {
        Kind::Number => parse(json.literal()?).and_then(|text| text.parse().ok()),
        Kind::String => match json.word()? {
            // A string that is too long to read may be a padded number, so assume the worst.
            word if word.name.is_empty() && !word.digest.is_blank() => Some(f64::INFINITY),
            word => parse(word.name).and_then(|text| text.trim().replace('_', "").parse().ok()),
        },
        Kind::True | Kind::False => Some(is_true(json)?.into()),
        _ => json.skip().map(|()| None)?,
    })
}

/// A whole JSON number that fits in `T`. Engines accept `100.0` for 100, so this does too.
pub fn integer<T: TryFrom<i64>>(json: &mut Reader) -> Result<Option<T>> {
    let is_number = json.peek()? == Kind::Number;
    let whole = number(json)?.filter(|number| is_number && number.fract() == 0.0);
    Ok(whole.and_then(|number| (number as i64).try_into().ok()))
}

/// Reads the last field called `name` of what should be an object, and skips the rest.
pub fn field<T: Default>(
    json: &mut Reader,
    name: &[u8],
    mut read: impl FnMut(&mut Reader) -> Result<T>,
) -> Result<T> {
    let mut value = T::default();
    if !json.enter_object()? {
        return Ok(value);
    }
    while let Some(key) = json.next_key()? {
        match key.name == name {
            true => value = read(json)?,
            false => json.skip()?,
        }
    }
    Ok(value)
}

/// Reads each element of a list, or else the value itself.
pub fn each(json: &mut Reader, mut read: impl FnMut(&mut Reader) -> Result<()>) -> Result<()> {
    if json.peek()? != Kind::Array {
        return read(json);
    }
    json.enter()?;
    while json.next_element()? {
        read(json)?;
    }
    Ok(())
}

/// Whether `holds` for a value, or for any in a list. SGLang takes one for each prompt of a batch.
pub fn any(json: &mut Reader, holds: impl Fn(&mut Reader) -> Result<bool>) -> Result<bool> {
    let mut found = false;
    each(json, |json| holds(json).map(|holds| found |= holds))?;
    Ok(found)
}

/// A key as Go's decoder compares it, if that may differ from how it is written.
pub fn lower_case(name: &[u8]) -> Option<Vec<u8>> {
    if !name
        .iter()
        .any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii())
    {
        return None;
    }
    // The Kelvin sign and the long s are the only other letters that fold to ASCII.
    let name = str::from_utf8(name)
        .ok()?
        .replace('\u{212a}', "k")
        .replace('\u{17f}', "s");
    Some(name.to_ascii_lowercase().into())
}
