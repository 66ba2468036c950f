//! The errors that engines put into a reply, whatever its status says.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde_json::Value;
use strum::{EnumString, IntoStaticStr};

/// Why an attempt brought no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// The engine says that it has no room, so it has not started on the request.
    Refused,
    /// Any other 503. SGLang also answers this after it has generated for a long time.
    Unavailable,
    /// The engine blames the request.
    Rejected,
    /// The engine failed, aborted or cut the reply short.
    Failed,
    /// The engine has crashed, or its connection broke. This very request may be the cause.
    Died,
    /// The replica is frozen, or must be left for another reason than a failure.
    Hung,
    /// The request is batch work, and must make room. Neither it nor the replica is at fault.
    Evicted,
}

/// An event without one of these is not an error, and need not be parsed. In generated text the
/// quotes are escaped, so they do not match there.
static ERROR_MARKERS: LazyLock<[Finder<'static>; 2]> =
    LazyLock::new(|| ["\"error\"", "\"abort\""].map(Finder::new));

impl Fault {
    /// The name in a request's record.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What an HTTP status, or the same number in an error, means.
    pub fn of_status(status: u64) -> Self {
        match status {
            429 | 529 => Self::Refused,
            502 => Self::Died,
            503 => Self::Unavailable,
            300..=499 | 501 => Self::Rejected,
            _ => Self::Failed,
        }
    }

    /// What it means that Envoy got no reply, by its `response.code_details`.
    pub fn of_reset(details: &str) -> Option<Self> {
        let cause = details.strip_prefix("upstream_reset_before_response_started{")?;
        let is_one_of = |causes: &[&str]| causes.iter().any(|start| cause.starts_with(start));
        if is_one_of(&["remote_connection_failure", "connection_timeout"]) {
            return Some(Self::Refused);
        }
        is_one_of(&["connection_termination", "remote_reset", "protocol_error"])
            .then_some(Self::Died)
    }

    /// Whether the fault counts against the replica's health.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Died)
    }

    /// Whether `json` is worth parsing for an error.
    pub(super) fn may_be_in(json: &[u8]) -> bool {
        ERROR_MARKERS.iter().any(|marker| {
            marker.find_iter(json).any(|at| {
                let after = json.get(at + marker.needle().len()..).unwrap_or_default();
                // Every long event of the Responses API has `"error": null`.
                !after.starts_with(b":null") && !after.starts_with(b": null")
            })
        })
    }

    /// The error that an event or a whole reply reports.
    ///
    /// Only the places that an engine writes count, since a client can have any key echoed
    /// elsewhere.
    pub(super) fn reported_by(event: &Value) -> Option<Self> {
        if let Some(batch) = event.as_array() {
            return batch.iter().find_map(Self::reported_by);
        }
        let mut errors = ["/error", "/response/error"].into_iter();
        let is_error = |key| event.get(key).is_some_and(|kind| kind == "error");
        let error = errors
            .find_map(|place| event.pointer(place).filter(|error| !error.is_null()))
            .or((is_error("object") || is_error("type")).then_some(event));
        let abort = || {
            finish_reasons(event).find(|reason| {
                let kind = reason.get("type").unwrap_or(reason);
                kind == "abort" || kind == "error"
            })
        };
        error.or_else(abort).map(Self::of_error)
    }

    /// What an error object means.
    pub(super) fn of_error(error: &Value) -> Self {
        let text = |key| error.get(key).and_then(Value::as_str).unwrap_or_default();
        if text("message").contains("queue is full") {
            return Self::Refused;
        } else if text("message").contains("EngineCore") {
            return Self::Died;
        }
        let status = ["code", "status_code"]
            .into_iter()
            .find_map(|key| error.get(key)?.as_u64().or(text(key).parse().ok()));
        let named = [text("type"), text("code")].into_iter().find_map(|name| {
            Some(match name {
                "overloaded_error" | "rate_limit_error" | "rate_limit_exceeded" => Self::Refused,
                "invalid_request_error" | "BadRequestError" | "invalid_prompt" => Self::Rejected,
                "context_length_exceeded" | "request_too_large" => Self::Rejected,
                "authentication_error" | "permission_error" | "not_found_error" => Self::Rejected,
                _ => return None,
            })
        });
        status
            .map(Self::of_status)
            .or(named)
            .unwrap_or(Self::Failed)
    }
}

/// Why the event's choices, or SGLang's native reply, have ended.
pub(super) fn finish_reasons(event: &Value) -> impl Iterator<Item = &Value> {
    let choices = event.get("choices").and_then(Value::as_array);
    let parts = choices.into_iter().flatten().chain(event.get("meta_info"));
    parts.filter_map(|part| part.get("finish_reason").filter(|reason| !reason.is_null()))
}
