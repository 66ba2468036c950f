//! A request's label, in its reply's headers and in the filter state that access logs read.

use warmpath_core::config::Annotations;
use warmpath_core::model::messages::Annotation;
use warmpath_core::{Attempt, Refusal};

use crate::host;

const REASON: (&str, &str) = ("x-warmpath-reason", "warmpath_reason");
/// Each header, with its key in the filter state.
const FIELDS: [(&str, &str); 4] = [
    ("x-warmpath-replica", "warmpath_replica"),
    REASON,
    ("x-warmpath-cached-tokens", "warmpath_cached_tokens"),
    ("x-warmpath-queue-ms", "warmpath_queue_ms"),
];

/// In the order of [`FIELDS`].
fn values(label: Annotation) -> [String; 4] {
    [
        // A source may name a replica anything, and Envoy does not check a filter's headers.
        label.replica.replace(char::is_control, " "),
        label.reason,
        label.cached_tokens.to_string(),
        (label.waited_micros / 1000).to_string(),
    ]
}

/// As soon as the request is sent, so that one whose client leaves is logged too.
pub fn log(label: Annotation) {
    for ((_, key), value) in FIELDS.into_iter().zip(values(label)) {
        host::set_filter_state(key, value.as_bytes());
    }
}

/// For the reply of the replica that this filter booked.
pub fn label_reply(wanted: Annotations, label: Annotation) {
    if wanted.access_log {
        log(label.clone());
    }
    if needs_headers(wanted) {
        for ((header, _), value) in FIELDS.into_iter().zip(values(label)) {
            host::set_response_header(header, &value);
        }
    }
}

/// For a reply that comes through the re-entry listener, whose filter has labelled it.
pub fn relay(wanted: Annotations) {
    let keeps_headers = needs_headers(wanted);
    for (header, key) in FIELDS {
        if wanted.access_log {
            host::set_filter_state(key, &host::response_header(header).unwrap_or_default());
        }
        if !keeps_headers {
            host::remove_response_header(header);
        }
    }
}

/// Returns the header for its reply.
pub fn label_refusal(wanted: Annotations, refusal: &Refusal) -> Option<(&'static str, String)> {
    let (header, key) = REASON;
    if wanted.access_log {
        host::set_filter_state(key, refusal.code().as_bytes());
    }
    needs_headers(wanted).then(|| (header, refusal.code().into()))
}

/// On the re-entry listener, headers are the only way to the first listener's log.
fn needs_headers(wanted: Annotations) -> bool {
    wanted.response_headers
        || (wanted.access_log && host::route_name().starts_with(Attempt::ROUTE.as_bytes()))
}
