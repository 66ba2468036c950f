//! A request's record in words: what happened to it when, and where its time went.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmpath_core::Time;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::model::messages::{Annotation, AttemptRecord, RequestOutcome, RequestRecord};

use crate::outcomes;
use crate::reasons::meaning;

/// A shorter upload or wait gets no line.
const BRIEF: Duration = Duration::from_millis(5);

/// One request, as the admin API shows it. Times are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the others are those of a `RequestRecord`")]
pub struct Story {
    pub id: String,
    /// Its arrival, in Unix seconds.
    pub at: f64,
    pub path: String,
    pub model: Option<String>,
    pub tenant: Option<String>,
    pub pool: Option<String>,
    pub policy_class: Option<String>,
    /// How it ended, or else `reading`, `waiting` or `running`.
    pub outcome: String,
    pub status: Option<u32>,
    /// Why it was not answered.
    pub reason: Option<String>,
    /// The replica of its last attempt.
    pub replica: Option<String>,
    pub attempts: usize,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub output_tokens: u32,
    pub waited_seconds: f64,
    pub wait_cause: Option<String>,
    pub gate: Option<String>,
    pub first_token_seconds: Option<f64>,
    /// From its arrival to its end, or to now.
    pub seconds: f64,
    /// How it ended, and what took longest.
    pub summary: String,
    pub events: Vec<Event>,
}

/// One step of a story.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Since the request's arrival.
    pub seconds: f64,
    /// One or more sentences.
    pub text: String,
}

/// Walks a record's times in order.
struct Teller<'a> {
    record: &'a RequestRecord,
    /// The end of what has been told, in nanoseconds.
    at: u64,
    events: Vec<Event>,
    /// The stretches before the first output, each with what the time went to.
    spans: Vec<(Duration, String)>,
    waited: Duration,
}

impl Story {
    /// `now` is the end of a request that is open.
    pub fn new(record: &RequestRecord, now: Time) -> Self {
        let end = record.ended_nanos.unwrap_or(now.as_nanos());
        let mut teller = Teller {
            record,
            at: record.arrived_nanos,
            events: Vec::new(),
            spans: Vec::new(),
            waited: Duration::ZERO,
        };
        teller.tell(end);
        let outcome = match record.ended_nanos {
            Some(_) => record.outcome().name(),
            None if record.waits_for.is_some() => "waiting",
            None if record.attempts.is_empty() => "reading",
            None => "running",
        };
        let last = record.attempts.last();
        Self {
            id: record.id.clone(),
            at: record.arrived_nanos as f64 / 1e9,
            path: record.path.clone(),
            model: record.model.clone(),
            tenant: record.tenant.clone(),
            pool: record.pool.clone(),
            policy_class: record.class.clone(),
            outcome: outcome.into(),
            status: Some(record.status).filter(|status| *status > 0),
            reason: record.ended_nanos.and_then(|_| outcomes::reason(record)),
            replica: last.map(|last| last.label.replica.clone()),
            attempts: record.attempts.len(),
            prompt_tokens: record.prompt_tokens,
            cached_tokens: record.cached_tokens(),
            output_tokens: record.output_tokens,
            waited_seconds: teller.waited.as_secs_f64(),
            wait_cause: record.wait_cause().map(Into::into),
            gate: record.gate.clone(),
            first_token_seconds: record.first_token().map(|time| time.as_secs_f64()),
            seconds: between(record.arrived_nanos, end).as_secs_f64(),
            summary: teller.summary(outcome, end),
            events: teller.events,
        }
    }
}

