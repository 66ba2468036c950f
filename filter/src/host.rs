//! Envoy's services, without the SDK's convenience methods, which unwrap.

use std::str::FromStr;
use std::time::UNIX_EPOCH;

use proxy_wasm::hostcalls;
use proxy_wasm::types::{BufferType, MapType, Status};
use warmpath_core::shared::store::{Conflict, Entry, Store};
use warmpath_core::{CLIENT_ADDRESS, SUBSET, Time};

use crate::headers::Headers;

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

/// A request's header, or its client's address under the name [`CLIENT_ADDRESS`].
pub fn hint(headers: &Headers, name: &str) -> Option<Vec<u8>> {
    match name {
        CLIENT_ADDRESS => property(&["source", "address"]),
        _ => headers.copy(name),
    }
}

/// Empty if they are out of reach.
#[expect(unsafe_code, reason = "it calls the host")]
pub fn serialised_headers(map: MapType) -> Vec<u8> {
    unsafe extern "C" {
        fn proxy_get_header_map_pairs(map: MapType, data: *mut *mut u8, size: *mut usize)
        -> Status;
    }
    let (mut data, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the host only writes the two results.
    let status = unsafe { proxy_get_header_map_pairs(map, &mut data, &mut size) };
    if status != Status::Ok || data.is_null() {
        return Vec::new();
    }
    // SAFETY: the host had the SDK allocate exactly `size` bytes there, has filled them, and hands them over.
    unsafe { Vec::from_raw_parts(data, size, size) }
}

pub fn set_request_header(name: &str, value: &str) {
    let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, Some(value));
}

pub fn set_response_header(name: &str, value: &str) {
    let _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, Some(value));
}

pub fn response_header(name: &str) -> Option<Vec<u8>> {
    hostcalls::get_map_value_bytes(MapType::HttpResponseHeaders, name)
        .ok()
        .flatten()
}

pub fn remove_response_header(name: &str) {
    let _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, None);
}

/// Envoy keeps it under `wasm.` and this key.
pub fn set_filter_state(key: &str, value: &[u8]) {
    let _ = hostcalls::set_property(vec![key], Some(value));
}

/// Has Envoy match the request's route anew when it goes on.
pub fn forget_route() {
    let _ = hostcalls::call_foreign_function("clear_route_cache", None);
}

/// What the other end said as it closed a gRPC stream.
pub fn grpc_message() -> String {
    let status = hostcalls::get_grpc_status().ok();
    let message = status.and_then(|(_, message)| message).unwrap_or_default();
    let message = percent_encoding::percent_decode_str(message.trim_end_matches("{via_upstream}"));
    message.decode_utf8_lossy().into_owned()
}

pub fn remove_request_header(name: &str) {
    let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, None);
}

/// Replaces a body that is buffered whole.
pub fn set_request_body(body: &[u8]) {
    let _ = hostcalls::set_buffer(BufferType::HttpRequestBody, 0, i32::MAX as usize, body);
    if request_header("content-length").is_some() {
        set_request_header("content-length", &body.len().to_string());
    }
}

/// Frees what Envoy has buffered of a body that will go nowhere. The SDK panics if that is nothing.
pub fn discard_request_body() {
    let _ = hostcalls::set_buffer(BufferType::HttpRequestBody, 0, i32::MAX as usize, &[]);
}

/// Of a call that the filter made. 0 if it got no answer.
pub fn call_status() -> u16 {
    let status = hostcalls::get_map_value_bytes(MapType::HttpCallResponseHeaders, ":status");
    number(status.ok().flatten()).unwrap_or(0)
}

pub fn cluster_name() -> String {
    let name = property(&["xds", "cluster_name"]).and_then(|name| String::from_utf8(name).ok());
    name.unwrap_or_default()
}

/// Whether the reply is the host's, and not Envoy's own word on a reset or a time-out.
pub fn response_is_upstreams() -> bool {
    property(&["response", "code_details"]).is_some_and(|details| details == b"via_upstream")
}

/// Whether the host broke off a reply that it had begun.
pub fn upstream_broke_off() -> bool {
    let details = property(&["response", "code_details"]).unwrap_or_default();
    details.starts_with(b"upstream_reset_after_response_started")
}

/// Whether the stream is ending only to be started again.
pub fn is_being_recreated() -> bool {
    property(&["response", "code_details"]).is_some_and(|details| details == b"internal_redirect")
}

pub fn client_speaks_http_10() -> bool {
    property(&["request", "protocol"]).is_some_and(|protocol| protocol == b"HTTP/1.0")
}

/// The size of the request's body.
pub fn request_bytes() -> u64 {
    let size = property(&["request", "size"]).and_then(|size| size.try_into().ok());
    size.map_or(0, u64::from_le_bytes)
}

/// From Envoy's source of secrets, which the SDK does not wrap.
#[expect(unsafe_code, reason = "it calls the host")]
pub fn random() -> [u8; 16] {
    #[link(wasm_import_module = "wasi_snapshot_preview1")]
    unsafe extern "C" {
        fn random_get(buffer: *mut u8, length: usize) -> u32;
    }
    let mut bytes = [0; 16];
    // SAFETY: the host writes `length` bytes, and keeps no pointer. It fails only on a bad one.
    unsafe { random_get(bytes.as_mut_ptr(), bytes.len()) };
    bytes
}

pub fn upstream_address() -> Option<String> {
    String::from_utf8(property(&["upstream", "address"])?).ok()
}

pub fn route_name() -> Vec<u8> {
    property(&["xds", "route_name"]).unwrap_or_default()
}

/// The endpoints to which an earlier filter has limited the request.
pub fn subset() -> Option<String> {
    let hint = property(&[
        "metadata",
        "filter_metadata",
        "envoy.lb.subset_hint",
        SUBSET,
    ])?;
    Some(warmpath_core::subset(&hint))
}

pub fn number<T: FromStr>(header: Option<Vec<u8>>) -> Option<T> {
    str::from_utf8(&header?).ok()?.parse().ok()
}

pub fn reply(status: u16, headers: &[(&str, String)], body: &str) {
    let headers = headers.iter().map(|(name, value)| (*name, &**value));
    let _ = hostcalls::send_http_response(status.into(), headers.collect(), Some(body.as_bytes()));
}

fn property(path: &[&str]) -> Option<Vec<u8>> {
    hostcalls::get_property(path.to_vec()).ok().flatten()
}
