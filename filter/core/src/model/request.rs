//! A request as routing sees it.

use super::api::{Api, Stage};
use super::ids::Slot;
use super::messages::{CachedPrefix, Matches};
use super::outcome::WaitCause;
use super::prompt::{Block, Prompt, Size};
use super::time::Time;

/// The name under which [`Headers`] gives the `ip:port` of the client. No header can have it.
pub const CLIENT_ADDRESS: &str = ":client-address";

/// Looks up a request's header. Each call costs a microsecond, so only waiters are asked much.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<Vec<u8>>;

/// What the router needs to know of a request. The default is one that was not understood.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The model that it names.
    pub model: Option<String>,
    /// What the engine must prefill.
    pub prompt: Prompt,
    /// The length of a prompt that could not be cut into blocks.
    pub unread_bytes: u32,
    /// The API that it calls.
    pub api: Api,
    /// The most tokens that it asks for in one answer.
    pub max_tokens: Option<u32>,
    /// How many answers it asks for. [`Self::sequences`] reads it.
    pub(crate) sequences: u32,
    /// A field that needs prefill and decode on one replica.
    pub unsplittable: Option<&'static str>,
    /// How its reply arrives.
    pub delivery: Delivery,
    /// The replicas that have already failed to take it.
    pub tried: Vec<Slot>,
    /// How many of those attempts an engine may have worked on.
    pub runs: u8,
    /// When it first arrived, if it is here again after those.
    pub arrived: Option<Time>,
    /// The size of its body, which Envoy holds while it waits.
    pub body_bytes: u64,
    /// What is to become of it.
    pub purpose: Purpose,
    /// The pool that its route or an earlier attempt names.
    pub pool: Option<String>,
    /// The only endpoints that may serve it: `ip:port` or `ip`, apart by commas.
    pub subset: Option<String>,
    /// The [id](crate::model::fleet::adapter_id) of the adapter that it needs. The router fills it in.
    pub adapter: Option<u64>,
    /// The priority that its body asks for.
    pub priority: Option<i32>,
    /// The strict priority that its body asks for.
    pub strict_priority: Option<u32>,
    /// The prompt's estimated length. The router fills it in.
    pub tokens: u32,
    /// How many leading tokens it shares with much of the recent traffic. The router fills it in.
    pub popular_tokens: u32,
    /// The [key](super::response_key) of the response or other [object](crate::inspect::objects) that it names.
    pub response: Option<u64>,
    /// Whether its client may ask about it by its reply's id while it runs, as llama.cpp's do.
    pub is_controllable: bool,
    /// Whether the engine works on it after its reply has ended.
    pub is_background: bool,
    /// Its body, if the router [needs that](crate::Router::needs_bodies).
    pub body: Option<Vec<u8>>,
    /// What the remote indexers said. The router fills it in.
    pub matches: Option<Box<Matches>>,
    /// The stage for which a replica is being picked. The router fills it in.
    pub stage: Stage,
    /// What it last waited for. The router fills it in.
    pub waited_for: Option<WaitCause>,
}

/// Why a request is routed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// An engine is to work on it.
    #[default]
    Work,
    /// It has no body, as when models are listed. It is no load.
    Query,
    /// The caller only wants to know the replica, and sends the request there itself.
    Pick,
    /// It holds a slot for work that comes later.
    Reserve,
}

impl Purpose {
    /// Whether it needs room on a replica, and waits for that.
    pub(crate) fn needs_room(self) -> bool {
        matches!(self, Self::Work | Self::Reserve)
    }
}

/// What a reply's first bytes tell about the engine's progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// They come when all is done.
    #[default]
    Whole,
    /// They come with the first token.
    Stream,
    /// They may announce the reply ahead of any token, and the first delta marks that.
    AnnouncedStream,
}

impl Request {
    /// How many answers are generated for it: `n` or the like for each prompt of a batch.
    pub fn sequences(&self) -> u32 {
        self.sequences.max(1)
    }

    /// The most tokens in all of its answers, if it sets a limit that its engine honours.
    pub fn max_output_tokens(&self) -> Option<u32> {
        Some(self.max_tokens?.saturating_mul(self.sequences()))
    }

    /// Notes an adapter that the body does not name. Prefixes under it match no others.
    pub(crate) fn multiplex(&mut self, adapter: u64) {
        self.adapter = Some(adapter);
        self.prompt
            .blocks
            .iter_mut()
            .for_each(|block| block.hash ^= adapter);
    }

    pub(crate) fn estimate_tokens(&mut self, bytes_per_token: f64) {
        let size = self.prompt.size;
        let text_bytes = size.text_bytes.saturating_add(self.unread_bytes);
        let text_tokens = (f64::from(text_bytes) / bytes_per_token).ceil() as u32;
        let counted = self.matches.as_ref().and_then(|matches| matches.tokens);
        self.tokens = counted.unwrap_or(text_tokens.saturating_add(size.known_tokens()));
    }

    /// Whether it has a prefill and then an answer, which different replicas could run.
    pub(crate) fn may_split(&self) -> bool {
        self.purpose == Purpose::Work
            && (!self.prompt.blocks.is_empty() || self.unread_bytes > 0)
            && !self.api.has_no_output()
    }

    /// Whether a decode engine that can also prefill gains by having another do it.
    pub(crate) fn gains_by_split(&self) -> bool {
        self.max_tokens != Some(0) && self.unsplittable.is_none()
    }

    /// The most tokens that an engine generates before the client sees any, if that is known.
    pub(crate) fn tokens_before_output(&self) -> Option<u32> {
        match self.delivery {
            _ if self.prompt.blocks.is_empty() => None,
            Delivery::Whole => self.max_tokens,
            Delivery::Stream | Delivery::AnnouncedStream => Some(0),
        }
    }

    /// The tokens in the first `blocks` blocks.
    pub(crate) fn tokens_in(&self, blocks: usize) -> u32 {
        let last = blocks
            .checked_sub(1)
            .and_then(|last| self.prompt.blocks.get(last));
        let weight = u64::from(self.prompt.size.weight()).max(1);
        last.map_or(0, |block| {
            (u64::from(block.end) * u64::from(self.tokens) / weight) as u32
        })
    }
}

impl CachedPrefix {
    pub(crate) fn of(request: &Request, slot: Slot, at: Time) -> Self {
        let blocks = &request.prompt.blocks;
        Self {
            slot: slot.into(),
            stamp: at.as_nanos(),
            tokens: request.tokens_in(blocks.len()),
            hashes: blocks.iter().map(|block| block.hash).collect(),
            ends: blocks.iter().map(|block| block.end).collect(),
        }
    }

    /// A request with this prompt.
    pub(crate) fn request(&self) -> Request {
        let blocks = self.hashes.iter().zip(&self.ends);
        Request {
            prompt: Prompt {
                blocks: blocks.map(|(&hash, &end)| Block { hash, end }).collect(),
                size: Size {
                    text_bytes: self.ends.last().copied().unwrap_or(0),
                    ..Size::default()
                },
            },
            tokens: self.tokens,
            ..Request::default()
        }
    }
}
