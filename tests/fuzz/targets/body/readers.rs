//! The small readers: forms, replies, paths, hints and the note of an attempt.

use std::net::{IpAddr, SocketAddr};

use serde_json::json;
use warmpath_core::inspect::multipart::Form;
use warmpath_core::inspect::objects::{HEAD_BYTES, IdReader};
use warmpath_core::inspect::reply::{self, Usage};
use warmpath_core::inspect::route::{AllowedControlRoutes, Path, has_readable_body};
use warmpath_core::model::{Api, BookingHolder};
use warmpath_core::{Attempt, Delivery, MAX_ATTEMPTS, Request, subset};
use warmpath_fuzz::Proxy;

fn split(input: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == separator);
    let mut next = || parts.next().unwrap_or_default();
    (next(), next())
}

/// A line with the content type, and a body. However that is cut, the same model is found.
pub fn check_form(input: &[u8]) {
    let (content_type, body) = split(input, b'\n');
    // No header holds one.
    if content_type.contains(&b'\r') {
        return;
    }
    let search = |chunk: usize| {
        let mut form = Form::new(content_type)?;
        let mut ends = (chunk..body.len()).step_by(chunk).chain([body.len()]);
        ends.find_map(|end| form.find_model(&body[form.position()..end]))
    };
    let whole = search(usize::MAX);
    for chunk in [
        1 + body.len() / 512,
        7 + body.len() / 64,
        1 + body.len() / 2,
    ] {
        assert_eq!(search(chunk), whole, "in chunks of {chunk}");
    }
}

/// No generated text passes for a reply's usage or its id.
pub fn check_reply(input: &[u8]) {
    for delivery in [Delivery::Whole, Delivery::Stream, Delivery::AnnouncedStream] {
        let follow = |size| {
            let mut progress = reply::Progress::new(delivery);
            input.chunks(size).for_each(|chunk| progress.read(chunk));
            (progress.end(false), progress.fault(), progress.outputs())
        };
        let (whole, split) = (follow(usize::MAX), follow(7));
        assert!(whole == split || delivery == Delivery::Whole);
    }
    Usage::read(input);
    reply::output_tokens(input);
    assert!(!IdReader::all().read(input).concat().contains(&b'"'));

    let text = json!(String::from_utf8_lossy(input));
    let usage = r#"{"prompt_tokens":1,"output_tokens": 2,"total_tokens":3}"#;
    let reply = format!(r#"{{"a":{text},"id":"r","usage":{usage},"z":{text}}}"#);
    let expected = Usage {
        prompt_tokens: Some(1),
        cached_tokens: None,
        output_tokens: Some(2),
    };
    assert_eq!(Usage::read(reply.as_bytes()), expected);
    if reply.len() <= HEAD_BYTES {
        assert_eq!(IdReader::first().read(reply.as_bytes()), [b"r"]);
    }
}

/// An open path is one that no server reads as another, and no ending opens a wildcard route.
pub fn check_path(input: &[u8]) {
    let target = [b"/", input].concat();
    let plain = split(&target, b'?').0;
    let none = AllowedControlRoutes::default();
    let route = |target: &[u8], method| Some(Path::new(target).route(method, &none)?.0);
    for method in ["GET", "POST", "DELETE"] {
        let found = route(&target, method);
        assert_eq!(route(&[plain, b"?/sleep"].concat(), method), found);
        assert_eq!(route(&[b"/cors-proxy", plain].concat(), method), None);
        assert_eq!(route(&[plain, b"/../generate"].concat(), method), None);
        assert_eq!(route(&[plain, b"%0A"].concat(), method), None);
        let is_special = |byte: &u8| byte.is_ascii_control() || b" ;#\\".contains(byte);
        assert!(found.is_none() || !plain.iter().any(is_special));
    }
    let path = Path::new(&target);
    let _ = (path.api(), path.model(), path.is_anthropic());
}

/// A byte for the settings, and a `name:value` on each line. Whatever they say, requests are answered.
pub fn check_hints(input: &[u8]) {
    let endpoints = subset(input);
    assert_eq!(subset(endpoints.as_bytes()), endpoints);
    for endpoint in endpoints.split_terminator(',') {
        assert!(endpoint.parse::<SocketAddr>().is_ok() || endpoint.parse::<IpAddr>().is_ok());
    }

    let Some((settings, lines)) = input.split_first() else {
        return;
    };
    let header = |name: &str| {
        let lines = lines.split(|byte| *byte == b'\n');
        let mut headers = lines.map(|line| split(line, b':'));
        let (_, value) = headers.find(|(key, _)| *key == name.as_bytes())?;
        Some(value.to_vec())
    };
    has_readable_body(Api::Other, header);
    let mut proxy = Proxy::new(*settings);
    // Three replicas that take one request each, so that the last must wait.
    proxy.step(b'm', &mut warmpath_fuzz::Script(&[1 << 3]));
    (0..4).for_each(|_| proxy.route(Request::default(), &header));
    proxy.close();
}

/// A note that can be read is written so that it reads the same.
pub fn check_attempt(input: &[u8]) {
    assert!(BookingHolder::from_bytes(input).is_none_or(|holder| holder.as_bytes() == input));
    if let Some(attempt) = Attempt::parse(input) {
        assert!(attempt.tried.len() <= MAX_ATTEMPTS);
        let written = attempt.to_string();
        assert_eq!(Attempt::parse(written.as_bytes()), Some(attempt));
    }
}
