//! Reads a reply's token usage, for quotas, recordings, tenants' totals, and what is believed of the
//! engine's cache and tokens.

use super::context::Context;
use super::host::Headers;
use crate::inspect::Inspection;
use crate::inspect::reply::{TAIL_BYTES, Usage};
use crate::inspect::tokens::{BYTES_PER_TOKEN, TokenCounter};
use crate::model::messages::PROGRESS_TOKENS;
use crate::model::{Api, RequestId};

/// One stream in this many is read for its cached tokens, which describe the whole replica.
const SAMPLING: RequestId = 8;

#[derive(Default)]
pub struct UsageReader {
    /// The request that is charged. It stays when a relay sends another in its place.
    id: RequestId,
    is_stream: bool,
    /// Whether the reply only confirms that the engine will do the work later.
    is_job: bool,
    /// Whether the reply is known to end with its usage.
    ends_with_usage: bool,
    /// Whether the reply's usage may be used to correct the estimate of the cache.
    is_sampled: bool,
    /// The size in tokens of a JSON body in which no prompt was found.
    unread_tokens: Option<u32>,
    mode: Mode,
}

#[derive(Default)]
enum Mode {
    #[default]
    NoReply,
    Ignoring,
    /// Keeps the last bytes so far, where the usage will be.
    KeepingTail(Vec<u8>),
    Counting {
        counter: Box<TokenCounter>,
        /// The output tokens that the router knows of.
        reported: u32,
    },
}

impl UsageReader {
    pub fn without_json(id: RequestId) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    /// For a request with a JSON body of `json_bytes`.
    pub fn new(id: RequestId, api: Api, inspection: &Inspection, json_bytes: usize) -> Self {
        let streams_usage = inspection.includes_usage || api == Api::Responses;
        let ends_with_usage = !inspection.stream || streams_usage || api.is_ollama();
        let is_job = api == Api::MessageBatches;
        Self {
            id,
            is_stream: inspection.stream && !is_job,
            is_job,
            ends_with_usage,
            is_sampled: !inspection.stream || (streams_usage && id.is_multiple_of(SAMPLING)),
            unread_tokens: (inspection.prompt.size.weight() == 0)
                .then_some((json_bytes as u64 / BYTES_PER_TOKEN) as u32),
            mode: Mode::NoReply,
        }
    }

    /// Starts on a new reply.
    pub fn begin(&mut self, cx: &mut Context, headers: &Headers) {
        // Neither a WebSocket's frames nor a compressed reply can be read as JSON.
        let is_json = || headers.text(":status") != "101" && !headers.is_compressed();
        let Some(mut request) = cx.router.in_flight(self.id) else {
            return self.mode = Mode::Ignoring;
        };
        self.mode = if request.counts_tokens() && !self.is_job && is_json() {
            Mode::Counting {
                counter: Box::default(),
                reported: 0,
            }
        } else if (self.ends_with_usage && request.wants_usage())
            || (self.is_sampled && request.doubts_cache())
        {
            Mode::KeepingTail(Vec::new())
        } else {
            Mode::Ignoring
        };
    }

    /// How many of a chunk's last bytes [`Self::read`] needs.
    pub fn wanted_bytes(&self) -> usize {
        match self.mode {
            Mode::NoReply | Mode::Ignoring => 0,
            Mode::KeepingTail(_) => TAIL_BYTES,
            Mode::Counting { .. } => usize::MAX,
        }
    }

    pub fn read(&mut self, cx: &mut Context, chunk: &[u8]) {
        match &mut self.mode {
            Mode::NoReply | Mode::Ignoring => {}
            Mode::KeepingTail(tail) => {
                tail.extend(chunk.rchunks(TAIL_BYTES).next().unwrap_or_default());
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            Mode::Counting { counter, reported } => {
                counter.read(chunk);
                let usage = counter.so_far();
                let output = usage.output_tokens.unwrap_or(0);
                if u64::from(output.saturating_sub(*reported)) >= PROGRESS_TOKENS {
                    *reported = output;
                    if let Some(mut request) = cx.router.in_flight(self.id) {
                        request.report_progress(usage);
                    }
                }
            }
        }
    }

    /// Tells the router the usage of the whole reply, if anything is known of it, and returns that.
    pub fn record(&self, cx: &mut Context) -> Option<Usage> {
        let usage = self.total()?;
        if let Some(mut request) = cx.router.in_flight(self.id) {
            request.record_usage(usage);
        }
        Some(usage)
    }

    fn total(&self) -> Option<Usage> {
        match &self.mode {
            // A stream's tokens would have been seen, so the engine worked only on the prompt.
            Mode::NoReply if self.is_stream => Some(Usage {
                output_tokens: Some(0),
                ..Usage::default()
            }),
            Mode::NoReply | Mode::Ignoring => None,
            Mode::KeepingTail(tail) => Some(Usage::read(tail)),
            Mode::Counting { counter, .. } => {
                let mut usage = counter.at_end(self.is_stream);
                if usage.output_tokens > Some(0) {
                    usage.prompt_tokens = usage.prompt_tokens.or(self.unread_tokens);
                }
                Some(usage)
            }
        }
    }
}
