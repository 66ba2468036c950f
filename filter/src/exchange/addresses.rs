//! Keeping replicas' addresses out of a reply's headers.

use proxy_wasm::hostcalls;
use proxy_wasm::types::MapType;
use warmpath_core::Router;
use warmpath_core::config::Annotations;
use warmpath_core::inspect::headers::{reveals_replica, strip_replica_urls};

use crate::headers::Headers;
use crate::host;

/// Returns the current reply's headers as they came.
///
/// With `response_headers` the operator has chosen to name replicas. Redirects must work all the same.
pub(super) fn hide(wanted: Annotations, router: &Router) -> Headers {
    let headers = Headers::read(MapType::HttpResponseHeaders);
    let is_dropped = |name: &str| !wanted.response_headers && reveals_replica(name);
    // Envoy no longer shows the request's headers, and the SDK would panic if asked for one.
    let sent_host = || {
        let address = host::upstream_address().unwrap_or_default();
        router.host_at(&address).unwrap_or_default().into()
    };
    let relative = |name: &str, value: &[u8]| strip_replica_urls(name, value, sent_host);
    let changes =
        |(name, value): (&str, &[u8])| is_dropped(name) || relative(name, value).is_some();
    // All at once, since a name may come twice.
    if headers.iter().any(changes) {
        let kept = headers.iter().filter(|(name, _)| !is_dropped(name));
        let kept = Vec::from_iter(kept.map(|(name, value)| {
            (
                name,
                relative(name, value).map_or_else(|| value.into(), String::into_bytes),
            )
        }));
        let pairs = kept.iter().map(|(name, value)| (*name, &value[..]));
        let _ = hostcalls::set_map_bytes(MapType::HttpResponseHeaders, pairs.collect());
    }
    headers
}
