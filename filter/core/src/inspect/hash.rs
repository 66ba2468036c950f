//! The two hash functions that everything else is built from.
//!
//! They give the same results on every target, since filter and shim compare them. They are not
//! keyed: a forged collision can only send a request to a replica with a colder cache.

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
