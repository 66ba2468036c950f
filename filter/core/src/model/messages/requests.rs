//! What became of each request. No message holds any part of a prompt.

use std::time::Duration;

use prost::{Enumeration, Message};

use super::{Annotation, TargetId};

/// A request is slow if it waits this long for a replica,
const SLOW_WAIT: Duration = Duration::from_secs(1);
/// or for its first token,
const SLOW_FIRST_TOKEN: Duration = Duration::from_secs(5);
/// or for a reply that is not streamed.
const SLOW_REPLY: Duration = Duration::from_secs(30);

/// One client's request, over all its attempts. Times are in nanoseconds, on Envoy's clock.
#[derive(Clone, PartialEq, Message)]
pub struct RequestRecord {
    /// The `x-request-id` of its reply.
    #[prost(string, tag = "1")]
    pub id: String,
    /// Tells it from the other requests of its filter, since clients may repeat an id.
    #[prost(uint64, tag = "2")]
    pub serial: u64,
    /// Whether this is only its retry on the re-entry listener. The first filter reports the whole.
    #[prost(bool, tag = "3")]
    pub is_reentry: bool,
    /// Its path, without the query.
    #[prost(string, tag = "4")]
    pub path: String,
    /// The model or alias that the client asked for.
    #[prost(string, optional, tag = "5")]
    pub model: Option<String>,
    /// The target that had it last, if it is for an alias.
    #[prost(message, optional, tag = "6")]
    pub alias: Option<TargetId>,
    /// Its entry in `tenants`.
    #[prost(string, optional, tag = "7")]
    pub tenant: Option<String>,
    /// Its pool, unless it was refused before it had one.
    #[prost(string, optional, tag = "8")]
    pub pool: Option<String>,
    /// Its policy class.
    #[prost(string, optional, tag = "9")]
    pub class: Option<String>,
    /// Whether it adds no load, like a health check or a list of models.
    #[prost(bool, tag = "10")]
    pub is_query: bool,
    /// When its headers came.
    #[prost(fixed64, tag = "11")]
    pub arrived_nanos: u64,
    /// When enough of its body had come to route it.
    #[prost(fixed64, optional, tag = "12")]
    pub read_nanos: Option<u64>,
    /// When its stream's first token came.
    #[prost(fixed64, optional, tag = "13")]
    pub first_token_nanos: Option<u64>,
    /// `None` while it is open.
    #[prost(fixed64, optional, tag = "14")]
    pub ended_nanos: Option<u64>,
    /// Each time that it was sent to a replica, in order.
    #[prost(message, repeated, tag = "15")]
    pub attempts: Vec<AttemptRecord>,
    /// The [cause](crate::model::WaitCause) of a wait that has not led to an attempt.
    #[prost(string, optional, tag = "16")]
    pub waits_for: Option<String>,
    /// The gate that holds it.
    #[prost(string, optional, tag = "17")]
    pub gate: Option<String>,
    /// How it ended.
    #[prost(enumeration = "RequestOutcome", tag = "18")]
    pub outcome: i32,
    /// The status that its client got, or 0.
    #[prost(uint32, tag = "19")]
    pub status: u32,
    /// The code of its refusal.
    #[prost(string, optional, tag = "20")]
    pub refusal: Option<String>,
    /// The message of its refusal.
    #[prost(string, optional, tag = "21")]
    pub message: Option<String>,
    /// The prompt's estimated length.
    #[prost(uint32, tag = "22")]
    pub prompt_tokens: u32,
    /// The prompt's length as the engine counted it, if the reply's usage was read.
    #[prost(uint32, optional, tag = "23")]
    pub counted_prompt_tokens: Option<u32>,
    /// The same for its cached tokens.
    #[prost(uint32, optional, tag = "24")]
    pub counted_cached_tokens: Option<u32>,
    /// About how many tokens were generated.
    #[prost(uint32, tag = "25")]
    pub output_tokens: u32,
}

