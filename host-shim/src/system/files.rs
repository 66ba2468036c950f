//! Reads and replaces files, and notices when they change.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::UserMessageFormatter;
use tokio::task::block_in_place;
use warmpath_core::config::{MAX_DOCUMENT_BYTES, decode_text, parse_document};

/// How often the configuration files are checked for changes.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Reads at most one byte more than `limit`, so that the caller can tell a source that is too long.
pub fn read_limited(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a YAML or JSON file.
pub fn read_document(path: &Path) -> Result<Value> {
    parse_document(&read_settings(path)?).with_context(|| path.display().to_string())
}

/// Reads a YAML file that may hold several documents. Empty ones among them are left out.
pub fn read_documents(path: &Path) -> Result<Vec<Value>> {
    let text = read_text(path)?;
    let documents = parse_document(text.as_bytes())
        .map(|one| vec![one])
        .or_else(|error| {
            // The message for a single document has more hints.
            if !text.contains("\n---") && !text.contains("\r---") {
                bail!(error);
            }
            serde_saphyr::from_multiple(&text).map_err(|error| {
                let cause = error
                    .without_snippet()
                    .render_with_formatter(&UserMessageFormatter);
                anyhow!("not valid YAML: {}", cause.replace('\n', " "))
            })
        });
    documents.with_context(|| path.display().to_string())
}

/// Reads a text file, however it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    let (bytes, path) = (read_settings(path)?, path.display());
    ensure!(
        bytes.len() <= MAX_DOCUMENT_BYTES,
        "{path} is larger than the limit of 4 MiB"
    );
    decode_text(&bytes).with_context(|| path.to_string())
}

fn read_settings(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path).and_then(|file| read_limited(file, MAX_DOCUMENT_BYTES));
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file under another name and moves it to `path`, so that no reader sees a part of it.
pub fn replace(path: &Path, bytes: &[u8], permissions: Permissions) -> Result<()> {
    let write = || {
        let mut draft =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        draft.write_all(bytes)?;
        draft.as_file().set_permissions(permissions)?;
        anyhow::Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Warmpath's directory under the XDG directory in `variable`, or under `default` in the user's home.
pub fn user_directory(variable: &str, default: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).filter(|path| !path.is_empty());
    let directory = named
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(default)))
        .context("there is no home directory")?
        .join("warmpath");
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}

/// A file's inode, size and time of change.
type Stamp = (u64, u64, i64, i64);

/// Notices changes to files by polling their metadata. Unlike inotify, this follows the symbolic
/// links that Kubernetes swaps for a ConfigMap, and works on network file systems.
#[derive(Default)]
pub struct Watch {
    paths: Vec<PathBuf>,
    /// The stamps at the last poll.
    seen: Option<Vec<Stamp>>,
    /// The stamps when the files were last read.
    read: Option<Vec<Stamp>>,
}

impl Watch {
    /// Watches files that have yet to be read.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let (seen, read) = (None, None);
        Self { paths, seen, read }
    }

    /// Watches files that the caller is about to read, so that only later writes count as changes.
    pub fn from_now(paths: Vec<PathBuf>) -> Self {
        let mut watch = Self::new(paths);
        watch.read = watch.stamps().ok();
        watch
    }

    /// Returns what `read` gives if the files have changed. They must have been untouched since
    /// the last poll and during the read, because a half-written list is a valid list.
    pub fn read_if_changed<T>(&mut self, read: impl FnOnce() -> T) -> Result<Option<T>> {
        block_in_place(|| {
            let current = Some(self.stamps().inspect_err(|_| self.read = None)?);
            let is_at_rest = std::mem::replace(&mut self.seen, current.clone()) == current;
            if !is_at_rest || current == self.read {
                return Ok(None);
            }
            let content = read();
            if current != Some(self.stamps()?) {
                return Ok(None);
            }
            self.read = current;
            Ok(Some(content))
        })
    }

    fn stamps(&self) -> Result<Vec<Stamp>> {
        self.paths.iter().map(|path| stamp(path)).collect()
    }
}

fn stamp(path: &Path) -> Result<Stamp> {
    let file = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
