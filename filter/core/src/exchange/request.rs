//! An exchange from the request's headers until the request is sent or refused.

use std::mem;
use std::ops::Range;

use super::alias::Aliased;
use super::annotations;
use super::context::{Context, WHOLE_BODY};
use super::draft::{Draft, Needs};
use super::forward::{self, Departure};
use super::host::{Action, Headers, Property, Visibility};
use super::objects::ObjectReader;
use super::reader::Expected;
use super::recorder::Recorder;
use super::relay::{NextLeg, Relay};
use super::release::Release;
use super::state::{Exchange, JSON, RetryState, State};
use super::usage::UsageReader;
use super::{tenant, transfer};
use crate::admission::bodies::Progress;
use crate::admission::keys::{KeyCheck, KeyVerdict};
use crate::inspect::reply::{Fault, Prefilled};
use crate::inspect::route::Path;
use crate::lifecycle::{Forward, Outcome, RESERVATION_HEADER};
use crate::model::{Attempt, CLIENT_ADDRESS, Delivery, Dialect, End, Refusal};
use crate::telemetry::TRACE_HEADER;

impl Exchange {
    /// `attempt` is the request's last one, if Envoy's retry has brought the request back.
    pub fn on_request_headers(
        &mut self,
        cx: &mut Context,
        headers: Headers,
        attempt: Option<Attempt>,
        has_body: bool,
    ) -> Action {
        let read = self.read_headers(cx, headers, attempt, has_body);
        read.unwrap_or_else(|refusal| self.refuse(cx, refusal))
    }

    /// Envoy has restarted a request that waited in a filter which crashed. It arrives anew.
    pub fn on_restart_after_crash(
        &mut self,
        cx: &mut Context,
        mut attempt: Attempt,
        has_body: bool,
    ) -> Action {
        cx.request().set_header(":method", "POST");
        attempt.arrived = cx.host.now();
        let headers = cx.request().headers();
        let action = self.on_request_headers(cx, headers, Some(attempt), has_body);
        self.was_restarted = true;
        action
    }

    /// `length` is that of the host's buffer.
    pub fn on_request_body(&mut self, cx: &mut Context, length: usize, is_last: bool) -> Action {
        if let State::Resending = self.state {
            // The whole body comes at once. Without a length, Envoy would send it chunked.
            cx.request()
                .set_header("content-length", &length.to_string());
            transfer::remove_params(cx);
            self.state = State::Sent;
            return Action::Continue;
        }
        if is_last && let RetryState::Uploading = self.retry {
            self.retry = RetryState::AwaitingReply;
        }
        let was_resumed = self.upload.buffered == Some(0) && self.is_sent();
        let chunk = self.upload.advance(length, is_last);
        let read = self.read_chunk(cx, chunk);
        let action = read.unwrap_or_else(|refusal| self.refuse(cx, refusal));
        self.upload.buffered = (action == Action::Pause).then_some(length);
        if was_resumed && action == Action::Continue {
            // Envoy has still put this chunk in its buffer, which only a resumption empties.
            cx.request().resume();
            return Action::Pause;
        }
        action
    }

    /// The [pacer](super::pacer) has room for a body that is whole.
    pub fn on_turn_to_read(&mut self, cx: &mut Context) {
        if let (State::Reading(_), Some(length)) = (&self.state, self.upload.buffered) {
            let read = self.read_chunk(cx, length..length);
            let action = read.unwrap_or_else(|refusal| self.refuse(cx, refusal));
            self.resume_if(cx, action);
        }
    }

    /// An engine has answered a probe of the key check. `status` is 0 if the call failed.
    pub fn on_key_probe_reply(&mut self, cx: &mut Context, index: usize, status: u16) {
        match mem::take(&mut self.state) {
            State::CheckingKey(draft, mut check) => {
                if let Some(probe) = check.probes.get_mut(index) {
                    probe.status = Some(status);
                }
                let action = self.judge_key(cx, draft, check);
                self.resume_if(cx, action);
            }
            state => self.state = state,
        }
    }

    /// The router has decided on a queued request.
    pub fn on_released(&mut self, cx: &mut Context, outcome: Outcome) {
        if let State::Queued = self.state {
            self.recorder.waits(cx);
            let action = self.fall_back(cx, &outcome);
            let action = action.unwrap_or_else(|| self.apply(cx, outcome));
            self.resume_if(cx, action);
        } else {
            // Envoy has answered the request meanwhile, so no prefill call will be made or end.
            cx.router.prefill_ended(cx.id, End::Declined, cx.host.now());
        }
    }

    pub fn awaits_prefill(&self) -> bool {
        matches!(self.state, State::Prefilling)
    }

