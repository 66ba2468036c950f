//! Notes each step of a request in its [`RequestRecord`], for the reply's headers, the access log and
//! the shim.

use std::mem;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;

use super::annotations::{self, HeaderList, LogFields};
use super::context::Context;
use super::host::{Headers, Property, REQUEST_ID_HEADER};
use crate::inspect::reply::{Fault, Usage};
use crate::model::messages::{AttemptRecord, RateLimits, RequestOutcome, RequestRecord, TargetId};
use crate::model::{Attempt, Dialect, End, Refusal, Request, request_key};

/// The reply header in which the filter on the re-entry listener gives its record to the first filter.
const RECORD_HEADER: &str = "x-warmpath-record";
/// Anthropic's SDKs read the id from this header.
const ANTHROPIC_ID_HEADER: &str = "request-id";
/// A longer id is replaced, and a longer path, model or message is cut.
const MAX_TEXT_BYTES: usize = 256;

#[derive(Default)]
pub struct Recorder {
    record: RequestRecord,
    /// The number from which the id is made, unless the client has brought one.
    pub key: u64,
    dialect: Dialect,
    rate_limits: Option<Box<RateLimits>>,
    log_fields: LogFields,
    /// Whether the reply is that of the re-entry listener, and so not the last attempt's own.
    is_reply_recorded: bool,
    /// The link on which the shim was told that the request is open, and whether that still holds.
    reported_on: Option<u64>,
    is_changed: bool,
}

impl Recorder {
    /// `attempt` is the request's last one, if Envoy has brought the request back.
    pub fn new(
        cx: &Context,
        headers: &Headers,
        attempt: Option<&Attempt>,
        dialect: Dialect,
    ) -> Self {
        let fresh = || request_key(&cx.signing_key, cx.router.worker_id(), cx.client);
        let key = attempt.map_or_else(fresh, |attempt| attempt.key);
        let own = Some(headers.text(REQUEST_ID_HEADER)).filter(|id| {
            (1..=MAX_TEXT_BYTES).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_graphic())
        });
        // A query may hold a secret.
        let path = headers.text(":path").split('?').next().unwrap_or_default();
        let route = attempt.map(|_| cx.property(Property::RouteName));
        let mut recorder = Self {
            record: RequestRecord {
                id: own.map_or_else(|| format!("req_{key:016x}"), Into::into),
                serial: cx.client,
                is_reentry: route.is_some_and(|route| route.starts_with(Attempt::ROUTE)),
                path: cut(path),
                arrived_nanos: cx.host.now().as_nanos(),
                ..RequestRecord::default()
            },
            key,
            dialect,
            ..Self::default()
        };
        recorder.changed(cx);
        recorder
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    /// The request's headers have been read.
    pub fn identify(&mut self, request: &Request, is_query: bool) {
        self.record.tenant = request.tenant.as_ref().map(|tenant| tenant.name.clone());
        self.record.is_query = is_query;
    }

    /// Enough of the body has come to route the request.
    pub fn read(&mut self, cx: &Context, model: Option<&str>) {
        if self.record.read_nanos.is_none() {
            self.record.read_nanos = Some(cx.host.now().as_nanos());
            self.record.model = model.map(cut);
        }
    }

    /// Takes what the router knows of the request, which has gone to this `target` of its alias.
    pub fn decided(&mut self, cx: &mut Context, target: Option<TargetId>) {
        self.record.alias = target;
        // The prompt of a continuation is not the client's.
        if self.record.first_token_nanos.is_none() {
            cx.in_flight(|request| request.describe(&mut self.record));
        }
        let limits = cx.in_flight(|request| request.take_rate_limits());
        self.rate_limits = limits.or(self.rate_limits.take());
    }

    /// The request waits. Its cause may have changed since the last call.
    pub fn waits(&mut self, cx: &mut Context) {
        let wait = cx.in_flight(|request| request.wait());
        let known = (&mut self.record.waits_for, &mut self.record.gate);
        if let Some((cause, gate)) = wait
            && (known.0.as_deref(), &*known.1) != (Some(cause.name()), &gate)
        {
            (*known.0, *known.1) = (Some(cause.name().into()), gate);
            self.changed(cx);
        }
    }

