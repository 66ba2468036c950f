//! Rebuilds the requests that could have caused a stored chain of tokens, and hashes them with
//! the filter's own inspector.

use std::sync::Arc;

use serde::Serialize;
use warmpath_control::kv_events::{CacheUpdate, Chain};
use warmpath_core::inspect::{BLOCK_WEIGHT, Inspector};
use warmpath_core::model::messages::CachedPrefix;
use warmpath_core::model::{Api, Prompt, TOKEN_ID_WEIGHT};

use super::template::Message;
use super::vocab_cache::VocabCache;

const IDS_PER_BLOCK: usize = (BLOCK_WEIGHT / TOKEN_ID_WEIGHT) as usize;

/// Hashes one engine's chains.
pub struct PromptHasher {
    model: String,
    pub(super) vocab: Arc<VocabCache>,
    /// Clients send token ids to SGLang by `/generate`, which names no model.
    is_sglang: bool,
    inspector: Inspector,
    /// Buffers, kept to avoid allocations.
    body: Vec<u8>,
    text: Vec<u8>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Body<'a> {
    model: Option<&'a str>,
    cache_salt: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    messages: &'a [Message<'a>],
    prompt: Option<Input<'a>>,
    input_ids: Option<&'a [u32]>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
enum Input<'a> {
    Text(&'a str),
    Ids(&'a [u32]),
}

impl PromptHasher {
    /// For an engine that serves `model`.
    pub fn new(model: String, is_sglang: bool, vocab: Arc<VocabCache>) -> Self {
        Self {
            model,
            vocab,
            is_sglang,
            inspector: Inspector::default(),
            body: Vec::new(),
            text: Vec::new(),
        }
    }

    /// Adds `chain` to `update` twice: as a prompt of token ids, and as text as far as it is known.
    pub fn read(&mut self, chain: &Chain, update: &mut CacheUpdate) {
        let mut inspect = |api, body: Body<'_>| {
            self.body.clear();
            serde_json::to_writer(&mut self.body, &body).ok()?;
            Some(self.inspector.inspect(api, &self.body).ok()?.prompt)
        };
        let named = Body {
            model: Some(chain.namespace.adapter.as_ref().unwrap_or(&self.model)),
            cache_salt: chain.namespace.salt.as_deref(),
            ..Body::default()
        };

        let ids = &chain.tokens[..chain.tokens.len() / IDS_PER_BLOCK * IDS_PER_BLOCK];
        let (mut api, mut body) = (Api::Completions, named);
        if self.is_sglang && chain.namespace.adapter.is_none() {
            (api, body.model, body.input_ids) = (Api::Generate, None, Some(ids));
        } else {
            body.prompt = Some(Input::Ids(ids));
        }
        if let Some(prompt) = inspect(api, body) {
            update
                .stores
                .extend(prefix(chain, &prompt, false, ids.len()));
        }

        self.text.clear();
        let Some((template, known)) = self.vocab.detokenize(&chain.tokens, &mut self.text) else {
            return;
        };
        let text = str::from_utf8(&self.text).unwrap_or_default();
        let conversation = template.parse(text);
        let (mut api, mut body) = (Api::Completions, named);
        match conversation.plain_prompt {
            Some(prompt) => body.prompt = Some(Input::Text(prompt)),
            None => (api, body.messages) = (Api::Chat, &conversation.messages[..]),
        }
        if let Some(prompt) = inspect(api, body) {
            let tokens = known * conversation.length / text.len().max(1);
            update
                .stores
                .extend(prefix(chain, &prompt, conversation.is_cut, tokens));
            update.text.0 += u64::from(prompt.size.weight());
            update.text.1 += tokens as u64;
        }
    }
}

/// The blocks of a `prompt` of so many `tokens`. If the prompt `is_cut`, its last block is partial
/// and is left out.
fn prefix(chain: &Chain, prompt: &Prompt, is_cut: bool, tokens: usize) -> Option<CachedPrefix> {
    let blocks = &prompt.blocks[..prompt.blocks.len().saturating_sub(is_cut.into())];
    let end = u64::from(blocks.last()?.end);
    Some(CachedPrefix {
        slot: 0,
        stamp: chain.used.as_nanos(),
        tokens: (tokens as u64 * end / u64::from(prompt.size.weight())) as u32,
        hashes: blocks.iter().map(|block| block.hash).collect(),
        ends: blocks.iter().map(|block| block.end).collect(),
    })
}
