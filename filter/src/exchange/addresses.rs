//! Keeping replicas' addresses out of a reply's headers.

use proxy_wasm::hostcalls;
use proxy_wasm::types::MapType;
use warmpath_core::config::Annotations;
use warmpath_core::headers::{is_about_replica, without_replica};

use crate::headers::Headers;
use crate::host;

/// Returns the current reply's headers as they then stand.
///
/// With `response_headers` the operator has chosen to name replicas. Redirects must work all the same.
pub(super) fn hide(wanted: Annotations) -> Headers {
    let mut headers = Headers::read(MapType::HttpResponseHeaders);
    let mut is_changed = false;
    headers.0.retain_mut(|(name, value)| {
        let is_dropped = !wanted.response_headers && is_about_replica(name);
        if let Some(relative) = without_replica(name, value, host::sent_host) {
            (*value, is_changed) = (relative.into_bytes(), true);
        }
        is_changed |= is_dropped;
        !is_dropped
    });
    // All at once, since a name may come twice.
    if is_changed {
        let _ = hostcalls::set_map_bytes(MapType::HttpResponseHeaders, headers.iter().collect());
    }
    headers
}
