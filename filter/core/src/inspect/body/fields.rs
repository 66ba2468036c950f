//! Reads a body's top-level fields, and turns them into an [`Inspection`] once the model is known.

use super::content::{self, Shape};
use super::digest::Keys;
use super::engines::Engines;
use super::hash::{self, Digest};
use super::inspection::Inspection;
use super::json::{Kind, Reader, Result};
use super::memo::Memo;
use super::output::{Limit, Output, samples};
use super::section::{Part, Sections};
use super::stages::{self, Stages};
use super::steering::{self, Steering};
use super::template::{self, Template};
use super::values::{each, field, flag, integer, is_true, lower_case, short_text};
use crate::model::messages::Engine;
use crate::model::{Api, response_key};

/// vLLM drops Claude Code's billing block, and llama.cpp blanks the part of it that changes.
const KEEP_BILLING_BLOCK: [Engine; 3] = [Engine::Sglang, Engine::Ollama, Engine::TensorRtLlm];

/// What a top-level key stands for.
#[derive(Clone, Copy)]
enum Field {
    Prompt(Part, Shape),
    Model,
    Stream,
    StreamOptions,
    MaxTokens,
    MaxCompletionTokens,
    MaxOutputTokens,
    NPredict,
    N,
    NCmpl,
    BestOf,
    /// An object that holds the output limit under this key.
    Sampling(&'static [u8]),
    /// Vertex's wrapper of the fields of `/generate`.
    Parameters,
    /// The requests of a batch of messages.
    Requests,
    PreviousResponse,
    Conversation,
    ReasoningControl,
    Background,
    /// NVIDIA Dynamo's extensions.
    Nvext,
    Adapter,
    CacheSalt,
    ExtraKey,
    Template(usize),
    Steering(&'static str),
    Stages(stages::Field),
}

impl Field {
    fn named(api: Api, name: &[u8]) -> Option<Self> {
        use Api::*;
        if let Some((part, shape)) = prompt_field(api, name) {
            return Some(Self::Prompt(part, shape));
        }
        Some(match (api, name) {
            (_, b"model") => Self::Model,
            (_, b"stream") => Self::Stream,
            (_, b"stream_options") => Self::StreamOptions,
            (_, b"max_tokens") => Self::MaxTokens,
            (_, b"max_completion_tokens") => Self::MaxCompletionTokens,
            (_, b"max_output_tokens") => Self::MaxOutputTokens,
            (_, b"n_predict") => Self::NPredict,
            (Chat | ChatBatch | Completions | Responses | LlamaCpp, b"n") => Self::N,
            (Chat | Completions | Responses | LlamaCpp, b"n_cmpl") => Self::NCmpl,
            (Chat | ChatBatch | Completions, b"best_of") => Self::BestOf,
            (Generate, b"sampling_params") => Self::Sampling(b"max_new_tokens"),
            (TokenIds, b"sampling_params") => Self::Sampling(b"max_tokens"),
            (OllamaChat | OllamaGenerate, b"options") => Self::Sampling(b"num_predict"),
            (Vertex, b"parameters") => Self::Parameters,
            (MessageBatches, b"requests") => Self::Requests,
            (Responses, b"previous_response_id") => Self::PreviousResponse,
            (Responses, b"conversation") => Self::Conversation,
            (Responses, b"background") => Self::Background,
            (Chat, b"reasoning_control") => Self::ReasoningControl,
            (_, b"nvext") => Self::Nvext,
            (_, b"lora_path") => Self::Adapter,
            (_, b"cache_salt") => Self::CacheSalt,
            (_, b"extra_key") => Self::ExtraKey,
            _ => {
                return (template::named(name).map(Self::Template))
                    .or_else(|| steering::named(name).map(Self::Steering))
                    .or_else(|| stages::Field::named(api, name).map(Self::Stages));
            }
        })
    }
}

/// How keys are matched.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Case {
    #[default]
    Exact,
    /// Ignoring case, as Go's decoder does.
    Ignored,
}

/// Everything in a body except its prompt. A repeated key overwrites the earlier value.
#[derive(Default)]
pub struct Fields {
    pub model: Option<String>,
    /// Whether some key matches a field only if case is ignored.
    pub has_other_case: bool,
    case: Case,
    stream: Option<bool>,
    includes_usage: bool,
    previous_response: Option<u64>,
    conversation: Option<u64>,
    is_controllable: bool,
    is_background: bool,
    priority: Option<i32>,
    strict_priority: Option<u32>,
    adapter: Digest,
    cache_salt: Digest,
    extra_key: Digest,
    template: Template,
    output: Output,
    steering: Steering,
    stages: Stages,
    has_zero_keep_alive: bool,
    has_transfer_params: bool,
    /// The requests in a batch that is answered later, and the weight of their prompts.
    batched_requests: u32,
    batched_weight: u32,
}

impl Fields {
    /// Consumes a value that should be an object. The prompt goes to `sections`.
    pub fn read(
        json: &mut Reader,
        api: Api,
        case: Case,
        sections: &mut Sections,
        mut memo: Option<&mut Memo>,
    ) -> Result<Self> {
        let mut fields = Self {
            case,
            ..Self::default()
        };
        if !json.enter_object()? {
            return Ok(fields);
        }
        while let Some(key) = json.next_key()? {
            let field = Field::named(api, key.name).or_else(|| {
                let field = Field::named(api, &lower_case(key.name)?)?;
                fields.has_other_case = true;
                (case == Case::Ignored).then_some(field)
            });
            match field {
                Some(field) => fields.read_one(field, json, sections, memo.as_deref_mut())?,
                None => json.skip()?,
            }
        }
        Ok(fields)
    }

