//! Recognises the turns of one conversation, so that they stay on one side of a split.
//!
//! Two things keep a conversation in place. Its side is drawn from a hash that all its turns share,
//! on which all proxies agree. And the side is remembered, so that it outlasts a change of weights.
//!
//! Without a session header, a request continues the earlier prompt that it begins with, and its hash
//! is that of the chat's opening. Unrelated requests can share either, as with a few-shot prompt. If
//! all of those stuck together, a canary could get the whole load. So each holds only a few requests
//! that add no turn.

use std::time::Duration;

use rand::RngExt;
use xxhash_rust::xxh64::xxh64;

use super::aliases::SCOPE;
use crate::inspect::Opening;
use crate::model::{Block, Request, Rng, Time};
use crate::shared::bindings::{Bindings, Value};
use crate::shared::store::Store;

/// A conversation is forgotten once it has been idle for this long.
const LIFETIME: Duration = Duration::from_secs(3600);
const CAPACITY: u32 = 1 << 18;
/// How many requests may continue one prompt, or repeat an opening without adding a turn.
const MAX_FOLLOWERS: u32 = 8;
/// The prompts that end within one cell of this many blocks are found with one read.
const CELL_BLOCKS: usize = 16;
/// The earlier prompt is looked for in this many cells from the end, which is 128 KiB of text.
const MAX_CELLS: usize = 32;

/// Short chats after one system prompt all end in the same cell, and would push each other out of its
/// shard. So once a cell has this many, further prompts are stored under their last block's hash.
const FULL_CELL: usize = 64;
/// Such prompts are looked for from this many on, since the cell's own may have expired since.
const BUSY_CELL: usize = 8;

/// The sides of the conversations on one alias.
pub(crate) struct Conversations<'a> {
    pub store: &'a dyn Store,
    pub alias: &'a str,
    pub now: Time,
    /// Whether to leave the table as it is.
    pub is_dry_run: bool,
}

/// What is known of a request's conversation.
pub(crate) struct Conversation {
    /// The id of the side that it was on.
    pub side: Option<u32>,
    /// Draws a side, if it has none or must leave it.
    pub draw: u64,
    /// The key under which its next turn finds it.
    key: Option<u64>,
}

impl Conversations<'_> {
    pub fn recognise(
        &self,
        request: &Request,
        session: Option<u64>,
        opening: Option<Opening>,
        rng: &mut Rng,
    ) -> Conversation {
        if let Some(session) = session {
            let key = self.key(session);
            return Conversation {
                side: self.table().value(key, self.now).map(|[side, _]| side),
                draw: key,
                key: Some(key),
            };
        }
        let blocks = match (&*request.prompt.blocks, opening) {
            _ if request.api.has_no_output() => &[],
            // The next turn of a plain prompt fills up its last block.
            ([whole @ .., _], None) => whole,
            (blocks, _) => blocks,
        };
        let mut in_last_cell = 0;
        let earlier = self.longest_known_prefix(blocks, &mut in_last_cell);
        let side = earlier.and_then(|(key, [side, followers])| {
            self.update(key, |_| [side, followers.saturating_add(1)]);
            (followers < MAX_FOLLOWERS).then_some(side)
        });
        let own = blocks.chunks(CELL_BLOCKS).next_back();
        let own = own.and_then(|cell| {
            let (first, last) = (cell.first()?, cell.last()?);
            let keys = [prompt_key(first, last), last.hash];
            let is_full = in_last_cell >= FULL_CELL;
            let is_new = earlier.is_none_or(|(key, _)| !keys.contains(&key));
            keys.get(usize::from(is_full)).copied().filter(|_| is_new)
        });
        let draw = opening.and_then(|opening| self.key_of_opening(opening));
        Conversation {
            side,
            draw: draw.unwrap_or_else(|| rng.random()),
            key: own,
        }
    }

    pub fn remember(&self, conversation: &Conversation, side: u32) {
        if let Some(key) = conversation.key {
            self.update(key, |_| [side, 0]);
        }
    }

    /// The key of the longest prompt that `blocks` begin with, its side and its followers. Also counts
    /// the prompts that end in the same cell as `blocks`.
    fn longest_known_prefix(
        &self,
        blocks: &[Block],
        in_last_cell: &mut usize,
    ) -> Option<(u64, Value)> {
        let cells = blocks.chunks(CELL_BLOCKS).rev().take(MAX_CELLS);
        cells.enumerate().find_map(|(from_end, cell)| {
            let first = cell.first()?;
            let known = self.table().neighbours(first.hash, self.now);
            if from_end == 0 {
                *in_last_cell = known.len();
            }
            cell.iter().rev().find_map(|last| {
                let key = prompt_key(first, last);
                let in_cell = known.iter().find(|it| it.0 == key);
                let apart = || Some((last.hash, self.table().value(last.hash, self.now)?));
                (in_cell.copied()).or_else(|| (known.len() >= BUSY_CELL).then(apart)?)
            })
        })
    }

    /// `None` if the opening belongs to many requests, and not to one conversation.
    fn key_of_opening(&self, Opening { hash, replies }: Opening) -> Option<u64> {
        let key = self.key(hash);
        let [_, followers] = self.update(key, |known| match known {
            Some([most, followers]) if replies <= most => [most, followers.saturating_add(1)],
            _ => [replies, 0],
        });
        (followers <= MAX_FOLLOWERS).then_some(key)
    }

    fn update(&self, key: u64, change: impl Fn(Option<Value>) -> Value) -> Value {
        let table = self.table();
        let stored = match self.is_dry_run {
            true => None,
            false => table.update(key, self.now, |known| Some(change(known))),
        };
        stored.unwrap_or_else(|| change(table.value(key, self.now)))
    }

    fn key(&self, hash: u64) -> u64 {
        xxh64(self.alias.as_bytes(), hash)
    }

    fn table(&self) -> Bindings<'_> {
        Bindings {
            store: self.store,
            pool: SCOPE,
            table: "conversations",
            lifetime: LIFETIME,
            capacity: CAPACITY,
        }
    }
}

/// The key of the prompt that ends with `last`, in the cell that begins with `first`. The blocks'
/// hashes cover the name that was asked for.
fn prompt_key(first: &Block, last: &Block) -> u64 {
    last.hash >> 32 << 32 | u64::from(first.hash as u32)
}
