//! Replaces a compressed body by the plain one.

use warmpath_core::Refusal;
use warmpath_core::encoding::Encoding;

use super::Exchange;
use crate::host;

/// SGLang's own `content-encoding`.
const SGLANG_HEADER: &str = "x-body-compressed";

/// The encoding that a header names. The header goes, so that no engine inflates a body again.
pub(super) fn take_encoding(header: &str) -> Result<Option<Encoding>, Refusal> {
    let Some(name) = host::request_header(header) else {
        return Ok(None);
    };
    host::remove_request_header(header);
    Encoding::named(&name)
}

impl Exchange {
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
        // This spares nearly every request a look at the header.
        if !body.starts_with(b"{") {
            undo(take_encoding(SGLANG_HEADER)?, &mut body)?;
        }
        Ok(body)
    }
}
