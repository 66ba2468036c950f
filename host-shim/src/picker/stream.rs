//! One ext_proc stream, which is one HTTP exchange. It turns the gateway's messages into the core's
//! events, and the core's actions into answers.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

use prost_types::value::Kind;
use prost_types::{Struct, Value};
use serde_json::json;
use warmpath_core::exchange::{DESTINATION_HEADER, Event, Property, Side, Visibility};
use warmpath_core::inspect::reply::Progress;
use warmpath_core::{Attempt, SUBSET};

use super::http_message::{Ending, HttpMessage};
use super::messages::{
    Answer, BodyMode, CommonResponse, HeaderMutation, HeaderValueOption, HttpStatus,
    ImmediateResponse, Part, ProcessingRequest, ProcessingResponse, ProtocolConfiguration,
};
use super::path;

/// The namespaces of metadata: for the destination, for the subset, and for the gateway's access log.
const BALANCER: &str = "envoy.lb";
const SUBSET_HINT: &str = "envoy.lb.subset_hint";
const LOG: &str = "warmpath";
const SERVED: &str = "x-gateway-destination-endpoint-served";
/// What a gateway sends if its `request_attributes` or `response_attributes` name it.
const ATTRIBUTES: [(&str, Property); 4] = [
    ("source.address", Property::ClientAddress),
    ("request.protocol", Property::Protocol),
    ("xds.route_name", Property::RouteName),
    ("response.code_details", Property::ReplyDetails),
];

pub struct Stream {
    request: HttpMessage,
    reply: HttpMessage,
    /// How many endpoints the gateway is given.
    max_destinations: usize,
    /// The last entry of each kind counts.
    properties: Vec<(Property, String)>,
    log_fields: BTreeMap<String, Value>,
    /// Whether the gateway sent no path. It then only asks for a destination, as NGINX Gateway
    /// Fabric does, and waits for the stream's end.
    only_asks: bool,
    /// Whether the core has had the stream's start and not yet its end.
    pub is_open: bool,
    /// Whether the last answer has been made.
    pub is_finished: bool,
    answers: VecDeque<ProcessingResponse>,
    waker: Option<Waker>,
}

impl Stream {
    pub fn new(fallbacks: usize) -> Self {
        Self {
            request: HttpMessage::new(Side::Request),
            reply: HttpMessage::new(Side::Reply),
            max_destinations: 1 + fallbacks,
            properties: vec![(Property::ReplyDetails, "via_upstream".into())],
            log_fields: BTreeMap::new(),
            only_asks: false,
            is_open: false,
            is_finished: false,
            answers: VecDeque::new(),
            waker: None,
        }
    }

    pub fn message(&mut self, side: Side) -> &mut HttpMessage {
        match side {
            Side::Request => &mut self.request,
            Side::Reply => &mut self.reply,
        }
    }

    pub fn property(&self, wanted: Property) -> Option<&str> {
        let (_, value) = self.properties.iter().rfind(|(kind, _)| *kind == wanted)?;
        Some(value)
    }

    pub fn set_log_field(&mut self, key: &str, value: &str) {
        self.log_fields.insert(key.into(), value.into());
    }

    pub fn reply_visibility(&self) -> Visibility {
        match self.reply.mode {
            BodyMode::FullDuplexStreamed => Visibility::Chunks,
            BodyMode::Buffered => Visibility::Whole,
            BodyMode::None => Visibility::Hidden,
        }
    }

    /// Whether the request has gone to a replica whose reply the gateway does not show.
    pub fn is_out_of_sight(&self) -> bool {
        self.request.is_over && self.reply.mode == BodyMode::None
    }

    /// The next answer for the gateway, or `None` after the last.
    pub fn poll_answer(&mut self) -> Poll<Option<ProcessingResponse>> {
        match self.answers.pop_front() {
            None if !self.is_finished => Poll::Pending,
            answer => Poll::Ready(answer),
        }
    }

    /// Sets the task that waits for the next answer.
    pub fn set_waker(&mut self, waker: Option<Waker>) {
        self.waker = waker;
    }

