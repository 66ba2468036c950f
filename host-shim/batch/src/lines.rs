//! Reads a stored content line by line, holding only one line and one chunk.

use crate::records::Name;
use crate::store::{Result, Store};

/// How much of a content is read at once.
pub const CHUNK_BYTES: usize = 256 << 10;

pub struct Lines<'a> {
    store: &'a dyn Store,
    name: &'a Name,
    max_line_bytes: usize,
    buffer: Vec<u8>,
    /// Where the next line starts, in the buffer and in the content.
    start: usize,
    offset: u64,
}

impl<'a> Lines<'a> {
    pub fn new(store: &'a dyn Store, name: &'a Name, max_line_bytes: usize) -> Self {
        Self {
            store,
            name,
            max_line_bytes,
            buffer: Vec::new(),
            start: 0,
            offset: 0,
        }
    }

    /// Where the next line starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next line, with the CR or LF that ends it. The last line may have neither. A line that
    /// is too long is cut off somewhere beyond the limit.
    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        let mut length = 0;
        loop {
            let unsearched = &self.buffer[self.start + length..];
            if let Some(end) = memchr::memchr2(b'\n', b'\r', unsearched) {
                length += end + 1;
                break;
            }
            length += unsearched.len();
            if length > self.max_line_bytes || !self.fill().await? {
                break;
            }
        }
        let line = &self.buffer[self.start..][..length];
        self.start += length;
        self.offset += length as u64;
        Ok((length > 0).then_some(line))
    }

    /// Returns false at the content's end.
    async fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let end = self.offset + self.buffer.len() as u64;
        let chunk = self
            .store
            .read(self.name.as_str(), end, CHUNK_BYTES)
            .await?;
        self.buffer.extend_from_slice(&chunk);
        Ok(!chunk.is_empty())
    }
}
