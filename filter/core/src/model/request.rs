//! A request as routing sees it.

use std::sync::Arc;

use super::api::{Api, Stage};
use super::fallback::Fallback;
use super::ids::{ClassId, RequestId, Slot};
use super::messages::{CachedPrefix, Matches};
use super::outcome::WaitCause;
use super::prompt::{Anchor, Block, Prompt, Size};
use super::tenant::Tenant;
use super::time::Time;

/// The name under which [`Headers`] gives the client's `ip:port`. No real header can have this
/// name.
pub const CLIENT_ADDRESS: &str = ":client-address";

/// The header that names a request's policy class.
pub(crate) const CLASS_HEADER: &str = "x-dynamo-meta-policy-class";

/// The headers that name a request's tenant for fair shares: llm-d's, and its older one.
pub(crate) const FAIRNESS_HEADERS: [&str; 2] = [
    "x-llm-d-inference-fairness-id",
    "x-gateway-inference-fairness-id",
];

/// Looks up a request header. Each call costs a microsecond, so the fast path makes few.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<Vec<u8>>;

/// What the router needs to know about a request. The default stands for a body that was not
/// understood.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// The model that the request names.
    pub model: Option<String>,
    /// Whether the body names an adapter apart from its model, as SGLang's `lora_path` does.
    pub(crate) names_adapter: bool,
    /// The team that has sent it, if the document has `tenants`.
    pub tenant: Option<Arc<Tenant>>,
    /// Its [key](super::request_key), which all its attempts share.
    pub(crate) key: u64,
    /// Its policy class. The router fills it in.
    pub(crate) class: Option<ClassId>,
    /// What the engine must prefill.
    pub prompt: Prompt,
    /// The prompt's last anchors, the very last first. Only a prompt with tools has any.
    pub anchors: Vec<Anchor>,
    /// The length of a prompt that could not be cut into blocks.
    pub unread_bytes: u32,
    /// The API that the request calls.
    pub api: Api,
    /// The most tokens in one answer.
    pub max_tokens: Option<u32>,
    /// How many answers the request asks for. Read it with [`Self::sequences`].
    pub(crate) sequences: u32,
    /// A field that needs prefill and decode on one replica.
    pub unsplittable: Option<&'static str>,
    /// Whether Warmpath must not set vLLM's `kv_transfer_params`: the body has its own, or asks for
    /// what two engines would not compute alike.
    pub forbids_transfer: bool,
    /// How the reply arrives.
    pub delivery: Delivery,
    /// The replicas that have already failed to serve the request.
    pub tried: Vec<Slot>,
    /// How many of those attempts an engine may have started work on.
    pub runs: u8,
    /// In how many of them the replica died.
    pub deaths: u8,
    /// When the request first arrived, if this is a retry.
    pub arrived: Option<Time>,
    /// The size of the body, which Envoy holds while the request waits.
    pub body_bytes: u64,
    /// Why the request is routed.
    pub purpose: Purpose,
    /// The pool that the request's route or an earlier attempt names.
    pub pool: Option<String>,
    /// The only endpoints that may serve the request: `ip:port` or `ip`, separated by commas.
    pub subset: Option<String>,
    /// The [id](super::adapter_id) of the adapter that the request needs. The router fills it in.
    pub adapter: Option<u64>,
    /// The hash of the names that a coding agent gives its session and itself. The router fills it in.
    pub(crate) session: Option<u64>,
    /// The priority that the body asks for.
    pub priority: Option<i32>,
    /// The strict priority that the body asks for.
    pub strict_priority: Option<u32>,
    /// The prompt's estimated length. The router fills it in.
    pub tokens: u32,
    /// How many leading tokens much of the recent traffic shares. The router fills it in.
    pub popular_tokens: u32,
    /// The [key](super::response_key) of the stored response or other object that the request
    /// names.
    pub response: Option<u64>,
    /// Whether the client may control the running request by its reply's id, as llama.cpp allows.
    pub is_controllable: bool,
    /// Whether the engine keeps working after the reply has ended.
    pub is_background: bool,
    /// The body, if a remote indexer needs it.
    pub body: Option<Vec<u8>>,
    /// What the remote indexers said. The router fills it in.
    pub matches: Option<Box<Matches>>,
    /// The stage for which a replica is being picked. The router fills it in.
    pub stage: Stage,
    /// What the request last waited for. The router fills it in.
    pub waited_for: Option<WaitCause>,
    /// Set while another of its alias's targets could take the request.
    pub(crate) fallback: Option<Fallback>,
    /// The request's id in its worker. The router fills it in.
    pub(crate) id: RequestId,
    /// Whether the request is batch work, which runs on spare capacity. The router fills it in.
    pub is_batch: bool,
    /// The deadline of the request's job, from a signed mark. The router fills it in.
    pub(crate) job_deadline: Option<Time>,
    /// The router fills these in.
    pub(crate) targets: LatencyTargets,
    /// The tokens that it must prefill again because batch work has their replica. The router fills it in.
    pub(crate) forgone_tokens: u32,
}

