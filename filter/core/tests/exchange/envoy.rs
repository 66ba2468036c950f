//! Plays Envoy around one worker: its buffering, its deferred actions and its `custom_response`
//! filter. It also plays a shim that acknowledges reports, and grants only what a test tells it to.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use prost::Message as _;
use serde_json::{Value, json};
use warmpath_core::TICK;
use warmpath_core::config::Config;
use warmpath_core::exchange::{Action, Call, Event, Property, Side, StreamId, Worker};
use warmpath_core::model::messages::{
    AliasFallback, Grant, Member, Membership, ModelCard, PoolReport, QueueDecisions, RequestRecord,
    ToFilter, ToFilterKind, ToShimKind,
};
use warmpath_core::model::{Attempt, Time};

use crate::host::{Deferred, FakeHost, Message, Stream, owned};

pub const COMPLETIONS: &str = "/v1/completions";
pub const DESTINATION: &str = "x-gateway-destination-endpoint";
pub const REENTRY: &str = "127.0.0.1:9191";
pub const STREAMED: &str = r#"{"model": "m", "prompt": "Once upon a time", "stream": true}"#;
pub const UNSTREAMED: &str = r#"{"model": "m", "prompt": "Once upon a time"}"#;
pub const TOKEN: &str = "data: {\"choices\": [{\"text\": \"a\"}]}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";
pub const ERROR: &str = "data: {\"error\": {\"message\": \"dead\", \"code\": 500}}\n\n";
pub const CHUNKED: (&str, &str) = ("transfer-encoding", "chunked");

pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub struct Envoy {
    pub host: Rc<FakeHost>,
    worker: Worker,
    membership: Membership,
    /// All that the shim has heard of the pool.
    pub reports: Vec<PoolReport>,
    /// All that it has heard of requests and fallbacks, and how many refusals it has been told of.
    pub records: Vec<RequestRecord>,
    pub fallbacks: Vec<AliasFallback>,
    pub refusals: u64,
    reports_read: u64,
    /// A frozen shim reads nothing.
    pub is_shim_frozen: bool,
    /// Whether an earlier filter answers the streams that are restarted.
    pub drops_restarts: bool,
    /// The streams that the relay's calls have become.
    pub legs: Vec<StreamId>,
    calls_seen: usize,
    /// The clients of the placeholders.
    placeholders: BTreeMap<StreamId, StreamId>,
    /// What the next stream starts with.
    pub next_properties: Vec<(Property, String)>,
}

impl Envoy {
    /// A worker that is linked to a shim, and knows of so many replicas of the model `m`.
    pub fn new(mut settings: Value, replicas: u32) -> Self {
        settings["replicas"] = json!(["http://unused"]);
        settings["late_binding"] = json!(false);
        let config = Config::from_document(&settings).unwrap();
        let member = |slot| Member {
            slot,
            generation: 1,
            address: format!("127.0.0.1:{}", 8000 + slot),
            url: format!("http://r{slot}:80"),
            name: format!("r{slot}"),
            max_ongoing_requests: settings["max_ongoing_requests"].as_u64().map(|n| n as u32),
            reachable: true,
            models: vec!["m".into()],
            cache_tokens: 100_000,
            ..Member::default()
        };
        let host = Rc::<FakeHost>::default();
        host.now.set(Time::after_origin(Duration::from_secs(1000)));
        let mut envoy = Self {
            worker: Worker::new(host.clone(), config, Vec::new(), host.now.get()),
            host,
            membership: Membership {
                pool: "default".into(),
                members: (0..replicas).map(member).collect(),
                models: vec!["m".into()],
                ..Membership::default()
            },
            reports: Vec::new(),
            records: Vec::new(),
            fallbacks: Vec::new(),
            refusals: 0,
            reports_read: 0,
            is_shim_frozen: false,
            drops_restarts: false,
            legs: Vec::new(),
            calls_seen: 0,
            placeholders: BTreeMap::new(),
            next_properties: Vec::new(),
        };
        envoy.tick();
        envoy.publish(|_| {});
        envoy
    }