    fn read_one(
        &mut self,
        name: Field,
        json: &mut Reader,
        sections: &mut Sections,
        memo: Option<&mut Memo>,
    ) -> Result<()> {
        let digest = |json| Digest::of_field(json, Keys::Protocol);
        match name {
            Field::Prompt(part, shape) => {
                content::read_field(json, shape, sections.restart(part), memo)?
            }
            Field::Model => self.model = short_text(json)?,
            Field::Stream => self.stream = flag(json)?,
            Field::StreamOptions => self.includes_usage = field(json, b"include_usage", is_true)?,
            Field::MaxTokens => self.output.max_tokens = Limit::read(json)?,
            Field::MaxCompletionTokens => self.output.max_completion_tokens = Limit::read(json)?,
            Field::MaxOutputTokens => self.output.max_output_tokens = Limit::read(json)?,
            Field::NPredict => self.output.n_predict = Limit::read(json)?,
            Field::N => self.output.n = samples(json)?,
            Field::NCmpl => self.output.n_cmpl = samples(json)?,
            Field::BestOf => self.output.candidates = samples(json)?,
            Field::Sampling(limit) => {
                self.output.clear_nested();
                each(json, |json| self.read_sampling(json, limit))?;
            }
            Field::Parameters => {
                let inner = Self::read(json, Api::Generate, self.case, sections, None)?;
                self.steering.add_nested(inner.steering);
                (self.output, self.stream) = (inner.output, inner.stream);
            }
            Field::Requests => each(json, |json| {
                field(json, b"params", |json| self.read_batched(json, sections))
            })?,
            Field::PreviousResponse => self.previous_response = object_key(json)?,
            Field::Conversation if json.peek()? == Kind::Object => {
                self.conversation = field(json, b"id", object_key)?;
            }
            Field::Conversation => self.conversation = object_key(json)?,
            Field::ReasoningControl => self.is_controllable = is_true(json)?,
            Field::Background => self.is_background = is_true(json)?,
            Field::Nvext => {
                (self.priority, self.strict_priority) = field(json, b"agent_hints", agent_hints)?;
            }
            Field::Adapter => self.adapter = digest(json)?,
            Field::CacheSalt => self.cache_salt = digest(json)?,
            Field::ExtraKey => self.extra_key = digest(json)?,
            Field::Template(index) => self.template.read(index, json)?,
            Field::Steering(name) => self.read_steering(name, json, sections)?,
            Field::Stages(field) => self.stages.read(field, json)?,
        }
        Ok(())
    }

