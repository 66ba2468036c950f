//! The client's side of a relayed reply: what the worker writes into the client's stream.
//!
//! Envoy lets a filter write only into a reply that it has paused. So the worker pauses the
//! [placeholder](super::placeholder), and then fills its buffer and resumes it for each chunk.

use std::mem;
use std::time::Duration;

use super::context::{Context, WHOLE_BODY};
use super::host::{Action, DESTINATION_HEADER, Event, Headers, REQUEST_ID_HEADER, Side};
use super::placeholder::Placeholder;
use crate::model::{Attempt, Time};

/// The longest that a reply's headers are held: half of the idle time-out of common load balancers.
pub const MAX_HOLD: Duration = Duration::from_secs(30);
/// A silent stream is written to this often, or Envoy would take its filter for crashed.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// Envoy fails a reply whose buffer passes its limit, which is 1 MiB by default.
const MAX_WRITE_BYTES: usize = 256 << 10;

pub struct Downstream {
    request_id: String,
    placeholder: Option<Placeholder>,
    /// Whether the placeholder's byte has come, and whether that event has returned.
    has_buffer: bool,
    is_writable: bool,
    /// The reply's status once its headers are chosen, and those headers until they are written.
    status: Option<u16>,
    headers: Option<Headers>,
    is_event_stream: bool,
    unwritten: Vec<u8>,
    is_ended: bool,
    written_at: Time,
}

impl Downstream {
    pub fn new(request_id: &str, now: Time) -> Self {
        Self {
            request_id: request_id.into(),
            placeholder: None,
            has_buffer: false,
            is_writable: false,
            status: None,
            headers: None,
            is_event_stream: false,
            unwritten: Vec::new(),
            is_ended: false,
            written_at: now,
        }
    }

    /// Sends the client's request, without its body, for a placeholder.
    pub fn open(cx: &Context, attempt: &Attempt) {
        let request = cx.client(Side::Request);
        request.splice_body(WHOLE_BODY, &[]);
        request.set_header("content-length", "0");
        request.set_header(DESTINATION_HEADER, Attempt::RELAY);
        request.set_header(Attempt::HEADER, &attempt.sign(&cx.signing_key));
        cx.host.clear_route_cache(cx.client);
        request.resume();
    }

    /// Handles the reply that Envoy has for the client. An error of Envoy's own passes.
    pub fn on_event(&mut self, cx: &mut Context, event: Event) -> Action {
        let reply = cx.client(Side::Reply);
        match event {
            Event::ReplyHeaders { .. } => {
                let headers = reply.headers();
                self.placeholder = Placeholder::named_in(&headers);
                if self.placeholder.is_some() {
                    return Action::Pause;
                }
                reply.set_header(REQUEST_ID_HEADER, &self.request_id);
            }
            Event::ReplyBody { is_last: false, .. } if self.placeholder.is_some() => {
                reply.splice_body(WHOLE_BODY, &[]);
                self.has_buffer = true;
                cx.wake_later();
                return Action::Pause;
            }
            _ => {}
        }
        Action::Continue
    }

    /// Writes what came before the placeholder did, or did not fit into the last write.
    pub fn on_wake(&mut self, cx: &mut Context) {
        let was_writable = mem::replace(&mut self.is_writable, self.has_buffer);
        if self.has_buffer && self.has_headers() && (!was_writable || !self.unwritten.is_empty()) {
            let unwritten = mem::take(&mut self.unwritten);
            self.write(cx, &unwritten);
            if self.is_ended {
                self.end(cx);
            }
        }
    }

    pub fn has_headers(&self) -> bool {
        self.status.is_some()
    }

    /// 0 until the client has headers.
    pub fn status(&self) -> u16 {
        self.status.unwrap_or(0)
    }

    pub fn is_event_stream(&self) -> bool {
        self.is_event_stream
    }

    pub fn is_ended(&self) -> bool {
        self.is_ended
    }

    /// They go out with the next write.
    pub fn set_headers(&mut self, headers: Headers) {
        self.is_event_stream = headers.is_event_stream();
        (self.status, self.headers) = (Some(headers.number(":status")), Some(headers));
    }

    pub fn write(&mut self, cx: &mut Context, bytes: &[u8]) {
        self.written_at = cx.ticked_at;
        if !self.is_writable || !self.unwritten.is_empty() {
            return self.unwritten.extend(bytes);
        }
        if let Some(headers) = self.headers.take() {
            // Events may be added or left out.
            let holds = |(name, _): &(&str, _)| !self.is_event_stream || *name != "content-length";
            let id = (REQUEST_ID_HEADER, self.request_id.as_bytes());
            let id = headers.get(id.0).is_none().then_some(id);
            let headers = Vec::from_iter(headers.iter().filter(holds).chain(id));
            cx.host.set_headers(cx.client, Side::Reply, &headers);
        }
        let (bytes, rest) = bytes.split_at(bytes.len().min(MAX_WRITE_BYTES));
        if !rest.is_empty() {
            self.unwritten = rest.into();
            cx.wake_later();
        }
        let reply = cx.client(Side::Reply);
        reply.splice_body(WHOLE_BODY.end..WHOLE_BODY.end, bytes);
        reply.resume();
    }

    pub fn end(&mut self, cx: &Context) {
        self.is_ended = true;
        let is_written = self.is_writable && self.unwritten.is_empty();
        if let Some(placeholder) = self.placeholder.filter(|_| is_written) {
            placeholder.end(&*cx.host);
        }
    }

    /// Ends the reply so that the client sees a broken connection.
    pub fn reset(&mut self, cx: &Context) {
        (self.is_ended, self.placeholder) = (true, None);
        cx.host.reset(cx.client);
    }

    /// Whether the client has had nothing for too long.
    pub fn is_idle(&self, now: Time) -> bool {
        let limit = if self.has_headers() {
            KEEP_ALIVE
        } else {
            MAX_HOLD
        };
        !self.is_ended && now.since(self.written_at) >= limit
    }

    pub fn keep_alive(&mut self, cx: &mut Context) {
        let comment = if self.is_event_stream {
            ": keep-alive\n\n"
        } else {
            ""
        };
        self.write(cx, comment.as_bytes());
    }
}
