//! The objects that a request names, and those that its reply shows a replica to hold.

use std::cell::RefCell;

use proxy_wasm::types::BufferType;
use warmpath_core::inspect::objects::{
    self, IdReader, MAX_BODY_BYTES, STREAM_HEADER, STREAM_PARAMETER,
};
use warmpath_core::inspect::route::{Kind, Path, Route};
use warmpath_core::model::Api;
use warmpath_core::{RequestId, Router, response_key};

use super::Exchange;
use crate::headers::Headers;
use crate::host;
use crate::worker::Worker;

/// What is to be tied to the replica that answers.
#[derive(Default)]
pub(super) struct Objects {
    /// How a successful reply is read, if it may hold ids.
    new_reader: Option<fn() -> IdReader>,
    reader: Option<IdReader>,
    /// The client's name for its stream.
    stream: Option<Vec<u8>>,
}

impl Objects {
    /// A reply's headers are in. What was read of an earlier reply is forgotten.
    pub fn begin(&mut self, id: RequestId, status: u16, router: &mut Router) {
        let is_success = (200..300).contains(&status);
        self.reader = self.new_reader.filter(|_| is_success).map(|new| new());
        if is_success {
            self.tie_stream(id, router);
        }
    }

    /// Whether the reply's chunks are to be [read](Self::read).
    pub fn are_wanted(&self) -> bool {
        self.reader.is_some()
    }

    /// Takes each chunk of the reply once. The worker must not be borrowed.
    pub fn read(&mut self, id: RequestId, chunk: &[u8], worker: &RefCell<Worker>) {
        if let Some(reader) = &mut self.reader {
            for object in reader.read(chunk) {
                worker
                    .borrow_mut()
                    .router()
                    .responded(id, object, host::now());
            }
        }
        self.reader.take_if(|reader| reader.is_done());
    }

    /// Whether the engine goes on without the client, who may come back for the rest.
    pub fn is_resumable(&self) -> bool {
        self.stream.is_some()
    }

    pub fn tie_stream(&self, id: RequestId, router: &mut Router) {
        if let Some(name) = &self.stream
            && let Some(address) = host::upstream_address()
        {
            router.streams(id, name, &address, host::now());
        }
    }
}

impl Exchange {
    /// `id` is what stands for the first name in the route's path.
    pub(super) fn expect_objects(
        &mut self,
        route: Route,
        id: Option<&str>,
        path: &Path<'_>,
        headers: &Headers,
    ) {
        if matches!(route.kind, Kind::Object | Kind::Opened) {
            let stream = || {
                Some(objects::stream_key(
                    path.parameter(STREAM_PARAMETER)?.as_bytes(),
                ))
            };
            self.draft.response = id.map(|id| response_key(id.as_bytes())).or_else(stream);
        }
        self.objects.new_reader = match route.kind {
            Kind::Opened => Some(IdReader::all),
            Kind::Job => Some(IdReader::first),
            _ if route.api == Api::Responses => Some(IdReader::first),
            _ => None,
        };
        if route.is_inference() {
            self.objects.stream = headers.copy(STREAM_HEADER);
        }
    }

    /// The body has been read, if it is one that is.
    pub(super) fn read_named_object(&mut self, route: Route) {
        if self.draft.is_controllable {
            self.objects.new_reader.get_or_insert(IdReader::first);
        }
        if matches!(route.kind, Kind::Object | Kind::Opened)
            && route.api == Api::Other
            && self.draft.response.is_none()
        {
            let body = host::buffer(BufferType::HttpRequestBody, 0, MAX_BODY_BYTES);
            self.draft.response = objects::named_in(&body);
        }
    }
}