    /// Takes a message of the gateway, and returns the events for the core.
    pub fn receive(&mut self, mut message: ProcessingRequest) -> Vec<Event> {
        if let Some(config) = &message.protocol_config {
            self.set_modes(config);
        }
        self.read_properties(&message);
        match message.part.take().filter(|_| !self.is_finished) {
            None => Vec::new(),
            Some(Part::RequestHeaders(headers)) if self.request.headers.is_empty() => {
                let is_last = headers.end_of_stream;
                let answer = self.request.receive_headers(headers.headers, is_last);
                self.send(answer);
                self.only_asks = self.request.header(":path").is_none();
                match self.only_asks && !is_last {
                    true => Vec::new(),
                    false => self.open(),
                }
            }
            Some(Part::RequestBody(chunk)) if self.only_asks && !self.is_open => {
                self.request.receive_body(&chunk);
                let mut events = self.open();
                events.push(self.body_event(Side::Request));
                events
            }
            Some(Part::RequestHeaders(_)) => self.refuse_setup("send a request's headers once"),
            Some(_) if !self.is_open => self.refuse_setup("set request_header_mode to SEND"),
            Some(Part::RequestBody(chunk)) => {
                self.request.receive_body(&chunk);
                vec![self.body_event(Side::Request)]
            }
            Some(Part::ResponseHeaders(_)) if self.reply.mode == BodyMode::None => {
                self.reply.is_over = true;
                self.send([self.reply.headers_answer(CommonResponse::default())]);
                Vec::new()
            }
            Some(Part::ResponseHeaders(headers)) => {
                let is_last = headers.end_of_stream;
                let answer = self.reply.receive_headers(headers.headers, is_last);
                self.send(answer);
                vec![Event::ReplyHeaders { has_body: !is_last }]
            }
            Some(Part::ResponseBody(_)) if self.reply.headers.is_empty() => {
                self.refuse_setup("set response_header_mode to SEND")
            }
            Some(Part::ResponseBody(chunk)) => {
                self.reply.receive_body(&chunk);
                vec![self.body_event(Side::Reply)]
            }
            Some(Part::RequestTrailers(())) => self.receive_trailers(Side::Request),
            Some(Part::ResponseTrailers(())) => self.receive_trailers(Side::Reply),
        }
    }

    /// The gateway will send no more. Returns the events for the core.
    pub fn half_close(&mut self) -> Vec<Event> {
        if self.only_asks && !self.is_open && !self.is_finished {
            self.request.ending = Some(Ending::Headers);
            return self.open();
        }
        // Any other gateway is done with the exchange, and waits for no answer.
        self.is_finished |= !self.only_asks || self.request.ending.is_none();
        Vec::new()
    }

    /// Lets all that has arrived of a message go on.
    pub fn pass(&mut self, side: Side) {
        if self.is_finished {
            return;
        }
        let mut metadata = None;
        if self.message(side).may_begin() {
            match side {
                Side::Request => metadata = Some(self.address_request()),
                Side::Reply => self.leave_retry_to_client(),
            }
        }
        let mut answers = self.message(side).pass();
        if self.only_asks {
            answers.truncate(usize::from(metadata.is_some()));
        }
        let first = self.answers.len();
        self.send(answers);
        if let Some(answer) = self.answers.get_mut(first) {
            answer.dynamic_metadata = metadata;
        }
        self.is_finished |= match side {
            Side::Request => self.only_asks && self.request.is_over,
            Side::Reply => self.reply.is_over,
        };
    }

    /// Answers the client in place of a replica.
    pub fn answer_locally(&mut self, status: u16, headers: &[(&str, &str)], body: String) {
        let headers = headers
            .iter()
            .filter(|(name, _)| *name != Attempt::RETRY_HEADER)
            .map(|(name, value)| HeaderValueOption::new(name, value.as_bytes(), false));
        self.send([Answer::Immediate(ImmediateResponse {
            status: HttpStatus {
                code: status.into(),
            },
            headers: HeaderMutation {
                set_headers: headers.collect(),
                remove_headers: Vec::new(),
            },
            body,
        })]);
        self.is_finished = true;
    }

    /// Breaks the reply off.
    pub fn reset(&mut self) {
        // agentgateway ends a reply that has begun as if it were complete.
        let kind = self.reply.header("content-type").unwrap_or_default();
        if self.reply.has_begun && kind.starts_with(b"text/event-stream") {
            let error = Progress::default().error_event();
            self.reply.buffer.extend(error.as_bytes());
            self.reply.ending = None;
            self.pass(Side::Reply);
        }
        self.fail(502, "The replica's reply broke off. Try again.");
    }

    fn open(&mut self) -> Vec<Event> {
        if self.only_asks {
            let is_anthropic = self.request.header("anthropic-version").is_some();
            let (method, path) = path::infer(&self.request.buffer, is_anthropic);
            let route = [(":method", method), (":path", path)];
            (self.request.headers).extend(route.map(|(name, value)| (name.into(), value.into())));
            self.reply.mode = BodyMode::None;
        }
        // Some gateways dial any address in this header.
        self.request.set_header(DESTINATION_HEADER, None);
        self.is_open = true;
        let has_body = self.request.ending != Some(Ending::Headers);
        vec![Event::RequestHeaders { has_body }]
    }

    fn set_modes(&mut self, config: &ProtocolConfiguration) {
        let modes = [config.request_body_mode, config.response_body_mode];
        match modes.map(BodyMode::try_from) {
            [Ok(BodyMode::None) | Err(_), _] => {
                self.refuse_setup("set request_body_mode to FULL_DUPLEX_STREAMED or BUFFERED");
            }
            [_, Err(_)] => {
                self.refuse_setup(
                    "set response_body_mode to FULL_DUPLEX_STREAMED, BUFFERED or NONE",
                );
            }
            [Ok(request), Ok(reply)] => (self.request.mode, self.reply.mode) = (request, reply),
        }
    }

