//! Stops a form that would steer its engine. An engine reads a form only once all of it is there,
//! so it can be forwarded while it is searched.

use proxy_wasm::types::BufferType;
use warmpath_core::Refusal;
use warmpath_core::inspect::FormSteering;

use crate::exchange::{Exchange, Phase};
use crate::host;

#[derive(Default)]
pub(super) struct FormSearch {
    steering: FormSteering,
    /// The length of Envoy's buffer at the last piece.
    searched: usize,
}

impl Exchange {
    /// A search, if the body is a form. Its model may come last, so every pool in reach must trust it.
    pub(super) fn form_search(&self) -> Option<FormSearch> {
        let content_type = self.head.headers.get("content-type")?.to_ascii_lowercase();
        let mut worker = self.worker.borrow_mut();
        let is_trusted = worker.router().all_trust_hints(self.draft.pool.as_deref());
        let is_form = String::from_utf8_lossy(&content_type).contains("multipart");
        (is_form && !is_trusted).then(FormSearch::default)
    }

    /// Searches what is new in Envoy's buffer, unless the form is being buffered whole.
    pub(super) fn search_piece(&mut self, bytes: usize) -> Result<(), Refusal> {
        let Some(search) = &mut self.upload.form_search else {
            return Ok(());
        };
        let is_held = match self.phase {
            Phase::Buffering { .. } => return Ok(()),
            Phase::ReadingForm(_) => true,
            Phase::Held(_) => self.worker.borrow().holds(self.id),
            _ => false,
        };
        let searched = std::mem::replace(&mut search.searched, bytes);
        let start = if is_held && self.upload.is_paused {
            searched
        } else {
            0
        };
        self.search_form(&host::buffer(
            BufferType::HttpRequestBody,
            start,
            bytes.saturating_sub(start),
        ))
    }

    /// Searches the form's next bytes.
    pub(super) fn search_form(&mut self, piece: &[u8]) -> Result<(), Refusal> {
        let search = self.upload.form_search.as_mut();
        match search.and_then(|search| search.steering.find(piece)) {
            Some(field) => Err(Refusal::UntrustedField(field)),
            None => Ok(()),
        }
    }
}
