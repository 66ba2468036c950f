//! Finds connection managers, and checks how they take requests. By default, Envoy refuses some
//! that engines accept.

use crate::envoy::node::Node;

/// uvicorn, the strictest of the engines' servers, accepts headers of this size, in any number.
const HEADER_KIB: f64 = 64.0;
const HEADERS: f64 = 500.0;

/// The settings of a listener's network filters.
pub fn managers(listener: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let chains = ["filter_chains", "default_filter_chain"].map(|key| listener.get(key).items());
    let filters = chains
        .into_iter()
        .flatten()
        .flat_map(|chain| chain.get("filters").items());
    filters.map(|filter| filter.get("typed_config"))
}

/// A connection manager's routes, each after its virtual host.
pub fn routes(manager: Node<'_>) -> impl Iterator<Item = (Node<'_>, Node<'_>)> {
    let hosts = manager.get("route_config/virtual_hosts").items();
    hosts.flat_map(|host| host.get("routes").items().map(move |route| (host, route)))
}

/// Checks the connection manager of a listener. Only Envoy itself calls the re-entry listener.
pub fn lint(manager: Node<'_>, is_reentry: bool, mut warn: impl FnMut(String)) {
    let kib = manager.get("max_request_headers_kb").number();
    let kib = kib.unwrap_or(60.0);
    if kib < HEADER_KIB {
        warn(format!(
            "headers over {kib} KiB get 431; set max_request_headers_kb: 128"
        ));
    }
    let common = manager.get("common_http_protocol_options");
    let count = common.get("max_headers_count").number().unwrap_or(100.0);
    if count < HEADERS {
        warn(format!(
            "more than {count} headers get 431; set common_http_protocol_options: {{max_headers_count: 1000}}"
        ));
    }
    if common.get("headers_with_underscores_action").text() == Some("REJECT_REQUEST") {
        warn("Codex's session_id header gets 400; remove headers_with_underscores_action".into());
    }
    if is_reentry {
        return;
    }
    if manager.get("use_remote_address").0 != true {
        warn("all requests with an x-forwarded-for header are one tenant; set use_remote_address: true".into());
    }
    let http1 = manager.get("http_protocol_options");
    if http1.get("accept_http_10").0 != true {
        warn("HTTP/1.0, which nginx sends, gets 426; set http_protocol_options: {accept_http_10: true}".into());
    } else if http1.get("default_host_for_http_10").is_absent() {
        warn("HTTP/1.0 without a Host header gets 400; set default_host_for_http_10".into());
    }
    if http1.get("ignore_http_11_upgrade").is_absent() {
        warn("a client that offers an upgrade to TLS gets 403; set ignore_http_11_upgrade as `warmpath envoy-config` does".into());
    }
}
