//! Finds the `model` field of a `multipart/form-data` body, while the body is still arriving.

use memchr::memmem;

use crate::inspect::MAX_MODEL_BYTES;

/// A part with longer headers than this is not the model's.
const MAX_HEADER_BYTES: usize = 4096;

/// A search that looks at each byte of a form about once.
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

    /// The offset in the body from which [`Self::find_model`] needs it next.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Searches `rest`, which is what has arrived from [`Self::position`] on.
    pub fn find_model(&mut self, mut rest: &[u8]) -> Option<String> {
        loop {
            let Some((start, part)) = self.next_part(rest) else {
                // The next delimiter may have begun.
                self.position += rest.len().saturating_sub(self.delimiter.len());
                return None;
            };
            let end = memmem::find(part, &self.delimiter);
            let seen = part.get(..end.unwrap_or(part.len()))?;
            // Until it is whole, what is seen may end in the start of its delimiter.
            let slack = end.map_or(self.delimiter.len(), |_| 0);
            let is_short = seen.len() <= MAX_HEADER_BYTES + MAX_MODEL_BYTES + slack;
            if is_short && end.is_none() {
                self.position += start;
                return None;
            }
            if is_short && let Some(model) = model_in(seen) {
                return Some(model);
            }
            self.position += rest.len() - part.len();
            rest = part;
        }
    }

    /// Where the next delimiter starts, and all that follows it.
    fn next_part<'a>(&self, rest: &'a [u8]) -> Option<(usize, &'a [u8])> {
        // The first has no line before it.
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
