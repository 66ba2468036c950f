//! An exchange from the reply's headers to the end of the stream, and the retry of a failed reply.

use std::mem;

use super::context::Context;
use super::downstream::MAX_HOLD;
use super::host::{Action, DECODE_URL_HEADER, Headers, Property, Side, Visibility};
use super::reader::{Expected, ReplyReader};
use super::recorder::Recorder;
use super::state::{Exchange, JSON, RetryState, State};
use super::{forward, prefill};
use crate::inspect::headers::{reveals_replica, strip_replica_urls};
use crate::inspect::reply::Fault;
use crate::lifecycle::InFlight;
use crate::model::{Attempt, Delivery, Dialect, End, Overload, Refusal};

/// The most of a reply that is held. It is well under Envoy's buffer limit.
const MAX_HELD_BYTES: usize = 256 << 10;

impl Exchange {
    pub fn on_reply_headers(&mut self, cx: &mut Context, has_body: bool) -> Action {
        let is_marked = matches!(self.retry, RetryState::Marked(_));
        if is_marked || matches!(self.state, State::Answered) {
            return Action::Continue;
        }
        let headers = cx.reply().headers();
        let status = headers.number(":status");
        if !matches!(self.state, State::Sent | State::Queued | State::Prefilling) {
            // Envoy has answered a request that was still being read.
            self.recorder.set_status(status);
            self.annotate_reply(cx);
            return Action::Continue;
        }
        self.begin_reply(cx, &headers, status);
        let end = self.end_by_status(cx, status);
        self.annotate_reply(cx);
        if let Some(end) = end {
            self.state = State::Settled(end);
            if !matches!(self.retry, RetryState::Marked(_)) {
                self.retry = RetryState::Impossible;
            }
            return Action::Continue;
        }
        let mut reader = ReplyReader::new(self.expected, status, &headers);
        if self.held_blocks.is_some() {
            reader.progress.skip_role_chunk();
        }
        // An abort in a whole reply needs another status, even if no retry follows.
        let must_hold = self.expected == Expected::Tokens(Delivery::Whole);
        self.state = State::Replying(reader);
        // After a 503 the request may come back to the same replica. A prefill may still be refused.
        let may_retry = must_hold
            || status == 503
            || self.prefill.as_ref().is_some_and(|leg| leg.is_running)
            || self.held_blocks.is_some()
            || self.may_be_too_long()
            || cx.in_flight(|request| request.can_move());
        self.retry = match self.retry {
            RetryState::AwaitingReply if may_retry => RetryState::HoldingHeaders {
                until: cx.ticked_at + MAX_HOLD,
            },
            RetryState::AwaitingReply => RetryState::HeadersSent,
            _ => RetryState::Impossible,
        };
        match has_body {
            true if self.holds_headers() => Action::Pause,
            true => Action::Continue,
            false => self.end_reply(cx, None),
        }
    }

    /// `length` is that of the host's buffer. Every token passes here, at the cost of one host call.
    pub fn on_reply_body(&mut self, cx: &mut Context, length: usize, is_last: bool) -> Action {
        let held_bytes = mem::take(&mut self.held_bytes);
        let was_holding = self.holds_headers();
        let wanted = match &self.state {
            _ if self.objects.wants_more() => usize::MAX,
            State::Replying(reader) => reader.wanted_bytes().max(self.usage.wanted_bytes()),
            _ => self.usage.wanted_bytes(),
        };
        let seen = if was_holding { held_bytes } else { 0 };
        let mut length = match &mut self.alias {
            Some(alias) => alias.rename_buffer(cx, seen, length),
            None => length,
        };
        let start = length.saturating_sub(wanted).max(seen);
        let chunk = cx.reply().body(start..length);
        self.objects.read(cx, &chunk);
        self.usage.read(cx, &chunk);
        let State::Replying(reader) = &mut self.state else {
            return Action::Continue;
        };
        let had_fault = reader.progress.fault().is_some();
        reader.read(&chunk);
        if reader.has_succeeded
            && !had_fault
            && let Some(marked) = reader.progress.mark_abort(&chunk).filter(|_| start == 0)
        {
            cx.reply().splice_body(0..length, &marked);
            length = marked.len();
        }
        let action = match reader.has_succeeded {
            _ if is_last => self.end_reply(cx, Some(length)),
            true => Action::Continue,
            false => self.await_output(cx, length),
        };
        if held_bytes > 0 && !was_holding && action == Action::Continue {
            // The headers were released between two chunks. Envoy has put this chunk in its buffer,
            // which only a resumption empties.
            cx.reply().resume();
            return Action::Pause;
        }
        action
    }

