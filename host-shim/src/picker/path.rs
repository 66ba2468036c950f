//! The route of a request whose gateway does not send its method and path.

use serde::Deserialize;
use serde::de::IgnoredAny;

/// The fields in which the APIs other than chat have their prompts.
#[derive(Default, Deserialize)]
struct Prompts {
    prompt: Option<IgnoredAny>,
    input: Option<IgnoredAny>,
    text: Option<IgnoredAny>,
    input_ids: Option<IgnoredAny>,
}

/// The method and path on which the core reads `body` as its engine will.
pub fn infer(body: &[u8], is_anthropic: bool) -> (&'static str, &'static str) {
    if body.is_empty() {
        // Any replica can answer it.
        return ("GET", "/health");
    }
    let prompts: Prompts = serde_json::from_slice(body).unwrap_or_default();
    let path = match prompts {
        _ if is_anthropic => "/v1/messages",
        Prompts { input: Some(_), .. } => "/v1/responses",
        Prompts {
            prompt: Some(_), ..
        } => "/v1/completions",
        _ if prompts.text.or(prompts.input_ids).is_some() => "/generate",
        _ => "/v1/chat/completions",
    };
    ("POST", path)
}
