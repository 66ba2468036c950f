//! Reads the secrets that a configuration names, and those in Warmpath's own environment variables.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use http::HeaderValue;
use warmpath_core::config::{Secret, decode_text};

use super::files::read_limited;

const MAX_FILE_BYTES: usize = 64 << 10;

/// An `Authorization` header. Call this for each request, so that a rotated file takes effect.
/// `key` is the configuration key that names the secret, for errors.
pub fn bearer(secret: &Secret, key: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {}", read(secret, key)?))
        .with_context(|| format!("the {key} holds a control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// The secret, which must be one line, without the white space around it.
pub fn read(secret: &Secret, key: &str) -> Result<String> {
    match secret {
        Secret::Env(name) => {
            let text = std::env::var(name).ok().with_context(|| {
                format!("{key} names the variable {name}, which is not set; export it")
            })?;
            one_line(&text, &format!("the {key} variable {name}"))
        }
        Secret::File(path) => {
            let place = format!("the {key} file {path}");
            let file = File::open(path).with_context(|| format!("cannot read {place}"))?;
            read_from(file, &place)
        }
    }
}

/// The same for a secret in `source`, which errors call `place`.
pub fn read_from(source: impl Read, place: &str) -> Result<String> {
    let text = read_text(source).with_context(|| format!("cannot read {place}"))?;
    one_line(&text, place)
}

fn one_line(text: &str, place: &str) -> Result<String> {
    let text = trim(text);
    ensure!(!text.is_empty(), "{place} is empty; put the secret in it");
    ensure!(
        !text.contains(['\n', '\r']),
        "{place} is not a single line; leave only the secret in it"
    );
    Ok(text.into())
}

/// An environment variable that need not be set. A blank one counts as unset, since `NAME=$UNSET`
/// produces it.
pub fn optional(variable: &str) -> Option<String> {
    let text = std::env::var_os(variable)?;
    Some(trim(&text.to_string_lossy()).to_owned()).filter(|text| !text.is_empty())
}

fn read_text(source: impl Read) -> Result<String> {
    let bytes = read_limited(source, MAX_FILE_BYTES)?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "the file is over 64 KiB");
    Ok(decode_text(&bytes)?)
}

fn trim(text: &str) -> &str {
    // A key that was copied from a web page can have a zero-width space at its edge.
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}
