//! Request bodies. One struct holds the fields of every route, and the route picks its prompt.

use serde::Deserialize;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::error::ApiError;
use crate::{ReplicaConfig, tokenizer::Tokens};

/// The output length of a request that sets none.
const DEFAULT_OUTPUT_TOKENS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Generate,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a JSON object")]
pub(super) struct Body {
    model: Option<String>,
    pub cache_salt: Option<String>,
    #[serde(skip)]
    is_reversible: bool,
    stream: Option<bool>,
    stream_options: Value,

    max_completion_tokens: Option<u32>,
    max_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
    sampling_params: Option<SamplingParams>,

    tools: Value,
    system: Value,
    instructions: Value,
    messages: Value,
    input: Value,
    prompt: Value,
    text: Value,
    input_ids: Value,
}

#[derive(Debug, Deserialize)]
struct SamplingParams {
    max_new_tokens: Option<u32>,
}

impl Body {
    pub fn parse(bytes: &[u8], config: &ReplicaConfig) -> Result<Self, ApiError> {
        let mut body: Self = serde_json::from_slice(bytes)?;
        body.is_reversible = config.kv_events;
        match &body.model {
            Some(model) if *model != config.model => {
                Err(ApiError::unknown_model(model, &config.model))
            }
            _ => Ok(body),
        }
    }

    pub fn has_messages(&self) -> bool {
        !self.messages.is_null()
    }

    pub fn streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn include_usage(&self) -> bool {
        self.stream_options["include_usage"] == true
    }

    pub fn salt(&self) -> u64 {
        self.cache_salt
            .as_ref()
            .map_or(0, |salt| xxh3_64(salt.as_bytes()))
    }

    pub fn output_tokens(&self) -> u32 {
        self.max_completion_tokens
            .or(self.max_tokens)
            .or(self.max_output_tokens)
            .or_else(|| self.sampling_params.as_ref()?.max_new_tokens)
            .unwrap_or(DEFAULT_OUTPUT_TOKENS)
    }

    /// The token ids of each prompt. Only a batch has more than one.
    pub fn prompts(&self, route: Route) -> Result<Vec<Vec<u32>>, ApiError> {
        match route {
            Route::Chat | Route::Messages => self.conversation("messages", &self.messages),
            Route::Responses if self.input.is_string() => {
                Ok(vec![self.template(std::slice::from_ref(&self.input))])
            }
            Route::Responses => self.conversation("input", &self.input),
            Route::Completions => self.batch("prompt", &self.prompt),
            Route::Embeddings if self.has_messages() => self.prompts(Route::Chat),
            Route::Embeddings => self.batch("input", &self.input),
            Route::Generate if self.text.is_null() => self.batch("input_ids", &self.input_ids),
            Route::Generate => self.batch("text", &self.text),
        }
    }

    /// The token ids of a text that the engine generates.
    pub fn reply_ids(&self, text: &str) -> Vec<u32> {
        let mut tokens = self.tokens();
        tokens.text(text);
        tokens.ids
    }

    fn conversation(&self, param: &'static str, turns: &Value) -> Result<Vec<Vec<u32>>, ApiError> {
        match turns.as_array() {
            Some(turns) if !turns.is_empty() && turns.iter().all(Value::is_object) => {
                Ok(vec![self.template(turns)])
            }
            _ => Err(ApiError::bad_request(
                param,
                format!("{param} must be a list of messages"),
            )),
        }
    }

    fn template(&self, turns: &[Value]) -> Vec<u32> {
        let mut tokens = self.tokens();
        if self.tools.as_array().is_some_and(|tools| !tools.is_empty()) {
            tokens.turn("tools", [&self.tools]);
        }
        let preamble = [&self.system, &self.instructions];
        if preamble.iter().any(|part| !part.is_null()) {
            tokens.turn("system", preamble);
        }
        for turn in turns {
            let role = match turn["type"].as_str() {
                Some("function_call" | "reasoning") => "assistant",
                Some("function_call_output") => "tool",
                _ => turn["role"].as_str().unwrap_or("user"),
            };
            tokens.turn(role, [turn]);
        }
        tokens.open_turn("assistant");
        tokens.ids
    }

    fn tokens(&self) -> Tokens {
        Tokens {
            ids: Vec::new(),
            is_reversible: self.is_reversible,
        }
    }

    fn batch(&self, param: &'static str, value: &Value) -> Result<Vec<Vec<u32>>, ApiError> {
        let prompt = |value| self.plain_prompt(value);
        let one = prompt(value).map(|prompt| vec![prompt]);
        let prompts = one.or_else(|| value.as_array()?.iter().map(prompt).collect());
        prompts.ok_or_else(|| {
            let message = format!("{param} must be a string, token ids, or a list of either");
            ApiError::bad_request(param, message)
        })
    }

    fn plain_prompt(&self, value: &Value) -> Option<Vec<u32>> {
        if let Some(text) = value.as_str() {
            let mut tokens = self.tokens();
            tokens.text(text);
            return Some(tokens.ids);
        }
        value
            .as_array()?
            .iter()
            .map(|id| id.as_u64()?.try_into().ok())
            .collect()
    }
}