    /// Sends a request that [awaits its prefill](Self::awaits_prefill), with or without the blocks.
    pub fn on_prefilled(
        &mut self,
        cx: &mut Context,
        prefilled: Result<(Prefilled, Box<Release>), Fault>,
    ) {
        match prefilled {
            Ok((Prefilled { params, usage }, release)) => {
                let now = cx.host.now();
                cx.in_flight(|request| request.start_transfer(usage, now));
                transfer::set_params(cx, params);
                self.held_blocks = Some(release);
            }
            Err(fault) => {
                transfer::prefill_locally(cx, fault);
                self.recorder.rebooked(cx);
            }
        }
        self.state = State::Sent;
        cx.request().resume();
    }

    /// Does what the router has decided.
    pub fn apply(&mut self, cx: &mut Context, outcome: Outcome) -> Action {
        let target = self.alias.as_ref().and_then(|alias| alias.target());
        self.recorder.decided(cx, target);
        match outcome {
            Outcome::Forward(forward) => return self.send(cx, forward),
            Outcome::Hold => {
                self.recorder.waits(cx);
                self.state = State::Queued;
            }
            Outcome::Refuse(refusal) => self.send_refusal(cx, &refusal),
        }
        Action::Pause
    }

    fn send(&mut self, cx: &mut Context, forward: Forward) -> Action {
        tenant::authorize(cx);
        if let Some(relay) = &mut self.relay {
            let holder = relay.attempt.holder;
            relay.attempt = Attempt {
                holder,
                ..forward.attempt.clone()
            };
            annotations::annotate_leg(cx, &forward.address);
        } else if self.may_relay
            && let Some(relay) = Relay::new(cx, self.api, &forward.attempt, self.recorder.id())
        {
            let next = NextLeg {
                forward: Some(forward),
                ..NextLeg::default()
            };
            (self.relay, self.state) = (Some(relay), State::Calling(next.into()));
            cx.wake_later();
            return Action::Pause;
        }
        self.recorder.sent(cx);
        match forward::to_replica(cx, &forward, self.api) {
            Departure::Now(prefill) => {
                (self.prefill, self.state) = (prefill.map(Box::new), State::Sent);
                Action::Continue
            }
            Departure::AfterPrefill => {
                self.state = State::Prefilling;
                Action::Pause
            }
        }
    }

    fn read_headers(
        &mut self,
        cx: &mut Context,
        headers: Headers,
        attempt: Option<Attempt>,
        has_body: bool,
    ) -> Result<Action, Refusal> {
        let path = Path::new(headers.get(":path").unwrap_or_default());
        if path.is_anthropic() || headers.get("anthropic-version").is_some() {
            self.dialect = Dialect::Anthropic;
        }
        if self.relay.is_none() {
            self.recorder = Recorder::new(cx, &headers, attempt.as_ref(), self.dialect);
        }
        let mut draft = Draft::new(cx, headers, attempt.clone(), has_body)?;
        draft.request.key = self.recorder.key;
        draft.request.tenant = tenant::identify(cx, &draft, attempt.as_ref())?;
        self.recorder
            .identify(&draft.request, draft.route.is_query());
        if draft.route.is_inference() && draft.headers.text(":method") == "POST" {
            self.retry = RetryState::Uploading;
        }
        if !has_body {
            return Ok(self.admit(cx, draft));
        }
        self.upload.form_search = draft.plan_body(cx)?;
        self.upload.announced = draft.request.body_bytes;
        let is_buffered = matches!(draft.needs, Needs::WholeBody { .. });
        if is_buffered {
            check_size(cx, self.upload.announced)?;
        }
        // The client of an upgrade sends nothing until it has the answer, and is no slow uploader.
        let is_upgrade = !is_buffered && draft.headers.get("upgrade").is_some();
        let has_room = is_upgrade || self.charge_memory(cx).is_ok();
        if has_room && let Needs::Nothing = draft.needs {
            return Ok(self.admit(cx, draft));
        }
        self.state = State::Reading(draft);
        Ok(Action::Pause)
    }

    fn read_chunk(&mut self, cx: &mut Context, chunk: Range<usize>) -> Result<Action, Refusal> {
        // Envoy follows an upgrade's headers with an empty chunk, which starts no upload.
        let is_empty = self.upload.arrived == 0 && !self.upload.is_complete;
        let charged = match self.state {
            State::Queued | State::CheckingKey(..) | State::Sent if is_empty => Ok(()),
            _ => self.charge_memory(cx),
        };
        match (charged, &self.state) {
            // The refusal waits for the end of the body, or the client would see a broken connection.
            (Err(_), State::Reading(_)) if !self.upload.is_complete => {
                if chunk.end > 0 {
                    cx.request().splice_body(WHOLE_BODY, &[]);
                }
                return Ok(Action::Pause);
            }
            (charged, _) => charged?,
        }
        match mem::take(&mut self.state) {
            State::Reading(mut draft) => {
                if self.read_for_routing(cx, &mut draft, chunk)? {
                    return Ok(self.admit(cx, draft));
                }
                self.state = State::Reading(draft);
            }
            state => {
                self.state = state;
                self.upload.search_form(|| cx.request().body(chunk))?;
            }
        }
        Ok(if self.is_sent() {
            Action::Continue
        } else {
            Action::Pause
        })
    }

