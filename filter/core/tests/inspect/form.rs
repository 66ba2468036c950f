//! The model of a multipart form.

use proptest::prelude::*;
use warmpath_core::inspect::multipart::Form;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

fn form(parts: &[(&str, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for (disposition, value) in parts {
        body.extend(
            format!("--edge\r\nContent-Disposition: form-data; {disposition}\r\n\r\n").bytes(),
        );
        body.extend(*value);
        body.extend(b"\r\n");
    }
    [&body, &b"--edge--\r\n"[..]].concat()
}

/// The model, and how many bytes were looked at.
fn search(body: &[u8], chunk: usize) -> (Option<String>, usize) {
    let mut form = Form::new(b"Multipart/Form-Data; charset=utf-8; boundary=\"edge\"").unwrap();
    let mut read = 0;
    for end in (chunk..body.len()).step_by(chunk).chain([body.len()]) {
        let rest = &body[form.position()..end];
        read += rest.len();
        if let model @ Some(_) = form.find_model(rest) {
            return (model, read);
        }
    }
    (None, read)
}

#[test]
fn the_model_is_found_wherever_it_stands_and_however_the_body_is_cut() {
    let config = proptest::test_runner::Config {
        cases: 200,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    proptest!(config, |(file in prop::collection::vec(any::<u8>(), 0..8000), place in 0..4_usize, chunk in 1..3000_usize)| {
        let decoy = b"Content-Disposition: form-data; name=\"model\"\r\n\r\ndecoy";
        let mut parts = vec![("name=\"file\"; filename=\"model\"", &*file), ("name=\"prompt\"", decoy)];
        if place < 3 {
            parts.insert(place, ("name=\"model\"", b"whisper"));
        }
        let found = search(&form(&parts), chunk).0;
        prop_assert_eq!(found.as_deref(), (place < 3).then_some("whisper"));
    });
}

#[test]
fn a_large_file_is_read_about_once() {
    let body = form(&[("name=file", &vec![0; 1 << 20]), ("name=model", b"m")]);
    let (model, read) = search(&body, 1000);
    assert_eq!(model.as_deref(), Some("m"));
    assert!(read < body.len() * 11 / 10, "{read}");
}

#[test]
fn other_content_is_no_form() {
    for kind in [
        "multipart/form-data",
        "multipart/form-data; boundary=",
        "text/plain; boundary=a",
    ] {
        assert!(Form::new(kind.as_bytes()).is_none(), "{kind}");
    }
}

#[test]
fn a_part_at_the_limit_is_judged_alike_however_it_is_cut() {
    for padding in 5060..5080 {
        let body = form(&[(&format!("name=model;{}", " ".repeat(padding)), b"m")]);
        assert_eq!(search(&body, 1).0, search(&body, body.len()).0, "{padding}");
    }
}