    fn read_sampling(&mut self, json: &mut Reader, limit_name: &[u8]) -> Result<()> {
        let mut limit = None;
        if json.enter_object()? {
            while let Some(key) = json.next_key()? {
                match key.name {
                    name if name == limit_name => limit = Limit::read(json)?,
                    b"n" => self.output.n = self.output.n.max(samples(json)?),
                    b"beam_width" => {
                        self.output.candidates = self.output.candidates.max(samples(json)?);
                    }
                    // Where vLLM keeps `vllm_xargs` and the transfer parameters.
                    b"extra_args" => self.steering.read("sampling_params.extra_args", json)?,
                    _ => json.skip()?,
                }
            }
        }
        self.output.add_nested(limit);
        Ok(())
    }

    fn read_batched(&mut self, json: &mut Reader, sections: &mut Sections) -> Result<()> {
        let inner = Self::read(json, Api::Messages, self.case, sections, None)?;
        self.model = self.model.take().or(inner.model);
        self.steering.add_nested(inner.steering);
        self.output.add_nested(inner.output.max_tokens);
        self.batched_requests = self.batched_requests.saturating_add(1);
        self.batched_weight = self.batched_weight.saturating_add(sections.weight());
        sections.clear();
        Ok(())
    }

    fn read_steering(
        &mut self,
        name: &'static str,
        json: &mut Reader,
        sections: &mut Sections,
    ) -> Result<()> {
        let start = json.position();
        let ((), text) = json.with_text(|json| self.steering.read(name, json))?;
        match name {
            "keep_alive" => self.has_zero_keep_alive |= steering::is_zero_duration(text),
            "kv_transfer_params" => {
                json.seek(start);
                self.has_transfer_params |= !Digest::of_field(json, Keys::Data)?.is_blank();
                json.seek(start);
                field(json, b"prompt_token_ids", |json| {
                    content::read_field(json, Shape::Ids, sections.restart(Part::PromptIds), None)
                })?;
            }
            _ => {}
        }
        Ok(())
    }

    /// What the body asks of `engines`.
    pub fn finish(mut self, api: Api, engines: Engines, sections: &mut Sections) -> Inspection {
        if engines.are_all(&KEEP_BILLING_BLOCK) {
            sections.keep_billing_block();
        }
        // Other engines ignore these ids, so there the messages must count as well.
        for (ids, engine) in [
            (Part::LeadingIds, Engine::Sglang),
            (Part::PromptIds, Engine::TensorRtLlm),
        ] {
            if api == Api::Chat && sections.has(ids) && engines.are_all(&[engine]) {
                sections.keep_only(ids);
            }
        }
        let namespace = self.namespace();
        let prompt = sections.chain(self.template.seed(namespace));
        // Cache events do not show the template's settings.
        let anchors = sections.anchors(namespace, &prompt.blocks);
        let unread_bytes = match prompt.blocks.is_empty() {
            true => sections.weight().saturating_add(self.batched_weight),
            false => 0,
        };

        // Such a request only unloads the model.
        if self.has_zero_keep_alive && api.is_ollama() && prompt.blocks.is_empty() {
            self.steering.refuse("keep_alive");
        }
        // On a route that the operator has opened, an id may be what the request is about.
        self.steering.dropped.take_if(|_| api == Api::Other);

        let prompts = sections
            .prompts()
            .saturating_add(self.batched_requests)
            .max(1);
        let unsplittable = (self.stages.unsplittable())
            .or((self.output.n > 1).then_some("n"))
            .or(self.previous_response.map(|_| "previous_response_id"));
        Inspection {
            prompt,
            anchors,
            unread_bytes,
            max_tokens: self.output.limit(api, engines),
            sequences: prompts.saturating_mul(self.output.samples()),
            stream: match api {
                Api::ChatBatch | Api::MessageBatches => false,
                _ => self.stream.unwrap_or(api.is_ollama()),
            },
            priority: self.priority,
            strict_priority: self.strict_priority,
            includes_usage: self.includes_usage,
            previous_response: self.previous_response.or(self.conversation),
            is_controllable: self.is_controllable,
            is_background: self.is_background,
            steering: self.steering,
            unsplittable,
            forbids_transfer: self.has_transfer_params
                || self.stages.forbid_transfer()
                || self.template.truncates(),
            names_adapter: !self.adapter.is_blank(),
            model: self.model,
        }
    }