    /// One replica that takes one request, and that request.
    pub fn full() -> (Self, StreamId) {
        let mut envoy = Self::new(json!({"max_ongoing_requests": 1}), 1);
        let running = envoy.post(COMPLETIONS, &[], STREAMED);
        (envoy, running)
    }

    // The client.

    /// Sends a request's headers.
    pub fn open(&mut self, method: &str, path: &str, headers: Pairs, has_body: bool) -> StreamId {
        let pseudo = [(":method", method), (":path", path), (":authority", "llm")];
        let headers = owned(&[&pseudo, headers].concat());
        self.start(headers, "warmpath-waiting", has_body, false)
    }

    pub fn send(&mut self, id: StreamId, chunk: impl AsRef<[u8]>, is_last: bool) {
        self.chunk(id, Side::Request, chunk.as_ref(), is_last);
    }

    pub fn send_trailers(&mut self, id: StreamId) {
        self.host.stream(id).request.is_complete = true;
        self.event(id, Side::Request, Event::RequestTrailers);
    }

    pub fn post(&mut self, path: &str, headers: Pairs, body: impl AsRef<[u8]>) -> StreamId {
        let length = body.as_ref().len().to_string();
        let headers = [headers, &[("content-length", &length)]].concat();
        let id = self.open("POST", path, &headers, true);
        self.send(id, body, true);
        id
    }

    pub fn leave(&mut self, id: StreamId) {
        self.end(id);
        self.settle();
    }

    // The replica.

    /// The first of the request's destinations begins its reply.
    pub fn begin_reply(&mut self, id: StreamId, status: u16, headers: Pairs) {
        let address = self.destination(id).expect("the request was not sent");
        let mut stream = self.host.stream(id);
        stream.set(Property::UpstreamAddress, &address);
        stream.set(Property::ReplyDetails, "via_upstream");
        stream.reply.headers = owned(&[&[(":status", &*status.to_string())], headers].concat());
        drop(stream);
        self.event(id, Side::Reply, Event::ReplyHeaders { has_body: true });
    }

    pub fn reply_chunk(&mut self, id: StreamId, chunk: impl AsRef<[u8]>, is_last: bool) {
        self.chunk(id, Side::Reply, chunk.as_ref(), is_last);
    }

    pub fn reply(&mut self, id: StreamId, status: u16, body: &str) {
        self.begin_reply(id, status, &[CHUNKED]);
        self.reply_chunk(id, body, true);
    }

    /// Answers a streamed request with one token.
    pub fn complete(&mut self, id: StreamId) {
        self.reply(id, 200, &[TOKEN, DONE].concat());
    }

    pub fn break_off(&mut self, id: StreamId) {
        let details = "upstream_reset_after_response_started{connection_termination}";
        self.host.stream(id).set(Property::ReplyDetails, details);
        self.leave(id);
    }

    /// Envoy sends the request to this host, and not to the first of its destinations.
    pub fn redirect(&mut self, id: StreamId, address: &str) {
        let headers = &mut self.host.stream(id).request.headers;
        headers.insert(0, (DESTINATION.into(), address.into()));
    }

    /// The request arrives on the re-entry listener, as a new stream.
    pub fn reenter(&mut self, id: StreamId) -> StreamId {
        let mut request = self.request(id);
        request.headers.retain(|(name, _)| name != DESTINATION);
        request.headers.retain(|(name, _)| name != ":authority");
        let again = self.start(request.headers, "warmpath-reentry", true, false);
        self.send(again, request.body, true);
        again
    }

    /// The reply that the re-entry listener has made for `again` reaches the stream that was retried.
    pub fn pass_back(&mut self, again: StreamId, id: StreamId) {
        let Message { headers, body, .. } = self.stream(again).reply;
        let headers = Vec::from_iter(headers.iter().map(|(name, value)| (&**name, &**value)));
        self.redirect(id, REENTRY);
        self.begin_reply(id, self.status(again).unwrap(), &headers[1..]);
        self.reply_chunk(id, body, true);
    }

