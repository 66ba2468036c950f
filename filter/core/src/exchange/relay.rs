//! What stays of a streamed request from one replica to the next.
//!
//! When a replica dies after its headers, Envoy resets the stream that was sent to it, and no filter
//! can prevent that. So that stream must not be the client's. The worker sends the request as a call
//! to the relay listener, where it comes back to the same worker as a stream of its own, a *leg*. The
//! worker copies the leg's reply to the client, and can follow a broken leg with another.

use std::mem;
use std::time::Duration;

use super::context::{CallKind, Context, WHOLE_BODY};
use super::downstream::Downstream;
use super::host::{Call, DESTINATION_HEADER, EVENT_STREAM, Headers, Property, Side, StreamId};
use super::reader::ReplyReader;
use crate::inspect::continuation::{Break, Continuation, Transcript};
use crate::inspect::reply::{CUT_ERROR, Events, Fault, Progress};
use crate::lifecycle::Forward;
use crate::model::{Api, Attempt, Time};

/// How long a replica may take to count the tokens that were delivered.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The client's headers that do not hold for the worker's own calls.
const NOT_COPIED: [&str; 5] = [
    "accept-encoding",
    "content-length",
    "transfer-encoding",
    Attempt::HEADER,
    DESTINATION_HEADER,
];

pub struct Relay {
    pub downstream: Downstream,
    /// The stream that goes to a replica, once it has come back to the worker.
    pub leg: Option<StreamId>,
    /// The latest attempt, with the first one's holder, which leads to the client's stream.
    pub attempt: Attempt,
    /// The replicas' cluster, as the client's route names it.
    pub cluster: String,
    /// How many calls were made, so that the reply to an earlier one is known as such.
    pub calls: u32,
    /// Until this time the stream is not moved off a replica that still has it.
    pub stays_until: Time,
    request_headers: Headers,
    api: Api,
    transcript: Transcript,
    /// Whether the client has had a part of a replica's body.
    has_begun: bool,
    framing: Framing,
    reply_headers: Option<Headers>,
    /// What the client is to get, once it is certain that this leg will do.
    held: Vec<u8>,
    /// The event in which the leg has failed. The client gets it only if no other leg follows.
    fault_event: Vec<u8>,
    /// The outputs of the reply when a check last found more, and the time of that check.
    heard: (u32, Time),
    /// The outputs of the reply when it was last continued.
    continued_at: Option<u32>,
}

/// How a leg's body is passed on.
enum Framing {
    /// In whole events, so that another leg can follow any of them.
    Events(Events),
    /// As it comes: an error, or a stream of another format.
    Bytes,
    /// Not at all, because the client has the headers of an event stream.
    Dropped,
}

/// A leg that has yet to come back to the worker.
#[derive(Default)]
pub struct NextLeg {
    /// The first leg has its replica. A later one is routed when it arrives.
    pub forward: Option<Forward>,
    pub continuation: Option<Continuation>,
    /// The `ip:port` of the replicas to ask the continuation's questions, the last one first.
    pub advisers: Vec<String>,
    pub is_calling: bool,
}

