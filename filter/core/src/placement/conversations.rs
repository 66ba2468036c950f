//! The filter's part in admitting conversations: it tells the shim of each long prompt, and keeps
//! a cold one off the replicas whose caches have no room for it.

use crate::model::messages::{CacheReading, Fingerprint, Member};
use crate::model::{Candidate, Purpose, Request, Slot};

/// A prompt counts as a conversation from this many tokens. A shorter one is never parked.
const LONG_TOKENS: u64 = 16_000;
/// In a small cache, it counts from this fraction of the cache.
const LONG_FRACTION: u64 = 32;
/// A prompt is warm if this many times as much of it is cached as must be prefilled.
const WARM_RATIO: u32 = 4;

/// What a request must find in a replica's cache before it goes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RoomCheck {
    /// Nothing.
    None,
    /// Most of its prompt, or else room for it.
    WarmOrRoom,
    /// Most of its prompt. Any room is for the scheduler to give out.
    Warm,
    /// Most of its prompt, unless this is the replica where the scheduler has given it room.
    Granted(Slot),
}

impl RoomCheck {
    pub fn passes(self, candidate: &Candidate, request: &Request) -> bool {
        match self {
            Self::None => true,
            _ if !is_cold(candidate, request) => true,
            Self::WarmOrRoom => {
                let added = request.tokens.saturating_sub(candidate.held_tokens());
                candidate
                    .room_tokens
                    .is_none_or(|room| room >= added.into())
            }
            Self::Warm => false,
            Self::Granted(slot) => candidate.id.slot == slot,
        }
    }

    /// Whether the request is parked although the policy has picked `chosen`. It is no reason to
    /// pick another replica, where the prompt would have to be prefilled again.
    pub fn stops_at(self, chosen: &Candidate, request: &Request) -> bool {
        matches!(self, Self::WarmOrRoom | Self::Warm) && is_overfull(chosen, request)
    }
}

/// Whether `request` could cost the replica any of its conversations.
pub(super) fn could_evict(candidate: &Candidate, request: &Request) -> bool {
    candidate.room_tokens.is_some()
        && (is_cold(candidate, request) || is_overfull(candidate, request))
}

/// Whether a long prompt would wait in the engine for running requests to free memory. Its cached
/// part is not pinned meanwhile, so once such turns pile up, each is evicted before it starts.
fn is_overfull(candidate: &Candidate, request: &Request) -> bool {
    candidate.is_overfull && is_long(candidate.pins(request), candidate.cache_tokens)
}

/// Whether sending `request` there would start a conversation in the replica's cache, rather than
/// continue one.
fn is_cold(candidate: &Candidate, request: &Request) -> bool {
    let in_memory = candidate
        .cached_tokens
        .saturating_add(candidate.host_tokens);
    // A prefix on disk counts for as much as it saves.
    let cached = in_memory
        .max(
            candidate
                .held_tokens()
                .saturating_sub(candidate.load_tokens),
        )
        .max(request.popular_tokens);
    let uncached = request.tokens.saturating_sub(cached);
    is_long(uncached, candidate.cache_tokens)
        && uncached > (cached - request.popular_tokens) / WARM_RATIO
}

/// How much is left of the conversation that `request` continues, if the cache has evicted it.
pub(super) fn kept_tokens(cache: &CacheReading, request: &Request) -> Option<u32> {
    let own = cache.evicted.iter().find(|evicted| {
        let block = request
            .prompt
            .blocks
            .get((evicted.depth as usize).wrapping_sub(1));
        block.is_some_and(|block| block.hash == evicted.sample)
    });
    own.map(|evicted| evicted.kept_tokens)
}

/// Whether `request` counts as a turn of a conversation on `member`.
pub(super) fn is_turn(request: &Request, member: &Member) -> bool {
    let own_tokens = request.tokens.saturating_sub(request.popular_tokens);
    request.purpose == Purpose::Work
        && !request.is_batch
        && is_long(own_tokens, member.cache_tokens)
}

pub(crate) fn fingerprint(request: &Request) -> Fingerprint {
    let blocks = &request.prompt.blocks;
    // The last block is left out, because the next turn fills it up.
    let depths = Fingerprint::depths().take_while(|depth| (*depth as usize) < blocks.len());
    let samples = depths.filter_map(|depth| blocks.get(depth as usize - 1));
    Fingerprint {
        samples: samples.map(|block| block.hash).collect(),
        hash: request.prompt.hash(),
        blocks: blocks.len() as u32,
        tokens: request.tokens,
        session: request.session,
    }
}

fn is_long(tokens: u32, cache_tokens: u64) -> bool {
    u64::from(tokens) >= LONG_TOKENS.min(cache_tokens / LONG_FRACTION)
}
