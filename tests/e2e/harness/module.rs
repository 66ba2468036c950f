//! The real module, made to crash on demand.

use std::convert::Infallible;
use std::fs;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body_util::StreamBody;
use hyper::body::Frame;
use wasmparser::{Parser, Payload, TypeRef};

use super::{CHAT, Client, Scratch};

const UNREACHABLE: u8 = 0x00;

/// Rewrites the module in `scratch`, so that a request with trailers crashes the VM that reads it.
pub fn with_a_trap(scratch: &Scratch) {
    let mut module = fs::read(scratch.path("warmpath.wasm")).unwrap();
    let (mut function, mut callback, mut code) = (0, None, None);
    for payload in Parser::new(0).parse_all(&module) {
        match payload.unwrap() {
            Payload::ImportSection(imports) => {
                let kinds = imports.into_iter().map(|import| import.unwrap().ty);
                function = kinds
                    .filter(|kind| matches!(kind, TypeRef::Func(_)))
                    .count() as u32;
            }
            Payload::ExportSection(exports) => {
                let mut exports = exports.into_iter().map(Result::unwrap);
                callback = exports
                    .find(|export| export.name == "proxy_on_request_trailers")
                    .map(|export| export.index);
            }
            Payload::CodeSectionEntry(body) => {
                if callback == Some(function) {
                    // All but its final `end`.
                    code = Some(
                        body.get_operators_reader().unwrap().original_position()
                            ..body.range().end - 1,
                    );
                }
                function += 1;
            }
            _ => {}
        }
    }
    module[code.unwrap()].fill(UNREACHABLE);
    scratch.write("warmpath.wasm", module);
}

/// Crashes the VM of whichever worker takes the connection. The module must have the trap.
pub async fn crash_a_worker(client: &Client) {
    let trailers = HeaderMap::from_iter([(http::header::ETAG, HeaderValue::from(1))]);
    let frames = [Frame::data(Bytes::from("{}")), Frame::trailers(trailers)];
    let body = StreamBody::new(futures::stream::iter(frames.map(Ok::<_, Infallible>)));
    let reply = client
        .http2()
        .labelled_json(CHAT, reqwest::Body::wrap(body))
        .send()
        .await;
    assert!(reply.is_err() || reply.is_ok_and(|reply| reply.status() == 503));
}
