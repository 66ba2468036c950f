//! The identifiers of replicas, requests, workers and the parts of a configuration.

use bytemuck::{Pod, Zeroable};

/// A replica's index in its pool's tables. A slot is reused after its replica leaves.
pub type Slot = u16;

/// Identifies a request among the requests of one worker.
pub type RequestId = u64;

/// Identifies a gate's check on the link. Changing the check's parameters does not change its id.
pub type CheckId = u64;

/// Identifies one replica. Unlike a slot, an id is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ReplicaId {
    /// The replica's slot.
    pub slot: Slot,
    /// Distinguishes the replica from earlier and later replicas in the same slot.
    pub generation: u32,
}

/// Identifies one worker's router. Ids are unique within an Envoy process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct WorkerId(pub(crate) u64);

/// The position of a policy class in its policy file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClassId {
    /// The index of the class's profile.
    pub profile: u16,
    /// The index of the class within that profile.
    pub class: u16,
}

/// The hash that represents an adapter's name in tables and messages.
pub fn adapter_id(name: &str) -> u64 {
    xxhash_rust::xxh64::xxh64(name.as_bytes(), 0)
}

/// The hash that represents the id of a stored response, or of another object in an engine.
pub fn response_key(id: &[u8]) -> u64 {
    xxhash_rust::xxh64::xxh64(id, 0)
}
