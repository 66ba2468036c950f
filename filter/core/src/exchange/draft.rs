//! Reads and checks a request before it is routed: its route, its headers and its body.

use std::cell::LazyCell;
use std::time::Duration;

use super::context::{CallKind, Context};

use super::host::{Call, DESTINATION_HEADER, Headers, MAX_RETRIES_HEADER, Property, RANK_HEADER};
use crate::admission::keys::KeyCheck;
use crate::inspect::compression::Encoding;
use crate::inspect::headers::{is_always_removed, steers};
use crate::inspect::multipart::Form;
use crate::inspect::objects::{self, MAX_BODY_BYTES, STREAM_PARAMETER};
use crate::inspect::route::{self, BATCH_PATHS, Kind, Path, Route};
use crate::inspect::{FormSteering, Inspection};
use crate::model::{
    Api, Attempt, BookingHolder, KEY_HEADERS, Purpose, Refusal, Request, response_key,
};
use crate::placement::hints;

/// SGLang's own `content-encoding`.
const SGLANG_ENCODING_HEADER: &str = "x-body-compressed";
const KEY_PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// A request that has not been routed yet.
pub struct Draft {
    pub request: Request,
    /// As the client sent them.
    pub headers: Headers,
    pub route: Route,
    /// The booking of the attempt that failed, if Envoy's retry has brought the request back.
    pub failed_attempt: Option<BookingHolder>,
    pub needs: Needs,
    /// False if the request may fall back on a pool without `trust_hints`.
    pub may_be_trusted: bool,
    /// The model in the path or the query. A model in the body wins.
    url_model: Option<String>,
}

/// What routing needs of the body.
pub enum Needs {
    Nothing,
    /// All of it, to inflate it or to read it as JSON.
    WholeBody {
        encoding: Option<Encoding>,
        is_json: bool,
    },
    /// A form, up to the field that names the model.
    FormModel(Form),
}

impl Draft {
    /// Refuses a request for a closed route. `attempt` is the request's last one, if it has had any.
    pub fn new(
        cx: &Context,
        headers: Headers,
        attempt: Option<Attempt>,
        has_body: bool,
    ) -> Result<Self, Refusal> {
        let path = Path::new(headers.get(":path").unwrap_or_default());
        let found = path.route(headers.text(":method"), &cx.config.allow_control_routes);
        let (route, id) =
            found.ok_or_else(
                || match BATCH_PATHS.iter().any(|start| path.starts_with(start)) {
                    true => Refusal::BatchRoute,
                    false => Refusal::ControlRoute,
                },
            )?;
        // The bytes after an upgrade are not inspected. An engine that declines the upgrade may read
        // them as more requests.
        if !matches!(route.kind, Kind::Socket | Kind::Opened) && headers.get("upgrade").is_some() {
            return Err(Refusal::ControlRoute);
        }
        let mut request = Request::default();
        if !has_body || route.is_query() {
            request.purpose = Purpose::Query;
        }
        if names_objects(route) {
            let stream = path.parameter(STREAM_PARAMETER);
            let stream = stream.map(|name| objects::stream_key(name.as_bytes()));
            request.response = id.map(|id| response_key(id.as_bytes())).or(stream);
        }
        let sent = attempt.as_ref().filter(|attempt| !attempt.tried.is_empty());
        let failed_attempt = sent.map(|attempt| attempt.holder);
        if let Some(attempt) = attempt {
            if failed_attempt.is_some() {
                cx.request().remove_header(RANK_HEADER);
            }
            attempt.resume(&mut request);
        } else {
            let route_name = || cx.property(Property::RouteName).into();
            request.pool = cx.config.pool_on_route(&path, route_name).map(Into::into);
            if cx.config.envoy.subset_hint {
                let subset = cx.host.property(cx.stream, Property::Subset);
                request.subset = subset.as_deref().map(hints::subset);
            }
        }
        Ok(Self {
            url_model: match route.kind {
                Kind::Models => id.map(Into::into),
                _ => path.model(),
            },
            request,
            headers,
            route,
            failed_attempt,
            needs: Needs::Nothing,
            may_be_trusted: true,
        })
    }

    /// Decides what routing needs of the body. Returns a search if the body is an untrusted form.
    pub fn plan_body(&mut self, cx: &Context) -> Result<Option<FormSteering>, Refusal> {
        self.request.body_bytes = self.headers.number("content-length");
        let encoding = self.take_encoding(cx, "content-encoding")?;
        let is_json = route::has_readable_body(self.route.api, |name| self.headers.copy(name));
        self.needs = match is_json || encoding.is_some() {
            true => Needs::WholeBody { encoding, is_json },
            false => self.form(cx).map_or(Needs::Nothing, Needs::FormModel),
        };
        let is_form = !is_json && {
            let content_type = self.headers.get("content-type").unwrap_or_default();
            String::from_utf8_lossy(&content_type.to_ascii_lowercase()).contains("multipart")
        };
        // A form may name its model last, so every pool that the form could reach must trust it.
        let (pools, pool) = (cx.router.pools(), self.request.pool.as_deref());
        Ok((is_form && !pools.all_trust_hints(pool)).then(FormSteering::default))
    }

