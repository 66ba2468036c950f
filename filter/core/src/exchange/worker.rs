//! One worker thread: it takes the host's events, and passes each to the exchange that it concerns.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use hashbrown::HashMap;
use prost::Message;

use super::context::{CallKind, Context};
use super::host::{Action, DESTINATION_HEADER, Event, Headers, Host, Property, Side, StreamId};
use super::placeholder::Placeholders;
use super::release::Release;
use super::shim::ShimLink;
use super::state::Exchange;
use super::transfer;
use super::{leg, prefill};
use crate::config::Config;
use crate::inspect::Inspector;
use crate::inspect::reply::{Fault, Prefilled};
use crate::lifecycle::{Outcome, Router};
use crate::model::messages::{ToFilter, ToFilterKind};
use crate::model::{Attempt, BookingHolder, End, RequestId, Time};
use crate::shared::store::Store;

const SIGNING_KEY_NAME: &str = "warmpath/attempt-key";
/// The exchanges are checked for stalls once in this many ticks, and whenever the replicas change.
const TICKS_PER_SWEEP: u8 = 10;
/// The most streams that one event acts on. Envoy carries out those actions after the event, and each
/// one that causes an event takes the rest a level deeper, until the VM's stack overflows.
const BATCH: usize = 64;

/// What is to be done for one exchange.
enum Task {
    Release(RequestId, Outcome),
    RefuseUpload(RequestId, Outcome),
    CheckForStall(StreamId),
    Evict(RequestId),
}

/// Handles all HTTP exchanges of one of the proxy's threads.
pub struct Worker {
    cx: Context,
    /// By their clients' streams.
    exchanges: HashMap<StreamId, Box<Exchange>>,
    /// The client of each stream that a relay has sent to a replica.
    legs: HashMap<StreamId, StreamId>,
    placeholders: Placeholders,
    backlog: VecDeque<Task>,
    /// The calls that await their replies, by token.
    calls: HashMap<u32, CallKind>,
    /// The queue on which other workers ask this one to cancel a booking.
    mailbox: u32,
    ticks_until_sweep: u8,
}

impl Worker {
    /// Joins the other workers in the host's shared data. `document` is the source of `config`.
    pub fn new(
        host: Rc<impl Host>,
        config: Config,
        document: Vec<u8>,
        configured_at: Time,
    ) -> Self {
        let now = host.now();
        let mut router = Router::new(&config, host.shared_data(), now.as_nanos(), now);
        let name = format!("warmpath/{}/{:?}", router.table(), router.worker_id());
        let mailbox = host.open_queue(&name);
        router.set_mailbox(mailbox);
        router.set_linked(true);
        // The first worker's key is used by all workers, and by the modules that replace this one.
        let drawn = host.random();
        let _ = host.shared_data().swap(SIGNING_KEY_NAME, &drawn, None);
        let shared_key = host.shared_data().get(SIGNING_KEY_NAME).bytes;
        let cx = Context {
            stream: 0,
            client: 0,
            id: 0,
            shim: ShimLink::new(host.clone(), &config, document, configured_at),
            signing_key: shared_key.try_into().unwrap_or(drawn),
            reentry_address: config.envoy.reentry_address.to_string(),
            inspector: Inspector::with_memo(&host.random()),
            host,
            config,
            router,
            pacer: Default::default(),
            key_checker: Default::default(),
            unsent_calls: Vec::new(),
            to_wake: Vec::new(),
            relay_from: HashMap::new(),
            was_token: false,
            ticked_at: now,
        };
        Self {
            cx,
            exchanges: HashMap::new(),
            legs: HashMap::new(),
            placeholders: Placeholders::default(),
            backlog: VecDeque::new(),
            calls: HashMap::new(),
            mailbox,
            ticks_until_sweep: 0,
        }
    }

    /// Whether no exchange is open, and the router holds nothing for any request.
    pub fn is_idle(&self) -> bool {
        self.exchanges.is_empty()
            && self.legs.is_empty()
            && self.placeholders.is_empty()
            && self.cx.router.open_requests() == 0
    }

    /// Whether a stream whose headers have just arrived is one that this worker has called for. A host
    /// that has several workers on one thread, for an old and a new configuration, gives it to this one.
    pub fn has_called(&self, stream: StreamId) -> bool {
        let attempt = self.attempt_in(&self.cx.host.headers(stream, Side::Request));
        let route = || self.cx.host.property(stream, Property::RouteName);
        attempt.is_some_and(|attempt| attempt.holder.owner == self.cx.router.worker_id())
            && route().as_deref() == Some(Attempt::LEG_ROUTE.as_bytes())
    }