/// The latency that a request asks for in llm-d's headers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LatencyTargets {
    pub first_token_millis: Option<u32>,
    pub per_token_millis: Option<u32>,
}

/// Why a request is routed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// An engine will run the request.
    #[default]
    Work,
    /// The request adds no load, as when models are listed.
    Query,
    /// The caller only wants to know the replica, and sends the request there itself.
    Pick,
    /// The request holds room on a replica for work that comes later.
    Reserve,
}

impl Purpose {
    /// Whether the request needs room on a replica, and waits for it.
    pub(crate) fn needs_room(self) -> bool {
        matches!(self, Self::Work | Self::Reserve)
    }
}

/// How a reply arrives, which determines what its first bytes say about the engine's progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// The reply arrives when the engine has finished.
    #[default]
    Whole,
    /// The first bytes carry the first token.
    Stream,
    /// The first events may only announce the reply. The first delta carries the first token.
    AnnouncedStream,
}

impl Request {
    /// How many answers are generated: `n` or its equivalent, for each prompt of a batch.
    pub fn sequences(&self) -> u32 {
        self.sequences.max(1)
    }

    /// The most tokens in all answers together, if the request sets a limit that its engine
    /// honours.
    pub fn max_output_tokens(&self) -> Option<u32> {
        Some(self.max_tokens?.saturating_mul(self.sequences()))
    }

    /// The request's tenant, if that may use only some models.
    pub(crate) fn restricted_tenant(&self) -> Option<&Tenant> {
        self.tenant.as_deref().filter(|it| it.models.is_some())
    }

    /// Sets an adapter that the body does not name. The prompt then matches only that adapter's
    /// cache.
    pub(crate) fn multiplex(&mut self, adapter: u64) {
        self.adapter = Some(adapter);
        self.anchors.clear();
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

    /// Whether the prompt is one text, long enough that its template adds little.
    pub(crate) fn is_plain_text(&self) -> bool {
        self.prompt.blocks.len() > 2
            && self.prompt.size.known_tokens() == 0
            && self.sequences() == 1
    }

    /// Whether the request has a prefill and an answer, which different replicas could run.
    pub(crate) fn may_split(&self) -> bool {
        self.purpose == Purpose::Work
            && (!self.prompt.blocks.is_empty() || self.unread_bytes > 0)
            && !self.api.has_no_output()
    }

    /// Whether a decode engine that could prefill the request gains by having another replica do
    /// so.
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

    /// The index's entry for an [`Anchor`] with this `key`: a prompt of one token.
    pub fn of_anchor(key: u64, stamp: u64) -> Self {
        Self {
            slot: 0,
            stamp,
            tokens: 1,
            hashes: vec![key],
            ends: vec![1],
        }
    }

    /// A request whose prompt is this prefix.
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