    fn is_sent(&self) -> bool {
        matches!(
            self.state,
            State::Sent | State::Replying(_) | State::Settled(_)
        )
    }

    /// Returns whether enough of the body has arrived to route the request.
    fn read_for_routing(
        &mut self,
        cx: &mut Context,
        draft: &mut Draft,
        chunk: Range<usize>,
    ) -> Result<bool, Refusal> {
        let length = chunk.end;
        let (encoding, is_json) = match &mut draft.needs {
            Needs::Nothing => return Ok(true),
            Needs::FormModel(form) => {
                self.upload.search_form(|| cx.request().body(chunk))?;
                if draft.request.model.is_none() {
                    let rest = cx.request().body(form.position()..length);
                    draft.request.model = form.find_model(&rest);
                    self.alias = Aliased::of(cx, draft, draft.request.model.as_deref());
                }
                // A form for an alias is edited, for which all of it must be here.
                let is_ready = self.upload.is_complete
                    || (draft.request.model.is_some() && self.alias.is_none());
                if !is_ready {
                    check_size(cx, length as u64)?;
                } else if let Some(alias) = &mut self.alias {
                    check_size(cx, length as u64)?;
                    alias.accept(cx, draft, None, cx.request().body(0..length))?;
                }
                return Ok(is_ready);
            }
            Needs::WholeBody { encoding, is_json } => (*encoding, *is_json),
        };
        check_size(cx, length as u64)?;
        if !self.upload.is_complete || !cx.pacer.admits(cx.client, length) {
            return Ok(false);
        }
        let mut body = draft.inflate(cx, cx.request().body(0..length), encoding)?;
        if body.len() > length {
            self.upload.arrived = body.len() as u64;
            self.charge_memory(cx)?;
        }
        if is_json {
            if draft.failed_attempt.is_some() && transfer::remove_params(cx) {
                body = cx.request().body(WHOLE_BODY);
            }
            let inspection = draft.inspect(cx, &body)?;
            if self.relay.is_none() {
                self.usage = UsageReader::new(cx.id, draft.route.api, &inspection, body.len());
                self.alias = Aliased::of(cx, draft, inspection.model.as_deref());
            }
            match &mut self.alias {
                Some(alias) => alias.accept(cx, draft, Some(inspection), body)?,
                None => draft.accept_json(cx, inspection, body)?,
            }
        } else {
            self.upload.search_form(|| &body)?;
            draft.request.model = draft.form(cx).and_then(|mut form| form.find_model(&body));
            self.alias = Aliased::of(cx, draft, draft.request.model.as_deref());
            if let Some(alias) = &mut self.alias {
                alias.accept(cx, draft, None, body)?;
            }
        }
        Ok(true)
    }

    /// Charges the bytes that have arrived to the memory limit that all bodies share.
    fn charge_memory(&self, cx: &mut Context) -> Result<(), Refusal> {
        let progress = match self.state {
            // Once the reply has begun, as on a WebSocket, Envoy keeps no more of the request.
            State::Replying(_) | State::Settled(_) | State::Answered => Progress {
                is_over: true,
                ..Progress::default()
            },
            _ => Progress {
                announced: self.upload.announced,
                arrived: self.upload.arrived,
                is_over: self.upload.is_complete,
            },
        };
        cx.router.hold_body(cx.id, progress)
    }

    /// Routes the request, after a check of its API key if it needs one.
    fn admit(&mut self, cx: &mut Context, mut draft: Draft) -> Action {
        // An engine that finds no model in a body does not look in the query.
        let ignores_url = self.upload.arrived > 0 && draft.request.model.is_none();
        draft.complete(cx);
        let alias = self.alias.as_ref().map(|alias| alias.name());
        let asked = alias.or(draft.request.model.as_deref());
        self.recorder.read(cx, asked);
        let asked = asked.filter(|_| !ignores_url);
        if let Err(refusal) = tenant::check_model(&draft, asked) {
            return self.refuse(cx, refusal);
        }
        tenant::remove_keys(cx, &draft);
        match draft.start_key_check(cx) {
            Some(check) => self.judge_key(cx, draft, check),
            None => self.route(cx, draft),
        }
    }

