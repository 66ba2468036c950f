//! `/v1/chat/completions` and `/v1/completions`.
//!
//! Benchmarks stream tens of thousands of these chunks a second, so a chunk is pasted together
//! from strings made once.

use serde_json::{Value, json};

use super::{Dialect, Envelope, data, text, words};
use crate::driver::Usage;

const FINGERPRINT: &str = "warmpath-fleet";

/// The start of every event of one stream, up to its list of choices.
struct Head(String);

impl Head {
    fn new(envelope: &Envelope, id_prefix: &str, object: &str) -> Self {
        Self(format!(
            r#"data: {{"id":"{}","object":"{object}","created":{},"model":{},"choices":["#,
            envelope.id(id_prefix),
            envelope.created,
            json!(envelope.model),
        ))
    }

    fn tokens(&self, [open, close]: [&str; 2], sent: u32, usage: Usage, out: &mut String) {
        let finish = if usage.is_final() {
            r#""length","stop_reason":null"#
        } else {
            "null"
        };
        out.extend([&self.0, r#"{"index":0,"#, open]);
        out.extend(words(sent..usage.generated));
        out.extend([close, r#","logprobs":null,"finish_reason":"#, finish]);
        out.push_str(",\"token_ids\":null}]}\n\n");
    }

    fn finish(&self, usage: Option<Value>, out: &mut String) {
        if let Some(usage) = usage {
            out.extend([&self.0, r#"],"usage":"#, &usage.to_string()]);
            out.extend([r#","system_fingerprint":""#, FINGERPRINT, "\"}\n\n"]);
        }
        data(out, "[DONE]");
    }
}

fn streamed_usage(usage: Usage, created_cache_tokens: Option<u32>) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "total_tokens": usage.total(),
        "completion_tokens": usage.generated,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached,
            "created_cache_tokens": created_cache_tokens,
        },
    })
}

/// The fields that both unstreamed replies have. Unlike chunks, they spell out their nulls.
fn whole(envelope: &Envelope, id_prefix: &str, object: &str, mut usage: Value) -> Value {
    usage["prompt_tokens_details"]["multimodal_tokens"] = Value::Null;
    usage["completion_tokens_details"] = Value::Null;
    json!({
        "id": envelope.id(id_prefix),
        "object": object,
        "created": envelope.created,
        "model": envelope.model,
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
        "usage": usage,
        "kv_transfer_params": null,
        "ec_transfer_params": null,
        "metrics": null,
    })
}

pub(super) struct Chat {
    envelope: Envelope,
    head: Head,
}

impl Chat {
    pub fn new(envelope: Envelope) -> Self {
        Self {
            head: Head::new(&envelope, "chatcmpl-", "chat.completion.chunk"),
            envelope,
        }
    }

    fn usage(&self, usage: Usage) -> Value {
        let in_whole_blocks = usage.prompt - usage.prompt % self.envelope.block_size;
        streamed_usage(usage, Some(in_whole_blocks - usage.cached))
    }
}

impl Dialect for Chat {
    fn whole(&self, usage: Usage) -> Value {
        let mut reply = whole(
            &self.envelope,
            "chatcmpl-",
            "chat.completion",
            self.usage(usage),
        );
        reply["choices"][0]["message"] = json!({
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
        reply
    }

    fn prefilled(&mut self, _: Usage, out: &mut String) {
        out.extend([
            &self.head.0,
            r#"{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"#,
            r#""finish_reason":null}],"prompt_token_ids":null,"prompt_text":null}"#,
            "\n\n",
        ]);
    }

    fn delta(&mut self, sent: u32, usage: Usage, out: &mut String) {
        self.head
            .tokens([r#""delta":{"content":""#, r#""}"#], sent, usage, out);
    }

    fn finished(&mut self, usage: Usage, out: &mut String) {
        self.head
            .finish(self.envelope.include_usage.then(|| self.usage(usage)), out);
    }
}

pub(super) struct Completions {
    envelope: Envelope,
    head: Head,
}

impl Completions {
    pub fn new(envelope: Envelope) -> Self {
        Self {
            head: Head::new(&envelope, "cmpl-", "text_completion"),
            envelope,
        }
    }
}

impl Dialect for Completions {
    fn whole(&self, usage: Usage) -> Value {
        let counts = streamed_usage(usage, None);
        let mut reply = whole(&self.envelope, "cmpl-", "text_completion", counts);
        let choice = &mut reply["choices"][0];
        choice["text"] = text(0..usage.generated).into();
        for absent in ["prompt_logprobs", "prompt_token_ids"] {
            choice[absent] = Value::Null;
        }
        reply
    }

    fn delta(&mut self, sent: u32, usage: Usage, out: &mut String) {
        self.head.tokens([r#""text":""#, "\""], sent, usage, out);
    }

    fn finished(&mut self, usage: Usage, out: &mut String) {
        self.head.finish(
            self.envelope
                .include_usage
                .then(|| streamed_usage(usage, None)),
            out,
        );
    }
}
