//! A model's template and the text of its tokens, learned from an engine as they are needed.
//!
//! Each token is asked about once, so the engines soon hear nothing more, and no tokenizer is loaded.

use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hashbrown::{HashMap, HashSet};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::template::{MARKS, Template};
use super::token_texts::Pieces;
use crate::engine::{Client, Rejection};
use warmpath_control::kv_events::Chain;

const MAX_PIECE_BYTES: usize = 1024;
const TOKENS_PER_CALL: usize = 2048;
/// Goes between the tokens of one call. No token holds it, and none can overlap it.
const DIVIDER: &str = "{~q9^}";
/// An engine that could not be asked is left alone for this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// Those in use, by pool and model.
#[derive(Default)]
pub struct VocabCaches(Mutex<HashMap<(String, String), Weak<VocabCache>>>);

/// What is known of one model's tokens.
#[derive(Default)]
pub struct VocabCache {
    known: RwLock<Known>,
    /// Held while an engine is asked.
    teacher: tokio::sync::Mutex<Teacher>,
}

#[derive(Default)]
struct Known {
    template: Option<Arc<Template>>,
    pieces: Pieces,
}

#[derive(Default)]
struct Teacher {
    /// Its tokens, and their text when they follow others.
    divider: Option<(Vec<u32>, String)>,
    failure: Option<(Instant, String)>,
}

impl VocabCaches {
    /// The one that all of the model's replicas share.
    pub fn get(&self, pool: &str, model: &str) -> Arc<VocabCache> {
        let mut vocab_caches = crate::system::lock(&self.0);
        vocab_caches.retain(|_, vocab_cache| vocab_cache.strong_count() > 0);
        let known = vocab_caches.entry((pool.into(), model.into())).or_default();
        let vocab_cache = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&vocab_cache);
        vocab_cache
    }
}

impl VocabCache {
    /// One that has nothing left to learn.
    pub fn of(template: Template, texts: impl IntoIterator<Item = (u32, String)>) -> Self {
        let mut pieces = Pieces::default();
        texts
            .into_iter()
            .for_each(|(token, text)| pieces.insert(token, &text));
        Self {
            known: RwLock::new(Known {
                template: Some(template.into()),
                pieces,
            }),
            ..Self::default()
        }
    }

    /// Appends the text of the leading tokens that have one, and tells how many those are.
    pub(super) fn spell(
        &self,
        tokens: &[u32],
        text: &mut Vec<u8>,
    ) -> Option<(Arc<Template>, usize)> {
        let known = self.known.read().unwrap_or_else(PoisonError::into_inner);
        let template = known.template.clone()?;
        Some((template, known.pieces.spell(tokens, text)))
    }

    /// Whether `chains` can be read without asking an engine.
    pub fn knows(&self, chains: &[Chain]) -> bool {
        self.unknown(chains)
            .is_some_and(|unknown| unknown.is_empty())
    }

