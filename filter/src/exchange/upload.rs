//! A request's body, from its first byte until it has been read.

mod form_steering;
mod json;

use proxy_wasm::types::{Action, BufferType};
use warmpath_core::admission::upload::Progress;
use warmpath_core::inspect::compression::Encoding;
use warmpath_core::inspect::multipart::Form;
use warmpath_core::inspect::route;
use warmpath_core::model::Api;
use warmpath_core::{Dialect, Refusal};

use self::form_steering::FormSearch;
use super::{Exchange, Phase, dialect};
use crate::host;

#[derive(Default)]
pub(super) struct Upload {
    pub progress: Progress,
    pub encoding: Option<Encoding>,
    /// Whether it is buffered only to be inflated, and is not read as JSON.
    is_opaque: bool,
    /// Whether Envoy kept the last piece, and so shows the next one with all before it.
    is_paused: bool,
    form_search: Option<FormSearch>,
}

impl Exchange {
    /// The headers are in, and a body follows.
    pub(super) fn await_body(&mut self, api: Api) -> Action {
        let announced = host::number(self.head.headers.copy("content-length")).unwrap_or(0);
        (self.draft.body_bytes, self.upload.progress.announced) = (announced, announced);
        self.upload.progress.dialect = match api {
            Api::Messages | Api::MessageBatches => Dialect::Anthropic,
            Api::Other => dialect(),
            _ => Dialect::OpenAi,
        };
        self.upload.encoding = match self.take_encoding("content-encoding") {
            Ok(encoding) => encoding,
            Err(refusal) => return self.refuse(refusal),
        };
        self.upload.is_opaque = !route::has_readable_body(api, |name| self.head.headers.copy(name));
        if self.upload.is_opaque {
            self.upload.form_search = self.form_search();
        }
        self.phase = Phase::Buffering { api, bytes: 0 };
        if !self.upload.is_opaque || self.upload.encoding.is_some() {
            let refused = self.refuse_if_too_large(announced);
            return refused
                .or_else(|| self.charge_body())
                .unwrap_or(Action::Pause);
        }
        // An upgrade's client rightly sends nothing until it has its answer.
        if self.head.headers.get("upgrade").is_none()
            && let Some(action) = self.charge_body()
        {
            return action;
        }
        let Some(form) = self.form() else {
            return self.route();
        };
        self.phase = Phase::ReadingForm(form);
        Action::Pause
    }

    pub(super) fn read_body(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        let Upload {
            progress,
            is_paused,
            ..
        } = &mut self.upload;
        progress.arrived = match is_paused {
            true => progress.arrived.max(bytes as u64),
            false => progress.arrived + bytes as u64,
        };
        progress.is_over = end_of_stream;
        let action = self
            .charge_body()
            .unwrap_or_else(|| self.read_piece(bytes, end_of_stream));
        self.upload.is_paused = action == Action::Pause;
        if self.upload.is_opaque {
            let is_midway = self.upload.is_paused && !end_of_stream;
            self.worker
                .borrow_mut()
                .set_paused_midway(self.id, is_midway);
        }
        action
    }

    fn read_piece(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        if let Err(refusal) = self.search_piece(bytes) {
            return self.refuse_body(refusal);
        }
        match &mut self.phase {
            &mut Phase::Buffering { api, .. } => {
                self.phase = Phase::Buffering { api, bytes };
                match self.refuse_if_too_large(bytes as u64) {
                    Some(refused) => refused,
                    None if end_of_stream => self.read_whole(api, bytes),
                    None => Action::Pause,
                }
            }
            Phase::ReadingForm(form) => {
                let start = form.position();
                let rest = host::buffer(
                    BufferType::HttpRequestBody,
                    start,
                    bytes.saturating_sub(start),
                );
                self.draft.model = form.find_model(&rest);
                if self.draft.model.is_some() || end_of_stream {
                    return self.route();
                }
                self.refuse_if_too_large(bytes as u64)
                    .unwrap_or(Action::Pause)
            }
            _ => self.pass_unless_held(),
        }
    }

    pub(super) fn read_trailers(&mut self) -> Action {
        self.upload.progress.is_over = true;
        self.worker.borrow_mut().set_paused_midway(self.id, false);
        if let Some(action) = self.charge_body() {
            return action;
        }
        match self.phase {
            Phase::Buffering { api, bytes } => self.read_whole(api, bytes),
            Phase::ReadingForm(_) => self.route(),
            _ => self.pass_unless_held(),
        }
    }

    fn refuse_if_too_large(&mut self, bytes: u64) -> Option<Action> {
        let limit = self.worker.borrow().config.max_body_bytes;
        (bytes > limit as u64).then(|| self.refuse(Refusal::BodyTooLarge { limit }))
    }

    fn read_whole(&mut self, api: Api, bytes: usize) -> Action {
        let body = match self.inflate(host::buffer(BufferType::HttpRequestBody, 0, bytes)) {
            Ok(body) => body,
            Err(refusal) => return self.refuse(refusal),
        };
        self.draft.body_bytes = body.len() as u64;
        if body.len() > bytes {
            self.upload.progress.arrived = body.len() as u64;
            if let Some(refused) = self.charge_body() {
                return refused;
            }
        }
        if !self.upload.is_opaque {
            return match self.read_json(api, body) {
                Ok(()) => self.route(),
                Err(refusal) => self.refuse(refusal),
            };
        }
        if let Err(refusal) = self.search_form(&body) {
            return self.refuse(refusal);
        }
        if let Some(mut form) = self.form() {
            self.draft.model = form.find_model(&body);
        }
        self.route()
    }

    /// An upload is held back only if its model decides where it goes.
    fn form(&self) -> Option<Form> {
        let form = Form::new(self.head.headers.get("content-type")?)?;
        let mut worker = self.worker.borrow_mut();
        worker
            .router()
            .needs_model(self.draft.pool.as_deref())
            .then_some(form)
    }

    /// For the later parts of a request that was routed on its headers.
    fn pass_unless_held(&self) -> Action {
        match self.phase {
            Phase::CheckingKey(_) => Action::Pause,
            Phase::Held(_) if self.worker.borrow().holds(self.id) => Action::Pause,
            _ => Action::Continue,
        }
    }
}