    /// The request leaves for its replica.
    pub fn sent(&mut self, cx: &mut Context) {
        self.record.waits_for = None;
        let gate = self.record.gate.take();
        self.is_reply_recorded = false;
        if let Some(label) = cx.in_flight(|request| request.label()) {
            self.record.attempts.push(AttemptRecord {
                label,
                sent_nanos: cx.host.now().as_nanos(),
                gate,
                ..AttemptRecord::default()
            });
        }
        self.changed(cx);
        if self.reported_on.is_some() {
            self.report_open(cx);
        }
    }

    /// The booking has changed since the request was sent, perhaps to a host that Envoy has chosen.
    pub fn rebooked(&mut self, cx: &mut Context) {
        let label = cx.in_flight(|request| request.label());
        let Some((label, last)) = label.zip(self.record.attempts.last_mut()) else {
            return;
        };
        match last.failed_nanos {
            Some(sent_nanos) => self.record.attempts.push(AttemptRecord {
                label,
                sent_nanos,
                ..AttemptRecord::default()
            }),
            None => last.label = label,
        }
    }

    /// Envoy has restarted the stream, and the new one has a log entry of its own.
    pub fn restarted(&mut self, cx: &Context) {
        self.log_fields = LogFields::default();
        self.changed(cx);
    }

    /// A reply has begun, which may be that of the filter on the re-entry listener.
    pub fn replied(&mut self, cx: &Context, headers: &Headers, status: u16) {
        self.record.status = status.into();
        let passed = headers.get(RECORD_HEADER).filter(|_| cx.went_to_reentry());
        let passed = passed.and_then(|text| BASE64_STANDARD.decode(text).ok());
        let retry = passed.and_then(|bytes| RequestRecord::decode(&*bytes).ok());
        self.is_reply_recorded = retry.is_some();
        if let Some(retry) = retry {
            cx.reply().remove_header(RECORD_HEADER);
            self.merge(retry);
        } else if let Some(last) = self.current_attempt() {
            last.status = status.into();
        }
        self.changed(cx);
    }

    /// The client gets this status in place of the replica's.
    pub fn set_status(&mut self, status: u16) {
        self.record.status = status.into();
    }

    /// The reply is Envoy's own, for the reason in its `details`.
    pub fn got_no_reply(&mut self, details: &str) {
        if let Some(last) = self.current_attempt() {
            (last.status, last.envoy_details) = (0, Some(cut(details)));
        }
    }

    pub fn fault(&mut self, cx: &Context, fault: Fault) {
        let is_refused = self.record.refusal.is_some();
        let last = self.record.attempts.last_mut();
        if let Some(last) = last.filter(|last| last.fault.is_none() && !is_refused) {
            last.fault = Some(fault.name().into());
            last.failed_nanos = Some(cx.host.now().as_nanos());
            self.is_changed = true;
        }
    }

    pub fn first_token(&mut self, cx: &Context) {
        (self.record.first_token_nanos).get_or_insert(cx.host.now().as_nanos());
        self.changed(cx);
    }

    pub fn refused(&mut self, cx: &Context, refusal: &Refusal) {
        let record = &mut self.record;
        (record.refusal, record.message) =
            (Some(refusal.code().into()), Some(cut(&refusal.to_string())));
        record.ended_nanos = Some(cx.host.now().as_nanos());
        // The router tries the first pool for a name that no pool has.
        record
            .pool
            .take_if(|_| matches!(refusal, Refusal::UnknownModel(_)));
        self.changed(cx);
    }

    /// The headers that every reply gets.
    pub fn reply_headers(&self, cx: &Context) -> HeaderList {
        let record = &self.record;
        if record.is_reentry {
            return vec![(
                RECORD_HEADER,
                BASE64_STANDARD.encode(record.encode_to_vec()),
            )];
        }
        let mut headers = annotations::decision_headers(cx.config.annotations, record);
        headers.push((REQUEST_ID_HEADER, record.id.clone()));
        if self.dialect == Dialect::Anthropic {
            headers.push((ANTHROPIC_ID_HEADER, record.id.clone()));
        }
        let limits = self.rate_limits.iter();
        headers.extend(limits.flat_map(|limits| annotations::rate_limit_headers(limits)));
        headers
    }

