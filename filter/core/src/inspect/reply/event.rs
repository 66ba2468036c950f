//! Finds token counts and generated text in a streamed event or an unstreamed reply, for each
//! engine.
//!
//! A count is trusted only in its proper place, since elsewhere a reply may echo the client's
//! input.

use super::lexer::Token;

/// No count or text of interest is nested deeper.
const MAX_DEPTH: usize = 8;

/// The tokens that a request used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The prompt's tokens, cached or not.
    pub prompt_tokens: Option<u32>,
    /// The prompt's tokens that were cached.
    pub cached_tokens: Option<u32>,
    /// The generated tokens.
    pub output_tokens: Option<u32>,
}

/// What one top-level object holds.
#[derive(Default)]
pub(crate) struct Event {
    counts: Counts,
    /// The sequence that the counts are for. `None` if they are for all of the request's sequences.
    pub sequence: Option<u32>,
    /// Whether the event is one of several replies in a list.
    pub is_listed: bool,
    /// Whether the event has a choice other than the first.
    pub has_later_choice: bool,
    /// Whether the engine works on without the client.
    pub is_background: bool,
    pub has_choice: bool,
    /// Whether the event has a role or a finish reason, which take no token.
    pub starts_or_ends: bool,
    pub token_ids: u64,
    text_bytes: u64,
    /// The text under `reasoning` and under `reasoning_content`. Some engines send it under both.
    reasoning_bytes: [u64; 2],
}

#[derive(Default)]
struct Counts {
    prompt: Option<u32>,
    cached: Option<u32>,
    output: Option<u32>,
    total: Option<u32>,
    /// The parts of the prompt that Anthropic's `input_tokens` leaves out.
    cache_read: Option<u32>,
    cache_written: Option<u32>,
    /// The two parts of the prompt in llama.cpp's `timings`.
    uncached: Option<u32>,
    timed_cache: Option<u32>,
}

impl Event {
    pub fn text_bytes(&self) -> u64 {
        let [one, other] = self.reasoning_bytes;
        self.text_bytes + one.max(other)
    }

    pub fn usage(&self) -> Usage {
        let Counts { prompt, output, .. } = self.counts;
        let counts = &self.counts;
        let sum = |parts: &[Option<u32>]| {
            let present = parts.iter().flatten().copied();
            present.reduce(u32::saturating_add)
        };
        let prompt = sum(&[prompt, counts.cache_read, counts.cache_written])
            .max(sum(&[counts.uncached, counts.timed_cache]));
        Usage {
            // A reranker gives only a total.
            prompt_tokens: prompt.or_else(|| counts.total?.checked_sub(output.unwrap_or(0))),
            cached_tokens: counts.cached.max(counts.cache_read).max(counts.timed_cache),
            output_tokens: output,
        }
    }
}

/// What an open object or array is.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// The replies to a batch.
    List,
    Event,
    /// An event's `response`, `message` or `delta`.
    Payload,
    Usage,
    PromptDetails,
    /// llama.cpp's `timings`.
    Timings,
    Choices,
    Choice,
    /// All that is in a choice's `delta` or `message`.
    Output,
    TokenIds,
    Other,
}

/// Gathers the lexer's tokens into events.
#[derive(Default)]
pub(crate) struct Parser {
    scopes: Vec<Scope>,
    /// The depth of the objects and arrays that are being skipped, inside `scopes`.
    skipped: u32,
    key: Vec<u8>,
    event: Event,
}

impl Parser {
    /// Starts among the members of an event.
    pub fn inside() -> Self {
        Self {
            scopes: vec![Scope::Event],
            ..Self::default()
        }
    }

    /// The event that has not ended yet.
    pub fn unfinished(&self) -> &Event {
        &self.event
    }

