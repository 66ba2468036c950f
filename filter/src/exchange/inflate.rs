//! Replaces a compressed body by the plain one.

use warmpath_core::Refusal;
use warmpath_core::inspect::compression::Encoding;

use super::Exchange;
use crate::host;

/// SGLang's own `content-encoding`.
const SGLANG_HEADER: &str = "x-body-compressed";

impl Exchange {
    /// The encoding that a header names. The header goes, so that no engine inflates a body again.
    pub(super) fn take_encoding(&self, header: &str) -> Result<Option<Encoding>, Refusal> {
        if self.head.headers.get(header).is_none() {
            return Ok(None);
        }
        let names = self.head.headers.iter().filter(|(name, _)| *name == header);
        let names = Vec::from_iter(names.map(|(_, value)| value)).join(&b',');
        host::remove_request_header(header);
        Encoding::named(&names)
    }

    /// The plain form of the whole `body`, which Envoy then holds in its place.
    pub(super) fn inflate(&self, mut body: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let limit = self.worker.borrow().config.max_body_bytes;
        let undo = |encoding: Option<Encoding>, body: &mut Vec<u8>| {
            if let Some(encoding) = encoding.filter(|_| !body.is_empty()) {
                *body = encoding.inflate(body, limit)?;
                host::set_request_body(body);
            }
            Ok::<_, Refusal>(())
        };
        undo(self.upload.encoding, &mut body)?;
        if !body.starts_with(b"{") {
            undo(self.take_encoding(SGLANG_HEADER)?, &mut body)?;
        }
        Ok(body)
    }
}