    /// Tells the shim where the open request stands, unless the shim knows.
    pub fn report_open(&mut self, cx: &mut Context) {
        let link = cx.shim.link_number();
        let is_news = self.is_changed || self.reported_on != link;
        if is_news
            && link.is_some()
            && self.record.ended_nanos.is_none()
            && cx.shim.report_request(self.record.clone(), false)
        {
            (self.reported_on, self.is_changed) = (link, false);
        }
    }

    /// Reports the request's end. `is_own_reply` says that no replica has made the reply.
    pub fn close(mut self, cx: &mut Context, end: End, is_own_reply: bool, usage: Usage) {
        let outcome = self.outcome(end, is_own_reply);
        if outcome == RequestOutcome::Failed {
            self.fault(cx, Fault::Failed);
        }
        let events = match end {
            End::Answered { output_tokens } => output_tokens,
            _ => None,
        };
        let last = self.record.attempts.last();
        let continued = last.filter(|last| self.record.is_continued_by(last));
        let earlier = continued.map_or(0, |it| {
            it.label.tokens.saturating_sub(self.record.prompt_tokens)
        });
        let record = RequestRecord {
            outcome: outcome.into(),
            ended_nanos: Some(cx.host.now().as_nanos()),
            output_tokens: usage.output_tokens.unwrap_or(earlier + events.unwrap_or(0)),
            // Engines that do not count report a prompt of no tokens.
            counted_prompt_tokens: usage.prompt_tokens.filter(|tokens| *tokens > 0),
            counted_cached_tokens: usage.cached_tokens,
            ..self.record
        };
        let was_reported = self.reported_on.is_some();
        if was_reported || !record.is_reentry {
            cx.shim.report_request(record, was_reported);
        }
    }

    fn outcome(&self, end: End, is_own_reply: bool) -> RequestOutcome {
        let last = self.record.attempts.last();
        let fault = last.and_then(|last| last.fault.as_ref()?.parse().ok());
        match (end, self.record.status) {
            // No replica would carry on a stream that had begun.
            _ if self.record.refusal.is_some() && self.record.first_token_nanos.is_some() => {
                RequestOutcome::Failed
            }
            _ if self.record.refusal.is_some() => RequestOutcome::Refused,
            (_, 200..300) if is_own_reply => RequestOutcome::Answered,
            (End::Answered { .. } | End::Relayed, _) => RequestOutcome::Answered,
            (End::Cancelled, ..400) if fault != Some(Fault::Hung) => RequestOutcome::Cancelled,
            (End::Declined | End::Cancelled, 300..500) => RequestOutcome::Declined,
            (End::Declined, 200..300) if fault == Some(Fault::Rejected) => RequestOutcome::Declined,
            _ => RequestOutcome::Failed,
        }
    }

    fn current_attempt(&mut self) -> Option<&mut AttemptRecord> {
        let last = self.record.attempts.last_mut();
        last.filter(|last| last.fault.is_none() && !self.is_reply_recorded)
    }

    fn merge(&mut self, retry: RequestRecord) {
        let mut own = mem::take(&mut self.record);
        // Envoy has retried by itself, which it does only for a replica that did not take the request.
        if let Some(last) = own.attempts.last_mut().filter(|last| last.fault.is_none()) {
            last.fault = Some(Fault::Refused.name().into());
            last.failed_nanos = Some(retry.arrived_nanos);
        }
        self.record = RequestRecord {
            attempts: [own.attempts, retry.attempts].concat(),
            model: own.model.or(retry.model),
            read_nanos: own.read_nanos.or(retry.read_nanos),
            serial: own.serial,
            is_reentry: own.is_reentry,
            arrived_nanos: own.arrived_nanos,
            status: own.status,
            ..retry
        };
    }

    fn changed(&mut self, cx: &Context) {
        self.is_changed = true;
        self.log_fields.update(cx, &self.record);
    }
}

fn cut(text: &str) -> String {
    let end = text.floor_char_boundary(MAX_TEXT_BYTES);
    text.get(..end).unwrap_or_default().into()
}
