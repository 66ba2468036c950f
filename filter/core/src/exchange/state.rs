//! The record of one HTTP exchange, and the only way to end it.

use std::ops::Range;

use super::alias::Aliased;
use super::context::{CallKind, Context};
use super::draft::Draft;
use super::host::{Property, Visibility};
use super::objects::ObjectReader;
use super::prefill::PrefillLeg;
use super::reader::{Expected, ReplyReader};
use super::recorder::Recorder;
use super::relay::{NextLeg, Relay};
use super::release::Release;
use super::transfer;
use super::usage::UsageReader;
use crate::admission::keys::KeyCheck;
use crate::inspect::FormSteering;
use crate::inspect::reply::Fault;
use crate::lifecycle::Retry;
use crate::model::{Api, Dialect, End, Refusal, RequestId, Time};

pub const JSON: (&str, &str) = ("content-type", "application/json");

/// One request and its reply.
#[derive(Default)]
pub struct Exchange {
    pub id: RequestId,
    pub state: State,
    pub retry: RetryState,
    /// Whether Envoy has restarted the stream after a crash. It restarts a stream only once.
    pub was_restarted: bool,
    pub api: Api,
    /// The error format that the client reads.
    pub dialect: Dialect,
    pub recorder: Recorder,
    pub upload: Upload,
    pub prefill: Option<Box<PrefillLeg>>,
    /// Frees the blocks that vLLM's prefill replica holds, until the reply shows that they were fetched.
    pub held_blocks: Option<Box<Release>>,
    /// Whether the request is a stream that should be relayed once it has a replica.
    pub may_relay: bool,
    pub relay: Option<Box<Relay>>,
    pub alias: Option<Box<Aliased>>,
    pub expected: Expected,
    pub usage: UsageReader,
    pub objects: ObjectReader,
    /// The bytes of the reply that the host has buffered behind its held headers.
    pub held_bytes: usize,
    pub is_reply_complete: bool,
    /// The retry that followed a 4xx. If the retry succeeds, the first replica was at fault.
    pub rejection: Option<Retry>,
}

#[derive(Default)]
pub enum State {
    #[default]
    New,
    /// Paused until enough of the body has arrived to route the request.
    Reading(Draft),
    /// Paused until engines have said whether they accept the client's API key.
    CheckingKey(Draft, KeyCheck),
    /// Paused until the router releases the request.
    Queued,
    /// Paused until vLLM's prefill replica has answered.
    Prefilling,
    /// The relay is calling for the stream that will go to a replica.
    Calling(Box<NextLeg>),
    /// On its way to a replica, whose reply has not begun.
    Sent,
    /// The reply's body is read to learn how the request ends.
    Replying(ReplyReader),
    /// How the request ends is known, and the rest of the reply only passes through.
    Settled(End),
    /// The worker has answered the client itself.
    Answered,
    /// The stream has ended, and Envoy is about to restart it for this retry.
    Restarting { retry: Retry, failed_host: String },
    /// The restarted stream's headers are paused until its body follows.
    Resending,
}

/// Whether the request can still move to another replica.
///
/// Envoy's router retries only before it passes a reply's headers on. So the exchange holds the headers
/// until the first token, and marks the reply if it fails before that. The `custom_response` filter in
/// front of Warmpath then drops the marked reply, and restarts the stream with the same body.
/// A relay does both itself.
#[derive(Clone, Copy, Default)]
pub enum RetryState {
    /// The request must not be sent twice, or the client has had output.
    #[default]
    Impossible,
    /// The request can be sent again once all of its body has arrived.
    Uploading,
    AwaitingReply,
    HoldingHeaders {
        until: Time,
    },
    /// The client has the headers but no output. Only the client can retry.
    HeadersSent,
    Marked(Retry),
}

impl Exchange {
    pub fn new(id: RequestId) -> Box<Self> {
        Box::new(Self {
            id,
            usage: UsageReader::without_json(id),
            ..Self::default()
        })
    }

    pub fn is_restarting(&self) -> bool {
        matches!(self.state, State::Restarting { .. })
    }

    /// Tells the shim where the request stands, if that has changed.
    pub fn report_progress(&mut self, cx: &mut Context) {
        if let State::Queued = self.state {
            self.recorder.waits(cx);
        }
        self.recorder.report_open(cx);
    }

    /// Answers with a refusal that the router has counted.
    pub fn send_refusal(&mut self, cx: &mut Context, refusal: &Refusal) {
        cx.router.close_span(cx.id, Some(refusal), cx.host.now());
        self.recorder.refused(cx, refusal);
        let headers = refusal.headers();
        let headers = Vec::from_iter(headers.iter().map(|(name, value)| (*name, &**value)));
        self.answer(cx, refusal.status(), &headers, &refusal.body(self.dialect));
    }

