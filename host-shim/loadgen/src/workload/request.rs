//! Requests, described by the segments of text that they share.

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use crate::{Error, error::check_factor};

/// The most requests that a trace or a generator may yield.
pub(crate) const MAX_REQUESTS: usize = 1_000_000;
/// The most tokens in a trace's prompt, or in its reply.
pub(super) const MAX_TOKENS: u32 = 2_000_000;

/// Requests in order of arrival. Cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload(Arc<[Request]>);

impl Workload {
    /// Sorts requests by arrival. Those that arrive together keep their order.
    pub fn new(mut requests: Vec<Request>) -> Self {
        requests.sort_by_key(|request| request.arrival);
        Self(requests.into())
    }

    /// The requests, earliest first.
    pub fn requests(&self) -> &[Request] {
        &self.0
    }

    /// The same requests, arriving `speed` times as fast.
    pub fn at_speed(&self, speed: f64) -> Result<Self, Error> {
        check_factor("speed", speed)?;
        let sped = |request: &Request| Request {
            arrival: request.arrival.div_f64(speed),
            ..request.clone()
        };
        Ok(Self(self.0.iter().map(sped).collect()))
    }

    /// The earliest `count` requests, or all of them if there are fewer.
    pub fn first(&self, count: usize) -> Self {
        Self(self.0.iter().take(count).cloned().collect())
    }
}

/// One chat request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// When the request is sent, counted from the start of the run.
    pub arrival: Duration,
    /// The prompt.
    pub messages: Vec<Message>,
    /// The length of the reply that the request asks for.
    pub output_tokens: u32,
}

impl Request {
    /// The prompt as `(segment id, token count)` runs, in order.
    pub fn runs(&self) -> impl Iterator<Item = (u64, u32)> {
        let segments = self.messages.iter().flat_map(|message| &message.segments);
        segments.map(|segment| (segment.id, segment.tokens))
    }

    /// The prompt's length, without the few tokens that a chat template adds.
    pub fn prompt_tokens(&self) -> u32 {
        self.runs()
            .fold(0, |sum, (_, tokens)| sum.saturating_add(tokens))
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The message's author.
    pub role: Role,
    /// The message's content.
    pub segments: Vec<Segment>,
}

/// The author of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the chat API's own names")]
pub enum Role {
    System,
    User,
    Assistant,
}

/// The first `tokens` tokens of the endless text that `id` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    /// Equal ids mean equal text. Texts of different ids differ from their first word.
    pub id: u64,
    /// The segment's length.
    pub tokens: u32,
}
