//! A request's body, from its first byte until it has been read.

use proxy_wasm::types::{Action, BufferType};
use warmpath_core::form::Form;
use warmpath_core::inspect::Api;
use warmpath_core::{Refusal, route};

use super::{Exchange, Phase};
use crate::host;

impl Exchange {
    /// The headers are in, and a body follows.
    pub(super) fn await_body(&mut self, api: Api) -> Action {
        let announced = host::number(host::request_header("content-length")).unwrap_or(0);
        self.draft.body_bytes = announced;
        if route::has_readable_body(api, host::request_header) {
            self.phase = Phase::Buffering { api, bytes: 0 };
            return self.refuse_if_too_large(announced).unwrap_or(Action::Pause);
        }
        let Some(form) = self.form() else {
            return self.route();
        };
        self.phase = Phase::ReadingForm(form);
        Action::Pause
    }

    pub(super) fn read_body(&mut self, bytes: usize, end_of_stream: bool) -> Action {
        match &mut self.phase {
            &mut Phase::Buffering { api, .. } => {
                self.phase = Phase::Buffering { api, bytes };
                match self.refuse_if_too_large(bytes as u64) {
                    Some(refused) => refused,
                    None if end_of_stream => self.inspect(api, bytes),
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
        match self.phase {
            Phase::Buffering { api, bytes } => self.inspect(api, bytes),
            Phase::ReadingForm(_) => self.route(),
            _ => self.pass_unless_held(),
        }
    }

    fn refuse_if_too_large(&mut self, bytes: u64) -> Option<Action> {
        let limit = self.worker.borrow().config.max_body_bytes;
        (bytes > limit as u64).then(|| self.refuse(Refusal::BodyTooLarge { limit }))
    }

    fn inspect(&mut self, api: Api, bytes: usize) -> Action {
        let body = host::buffer(BufferType::HttpRequestBody, 0, bytes);
        // A body that cannot be read is routed by load, and left for the engine to judge.
        let mut worker = self.worker.borrow_mut();
        let inspection = worker.inspector.inspect(api, &body).unwrap_or_default();
        self.usage.expect(api, &inspection, body.len());
        self.head = (api == Api::Responses).then(Vec::new);
        self.draft.read(api, inspection);
        let has_prompt = self.draft.prompt.size.weight() > 0;
        self.draft.body = (has_prompt && worker.router().needs_bodies()).then_some(body);
        drop(worker);
        self.draft.body_bytes = bytes as u64;
        self.route()
    }

    /// An upload is held back only if its model decides where it goes.
    fn form(&self) -> Option<Form> {
        let form = Form::new(&host::request_header("content-type")?)?;
        let mut worker = self.worker.borrow_mut();
        worker
            .router()
            .needs_model(self.draft.pool.as_deref())
            .then_some(form)
    }

    /// For the later parts of a request that was routed on its headers.
    fn pass_unless_held(&self) -> Action {
        match self.phase {
            Phase::Held(_) if self.worker.borrow().holds(self.id) => Action::Pause,
            _ => Action::Continue,
        }
    }
}
