//! The key-value store that all of Envoy's workers share.
//!
//! Envoy's shared data copies a whole value on every access, under one lock, and offers
//! compare-and-swap but no delete. Everything built on it keeps its values small and its keys few.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use hashbrown::HashMap;

/// The prefix of every key. A new module inherits the old module's data, so change this whenever a
/// stored layout changes.
const LAYOUT: &str = "warmpath/4";

/// A value as it was read.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// Empty when the key has never been written.
    pub bytes: Vec<u8>,
    /// What [`Store::swap`] compares. `None` when the key has never been written.
    pub version: Option<u32>,
}

/// Another worker wrote the key first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict;

/// Shared data with compare-and-swap.
pub trait Store {
    /// Copies a value out.
    fn get(&self, key: &str) -> Entry;

    /// Replaces a value, if its version is still `seen`.
    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict>;
}

pub(crate) fn key(pool: &str, name: impl std::fmt::Display) -> String {
    format!("{LAYOUT}/{pool}/{name}")
}

/// Rewrites a value, reading it again after each conflict.
///
/// A conflict means that another worker made progress, so the loop is lock-free.
pub(crate) fn update<T>(
    store: &dyn Store,
    key: &str,
    rewrite: impl FnMut(&[u8]) -> (Vec<u8>, T),
) -> T {
    update_from(store, key, store.get(key), rewrite)
}

/// Like [`update`], for a value that has just been read.
pub(crate) fn update_from<T>(
    store: &dyn Store,
    key: &str,
    mut entry: Entry,
    mut rewrite: impl FnMut(&[u8]) -> (Vec<u8>, T),
) -> T {
    loop {
        let (bytes, result) = rewrite(&entry.bytes);
        if bytes == entry.bytes || store.swap(key, &bytes, entry.version).is_ok() {
            return result;
        }
        entry = store.get(key);
    }
}

/// A store that counts its conflicts.
pub(crate) struct Contended<S> {
    pub store: S,
    pub conflicts: Rc<Cell<u64>>,
}

impl<S: Store> Store for Contended<S> {
    fn get(&self, key: &str) -> Entry {
        self.store.get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        self.store
            .swap(key, bytes, seen)
            .inspect_err(|_| self.conflicts.update(|count| count + 1))
    }
}

/// The contents of a store that is kept in this process.
#[derive(Debug, Default)]
pub struct Entries(HashMap<String, Entry>);

impl Entries {
    /// As [`Store::get`].
    pub fn get(&self, key: &str) -> Entry {
        self.0.get(key).cloned().unwrap_or_default()
    }

    /// As [`Store::swap`].
    pub fn swap(&mut self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        let entry = self.0.entry_ref(key).or_default();
        if entry.version != seen {
            return Err(Conflict);
        }
        entry.bytes = bytes.to_vec();
        entry.version = Some(seen.map_or(1, |version| version.wrapping_add(1)));
        Ok(())
    }
}

/// A store for simulations and tests. Its clones share their contents, as Envoy's workers do.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore(Rc<RefCell<Entries>>);

impl MemoryStore {
    /// The total size of the values.
    pub fn bytes(&self) -> usize {
        self.0
            .borrow()
            .0
            .values()
            .map(|entry| entry.bytes.len())
            .sum()
    }
}

impl Store for MemoryStore {
    fn get(&self, key: &str) -> Entry {
        self.0.borrow().get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        self.0.borrow_mut().swap(key, bytes, seen)
    }
}
