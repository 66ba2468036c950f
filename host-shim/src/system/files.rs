//! Reading a document, and noticing that it has changed. Its metadata is polled, which also follows the
//! symbolic links that Kubernetes swaps for a ConfigMap, and works on network file systems.

use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::task::block_in_place;
use warmpath_core::config::{MAX_DOCUMENT_BYTES, parse_document};

pub fn read_document(path: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(MAX_DOCUMENT_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        })
        .with_context(|| format!("cannot read {}", path.display()))?;
    parse_document(&bytes).with_context(|| path.display().to_string())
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

type Stamp = (u64, u64, i64, i64);

pub struct Watch {
    paths: Vec<PathBuf>,
    /// At the last look, and when the files were last read.
    seen: Option<Vec<Stamp>>,
    read: Option<Vec<Stamp>>,
}

impl Watch {
    /// Files that have yet to be read.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self {
            paths,
            seen: None,
            read: None,
        }
    }

    /// Files that are about to be read, so that only what happens from now is a change.
    pub fn from_now(paths: Vec<PathBuf>) -> Self {
        let mut watch = Self::new(paths);
        watch.read = watch.stamps().ok();
        watch
    }

    /// Calls `read` if the files have changed, and have been at rest since the last look and while it
    /// ran: half of a list is a valid list.
    pub fn look<T>(&mut self, read: impl FnOnce() -> T) -> Result<Option<T>> {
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
