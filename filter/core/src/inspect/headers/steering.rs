//! The request headers by which a client could steer an engine, its sidecar or Envoy.

/// Whether a header is removed even from a trusted client. A server might take these for the
/// request's method or path, and the number of attempts and the prefiller are Warmpath's to choose.
pub fn is_always_removed(name: &str) -> bool {
    matches!(
        name,
        "x-envoy-max-retries"
            | "x-prefiller-host-port"
            | "x-http-method"
            | "x-http-method-override"
            | "x-method-override"
            | "x-original-url"
            | "x-rewrite-url"
    )
}

/// Whether a header puts its request ahead of others, chooses where it runs, or names a host to dial.
pub fn steers(name: &str, value: &[u8]) -> bool {
    match name {
        // vLLM's, SGLang's and Dynamo's. They differ on which way is up.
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
