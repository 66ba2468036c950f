//! Writes a request's routing decision to its reply's headers and to the access log.

use super::context::Context;
use super::host::{Headers, Property};
use crate::model::{Attempt, Refusal};

const QUEUE_DURATION: &str = "x-llm-d-flow-queue-duration-ms";
const REASON: (&str, &str) = ("x-warmpath-reason", "warmpath_reason");
/// Each header, with its key in the access log.
const FIELDS: [(&str, &str); 4] = [
    ("x-warmpath-replica", "warmpath_replica"),
    REASON,
    ("x-warmpath-cached-tokens", "warmpath_cached_tokens"),
    ("x-warmpath-queue-ms", "warmpath_queue_ms"),
];

/// Logs the decision as soon as the request is sent, because its client may leave before the reply.
pub fn annotate_request(cx: &mut Context) {
    if cx.config.annotations.access_log {
        for ((_, key), value) in FIELDS.into_iter().zip(values(cx).into_iter().flatten()) {
            cx.host.set_log_field(cx.client, key, &value);
        }
    }
}

/// Envoy takes the relay listener for the host of a relayed request.
pub fn annotate_leg(cx: &Context, address: &str) {
    if cx.config.annotations.access_log {
        cx.host
            .set_log_field(cx.client, "warmpath_upstream", address);
    }
}

pub fn annotate_reply(cx: &mut Context, headers: &Headers) {
    let wanted = cx.config.annotations;
    // The filter on the re-entry listener sets the header itself.
    if wanted.queue_duration_header
        && !cx.went_to_reentry()
        && let Some(waited) = cx.in_flight(|request| request.waited())
    {
        let millis = waited.as_millis().to_string();
        cx.reply().set_header(QUEUE_DURATION, &millis);
    }
    if !wanted.are_wanted() {
        return;
    }
    // The filter on the re-entry listener has put its own decision in the headers.
    let values = match cx.went_to_reentry() {
        true => Some(FIELDS.map(|(header, _)| headers.text(header).into())),
        false => values(cx),
    };
    let needs_headers = needs_headers(cx);
    for ((header, key), value) in FIELDS.into_iter().zip(values.into_iter().flatten()) {
        if wanted.access_log {
            cx.host.set_log_field(cx.client, key, &value);
        }
        if !needs_headers {
            cx.reply().remove_header(header);
        } else if value != headers.text(header) {
            cx.reply().set_header(header, &value);
        }
    }
}

/// Returns the header for the refusal's reply.
pub fn annotate_refusal(cx: &Context, refusal: &Refusal) -> Option<(&'static str, String)> {
    let (header, key) = REASON;
    if cx.config.annotations.access_log {
        cx.host.set_log_field(cx.client, key, refusal.code());
    }
    needs_headers(cx).then(|| (header, refusal.code().into()))
}

/// In the order of [`FIELDS`].
fn values(cx: &mut Context) -> Option<[String; 4]> {
    let label = cx.in_flight(|request| request.label())?;
    Some([
        // Discovery may give a replica any name, and Envoy does not validate a filter's headers.
        label.replica.replace(char::is_control, " "),
        label.reason,
        label.cached_tokens.to_string(),
        (label.waited_micros / 1000).to_string(),
    ])
}

/// On the re-entry listener, headers are the only way to reach the first listener's log.
fn needs_headers(cx: &Context) -> bool {
    let wanted = cx.config.annotations;
    wanted.response_headers
        || (wanted.access_log && cx.property(Property::RouteName).starts_with(Attempt::ROUTE))
}
