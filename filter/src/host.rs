//! Envoy's services, without the SDK's convenience methods, which unwrap.

use std::time::UNIX_EPOCH;

use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, MapType};
use warmpath_core::Time;
use warmpath_core::store::{Conflict, Entry, Store};

/// Envoy's shared data.
pub struct SharedData;

impl Store for SharedData {
    fn get(&self, key: &str) -> Entry {
        let (bytes, version) = hostcalls::get_shared_data(key).unwrap_or_default();
        Entry {
            bytes: bytes.unwrap_or_default(),
            version,
        }
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        // With no version Envoy would overwrite a key that another worker has just created.
        // With one that cannot match, it only creates.
        hostcalls::set_shared_data(key, Some(bytes), seen.or(Some(u32::MAX))).map_err(|_| Conflict)
    }
}

pub fn now() -> Time {
    let now = hostcalls::get_current_time().unwrap_or(UNIX_EPOCH);
    Time::after_origin(now.duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub fn buffer(kind: BufferType, start: usize, length: usize) -> Vec<u8> {
    hostcalls::get_buffer(kind, start, length)
        .ok()
        .flatten()
        .unwrap_or_default()
}

/// As bytes, because the SDK panics on a value that is not UTF-8.
pub fn request_header(name: &str) -> Option<Vec<u8>> {
    hostcalls::get_map_value_bytes(MapType::HttpRequestHeaders, name)
        .ok()
        .flatten()
}

pub fn set_request_header(name: &str, value: &str) {
    let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, Some(value));
}

pub fn response_is_success() -> bool {
    let status = hostcalls::get_map_value_bytes(MapType::HttpResponseHeaders, ":status");
    matches!(status.ok().flatten().as_deref(), Some([b'2', ..]))
}

pub fn route_name() -> Vec<u8> {
    hostcalls::get_property(vec!["xds", "route_name"])
        .ok()
        .flatten()
        .unwrap_or_default()
}
