//! The messages in the peers' Redis streams. Their tags are a stored format.

use std::collections::BTreeMap;

use prost::Message;
use warmpath_core::model::messages::{RoutingChoices, Traffic};

/// The `format` of an unencrypted update. Adding a field to the update needs no new format.
pub const PLAIN: &str = "1";
/// The `format` of an encrypted update. Choices are always written in it.
pub const ENCRYPTED: &str = "2";

/// The result of one read of the streams.
#[derive(Debug, Default)]
pub struct Batch {
    /// Choices come ahead of the loads that count them.
    pub updates: Vec<PeerUpdate>,
    /// The format of an entry that had to be skipped.
    pub foreign_format: Option<String>,
    /// Whether a running proxy has another key, so that its choices are skipped.
    pub has_foreign_key: bool,
    /// Whether the streams hold more than this read returned.
    pub has_more: bool,
}

/// What one proxy has done since its last update. The slots are that proxy's own.
#[derive(Clone, PartialEq, Message)]
pub struct PeerUpdate {
    /// A random name, drawn whenever a proxy joins.
    #[prost(fixed64, tag = "1")]
    pub sender: u64,
    /// The engine that each slot stands for.
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub engines: BTreeMap<u32, Engine>,
    /// Where the proxy has sent requests.
    #[prost(message, optional, tag = "3")]
    pub choices: Option<RoutingChoices>,
    /// The proxy's whole load on each replica where it has changed.
    #[prost(btree_map = "uint32, message", tag = "4")]
    pub loads: BTreeMap<u32, PeerLoad>,
    /// Whether the sender has no load but `loads`.
    #[prost(bool, tag = "5")]
    pub is_whole: bool,
    /// The prompts that engines have prefilled since the last update. With its peers' counts, a
    /// proxy can learn the bytes in a token, and how fast short requests fill each cache.
    #[prost(btree_map = "uint32, message", tag = "6")]
    pub prefilled: BTreeMap<u32, Traffic>,
    /// Identifies the key with which the sender encrypts its choices.
    #[prost(fixed64, optional, tag = "7")]
    pub key_id: Option<u64>,
}

/// Names a replica to other proxies.
#[derive(Clone, PartialEq, Message)]
pub struct Engine {
    /// Its URL, and its rank if it has one.
    #[prost(string, tag = "1")]
    pub label: String,
    /// When its process started, in Unix seconds. What went to an earlier process is in no cache.
    #[prost(double, optional, tag = "2")]
    pub started: Option<f64>,
}

/// What proxies have booked on one replica.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct PeerLoad {
    /// Requests in flight.
    #[prost(uint32, tag = "1")]
    pub requests: u32,
    /// Uncached tokens of the requests that have shown no output.
    #[prost(uint64, tag = "2")]
    pub prefill_tokens: u64,
    /// The cache that the requests pin.
    #[prost(uint64, tag = "3")]
    pub pinned_tokens: u64,
    /// The part of the load that is batch work. Set while the pool has any.
    #[prost(message, optional, tag = "4")]
    pub batch: Option<PeerBatchLoad>,
}

/// The batch work that proxies have on one replica.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct PeerBatchLoad {
    /// Requests in flight.
    #[prost(uint32, tag = "1")]
    pub requests: u32,
    /// The cache that they pin.
    #[prost(uint64, tag = "2")]
    pub pinned_tokens: u64,
    /// How many of the proxies have set the replica aside for batch work.
    #[prost(uint32, tag = "3")]
    pub dedications: u32,
    /// How many of them have batch work in the pool.
    #[prost(uint32, tag = "4")]
    pub proxies: u32,
}

impl PeerBatchLoad {
    fn plus(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            pinned_tokens: self.pinned_tokens.saturating_add(other.pinned_tokens),
            dedications: self.dedications.saturating_add(other.dedications),
            proxies: self.proxies.saturating_add(other.proxies),
        }
    }
}

impl PeerLoad {
    /// The sum of both loads.
    pub fn plus(self, other: &Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            batch: (self.batch.into_iter().chain(other.batch)).reduce(PeerBatchLoad::plus),
            prefill_tokens: self.prefill_tokens.saturating_add(other.prefill_tokens),
            pinned_tokens: self.pinned_tokens.saturating_add(other.pinned_tokens),
        }
    }
}

#[cfg(test)]
mod tests {
    use warmpath_core::model::messages::{AffinityBinding, CachedPrefix, PlacedRequest};

    use super::*;

    /// Redis may hold such bytes from any release.
    #[test]
    fn an_update_of_format_1_reads_whole() {
        let stored = [
            &b"\x09\x07\0\0\0\0\0\0\0"[..],
            b"\x12\x19\x08\x02\x12\x15\x0a\x0ahttp://a:1\x11\0\0\0\0\0\0\xf8\x3f",
            b"\x1a\x30\x0a\x1f\x0a\x1b\x08\x02\x11\x09\0\0\0\0\0\0\0\x18\x40",
            b"\x22\x08\x05\0\0\0\0\0\0\0\x2a\x02\x80\x02\x10\x30",
            b"\x12\x0d\x08\x02\x11\x06\0\0\0\0\0\0\0\x18\x01",
            b"\x22\x0a\x08\x02\x12\x06\x08\x01\x10\x30\x18\x40\x28\x01",
            b"\x32\x06\x08\x02\x12\x02\x28\x03",
        ];
        let prompt = CachedPrefix {
            slot: 2,
            stamp: 9,
            tokens: 64,
            hashes: vec![5],
            ends: vec![256],
        };
        let engine = Engine {
            label: "http://a:1".into(),
            started: Some(1.5),
        };
        let load = PeerLoad {
            requests: 1,
            prefill_tokens: 48,
            pinned_tokens: 64,
            batch: None,
        };
        let expected = PeerUpdate {
            sender: 7,
            engines: [(2, engine)].into(),
            choices: Some(RoutingChoices {
                placed: vec![PlacedRequest {
                    prompt,
                    uncached_tokens: 48,
                }],
                bindings: vec![AffinityBinding {
                    slot: 2,
                    key: 6,
                    is_response: true,
                }],
                turns: Vec::new(),
            }),
            loads: [(2, load)].into(),
            is_whole: true,
            key_id: None,
            prefilled: [(
                2,
                Traffic {
                    prefilled_prompts: 3,
                    ..Traffic::default()
                },
            )]
            .into(),
        };
        assert_eq!(PeerUpdate::decode(&*stored.concat()), Ok(expected));
    }
}