    /// Returns the whole body, inflated. The host then holds that in place of the compressed body.
    pub fn inflate(
        &mut self,
        cx: &Context,
        body: Vec<u8>,
        encoding: Option<Encoding>,
    ) -> Result<Vec<u8>, Refusal> {
        let inflate = |encoding: Option<Encoding>, mut body: Vec<u8>| {
            if let Some(encoding) = encoding.filter(|_| !body.is_empty()) {
                body = encoding.inflate(&body, cx.config.max_body_bytes)?;
                cx.request().set_body(&body);
            }
            Ok::<_, Refusal>(body)
        };
        let mut body = inflate(encoding, body)?;
        if !body.starts_with(b"{") {
            body = inflate(self.take_encoding(cx, SGLANG_ENCODING_HEADER)?, body)?;
        }
        self.request.body_bytes = body.len() as u64;
        Ok(body)
    }

    /// Reads the body as the engines that may get it would.
    pub fn inspect(&self, cx: &mut Context, body: &[u8]) -> Result<Inspection, Refusal> {
        let (pools, pool) = (cx.router.pools(), self.request.pool.as_deref());
        let engines = |model: Option<&str>| pools.engines(pool, model);
        match cx.inspector.inspect_for(self.route.api, body, &engines) {
            Err(why) if why.an_engine_might_read() => Err(Refusal::UnreadableBody(why)),
            // Any other unreadable body is routed by load, and left for the engine to judge.
            inspection => Ok(inspection.unwrap_or_default()),
        }
    }

    /// Fills in the request from its JSON body. Refuses or removes the untrusted steering fields.
    pub fn accept_json(
        &mut self,
        cx: &mut Context,
        inspection: Inspection,
        body: Vec<u8>,
    ) -> Result<(), Refusal> {
        let steering = inspection.steering;
        self.request.read(self.route.api, inspection);
        // A retried request has passed this check, and may contain fields that the filter added.
        if steering != Default::default() && self.failed_attempt.is_none() && !self.is_trusted(cx) {
            if let Some(field) = steering.refused {
                return Err(Refusal::UntrustedField(field));
            }
            let edited = cx.inspector.without_hints(&body);
            cx.request()
                .set_body(&edited.map_err(Refusal::UnreadableBody)?);
        }
        let has_prompt = self.request.prompt.size.weight() > 0;
        let is_needed = has_prompt && cx.router.pools().needs_bodies();
        self.request.body = is_needed.then_some(body);
        Ok(())
    }

    /// A search for the model, if the body is a form and its model decides where, or whether, it goes.
    pub fn form(&self, cx: &Context) -> Option<Form> {
        let form = Form::new(self.headers.get("content-type")?)?;
        let pools = cx.router.pools();
        let is_restricted = self.request.restricted_tenant().is_some();
        (is_restricted || pools.needs_model(self.request.pool.as_deref())).then_some(form)
    }

    /// The last steps before routing, which depend on the model.
    pub fn complete(&mut self, cx: &Context) {
        self.request.model = self.request.model.take().or(self.url_model.take());
        if names_objects(self.route)
            && self.route.api == Api::Other
            && self.request.response.is_none()
        {
            self.request.response = objects::named_in(&cx.request().body(0..MAX_BODY_BYTES));
        }
        let is_trusted = LazyCell::new(|| self.is_trusted(cx));
        for (name, value) in self.headers.iter() {
            if is_always_removed(name) || (steers(name, value) && !*is_trusted) {
                cx.request().remove_header(name);
            }
        }
        // Another control plane's route retries a 503 by itself, which may repeat a side effect.
        let is_repeatable = || self.route.is_inference() || self.headers.text(":method") == "GET";
        if !cx.config.envoy.eds && !is_repeatable() {
            cx.request().set_header(MAX_RETRIES_HEADER, "0");
        }
    }

    /// Asks engines whether they accept the client's API key, unless the request needs no such check.
    pub fn start_key_check(&self, cx: &mut Context) -> Option<KeyCheck> {
        let keys = || {
            let keys = self
                .headers
                .iter()
                .filter(|(name, _)| KEY_HEADERS.contains(name));
            keys.filter_map(|(name, value)| Some((name, str::from_utf8(value).ok()?)))
        };
        let check = cx.key_checker.check(
            cx.router.pools(),
            &self.request,
            self.route.kind,
            || format!("{:?}", Vec::from_iter(keys())).into_bytes(),
            cx.host.now(),
        )?;
        for (index, probe) in check.probes.iter().enumerate() {
            let target = [
                (":method", "GET"),
                (":path", "/v1/models"),
                (":authority", &*probe.host),
                (DESTINATION_HEADER, &*probe.address),
            ];
            let headers = target.into_iter().chain(keys());
            let call = Call {
                cluster: cx.property(Property::ClusterName),
                headers: Vec::from_iter(headers.map(|(name, value)| (name.into(), value.into()))),
                body: Vec::new(),
                timeout: KEY_PROBE_TIMEOUT,
            };
            cx.unsent_calls
                .push((CallKind::KeyProbe(cx.id, index), call));
        }
        Some(check)
    }

    fn is_trusted(&self, cx: &Context) -> bool {
        let pools = cx.router.pools();
        self.may_be_trusted && pools.trusts_hints(&self.request, cx.host.now())
    }

    /// The encoding that a header names. Removes the header, so that no engine inflates the body again.
    fn take_encoding(&self, cx: &Context, header: &str) -> Result<Option<Encoding>, Refusal> {
        if self.headers.get(header).is_none() {
            return Ok(None);
        }
        cx.request().remove_header(header);
        let lines = self.headers.iter().filter(|(name, _)| *name == header);
        Encoding::named(&Vec::from_iter(lines.map(|(_, value)| value)).join(&b','))
    }
}

/// Whether the route's requests may name an object that a replica stores.
fn names_objects(route: Route) -> bool {
    matches!(route.kind, Kind::Object | Kind::Opened)
}
