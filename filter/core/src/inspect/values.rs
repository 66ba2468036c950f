//! Reads small values as leniently as engines do. Each function consumes one value of any kind.

use super::json::{Kind, Reader};
use super::{MAX_MODEL_BYTES, Result};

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

/// Only `true` itself.
pub fn is_true(json: &mut Reader) -> Result<bool> {
    let kind = json.peek()?;
    json.skip()?;
    Ok(kind == Kind::True)
}

/// Anything but null.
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
            // Any amount of padding may hide a number.
            word if word.name.is_empty() && !word.digest.is_blank() => Some(f64::INFINITY),
            word => parse(word.name).and_then(|text| text.trim().replace('_', "").parse().ok()),
        },
        Kind::True | Kind::False => Some(is_true(json)?.into()),
        _ => json.skip().map(|()| None)?,
    })
}

/// A whole number written as a number, saturating. Engines take `100.0` for 100, so this does too.
pub fn integer(json: &mut Reader) -> Result<Option<i64>> {
    let is_number = json.peek()? == Kind::Number;
    let whole = number(json)?.filter(|number| is_number && number.fract() == 0.0);
    Ok(whole.map(|number| number as i64))
}

/// Reads the last field called `name` of what should be an object, and skips the rest.
pub fn field<T: Default>(
    json: &mut Reader,
    name: &[u8],
    mut read: impl FnMut(&mut Reader) -> Result<T>,
) -> Result<T> {
    let mut value = T::default();
    if json.peek()? != Kind::Object {
        return json.skip().map(|()| value);
    }
    json.enter()?;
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