    /// Returns whether the client's reply depended on the prefill. A decode engine would wait minutes for
    /// a prefill that has failed, so the request is retried or answered here.
    pub fn on_prefill_reply(
        &mut self,
        cx: &mut Context,
        fault: Option<Fault>,
        status: u16,
        body: &[u8],
    ) -> bool {
        let Some(leg) = &mut self.prefill else {
            return false;
        };
        (leg.is_running, leg.abort) = (false, None);
        let Some(fault) = fault else {
            return true;
        };
        cx.in_flight(|request| request.prefill_failed());
        self.recorder.fault(cx, fault);
        if fault != Fault::Rejected && self.retry_now(cx, fault, &Refusal::NoReplica) {
            return true;
        }
        if fault == Fault::Failed {
            cx.router.refuse(Refusal::PrefillFailed);
            self.send_refusal(cx, &Refusal::PrefillFailed);
        } else {
            let body = String::from_utf8_lossy(body);
            let (status, body) = prefill::client_error(fault, status, &body);
            self.answer(cx, status, &[JSON], body);
        }
        true
    }

    /// Moves the request off a frozen replica, and releases headers that have been held too long.
    pub fn check_for_stall(&mut self, cx: &mut Context) {
        if self.awaits_prefill() {
            if cx.in_flight(|request| request.has_frozen_prefiller()) {
                self.on_prefilled(cx, Err(Fault::Hung));
            }
            return;
        }
        let until = match self.retry {
            RetryState::AwaitingReply | RetryState::HeadersSent => None,
            RetryState::HoldingHeaders { until } => Some(until),
            _ => return,
        };
        let now = cx.ticked_at;
        let (is_frozen, is_stuck) = cx.in_flight(|request| {
            let is_frozen = request.is_on_a_frozen_replica();
            (
                is_frozen,
                (is_frozen || request.must_leave(now)) && request.can_move(),
            )
        });
        if is_frozen
            && is_stuck
            && self.relay.is_none()
            && let RetryState::HeadersSent = self.retry
        {
            self.retry = RetryState::Impossible;
            self.recorder.fault(cx, Fault::Hung);
            return cx.host.reset(cx.stream);
        }
        if is_stuck && self.retry_now(cx, Fault::Hung, &Refusal::NoReplica) {
            return;
        }
        if until.is_some_and(|until| is_stuck || until <= cx.ticked_at) {
            self.retry = RetryState::HeadersSent;
            if self.relay.is_none() {
                cx.reply().resume();
            }
        }
    }

    /// Takes a batch request off its replica, unless its client has had a part of the reply.
    pub fn evict(&mut self, cx: &mut Context) {
        let is_unanswered = match self.state {
            State::Sent => true,
            State::Replying(_) => self.holds_headers(),
            _ => false,
        };
        let refusal = Overload::Evicted.into();
        // Only the re-entry listener and a relay lead back to the queue. Otherwise the client resends.
        let can_queue = cx.config.envoy.eds || self.relay.is_some();
        if is_unanswered {
            self.recorder.fault(cx, Fault::Evicted);
        }
        if is_unanswered && !(can_queue && self.retry_now(cx, Fault::Evicted, &refusal)) {
            cx.router.refuse(refusal.clone());
            self.send_refusal(cx, &refusal);
        }
    }

    /// The stream has ended. Returns whether Envoy is about to restart it for a retry.
    pub fn prepare_restart(&mut self, cx: &mut Context) -> bool {
        let (RetryState::Marked(retry), None) = (self.retry, &self.relay) else {
            return false;
        };
        if cx.property(Property::ReplyDetails) != "internal_redirect" {
            return false;
        }
        self.end_attempt(cx, retry);
        let failed_host = cx.property(Property::UpstreamAddress);
        self.state = State::Restarting { retry, failed_host };
        true
    }

