//! Learns a model's chat template and token texts from an engine's `/tokenize` and `/detokenize`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::delimiters::Delimiters;
use super::template::{MARKS, Template};
use crate::engine::{Client, Rejection};

const MAX_TOKEN_BYTES: usize = 1024;
/// Goes between the tokens of one call. No token contains it, and none can overlap it.
const SEPARATOR: &str = "{~q9^}";

pub struct VocabFetcher<'a> {
    pub client: &'a Client,
    pub model: &'a str,
}

/// [`SEPARATOR`] as the model tokenizes it.
pub struct Separator {
    tokens: Vec<u32>,
    /// Its text when it follows other tokens, which may start with a space.
    text: String,
}

impl VocabFetcher<'_> {
    pub async fn separator(&self) -> Result<Separator> {
        let request = json!({"prompt": SEPARATOR, "add_special_tokens": false});
        let tokens = self.tokenize(request).await?;
        let once = self.detokenize(&tokens).await?;
        let twice = self.detokenize(&tokens.repeat(2)).await?;
        let second = twice
            .strip_prefix(&once)
            .filter(|it| it.contains(SEPARATOR));
        let text = second
            .context("/detokenize does not undo /tokenize")?
            .into();
        Ok(Separator { tokens, text })
    }

    /// The text of each token. It is empty for a token that is only part of a character.
    pub async fn texts(&self, tokens: &[u32], separator: &Separator) -> Result<Vec<String>> {
        // Two separators come first, because the very first token may lose a leading space.
        let mut separated = separator.tokens.repeat(2);
        for token in tokens {
            separated.push(*token);
            separated.extend(&separator.tokens);
        }
        let joined = self.detokenize(&separated).await?;
        let texts = Vec::from_iter(joined.rsplit(&separator.text).skip(1).take(tokens.len()));
        ensure!(
            texts.len() == tokens.len(),
            "/detokenize does not return each token's text"
        );
        let is_usable = |text: &&str| text.len() <= MAX_TOKEN_BYTES && !text.contains('\u{fffd}');
        let usable = |text| Some(text).filter(is_usable).unwrap_or_default().into();
        Ok(texts.into_iter().rev().map(usable).collect())
    }

    pub async fn template(&self) -> Result<Template> {
        let plain = self.render(json!({"prompt": MARKS[0]})).await?;
        let dialogue = self.render_chat(&["user", "assistant", "user"]).await?;
        let with_system = self.render_chat(&["system", "user"]).await?;
        let mut template = Template::learn(&plain, dialogue.as_deref(), with_system.as_deref());
        template.with_tools = self.delimiters().await?;
        Ok(template)
    }

    async fn delimiters(&self) -> Result<Delimiters> {
        let mut renderings = Vec::new();
        for sample in Delimiters::samples() {
            renderings.push(match self.render(sample).await {
                // Some engines answer 500 if the template refuses a conversation.
                Err(error) if error.is::<Rejection>() => None,
                rendered => Some(rendered?),
            });
        }
        Ok(Delimiters::learn(&renderings))
    }

    /// `None` if the engine rejects the chat: the model has no chat template, or no system role.
    async fn render_chat(&self, roles: &[&str]) -> Result<Option<String>> {
        let message = |(role, mark)| json!({"role": role, "content": mark});
        let messages = Vec::from_iter(roles.iter().zip(MARKS).map(message));
        match self.render(json!({"messages": messages})).await {
            Err(error) if error.downcast_ref().is_some_and(Rejection::is_permanent) => Ok(None),
            rendered => rendered.map(Some),
        }
    }

    async fn render(&self, request: Value) -> Result<String> {
        self.detokenize(&self.tokenize(request).await?).await
    }

    async fn tokenize(&self, mut request: Value) -> Result<Vec<u32>> {
        request["model"] = self.model.into();
        self.client.tokenize(&request).await
    }

    async fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        let request = json!({"model": self.model, "tokens": tokens, "skip_special_tokens": false});
        let answer: Value = self.client.post("/detokenize", &request).await?;
        let text = answer["prompt"].as_str().or(answer["text"].as_str());
        Ok(text.context("/detokenize returns no text")?.into())
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use axum::routing::post;
    use axum::{Json, Router};
    use http::StatusCode;
    use warmpath_core::config::Config;

    use super::*;
    use crate::engine::Access;

    /// Whether a template is learned from an engine that answers a chat's `/tokenize` with `status`.
    async fn learns_despite(status: StatusCode) -> bool {
        let tokenize = async move |Json(body): Json<Value>| match body["messages"].is_null() {
            true => Json(json!({"tokens": [1]})).into_response(),
            false => status.into_response(),
        };
        let router = Router::new()
            .route("/tokenize", post(tokenize))
            .route("/detokenize", post(Json(json!({"prompt": MARKS[0]}))));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, router).into_future());
        let config = Config::from_document(&json!({"replicas": [format!("http://{address}")]}));
        let access = Access::new(&config.unwrap().pools[0].replicas[0], None);
        let client = &Client::new(&access, address).unwrap();
        VocabFetcher { client, model: "m" }.template().await.is_ok()
    }

    #[tokio::test]
    async fn a_failure_is_not_taken_for_the_lack_of_a_chat_template() {
        assert!(learns_despite(StatusCode::BAD_REQUEST).await);
        assert!(!learns_despite(StatusCode::SERVICE_UNAVAILABLE).await);
    }
}