    /// Handles an event of a stream, and tells what becomes of the message that the event is about.
    pub fn on_stream_event(&mut self, stream: StreamId, event: Event) -> Action {
        let action = match (event, self.legs.get(&stream)) {
            (Event::RequestHeaders { has_body }, _) => self.open(stream, has_body),
            (_, Some(&client)) => self.on_leg_event(client, stream, event),
            (Event::End, _) => {
                match self.visit(stream, Exchange::prepare_restart) {
                    true => self.ticks_until_sweep = 0,
                    false => self.close(stream),
                }
                self.on_client_event(stream, event)
            }
            _ => self.on_client_event(stream, event),
        };
        // After the first token, a chunk changes nothing for other requests.
        if !mem::take(&mut self.cx.was_token) {
            self.flush();
        }
        action
    }

    /// Does the periodic work. The host calls this once every [`TICK`](crate::lifecycle::TICK).
    pub fn on_tick(&mut self) {
        let now = self.cx.host.now();
        self.cx.ticked_at = now;
        self.cx.shim.check(&mut self.cx.router);
        self.cx.router.tick(now);
        let refused = self.cx.router.review_uploads(now).into_iter();
        self.backlog
            .extend(refused.map(|(id, outcome)| Task::RefuseUpload(id, outcome)));
        if self.ticks_until_sweep == 0 {
            self.backlog
                .extend(self.exchanges.keys().copied().map(Task::CheckForStall));
            self.ticks_until_sweep = TICKS_PER_SWEEP;
        }
        self.work_off_backlog();
        self.cx.pacer.tick();
        while let Some(stream) = self.cx.pacer.next() {
            self.visit(stream, Exchange::on_turn_to_read);
        }
        self.ticks_until_sweep -= 1;
        let has_report = self.cx.router.has_report();
        self.cx.shim.poll(&mut self.cx.router, has_report);
        self.flush();
    }

    /// The worker's queue has messages.
    pub fn on_queue_ready(&mut self) {
        // Each message causes an event, so those that are left over are not forgotten.
        for _ in 0..BATCH {
            let Some(message) = self.cx.host.dequeue(self.mailbox) else {
                break;
            };
            if let Some(holder) = BookingHolder::from_bytes(&message) {
                self.visit_request(holder.request, Exchange::abort_prefill);
                self.cx.router.cancel_booking(holder, self.cx.host.now());
            }
            self.placeholders.receive(&*self.cx.host, &message);
        }
        self.work_off_backlog();
        self.send_calls();
        let count = self.cx.to_wake.len().min(BATCH);
        for client in Vec::from_iter(self.cx.to_wake.drain(..count)) {
            self.visit(client, leg::on_wake);
            // One at a time, so that only one body is in the worker's memory.
            self.send_calls();
        }
        self.flush();
    }

    /// A [call](Host::call) has ended. `status` is 0 if it got no reply.
    pub fn on_call_reply(&mut self, token: u32, status: u16, body: &[u8]) {
        if let Some(kind) = self.calls.remove(&token) {
            self.end_call(kind, status, body);
        }
        self.flush();
    }

    /// The shim has sent a message.
    pub fn on_link_message(&mut self, message: &[u8]) {
        if let Some(message) = ToFilter::decode(message).ok().and_then(|down| down.kind) {
            if let ToFilterKind::Membership(_) = message {
                self.ticks_until_sweep = 0;
            }
            self.cx.shim.receive(&mut self.cx.router, message);
            self.flush();
        }
    }

    /// The link to the shim has closed, with a gRPC status and its message.
    pub fn on_link_closed(&mut self, link: u32, status: u32, reason: &str) {
        self.cx.shim.closed(link, status, reason);
        self.cx.shim.check(&mut self.cx.router);
    }

    /// The host is dropping this worker, whose streams have all ended.
    pub fn shut_down(&mut self) {
        self.cx.shim.shut_down(&mut self.cx.router);
    }

    fn on_client_event(&mut self, stream: StreamId, event: Event) -> Action {
        let action = self.visit(stream, |exchange, cx| {
            Some(match (event, &mut exchange.relay) {
                (Event::End | Event::RequestHeaders { .. }, _) => Action::Continue,
                (_, Some(relay)) => relay.downstream.on_event(cx, event),
                (Event::RequestBody { length, is_last }, _) => {
                    exchange.on_request_body(cx, length, is_last)
                }
                (Event::RequestTrailers, _) => {
                    exchange.on_request_body(cx, exchange.upload.buffered.unwrap_or(0), true)
                }
                (Event::ReplyHeaders { has_body }, _) => exchange.on_reply_headers(cx, has_body),
                (Event::ReplyBody { length, is_last }, _) => {
                    cx.was_token = exchange.is_streaming();
                    exchange.on_reply_body(cx, length, is_last)
                }
            })
        });
        action.unwrap_or_else(|| {
            self.placeholders
                .on_event(&*self.cx.host, self.mailbox, stream, event)
        })
    }

