//! Reads a `multipart/form-data` body while it arrives, to find its model and any steering field.

use memchr::{memchr, memchr_iter, memmem};

use super::limits::MAX_MODEL_BYTES;

/// A part with longer headers than this is not the model's.
const MAX_HEADER_BYTES: usize = 4096;
/// vLLM parses this field's value as JSON, and takes transfer parameters from it.
const STEERING_FIELD: &str = "vllm_xargs";
const DISPOSITION: &[u8] = b"\ncontent-disposition";
/// A longer header is assumed to name the steering field.
const MAX_DISPOSITION_BYTES: usize = 8 << 10;

/// Searches a form for its `model` field, looking at each byte about once.
#[derive(Clone, Debug)]
pub struct Form {
    /// CRLF, two dashes and the boundary.
    delimiter: Vec<u8>,
    position: usize,
}

impl Form {
    /// `None` unless `content_type` is that of a form with a boundary.
    pub fn new(content_type: &[u8]) -> Option<Self> {
        let (kind, parameters) = str::from_utf8(content_type).ok()?.split_once(';')?;
        let boundary = parameter(parameters, "boundary").filter(|boundary| !boundary.is_empty())?;
        kind.trim()
            .eq_ignore_ascii_case("multipart/form-data")
            .then(|| Self {
                delimiter: format!("\r\n--{boundary}").into_bytes(),
                position: 0,
            })
    }

    /// The offset in the body at which [`Self::find_model`] continues.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Searches `rest`, which is what has arrived from [`Self::position`] on.
    pub fn find_model(&mut self, rest: &[u8]) -> Option<String> {
        self.find(rest).map(|(model, _)| model)
    }

    /// The whole form, `body`, with `model` in place of the one that it names.
    pub fn with_model(mut self, body: &[u8], model: &str) -> Option<Vec<u8>> {
        let (old, after) = self.find(body)?;
        let before = body.get(..body.len().checked_sub(after.len() + old.len())?)?;
        Some([before, model.as_bytes(), after].concat())
    }

    /// The model, and all that follows it.
    fn find<'a>(&mut self, mut rest: &'a [u8]) -> Option<(String, &'a [u8])> {
        loop {
            let Some((start, part)) = self.next_part(rest) else {
                // The next delimiter may have begun.
                self.position += rest.len().saturating_sub(self.delimiter.len());
                return None;
            };
            let end = memmem::find(part, &self.delimiter);
            let seen = part.get(..end.unwrap_or(part.len()))?;
            // An unfinished part may end with the start of its delimiter.
            let slack = end.map_or(self.delimiter.len(), |_| 0);
            let is_short = seen.len() <= MAX_HEADER_BYTES + MAX_MODEL_BYTES + slack;
            if is_short && end.is_none() {
                self.position += start;
                return None;
            }
            if is_short && let Some(model) = model_in(seen) {
                return Some((model, part.get(seen.len()..)?));
            }
            self.position += rest.len() - part.len();
            rest = part;
        }
    }

    /// Where the next delimiter starts, and all that follows it.
    fn next_part<'a>(&self, rest: &'a [u8]) -> Option<(usize, &'a [u8])> {
        // The first delimiter has no line break before it.
        let first = rest
            .strip_prefix(self.delimiter.get(2..)?)
            .filter(|_| self.position == 0);
        first.map(|part| (0, part)).or_else(|| {
            let start = memmem::find(rest, &self.delimiter)?;
            Some((start, rest.get(start + self.delimiter.len()..)?))
        })
    }
}

fn model_in(part: &[u8]) -> Option<String> {
    let (headers, value) = str::from_utf8(part).ok()?.split_once("\r\n\r\n")?;
    let mut headers = headers.lines().filter_map(|line| line.split_once(':'));
    let (_, disposition) =
        headers.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"))?;
    let is_model = parameter(disposition, "name") == Some("model")
        && (1..=MAX_MODEL_BYTES).contains(&value.len());
    is_model.then(|| value.into())
}

fn parameter<'a>(parameters: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = parameters
        .split(';')
        .filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().trim_matches('"'))
}

/// Searches a form for the field that steers an engine, keeping at most one header in memory.
///
/// Parsers differ on where a part starts, so every line that looks like a part's header counts.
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
                .zip(DISPOSITION)
                .all(|(byte, letter)| byte.to_ascii_lowercase() == *letter);
            if start < checked || !is_header {
                continue;
            }
            let end = memchr(b'\r', line);
            let header = line.get(..end.unwrap_or(line.len()))?;
            if header.len() > MAX_DISPOSITION_BYTES || (end.is_some() && may_name_field(header)) {
                return Some(STEERING_FIELD);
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
        is_disguised || memmem::find(name, STEERING_FIELD.as_bytes()).is_some()
    })
}
