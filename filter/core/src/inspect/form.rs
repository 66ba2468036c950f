//! Finds the field of a form with which a client could steer an engine, as the form goes by.
//!
//! Parsers differ on where a part starts, so every line that looks like a part's header counts.

use memchr::{memchr, memchr_iter, memmem};

/// vLLM parses its value as JSON, and takes transfer parameters from that.
const FIELD: &str = "vllm_xargs";
const HEADER: &[u8] = b"\ncontent-disposition";
/// A longer line is taken to name the field.
const MAX_HEADER_BYTES: usize = 8 << 10;

/// A search that keeps no more than one header.
#[derive(Clone, Debug, Default)]
pub struct FormSteering {
    /// The line that the last chunk ended in, if it may be a header.
    unfinished: Vec<u8>,
}

impl FormSteering {
    /// Takes the form's next bytes, and returns the field if they name it.
    pub fn find(&mut self, chunk: &[u8]) -> Option<&'static str> {
        let mut text = std::mem::take(&mut self.unfinished);
        text.extend(chunk);
        let mut checked = 0;
        for start in memchr_iter(b'\n', &text) {
            let line = text.get(start..)?;
            let is_header = line
                .iter()
                .zip(HEADER)
                .all(|(byte, letter)| byte.to_ascii_lowercase() == *letter);
            if start < checked || !is_header {
                continue;
            }
            let end = memchr(b'\r', line);
            let header = line.get(..end.unwrap_or(line.len()))?;
            if header.len() > MAX_HEADER_BYTES || (end.is_some() && may_name_field(header)) {
                return Some(FIELD);
            }
            if end.is_none() {
                self.unfinished = line.to_vec();
                break;
            }
            checked = start + header.len();
        }
        None
    }
}

/// Python also reads `name*=`, which is percent-encoded, and escapes inside quotes.
fn may_name_field(header: &[u8]) -> bool {
    let header = header.to_ascii_lowercase();
    let parameters = header.split(|byte| *byte == b';');
    let mut names = parameters.filter(|parameter| {
        let mut letters = parameter.iter().filter(|byte| byte.is_ascii_alphabetic());
        letters.next() == Some(&b'n')
    });
    names.any(|name| {
        let is_disguised = memmem::find(name, b"name*").is_some() || name.contains(&b'\\');
        is_disguised || memmem::find(name, FIELD.as_bytes()).is_some()
    })
}
