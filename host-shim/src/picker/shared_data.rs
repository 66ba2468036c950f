//! What the workers of all threads share: a key-value store and their queues, as in Envoy.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use tokio::sync::Notify;
use warmpath_core::shared::store::{Conflict, Entries, Entry, Store};

use crate::system::lock;

/// Its clones share their contents.
#[derive(Clone, Default)]
pub struct SharedData {
    entries: Arc<Mutex<Entries>>,
    queues: Arc<Mutex<Queues>>,
}

#[derive(Default)]
struct Queues {
    last_id: u32,
    open: HashMap<u32, (VecDeque<Vec<u8>>, Arc<Notify>)>,
}

impl SharedData {
    /// `reader` is notified of each message.
    pub fn open_queue(&self, reader: Arc<Notify>) -> u32 {
        let mut queues = lock(&self.queues);
        queues.last_id += 1;
        let id = queues.last_id;
        queues.open.insert(id, (VecDeque::new(), reader));
        id
    }

    pub fn close_queue(&self, queue: u32) {
        lock(&self.queues).open.remove(&queue);
    }

    pub fn enqueue(&self, queue: u32, message: &[u8]) {
        if let Some((messages, reader)) = lock(&self.queues).open.get_mut(&queue) {
            messages.push_back(message.into());
            reader.notify_one();
        }
    }

    pub fn dequeue(&self, queue: u32) -> Option<Vec<u8>> {
        let mut queues = lock(&self.queues);
        let (messages, reader) = queues.open.get_mut(&queue)?;
        // A worker takes only so many in one event.
        if messages.len() > 1 {
            reader.notify_one();
        }
        messages.pop_front()
    }
}

impl Store for SharedData {
    fn get(&self, key: &str) -> Entry {
        lock(&self.entries).get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        lock(&self.entries).swap(key, bytes, seen)
    }
}
