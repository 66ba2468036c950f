//! The kinds of request body, and where each keeps its prompt.

use super::content::Shape;
use super::section::Slot;
use crate::model::Api;

/// Where a top-level field goes in the prompt and what it should hold, if it is part of it.
#[inline]
pub(super) fn prompt_field(api: Api, name: &[u8]) -> Option<(Slot, Shape)> {
    use Api::*;
    Some(match (api, name) {
        (Chat | Responses | Messages | Cohere | OllamaChat, b"tools") => {
            (Slot::Tools, Shape::Tools)
        }
        (Messages, b"system") => (Slot::System, Shape::AnthropicSystem),
        (Responses, b"instructions") | (OllamaGenerate, b"system") => {
            (Slot::System, Shape::Content)
        }
        (Chat | Cohere, b"documents")
        | (Responses, b"previous_input_messages")
        | (LlamaCpp, b"input_extra") => (Slot::Documents, Shape::Content),
        (Chat | Embeddings | Messages | Cohere | OllamaChat, b"messages") => {
            (Slot::Messages, Shape::Messages)
        }
        (ChatBatch, b"messages") | (Vertex, b"instances") => (Slot::Messages, Shape::Conversations),
        (Responses, b"input") => (Slot::Messages, Shape::ResponsesInput),
        (Chat, b"input_ids") | (OllamaGenerate, b"context") => (Slot::LeadingIds, Shape::Ids),
        (Chat, b"prompt_token_ids") => (Slot::PromptIds, Shape::Ids),
        (Completions, b"prompt")
        | (Embeddings, b"input")
        | (Generate, b"text")
        | (TokenIds, b"token_ids") => (Slot::Input, Shape::Batch),
        (LlamaCpp, b"prompt") => (Slot::Input, Shape::MixedBatch),
        (OllamaGenerate, b"prompt") => (Slot::Input, Shape::Content),
        (Generate | Embeddings, b"input_ids") => (Slot::InputIds, Shape::Batch),
        (LlamaCpp, b"input_prefix") => (Slot::Prefix, Shape::Content),
        (LlamaCpp, b"input_suffix") | (Completions | OllamaGenerate, b"suffix") => {
            (Slot::Suffix, Shape::Content)
        }
        // Each engine has its own name for what it embeds. Any slot will do, if none is shared.
        (Embeddings, b"text") => (Slot::Prefix, Shape::Batch),
        (Embeddings, b"texts") => (Slot::Documents, Shape::Batch),
        (Embeddings, b"prompt") => (Slot::Suffix, Shape::Batch),
        (Embeddings, b"content") => (Slot::System, Shape::MixedBatch),
        (Completions, b"prompt_embeds") | (Generate, b"input_embeds") => {
            (Slot::Embeds, Shape::Embeds)
        }
        (Generate, b"image_data") | (OllamaGenerate, b"images") | (TokenIds, b"features") => {
            (Slot::Images, Shape::Media)
        }
        (Generate, b"video_data") | (TokenIds, b"content_parts") => (Slot::Videos, Shape::Media),
        (Generate, b"audio_data") => (Slot::Sounds, Shape::Media),
        _ => return None,
    })
}
