//! The fields of Envoy's ext_proc messages that the picker uses, with the tags of Envoy's v3 API.

use std::collections::HashMap;

use bytes::Bytes;
use prost::{Enumeration, Message, Oneof};
use prost_types::Struct;

pub const SERVICE: &str = "envoy.service.ext_proc.v3.ExternalProcessor";

#[derive(Message)]
pub struct ProcessingRequest {
    #[prost(oneof = "Part", tags = "2, 3, 4, 5, 6, 7")]
    pub part: Option<Part>,
    #[prost(message, optional, tag = "8")]
    pub metadata_context: Option<Metadata>,
    #[prost(map = "string, message", tag = "9")]
    pub attributes: HashMap<String, Struct>,
    #[prost(message, optional, tag = "11")]
    pub protocol_config: Option<ProtocolConfiguration>,
}

#[derive(Oneof)]
pub enum Part {
    #[prost(message, tag = "2")]
    RequestHeaders(HttpHeaders),
    #[prost(message, tag = "3")]
    ResponseHeaders(HttpHeaders),
    #[prost(message, tag = "4")]
    RequestBody(HttpBody),
    #[prost(message, tag = "5")]
    ResponseBody(HttpBody),
    #[prost(message, tag = "6")]
    RequestTrailers(()),
    #[prost(message, tag = "7")]
    ResponseTrailers(()),
}

#[derive(Message)]
pub struct ProtocolConfiguration {
    #[prost(enumeration = "BodyMode", tag = "1")]
    pub request_body_mode: i32,
    #[prost(enumeration = "BodyMode", tag = "2")]
    pub response_body_mode: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum BodyMode {
    None = 0,
    Buffered = 2,
    FullDuplexStreamed = 4,
}

#[derive(Message)]
pub struct Metadata {
    #[prost(map = "string, message", tag = "1")]
    pub filter_metadata: HashMap<String, Struct>,
}

#[derive(Message)]
pub struct HttpHeaders {
    #[prost(message, required, tag = "1")]
    pub headers: HeaderMap,
    #[prost(bool, tag = "3")]
    pub end_of_stream: bool,
}

#[derive(Message)]
pub struct HeaderMap {
    #[prost(message, repeated, tag = "1")]
    pub headers: Vec<HeaderValue>,
}

#[derive(Message)]
pub struct HeaderValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub raw_value: Vec<u8>,
}

/// Also has the layout of `StreamedBodyResponse`.
#[derive(Message)]
pub struct HttpBody {
    #[prost(bytes = "bytes", tag = "1")]
    pub body: Bytes,
    #[prost(bool, tag = "2")]
    pub end_of_stream: bool,
}

#[derive(Message)]
pub struct ProcessingResponse {
    #[prost(oneof = "Answer", tags = "1, 2, 3, 4, 5, 6, 7")]
    pub answer: Option<Answer>,
    #[prost(message, optional, tag = "8")]
    pub dynamic_metadata: Option<Struct>,
}

#[derive(Oneof)]
pub enum Answer {
    #[prost(message, tag = "1")]
    RequestHeaders(PartResponse),
    #[prost(message, tag = "2")]
    ResponseHeaders(PartResponse),
    #[prost(message, tag = "3")]
    RequestBody(PartResponse),
    #[prost(message, tag = "4")]
    ResponseBody(PartResponse),
    #[prost(message, tag = "5")]
    RequestTrailers(()),
    #[prost(message, tag = "6")]
    ResponseTrailers(()),
    #[prost(message, tag = "7")]
    Immediate(ImmediateResponse),
}

/// `HeadersResponse` and `BodyResponse`.
#[derive(Message)]
pub struct PartResponse {
    #[prost(message, required, tag = "1")]
    pub response: CommonResponse,
}

#[derive(Message)]
pub struct CommonResponse {
    #[prost(message, optional, tag = "2")]
    pub header_mutation: Option<HeaderMutation>,
    #[prost(message, optional, tag = "3")]
    pub body_mutation: Option<BodyMutation>,
    #[prost(bool, tag = "5")]
    pub clear_route_cache: bool,
}

#[derive(Message)]
pub struct HeaderMutation {
    #[prost(message, repeated, tag = "1")]
    pub set_headers: Vec<HeaderValueOption>,
    #[prost(string, repeated, tag = "2")]
    pub remove_headers: Vec<String>,
}

#[derive(Message)]
pub struct HeaderValueOption {
    #[prost(message, required, tag = "1")]
    pub header: HeaderValue,
    #[prost(message, optional, tag = "2")]
    pub append: Option<bool>,
    #[prost(int32, tag = "3")]
    pub append_action: i32,
}

impl HeaderValueOption {
    /// Says it twice, since Envoy goes by `append`, and other gateways by `append_action`.
    pub fn new(name: &str, value: &[u8], append: bool) -> Self {
        const APPEND_IF_EXISTS_OR_ADD: i32 = 0;
        const OVERWRITE_IF_EXISTS_OR_ADD: i32 = 2;
        Self {
            header: HeaderValue {
                key: name.into(),
                value: Vec::new(),
                raw_value: value.into(),
            },
            append: append.then_some(true),
            append_action: match append {
                true => APPEND_IF_EXISTS_OR_ADD,
                false => OVERWRITE_IF_EXISTS_OR_ADD,
            },
        }
    }
}

/// At most one field is set.
#[derive(Message)]
pub struct BodyMutation {
    #[prost(bytes = "bytes", optional, tag = "1")]
    pub body: Option<Bytes>,
    #[prost(message, optional, tag = "3")]
    pub streamed_response: Option<HttpBody>,
}

#[derive(Message)]
pub struct ImmediateResponse {
    #[prost(message, required, tag = "1")]
    pub status: HttpStatus,
    #[prost(message, required, tag = "2")]
    pub headers: HeaderMutation,
    #[prost(string, tag = "3")]
    pub body: String,
}

#[derive(Message)]
pub struct HttpStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
}
