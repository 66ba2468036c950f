//! One value of the prefix index: a few runs, the least recently written first.
//!
//! ```text
//! run:    key u64 | holders u16 | blocks u16 | holder… | fingerprint u32…
//! holder: stamp u64 | slot u16 | reach u16
//! ```

use bytemuck::{Pod, Zeroable};

use crate::model::{Block, Slot};
use crate::shared::eviction::Stamp;

/// Beyond this size a shard drops its oldest runs, even if replicas still hold them.
const MAX_SHARD_BYTES: usize = 32 << 10;
/// Longer prompts take several runs, which keeps shards small.
pub(super) const MAX_RUN_BLOCKS: usize = 512;
/// How many different depths of one run are remembered for one replica.
const MAX_DEPTHS: usize = 4;

/// A write checks this many of a run's other holders for eviction.
const REVIEWED_HOLDERS: usize = 32;

type Fingerprint = [u8; 4];

fn fingerprint(block: &Block) -> Fingerprint {
    ((block.hash >> 32) as u32).to_le_bytes()
}

/// A replica was sent the first `reach` blocks of a run, and the first of them got `stamp`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Holder {
    pub stamp: Stamp,
    pub slot: Slot,
    pub reach: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Header {
    key: u64,
    /// Sorted by slot. One replica's entries are sorted by rising reach, and so by falling stamp.
    holders: u16,
    blocks: u16,
}

/// Consecutive blocks, found by the hash of the first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Run<'a> {
    key: u64,
    /// In order of slot. One replica's stand in order of rising reach, and so of falling stamp.
    pub holders: &'a [Holder],
    fingerprints: &'a [Fingerprint],
    encoded: &'a [u8],
}

impl<'a> Run<'a> {
    /// The run, and where in the shard it starts.
    pub fn find(shard: &'a [u8], key: u64) -> Option<(Self, usize)> {
        let mut offset = 0;
        let run = runs(shard).find(|run| {
            offset += run.encoded.len();
            run.key == key
        })?;
        Some((run, offset - run.encoded.len()))
    }

    pub fn at(shard: &'a [u8], offset: usize) -> Self {
        runs(shard.get(offset..).unwrap_or_default())
            .next()
            .unwrap_or_default()
    }

    /// The holders before `slot`, those of `slot`, and those after it.
    pub fn holders_around(&self, slot: Slot) -> [&'a [Holder]; 3] {
        let (before, rest) = self
            .holders
            .split_at(self.holders.partition_point(|holder| holder.slot < slot));
        let (own, after) =
            rest.split_at(rest.iter().take_while(|holder| holder.slot == slot).count());
        [before, own, after]
    }

    /// How many of `blocks` this run starts with.
    pub fn matching(&self, blocks: &[Block]) -> usize {
        self.fingerprints
            .iter()
            .zip(blocks)
            .take_while(|(stored, block)| **stored == fingerprint(block))
            .count()
    }

    /// Whether a prompt that matches `matched` blocks can be added to the end.
    pub fn can_grow_from(&self, matched: usize) -> bool {
        matched == self.fingerprints.len() && matched < MAX_RUN_BLOCKS
    }

    fn split_first(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (header, rest) = bytes.split_at_checked(size_of::<Header>())?;
        let header: &Header = bytemuck::try_from_bytes(header).ok()?;
        let (holders, rest) =
            rest.split_at_checked(usize::from(header.holders) * size_of::<Holder>())?;
        let (fingerprints, rest) =
            rest.split_at_checked(usize::from(header.blocks) * size_of::<Fingerprint>())?;
        let run = Self {
            key: header.key,
            holders: bytemuck::try_cast_slice(holders).ok()?,
            fingerprints: fingerprints.as_chunks().0,
            encoded: bytes.get(..bytes.len() - rest.len())?,
        };
        Some((run, rest))
    }
}

fn runs(mut shard: &[u8]) -> impl Iterator<Item = Run<'_>> {
    std::iter::from_fn(move || {
        let (run, rest) = Run::split_first(shard)?;
        shard = rest;
        Some(run)
    })
}

