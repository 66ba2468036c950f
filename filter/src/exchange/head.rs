//! What a request's method, path and headers decide.

use proxy_wasm::types::Action;
use warmpath_core::route::{Kind, Path};
use warmpath_core::{Attempt, Purpose, Refusal, response_key};

use super::Exchange;
use crate::host;
use crate::worker::RANK_HEADER;

impl Exchange {
    pub(super) fn read_head(&mut self, end_of_stream: bool) -> Action {
        let header = host::request_header(Attempt::HEADER);
        let mut attempt = self.last_attempt(header.as_deref());
        let is_recreated = |_: &mut Attempt| {
            host::request_header(":authority")
                .is_some_and(|name| name == Attempt::RETRY_HOST.as_bytes())
        };
        if let Some(attempt) = attempt.take_if(is_recreated) {
            return self.resend(attempt, end_of_stream);
        }
        let target = host::request_header(":path").unwrap_or_default();
        let path = Path::new(&target);
        let method = host::request_header(":method").unwrap_or_default();
        let found = path.route(
            str::from_utf8(&method).unwrap_or_default(),
            &self.worker.borrow().config.allow_control_routes,
        );
        let Some((route, id)) = found else {
            return self.refuse(Refusal::ControlRoute);
        };
        self.limit_retries(route.is_inference(), &method);
        self.locate(&path, attempt);
        self.draft.model = path.model();
        match route.kind {
            Kind::Models if id.is_some() => self.draft.model = id.map(Into::into),
            _ => self.draft.response = id.map(|id| response_key(id.as_bytes())),
        }
        if end_of_stream || route.is_query() {
            self.draft.purpose = Purpose::Query;
        }
        if end_of_stream {
            return self.query(route.kind == Kind::Models && id.is_none());
        }
        self.await_body(route.api)
    }

    /// Notes where the request belongs: by its last attempt, or else by its route.
    fn locate(&mut self, path: &Path<'_>, attempt: Option<Attempt>) {
        if let Some(failed) = attempt {
            host::remove_request_header(RANK_HEADER);
            self.failed = Some(failed.holder);
            return failed.resume(&mut self.draft);
        }
        let worker = self.worker.borrow();
        self.draft.pool = worker
            .config
            .pool_on_route(path, host::route_name)
            .map(Into::into);
        self.draft.subset = host::subset();
    }

    fn query(&mut self, lists_models: bool) -> Action {
        let list = lists_models.then(|| {
            self.worker
                .borrow_mut()
                .router()
                .list_models(self.draft.pool.as_deref())
        });
        if let Some(list) = list.flatten() {
            host::reply(200, &[("content-type", "application/json".into())], &list);
            return Action::Pause;
        }
        self.route()
    }
}
