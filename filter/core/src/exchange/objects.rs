//! Binds what a reply creates, such as a stored response or a resumable stream, to its replica.

use super::context::Context;
use super::draft::Draft;
use super::host::Property;
use crate::inspect::objects::{IdReader, STREAM_HEADER};
use crate::inspect::route::Kind;
use crate::model::Api;

#[derive(Default)]
pub struct ObjectReader {
    /// Makes the reader for a successful reply, if that may contain ids.
    new_reader: Option<fn() -> IdReader>,
    reader: Option<IdReader>,
    /// The name under which the client may come back to the stream.
    stream_name: Option<Vec<u8>>,
}

impl ObjectReader {
    pub fn new(draft: &Draft) -> Self {
        let (route, is_controllable) = (draft.route, draft.request.is_controllable);
        Self {
            new_reader: match route.kind {
                Kind::Opened => Some(IdReader::all),
                Kind::Job => Some(IdReader::first),
                _ if route.api == Api::Responses || is_controllable => Some(IdReader::first),
                _ => None,
            },
            reader: None,
            stream_name: draft
                .headers
                .copy(STREAM_HEADER)
                .filter(|_| route.is_inference()),
        }
    }

    /// Starts on a new reply.
    pub fn begin(&mut self, cx: &mut Context, status: u16) {
        let is_success = (200..300).contains(&status);
        self.reader = self.new_reader.filter(|_| is_success).map(|new| new());
        if is_success {
            self.bind_stream(cx);
        }
    }

    pub fn wants_more(&self) -> bool {
        self.reader.is_some()
    }

    pub fn read(&mut self, cx: &mut Context, chunk: &[u8]) {
        for object in self.reader.iter_mut().flat_map(|reader| reader.read(chunk)) {
            let now = cx.host.now();
            cx.in_flight(|request| request.bind_response(object, now));
        }
        self.reader.take_if(|reader| reader.is_done());
    }

    /// Whether the engine keeps generating after the client has left.
    pub fn is_resumable(&self) -> bool {
        self.stream_name.is_some()
    }

    pub fn bind_stream(&self, cx: &mut Context) {
        if let Some(name) = &self.stream_name {
            let (address, now) = (cx.property(Property::UpstreamAddress), cx.host.now());
            cx.in_flight(|request| request.bind_stream(name, &address, now));
        }
    }
}