/// One sending of a request to a replica.
#[derive(Clone, PartialEq, Message)]
pub struct AttemptRecord {
    /// Where it went, and why.
    #[prost(message, required, tag = "1")]
    pub label: Annotation,
    /// When it was sent.
    #[prost(fixed64, tag = "2")]
    pub sent_nanos: u64,
    /// When it failed, if it did.
    #[prost(fixed64, optional, tag = "3")]
    pub failed_nanos: Option<u64>,
    /// The replica's status, or 0 if it sent none.
    #[prost(uint32, tag = "4")]
    pub status: u32,
    /// The name of its [fault](crate::inspect::reply::Fault).
    #[prost(string, optional, tag = "5")]
    pub fault: Option<String>,
    /// Envoy's `response.code_details`, if Envoy answered in the replica's place.
    #[prost(string, optional, tag = "6")]
    pub envoy_details: Option<String>,
    /// The gate that last held the request before this attempt.
    #[prost(string, optional, tag = "7")]
    pub gate: Option<String>,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum RequestOutcome {
    /// The engine did the work.
    Answered = 0,
    /// The engine failed it, or cut the reply short.
    Failed = 1,
    /// The engine turned it down, as with a 400.
    Declined = 2,
    /// Warmpath turned it down.
    Refused = 3,
    /// The client left before any output.
    Cancelled = 4,
}

impl RequestOutcome {
    /// The names in metrics, in the order of the variants.
    pub const NAMES: [&str; 5] = ["answered", "failed", "declined", "refused", "cancelled"];

    /// Its name in metrics.
    pub fn name(self) -> &'static str {
        Self::NAMES.get(self as usize).copied().unwrap_or_default()
    }
}

impl RequestRecord {
    /// The time from the end of its upload until `nanos`.
    pub fn elapsed(&self, nanos: u64) -> Duration {
        Duration::from_nanos(nanos.saturating_sub(self.read_nanos.unwrap_or(self.arrived_nanos)))
    }

    /// False for a query that was answered. Health checks would hide what becomes of real requests.
    pub fn is_counted(&self) -> bool {
        !self.is_query || self.outcome() != RequestOutcome::Answered
    }

    /// How long it waited for replicas, without the time that its attempts took.
    pub fn waited(&self) -> Duration {
        let refused_at = self.waits_for.as_ref().and(self.ended_nanos);
        let Some(first) = self.attempts.first() else {
            return refused_at.map_or(Duration::ZERO, |ended| self.elapsed(ended));
        };
        let ends = self.attempts.iter().skip(1).map(|next| next.sent_nanos);
        let later = self.attempts.iter().zip(ends.chain(refused_at));
        let later = later.filter_map(|(attempt, end)| end.checked_sub(attempt.failed_nanos?));
        Duration::from_micros(first.label.waited_micros) + Duration::from_nanos(later.sum())
    }

    /// What it waits for, or else what it last waited for.
    pub fn wait_cause(&self) -> Option<&str> {
        let mut attempts = self.attempts.iter().rev();
        let earlier = || attempts.find_map(|attempt| attempt.label.waited_for.as_deref());
        self.waits_for.as_deref().or_else(earlier)
    }

    /// The time to its first token, if it is a stream that has had one.
    pub fn first_token(&self) -> Option<Duration> {
        self.first_token_nanos.map(|nanos| self.elapsed(nanos))
    }

    /// The prompt's tokens that were predicted to be cached on the replica that began its reply.
    pub fn cached_tokens(&self) -> u32 {
        let mut attempts = self.attempts.iter();
        let began = attempts.rfind(|attempt| !self.is_continued_by(attempt));
        began.map_or(0, |attempt| attempt.label.cached_tokens)
    }

    /// Whether the prompt of `attempt` includes output that the client already had.
    pub fn is_continued_by(&self, attempt: &AttemptRecord) -> bool {
        (self.first_token_nanos).is_some_and(|first_token| first_token < attempt.sent_nanos)
    }

    /// Whether it has ended, and its client was kept waiting or it needed a second attempt.
    pub fn is_slow(&self) -> bool {
        let Some(ended) = self.ended_nanos else {
            return false;
        };
        let is_late = match self.first_token() {
            Some(first_token) => first_token >= SLOW_FIRST_TOKEN,
            None if self.outcome() == RequestOutcome::Answered => self.elapsed(ended) >= SLOW_REPLY,
            None => self.elapsed(ended) >= SLOW_FIRST_TOKEN,
        };
        is_late || self.waited() >= SLOW_WAIT || self.attempts.len() > 1
    }
}