impl Relay {
    /// For the client's request, which is paused with its whole body. `None` if it cannot be relayed.
    pub fn new(cx: &Context, api: Api, attempt: &Attempt, request_id: &str) -> Option<Box<Self>> {
        let cluster = cx.property(Property::ClusterName);
        let is_off = cx.relay_from.get(&cluster) > Some(&cx.ticked_at);
        // On the re-entry listener, the first listener's filter has the client.
        if is_off || cx.property(Property::RouteName).starts_with(Attempt::ROUTE) {
            return None;
        }
        let request_headers = cx.request().headers();
        // A call's headers must be text.
        if !request_headers
            .iter()
            .all(|(_, value)| str::from_utf8(value).is_ok())
        {
            return None;
        }
        Some(Box::new(Self {
            transcript: Transcript::new(api)?,
            downstream: Downstream::new(request_id, cx.ticked_at),
            leg: None,
            attempt: attempt.clone(),
            cluster,
            calls: 0,
            stays_until: cx.ticked_at,
            request_headers,
            api,
            has_begun: false,
            framing: Framing::Bytes,
            reply_headers: None,
            held: Vec::new(),
            fault_event: Vec::new(),
            heard: (0, cx.ticked_at),
            continued_at: None,
        }))
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Whether the leg carries on an earlier one.
    pub fn is_continued(&self) -> bool {
        self.continued_at.is_some()
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    /// Queues the call for `next`, or for a question that comes before it. `None` if it cannot be sent.
    pub fn call(&mut self, cx: &mut Context, next: &mut NextLeg) -> Option<()> {
        let mut body = match next.forward {
            Some(_) => {
                let body = cx.client(Side::Request).body(WHOLE_BODY);
                cx.host.keep_body(cx.client, &body);
                body
            }
            None => cx.host.property(cx.client, Property::KeptBody)?,
        };
        (next.is_calling, self.calls) = (true, self.calls + 1);
        let question = next.continuation.as_ref();
        let call = match question.and_then(|it| it.question(&mut cx.inspector, &body)) {
            Some((path, question)) => {
                let adviser = next.advisers.last()?.as_str();
                let own = [(":authority", adviser), (DESTINATION_HEADER, adviser)];
                let call = self.copy_of_request(&self.cluster, &own, question);
                Call {
                    timeout: QUESTION_TIMEOUT,
                    ..call.with_path(path)
                }
            }
            None => {
                if let Some(continuation) = next.continuation.take() {
                    body = self
                        .transcript
                        .resume(&mut cx.inspector, &body, continuation)?;
                }
                let signed = self.attempt.sign(&cx.signing_key);
                self.copy_of_request(Attempt::RELAY, &[(Attempt::HEADER, &signed)], body)
            }
        };
        cx.unsent_calls
            .push((CallKind::Relay(cx.client, self.calls), call));
        Some(())
    }

    /// The leg's reply has these headers.
    pub fn begin_reply(&mut self, headers: Headers) {
        self.framing = match headers.is_event_stream() {
            true => Framing::Events(Events::default()),
            false if self.downstream.has_headers() => Framing::Dropped,
            false => Framing::Bytes,
        };
        self.reply_headers = Some(headers);
    }

    /// Whether the client cannot be given the leg's reply.
    pub fn drops_reply(&self) -> bool {
        matches!(self.framing, Framing::Dropped)
    }

    /// Whether `chunk` is one more token, which the client gets as it is.
    pub fn take_token(&mut self, chunk: &[u8]) -> bool {
        matches!(&self.framing, Framing::Events(events) if events.rest().is_empty())
            && self.transcript.push_token(chunk)
    }

    /// Reads a chunk of the leg's reply, as far as its first fault. Returns false if the leg does not
    /// carry on what the client has.
    pub fn read(&mut self, mut reader: Option<&mut ReplyReader>, chunk: &[u8]) -> bool {
        let (Framing::Events(events), Some(reader)) = (&mut self.framing, reader.as_deref_mut())
        else {
            if let Some(reader) = reader {
                reader.read(chunk);
            }
            if let Framing::Events(events) = &mut self.framing {
                self.held.extend(mem::take(events).rest());
            }
            if !self.drops_reply() {
                self.held.extend(chunk);
            }
            return true;
        };
        events.extend(chunk);
        while let Some(event) = events.next_event() {
            reader.read(event);
            let pushed = match reader.progress.fault() {
                None => self.transcript.push(event, &mut self.held),
                // The client is at fault, and gets the rest as it is.
                Some(Fault::Rejected) if self.continued_at.is_none() => {
                    self.held.extend(event);
                    Ok(())
                }
                Some(_) => Err(Break::Aborted),
            };
            match pushed {
                Ok(()) => {}
                Err(Break::Diverged) => return false,
                Err(Break::Aborted) => {
                    reader.progress.fail(Fault::Failed);
                    self.fault_event = event.into();
                    return true;
                }
            }
        }
        if events.is_overlong() {
            self.held.extend(events.rest());
            reader.read(events.rest());
            self.framing = Framing::Bytes;
            return self.continued_at.is_none();
        }
        true
    }

    /// Reads the bytes after the leg's last whole event. The client gets them if the reply is complete.
    pub fn end_reply(&mut self, reader: &mut ReplyReader, is_broken: bool) {
        let rest = match &self.framing {
            Framing::Events(events) => events.rest(),
            _ => &[],
        };
        reader.read(rest);
        match is_broken {
            true => reader.progress.break_off(),
            false => _ = reader.progress.end(reader.is_chunked || reader.has_length),
        }
        if matches!(reader.progress.fault(), None | Some(Fault::Rejected)) && !is_broken {
            self.held.extend(rest);
        }
    }

    /// Commits the client to the leg's reply, and returns what was held of it.
    pub fn release(&mut self) -> Vec<u8> {
        if !self.drops_reply() {
            self.release_headers();
        }
        self.has_begun |= !self.held.is_empty();
        mem::take(&mut self.held)
    }

    /// Sends a silent stream its headers, or else a sign of life.
    pub fn keep_alive(&mut self, cx: &mut Context) {
        if !self.downstream.is_idle(cx.ticked_at) {
            return;
        }
        if !self.downstream.has_headers() && self.reply_headers.is_none() {
            let headers = [(":status", "200"), ("content-type", EVENT_STREAM)];
            self.downstream.set_headers(headers.into_iter().collect());
        }
        self.release_headers();
        self.downstream.keep_alive(cx);
    }

    /// For how long the leg has shown no more than these `outputs`.
    pub fn silence(&mut self, outputs: u32, now: Time) -> Duration {
        if outputs != self.heard.0 {
            self.heard = (outputs, now);
        }
        now.since(self.heard.1)
    }

    /// Whether the last move has brought no output, so that the silence is the request's own.
    pub fn has_moved_in_vain(&self) -> bool {
        self.continued_at == Some(self.transcript.outputs())
    }

    /// The leg that would follow if this one ended now. `None` if the reply cannot be continued.
    pub fn next_leg(&self, cx: &mut Context) -> Option<NextLeg> {
        let is_unframed = self.has_begun && matches!(self.framing, Framing::Bytes);
        if is_unframed || (self.downstream.has_headers() && !self.downstream.is_event_stream()) {
            return None;
        } else if !self.has_begun {
            return Some(NextLeg::default());
        }
        let body = cx.host.property(cx.client, Property::KeptBody)?;
        let engines = cx.in_flight(|request| request.engines());
        Some(NextLeg {
            continuation: Some(
                self.transcript
                    .continuation(&mut cx.inspector, &body, engines)?,
            ),
            advisers: cx.in_flight(|request| request.other_addresses()),
            ..NextLeg::default()
        })
    }

    /// Cancels the leg, and forgets what the client has not had of it.
    pub fn drop_leg(&mut self, cx: &mut Context) {
        self.cancel_leg(cx);
        (
            self.held,
            self.fault_event,
            self.reply_headers,
            self.heard.0,
        ) = Default::default();
        match self.has_begun {
            true => {
                self.continued_at = Some(self.transcript.outputs());
                self.count_break(cx, true);
            }
            false => {
                if let Some(empty) = Transcript::new(self.api) {
                    self.transcript = empty;
                }
            }
        }
        self.framing = Framing::Dropped;
    }

    /// Answers in place of a replica. A client that has its headers gets the error as an event.
    pub fn answer(&mut self, cx: &mut Context, status: u16, headers: &[(&str, &str)], body: &str) {
        if self.downstream.has_headers() {
            let error = body.replace(['\r', '\n'], " ");
            self.fault_event = format!("event: error\ndata: {error}\n\n").into();
            return self.fail(cx);
        }
        self.cancel_leg(cx);
        let (status, length) = (status.to_string(), body.len().to_string());
        let own = [(":status", &*status), ("content-length", &length)];
        self.downstream
            .set_headers(own.iter().chain(headers).copied().collect());
        self.downstream.write(cx, body.as_bytes());
        self.downstream.end(cx);
    }

    /// Whether the replica has said something that the client should get, though it is a failure.
    pub fn has_last_words(&self) -> bool {
        !self.fault_event.is_empty()
    }

    /// Ends the reply so that the client raises an error.
    pub fn fail(&mut self, cx: &mut Context) {
        if self.downstream.is_ended() {
            return;
        } else if !self.downstream.has_headers() {
            return self.answer(cx, 503, &[("content-type", "application/json")], &CUT_ERROR);
        }
        self.cancel_leg(cx);
        self.count_break(cx, false);
        // HTTP/1.0 would take a reset for the end.
        let protocol = cx.host.property(cx.client, Property::Protocol);
        if !self.downstream.is_event_stream() && protocol.as_deref() != Some(b"HTTP/1.0") {
            return self.downstream.reset(cx);
        }
        let error = Progress::default().error_event();
        self.downstream
            .write(cx, &[&self.fault_event, error.as_bytes()].concat());
        self.downstream.end(cx);
    }

    /// Closes the connection to the replica, which makes the engine cancel the request.
    pub fn cancel_leg(&mut self, cx: &Context) {
        if let Some(leg) = self.leg.take() {
            cx.host.reset(leg);
        }
    }

    fn count_break(&self, cx: &mut Context, is_continued: bool) {
        if let Some((mut request, slot)) = cx
            .router
            .in_flight(cx.client)
            .zip(self.attempt.tried.last())
        {
            request.count_break(*slot, is_continued);
        }
    }

    fn release_headers(&mut self) {
        let headers = self.reply_headers.take();
        if let Some(headers) = headers.filter(|_| !self.downstream.has_headers()) {
            self.downstream.set_headers(headers);
        }
    }

    fn copy_of_request(&self, cluster: &str, own: &[(&str, &str)], body: Vec<u8>) -> Call {
        Call {
            body,
            ..Call::copy(cluster, &self.request_headers, &NOT_COPIED, own)
        }
    }
}