    fn read_properties(&mut self, message: &ProcessingRequest) {
        let metadata = |namespace, key| {
            let namespaces = &message.metadata_context.as_ref()?.filter_metadata;
            namespaces.get(namespace)?.fields.get(key)
        };
        let mut found = Vec::new();
        match message.part {
            Some(Part::RequestHeaders(_)) => {
                found.push((Property::Subset, metadata(SUBSET_HINT, SUBSET)));
            }
            Some(Part::ResponseHeaders(_)) => {
                found.push((Property::UpstreamAddress, metadata(BALANCER, SERVED)));
            }
            _ => return,
        }
        for attributes in message.attributes.values() {
            found.extend(ATTRIBUTES.map(|(name, kind)| (kind, attributes.fields.get(name))));
        }
        let found = found.into_iter();
        self.properties
            .extend(found.filter_map(|(kind, value)| Some((kind, text(value?)))));
    }

    fn body_event(&mut self, side: Side) -> Event {
        let message = self.message(side);
        let (length, is_last) = (message.buffer.len(), message.ending.is_some());
        match side {
            Side::Request => Event::RequestBody { length, is_last },
            Side::Reply => Event::ReplyBody { length, is_last },
        }
    }

    fn receive_trailers(&mut self, side: Side) -> Vec<Event> {
        let message = self.message(side);
        if message.is_over {
            let answer = message.trailers_answer();
            self.send([answer]);
            return Vec::new();
        }
        message.ending = Some(Ending::Trailers);
        vec![self.body_event(side)]
    }

    /// Cuts the core's list of destinations to what the gateway takes. Returns the metadata for it.
    fn address_request(&mut self) -> Struct {
        let request = &mut self.request;
        // Only Envoy's retries, which come back to the filter, have a use for this.
        request.set_header(Attempt::HEADER, None);
        let may_retry = request.header("x-envoy-max-retries") != Some(b"0");
        let count = if may_retry { self.max_destinations } else { 1 };
        let listed =
            String::from_utf8_lossy(request.header(DESTINATION_HEADER).unwrap_or_default());
        let listed = Vec::from_iter(listed.split(',').take(count));
        // This holds unless the gateway says which endpoint has served the request.
        let first = listed.first().copied().unwrap_or_default();
        self.properties
            .push((Property::UpstreamAddress, first.into()));
        let destinations = listed.join(",");
        request.set_header(DESTINATION_HEADER, Some(destinations.as_bytes()));
        request.clears_route_cache = true;

        let balancer = BTreeMap::from([(DESTINATION_HEADER.into(), destinations.into())]);
        let namespaces = [
            (BALANCER, balancer),
            (LOG, std::mem::take(&mut self.log_fields)),
        ];
        let namespaces = namespaces.into_iter().filter(|(_, keys)| !keys.is_empty());
        Struct {
            fields: BTreeMap::from_iter(namespaces.map(|(name, keys)| (name.into(), keys.into()))),
        }
    }

    /// The core marks a reply that should be tried again, and no gateway does that for a picker.
    fn leave_retry_to_client(&mut self) {
        let is_marked = self.reply.header(Attempt::RETRY_HEADER).is_some();
        self.reply.set_header(Attempt::RETRY_HEADER, None);
        if is_marked && self.reply.header(":status") == Some(b"200") {
            self.fail(503, "The replica failed before any output. Try again.");
        }
    }

    fn refuse_setup(&mut self, advice: &str) -> Vec<Event> {
        self.fail(
            500,
            &format!("The gateway's ext_proc filter does not suit Warmpath: {advice}."),
        );
        Vec::new()
    }

    /// Answers with an error that OpenAI's and Anthropic's clients both read.
    fn fail(&mut self, status: u16, message: &str) {
        let body = json!({"type": "error", "error": {"type": "api_error", "message": message}});
        let headers = [("content-type", "application/json")];
        self.answer_locally(status, &headers, body.to_string());
    }

    fn send(&mut self, answers: impl IntoIterator<Item = Answer>) {
        if !self.is_finished {
            self.answers
                .extend(answers.into_iter().map(|answer| ProcessingResponse {
                    answer: Some(answer),
                    dynamic_metadata: None,
                }));
        }
        if let Some(waker) = self.waker.take_if(|_| !self.answers.is_empty()) {
            waker.wake();
        }
    }
}

/// A string, or a list of strings joined by commas. Anything else is empty.
fn text(value: &Value) -> String {
    match &value.kind {
        Some(Kind::StringValue(text)) => text.clone(),
        Some(Kind::ListValue(list)) => Vec::from_iter(list.values.iter().map(text)).join(","),
        _ => String::new(),
    }
}
