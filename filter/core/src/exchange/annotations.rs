//! Writes what is known of a request to its reply's headers and to the access log.

use std::time::Duration;

use super::context::Context;
use crate::config::Annotations;
use crate::model::messages::{Balance, RateLimits, RequestRecord};

pub type HeaderList = Vec<(&'static str, String)>;

type Read = fn(&RequestRecord) -> Option<String>;

/// Each field of the access log, under its key in Envoy's filter state.
#[rustfmt::skip]
pub const LOG_FIELDS: [(&str, Read); 12] = [
    ("warmpath_request_id", |it| Some(it.id.clone())),
    ("warmpath_model", |it| it.model.clone()),
    ("warmpath_tenant", |it| it.tenant.clone()),
    ("warmpath_class", |it| it.class.clone()),
    ("warmpath_replica", replica),
    ("warmpath_reason", reason),
    ("warmpath_prompt_tokens", |it| it.pool.as_ref().map(|_| it.prompt_tokens.to_string())),
    ("warmpath_cached_tokens", cached_tokens),
    ("warmpath_queue_ms", wait_millis),
    ("warmpath_queue_cause", |it| it.wait_cause().map(Into::into)),
    ("warmpath_attempts", |it| Some(it.attempts.len().to_string())),
    ("warmpath_first_token_ms", |it| it.first_token().map(millis)),
];
const RESPONSE_HEADERS: [(&str, Read); 4] = [
    ("x-warmpath-replica", replica),
    ("x-warmpath-reason", reason),
    ("x-warmpath-cached-tokens", cached_tokens),
    ("x-warmpath-queue-ms", queue_millis),
];
const QUEUE_DURATION: (&str, Read) = ("x-llm-d-flow-queue-duration-ms", queue_millis);
#[rustfmt::skip]
const RATE_LIMIT_HEADERS: [[&str; 3]; 2] = [
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];

/// The values that a stream's access log has. Envoy writes the log before a filter hears of the
/// stream's end, so each value is stored as soon as it is known.
#[derive(Default)]
pub struct LogFields(Vec<Option<String>>);

impl LogFields {
    pub fn update(&mut self, cx: &Context, record: &RequestRecord) {
        if !cx.config.annotations.access_log || record.is_reentry {
            return;
        }
        self.0.resize(LOG_FIELDS.len(), None);
        for ((key, read), logged) in LOG_FIELDS.into_iter().zip(&mut self.0) {
            if let Some(value) = read(record).filter(|value| Some(value) != logged.as_ref()) {
                cx.host.set_log_field(cx.client, key, logged.insert(value));
            }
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

/// The headers that the operator has asked for.
pub fn decision_headers(wanted: Annotations, record: &RequestRecord) -> HeaderList {
    let own = RESPONSE_HEADERS.iter().filter(|_| wanted.response_headers);
    let all = own.chain(wanted.queue_duration_header.then_some(&QUEUE_DURATION));
    all.filter_map(|(name, read)| Some((*name, read(record)?)))
        .collect()
}

/// OpenAI's headers for what is left of the client's quotas.
pub fn rate_limit_headers(limits: &RateLimits) -> impl Iterator<Item = (&'static str, String)> {
    let values = |balance: Balance| {
        let reset = go_duration(Duration::from_millis(balance.reset_millis));
        [
            balance.limit.to_string(),
            balance.remaining.to_string(),
            reset,
        ]
    };
    let each = RATE_LIMIT_HEADERS.into_iter();
    each.zip([limits.requests, limits.tokens])
        .filter_map(move |(names, balance)| Some(names.into_iter().zip(values(balance?))))
        .flatten()
}

/// As in `20ms`, `59s` and `6m0s`.
fn go_duration(time: Duration) -> String {
    let seconds = time.as_millis().div_ceil(1000);
    match (time.as_millis(), seconds / 3600, seconds / 60 % 60) {
        (millis @ 1..1000, ..) => format!("{millis}ms"),
        (_, 0, 0) => format!("{seconds}s"),
        (_, 0, minutes) => format!("{minutes}m{}s", seconds % 60),
        (_, hours, minutes) => format!("{hours}h{minutes}m{}s", seconds % 60),
    }
}

fn replica(record: &RequestRecord) -> Option<String> {
    let last = record
        .attempts
        .last()
        .filter(|_| record.refusal.is_none())?;
    // Discovery may give a replica any name, and Envoy does not validate a filter's headers.
    Some(last.label.replica.replace(char::is_control, " "))
}

fn reason(record: &RequestRecord) -> Option<String> {
    let pick = record.attempts.last().map(|last| &last.label.reason);
    record.refusal.as_ref().or(pick).cloned()
}

fn cached_tokens(record: &RequestRecord) -> Option<String> {
    let is_sent = !record.attempts.is_empty() && record.refusal.is_none();
    is_sent.then(|| record.cached_tokens().to_string())
}

fn wait_millis(record: &RequestRecord) -> Option<String> {
    let is_known = !record.attempts.is_empty() || record.waits_for.is_some();
    is_known.then(|| millis(record.waited()))
}

fn queue_millis(record: &RequestRecord) -> Option<String> {
    let waited = match (record.attempts.last(), &record.waits_for) {
        (_, Some(_)) => record.elapsed(record.ended_nanos?),
        (last, None) => Duration::from_micros(last?.label.waited_micros),
    };
    Some(millis(waited))
}

fn millis(time: Duration) -> String {
    time.as_millis().to_string()
}