    fn judge_key(&mut self, cx: &mut Context, mut draft: Draft, check: KeyCheck) -> Action {
        let (pools, now) = (cx.router.pools(), cx.host.now());
        match cx.key_checker.judge(pools, &check, &mut draft.request, now) {
            Some(KeyVerdict::Route) => return self.route(cx, draft),
            Some(KeyVerdict::Refuse(refusal)) => return self.refuse(cx, refusal),
            Some(KeyVerdict::Answer(models)) => self.answer(cx, 200, &[JSON], &models),
            None => self.state = State::CheckingKey(draft, check),
        }
        Action::Pause
    }

    fn route(&mut self, cx: &mut Context, mut draft: Draft) -> Action {
        (self.api, self.expected) = (draft.request.api, Expected::of(&draft.request));
        if cx.host.reply_visibility(cx.stream) != Visibility::Chunks {
            draft.request.delivery = Delivery::Whole;
        }
        self.objects = ObjectReader::new(&draft);
        self.may_relay = cx.config.continue_streams
            && self.expected.is_stream()
            && draft.failed_attempt.is_none()
            // The client may come back to these by their names.
            && !(self.objects.is_resumable() || draft.request.is_background || draft.request.is_controllable);
        let request = match &mut self.alias {
            Some(alias) => alias.take_request(cx, &mut draft),
            None => mem::take(&mut draft.request),
        };
        let (id, now) = (cx.id, cx.host.now());
        let header = |name: &str| match name {
            CLIENT_ADDRESS => cx.host.property(cx.client, Property::ClientAddress),
            _ => draft.headers.copy(name),
        };
        if let Some(parent) = cx.router.open_span(id, &request, &header, now) {
            cx.request().set_header(TRACE_HEADER, &parent);
        }
        let unsent = Attempt::unsent(&request, now);
        // A request re-enters when Envoy has no other host, so Envoy would only send it there again.
        if cx.router.pools().only_observes(&request, now)
            && cx.property(Property::RouteName) != Attempt::ROUTE
            && draft.headers.get(RESERVATION_HEADER).is_none()
        {
            let header = |name: &str| draft.headers.copy(name);
            cx.router.observe(id, request, &header, now);
            // Without the client's key, only this header could name the tenant of a request that re-enters.
            if unsent.tenant.is_some() {
                cx.request()
                    .set_header(Attempt::HEADER, &unsent.sign(&cx.signing_key));
                tenant::authorize(cx);
            }
            self.recorder
                .decided(cx, self.alias.as_ref().and_then(|it| it.target()));
            self.recorder.sent(cx);
            forward::to_any_host(cx);
            self.state = State::Sent;
            return Action::Continue;
        }
        let outcome = cx.router.route(id, request, &header, now);
        let (failed_attempt, is_post) = (
            draft.failed_attempt,
            draft.headers.text(":method") == "POST",
        );
        if let Some(alias) = &mut self.alias {
            alias.keep(draft);
        }
        if let Some(action) = self.fall_back(cx, &outcome) {
            return action;
        }
        let action = self.apply(cx, outcome);
        let is_queued = matches!(self.state, State::Queued);
        if let Some(failed) = failed_attempt {
            cx.shim.cancel_booking(failed, is_queued);
        } else if is_queued && is_post {
            let signed = unsent.sign(&cx.signing_key);
            cx.request().set_header(Attempt::HEADER, &signed);
        }
        action
    }

    /// Routes the request again if the router has given it back for another of its alias's targets.
    fn fall_back(&mut self, cx: &mut Context, outcome: &Outcome) -> Option<Action> {
        let alias = self.alias.as_mut().filter(|_| *outcome != Outcome::Hold)?;
        Some(match alias.fall_back(cx)? {
            Ok(draft) => self.route(cx, draft),
            Err(refusal) => self.refuse(cx, refusal),
        })
    }

    /// Refuses a request whose pool is not known.
    fn refuse(&mut self, cx: &mut Context, refusal: Refusal) -> Action {
        let outcome = cx.router.refuse_unrouted(refusal, cx.host.now());
        self.apply(cx, outcome)
    }

    /// Resumes the request from an event that is not its own. An upload that is paused midway continues
    /// with its next chunk instead, because Envoy would keep buffering it, and lose or repeat a part.
    fn resume_if(&self, cx: &Context, action: Action) {
        let is_midway = self.upload.buffered > Some(0) && !self.upload.is_complete;
        if action == Action::Continue && !is_midway {
            cx.request().resume();
        }
    }
}

fn check_size(cx: &Context, bytes: u64) -> Result<(), Refusal> {
    let limit = cx.config.max_body_bytes;
    match bytes > limit as u64 {
        true => Err(Refusal::BodyTooLarge { limit }),
        false => Ok(()),
    }
}
