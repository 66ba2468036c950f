//! The readers of requests and replies. The first byte picks one, and the rest is its input.

#![no_main]

mod document;
#[path = "../../../../filter/core/tests/inspect/oracle.rs"]
mod oracle;
#[path = "../../../../filter/core/src/config/protobuf_struct.rs"]
mod protobuf_struct;
mod readers;
mod scanner;
mod splice;
mod trace;

use warmpath_core::model::Api;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((reader, input)) = input.split_first() else {
        return;
    };
    match reader {
        b'0' => scanner::check(Api::Chat, input),
        b'1' => scanner::check(Api::Completions, input),
        b'2' => scanner::check(Api::Responses, input),
        b'3' => scanner::check(Api::Embeddings, input),
        b'4' => scanner::check(Api::Messages, input),
        b'5' => scanner::check(Api::Generate, input),
        b'6' => scanner::check(Api::Other, input),
        b's' => splice::check(input),
        b'f' => readers::check_form(input),
        b'r' => readers::check_reply(input),
        b'p' => readers::check_path(input),
        b'h' => readers::check_hints(input),
        b'a' => readers::check_attempt(input),
        b't' => trace::check(input),
        b'd' => document::check(input),
        _ => {}
    }
});
