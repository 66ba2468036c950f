//! Which replica a session or a stored response belongs to, for all workers, and which side of a
//! split a conversation is on.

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
    value: Value,
    used: Time,
}

/// What a key is bound to.
pub(crate) type Value = [u32; 2];

impl From<ReplicaId> for Value {
    fn from(replica: ReplicaId) -> Self {
        [replica.slot.into(), replica.generation]
    }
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
        let [slot, generation] = self.value(key, now)?;
        let slot = slot as Slot;
        Some(ReplicaId { slot, generation })
    }

    pub fn value(&self, key: u64, now: Time) -> Option<Value> {
        find(&self.read(key, now), key)
    }

    /// The bindings whose keys have the same lower half as `key`, for the cost of one read. The
    /// capacity must be a power of two.
    pub fn neighbours(&self, key: u64, now: Time) -> Vec<(u64, Value)> {
        let bindings = self.read(key, now).into_iter();
        let near = bindings.filter(|binding| binding.key as u32 == key as u32);
        near.map(|binding| (binding.key, binding.value)).collect()
    }

    /// Binds or refreshes `key`, unless another worker has bound it elsewhere since it was `seen`.
    pub fn bind(&self, key: u64, seen: Option<ReplicaId>, replica: ReplicaId, now: Time) -> bool {
        let (seen, new) = (seen.map(Value::from), Value::from(replica));
        let is_free = |bound: Option<Value>| [None, seen, Some(new)].contains(&bound);
        let bound = self.update(key, now, |bound| is_free(bound).then_some(new));
        bound.is_some()
    }

    /// Binds `key` to what `change` makes of its value, and returns that. `None` changes nothing.
    pub fn update(
        &self,
        key: u64,
        now: Time,
        change: impl Fn(Option<Value>) -> Option<Value>,
    ) -> Option<Value> {
        let shard = self.shard(key);
        store::update(self.store, &shard, |bytes| {
            let mut bindings = self.load(bytes, now);
            let Some(value) = change(find(&bindings, key)) else {
                return (bytes.to_vec(), None);
            };
            bindings.retain(|binding| binding.key != key);
            bindings.push(Binding {
                key,
                value,
                used: now,
            });
            let room = (self.capacity.min(MAX_BINDINGS) / self.shards()) as usize;
            bindings.drain(..bindings.len().saturating_sub(room));
            (bytemuck::cast_slice(&bindings).to_vec(), Some(value))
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

    fn read(&self, key: u64, now: Time) -> Vec<Binding> {
        self.load(&self.store.get(&self.shard(key)).bytes, now)
    }

    fn load(&self, bytes: &[u8], now: Time) -> Vec<Binding> {
        let mut bindings: Vec<Binding> = bytemuck::pod_collect_to_vec(bytes);
        bindings.retain(|binding| now.since(binding.used) < self.lifetime);
        bindings
    }
}

fn find(bindings: &[Binding], key: u64) -> Option<Value> {
    let found = bindings.iter().find(|binding| binding.key == key)?;
    Some(found.value)
}
