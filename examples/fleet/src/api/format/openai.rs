//! `/v1/chat/completions` and `/v1/completions`.
//!
//! Benchmarks stream tens of thousands of these chunks a second, so a chunk is pasted together
//! from strings made once.

use serde_json::{Value, json};

use super::common::{Envelope, ReplyFormat, data, text, words};
use crate::process::Usage;

const FINGERPRINT: &str = "warmpath-fleet";

pub(super) struct Completion {
    envelope: Envelope,
    is_chat: bool,
    id: String,
    /// The start of every event of the stream, up to its list of choices.
    head: String,
}

impl Completion {
    pub fn new(envelope: Envelope, is_chat: bool) -> Self {
        let (id, object) = match is_chat {
            true => (envelope.id("chatcmpl-"), "chat.completion.chunk"),
            false => (envelope.id("cmpl-"), "text_completion"),
        };
        let (created, model) = (envelope.created, json!(envelope.model));
        let head = format!(
            r#"data: {{"id":"{id}","object":"{object}","created":{created},"model":{model},"choices":["#
        );
        Self {
            envelope,
            is_chat,
            id,
            head,
        }
    }

    fn usage(&self, usage: Usage) -> Value {
        let in_whole_blocks = usage.prompt - usage.prompt % self.envelope.block_size;
        json!({
            "prompt_tokens": usage.prompt,
            "total_tokens": usage.total(),
            "completion_tokens": usage.generated,
            "prompt_tokens_details": {
                "cached_tokens": usage.cached,
                "created_cache_tokens": self.is_chat.then(|| in_whole_blocks - usage.cached),
            },
        })
    }
}

impl ReplyFormat for Completion {
    /// Unlike chunks, whole replies spell out their null fields.
    fn whole(&self, usage: Usage) -> Value {
        let mut reply = json!({
            "id": self.id,
            "object": if self.is_chat { "chat.completion" } else { "text_completion" },
            "created": self.envelope.created,
            "model": self.envelope.model,
            "choices": [{
                "index": 0,
                "logprobs": null,
                "finish_reason": "length",
                "stop_reason": null,
                "token_ids": null,
                "routed_experts": null,
            }],
            "service_tier": null,
            "system_fingerprint": FINGERPRINT,
            "usage": self.usage(usage),
            "kv_transfer_params": null,
            "ec_transfer_params": null,
            "metrics": null,
        });
        reply["usage"]["prompt_tokens_details"]["multimodal_tokens"] = Value::Null;
        reply["usage"]["completion_tokens_details"] = Value::Null;
        let choice = &mut reply["choices"][0];
        if self.is_chat {
            choice["message"] = json!({
                "role": "assistant",
                "content": text(0..usage.generated),
                "refusal": null,
                "annotations": null,
                "audio": null,
                "function_call": null,
                "reasoning": null,
            });
            for absent in ["prompt_logprobs", "prompt_token_ids", "prompt_text"] {
                reply[absent] = Value::Null;
            }
        } else {
            choice["text"] = text(0..usage.generated).into();
            for absent in ["prompt_logprobs", "prompt_token_ids"] {
                choice[absent] = Value::Null;
            }
        }
        reply
    }

    fn prefilled(&mut self, _: Usage, out: &mut String) {
        if self.is_chat {
            out.extend([
                &self.head,
                r#"{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"#,
                r#""finish_reason":null}],"prompt_token_ids":null,"prompt_text":null}"#,
                "\n\n",
            ]);
        }
    }

    fn delta(&mut self, sent: u32, usage: Usage, out: &mut String) {
        let (open, close) = match self.is_chat {
            true => (r#""delta":{"content":""#, r#""}"#),
            false => (r#""text":""#, "\""),
        };
        let finish = match usage.is_final() {
            true => r#""length","stop_reason":null"#,
            false => "null",
        };
        out.extend([&self.head, r#"{"index":0,"#, open]);
        out.extend(words(sent..usage.generated));
        out.extend([close, r#","logprobs":null,"finish_reason":"#, finish]);
        out.push_str(",\"token_ids\":null}]}\n\n");
    }

    fn finished(&mut self, usage: Usage, out: &mut String) {
        if self.envelope.include_usage {
            out.extend([&self.head, r#"],"usage":"#, &self.usage(usage).to_string()]);
            out.extend([r#","system_fingerprint":""#, FINGERPRINT, "\"}\n\n"]);
        }
        data(out, "[DONE]");
    }
}