/// A copy of the shard in which `slot`'s entries in the run of `key` reach at most `kept` blocks.
/// Only entries for which `is_taken_back` holds are changed.
pub(super) fn shorten(
    shard: &[u8],
    key: u64,
    (slot, kept): (Slot, u16),
    is_taken_back: impl Fn(Holder) -> bool,
) -> Vec<u8> {
    let mut bytes = shard.to_vec();
    if let Some((run, offset)) = Run::find(shard, key) {
        let [before, own, _] = run.holders_around(slot);
        let start = offset + size_of::<Header>() + size_of_val(before);
        let stored = bytes.get_mut(start..start + size_of_val(own));
        for holder in bytemuck::cast_slice_mut::<u8, Holder>(stored.unwrap_or_default()) {
            if holder.reach > kept && is_taken_back(*holder) {
                holder.reach = kept;
                // The next write drops an entry whose stamp is zero.
                holder.stamp = if kept == 0 { 0 } else { holder.stamp };
            }
        }
    }
    bytes
}

/// Records that a replica has cached these blocks.
pub(super) struct Insertion<'a> {
    /// From the run's first block to the prompt's last.
    pub blocks: &'a [Block],
    pub slot: Slot,
    pub stamp: Stamp,
    /// False if another run continues the prompt. Growing this run would hide that one.
    pub may_grow: bool,
}

impl Insertion<'_> {
    /// Returns the new shard, without evicted entries, and how many of the blocks its run covers.
    pub fn apply(&self, shard: &[u8], watermark: &impl Fn(Slot) -> Stamp) -> (Vec<u8>, usize) {
        let key = self.blocks.first().map_or(0, |block| block.hash);
        let is_live = |holder: &Holder| holder.stamp > watermark(holder.slot);
        let mut bytes =
            Vec::with_capacity(shard.len() + 64 + 4 * self.blocks.len().min(MAX_RUN_BLOCKS));
        let mut run = Run::default();
        let mut unread = shard.len();
        for stored in runs(shard) {
            if stored.key == key {
                run = stored;
            } else if unread <= MAX_SHARD_BYTES && stored.holders.iter().any(is_live) {
                bytes.extend_from_slice(stored.encoded);
            }
            unread -= stored.encoded.len();
        }

        let matched = run.matching(self.blocks);
        let grows = run.can_grow_from(matched) && (self.may_grow || matched == 0);
        let reach = if grows {
            self.blocks.len().min(MAX_RUN_BLOCKS)
        } else {
            matched
        };
        // Most holders are copied without being checked, to keep a widely held prefix cheap.
        let [before, own, after] = run.holders_around(self.slot);
        let (head, before) = before.split_at(before.len().saturating_sub(REVIEWED_HOLDERS / 2));
        let (after, tail) = after.split_at(after.len().min(REVIEWED_HOLDERS / 2));
        let mut reviewed = Vec::with_capacity(before.len() + own.len() + after.len() + 1);
        reviewed.extend(before.iter().copied().filter(is_live));
        self.renew(
            own.iter().copied().filter(is_live),
            reach as u16,
            &mut reviewed,
        );
        reviewed.extend(after.iter().copied().filter(is_live));
        // A tail that no replica holds any more is cut off.
        let unread_reach = if head.is_empty() && tail.is_empty() {
            0
        } else {
            run.fingerprints.len() as u16
        };
        let blocks = reviewed
            .iter()
            .map(|holder| holder.reach)
            .fold(unread_reach, u16::max);

        let holders = (head.len() + reviewed.len() + tail.len()) as u16;
        bytes.extend_from_slice(bytemuck::bytes_of(&Header {
            key,
            holders,
            blocks,
        }));
        for holders in [head, &reviewed, tail] {
            bytes.extend_from_slice(bytemuck::cast_slice(holders));
        }
        bytes.extend_from_slice(
            run.fingerprints
                .get(..blocks.into())
                .unwrap_or(run.fingerprints)
                .as_flattened(),
        );
        bytes.extend(
            self.blocks
                .get(matched..reach)
                .unwrap_or_default()
                .iter()
                .flat_map(fingerprint),
        );
        (bytes, reach)
    }

    /// The new entry replaces this replica's shorter ones. Its longer ones keep their older stamps.
    fn renew(
        &self,
        own: impl Iterator<Item = Holder> + Clone,
        reach: u16,
        holders: &mut Vec<Holder>,
    ) {
        holders.push(Holder {
            stamp: self.stamp,
            slot: self.slot,
            reach,
        });
        let longer = own.filter(|holder| holder.reach > reach);
        let excess = longer.clone().count().saturating_sub(MAX_DEPTHS - 1);
        holders.extend(longer.skip(excess));
    }
}
