//! Rebuilds the requests that could have caused a stored chain of tokens, and hashes them with
//! the filter's own inspector.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use warmpath_control::kv_events::{CacheUpdate, Chain};
use warmpath_core::inspect::{BLOCK_WEIGHT, Inspection, Inspector};
use warmpath_core::model::messages::CachedPrefix;
use warmpath_core::model::{Api, Prompt, TOKEN_ID_WEIGHT};

use super::delimiters::Texts;
use super::template::Message;
use super::vocab_cache::VocabCache;

const IDS_PER_BLOCK: usize = (BLOCK_WEIGHT / TOKEN_ID_WEIGHT) as usize;
/// An anchor covers no more than a prompt's last few texts, unless they are very short.
const ANCHORED_TEXTS: usize = 32;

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
    tools: Option<&'a Value>,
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
    /// For a prompt with tools, its last anchor stands for the text.
    pub fn read(&mut self, chain: &Chain, update: &mut CacheUpdate) {
        let mut inspect = |api, body: Body<'_>| {
            self.body.clear();
            serde_json::to_writer(&mut self.body, &body).ok()?;
            self.inspector.inspect(api, &self.body).ok()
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
        if let Some(Inspection { prompt, .. }) = inspect(api, body) {
            update
                .stores
                .extend(prefix(chain, &prompt, false, ids.len()));
        }

        self.text.clear();
        let Some((template, exact)) = self.vocab.detokenize(&chain.tokens, &mut self.text) else {
            return;
        };
        let text = str::from_utf8(&self.text).unwrap_or_default();
        if template.with_tools.has_tools(text) {
            let keys = anchor_keys(&template.with_tools.texts(text), named, inspect);
            let entry = |key| CachedPrefix::of_anchor(key, chain.used.as_nanos());
            update.stores.extend(keys.into_iter().map(entry));
            update.text.bytes += exact.bytes as u64;
            update.text.tokens += exact.tokens as u64;
            update.text.tokens_with_tools += exact.tokens as u64;
            return;
        }
        let text = text.get(..exact.bytes).unwrap_or_default();
        let conversation = template.parse(text);
        let (mut api, mut body) = (Api::Completions, named);
        match conversation.plain_prompt {
            Some(prompt) => body.prompt = Some(Input::Text(prompt)),
            None => (api, body.messages) = (Api::Chat, &conversation.messages[..]),
        }
        if let Some(Inspection { prompt, .. }) = inspect(api, body) {
            let tokens = exact.tokens * conversation.length / text.len().max(1);
            update
                .stores
                .extend(prefix(chain, &prompt, conversation.is_cut, tokens));
            update.text.bytes += u64::from(prompt.size.weight());
            update.text.tokens += tokens as u64;
        }
    }
}

/// The keys that the last anchor of a prompt with these `texts` may have.
fn anchor_keys(
    texts: &Texts<'_>,
    named: Body<'_>,
    mut inspect: impl FnMut(Api, Body<'_>) -> Option<Inspection>,
) -> Vec<u64> {
    let whole = &texts.whole[texts.whole.len().saturating_sub(ANCHORED_TEXTS)..];
    // Any tool will do, since anchors leave tools out.
    let tools = json!([{"name": "any"}]);
    let key_with = |last: Option<&str>| {
        let contents = whole.iter().map(|text| &**text).chain(last);
        let messages = Vec::from_iter(contents.map(|content| Message {
            role: "user",
            content,
        }));
        let body = Body {
            messages: &messages,
            tools: Some(&tools),
            ..named
        };
        Some(inspect(Api::Chat, body)?.anchors.first()?.key)
    };
    // An anchor leaves out the end of a long text, so only the length of a cut one must be guessed.
    let block = BLOCK_WEIGHT as usize;
    let cut = texts.cut.filter(|cut| cut.len() >= block);
    let longer = cut.map(|cut| cut.to_owned() + &".".repeat(block));
    let guesses = cut.into_iter().chain(longer.as_deref()).map(Some);
    guesses.chain([None]).filter_map(key_with).collect()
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
