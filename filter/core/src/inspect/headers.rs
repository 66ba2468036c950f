//! The headers that must not pass between a client and an engine.

use std::net::IpAddr;

use http::uri::Authority;

/// Marks a request whose `kv_transfer_params` are Warmpath's own, and not a trusted client's.
pub const TRANSFER_HEADER: &str = "x-warmpath-transfer";

/// Tells the filter that gets a retry which alias the request was for.
pub const ALIAS_HEADER: &str = "x-warmpath-alias";

/// Whether a request header is removed even for a trusted client. Some could override the request's
/// method or path in a server. The others set the retries and the prefiller, which Warmpath
/// chooses.
pub fn is_always_removed(name: &str) -> bool {
    matches!(
        name,
        "x-envoy-max-retries"
            | "x-prefiller-host-port"
            | TRANSFER_HEADER
            | ALIAS_HEADER
            | "x-http-method"
            | "x-http-method-override"
            | "x-method-override"
            | "x-original-url"
            | "x-rewrite-url"
    )
}

/// Whether a request header raises its request's priority, chooses where it runs, or names a host
/// for the engine to dial. Such headers need `trust_hints`.
pub fn steers(name: &str, value: &[u8]) -> bool {
    match name {
        // The priorities of vLLM, SGLang and Dynamo. They disagree on whether lower goes first.
        "x-vllm-priority"
        | "x-priority"
        | "x-override-priority"
        | "x-dynamo-request-priority"
        | "x-dynamo-request-strict-priority" => value != b"0",
        // SGLang also takes HTTP's own urgency for a priority, and can schedule by the routing key.
        "priority" | "x-sgl-routing-key" | "x-smg-routing-key" => true,
        "x-data-parallel-rank" | "x-sgl-decode-url" => true,
        // llm-d's sidecar dials these.
        "x-prefiller-url"
        | "x-encoder-hosts-ports"
        | "x-kv-cache-source-host-port"
        | "x-data-parallel-host-port" => true,
        // Some of vLLM's connectors dial the address in an id such as `___decode_addr_host:port`.
        "x-request-id" => memchr::memmem::find(value, b"_addr_").is_some(),
        // Envoy obeys these from any address that it counts as internal.
        "x-envoy-hedge-on-per-try-timeout" | "x-envoy-original-dst-host" => true,
        _ => ["x-override-", "x-envoy-retr", "x-envoy-upstream-"]
            .iter()
            .any(|start| name.starts_with(start)),
    }
}

/// Whether a reply header only says where a replica is, or how else to reach it.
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

/// A reply header's value with each URL of a replica reduced to its path. `None` if nothing
/// changes.
///
/// A replica refers to itself by an IP address, by `localhost`, or by the `host` that it was sent.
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