    /// A hash of every field that makes an engine cache equal tokens separately.
    fn namespace(&self) -> u64 {
        let model = hash::bytes(self.model.as_deref().unwrap_or_default().as_bytes());
        [self.adapter, self.cache_salt, self.extra_key]
            .iter()
            .map(|field| if field.is_blank() { 0 } else { field.hash })
            .fold(model, hash::chain)
    }
}

/// Dynamo's priority and strict priority. A hint of the wrong type or range counts as absent.
fn agent_hints(json: &mut Reader) -> Result<(Option<i32>, Option<u32>)> {
    let mut hints = (None, None);
    if json.enter_object()? {
        while let Some(key) = json.next_key()? {
            match key.name {
                b"priority" => hints.0 = integer(json)?,
                b"strict_priority" => hints.1 = integer(json)?,
                _ => json.skip()?,
            }
        }
    }
    Ok(hints)
}

fn object_key(json: &mut Reader) -> Result<Option<u64>> {
    Ok(short_text(json)?.map(|id| response_key(id.as_bytes())))
}

/// If the top-level field `name` belongs to the prompt: its place there, and its expected shape.
#[inline]
fn prompt_field(api: Api, name: &[u8]) -> Option<(Part, Shape)> {
    use Api::*;
    Some(match (api, name) {
        (Chat | Responses | Messages | Cohere | OllamaChat, b"tools") => {
            (Part::Tools, Shape::Tools)
        }
        (Messages, b"system") => (Part::System, Shape::AnthropicSystem),
        (Responses, b"instructions") | (OllamaGenerate, b"system") => {
            (Part::System, Shape::Content)
        }
        (Chat | Cohere, b"documents")
        | (Responses, b"previous_input_messages")
        | (LlamaCpp, b"input_extra") => (Part::Documents, Shape::Content),
        (Chat | Embeddings | Messages | Cohere | OllamaChat, b"messages") => {
            (Part::Messages, Shape::Messages)
        }
        (ChatBatch, b"messages") | (Vertex, b"instances") => (Part::Messages, Shape::Conversations),
        (Responses, b"input") => (Part::Messages, Shape::ResponsesInput),
        (Chat, b"input_ids") | (OllamaGenerate, b"context") => (Part::LeadingIds, Shape::Ids),
        (Chat, b"prompt_token_ids") => (Part::PromptIds, Shape::Ids),
        (Completions, b"prompt")
        | (Embeddings, b"input")
        | (Generate, b"text")
        | (TokenIds, b"token_ids") => (Part::Input, Shape::Batch),
        (LlamaCpp, b"prompt") => (Part::Input, Shape::MixedBatch),
        (OllamaGenerate, b"prompt") => (Part::Input, Shape::Content),
        (Generate | Embeddings, b"input_ids") => (Part::InputIds, Shape::Batch),
        (LlamaCpp, b"input_prefix") => (Part::Prefix, Shape::Content),
        (LlamaCpp, b"input_suffix") | (Completions | OllamaGenerate, b"suffix") => {
            (Part::Suffix, Shape::Content)
        }
        // Each engine has its own key for the input. Any part will do, as long as no two share one.
        (Embeddings, b"text") => (Part::Prefix, Shape::Batch),
        (Embeddings, b"texts") => (Part::Documents, Shape::Batch),
        (Embeddings, b"prompt") => (Part::Suffix, Shape::Batch),
        (Embeddings, b"content") => (Part::System, Shape::MixedBatch),
        (Completions, b"prompt_embeds") | (Generate, b"input_embeds") => {
            (Part::Embeds, Shape::Embeds)
        }
        (Generate, b"image_data") | (OllamaGenerate, b"images") | (TokenIds, b"features") => {
            (Part::Images, Shape::Media)
        }
        (Generate, b"video_data") | (TokenIds, b"content_parts") => (Part::Videos, Shape::Media),
        (Generate, b"audio_data") => (Part::Sounds, Shape::Media),
        _ => return None,
    })
}
