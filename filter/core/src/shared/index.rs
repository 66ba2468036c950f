//! The prefix index: which replicas have the start of a prompt cached.
//!
//! The index is a radix tree. An edge is a *run* of blocks, stored under the chained hash of its
//! first block, with the replicas that hold the run and how far each reaches. A prompt that leaves
//! a run midway continues in the run named by its next block, so runs are never split. Runs are
//! spread over a fixed number of shards, so a lookup costs one read for each branch on the prompt's
//! path, whatever the size of the index.
//!
//! Eviction writes nothing here. A holder counts while its stamp is above its replica's
//! [watermark](super::eviction), and the next write to a shard drops the other holders.

mod popularity;
mod shard;

pub(crate) use self::popularity::Popularity;
use self::shard::{Holder, Insertion, Run};
use crate::model::{Request, Slot};
use crate::shared::eviction::{Reuse, Stamp};
use crate::shared::store::{self, Entry, Store};

const SHARDS: u64 = 8192;
/// The most runs that are followed for one prompt. The rest of the prompt counts as uncached.
const MAX_PATH_RUNS: usize = 128;

/// One worker's handle on a pool's prefix index.
#[derive(Debug)]
pub(crate) struct Index {
    /// Every shard's key starts with this.
    stem: String,
}

/// A prompt's path through the tree, with the shards as they were read.
#[derive(Debug, Default)]
pub(crate) struct Path {
    steps: Vec<Step>,
    /// The shard in which a run for the unmatched rest would go.
    frontier: Option<Entry>,
}

#[derive(Debug)]
struct Step {
    /// The prompt's blocks that this run matches.
    blocks: std::ops::Range<usize>,
    /// The offset of the first of those blocks, in tokens.
    start: u32,
    shard: Entry,
    /// The run's offset in `shard`.
    offset: usize,
}

impl Step {
    fn run(&self) -> Run<'_> {
        Run::at(&self.shard.bytes, self.offset)
    }

    /// The parts of this run that `slot`'s replica still has cached, shortest first.
    fn cached_ranges(
        &self,
        request: &Request,
        slot: Slot,
        watermark: Stamp,
    ) -> impl Iterator<Item = CachedRange> {
        let [_, own, _] = self.run().holders_around(slot);
        own.iter().filter_map(move |&Holder { stamp, reach, .. }| {
            // Stamps fall by one a token, so this many tokens are still above the watermark.
            let surviving = stamp.checked_sub(watermark).filter(|tokens| *tokens > 0)?;
            let sent =
                request.tokens_in(self.blocks.end.min(self.blocks.start + usize::from(reach)));
            let end = u64::from(sent).min(surviving.saturating_add(self.start.into())) as u32;
            Some(CachedRange {
                start: self.start,
                end,
                stamp,
            })
        })
    }
}

/// A range of the prompt's tokens that one replica has cached.
struct CachedRange {
    start: u32,
    end: u32,
    /// The stamp of the token at `start`.
    stamp: Stamp,
}

impl Index {
    pub fn new(pool: &str) -> Self {
        Self {
            stem: store::key(pool, "runs/"),
        }
    }

    pub fn look_up(&self, store: &dyn Store, request: &Request) -> Path {
        let mut path = Path::default();
        let mut start = 0;
        while let Some(rest @ [first, ..]) = request.prompt.blocks.get(start..)
            && path.steps.len() < MAX_PATH_RUNS
        {
            let shard = store.get(&self.shard_key(first.hash));
            let (matched, offset) = Run::find(&shard.bytes, first.hash)
                .map_or((0, 0), |(run, offset)| (run.matching(rest), offset));
            if matched == 0 {
                path.frontier = Some(shard);
                break;
            }
            path.steps.push(Step {
                blocks: start..start + matched,
                start: request.tokens_in(start),
                shard,
                offset,
            });
            start += matched;
        }
        path
    }

    /// Records that `slot`'s replica has the prompt cached, with `stamp` on its first token.
    pub fn record(
        &self,
        store: &dyn Store,
        request: &Request,
        path: Path,
        (slot, stamp): (Slot, Stamp),
        watermark: impl Fn(Slot) -> Stamp,
    ) {
        let known_runs = path.steps.len();
        let known_blocks = path.blocks();
        let frontier = path.frontier.map(|shard| (known_blocks, shard));
        let mut already_read = path
            .steps
            .into_iter()
            .map(|step| (step.blocks.start, step.shard))
            .chain(frontier);
        let mut start = 0;
        for depth in 1..=MAX_PATH_RUNS {
            let Some(blocks @ [first, ..]) = request.prompt.blocks.get(start..) else {
                return;
            };
            let key = self.shard_key(first.hash);
            let shard = match already_read.next() {
                Some((read_for, shard)) if read_for == start => shard,
                _ => store.get(&key),
            };
            let stamp = stamp.saturating_sub(request.tokens_in(start).into());
            let insertion = Insertion {
                blocks,
                slot,
                stamp,
                may_grow: depth >= known_runs,
            };
            start += store::update_from(store, &key, shard, |bytes| {
                insertion.apply(bytes, &watermark)
            });
        }
    }

