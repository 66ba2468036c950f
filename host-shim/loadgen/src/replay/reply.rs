//! Reads a chat completion, streamed in any chunking or whole, and judges whether it succeeded.

use std::{mem, time::Instant};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::{Failure, Retry, Tokens, error::root_cause};

/// The most of one event that is buffered.
const MAX_EVENT_BYTES: usize = 16 << 20;

/// A reply that succeeded.
#[derive(Debug, Default)]
pub(super) struct Reply {
    pub first_token: Option<Instant>,
    pub tokens: Tokens,
    /// The content that was streamed.
    pub text: String,
}

#[derive(Deserialize)]
struct Usage {
    #[serde(default)]
    prompt_tokens: u32,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

impl Failure {
    fn from_body(cause: &str, body: &[u8]) -> Self {
        Self::new(cause, error_message(body))
    }
}

/// The message of an OpenAI error if `body` is one, or else its text.
pub(super) fn error_message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    match json["error"]["message"].as_str() {
        Some(message) => message.to_owned(),
        None => String::from_utf8_lossy(body).into_owned(),
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let cause = if error.is_connect() {
            "no connection"
        } else {
            "cut off"
        };
        Self {
            retry: Retry::WithBackOff,
            ..Self::new(cause, root_cause(&error))
        }
    }
}

/// A streamed chunk or a whole reply. The fields that are read here are the same in both.
#[derive(Deserialize)]
struct Completion {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

impl Delta {
    fn has_tokens(&self) -> bool {
        let texts = [&self.content, &self.reasoning, &self.reasoning_content];
        texts.into_iter().flatten().any(|text| !text.is_empty())
            || self.tool_calls.iter().flatten().next().is_some()
    }
}

#[derive(Default)]
pub(super) struct Reader {
    line: Vec<u8>,
    data: Vec<u8>,
    is_error_event: bool,
    finished: bool,
    reply: Reply,
}

impl Reader {
    pub fn whole(body: &[u8]) -> Result<Reply, Failure> {
        let mut reader = Self::default();
        reader.completion(body, None)?;
        if reader.finished {
            Ok(reader.reply)
        } else {
            Err(Failure::from_body("malformed", body))
        }
    }

    /// Takes the next bytes of a stream of server-sent events, which arrived at `now`.
    pub fn feed(&mut self, chunk: &[u8], now: Instant) -> Result<(), Failure> {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if self.line.len() + self.data.len() > MAX_EVENT_BYTES {
                return Err(Failure::new("malformed", "an event is longer than 16 MiB"));
            }
            if piece.ends_with(b"\n") {
                self.end_line(now)?;
            }
        }
        Ok(())
    }

    pub fn first_token(&self) -> Option<Instant> {
        self.reply.first_token
    }

    pub fn finish(mut self, now: Instant) -> Result<Reply, Failure> {
        let unterminated = self.feed(b"\n\n", now);
        if self.finished {
            return unterminated.map(|()| self.reply);
        }
        Err(Failure::new(
            "cut off",
            "the stream ended without a finish reason or [DONE]",
        ))
    }

    fn end_line(&mut self, now: Instant) -> Result<(), Failure> {
        if self.line.trim_ascii().is_empty() {
            self.end_event(now)?;
        } else if let Some(data) = self.line.strip_prefix(b"data:") {
            self.data.extend_from_slice(data);
        } else if let Some(name) = self.line.strip_prefix(b"event:") {
            self.is_error_event = name.trim_ascii() == b"error";
        }
        self.line.clear();
        Ok(())
    }

    fn end_event(&mut self, now: Instant) -> Result<(), Failure> {
        match mem::take(&mut self.data).trim_ascii() {
            data if self.is_error_event => return Err(Failure::from_body("error in reply", data)),
            b"" => {}
            b"[DONE]" => self.finished = true,
            data => self.completion(data, Some(now))?,
        }
        Ok(())
    }

    fn completion(&mut self, json: &[u8], streamed_at: Option<Instant>) -> Result<(), Failure> {
        let completion: Completion =
            serde_json::from_slice(json).map_err(|_| Failure::from_body("malformed", json))?;
        if completion.error.is_some() {
            return Err(Failure::from_body("error in reply", json));
        }
        for choice in completion.choices.into_iter().flatten() {
            if let Some(delta) = choice.delta.filter(Delta::has_tokens) {
                self.reply.text.extend(delta.content);
                self.reply.first_token = self.reply.first_token.or(streamed_at);
            }
            match choice.finish_reason.as_deref() {
                Some(reason @ ("error" | "abort")) => {
                    return Err(Failure::new(
                        "error in reply",
                        format!("finished by {reason}"),
                    ));
                }
                Some(reason) => self.finished |= !reason.is_empty(),
                None => {}
            }
        }
        if let Some(usage) = completion.usage {
            self.reply.tokens = Tokens {
                prompt: usage.prompt_tokens,
                cached: usage.prompt_tokens_details.and_then(|it| it.cached_tokens),
                output: usage.completion_tokens.unwrap_or(0),
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const ROLE: &str =
        "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
    const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"é\"}}]}\n\n";
    const DONE: &str = "data: [DONE]\n\n";

    fn read(stream: &str, chunk_size: usize) -> Result<Reply, Failure> {
        let mut reader = Reader::default();
        for chunk in stream.as_bytes().chunks(chunk_size) {
            reader.feed(chunk, Instant::now())?;
        }
        reader.finish(Instant::now())
    }

    #[test]
    fn comments_and_empty_deltas_are_not_the_first_token() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut reader = Reader::default();
        for (second, event) in (0..).zip([": keep-alive\n\n", ROLE, TOKEN, TOKEN, DONE]) {
            reader.feed(event.as_bytes(), at(second)).unwrap();
        }
        assert_eq!(reader.finish(at(9)).unwrap().first_token, Some(at(2)));
    }

    #[test]
    fn chunking_and_line_endings_change_nothing() {
        let usage = "data:{\"usage\":\ndata: {\"prompt_tokens\":7}}\n\n";
        let stream = [ROLE, TOKEN, usage, DONE.trim_end()].concat();
        for stream in [stream.replace('\n', "\r\n"), stream] {
            for chunk_size in 1..stream.len() {
                let reply = read(&stream, chunk_size).unwrap();
                assert!(reply.first_token.is_some());
                assert_eq!(reply.tokens.prompt, 7);
            }
        }
    }

    #[test]
    fn a_stream_that_does_not_end_well_is_a_failure() {
        for (ending, cause) in [
            ("", "cut off"),
            ("data: {\"cho", "cut off"),
            (
                "data: {\"error\":{\"message\":\"no memory\"}}\n\ndata: [DONE]\n\n",
                "error in reply",
            ),
            (
                "event: error\ndata: no memory\n\ndata: [DONE]\n\n",
                "error in reply",
            ),
            (
                "data: {\"choices\":[{\"finish_reason\":\"abort\"}]}\n\n",
                "error in reply",
            ),
            ("data: <html>\n\n", "malformed"),
        ] {
            assert_eq!(
                read(&[TOKEN, ending].concat(), 64).unwrap_err().cause,
                cause,
                "{ending}"
            );
        }
    }
}
