//! Reads a whole body, as the engines that may get it would.

use super::engines::Engines;
use super::fields::{Case, Fields};
use super::inspection::Inspection;
use super::json::{BYTE_ORDER_MARK, Kind, Reader, Result};
use super::memo::Memo;
use super::section::{Opening, Sections};
use super::string::Page;
use crate::model::messages::Engine;
use crate::model::{Api, Unreadable};

/// Inspects one body after another, reusing its buffers, which grow to about 4 MiB at most.
#[derive(Default)]
pub struct Inspector {
    pub(super) page: Box<Page>,
    sections: Sections,
    memo: Option<Box<Memo>>,
}

impl Inspector {
    /// One that is quicker on a conversation's later turns, for up to 16 MiB more. No client may know `key`.
    pub fn with_memo(key: &[u8; 16]) -> Self {
        Self {
            memo: Some(Box::new(Memo::new(key))),
            ..Self::default()
        }
    }

    /// Reads a whole body for an unknown engine, in time linear in its length.
    pub fn inspect(&mut self, api: Api, body: &[u8]) -> Result<Inspection> {
        self.inspect_for(api, body, &|_| Engines::default())
    }

    /// Reads a whole body as the engines of its model would. `engines_of` gives a model's engines.
    pub fn inspect_for(
        &mut self,
        api: Api,
        body: &[u8],
        engines_of: &dyn Fn(Option<&str>) -> Engines,
    ) -> Result<Inspection> {
        let mut fields = self.read(api, body, Case::Exact)?;
        let mut engines = engines_of(fields.model.as_deref());
        if fields.has_other_case && !engines.are_none(&[Engine::Ollama, Engine::Unknown]) {
            // Ollama ignores the case of keys. Read that way, the body may name another model.
            fields = self.read(api, body, Case::Ignored)?;
            engines = engines_of(fields.model.as_deref());
            let ignoring: &[Engine] = match api.is_ollama() {
                true => &[Engine::Ollama, Engine::Unknown],
                false => &[Engine::Ollama],
            };
            if !engines.are_all(ignoring) {
                return Err(Unreadable::AmbiguousCase);
            }
        }
        Ok(fields.finish(api, engines, &mut self.sections))
    }

    /// How the body that was last inspected opens, if it is a chat.
    pub fn opening(&self) -> Option<Opening> {
        self.sections.opening()
    }

    fn read(&mut self, api: Api, body: &[u8], case: Case) -> Result<Fields> {
        check_encoding(body)?;
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let json = &mut Reader::new(body, &mut self.page);
        if json.at_end() {
            return Err(Unreadable::Empty);
        }
        if json.peek()? != Kind::Object {
            json.skip()?;
            json.finish()?;
            return Err(Unreadable::NotAnObject);
        }
        self.sections.clear();
        let fields = Fields::read(
            json,
            api,
            case,
            &mut self.sections,
            self.memo.as_deref_mut(),
        )?;
        json.finish().or(Err(Unreadable::TrailingData))?;
        Ok(fields)
    }
}

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// Recognises the encodings other than UTF-8 that an engine would read. No JSON in UTF-8 starts as
/// they do.
#[inline]
fn check_encoding(body: &[u8]) -> Result<()> {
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