    pub fn answer_call(&mut self, index: u32, status: u16, body: &str) {
        self.worker.on_call_reply(index, status, body.as_bytes());
        self.settle();
    }

    // The shim and the clock.

    pub fn tell(&mut self, kind: ToFilterKind) {
        let message = ToFilter { kind: Some(kind) }.encode_to_vec();
        self.worker.on_link_message(&message);
        self.settle();
    }

    pub fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) {
        change(&mut self.membership.members);
        let models = self
            .membership
            .members
            .iter()
            .flat_map(|member| &member.models);
        let card = |id: &String| ModelCard {
            id: id.clone(),
            json: json!({"id": id}).to_string(),
        };
        self.membership.catalog = BTreeSet::from_iter(models).into_iter().map(card).collect();
        self.membership.version += 1;
        self.tell(ToFilterKind::Membership(self.membership.clone()));
    }

    pub fn grant(&mut self, request: StreamId) {
        self.tell(ToFilterKind::QueueDecisions(QueueDecisions {
            pool: "default".into(),
            grants: vec![Grant {
                request,
                ..Grant::default()
            }],
            ..QueueDecisions::default()
        }));
    }

    pub fn tick(&mut self) {
        self.host.now.set(self.host.now.get() + TICK);
        self.worker.on_tick();
        self.settle();
    }

    pub fn wait(&mut self, seconds: u32) {
        (0..seconds * 10).for_each(|_| self.tick());
    }

    // What a test can see.

    pub fn stream(&self, id: StreamId) -> Stream {
        self.host.stream(id).clone()
    }

    pub fn request(&self, id: StreamId) -> Message {
        self.stream(id).request
    }

    /// The host that the request has gone to.
    pub fn destination(&self, id: StreamId) -> Option<String> {
        let request = Some(self.request(id)).filter(|request| request.has_passed)?;
        Some(request.header(DESTINATION)?.split(',').next()?.into())
    }

    /// The status that has reached the client.
    pub fn status(&self, id: StreamId) -> Option<u16> {
        let reply = Some(self.stream(id).reply).filter(|reply| reply.has_passed)?;
        reply.header(":status")?.parse().ok()
    }

    /// The status and the code of the error that the client got.
    #[track_caller]
    pub fn refusal(&self, id: StreamId) -> (u16, String) {
        let body: Value = serde_json::from_slice(&self.stream(id).reply.body).unwrap();
        let code = body["error"]["code"].as_str().unwrap();
        (self.status(id).unwrap(), code.into())
    }

    pub fn calls(&self) -> Vec<Call> {
        self.host.calls.borrow().clone()
    }

    /// The requests that are booked on each replica, as the shim sees them after the next report.
    pub fn loads(&mut self) -> Vec<u64> {
        self.tick();
        let pages = self.reports.iter().flat_map(|report| &report.pages);
        let loads = pages.flat_map(|page| &page.replicas);
        let latest = BTreeMap::from_iter(loads.map(|load| (load.slot, load.requests)));
        let slots = self.membership.members.iter().map(|member| member.slot);
        Vec::from_iter(slots.map(|slot| latest.get(&slot).copied().unwrap_or(0)))
    }

    /// The records of the whole requests that have ended, after the next report.
    pub fn ended(&mut self) -> Vec<RequestRecord> {
        self.tick();
        let is_whole = |it: &&RequestRecord| it.ended_nanos.is_some() && !it.is_reentry;
        self.records.iter().filter(is_whole).cloned().collect()
    }

    /// The failures that have been counted against any replica.
    pub fn failures(&mut self) -> u64 {
        self.tick();
        let traffic = self
            .reports
            .iter()
            .flat_map(|report| report.traffic.values());
        traffic.map(|traffic| traffic.failures).sum()
    }

    #[track_caller]
    pub fn assert_idle(&mut self) {
        assert!(self.worker.is_idle(), "a record is left");
        assert_eq!(self.loads().iter().sum::<u64>(), 0, "a booking is left");
    }

    // Envoy itself.

    fn start(
        &mut self,
        headers: Vec<(String, String)>,
        route: &str,
        has_body: bool,
        is_restart: bool,
    ) -> StreamId {
        let mut stream = Stream::default();
        (stream.request.headers, stream.is_restart) = (headers, is_restart);
        stream.request.is_complete = !has_body;
        stream.properties = std::mem::take(&mut self.next_properties);
        stream.set(Property::RouteName, route);
        stream.set(Property::ClusterName, "warmpath");
        stream.set(Property::ClientAddress, "10.0.0.7:40000");
        let id = self.host.streams.borrow().len() as StreamId + 1;
        self.host.streams.borrow_mut().insert(id, stream);
        self.event(id, Side::Request, Event::RequestHeaders { has_body });
        id
    }

    fn chunk(&mut self, id: StreamId, side: Side, chunk: &[u8], is_last: bool) {
        let mut stream = self.host.stream(id);
        if stream.is_over {
            return;
        }
        let message = stream.side(side);
        message.is_complete = is_last;
        let buffer = message.buffer.get_or_insert_default();
        buffer.extend(chunk);
        let length = buffer.len();
        // A chunk that continues is stranded if it went to the buffer of a reply that was resumed.
        let needs_resumption =
            side == Side::Reply && message.is_buffering && message.has_passed && length > 0;
        drop(stream);
        let event = match side {
            Side::Request => Event::RequestBody { length, is_last },
            Side::Reply => Event::ReplyBody { length, is_last },
        };
        let action = self.worker.on_stream_event(id, event);
        assert!(
            !needs_resumption || action == Action::Pause,
            "a chunk is stranded"
        );
        self.host.stream(id).side(side).is_buffering = action == Action::Pause && !needs_resumption;
        self.obey(id, side, action);
    }

    fn event(&mut self, id: StreamId, side: Side, event: Event) {
        let action = self.worker.on_stream_event(id, event);
        self.obey(id, side, action);
    }

    fn obey(&mut self, id: StreamId, side: Side, action: Action) {
        if action == Action::Continue {
            self.pass(id, side);
        }
        self.settle();
    }

    fn pass(&mut self, id: StreamId, side: Side) {
        let mut stream = self.host.stream(id);
        let is_marked = side == Side::Reply && stream.reply.header("x-warmpath-retry").is_some();
        if is_marked && !stream.is_restart {
            stream.set(Property::ReplyDetails, "internal_redirect");
            drop(stream);
            return self.restart(id);
        }
        stream.side(side).pass();
        let is_over = side == Side::Reply && stream.reply.is_complete;
        let is_relayed =
            side == Side::Request && stream.request.header(DESTINATION) == Some(Attempt::RELAY);
        drop(stream);
        if is_over {
            self.end(id);
            if let Some(client) = self.placeholders.remove(&id) {
                self.reply_chunk(client, "", true);
            }
        } else if is_relayed && self.host.stream(id).is_rerouted {
            self.hold_open(id);
        }
    }

    /// Answers a relayed client through the relay listener's placeholder.
    fn hold_open(&mut self, client: StreamId) {
        let id = self.start(
            self.request(client).headers,
            Attempt::PLACEHOLDER_ROUTE,
            false,
            false,
        );
        self.begin_reply(id, 200, &[]);
        self.reply_chunk(id, ".", false);
        self.reply_chunk(id, "", true);
        self.placeholders.insert(id, client);
        self.host.stream(client).reply.headers = self.stream(id).reply.headers;
        self.event(client, Side::Reply, Event::ReplyHeaders { has_body: true });
        self.reply_chunk(client, ".", false);
    }

    /// A call to the relay listener arrives there as a stream.
    fn deliver_call(&mut self, call: Call) {
        if call.cluster == Attempt::RELAY {
            let leg = self.start(call.headers, Attempt::LEG_ROUTE, true, false);
            self.legs.push(leg);
            self.send(leg, call.body, true);
        }
    }

    /// Does what the `custom_response` filter does with a marked reply.
    fn restart(&mut self, id: StreamId) {
        self.end(id);
        if self.drops_restarts {
            return;
        }
        let mut request = self.request(id);
        let replaced = [":method", ":authority", "content-length"];
        request
            .headers
            .retain(|(name, _)| !replaced.contains(&&**name));
        request.headers.extend(owned(&[
            (":method", "GET"),
            (":authority", "warmpath.retry"),
        ]));
        let again = self.start(request.headers, "warmpath", true, true);
        self.host.stream(id).restarted_as = Some(again);
        self.send(again, request.body, true);
    }

    fn end(&mut self, id: StreamId) {
        if !self.host.stream(id).is_over {
            self.worker.on_stream_event(id, Event::End);
            self.host.stream(id).is_over = true;
            let held = self
                .placeholders
                .extract_if(.., |_, client| *client == id)
                .next();
            held.into_iter()
                .for_each(|(placeholder, _)| self.end(placeholder));
        }
    }

    fn local_reply(&mut self, id: StreamId, headers: Vec<(String, String)>, body: &str) {
        let mut stream = self.host.stream(id);
        let has_begun = !stream.reply.headers.is_empty();
        if stream.reply.has_passed {
            stream.is_reset = true;
            drop(stream);
            return self.end(id);
        }
        stream.reply = Message::default();
        stream.reply.headers = headers;
        stream.set(Property::ReplyDetails, "");
        // In place of held headers, Envoy sends the reply past the filters.
        if has_begun {
            (stream.reply.has_passed, stream.reply.body) = (true, body.into());
            drop(stream);
            return self.end(id);
        }
        drop(stream);
        self.event(id, Side::Reply, Event::ReplyHeaders { has_body: true });
        self.reply_chunk(id, body, true);
    }

    /// Runs all that is pending.
    fn settle(&mut self) {
        let host = self.host.clone();
        loop {
            let waiting = host.deferred.borrow().len();
            assert!(
                waiting < 500,
                "{waiting} actions would overflow the VM's stack"
            );
            let deferred = host.deferred.borrow_mut().pop_front();
            if let Some((id, action)) = deferred {
                match action {
                    _ if host.stream(id).is_over => {}
                    Deferred::Resume(side) => self.pass(id, side),
                    Deferred::LocalReply(headers, body) => self.local_reply(id, headers, &body),
                    Deferred::Reset => {
                        host.stream(id).is_reset = true;
                        self.end(id);
                    }
                }
            } else if !host.queue.borrow().is_empty() {
                host.is_in_queue_event.set(true);
                self.worker.on_queue_ready();
                host.is_in_queue_event.set(false);
            } else if self.calls_seen < host.calls.borrow().len() {
                self.calls_seen += 1;
                self.deliver_call(self.calls().swap_remove(self.calls_seen - 1));
            } else if !self.is_shim_frozen && !host.sent_to_shim.borrow().is_empty() {
                let message = host.sent_to_shim.borrow_mut().pop_front().unwrap();
                self.read_as_shim(message);
            } else {
                return;
            }
        }
    }

    fn read_as_shim(&mut self, message: ToShimKind) {
        match message {
            ToShimKind::Hello(_) => self.reports_read = 0,
            ToShimKind::Report(report) => {
                self.reports.extend(report.pools.into_values());
                self.records.extend(report.requests);
                self.fallbacks.extend(report.fallbacks);
                self.refusals += report.refusals.values().sum::<u64>();
                self.reports_read += 1;
                self.tell(ToFilterKind::Acknowledged(self.reports_read));
            }
        }
    }
}