    /// The headers of the restarted stream have arrived.
    pub fn on_restart(
        &mut self,
        cx: &Context,
        headers: &Headers,
        mut attempt: Attempt,
        has_body: bool,
    ) -> Action {
        let (state, action) = match has_body {
            true => (State::Resending, Action::Pause),
            false => (State::Sent, Action::Continue),
        };
        let failed_host = match mem::replace(&mut self.state, state) {
            State::Restarting { retry, failed_host } => {
                retry.note_in(&mut attempt);
                self.recorder.restarted(cx);
                failed_host
            }
            // A new configuration has taken over since the first stream.
            _ => {
                attempt.runs = attempt.runs.saturating_add(1);
                self.recorder = Recorder::new(cx, headers, Some(&attempt), Dialect::default());
                String::new()
            }
        };
        forward::to_next_host(cx, headers, &attempt, &failed_host);
        if let Some(alias) = &self.alias {
            alias.annotate_request(cx);
        }
        action
    }

    pub fn is_streaming(&self) -> bool {
        matches!(&self.state, State::Replying(reader) if reader.has_succeeded)
    }

    fn may_be_too_long(&self) -> bool {
        self.alias.as_ref().is_some_and(|it| it.may_be_too_long())
    }

    fn holds_headers(&self) -> bool {
        matches!(self.retry, RetryState::HoldingHeaders { .. })
    }

    fn begin_reply(&mut self, cx: &mut Context, headers: &Headers, status: u16) {
        hide_replica(cx, headers);
        let envoy_may_choose =
            !cx.config.envoy.eds || cx.in_flight(|request| request.is_observed());
        let address = envoy_may_choose.then(|| cx.property(Property::UpstreamAddress));
        if let Some(address) = address.filter(|address| !address.is_empty()) {
            let now = cx.host.now();
            cx.in_flight(|request| request.served_by(&address, now));
            self.recorder.rebooked(cx);
        }
        self.recorder.replied(cx, headers, status);
        if let Some(alias) = &mut self.alias {
            alias.begin_reply(cx, headers, status);
        }
        // SGLang's own router sets this header too.
        if let Some(leg) = &self.prefill
            && cx.config.annotations.response_headers
        {
            cx.reply().set_header(DECODE_URL_HEADER, &leg.decode_url);
        }
        self.objects.begin(cx, status);
        if !self.relay.as_ref().is_some_and(|relay| relay.has_begun()) {
            self.usage.begin(cx, headers);
        }
    }

    fn annotate_reply(&self, cx: &Context) {
        for (name, value) in self.recorder.reply_headers(cx) {
            cx.reply().set_header(name, &value);
        }
    }

    /// How the request ends, unless only the reply's body can tell.
    fn end_by_status(&mut self, cx: &mut Context, status: u16) -> Option<End> {
        if matches!(status, 101 | 200..300) && self.expected == Expected::Unknown {
            self.blame_rejection(cx);
            return Some(End::Relayed);
        }
        if matches!(status, 200..300) {
            return None;
        }
        let details = cx.property(Property::ReplyDetails);
        let is_from_envoy = details != "via_upstream";
        if is_from_envoy {
            self.recorder.got_no_reply(&details);
        }
        match Fault::of_status(status.into()) {
            _ if is_from_envoy && status < 500 => Some(End::Declined),
            Fault::Failed if !is_from_envoy && self.held_blocks.is_some() => {
                self.mark_reply(cx, Fault::Failed);
                Some(End::Failed)
            }
            _ if is_from_envoy => match Fault::of_reset(&details) {
                // Envoy has had its own retry, unless the request is relayed.
                Some(Fault::Refused)
                    if self.relay.is_some() && self.mark_reply(cx, Fault::Refused) =>
                {
                    Some(End::Declined)
                }
                Some(Fault::Died) => {
                    self.mark_reply(cx, Fault::Died);
                    Some(End::Failed)
                }
                _ => Some(End::Failed),
            },
            Fault::Unavailable => None,
            Fault::Failed if status == 500 => None,
            Fault::Failed => Some(End::Failed),
            Fault::Died => {
                self.mark_reply(cx, Fault::Died);
                Some(End::Failed)
            }
            fault => {
                self.mark_reply(cx, fault);
                Some(End::Declined)
            }
        }
    }

