//! What inspecting a body yields, and how that becomes a [`Request`].

use super::steering::Steering;
use crate::model::{Anchor, Api, Delivery, Prompt, Request};

/// What a request asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inspection {
    /// The model, if a non-empty string names one. Cut to 1,024 bytes.
    pub model: Option<String>,
    /// Whether SGLang's `lora_path` names an adapter.
    pub names_adapter: bool,
    /// Whether the reply will be streamed.
    pub stream: bool,
    /// The most tokens that one answer may have.
    pub max_tokens: Option<u32>,
    /// How many answers are generated, for all prompts together.
    pub sequences: u32,
    /// `nvext.agent_hints.priority`, if it is a whole number in range.
    pub priority: Option<i32>,
    /// `nvext.agent_hints.strict_priority`, if it is a whole number in range.
    pub strict_priority: Option<u32>,
    /// Whether a streamed reply is to end with its usage.
    pub includes_usage: bool,
    /// The [key](crate::response_key) of `previous_response_id`, or else of `conversation`.
    pub previous_response: Option<u64>,
    /// Whether llama.cpp will accept commands for the request while it runs.
    pub is_controllable: bool,
    /// Whether the engine keeps working after the reply has ended.
    pub is_background: bool,
    /// The prompt. Empty if the field is absent or has an unexpected type.
    pub prompt: Prompt,
    /// The prompt's last anchors, the very last first. Only a prompt with tools has any.
    pub anchors: Vec<Anchor>,
    /// The length of a prompt that could not be cut into blocks.
    pub unread_bytes: u32,
    /// The fields that need `trust_hints`.
    pub steering: Steering,
    /// A field that needs prefill and decode on one replica.
    pub unsplittable: Option<&'static str>,
    /// Whether Warmpath must not set vLLM's `kv_transfer_params`: the body has its own, or asks for
    /// what two engines would not compute alike.
    pub forbids_transfer: bool,
}

impl Request {
    /// The request for a body that was sent to `api`.
    pub fn new(api: Api, inspection: Inspection) -> Self {
        let mut request = Self::default();
        request.read(api, inspection);
        request
    }

    /// Fills in the fields that come from the body.
    pub fn read(&mut self, api: Api, inspection: Inspection) {
        self.delivery = match (inspection.stream, api) {
            (false, _) => Delivery::Whole,
            (true, Api::Responses | Api::Messages) => Delivery::AnnouncedStream,
            (true, _) => Delivery::Stream,
        };
        self.max_tokens = inspection.max_tokens.or(api.has_no_output().then_some(0));
        (self.api, self.sequences) = (api, inspection.sequences);
        self.unread_bytes = inspection.unread_bytes;
        self.unsplittable = inspection.unsplittable;
        self.forbids_transfer = inspection.forbids_transfer;
        (self.model, self.names_adapter) = (inspection.model, inspection.names_adapter);
        self.prompt = inspection.prompt;
        self.anchors = inspection.anchors;
        self.priority = inspection.priority;
        self.strict_priority = inspection.strict_priority;
        self.is_controllable = inspection.is_controllable;
        self.is_background = inspection.is_background;
        self.response = self.response.or(inspection.previous_response);
    }
}
