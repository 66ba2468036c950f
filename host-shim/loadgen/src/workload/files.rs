//! Reads trace files, as editors and exporters save them.

use std::fs::{self, File};
use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use super::conversation::Conversations;
use super::request::{MAX_REQUESTS, Workload};
use super::{agent_trace, link, trace};
use crate::error::Error;

const MAX_FILE_MIB: u64 = 512;

impl Workload {
    /// Reads a Mooncake-format trace whose ids each stand for `block_size` tokens.
    ///
    /// The earliest request arrives at time zero. Each prompt is one user message.
    pub fn read_trace(path: &Path, block_size: NonZeroU32) -> Result<Self, Error> {
        let needs_users = || Error::trace(path, "conversations are replayed only with --users");
        if path.is_dir() {
            return Err(needs_users());
        }
        let text = read_text(path)?;
        if is_conversation(&text) {
            return Err(needs_users());
        }
        let requests = trace::parse(path, &text, block_size, false)?.into_iter();
        Ok(Self::new(requests.map(|traced| traced.request).collect()))
    }
}

impl Conversations {
    /// Reads a conversation in the format of kv-cache-tester, or a directory's `.json` files. From a
    /// Mooncake-format trace, whose ids each stand for `block_size` tokens, finds the conversations.
    pub fn read(path: &Path, block_size: NonZeroU32) -> Result<Self, Error> {
        let files = match path.is_dir() {
            true => json_files(path).map_err(|error| Error::trace(path, error))?,
            false => vec![path.to_owned()],
        };
        let (mut conversations, mut requests) = (Vec::new(), 0);
        for file in &files {
            let text = read_text(file)?;
            if file == path && !is_conversation(&text) {
                let requests = trace::parse(path, &text, block_size, true)?;
                return Ok(Self(link::conversations(&requests, block_size).into()));
            }
            let conversation = agent_trace::parse(&text);
            let conversation = conversation.map_err(|cause| Error::trace(file, cause))?;
            requests += conversation.turns.len();
            if requests > MAX_REQUESTS {
                let cause = format!("more than {MAX_REQUESTS} requests; split the trace");
                return Err(Error::trace(path, cause));
            }
            conversations.push(conversation);
        }
        match (files.len(), requests) {
            (0, _) => Err(Error::trace(path, "the directory holds no .json file")),
            (_, 0) => Err(Error::trace(path, "the trace holds no requests")),
            _ => Ok(Self(conversations.into())),
        }
    }
}

/// Whether the text is in kv-cache-tester's format rather than Mooncake's.
fn is_conversation(text: &str) -> bool {
    text.contains("\"requests\"") && !text.contains("\"input_length\"")
}

/// In order of name, without the hidden files that archivers leave.
fn json_files(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".json") && !name.starts_with('.') {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

fn read_text(path: &Path) -> Result<String, Error> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::trace(path, error))?;
    if bytes.len() as u64 > limit {
        let cause = format!("larger than {MAX_FILE_MIB} MiB; split the trace");
        return Err(Error::trace(path, cause));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units = char::decode_utf16(bytes.as_chunks().0.iter().map(|&pair| unit(pair)));
        units
            .map(|char| char.unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect()
    };
    let packed = |tool| Error::trace(path, format!("compressed with {tool}; unpack it first"));
    // Only ASCII matters in a trace, so stray bytes in keys that we ignore do no harm.
    Ok(match bytes[..] {
        [0x1f, 0x8b, ..] => return Err(packed("gzip")),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => return Err(packed("xz")),
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    })
}