    /// Answers the client in place of a replica.
    pub fn answer(&mut self, cx: &mut Context, status: u16, headers: &[(&str, &str)], body: &str) {
        (self.state, self.retry) = (State::Answered, RetryState::Impossible);
        self.recorder.set_status(status);
        let own = self.recorder.reply_headers(cx);
        let own = own.iter().map(|(name, value)| (*name, &**value));
        let headers = &Vec::from_iter(headers.iter().copied().chain(own));
        match &mut self.relay {
            Some(relay) => relay.answer(cx, status, headers, body),
            None => cx.host.send_local_reply(cx.stream, status, headers, body),
        }
    }

    /// Stops the prefill or frees its blocks, because the decode replica will not collect them.
    pub fn abort_prefill(&mut self, cx: &mut Context) {
        if let Some(release) = self.held_blocks.take() {
            transfer::free_blocks(cx, release);
        }
        let abort = self.prefill.take().and_then(|leg| leg.abort);
        cx.unsent_calls
            .extend(abort.map(|call| (CallKind::AbortPrefill, call)));
    }

    /// The attempt is over, and `retry` follows it.
    pub fn end_attempt(&mut self, cx: &mut Context, retry: Retry) {
        self.abort_prefill(cx);
        self.recorder.fault(cx, retry.fault);
        if retry.fault == Fault::Rejected {
            self.rejection = Some(retry);
        } else if let State::Settled(End::Failed) = self.state {
            cx.router.blame(retry, cx.host.now());
        }
        (self.retry, self.held_bytes, self.is_reply_complete) = Default::default();
    }

    /// Releases all that the request holds. Every exchange ends here.
    pub fn close(&mut self, cx: &mut Context) {
        let is_unseen = matches!(self.state, State::Sent)
            && cx.host.reply_visibility(cx.stream) == Visibility::Hidden;
        let end = match &self.state {
            _ if is_unseen => End::Relayed,
            State::Settled(end) => *end,
            State::Replying(reader) => reader.end(self.is_reply_complete, || {
                let details = cx.property(Property::ReplyDetails);
                details.starts_with("upstream_reset_after_response_started")
            }),
            State::Answered | State::Restarting { .. } => End::Declined,
            State::Calling(_) | State::Queued => {
                // The request may have its bookings, but no prefill call was made, so none will end.
                cx.router.prefill_ended(cx.id, End::Declined, cx.host.now());
                End::Cancelled
            }
            State::Sent => {
                // The client may come back for the reply.
                self.objects.bind_stream(cx);
                End::Cancelled
            }
            _ => End::Cancelled,
        };
        // An engine that keeps generating uses more than was seen, so the quota keeps its estimate.
        let keeps_generating =
            self.objects.is_resumable() && !self.is_reply_complete && end != End::Failed;
        let usage = (!keeps_generating && !is_unseen).then(|| self.usage.record(cx));
        // A decode engine whose client leaves frees the blocks itself, once it has stopped reading them.
        if matches!(end, End::Failed | End::Declined) {
            self.abort_prefill(cx);
        }
        if let Some(relay) = &self.relay {
            self.recorder.set_status(relay.downstream.status());
        }
        let (is_own_reply, usage) = (matches!(self.state, State::Answered), usage.flatten());
        std::mem::take(&mut self.recorder).close(cx, end, is_own_reply, usage.unwrap_or_default());
        cx.router.close(cx.id, end, cx.host.now());
        if let Some(relay) = &mut self.relay {
            relay.cancel_leg(cx);
            cx.router.close(cx.client, end, cx.host.now());
        }
    }
}

/// A request's body as its chunks arrive, whether it is buffered or streamed to the replica.
#[derive(Default)]
pub struct Upload {
    /// The `content-length`, or 0.
    pub announced: u64,
    /// The bytes so far. A compressed body counts at its inflated size once that is known.
    pub arrived: u64,
    pub is_complete: bool,
    /// The length of the host's buffer, if the last chunk was paused.
    pub buffered: Option<usize>,
    /// Searches a form that is not trusted. An engine reads a form only once all of it is there, so
    /// the form can be forwarded during the search.
    pub form_search: Option<FormSteering>,
}

impl Upload {
    /// Counts a chunk that brings the host's buffer to `length`, and returns the chunk's place there.
    pub fn advance(&mut self, length: usize, is_last: bool) -> Range<usize> {
        let chunk = self.buffered.unwrap_or(0).min(length)..length;
        self.arrived += chunk.len() as u64;
        self.is_complete = is_last;
        chunk
    }

    /// Refuses a form that would steer its engine. `next_bytes` is called only for a form.
    pub fn search_form<B: AsRef<[u8]>>(
        &mut self,
        next_bytes: impl FnOnce() -> B,
    ) -> Result<(), Refusal> {
        let search = self.form_search.as_mut();
        match search.and_then(|search| search.find(next_bytes().as_ref())) {
            Some(field) => Err(Refusal::UntrustedField(field)),
            None => Ok(()),
        }
    }
}