    fn on_leg_event(&mut self, client: StreamId, stream: StreamId, event: Event) -> Action {
        if let Event::End = event {
            self.legs.remove(&stream);
        }
        // A leg that has been cancelled is about to be reset.
        let action = self.visit(client, |exchange, cx| {
            (cx.stream == stream).then(|| leg::on_event(exchange, cx, event))
        });
        action.unwrap_or(Action::Pause)
    }

    /// Passes an event to the exchange that is sending the request `id`, if one still is.
    fn visit_request<T: Default>(
        &mut self,
        id: RequestId,
        event: impl FnOnce(&mut Exchange, &mut Context) -> T,
    ) -> T {
        let client = self.legs.get(&id).copied().unwrap_or(id);
        self.visit(client, |exchange, cx| match exchange.id == id {
            true => event(exchange, cx),
            false => T::default(),
        })
    }

    /// Passes an event to a client's exchange. Returns the default if the stream has none.
    fn visit<T: Default>(
        &mut self,
        stream: StreamId,
        event: impl FnOnce(&mut Exchange, &mut Context) -> T,
    ) -> T {
        let Some(exchange) = self.exchanges.get_mut(&stream) else {
            return T::default();
        };
        let leg = exchange.relay.as_ref().and_then(|relay| relay.leg);
        (self.cx.client, self.cx.stream, self.cx.id) = (stream, leg.unwrap_or(stream), exchange.id);
        event(exchange, &mut self.cx)
    }

    fn attempt_in(&self, headers: &Headers) -> Option<Attempt> {
        Attempt::verify(headers.get(Attempt::HEADER)?, &self.cx.signing_key)
    }

    fn open(&mut self, stream: StreamId, has_body: bool) -> Action {
        let headers = self.cx.host.headers(stream, Side::Request);
        let mut attempt = self.attempt_in(&headers);
        let route = attempt
            .as_ref()
            .and_then(|_| self.cx.host.property(stream, Property::RouteName));
        let is_on = |name: &str| route.as_deref() == Some(name.as_bytes());
        if let Some(attempt) = attempt.take_if(|_| is_on(Attempt::LEG_ROUTE)) {
            return self.open_leg(stream, headers, attempt);
        } else if is_on(Attempt::PLACEHOLDER_ROUTE) {
            self.placeholders.open(stream);
            return Action::Continue;
        }
        let restarted = attempt.take_if(|_| headers.text(":authority") == Attempt::RETRY_HOST);
        let earlier = restarted.as_ref().and_then(|Attempt { holder, .. }| {
            let is_own = holder.owner == self.cx.router.worker_id();
            let is_restarting = self.exchanges.get(&holder.request)?.is_restarting();
            (is_own && is_restarting).then(|| self.exchanges.remove(&holder.request))?
        });
        let exchange = earlier.unwrap_or_else(|| Exchange::new(stream));
        self.exchanges.insert(stream, exchange);
        self.visit(stream, |exchange, cx| match restarted {
            Some(attempt) if headers.get(DESTINATION_HEADER).is_none() => {
                exchange.on_restart_after_crash(cx, attempt, has_body)
            }
            Some(attempt) => exchange.on_restart(cx, &headers, attempt, has_body),
            None => exchange.on_request_headers(cx, headers, attempt, has_body),
        })
    }

    /// Takes a stream on the relay listener, which a filter has sent with `attempt`.
    fn open_leg(&mut self, stream: StreamId, headers: Headers, attempt: Attempt) -> Action {
        let BookingHolder {
            owner,
            request: client,
            ..
        } = attempt.holder;
        let is_own = owner == self.cx.router.worker_id();
        let adopt = |exchange: &mut Exchange, cx: &mut Context| {
            leg::adopt(exchange, cx, stream, headers, attempt)
        };
        let Some(action) = is_own.then(|| self.visit(client, adopt)).flatten() else {
            // Its client has left, or belongs to a module that this one has replaced.
            self.cx.host.send_local_reply(stream, 421, &[], "");
            return Action::Pause;
        };
        self.legs.insert(stream, client);
        action
    }

    fn send_calls(&mut self) {
        for (kind, call) in mem::take(&mut self.cx.unsent_calls) {
            match self.cx.host.call(&call) {
                Some(token) => self.calls.extend([(token, kind)]),
                None => self.end_call(kind, 0, &[]),
            }
        }
    }

    fn close(&mut self, stream: StreamId) {
        self.visit(stream, Exchange::close);
        self.exchanges.remove(&stream);
    }

