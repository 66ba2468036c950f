//! The ids of the objects that engines store, such as responses, batches, files and streams.
//!
//! An id in a reply is bound to the replica that sent it. A request that names the id goes there.

use memchr::memmem;
use serde::Deserialize;

use crate::model::response_key;

/// How much of a reply is searched for ids.
pub const HEAD_BYTES: usize = 4096;
/// The largest body that is searched for an id.
pub const MAX_BODY_BYTES: usize = 64 << 10;
/// The header in which a client of llama.cpp names its stream, so that it can resume it.
pub const STREAM_HEADER: &str = "x-conversation-id";
/// The query parameter that names the stream to resume.
pub const STREAM_PARAMETER: &str = "conv_id";

const MAX_IDS: usize = 8;

/// The hash of a stream's name. Clients choose those names, so the seed differs from that of ids.
pub fn stream_key(name: &[u8]) -> u64 {
    xxhash_rust::xxh64::xxh64(name, 1)
}

/// The keys of a stream. A stream named `name::model` can also be found by `name` alone.
pub fn stream_keys(name: &[u8]) -> impl Iterator<Item = u64> {
    let short = memmem::find(name, b"::").and_then(|end| name.get(..end));
    [name].into_iter().chain(short).map(stream_key)
}

/// The key of the object that a body builds on or asks about.
pub fn named_in(body: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Names {
        id: Option<String>,
        input_file_id: Option<String>,
        file_id: Option<String>,
        conversation_ids: Option<Vec<String>>,
    }
    let names: Names = serde_json::from_slice(body).ok()?;
    match names.input_file_id.or(names.file_id).or(names.id) {
        Some(id) => Some(response_key(id.as_bytes())),
        None => Some(stream_key(names.conversation_ids?.first()?.as_bytes())),
    }
}

/// Finds the ids at the start of a reply, as its chunks pass.
#[derive(Debug)]
pub struct IdReader {
    head: Vec<u8>,
    found: usize,
    takes_all: bool,
}

impl IdReader {
    /// For a reply that makes one object, whose id is its first `id`.
    pub fn first() -> Self {
        Self {
            head: Vec::new(),
            found: 0,
            takes_all: false,
        }
    }

    /// For a reply that may also name others, as a batch does in `output_file_id`.
    pub fn all() -> Self {
        Self {
            takes_all: true,
            ..Self::first()
        }
    }

    /// Takes the next chunk, and returns the ids that it completes.
    pub fn read(&mut self, chunk: &[u8]) -> Vec<&[u8]> {
        let room = HEAD_BYTES.saturating_sub(self.head.len());
        self.head.extend(chunk.iter().take(room));
        let ids = memmem::find_iter(&self.head, b"id\":").filter_map(|at| {
            let (name, value) = self.head.split_at_checked(at)?;
            if !(name.ends_with(b"\"") || (self.takes_all && name.ends_with(b"_"))) {
                return None;
            }
            let value = value.get(b"id\":".len()..)?.trim_ascii_start();
            let value = value.strip_prefix(b"\"")?;
            value.get(..memchr::memchr(b'"', value)?)
        });
        let ids = Vec::from_iter(ids.take(self.most()).skip(self.found));
        self.found += ids.len();
        ids
    }

    /// Whether later chunks can add nothing.
    pub fn is_done(&self) -> bool {
        self.found >= self.most() || self.head.len() >= HEAD_BYTES
    }

    fn most(&self) -> usize {
        if self.takes_all { MAX_IDS } else { 1 }
    }
}