    /// Undoes [`Self::record`] beyond the first `held` tokens. If a `stamp` is given, entries that
    /// a later request has recorded again are kept.
    pub fn retract(
        &self,
        store: &dyn Store,
        request: &Request,
        (slot, held): (Slot, u32),
        stamp: Option<Stamp>,
    ) {
        for step in self.look_up(store, request).steps {
            let ends = step.blocks.start + 1..=step.blocks.end;
            let kept = ends
                .take_while(|end| request.tokens_in(*end) <= held)
                .count();
            let first = request.prompt.blocks.get(step.blocks.start);
            let Some(first) = first.filter(|_| kept < step.blocks.len()) else {
                continue;
            };
            let stamp = stamp.map(|stamp| stamp.saturating_sub(step.start.into()));
            // A holder that reaches further was recorded for a longer prompt.
            let is_taken_back = |holder: Holder| {
                usize::from(holder.reach) <= step.blocks.len()
                    && stamp.is_none_or(|stamp| stamp == { holder.stamp })
            };
            store::update_from(store, &self.shard_key(first.hash), step.shard, |bytes| {
                let kept = (slot, kept as u16);
                (shard::shorten(bytes, first.hash, kept, is_taken_back), ())
            });
        }
    }

    fn shard_key(&self, hash: u64) -> String {
        let shard = hash % SHARDS;
        let mut key = String::with_capacity(self.stem.len() + 4);
        key.push_str(&self.stem);
        // `format!` would cost as much as the read that follows.
        key.extend(
            [12, 8, 4, 0]
                .into_iter()
                .filter_map(|shift| char::from_digit((shard >> shift) as u32 & 15, 16)),
        );
        key
    }
}

impl Path {
    /// How many of the prompt's blocks the index knows, whether or not a replica still holds them.
    pub fn blocks(&self) -> usize {
        self.steps.last().map_or(0, |step| step.blocks.end)
    }

    /// The depths, in blocks, at which the prompt leaves a run.
    pub fn junctions(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().map(|step| step.blocks.end)
    }

    /// The leading tokens that `slot`'s replica holds above `watermark`.
    pub fn held(&self, request: &Request, slot: Slot, watermark: Stamp) -> u32 {
        let mut held = 0;
        for step in &self.steps {
            // An engine can use a block only if it has all that come before.
            if held < step.start {
                break;
            }
            held = step
                .cached_ranges(request, slot, watermark)
                .fold(held, |held, range| held.max(range.end));
        }
        held
    }

    /// The replicas that may hold more than `beyond` tokens, longest match first. A replica may
    /// appear more than once. Equal matches are ordered starting from the slot `first`.
    pub fn holders(
        &self,
        request: &Request,
        beyond: u32,
        first: Slot,
    ) -> impl Iterator<Item = Slot> {
        let deep = self
            .steps
            .iter()
            .rev()
            .take_while(move |step| request.tokens_in(step.blocks.end) > beyond);
        deep.flat_map(move |step| {
            let [before, own, after] = step.run().holders_around(first);
            let in_turn = [own, after, before].into_iter().flatten();
            let is_whole = |holder: &&Holder| usize::from(holder.reach) >= step.blocks.len();
            let partial = in_turn.clone().filter(move |holder| !is_whole(holder));
            in_turn
                .filter(is_whole)
                .chain(partial)
                .map(|holder| holder.slot)
        })
    }

    /// The tokens in `slot`'s cache that this prompt would use again.
    pub fn reuse(&self, request: &Request, slot: Slot, watermark: Stamp) -> Vec<Reuse> {
        let mut covered = 0;
        let mut reused = Vec::new();
        for range in self
            .steps
            .iter()
            .flat_map(|step| step.cached_ranges(request, slot, watermark))
        {
            let start = range.start.max(covered);
            if start < range.end {
                let stamp = range.stamp - u64::from(start - range.start);
                reused.push(Reuse {
                    stamp,
                    tokens: range.end - start,
                });
                covered = range.end;
            }
        }
        reused
    }
}
