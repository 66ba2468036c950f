//! SGLang's `/generate`, where each event repeats the whole reply so far.

use serde_json::{Value, json};

use super::common::{Envelope, ReplyFormat, data, text};
use crate::process::Usage;

pub(super) struct Generate(pub Envelope);

impl ReplyFormat for Generate {
    fn whole(&self, usage: Usage) -> Value {
        let finish = usage
            .is_final()
            .then(|| json!({"type": "length", "length": usage.output}));
        json!({
            "text": text(0..usage.generated),
            "meta_info": {
                "id": self.0.id(""),
                "finish_reason": finish,
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.generated,
                "cached_tokens": usage.cached,
            },
        })
    }

    fn delta(&mut self, _: u32, usage: Usage, out: &mut String) {
        data(out, self.whole(usage));
    }

    fn finished(&mut self, _: Usage, out: &mut String) {
        data(out, "[DONE]");
    }
}
