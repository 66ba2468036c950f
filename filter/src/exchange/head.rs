//! What a request's method, path and headers decide.

use proxy_wasm::types::Action;
use warmpath_core::route::Path;
use warmpath_core::{Purpose, Refusal, response_key};

use super::{Exchange, failed_attempt};
use crate::host;
use crate::worker::RANK_HEADER;

impl Exchange {
    pub(super) fn read_head(&mut self, end_of_stream: bool) -> Action {
        let target = host::request_header(":path").unwrap_or_default();
        let path = Path::new(&target);
        if path.is_closed(&self.worker.borrow().config.allow_control_routes) {
            return self.refuse(Refusal::ControlRoute);
        }
        self.locate(&path);
        if end_of_stream {
            return self.query(&path);
        }
        self.await_body(path.api())
    }

    /// Notes where the request belongs: by its last attempt, or else by its route.
    fn locate(&mut self, path: &Path<'_>) {
        if let Some(id) = path.response() {
            (self.draft.response, self.draft.purpose) =
                (Some(response_key(id.as_bytes())), Purpose::Query);
        }
        if let Some(failed) = failed_attempt() {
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

    fn query(&mut self, path: &Path<'_>) -> Action {
        let list = path.lists_models().then(|| {
            self.worker
                .borrow_mut()
                .router()
                .list_models(self.draft.pool.as_deref())
        });
        if let Some(list) = list.flatten() {
            host::reply(200, &[("content-type", "application/json".into())], &list);
            return Action::Pause;
        }
        self.draft.purpose = Purpose::Query;
        self.draft.model = path.model().map(Into::into);
        self.route()
    }
}
