//! Request bodies: in chunks, compressed, as forms, too large and too slow.

use std::io::Read;

use flate2::Compression;
use flate2::read::GzEncoder;
use serde_json::json;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{COMPLETIONS, Envoy, STREAMED};

pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
pub const FORM: (&str, &str) = ("content-type", "multipart/form-data; boundary=b");

fn form(fields: &[(&str, &str)]) -> String {
    let part = |(name, value): &(&str, &str)| {
        format!("--b\r\ncontent-disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    String::from_iter(fields.iter().map(part)) + "--b--\r\n"
}

fn gzip(plain: &str) -> Vec<u8> {
    let mut compressed = Vec::new();
    let mut encoder = GzEncoder::new(plain.as_bytes(), Compression::fast());
    encoder.read_to_end(&mut compressed).unwrap();
    compressed
}

/// The second replica has the model `other`.
pub fn with_two_models() -> Envoy {
    let mut envoy = Envoy::new(json!({}), 2);
    envoy.publish(|members| members[1].models = vec!["other".into()]);
    envoy
}

#[test]
fn a_json_body_is_routed_by_its_model_wherever_it_is_split() {
    let (mut envoy, body) = (with_two_models(), r#"{"prompt": "a", "model": "other"}"#);
    for split in 0..=body.len() {
        let id = envoy.open("POST", COMPLETIONS, &[], true);
        envoy.send(id, &body[..split], false);
        assert_eq!(envoy.destination(id), None);
        envoy.send(id, &body[split..], true);
        assert_eq!(envoy.destination(id).unwrap(), "127.0.0.1:8001");
        assert_eq!(envoy.request(id).text(), body);
        envoy.reply(id, 200, "{}");
    }
    envoy.assert_idle();
}

#[test]
fn a_burst_of_large_bodies_is_read_over_several_ticks_and_lets_small_ones_pass() {
    let mut envoy = Envoy::new(json!({"late_binding": false}), 1);
    let body = format!(r#"{{"prompt": "a"}}{}"#, " ".repeat(22 << 20));
    let ids = [(); 8].map(|()| envoy.post(COMPLETIONS, &[], &body));
    let sent = |envoy: &Envoy| ids.map(|id| envoy.destination(id).is_some() as u8);
    assert_eq!(sent(&envoy), [1, 1, 1, 0, 0, 0, 0, 0]);
    let small = envoy.post(COMPLETIONS, &[], r#"{"prompt": "a"}"#);
    envoy.reply(small, 200, "{}");
    envoy.leave(ids[4]);
    envoy.tick();
    assert_eq!(sent(&envoy), [1, 1, 1, 1, 0, 1, 1, 0]);
    envoy.tick();
    assert_eq!(envoy.request(ids[7]).text().len(), body.len());
    for id in ids.into_iter().filter(|id| *id != ids[4]) {
        envoy.reply(id, 200, "{}");
    }
    envoy.assert_idle();
}

#[test]
fn trailers_end_a_body() {
    let mut envoy = Envoy::new(json!({}), 1);
    let id = envoy.open("POST", COMPLETIONS, &[], true);
    envoy.send(id, STREAMED, false);
    envoy.send_trailers(id);
    assert_eq!(envoy.request(id).text(), STREAMED);
}

#[test]
fn a_form_streams_on_once_it_has_named_its_model() {
    let mut envoy = with_two_models();
    let body = form(&[("model", "other"), ("file", &"sound".repeat(20))]);
    for size in 1..40 {
        let id = envoy.open("POST", TRANSCRIPTIONS, &[FORM], true);
        for chunk in body.as_bytes().chunks(size) {
            envoy.send(id, chunk, false);
        }
        assert_eq!(envoy.destination(id).unwrap(), "127.0.0.1:8001");
        assert_eq!(envoy.request(id).text(), body);
        envoy.send(id, "", true);
        envoy.reply(id, 200, "{}");
    }
    envoy.assert_idle();
}

#[test]
fn a_form_that_steers_never_arrives_whole_wherever_it_is_split() {
    let body = form(&[("file", "x"), ("model", "m"), ("vllm_xargs", "{}")]);
    for mut envoy in [Envoy::new(json!({}), 1), with_two_models()] {
        for split in 0..=body.len() {
            let id = envoy.open("POST", TRANSCRIPTIONS, &[FORM], true);
            envoy.send(id, &body[..split], false);
            envoy.send(id, &body[split..], true);
            assert_eq!(envoy.refusal(id), (400, "untrusted_field".into()));
            assert!(envoy.request(id).body.len() < body.len());
        }
        envoy.assert_idle();
    }
}

#[test]
fn a_compressed_body_reaches_the_replica_inflated() {
    let mut envoy = Envoy::new(json!({}), 1);
    for header in ["content-encoding", "x-body-compressed"] {
        let id = envoy.post(COMPLETIONS, &[(header, "gzip")], gzip(STREAMED));
        let (request, length) = (envoy.request(id), STREAMED.len().to_string());
        assert_eq!((request.text(), request.header(header)), (STREAMED, None));
        assert_eq!(request.header("content-length"), Some(&*length));
    }
}

#[test]
fn compression_escapes_no_check() {
    let mut envoy = Envoy::new(json!({"max_body_bytes": 1000}), 1);
    let steering_form = form(&[("vllm_xargs", "{}")]);
    for (path, encoding, body, code) in [
        (
            COMPLETIONS,
            "gzip",
            gzip(r#"{"priority": -1}"#),
            "untrusted_field",
        ),
        (
            TRANSCRIPTIONS,
            "gzip",
            gzip(&steering_form),
            "untrusted_field",
        ),
        (
            COMPLETIONS,
            "gzip",
            gzip(&" ".repeat(1001)),
            "request_too_large",
        ),
        (COMPLETIONS, "gzip", STREAMED.into(), "invalid_encoding"),
        (COMPLETIONS, "br", STREAMED.into(), "unsupported_encoding"),
    ] {
        let id = envoy.post(path, &[FORM, ("content-encoding", encoding)], body);
        assert_eq!(envoy.refusal(id).1, code);
    }
    envoy.assert_idle();
}

#[test]
fn a_body_over_the_limit_is_refused_as_soon_as_that_is_known() {
    let mut envoy = Envoy::new(json!({"max_body_bytes": 100}), 1);
    let announced = envoy.open("POST", COMPLETIONS, &[("content-length", "101")], true);
    let chunked = envoy.open("POST", COMPLETIONS, &[], true);
    envoy.send(chunked, [b' '; 100], false);
    assert_eq!(envoy.status(chunked), None);
    envoy.send(chunked, " ", false);
    for id in [announced, chunked] {
        assert_eq!(envoy.refusal(id), (413, "request_too_large".into()));
    }
    envoy.assert_idle();
}

#[test]
fn a_body_without_room_is_discarded_and_refused_at_its_end() {
    let mut envoy = Envoy::new(json!({"max_queued_bytes": "1MiB"}), 1);
    let large = vec![b' '; 600 << 10];
    let first = envoy.post(COMPLETIONS, &[], &large);
    let second = envoy.open("POST", COMPLETIONS, &[], true);
    envoy.send(second, &large, false);
    assert_eq!(envoy.status(second), None);
    assert_eq!(envoy.request(second).buffer, Some(Vec::new()));
    envoy.send(second, " ", true);
    assert_eq!(envoy.refusal(second), (429, "queue_bytes_full".into()));

    envoy.leave(first);
    let third = envoy.post(COMPLETIONS, &[], &large);
    assert!(envoy.destination(third).is_some());
}

#[test]
fn a_stalled_upload_times_out_but_a_silent_websocket_does_not() {
    let mut envoy = Envoy::new(json!({}), 1);
    let socket = envoy.open("GET", "/v1/realtime", &[("upgrade", "websocket")], true);
    envoy.send(socket, "", false);
    envoy.begin_reply(socket, 101, &[]);
    let upload = envoy.open("POST", COMPLETIONS, &[], true);
    envoy.send(upload, "{", false);
    envoy.wait(31);
    assert_eq!(envoy.refusal(upload), (408, "upload_timeout".into()));
    assert!(!envoy.stream(socket).is_over);
    envoy.send(socket, "frame", false);
    assert_eq!(envoy.request(socket).text(), "frame");
}