    /// Asks `engine` for whatever `chains` need.
    pub(super) async fn learn(&self, engine: &Client, model: &str, chains: &[Chain]) -> Result<()> {
        if self.knows(chains) {
            return Ok(());
        }
        let mut teacher = self.teacher.lock().await;
        if let Some((_, cause)) = teacher
            .failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < RETRY_AFTER)
        {
            return Err(anyhow!("{cause}"));
        }
        let lesson = self
            .ask(
                &mut teacher,
                &Engine {
                    client: engine,
                    model,
                },
                chains,
            )
            .await;
        lesson.inspect_err(|error| teacher.failure = Some((Instant::now(), format!("{error:#}"))))
    }

    /// `None` while even the template is unknown.
    fn unknown(&self, chains: &[Chain]) -> Option<Vec<u32>> {
        let known = self.known.read().unwrap_or_else(PoisonError::into_inner);
        known.template.as_ref()?;
        let tokens = chains.iter().flat_map(|chain| &chain.tokens).copied();
        let unknown = HashSet::<u32>::from_iter(tokens.filter(|token| known.pieces.lacks(*token)));
        Some(unknown.into_iter().collect())
    }

    async fn ask(
        &self,
        teacher: &mut Teacher,
        engine: &Engine<'_>,
        chains: &[Chain],
    ) -> Result<()> {
        let known = || self.known.write().unwrap_or_else(PoisonError::into_inner);
        let (divider, spelt) = match &mut teacher.divider {
            Some(divider) => divider,
            none => {
                let (divider, template) = (engine.divider().await?, engine.template().await?);
                known().template = Some(template.into());
                none.insert(divider)
            }
        };
        for tokens in self
            .unknown(chains)
            .unwrap_or_default()
            .chunks(TOKENS_PER_CALL)
        {
            // The first of two dividers may lose a leading space.
            let divided = tokens
                .iter()
                .flat_map(|token| [token].into_iter().chain(&*divider));
            let text = engine
                .detokenize(Vec::from_iter(
                    divider.iter().chain(&*divider).chain(divided).copied(),
                ))
                .await?;
            let pieces = Vec::from_iter(text.rsplit(&*spelt).skip(1).take(tokens.len()));
            ensure!(
                pieces.len() == tokens.len(),
                "/detokenize does not give each token's text"
            );
            let is_whole =
                |piece: &&str| piece.len() <= MAX_PIECE_BYTES && !piece.contains('\u{fffd}');
            let pieces = pieces
                .into_iter()
                .rev()
                .map(|piece| Some(piece).filter(is_whole).unwrap_or_default());
            let mut known = known();
            for (token, piece) in tokens.iter().zip(pieces) {
                known.pieces.insert(*token, piece);
            }
        }
        Ok(())
    }
}

struct Engine<'a> {
    client: &'a Client,
    model: &'a str,
}

impl Engine<'_> {
    async fn divider(&self) -> Result<(Vec<u32>, String)> {
        let tokens = self
            .tokenize(json!({"prompt": DIVIDER, "add_special_tokens": false}))
            .await?;
        let (once, twice) = (
            self.detokenize(tokens.clone()).await?,
            self.detokenize(tokens.repeat(2)).await?,
        );
        let following = twice
            .strip_prefix(&once)
            .filter(|text| text.contains(DIVIDER));
        Ok((
            tokens,
            following
                .context("/detokenize does not undo /tokenize")?
                .into(),
        ))
    }

    /// A model may have no chat template, or no system messages. Only a refusal says so, not a failure.
    async fn template(&self) -> Result<Template> {
        let chat = async |roles: &[&str]| {
            let messages = roles
                .iter()
                .zip(MARKS)
                .map(|(role, mark)| json!({"role": role, "content": mark}));
            let text = self.render(json!({"messages": Vec::from_iter(messages)}));
            match text.await {
                Ok(text) => Ok(Some(text)),
                Err(error) if error.downcast_ref().is_some_and(Rejection::is_lasting) => Ok(None),
                Err(error) => Err(error),
            }
        };
        let plain = self.render(json!({"prompt": MARKS[0]})).await?;
        let (dialogue, with_system) = (
            chat(&["user", "assistant", "user"]).await?,
            chat(&["system", "user"]).await?,
        );
        Ok(Template::learn(
            &plain,
            dialogue.as_deref(),
            with_system.as_deref(),
        ))
    }

    async fn render(&self, request: Value) -> Result<String> {
        self.detokenize(self.tokenize(request).await?).await
    }

    async fn tokenize(&self, mut request: Value) -> Result<Vec<u32>> {
        request["model"] = self.model.into();
        self.client.tokenize(&request).await
    }

    async fn detokenize(&self, tokens: Vec<u32>) -> Result<String> {
        let request = json!({"model": self.model, "tokens": tokens, "skip_special_tokens": false});
        let answer: Value = self.client.post("/detokenize", &request).await?;
        let text = answer["prompt"].as_str().or(answer["text"].as_str());
        Ok(text.context("/detokenize gives no text")?.into())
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
        Engine { client, model: "m" }.template().await.is_ok()
    }

    #[tokio::test]
    async fn a_failure_is_not_taken_for_the_lack_of_a_chat_template() {
        assert!(learns_despite(StatusCode::BAD_REQUEST).await);
        assert!(!learns_despite(StatusCode::SERVICE_UNAVAILABLE).await);
    }
}
