//! What a request's method, path and headers decide.

use std::cell::LazyCell;

use proxy_wasm::types::{Action, MapType};
use warmpath_core::inspect::headers::{is_always_removed, steers};
use warmpath_core::inspect::route::{Kind, Path, Route};
use warmpath_core::{Attempt, Purpose, Refusal};

use super::Exchange;
use crate::headers::Headers;
use crate::host;
use crate::worker::RANK_HEADER;

/// What is kept of a request's head until it is routed.
#[derive(Default)]
pub(super) struct Head {
    /// As its client sent them.
    pub headers: Headers,
    /// Its route, until it has been [screened](Exchange::screen).
    route: Option<Route>,
    /// The model in its path or query.
    model: Option<String>,
}

impl Exchange {
    pub(super) fn read_head(&mut self, end_of_stream: bool) -> Action {
        let headers = Headers::read(MapType::HttpRequestHeaders);
        let mut attempt = self.last_attempt(headers.get(Attempt::HEADER));
        let is_recreated = |_: &mut Attempt| {
            headers
                .get(":authority")
                .is_some_and(|name| name == Attempt::RETRY_HOST.as_bytes())
        };
        if let Some(attempt) = attempt.take_if(is_recreated) {
            return self.resend(attempt, end_of_stream);
        }
        let target = headers.get(":path").unwrap_or_default();
        let path = Path::new(target);
        let method = headers.get(":method").unwrap_or_default();
        let found = path.route(
            str::from_utf8(method).unwrap_or_default(),
            &self.worker.borrow().config.allow_control_routes,
        );
        // What follows an upgrade is not read, and an engine that declines it may take that for requests.
        let is_open = |route: &Route| {
            matches!(route.kind, Kind::Socket | Kind::Opened) || headers.get("upgrade").is_none()
        };
        let Some((route, id)) = found.filter(|(route, _)| is_open(route)) else {
            return self.refuse(Refusal::ControlRoute);
        };
        for (name, _) in headers.iter().filter(|(name, _)| is_always_removed(name)) {
            host::remove_request_header(name);
        }
        self.limit_retries(route.is_inference(), method);
        self.locate(&path, attempt);
        self.expect_objects(route, id, &path, &headers);
        self.head = Head {
            model: match route.kind {
                Kind::Models => id.map(Into::into),
                _ => path.model(),
            },
            route: Some(route),
            headers,
        };
        if end_of_stream || route.is_query() {
            self.draft.purpose = Purpose::Query;
        }
        if end_of_stream {
            return self.route();
        }
        self.await_body(route.api)
    }

    /// The last steps before a request is routed, which need its body's model.
    /// Tells what Envoy is to do, unless it may be routed now.
    pub(super) fn screen(&mut self) -> Option<Action> {
        let route = self.head.route.take()?;
        self.draft.model = self.draft.model.take().or(self.head.model.take());
        self.read_named_object(route);
        self.drop_steering();
        self.check_key(route.kind)
    }

    fn drop_steering(&self) {
        let is_trusted = LazyCell::new(|| {
            let mut worker = self.worker.borrow_mut();
            worker.router().trusts_hints(&self.draft, host::now())
        });
        for (name, value) in self.head.headers.iter() {
            if steers(name, value) && !*is_trusted {
                host::remove_request_header(name);
            }
        }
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
        self.draft.subset = worker.config.envoy.subset_hint.then(host::subset).flatten();
    }
}
