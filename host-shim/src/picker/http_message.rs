//! A request or a reply as the gateway has shown it, and the answers that let it go on with its edits.

use std::mem;
use std::ops::Range;

use bytes::Bytes;
use warmpath_core::exchange::Side;

use super::messages::{
    Answer, BodyMode, BodyMutation, CommonResponse, HeaderMap, HeaderMutation, HeaderValueOption,
    HttpBody, PartResponse,
};

/// Gateways advise chunks of under 64 KiB.
const MAX_CHUNK_BYTES: usize = 62_000;

/// How a message has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Headers,
    Body,
    Trailers,
}

pub struct HttpMessage {
    side: Side,
    pub mode: BodyMode,
    pub headers: Vec<(String, Vec<u8>)>,
    /// The names of the headers that differ from the gateway's.
    edited_headers: Vec<String>,
    /// What has arrived of the body and has not gone on.
    pub buffer: Vec<u8>,
    is_body_edited: bool,
    pub ending: Option<Ending>,
    pub clears_route_cache: bool,
    /// Whether the headers have gone on, and whether the end has.
    pub has_begun: bool,
    pub is_over: bool,
}

impl HttpMessage {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            mode: BodyMode::FullDuplexStreamed,
            headers: Vec::new(),
            edited_headers: Vec::new(),
            buffer: Vec::new(),
            is_body_edited: false,
            ending: None,
            clears_route_cache: false,
            has_begun: false,
            is_over: false,
        }
    }

    /// Returns the answer, if the gateway sends no body before it has one.
    pub fn receive_headers(&mut self, map: HeaderMap, is_last: bool) -> Option<Answer> {
        self.headers = Vec::from_iter(map.headers.into_iter().map(|mut header| {
            // NGINX Gateway Fabric keeps the names' case, and fills in `value`.
            header.key.make_ascii_lowercase();
            header.raw_value.append(&mut header.value);
            (header.key, header.raw_value)
        }));
        self.ending = is_last.then_some(Ending::Headers);
        (self.mode == BodyMode::Buffered && !is_last)
            .then(|| self.headers_answer(CommonResponse::default()))
    }

    pub fn receive_body(&mut self, chunk: &HttpBody) {
        self.buffer.extend_from_slice(&chunk.body);
        // A buffered body is whole even if trailers follow, and the gateway holds those back.
        if chunk.end_of_stream || self.mode == BodyMode::Buffered {
            self.ending = Some(Ending::Body);
        }
    }

    pub fn header(&self, wanted: &str) -> Option<&[u8]> {
        let (_, value) = self.headers.iter().find(|(name, _)| name == wanted)?;
        Some(value)
    }

    pub fn set_header(&mut self, name: &str, value: Option<&[u8]>) {
        if value.is_none() && self.header(name).is_none() {
            return;
        }
        self.headers.retain(|(other, _)| other != name);
        self.headers
            .extend(value.map(|value| (name.into(), value.into())));
        self.note_edit(name);
    }

    pub fn set_headers(&mut self, headers: &[(&str, &[u8])]) {
        let new = Vec::from_iter(
            (headers.iter()).map(|(name, value)| (String::from(*name), value.to_vec())),
        );
        let old = mem::replace(&mut self.headers, new.clone());
        let removed = old.iter().filter(|header| !new.contains(header));
        for (name, _) in removed.chain(new.iter().filter(|header| !old.contains(header))) {
            self.note_edit(name);
        }
    }

    pub fn body(&self, range: Range<usize>) -> &[u8] {
        &self.buffer[self.clamp(range)]
    }

    pub fn splice_body(&mut self, range: Range<usize>, bytes: &[u8]) {
        self.buffer.splice(self.clamp(range), bytes.iter().copied());
        self.is_body_edited = true;
    }

    /// Whether [`Self::pass`] would let the headers go on.
    pub fn may_begin(&self) -> bool {
        !self.has_begun && (self.mode != BodyMode::Buffered || self.ending.is_some())
    }

    /// The answers that let all that has arrived go on.
    pub fn pass(&mut self) -> Vec<Answer> {
        let mut answers = Vec::new();
        if self.may_begin() {
            answers.push(self.begin());
        }
        if !self.has_begun || self.is_over {
            return answers;
        }
        self.is_over = self.ending.is_some();
        if self.mode == BodyMode::FullDuplexStreamed {
            let mut rest = Bytes::from(mem::take(&mut self.buffer));
            // The end needs a chunk, even an empty one.
            let mut owes_end = self.ending == Some(Ending::Body);
            while !rest.is_empty() || owes_end {
                let body = rest.split_to(rest.len().min(MAX_CHUNK_BYTES));
                let end_of_stream = rest.is_empty() && mem::take(&mut owes_end);
                answers.push(self.chunk_answer(HttpBody {
                    body,
                    end_of_stream,
                }));
            }
        }
        answers.extend((self.ending == Some(Ending::Trailers)).then(|| self.trailers_answer()));
        answers
    }

    pub fn headers_answer(&self, response: CommonResponse) -> Answer {
        match self.side {
            Side::Request => Answer::RequestHeaders(PartResponse { response }),
            Side::Reply => Answer::ResponseHeaders(PartResponse { response }),
        }
    }

    pub fn trailers_answer(&self) -> Answer {
        match self.side {
            Side::Request => Answer::RequestTrailers(()),
            Side::Reply => Answer::ResponseTrailers(()),
        }
    }

    /// The answer with the edits of the headers.
    fn begin(&mut self) -> Answer {
        self.has_begun = true;
        let has_body = self.ending != Some(Ending::Headers);
        // Envoy drops the length of a body that it streams, unless the picker sets it.
        if has_body && self.header("content-length").is_some() {
            match self.ending {
                Some(Ending::Body) => {
                    let length = self.buffer.len().to_string();
                    self.set_header("content-length", Some(length.as_bytes()));
                }
                _ => self.note_edit("content-length"),
            }
        }
        let mut response = CommonResponse {
            header_mutation: Some(self.header_mutation()),
            body_mutation: None,
            clear_route_cache: self.clears_route_cache,
        };
        if self.mode != BodyMode::Buffered || !has_body {
            return self.headers_answer(response);
        }
        let body = mem::take(&mut self.buffer);
        response.body_mutation = self.is_body_edited.then(|| BodyMutation {
            body: Some(body.into()),
            streamed_response: None,
        });
        self.body_answer(response)
    }

    fn header_mutation(&mut self) -> HeaderMutation {
        let mut mutation = HeaderMutation::default();
        for edited in mem::take(&mut self.edited_headers) {
            let lines = self.headers.iter().filter(|(name, _)| *name == edited);
            let options = (lines.enumerate())
                .map(|(index, (name, value))| HeaderValueOption::new(name, value, index > 0));
            mutation.set_headers.extend(options);
            if self.header(&edited).is_none() {
                mutation.remove_headers.push(edited);
            }
        }
        mutation
    }

    fn chunk_answer(&self, chunk: HttpBody) -> Answer {
        self.body_answer(CommonResponse {
            body_mutation: Some(BodyMutation {
                body: None,
                streamed_response: Some(chunk),
            }),
            ..CommonResponse::default()
        })
    }

    fn body_answer(&self, response: CommonResponse) -> Answer {
        match self.side {
            Side::Request => Answer::RequestBody(PartResponse { response }),
            Side::Reply => Answer::ResponseBody(PartResponse { response }),
        }
    }

    fn note_edit(&mut self, name: &str) {
        if !self.edited_headers.iter().any(|other| other == name) {
            self.edited_headers.push(name.into());
        }
    }

    fn clamp(&self, range: Range<usize>) -> Range<usize> {
        let end = range.end.min(self.buffer.len());
        range.start.min(end)..end
    }
}
