//! How much a request may generate. Only the limit that the engine honours on the request's route
//! counts.

use super::engines::Engines;
use super::json::{Kind, Reader, Result};
use super::values::number;
use crate::model::Api;
use crate::model::messages::Engine;

/// A field that limits the reply, and is not null.
#[derive(Clone, Copy)]
pub struct Limit {
    /// `None` if the value sets no bound, as `-1` does.
    tokens: Option<u32>,
    is_number: bool,
}

impl Limit {
    pub fn read(json: &mut Reader) -> Result<Option<Self>> {
        let kind = json.peek()?;
        let tokens = number(json)?.filter(|tokens| *tokens >= 0.0 && tokens.fract() == 0.0);
        Ok((kind != Kind::Null).then_some(Self {
            tokens: tokens.map(|tokens| tokens as u32),
            is_number: kind == Kind::Number,
        }))
    }
}

/// The fields that say how much is generated.
#[derive(Default)]
pub struct Output {
    pub max_tokens: Option<Limit>,
    pub max_completion_tokens: Option<Limit>,
    pub max_output_tokens: Option<Limit>,
    pub n_predict: Option<Limit>,
    /// The limit, for an API that keeps it in an inner object.
    nested: Option<Limit>,
    pub n: u32,
    pub n_cmpl: u32,
    /// `best_of` or `beam_width`.
    pub candidates: u32,
}

impl Output {
    /// Adds the limit of one prompt in a batch. The largest limit counts, and a missing one is
    /// unbounded.
    pub fn add_nested(&mut self, limit: Option<Limit>) {
        let tokens = limit.and_then(|limit| limit.tokens);
        self.nested = Some(Limit {
            tokens: self
                .nested
                .map_or(tokens, |seen| larger(seen.tokens, tokens)),
            is_number: true,
        });
    }

    pub fn clear_nested(&mut self) {
        self.nested = None;
    }

    /// How many answers are generated for each prompt.
    pub fn samples(&self) -> u32 {
        self.n.max(self.n_cmpl).max(self.candidates).max(1)
    }

    /// The most tokens in one answer, on whichever of `engines` runs it.
    pub fn limit(&self, api: Api, engines: Engines) -> Option<u32> {
        if api.has_no_output() {
            return Some(0);
        }
        let limits = engines.each().map(|engine| self.limit_on(engine, api));
        limits.reduce(larger).flatten()
    }

    fn limit_on(&self, engine: Engine, api: Api) -> Option<u32> {
        let own = match api {
            Api::Chat | Api::ChatBatch => self.max_completion_tokens.or(self.max_tokens),
            Api::Completions | Api::Messages | Api::Cohere => self.max_tokens,
            Api::Responses => self.max_output_tokens,
            Api::LlamaCpp => self.n_predict.or(self.max_tokens),
            _ => self.nested,
        };
        // llama.cpp prefers its own names on OpenAI's routes too.
        let on_llama_cpp = match api {
            Api::Chat | Api::Completions | Api::Responses | Api::LlamaCpp => {
                self.n_predict.or(self.max_completion_tokens).or(own)
            }
            _ => own,
        };
        let on_ollama = |limit: Option<Limit>| limit?.tokens.filter(|tokens| *tokens > 0);
        match engine {
            Engine::Ollama if api == Api::Chat => on_ollama(self.max_tokens),
            Engine::Ollama => on_ollama(own),
            Engine::Unknown if api.is_ollama() => on_ollama(own),
            // llama.cpp ignores a value that is not a number.
            Engine::LlamaCpp => on_llama_cpp.filter(|limit| limit.is_number)?.tokens,
            Engine::Unknown => larger(own?.tokens, on_llama_cpp?.tokens),
            _ => own?.tokens,
        }
    }
}

/// Reads a number of answers, saturating.
pub fn samples(json: &mut Reader) -> Result<u32> {
    Ok(number(json)?.map_or(0, |number| number.ceil() as u32))
}

/// The larger of two limits, where `None` is unbounded.
fn larger(a: Option<u32>, b: Option<u32>) -> Option<u32> {
    Some(a?.max(b?))
}