    /// Returns the event that `token` ends.
    pub fn push(&mut self, token: Token<'_>) -> Option<Event> {
        let scope = self.scopes.last().copied();
        match token {
            Token::Open { .. } if self.skipped > 0 => self.skipped += 1,
            Token::Close if self.skipped > 0 => self.skipped -= 1,
            _ if self.skipped > 0 => {}
            Token::Open { is_array } => match self.scope_within(scope, is_array) {
                inner if inner != Scope::Other && self.scopes.len() < MAX_DEPTH => {
                    self.scopes.push(inner);
                }
                _ => self.skipped = 1,
            },
            Token::Close => {
                if self.scopes.pop() == Some(Scope::Event) {
                    self.event.is_listed = !self.scopes.is_empty();
                    return Some(std::mem::take(&mut self.event));
                }
            }
            Token::Key(key) => key.clone_into(&mut self.key),
            Token::Text(bytes) => self.text(scope?, bytes),
            Token::Literal(literal) => self.literal(scope?, literal),
        }
        None
    }

    fn scope_within(&mut self, outer: Option<Scope>, is_array: bool) -> Scope {
        use Scope::*;
        match (outer, &*self.key) {
            (None, _) if is_array => List,
            (None | Some(List), _) if !is_array => Event,
            (Some(Event), b"usage" | b"meta_info")
            | (Some(Payload), b"usage")
            | (Some(Usage), b"tokens") => Usage,
            (Some(Usage), b"prompt_tokens_details" | b"input_tokens_details") => PromptDetails,
            (Some(Event), b"timings") => Timings,
            (Some(Event), b"response" | b"message" | b"delta") if !is_array => Payload,
            (Some(Event), b"choices") => Choices,
            (Some(Choices), _) => {
                self.event.has_choice = true;
                Choice
            }
            (Some(Choice), b"token_ids") => TokenIds,
            (Some(Choice), b"delta" | b"message")
            | (Some(Payload), b"message")
            | (Some(Output), _) => Output,
            _ => Other,
        }
    }

    fn text(&mut self, scope: Scope, bytes: u64) {
        use Scope::*;
        let event = &mut self.event;
        let [reasoning, reasoning_content] = &mut event.reasoning_bytes;
        match (scope, &*self.key) {
            (Event, b"delta" | b"content" | b"response" | b"thinking")
            | (Choice, b"text")
            | (
                Payload | Output,
                b"content" | b"text" | b"thinking" | b"refusal" | b"arguments" | b"partial_json",
            ) => event.text_bytes += bytes,
            (Output, b"reasoning") => *reasoning += bytes,
            (Output, b"reasoning_content") => *reasoning_content += bytes,
            (Output, b"role") | (Choice, b"finish_reason") => event.starts_or_ends = true,
            _ => {}
        }
    }

    fn literal(&mut self, scope: Scope, literal: &[u8]) {
        use Scope::*;
        let event = &mut self.event;
        let counts = &mut event.counts;
        let count = match (scope, &*self.key) {
            (Usage, b"prompt_tokens" | b"input_tokens")
            | (Event, b"prompt_eval_count" | b"tokens_evaluated") => &mut counts.prompt,
            (Usage, b"completion_tokens" | b"output_tokens")
            | (Event, b"eval_count" | b"tokens_predicted")
            | (Timings, b"predicted_n") => &mut counts.output,
            (Usage | PromptDetails, b"cached_tokens") | (Event, b"prompt_eval_cached_count") => {
                &mut counts.cached
            }
            (Usage, b"total_tokens") => &mut counts.total,
            (Usage, b"cache_read_input_tokens") => &mut counts.cache_read,
            (Usage, b"cache_creation_input_tokens") => &mut counts.cache_written,
            (Timings, b"prompt_n") => &mut counts.uncached,
            (Timings, b"cache_n") => &mut counts.timed_cache,
            (Event, b"index") => &mut event.sequence,
            (Choice, b"index") => return event.has_later_choice |= literal != b"0",
            (Event | Payload, b"background") => return event.is_background |= literal == b"true",
            (TokenIds, _) => return event.token_ids += 1,
            _ => return,
        };
        let number = str::from_utf8(literal)
            .ok()
            .and_then(|text| text.parse().ok());
        *count = number.max(*count);
    }
}
