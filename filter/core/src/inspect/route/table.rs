//! The routes that are open to every client: those of vLLM, SGLang, llama.cpp, Ollama and TensorRT-LLM.

use self::Kind::*;
use crate::model::Api;

/// What a route is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Runs a model or its tokenizer, and answers with the result.
    Inference,
    /// Like `Inference`, but vLLM does not check the API key on this route.
    Keyless,
    /// Inference over a WebSocket.
    Socket,
    /// Starts work whose result the engine stores under an id.
    Job,
    /// Reads, cancels or deletes an object that the engine stores.
    Object,
    /// Lists the models in OpenAI's format, or describes one.
    Models,
    /// Lists or describes models in Ollama's format.
    OllamaModels,
    /// Any replica can answer, at no cost, and anyone may ask.
    Status,
    /// The operator has opened the route with `allow_control_routes`.
    Opened,
}

/// Whether an engine has a wildcard route that starts with this segment. Accepting the segment as a
/// prefix would let a client reach that route.
pub(super) fn takes_any_ending(segment: &str) -> bool {
    matches!(segment, "blobs" | "cors-proxy" | "slots") || segment.starts_with("metrics")
}

/// Each route's [method and path](super::pattern). The first match wins, so the busiest come first.
#[rustfmt::skip]
pub(super) const ROUTES: &[(&str, &str, Kind, Api)] = &[
    // Generating.
    ("POST", "/v1/chat/completions", Inference, Api::Chat),
    ("POST", "/v1/completions", Inference, Api::Completions),
    ("POST", "/v1/messages", Inference, Api::Messages),
    ("POST", "/v1/responses", Inference, Api::Responses),
    ("POST", "/generate", Inference, Api::Generate),
    ("PUT", "/generate", Inference, Api::Generate),
    ("POST", "/chat/completions", Inference, Api::Chat),
    ("POST", "/completions", Inference, Api::LlamaCpp),
    ("POST", "/completion", Inference, Api::LlamaCpp),
    ("POST", "/responses", Inference, Api::Responses),
    ("POST", "/infill", Inference, Api::LlamaCpp),
    ("POST", "/api/chat", Inference, Api::OllamaChat),
    ("POST", "/api/generate", Inference, Api::OllamaGenerate),
    ("POST", "/v1/chat/completions/batch", Inference, Api::ChatBatch),
    ("POST", "/v1/responses/compact", Inference, Api::Responses),
    ("POST", "/inference/v1/generate", Inference, Api::TokenIds),
    ("POST", "/cohere/v2/chat", Inference, Api::Cohere),
    ("POST", "/vertex_generate", Inference, Api::Vertex),
    // Embedding and scoring.
    ("POST", "/v1/embeddings", Inference, Api::Embeddings),
    ("POST", "/embeddings", Inference, Api::Embeddings),
    ("POST", "/embedding", Inference, Api::Embeddings),
    ("POST", "/api/embed", Inference, Api::Embeddings),
    ("POST", "/api/embeddings", Inference, Api::Embeddings),
    ("POST", "/v2/embed", Inference, Api::Embeddings),
    ("POST", "/encode", Inference, Api::Embeddings),
    ("PUT", "/encode", Inference, Api::Embeddings),
    ("POST", "/pooling", Keyless, Api::Embeddings),
    ("POST", "/v1/classify", Inference, Api::Embeddings),
    ("POST", "/classify", Keyless, Api::Embeddings),
    ("PUT", "/classify", Inference, Api::Embeddings),
    ("POST", "/v1/score", Inference, Api::Scoring),
    ("POST", "/score", Keyless, Api::Scoring),
    ("POST", "/generative_scoring", Keyless, Api::Scoring),
    ("POST", "/v1/rerank", Inference, Api::Scoring),
    ("PUT", "/v1/rerank", Inference, Api::Scoring),
    ("POST", "/v2/rerank", Inference, Api::Scoring),
    ("POST", "/rerank", Keyless, Api::Scoring),
    ("POST", "/v1/reranking", Inference, Api::Scoring),
    ("POST", "/reranking", Inference, Api::Scoring),
    ("POST", "/v1/decisions", Inference, Api::Scoring),
    ("POST", "/v1/systemone", Inference, Api::Scoring),
    // Sound, images and video.
    ("POST", "/v1/audio/transcriptions", Inference, Api::Other),
    ("POST", "/audio/transcriptions", Inference, Api::Other),
    ("POST", "/v1/audio/translations", Inference, Api::Other),
    ("POST", "/v1/audio/speech", Inference, Api::Other),
    ("GET", "/v1/realtime", Socket, Api::Other),
    ("POST", "/v1/images/generations", Inference, Api::Other),
    ("POST", "/v1/images/edits", Inference, Api::Other),
    ("POST", "/v1/videos/generations", Inference, Api::Other),
    ("POST", "/v1/videos/sync", Inference, Api::Other),
    // Tokenizing, templates and parsers.
    ("POST", "/v1/messages/count_tokens", Inference, Api::Other),
    ("POST", "/v1/chat/completions/input_tokens", Inference, Api::Other),
    ("POST", "/chat/completions/input_tokens", Inference, Api::Other),
    ("POST", "/v1/responses/input_tokens", Inference, Api::Other),
    ("POST", "/responses/input_tokens", Inference, Api::Other),
    ("POST", "/v1/tokenize", Inference, Api::Other),
    ("POST", "/tokenize", Keyless, Api::Other),
    ("POST", "/v1/detokenize", Inference, Api::Other),
    ("POST", "/detokenize", Keyless, Api::Other),
    ("POST", "/apply-template", Inference, Api::Other),
    ("POST", "/v1/chat/completions/render", Inference, Api::Other),
    ("POST", "/v1/completions/render", Inference, Api::Other),
    ("POST", "/v1/messages/render", Inference, Api::Other),
    ("POST", "/v1/responses/render", Inference, Api::Other),
    ("POST", "/cohere/v2/chat/render", Inference, Api::Other),
    ("POST", "/v1/chat/completions/derender", Inference, Api::Other),
    ("POST", "/v1/completions/derender", Inference, Api::Other),
    ("POST", "/parse_function_call", Inference, Api::Other),
    ("POST", "/separate_reasoning", Inference, Api::Other),
    // Stored objects. The routes that list them would show other clients' ids, and are closed.
    ("GET", "/v1/responses/{id}", Object, Api::Other),
    ("DELETE", "/v1/responses/{id}", Object, Api::Other),
    ("GET", "/v1/responses/{id}/input_items", Object, Api::Other),
    ("POST", "/v1/responses/{id}/cancel", Object, Api::Other),
    ("POST", "/v1/messages/batches", Job, Api::MessageBatches),
    ("GET", "/v1/messages/batches/{id}", Object, Api::Other),
    ("DELETE", "/v1/messages/batches/{id}", Object, Api::Other),
    ("GET", "/v1/messages/batches/{id}/results", Object, Api::Other),
    ("POST", "/v1/messages/batches/{id}/cancel", Object, Api::Other),
    ("POST", "/v1/videos", Job, Api::Other),
    ("GET", "/v1/videos/{id}", Object, Api::Other),
    ("DELETE", "/v1/videos/{id}", Object, Api::Other),
    ("GET", "/v1/videos/{id}/content", Object, Api::Other),
    ("GET", "/v1/stream", Object, Api::Other),
    ("DELETE", "/v1/stream", Object, Api::Other),
    ("POST", "/v1/streams/lookup", Object, Api::Other),
    ("POST", "/v1/chat/completions/control", Object, Api::Other),
    // Models.
    ("GET", "/v1/models", Models, Api::Other),
    ("GET", "/v1/models/{*id}", Models, Api::Other),
    ("GET", "/models", Models, Api::Other),
    ("GET", "/api/tags", OllamaModels, Api::Other),
    ("POST", "/api/show", OllamaModels, Api::Other),
    // What load balancers and clients ask first.
    ("GET", "/health", Status, Api::Other),
    ("GET", "/v1/health", Status, Api::Other),
    ("GET", "/ready", Status, Api::Other),
    ("GET", "/ping", Status, Api::Other),
    ("GET", "/version", Status, Api::Other),
    ("GET", "/api/version", Status, Api::Other),
    ("GET", "", Status, Api::Other),
];
