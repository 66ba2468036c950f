//! A request for an alias: its body gets the target's model, and its reply gets the alias back.

use std::mem;

use super::context::{Context, WHOLE_BODY};
use super::draft::Draft;
use super::host::Headers;
use crate::admission::itinerary::Itinerary;
use crate::inspect::headers::ALIAS_HEADER;
use crate::inspect::reply::Renamer;
use crate::inspect::route::Kind;
use crate::inspect::{FormSteering, Inspection};
use crate::lifecycle::RESERVATION_HEADER;
use crate::model::messages::TargetId;
use crate::model::{Api, Attempt, BatchMark, FallbackCause, Purpose, Refusal, Request, Time};
use crate::placement::hints;

/// The reply's headers: the model and the pool that have served it, and why no earlier target has.
const MODEL_HEADER: &str = "x-warmpath-model";
const POOL_HEADER: &str = "x-warmpath-pool";
const FALLBACK_HEADER: &str = "x-warmpath-fallback";
/// llm-d's header, and its older name.
const REWRITE_HEADERS: [&str; 2] = ["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];

pub struct Aliased {
    itinerary: Itinerary,
    is_json: bool,
    /// Kept while the router may give the request back for another target.
    draft: Option<Draft>,
    /// Whether an engine's refusal would send the request to a target with more context.
    may_be_too_long: bool,
    renamer: Option<Renamer>,
    arrived: Time,
}

impl Aliased {
    /// `None` unless the request, whose body names `model`, is for an alias.
    pub fn of(cx: &Context, draft: &Draft, model: Option<&str>) -> Option<Box<Self>> {
        let (
            pools,
            Draft {
                request, headers, ..
            },
        ) = (cx.router.pools(), draft);
        let (asked, pool) = (model?, request.pool.as_deref());
        let rewrite = || {
            let model = str::from_utf8(REWRITE_HEADERS.iter().find_map(|it| headers.get(it))?);
            let itinerary = Itinerary::to_model(model.ok()?, asked, pool)?;
            let is_trusted = itinerary.trusts_hints(pools, request, cx.ticked_at);
            is_trusted.then_some(itinerary)
        };
        let itinerary = match request.arrived {
            // The body of a retry names a target, which may be an alias itself.
            Some(_) => Itinerary::from_header(pools, headers.text(ALIAS_HEADER)),
            None => Itinerary::new(pools, asked, pool),
        };
        let itinerary = itinerary.or_else(rewrite)?;
        // A reservation has chosen the replica, and a batch names its models further down.
        if headers.get(RESERVATION_HEADER).is_some() || draft.route.api == Api::MessageBatches {
            return None;
        }
        Some(Box::new(Self {
            itinerary,
            is_json: false,
            draft: None,
            may_be_too_long: false,
            renamer: None,
            arrived: request.arrived.unwrap_or_else(|| cx.host.now()),
        }))
    }

    /// Fills in the request for its target. `inspection` is that of the `body`, unless it is a form.
    pub fn accept(
        &mut self,
        cx: &mut Context,
        draft: &mut Draft,
        inspection: Option<Inspection>,
        body: Vec<u8>,
    ) -> Result<(), Refusal> {
        self.is_json = inspection.is_some();
        if let Some(inspection) = inspection {
            draft.request.read(draft.route.api, inspection);
        }
        let has_moved = match draft.request.arrived {
            Some(_) => {
                mem::take(&mut self.itinerary.is_too_long)
                    && self.leave(cx, &mut draft.request, FallbackCause::TooLong)
            }
            None => {
                self.choose(cx, draft);
                true
            }
        };
        self.address(cx, draft, body, has_moved)
    }

    /// Returns the request for the router, and keeps a copy if the router may give it back.
    pub fn take_request(&mut self, cx: &Context, draft: &mut Draft) -> Request {
        let (pools, now, request) = (cx.router.pools(), cx.host.now(), &mut draft.request);
        // Batch work is meant to wait.
        let is_urgent = draft.headers.get(BatchMark::HEADER).is_none();
        let fallback = self.itinerary.fallback(pools, request, now);
        request.fallback = fallback.filter(|_| is_urgent);
        self.may_be_too_long = self.itinerary.may_be_too_long(pools, request, now);
        self.annotate_request(cx);
        match request.fallback {
            Some(_) => request.clone(),
            None => mem::take(request),
        }
    }

    /// Keeps the draft from which the request was [taken](Self::take_request), if it has the copy.
    pub fn keep(&mut self, draft: Draft) {
        self.draft = draft.request.fallback.is_some().then_some(draft);
    }

    /// The router has decided on the request. If it has given the request back, returns the draft
    /// for the next target, or for a last try of this one if the next has gone meanwhile.
    pub fn fall_back(&mut self, cx: &mut Context) -> Option<Result<Draft, Refusal>> {
        let mut draft = self.draft.take()?;
        let cause = cx.in_flight(|request| request.take_fallback_cause())?;
        draft.request.arrived.get_or_insert(self.arrived);
        if !self.leave(cx, &mut draft.request, cause) {
            self.settle();
            return Some(Ok(draft));
        }
        let body = cx.request().body(WHOLE_BODY);
        Some(self.address(cx, &mut draft, body, true).map(|()| draft))
    }

    /// Keeps the request on its current target.
    pub fn settle(&mut self) {
        self.itinerary.settle();
    }

    pub fn may_be_too_long(&self) -> bool {
        self.may_be_too_long
    }

    /// The engine has refused the request, whose retry goes to a target with more context.
    pub fn note_too_long(&mut self) {
        self.itinerary.is_too_long = true;
    }

    /// Tells the filter that gets a retry where the request stands.
    pub fn annotate_request(&self, cx: &Context) {
        let header = self.itinerary.to_header();
        cx.request().set_header(ALIAS_HEADER, &header);
    }

    /// Starts on a new reply, whose headers then say which target has served it.
    pub fn begin_reply(&mut self, cx: &mut Context, headers: &Headers, status: u16) {
        // SGLang refuses a stream in its first event.
        self.may_be_too_long &= matches!(status, 200 | 400 | 413);
        let renamer = Renamer::new(&self.itinerary.asked, headers.text("content-type"));
        self.renamer = renamer.filter(|_| !headers.is_compressed());
        if self.renamer.is_some() {
            cx.reply().remove_header("content-length");
        }
        let label = cx.in_flight(|request| request.label());
        let Some(label) = label.filter(|_| !cx.went_to_reentry()) else {
            return;
        };
        // A target without a model has the client's own text, and Envoy does not validate headers.
        let model = self.itinerary.model().replace(char::is_control, " ");
        cx.reply().set_header(MODEL_HEADER, &model);
        cx.reply().set_header(POOL_HEADER, &label.pool);
        if let Some(cause) = self.itinerary.cause {
            cx.reply().set_header(FALLBACK_HEADER, cause.name());
        }
    }

    /// What replaces the reply's next chunk, unless that is the same.
    pub fn rename(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        self.renamer.as_mut()?.rename(chunk)
    }

    /// Renames the host's buffer from `start` to its `length`, and returns the new length.
    pub fn rename_buffer(&mut self, cx: &Context, start: usize, length: usize) -> usize {
        let (reply, Some(renamer)) = (cx.reply(), &mut self.renamer) else {
            return length;
        };
        let Some(renamed) = renamer.rename(&reply.body(start..length)) else {
            return length;
        };
        // Envoy can replace only a whole buffer.
        let buffer = [reply.body(0..start), renamed].concat();
        reply.splice_body(0..length, &buffer);
        buffer.len()
    }

    /// The name that the client asked for.
    pub fn name(&self) -> &str {
        &self.itinerary.asked
    }

    /// The target that has the request now.
    pub fn target(&self) -> Option<TargetId> {
        self.itinerary.id()
    }

    fn choose(&mut self, cx: &mut Context, draft: &Draft) {
        let session = hints::session(&|name| draft.headers.copy(name));
        let opening = self.is_json.then(|| cx.inspector.opening()).flatten();
        let is_dry_run = draft.request.purpose != Purpose::Work;
        let (pools, rng) = cx.router.pools_and_rng();
        let (request, now) = (&draft.request, self.arrived);
        self.itinerary
            .choose(pools, request, (session, opening), is_dry_run, rng, now);
        // The client's key is checked for one target only.
        if draft.route.kind == Kind::Keyless {
            self.settle();
        }
    }

    /// Moves on to the next target, and returns whether there is one.
    fn leave(&mut self, cx: &Context, request: &mut Request, cause: FallbackCause) -> bool {
        let (pools, now) = (cx.router.pools(), cx.host.now());
        let has_moved = self.itinerary.leave(cause, pools, request, now);
        // It is still a retry, which has passed its gates. But its attempts were on other replicas.
        if has_moved && !request.tried.is_empty() {
            (request.tried, request.runs) = (vec![Attempt::ELSEWHERE], 0);
        }
        has_moved
    }

    /// Reads the body as the target's engines will, since their caches go by the model's name. If the
    /// request `has_moved`, the body gets that name first.
    fn address(
        &mut self,
        cx: &mut Context,
        draft: &mut Draft,
        mut body: Vec<u8>,
        has_moved: bool,
    ) -> Result<(), Refusal> {
        cx.router
            .report_fallbacks(mem::take(&mut self.itinerary.left));
        let model = self.itinerary.model();
        if has_moved {
            draft.request.pool = self.itinerary.pool();
        }
        if has_moved && draft.request.model.as_deref() != Some(model) {
            body = match self.is_json {
                true => (cx.inspector.with_model(&body, model)).map_err(Refusal::UnreadableBody)?,
                false => (draft
                    .form(cx)
                    .and_then(|form| form.with_model(&body, model)))
                .unwrap_or(body),
            };
            cx.request().set_body(&body);
            // A relay makes each later leg from the body that it has kept.
            if cx.stream != cx.client {
                cx.host.keep_body(cx.client, &body);
            }
            draft.request.model = Some(model.into());
        }
        // The name could not be found in a compressed reply.
        cx.request().remove_header("accept-encoding");
        let (pools, now) = (cx.router.pools(), cx.host.now());
        draft.may_be_trusted = self.itinerary.trusts_hints(pools, &draft.request, now);
        if self.is_json {
            let inspection = draft.inspect(cx, &body)?;
            return draft.accept_json(cx, inspection, body);
        }
        let search = (!draft.may_be_trusted).then(FormSteering::default);
        let field = search.and_then(|mut search| search.find(&body));
        field.map_or(Ok(()), |field| Err(Refusal::UntrustedField(field)))
    }
}