    /// Holds the reply until it shows output or a fault, and then acts on that.
    pub fn await_output(&mut self, cx: &mut Context, length: usize) -> Action {
        let is_holding = self.holds_headers();
        let State::Replying(reader) = &mut self.state else {
            return Action::Continue;
        };
        let progress = &reader.progress;
        if progress.outputs() == 0 && progress.fault().is_none() && !self.is_reply_complete {
            if is_holding && length < MAX_HELD_BYTES {
                self.held_bytes = length;
                return Action::Pause;
            } else if is_holding {
                self.retry = RetryState::HeadersSent;
            }
        } else if let Some(fault) = reader.fault() {
            let is_final = reader.is_final_error();
            let looks_complete =
                !reader.is_stream && reader.error_status.is_none() && fault.is_failure();
            self.state = State::Settled(reader.end(self.is_reply_complete, || false));
            self.recorder.fault(cx, fault);
            if is_final {
                self.retry = RetryState::Impossible;
            } else {
                self.mark_reply(cx, fault);
            }
            // Even a marked reply reaches the client where nothing restarts the stream.
            if is_holding && looks_complete {
                cx.reply().set_header(":status", "502");
                self.recorder.set_status(502);
            }
        } else {
            (reader.has_succeeded, self.retry) = (true, RetryState::Impossible);
            self.held_blocks = None;
            if reader.is_stream && cx.host.reply_visibility(cx.stream) == Visibility::Chunks {
                let now = cx.host.now();
                self.recorder.first_token(cx);
                match self
                    .relay
                    .as_ref()
                    .is_some_and(|relay| relay.is_continued())
                {
                    true => cx.in_flight(|request| request.next_token(now)),
                    false => cx.in_flight(|request| request.first_token(now)),
                }
            }
            self.blame_rejection(cx);
        }
        Action::Continue
    }

    /// Makes sure that a stream which stops short does not look complete. `length` is that of the
    /// host's buffer, or `None` if the reply has no body.
    fn end_reply(&mut self, cx: &mut Context, length: Option<usize>) -> Action {
        let holds_headers = self.holds_headers();
        let State::Replying(reader) = &mut self.state else {
            return Action::Continue;
        };
        self.is_reply_complete = true;
        let is_chunked = reader.is_chunked;
        let is_cut = reader.progress.end(is_chunked || reader.has_length);
        let error_event = is_cut.then(|| reader.progress.error_event());
        if !reader.has_succeeded {
            self.await_output(cx, 0);
        }
        let Some(event) = error_event else {
            return Action::Continue;
        };
        let Some(length) = length else {
            cx.reply().set_header(":status", "502");
            self.recorder.set_status(502);
            return Action::Continue;
        };
        if holds_headers {
            cx.reply().remove_header("content-length");
        } else if !is_chunked && cx.property(Property::Protocol) != "HTTP/1.0" {
            // Envoy does the same when it sees the break. HTTP/1.0 would take a reset for the end.
            cx.host.reset(cx.stream);
            return Action::Pause;
        }
        cx.reply().splice_body(length..length, event.as_bytes());
        Action::Continue
    }

    /// The retry has succeeded, so the replica that answered 4xx to the same request was at fault.
    fn blame_rejection(&mut self, cx: &mut Context) {
        if let Some(retry) = self.rejection.take() {
            cx.router.blame(retry, cx.host.now());
        }
    }

    /// Starts a retry from an event that is not the reply's own. Returns false if there is none.
    fn retry_now(&mut self, cx: &mut Context, fault: Fault, refusal: &Refusal) -> bool {
        let before = self.retry;
        match before {
            RetryState::Marked(_) => {}
            _ if self.relay.is_some() => return self.mark_reply(cx, fault),
            RetryState::HoldingHeaders { .. } if self.mark_reply(cx, fault) => cx.reply().resume(),
            RetryState::AwaitingReply if self.decide_retry(cx, fault) => {
                // Without the `custom_response` filter, this reply tells the client to try again.
                let (headers, body) = (refusal.headers(), refusal.body(self.dialect));
                let headers = [headers, self.recorder.reply_headers(cx)].concat();
                let headers = headers.iter().map(|(name, value)| (*name, &**value));
                self.recorder.set_status(refusal.status());
                let headers = Vec::from_iter(headers.chain([(Attempt::RETRY_HEADER, "true")]));
                cx.host
                    .send_local_reply(cx.stream, refusal.status(), &headers, &body);
            }
            _ => return false,
        }
        true
    }

