//! A model's chat template and the text of its tokens, fetched from an engine as they are needed.
//!
//! Each token is fetched once, so the calls soon stop, and the shim needs no tokenizer of its own.

use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

use anyhow::{Result, bail};
use hashbrown::{HashMap, HashSet};
use tokio::time::Instant;
use warmpath_control::kv_events::Chain;

use super::template::Template;
use super::token_texts::{Exact, TokenTexts};
use super::vocab_fetcher::{Separator, VocabFetcher};

const TOKENS_PER_CALL: usize = 2048;
/// After a failed fetch, no engine is asked for this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// The caches in use, by pool and model.
#[derive(Default)]
pub struct VocabCaches(Mutex<HashMap<(String, String), Weak<VocabCache>>>);

/// What is known of one model's tokens.
#[derive(Default)]
pub struct VocabCache {
    /// `None` until the template has been fetched.
    vocab: RwLock<Option<(Arc<Template>, TokenTexts)>>,
    /// Held during a fetch, so that only one replica is asked at a time.
    fetch: tokio::sync::Mutex<FetchState>,
}

#[derive(Default)]
struct FetchState {
    separator: Option<Separator>,
    failure: Option<(Instant, String)>,
}

impl VocabCaches {
    /// The cache that all of the model's replicas share.
    pub fn get(&self, pool: &str, model: &str) -> Arc<VocabCache> {
        let mut caches = crate::system::lock(&self.0);
        caches.retain(|_, cache| cache.strong_count() > 0);
        let entry = caches.entry((pool.into(), model.into())).or_default();
        let cache = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&cache);
        cache
    }
}

impl VocabCache {
    /// A cache that already holds `template` and the `texts` of tokens.
    pub fn of(template: Template, texts: impl IntoIterator<Item = (u32, String)>) -> Self {
        let cache = Self::default();
        cache.insert(Some(template), texts);
        cache
    }

    /// Appends the text of `tokens`. Returns the template, and how far the text is exact.
    pub(super) fn detokenize(
        &self,
        tokens: &[u32],
        text: &mut Vec<u8>,
    ) -> Option<(Arc<Template>, Exact)> {
        let vocab = self.vocab.read().unwrap_or_else(PoisonError::into_inner);
        let (template, texts) = vocab.as_ref()?;
        Some((template.clone(), texts.detokenize(tokens, text)))
    }

    /// Whether `chains` can be detokenized without a fetch.
    pub fn knows(&self, chains: &[Chain]) -> bool {
        self.missing(chains).is_some_and(|tokens| tokens.is_empty())
    }

    /// Fetches whatever `chains` need.
    pub(super) async fn fill(&self, fetcher: &VocabFetcher<'_>, chains: &[Chain]) -> Result<()> {
        if self.knows(chains) {
            return Ok(());
        }
        let state = &mut *self.fetch.lock().await;
        if let Some((at, cause)) = &state.failure
            && at.elapsed() < RETRY_AFTER
        {
            bail!("{cause}");
        }
        let fetched = async {
            let separator = match &mut state.separator {
                Some(separator) => separator,
                unknown => {
                    let separator = fetcher.separator().await?;
                    self.insert(Some(fetcher.template().await?), []);
                    unknown.insert(separator)
                }
            };
            let missing = self.missing(chains).unwrap_or_default();
            for tokens in missing.chunks(TOKENS_PER_CALL) {
                let texts = fetcher.texts(tokens, separator).await?;
                self.insert(None, tokens.iter().copied().zip(texts));
            }
            anyhow::Ok(())
        };
        let fetched = fetched.await;
        fetched.inspect_err(|error| state.failure = Some((Instant::now(), format!("{error:#}"))))
    }

    /// The tokens of `chains` that have not been fetched. `None` while the template is unknown.
    fn missing(&self, chains: &[Chain]) -> Option<Vec<u32>> {
        let vocab = self.vocab.read().unwrap_or_else(PoisonError::into_inner);
        let (_, texts) = vocab.as_ref()?;
        let tokens = chains.iter().flat_map(|chain| &chain.tokens).copied();
        let missing = HashSet::<u32>::from_iter(tokens.filter(|token| texts.lacks(*token)));
        Some(missing.into_iter().collect())
    }

    fn insert(&self, template: Option<Template>, texts: impl IntoIterator<Item = (u32, String)>) {
        let mut vocab = self.vocab.write().unwrap_or_else(PoisonError::into_inner);
        let (_, known) = vocab
            .get_or_insert_with(|| (template.unwrap_or_default().into(), TokenTexts::default()));
        for (token, text) in texts {
            known.insert(token, &text);
        }
    }
}
