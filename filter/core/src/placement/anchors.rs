//! Finds prompts with tools in the engines' cache events.
//!
//! The shim cannot rebuild the blocks of such a prompt. It enters the prompt's last
//! [anchor](crate::model::Anchor) in the index instead, as a prompt of one block. A request that has
//! that anchor supplies the blocks.
//!
//! An anchor says nothing of tools or of early messages. So the anchors of routed prompts are marked
//! as seen, and a prompt whose start has changed since then is not taken for cached.

use super::balancer::Balancer;
use crate::model::messages::CachedPrefix;
use crate::model::{Anchor, Prompt, Request, Slot};
use crate::shared::eviction::Stamp;
use crate::shared::index::Path;

/// Each replica that is found costs a write to the index.
const MAX_HOLDERS: usize = 8;

impl Anchor {
    /// The key that marks the anchor as seen by this proxy.
    fn seen_key(self) -> u64 {
        !self.key
    }
}

/// The replicas that events show to hold more of the prompt than `path` does. Each comes with that
/// start of the prompt, and its stamp.
pub(super) fn find(
    balancer: &Balancer,
    request: &Request,
    path: &Path,
) -> Vec<(Slot, Request, Stamp)> {
    let look_up = |key| {
        let entry = entry(key);
        (balancer.index.look_up(&*balancer.store, &entry), entry)
    };
    let held = |slot| path.held(request, slot, balancer.watermark(slot));
    for anchor in &request.anchors {
        let tokens = request.tokens_in(anchor.blocks);
        let mut known = path.holders(request, tokens.saturating_sub(1), 0);
        if known.any(|slot| held(slot) >= tokens) {
            break;
        }
        let (stored, entry) = look_up(anchor.key);
        if stored.blocks() == 0 {
            continue;
        }
        let is_seen = look_up(anchor.seen_key()).0.blocks() > 0;
        let holder = |slot| {
            let watermark = balancer.watermark(slot);
            let stamp = stored.reuse(&entry, slot, watermark).first()?.stamp;
            let is_more = (stamp - watermark).min(tokens.into()) > held(slot).into();
            // The engine stamps a routed prompt later than the filter did, and evicts by that stamp.
            let was_sent = path.held(request, slot, 0) >= tokens;
            (is_more && (was_sent || !is_seen))
                .then(|| (slot, start_of(request, anchor.blocks), stamp))
        };
        return stored
            .holders(&entry, 0, 0)
            .take(MAX_HOLDERS)
            .filter_map(holder)
            .collect();
    }
    Vec::new()
}

/// The entries that mark the request's new anchors as seen.
pub(super) fn marks(request: &Request, path: &Path) -> impl Iterator<Item = Request> {
    let is_new = |anchor: &&Anchor| anchor.blocks > path.blocks();
    let new = request.anchors.iter().take_while(is_new).count();
    // A repeated prompt renews its last anchor, so the mark must be renewed too.
    let anchors = request.anchors.iter().take(new.max(1));
    anchors.map(|anchor| entry(anchor.seen_key()))
}

fn entry(key: u64) -> Request {
    CachedPrefix::of_anchor(key, 0).request()
}

fn start_of(request: &Request, blocks: usize) -> Request {
    Request {
        prompt: Prompt {
            blocks: request.prompt.blocks.iter().take(blocks).copied().collect(),
            size: request.prompt.size,
        },
        tokens: request.tokens,
        ..Request::default()
    }
}
