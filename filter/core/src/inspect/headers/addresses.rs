//! The reply headers from which a client could learn where a replica is.

use std::net::IpAddr;

use http::uri::Authority;

/// Whether a header only says where a replica is, or how else to reach it.
pub fn reveals_replica(name: &str) -> bool {
    matches!(
        name,
        "alt-svc"
            | "x-envoy-decorator-operation"
            | "x-envoy-peer-metadata"
            | "x-envoy-peer-metadata-id"
            | "x-gateway-destination-endpoint-served"
            | "x-sgl-decode-url"
    )
}

/// A header's value with its URLs on a replica cut down to their paths, if it has such URLs.
///
/// A replica calls itself by an IP address, by `localhost`, or by the `host` that it was sent.
pub fn strip_replica_urls(name: &str, value: &[u8], host: impl Fn() -> Vec<u8>) -> Option<String> {
    if !matches!(name, "location" | "content-location" | "link" | "refresh") {
        return None;
    }
    let sent = Authority::try_from(host()).ok();
    let is_replica = |authority: Authority| {
        let name = authority.host();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.eq_ignore_ascii_case("localhost")
            || sent
                .as_ref()
                .is_some_and(|sent| sent.host().eq_ignore_ascii_case(name))
    };
    let value = String::from_utf8_lossy(value);
    let (mut kept, mut rest) = (String::new(), &*value);
    while let Some((before, after)) = rest.split_once("//") {
        let end = after
            .find(['/', '?', '#', '>', '"', ' '])
            .unwrap_or(after.len());
        let (authority, path) = after.split_at_checked(end)?;
        let start = before.trim_end_matches(|c: char| c == ':' || c.is_ascii_alphabetic());
        // In a query, the URL is the client's own text. Changing it would break a signature.
        let starts_url = match name {
            "link" => start.ends_with('<'),
            "refresh" => kept.is_empty(),
            _ => kept.is_empty() && start.is_empty(),
        };
        rest = if starts_url && authority.parse().is_ok_and(is_replica) {
            kept.extend([start, "/"]);
            // A path that starts with two slashes would name a host.
            path.trim_start_matches(['/', '\\'])
        } else {
            kept.extend([before, "//"]);
            after
        };
    }
    kept.push_str(rest);
    (kept != value).then_some(kept)
}