    fn work_off_backlog(&mut self) {
        let count = self.backlog.len().min(BATCH);
        for task in Vec::from_iter(self.backlog.drain(..count)) {
            match task {
                Task::Release(id, outcome) => {
                    self.visit_request(id, |exchange, cx| exchange.on_released(cx, outcome));
                }
                Task::RefuseUpload(id, outcome) => {
                    self.visit_request(id, |exchange, cx| exchange.apply(cx, outcome));
                }
                Task::CheckForStall(stream) => self.check_for_stall(stream),
                Task::Evict(id) => self.visit_request(id, |exchange, cx| match exchange.relay {
                    Some(_) => leg::evict(exchange, cx),
                    None => exchange.evict(cx),
                }),
            }
        }
    }

    fn check_for_stall(&mut self, stream: StreamId) {
        self.visit(stream, |exchange, cx| match exchange.relay {
            Some(_) => leg::check_for_stall(exchange, cx),
            None => exchange.check_for_stall(cx),
        });
        self.visit(stream, Exchange::report_progress);
        // A restart follows at once, unless an earlier filter has answered the new stream.
        if self.visit(stream, |exchange, _| exchange.is_restarting()) {
            self.close(stream);
        }
    }

    fn end_call(&mut self, kind: CallKind, status: u16, body: &[u8]) {
        match kind {
            CallKind::KeyProbe(id, index) => self.visit_request(id, |exchange, cx| {
                exchange.on_key_probe_reply(cx, index, status);
            }),
            CallKind::Prefill(id) => {
                let fault = prefill::fault_in(status, body);
                let was_needed = self.visit_request(id, |exchange, cx| {
                    exchange.on_prefill_reply(cx, fault, status, body)
                });
                let output_tokens = Some(0);
                let end = match fault {
                    None => End::Answered { output_tokens },
                    Some(Fault::Failed) if was_needed => End::Failed,
                    Some(_) => End::Declined,
                };
                self.cx.router.prefill_ended(id, end, self.cx.host.now());
            }
            CallKind::AbortPrefill => {}
            CallKind::Relay(client, number) => self.visit(client, |exchange, cx| {
                leg::on_call_reply(exchange, cx, number, status, body);
            }),
            CallKind::RemotePrefill(id, release) => {
                self.end_remote_prefill(id, release, transfer::read_reply(status, body));
            }
            // Only the expected refusal shows that an engine has read the call.
            CallKind::Release(_) if status == 400 => {}
            CallKind::Release(release) => transfer::free_blocks(&mut self.cx, release),
        }
    }

    fn end_remote_prefill(
        &mut self,
        id: StreamId,
        mut release: Box<Release>,
        reply: Result<Prefilled, Fault>,
    ) {
        if let Ok(prefilled) = &reply {
            release.name_blocks(&prefilled.params);
        }
        if self.visit_request(id, |exchange, _| exchange.awaits_prefill()) {
            let reply = reply.map(|prefilled| (prefilled, release));
            return self.visit_request(id, |exchange, cx| exchange.on_prefilled(cx, reply));
        }
        // The client has left, or the request has gone on without the blocks.
        let output_tokens = Some(0);
        let end = match reply {
            Ok(_) => End::Answered { output_tokens },
            Err(Fault::Failed) => End::Failed,
            Err(_) => End::Declined,
        };
        self.cx.router.prefill_ended(id, end, self.cx.host.now());
        if reply.is_ok() {
            transfer::free_blocks(&mut self.cx, release);
        }
    }

    /// Carries out what an event has left to do for other requests, other workers and the shim.
    fn flush(&mut self) {
        for holder in self.cx.router.take_outbox() {
            self.cx.shim.cancel_booking(holder, false);
        }
        let released = self.cx.router.take_released();
        let evicted = self.cx.router.take_evicted();
        if !released.is_empty() || !evicted.is_empty() {
            // This event may itself come from a batch, so it must not start on the next one.
            let is_first = self.backlog.is_empty();
            self.backlog.extend(
                released
                    .into_iter()
                    .map(|(id, outcome)| Task::Release(id, outcome)),
            );
            self.backlog.extend(evicted.into_iter().map(Task::Evict));
            if is_first {
                self.work_off_backlog();
            }
        }
        let Context {
            unsent_calls,
            to_wake,
            ..
        } = &self.cx;
        if !unsent_calls.is_empty() || !to_wake.is_empty() || !self.backlog.is_empty() {
            // Any message causes the event in which that work is done.
            self.cx.host.enqueue(self.mailbox, &[0]);
        }
        if self.cx.shim.is_open() && self.cx.router.has_urgent_report() {
            self.cx.shim.poll(&mut self.cx.router, true);
        }
    }
}
