//! The hash functions for prompts.
//!
//! They give the same results on every target, since the filter and the shim compare them. They are
//! not keyed: a forged collision can only send a request to a replica with a colder cache.

use xxhash_rust::xxh3::xxh3_64;
use xxhash_rust::xxh64::xxh64;

/// Hashes a run of bytes.
#[inline]
pub fn bytes(bytes: &[u8]) -> u64 {
    // XXH3 is the quicker on keys and roles. On longer input it needs 128-bit products, which wasm
    // has to emulate.
    match bytes.len() {
        ..=16 => xxh3_64(bytes),
        _ => xxh64(bytes, 0),
    }
}

/// Hashes `next` onto what came before. Order matters, and every bit in affects every bit out.
#[inline]
pub fn chain(before: u64, next: u64) -> u64 {
    // SplitMix64's increment and finaliser.
    const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut hash = before.wrapping_add(1).wrapping_mul(GAMMA) ^ next;
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}

/// The hash and the length of a value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Digest {
    pub hash: u64,
    /// Bytes of keys, strings and literals, without punctuation.
    pub bytes: u32,
}

impl Digest {
    #[inline]
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self {
            hash: self::bytes(bytes),
            bytes: u32::try_from(bytes.len()).unwrap_or(u32::MAX),
        }
    }

    /// Whether the value has nothing for a model to read.
    pub fn is_blank(self) -> bool {
        self.bytes == 0
    }

    /// The digest of this value followed by `next`.
    pub fn then(self, next: Self) -> Self {
        Self {
            hash: chain(self.hash, next.hash),
            bytes: self.bytes.saturating_add(next.bytes),
        }
    }

    /// The digest of this value marked with `tag`, which adds no length.
    pub fn under(self, tag: u64) -> Self {
        Self {
            hash: chain(tag, self.hash),
            ..self
        }
    }

    /// Adds a member to a set, whose order does not matter.
    pub fn include(&mut self, member: Self) {
        self.hash = self.hash.wrapping_add(member.hash);
        self.bytes = self.bytes.saturating_add(member.bytes);
    }
}