impl Teller<'_> {
    fn tell(&mut self, end: u64) {
        let record = self.record;
        self.say(record.arrived_nanos, "It arrived.".into());
        let read = record.read_nanos.unwrap_or(end);
        let upload = self.pass(read, "receiving its body".into());
        if upload >= BRIEF && record.read_nanos.is_some() {
            self.say(read, "Its body was there.".into());
        }
        for (index, attempt) in record.attempts.iter().enumerate() {
            self.wait(
                attempt.sent_nanos,
                attempt.label.waited_for.as_deref(),
                attempt.gate.as_deref(),
            );
            self.say(attempt.sent_nanos, sending(&attempt.label));
            let next = record.attempts.get(index + 1).map(|next| next.sent_nanos);
            self.follow(attempt, attempt.failed_nanos.or(next).unwrap_or(end));
        }
        if record.waits_for.is_some() {
            self.wait(end, record.waits_for.as_deref(), record.gate.as_deref());
        }
        if record.ended_nanos.is_some() {
            self.say(end, self.ending());
        }
    }

    fn wait(&mut self, until: u64, cause: Option<&str>, gate: Option<&str>) {
        let Some(cause) = cause else {
            self.pass(until, "being routed".into());
            return;
        };
        let gate = gate.map(|name| format!(" at the gate {name}"));
        let why = format!("{}: {} ({cause})", gate.unwrap_or_default(), meaning(cause));
        let since = self.at;
        let waited = self.pass(until, format!("waiting{why}"));
        self.waited += waited;
        if waited >= BRIEF {
            self.say(since, format!("It waited {}{why}.", time(waited)));
        }
    }

    fn follow(&mut self, attempt: &AttemptRecord, end: u64) {
        let (record, Annotation { replica, .. }) = (self.record, &attempt.label);
        let first_token = record.first_token_nanos;
        match first_token.filter(|at| (attempt.sent_nanos..=end).contains(at)) {
            Some(at) => {
                let uncached = (attempt.label.tokens).saturating_sub(attempt.label.cached_tokens);
                let work =
                    format!("in the queue of {replica}, and prefilling {uncached} uncached tokens");
                let took = self.pass(at, work);
                self.say(
                    at,
                    format!("Its first token came, {} after it was sent.", time(took)),
                );
                self.at = end;
            }
            None if attempt.fault.is_some() => {
                self.pass(end, format!("on {replica}, which did not answer it"));
            }
            None => _ = self.pass(end, format!("on {replica}, with no output until the reply")),
        }
        if let Some(fault) = attempt.fault.as_ref().and_then(|name| name.parse().ok()) {
            self.say(end, format!("{replica} {}.", failure(attempt, fault)));
        }
    }

    fn ending(&self) -> String {
        let record = self.record;
        match record.outcome() {
            RequestOutcome::Refused => format!(
                "Warmpath refused it with {} ({}): {}",
                record.status,
                record.refusal(),
                record.message()
            ),
            RequestOutcome::Cancelled => "Its client left.".into(),
            RequestOutcome::Answered if record.is_query => "It ended.".into(),
            RequestOutcome::Answered => {
                let counted = match (record.counted_prompt_tokens, record.counted_cached_tokens) {
                    (Some(all), Some(cached)) => {
                        format!(" The engine counted {all} prompt tokens, {cached} of them cached.")
                    }
                    (Some(all), None) => format!(" The engine counted {all} prompt tokens."),
                    _ => String::new(),
                };
                let output = record.output_tokens;
                format!("It ended, after about {output} output tokens.{counted}")
            }
            _ if record.status < 300 => "Its client got a reply that ends in an error.".into(),
            _ => format!("Its client got {}.", record.status),
        }
    }

    fn summary(&self, outcome: &str, end: u64) -> String {
        let record = self.record;
        let total = time(between(record.arrived_nanos, end));
        let mut summary = match (record.ended_nanos, record.outcome()) {
            (None, _) => format!("It is still {outcome}, {total} after it arrived."),
            (_, RequestOutcome::Failed) => format!("It failed after {total}."),
            _ => format!("It was {outcome} after {total}."),
        };
        if let Some(at) = record.first_token_nanos {
            let first_token = time(between(record.arrived_nanos, at));
            let output = time(between(at, end));
            summary += &format!(" Its output took {output}, and its first token {first_token}.");
        }
        let longest = self.spans.iter().max_by_key(|(span, _)| *span);
        if let Some((span, what)) = longest.filter(|(span, _)| *span >= BRIEF) {
            summary += &format!(
                " The longest part of that, {}, was spent {what}.",
                time(*span)
            );
        }
        summary
    }

    /// Moves on to `until`, and returns the time that has passed.
    fn pass(&mut self, until: u64, what: String) -> Duration {
        let span = between(self.at, until);
        if self.record.first_token_nanos.is_none_or(|at| until <= at) {
            self.spans.push((span, what));
        }
        self.at = self.at.max(until);
        span
    }

    fn say(&mut self, at: u64, text: String) {
        let seconds = between(self.record.arrived_nanos, at).as_secs_f64();
        self.events.push(Event { seconds, text });
    }
}

fn sending(label: &Annotation) -> String {
    let Annotation {
        replica,
        reason,
        tokens,
        cached_tokens: cached,
        ..
    } = label;
    let mut text = match &**reason {
        "observed" => format!("Envoy chose its replica. Warmpath would have chosen {replica}."),
        _ => format!("It was sent to {replica}: {} ({reason}).", meaning(reason)),
    };
    if let Some(prefiller) = &label.prefiller {
        text += &format!(" It was split, and {prefiller} prefilled it.");
    }
    if let Some(micros) = label.predicted_micros.filter(|_| *tokens > 0) {
        let predicted = time(Duration::from_micros(micros));
        text += &format!(
            " Warmpath expected {cached} of about {tokens} prompt tokens to be cached, and a first token in {predicted}."
        );
    }
    text
}

fn failure(attempt: &AttemptRecord, fault: Fault) -> String {
    match (fault, attempt.status, &attempt.envoy_details) {
        (Fault::Evicted, ..) => "had to give it up, to make room for interactive work".into(),
        (Fault::Hung, ..) => "stopped producing output, or was drained".into(),
        (_, _, Some(details)) => format!("sent no reply (Envoy says {details})"),
        (Fault::Refused, 0, _) => "refused the connection, or answered 429".into(),
        (_, 0, _) => "or its prefill replica failed before any reply".into(),
        (_, status @ 300.., _) => format!("answered {status}"),
        (Fault::Refused, ..) => "said in its reply that it had no room".into(),
        (Fault::Rejected, ..) => "said in its reply that the request is invalid".into(),
        (Fault::Died, ..) => "died, or its connection broke".into(),
        _ => "sent an error, or cut its reply short".into(),
    }
}

fn between(from_nanos: u64, to_nanos: u64) -> Duration {
    Duration::from_nanos(to_nanos.saturating_sub(from_nanos))
}

/// A time for people to read.
pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        seconds => format!("{seconds:.2} s"),
    }
}
