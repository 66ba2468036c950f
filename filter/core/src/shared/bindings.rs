//! Which replica a session or a stored response belongs to, for all workers.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::model::{ReplicaId, Slot, Time};
use crate::shared::store::{self, Store};

/// The most bindings in one table.
pub(crate) const MAX_BINDINGS: u32 = 1 << 20;
const SHARD_BINDINGS: u32 = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Binding {
    key: u64,
    slot: u32,
    generation: u32,
    used: Time,
}

/// A bounded table, whose shards each drop their least recently used.
pub(crate) struct Bindings<'a> {
    pub store: &'a dyn Store,
    pub pool: &'a str,
    pub table: &'a str,
    pub lifetime: Duration,
    pub capacity: u32,
}

impl Bindings<'_> {
    pub fn get(&self, key: u64, now: Time) -> Option<ReplicaId> {
        find(
            &self.load(&self.store.get(&self.shard(key)).bytes, now),
            key,
        )
    }

    /// Binds or refreshes `key`, unless another worker has bound it elsewhere since it was `seen`.
    pub fn bind(&self, key: u64, seen: Option<ReplicaId>, replica: ReplicaId, now: Time) -> bool {
        let shard = self.shard(key);
        store::update(self.store, &shard, |bytes| {
            let mut bindings = self.load(bytes, now);
            if find(&bindings, key).is_some_and(|bound| Some(bound) != seen && bound != replica) {
                return (bytes.to_vec(), false);
            }
            bindings.retain(|binding| binding.key != key);
            bindings.push(Binding {
                key,
                slot: replica.slot.into(),
                generation: replica.generation,
                used: now,
            });
            let room = (self.capacity.min(MAX_BINDINGS) / self.shards()) as usize;
            bindings.drain(..bindings.len().saturating_sub(room));
            (bytemuck::cast_slice(&bindings).to_vec(), true)
        })
    }

    fn shards(&self) -> u32 {
        self.capacity
            .clamp(1, MAX_BINDINGS)
            .div_ceil(SHARD_BINDINGS)
    }

    fn shard(&self, key: u64) -> String {
        store::key(
            self.pool,
            format_args!("{}/{}", self.table, key % u64::from(self.shards())),
        )
    }

    fn load(&self, bytes: &[u8], now: Time) -> Vec<Binding> {
        let mut bindings: Vec<Binding> = bytemuck::pod_collect_to_vec(bytes);
        bindings.retain(|binding| now.since(binding.used) < self.lifetime);
        bindings
    }
}

fn find(bindings: &[Binding], key: u64) -> Option<ReplicaId> {
    let found = bindings.iter().find(|binding| binding.key == key)?;
    Some(ReplicaId {
        slot: found.slot as Slot,
        generation: found.generation,
    })
}
