//! Signatures for the headers that give a request rights which no client may claim.

use std::fmt::Write;

use siphasher::sip::SipHasher13;

use super::ids::{RequestId, WorkerId};

/// A number for a worker's request that is unique over all proxies, and says nothing of their traffic.
pub fn request_key(key: &[u8; 16], worker: WorkerId, request: RequestId) -> u64 {
    SipHasher13::new_with_key(key).hash(bytemuck::bytes_of(&[worker.0, request]))
}

/// Appends the signature of `text` to it.
pub(super) fn sign(mut text: String, key: &[u8; 16]) -> String {
    let signature = SipHasher13::new_with_key(key).hash(text.as_bytes());
    let _ = write!(text, "/{signature}");
    text
}

/// The text of a header's value, if it was signed with `key`.
pub(super) fn verify<'a>(value: &'a [u8], key: &[u8; 16]) -> Option<&'a str> {
    let (text, signature) = str::from_utf8(value).ok()?.rsplit_once('/')?;
    let expected = SipHasher13::new_with_key(key).hash(text.as_bytes());
    (signature.parse() == Ok(expected)).then_some(text)
}