    /// Marks the reply for the `custom_response` filter or the relay, if `fault` calls for another attempt.
    fn mark_reply(&mut self, cx: &mut Context, fault: Fault) -> bool {
        let is_retried = self.decide_retry(cx, fault);
        if is_retried && self.relay.is_some() {
            cx.wake_later();
        } else if is_retried {
            cx.reply().set_header(Attempt::RETRY_HEADER, "true");
        }
        is_retried
    }

    fn decide_retry(&mut self, cx: &mut Context, fault: Fault) -> bool {
        let is_relayed = self.relay.is_some();
        let is_in_time = match self.retry {
            RetryState::AwaitingReply | RetryState::HoldingHeaders { .. } => true,
            RetryState::HeadersSent => is_relayed,
            _ => false,
        };
        let is_possible = is_in_time
            && (is_relayed || !self.was_restarted)
            // Envoy does not keep a longer upload.
            && (is_relayed || self.upload.arrived <= cx.config.max_body_bytes as u64)
            // A prefill serves one attempt, and only the re-entry listener can start another.
            && (is_relayed || cx.config.envoy.eds || self.prefill.is_none());
        // The filter on the re-entry listener has already decided not to retry such a reply.
        let (is_decided, now) = (fault != Fault::Hung && cx.went_to_reentry(), cx.host.now());
        // The router counts the fault even if no retry is possible.
        let may_be_transfer = fault == Fault::Failed
            && self.held_blocks.is_some()
            && cx.property(Property::ReplyDetails) == "via_upstream";
        // Only a retry that is decided anew can go to another model.
        let is_too_long = fault == Fault::Rejected
            && self.may_be_too_long()
            && (is_relayed || cx.config.envoy.eds);
        let decide = |request: &mut InFlight| match may_be_transfer {
            true => request.transfer_failed(),
            false if is_too_long => request.fall_back(now),
            false => request.retry(fault, now),
        };
        let retry = (!is_decided).then(|| cx.in_flight(decide));
        let retry = retry.flatten().filter(|_| is_possible);
        self.retry = retry.map_or(RetryState::Impossible, RetryState::Marked);
        // A request that cannot leave a frozen replica may yet be answered there.
        if fault != Fault::Hung || retry.is_some() {
            self.recorder.fault(cx, fault);
        }
        if let Some(alias) = self
            .alias
            .as_mut()
            .filter(|_| is_too_long && retry.is_some())
        {
            alias.note_too_long();
        }
        retry.is_some()
    }
}

/// Removes the replica's address from the reply's headers. With `response_headers` the operator has
/// chosen to name replicas, but redirects are still made relative, so that clients can follow them.
fn hide_replica(cx: &Context, headers: &Headers) {
    let may_name_replica = cx.config.annotations.response_headers;
    let is_dropped = |name: &str| !may_name_replica && reveals_replica(name);
    // The request's `host` header is out of reach by now.
    let sent_host = || {
        let address = cx.property(Property::UpstreamAddress);
        let host = cx.router.pools().host_at(&address);
        host.unwrap_or_default().into()
    };
    let relative = |name: &str, value: &[u8]| strip_replica_urls(name, value, sent_host);
    let changes = |(name, value)| is_dropped(name) || relative(name, value).is_some();
    if headers.iter().any(changes) {
        let kept = headers.iter().filter(|(name, _)| !is_dropped(name));
        let edit =
            |name, value: &[u8]| relative(name, value).map_or(value.into(), String::into_bytes);
        let edited = Vec::from_iter(kept.map(|(name, value)| (name, edit(name, value))));
        let edited = Vec::from_iter(edited.iter().map(|(name, value)| (*name, &value[..])));
        // All headers are set at once, because a name may occur twice.
        cx.host.set_headers(cx.stream, Side::Reply, &edited);
    }
}
