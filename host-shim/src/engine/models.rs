//! Parses an engine's `/v1/models`: the models and their names, and which engine it is.

use serde_json::Value;
use warmpath_control::engine::Model;
use warmpath_core::model::messages::Engine;

const MAX_MODELS: usize = 10_000;
const MAX_ALIASES: usize = 64;
const MAX_CARD_BYTES: usize = 4096;

/// The models, and the engine that their `owned_by` names. `None` if `text` is not a list of
/// models.
pub fn parse(text: &str) -> Option<(Vec<Model>, Engine)> {
    let list: Value = serde_json::from_str(text).ok()?;
    let cards = match list.get("data")? {
        // Ollama with no models.
        Value::Null => &[][..],
        data => data.as_array()?,
    };
    let models = cards.iter().take(MAX_MODELS).map(model);
    let engine = cards.iter().find_map(|card| {
        Some(match card["owned_by"].as_str()? {
            "vllm" => Engine::Vllm,
            "sglang" => Engine::Sglang,
            "llamacpp" => Engine::LlamaCpp,
            "tensorrt_llm" => Engine::TensorRtLlm,
            // Ollama puts the model's namespace here, and this is the default namespace.
            "library" => Engine::Ollama,
            _ => return None,
        })
    });
    Some((models.collect::<Option<_>>()?, engine.unwrap_or_default()))
}

fn model(card: &Value) -> Option<Model> {
    let id = card["id"].as_str()?;
    let parent = card["parent"].as_str().filter(|parent| *parent != id);
    let aliases = card["aliases"].as_array().into_iter().flatten();
    let aliases = aliases.filter_map(Value::as_str).take(MAX_ALIASES);
    Some(Model {
        id: id.into(),
        parent: parent.map(Into::into),
        card: Some(card.to_string()).filter(|card| card.len() <= MAX_CARD_BYTES),
        aliases: aliases.map(Into::into).collect(),
        is_loaded: card["status"]["value"].as_str().map(|it| it == "loaded"),
    })
}
