//! From a stored chain of tokens back to the requests that could have caused it, hashed by the
//! filter's own inspector.

use std::sync::Arc;

use serde::Serialize;
use warmpath_core::inspect::{BLOCK_WEIGHT, Inspector};
use warmpath_core::model::messages::CachedPrefix;
use warmpath_core::model::{Api, Prompt, TOKEN_ID_WEIGHT};

use super::{CacheUpdate, VocabCache};
use warmpath_control::kv_events::Chain;

const IDS_PER_BLOCK: usize = (BLOCK_WEIGHT / TOKEN_ID_WEIGHT) as usize;

/// Reads one engine's chains.
pub struct PromptHasher {
    pub(super) model: String,
    pub(super) vocab_cache: Arc<VocabCache>,
    /// Whether token ids come to it by SGLang's `/generate`, which names no model.
    generates: bool,
    inspector: Inspector,
    body: Vec<u8>,
    text: Vec<u8>,
}

#[derive(Default, Serialize)]
struct Body<'a> {
    model: Option<&'a str>,
    cache_salt: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    messages: Vec<Message<'a>>,
    prompt: Option<Input<'a>>,
    input_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'a str,
    content: &'a str,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Input<'a> {
    Text(&'a str),
    Ids(&'a [u32]),
}

impl PromptHasher {
    /// For an engine that serves `model`.
    pub fn new(model: String, is_sglang: bool, vocab_cache: Arc<VocabCache>) -> Self {
        Self {
            model,
            vocab_cache,
            generates: is_sglang,
            inspector: Inspector::default(),
            body: Vec::new(),
            text: Vec::new(),
        }
    }

    /// Adds `chain` to the news: as token ids, and as text as far as that is known.
    pub fn read(&mut self, chain: &Chain, news: &mut CacheUpdate) {
        let Self {
            model,
            vocab_cache,
            generates,
            inspector,
            body: bytes,
            text,
        } = self;
        let mut inspect = |api, body: Body<'_>| {
            bytes.clear();
            serde_json::to_writer(&mut *bytes, &body).ok()?;
            Some(inspector.inspect(api, bytes).ok()?.prompt)
        };
        let named = || Body {
            model: Some(chain.namespace.adapter.as_ref().unwrap_or(model)),
            cache_salt: chain.namespace.salt.as_deref(),
            ..Body::default()
        };
        let mut add = |prompt: Prompt, blocks: usize, tokens: usize| {
            let blocks = &prompt.blocks[..blocks.min(prompt.blocks.len())];
            news.stores.extend(blocks.last().map(|last| CachedPrefix {
                slot: 0,
                stamp: chain.used.as_nanos(),
                tokens: (tokens as u64 * u64::from(last.end) / u64::from(prompt.size.weight()))
                    as u32,
                hashes: blocks.iter().map(|block| block.hash).collect(),
                ends: blocks.iter().map(|block| block.end).collect(),
            }));
        };

        let ids = &chain.tokens[..chain.tokens.len() / IDS_PER_BLOCK * IDS_PER_BLOCK];
        let as_ids = match *generates && chain.namespace.adapter.is_none() {
            true => inspect(
                Api::Generate,
                Body {
                    input_ids: Some(ids),
                    model: None,
                    ..named()
                },
            ),
            false => inspect(
                Api::Completions,
                Body {
                    prompt: Some(Input::Ids(ids)),
                    ..named()
                },
            ),
        };
        as_ids
            .into_iter()
            .for_each(|prompt| add(prompt, usize::MAX, ids.len()));

        text.clear();
        let Some((template, spelt)) = vocab_cache.spell(&chain.tokens, text) else {
            return;
        };
        let text = str::from_utf8(text).unwrap_or_default();
        let conversation = template.parse(text);
        let as_text = match conversation.messages[..] {
            [(None, prompt)] => inspect(
                Api::Completions,
                Body {
                    prompt: Some(Input::Text(prompt)),
                    ..named()
                },
            ),
            ref messages => {
                let messages = messages.iter().filter_map(|&(role, content)| {
                    Some(Message {
                        role: role?,
                        content,
                    })
                });
                inspect(
                    Api::Chat,
                    Body {
                        messages: messages.collect(),
                        ..named()
                    },
                )
            }
        };
        if let Some(prompt) = as_text {
            let tokens = spelt * conversation.length / text.len().max(1);
            let weight = prompt.size.weight();
            let whole_blocks = prompt
                .blocks
                .len()
                .saturating_sub(conversation.is_cut.into());
            add(prompt, whole_blocks, tokens);
            news.text = (news.text.0 + u64::from(weight), news.text.1 + tokens as u64);
        }
    }
}
