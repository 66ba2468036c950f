//! The embedded store: a subdirectory for each collection, and a file for each value.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use bytes::Bytes;

use super::interface::{Collection, Error, Lease, RECORD_BYTES, Result, Store};

/// Uploads leave this much of the disk to the results of running jobs, or a twentieth if that is less.
const RESERVED_BYTES: u64 = 256 << 20;

/// A store that one process has to itself, so its leases never expire.
pub struct Directory(Arc<Disk>);

struct Disk {
    root: PathBuf,
    max_bytes: u64,
    used_bytes: AtomicI64,
    /// Held while a record changes.
    changing: Mutex<()>,
    /// The system unlocks it when the process ends, however it ends.
    _lock: File,
}

impl Directory {
    /// Creates the directory if need be, with access for this user alone.
    pub fn open(root: &Path, max_bytes: u64) -> io::Result<Self> {
        let mut used_bytes = 0;
        for collection in Collection::ALL {
            let path = root.join(collection.name());
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)?;
            for entry in fs::read_dir(path)? {
                used_bytes += size_of(collection, &entry?.path())?;
            }
        }
        let lock = open_private(&root.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another proxy is using it"),
            TryLockError::Error(error) => error,
        })?;
        Ok(Self(Arc::new(Disk {
            root: root.into(),
            max_bytes,
            used_bytes: used_bytes.into(),
            changing: Mutex::default(),
            _lock: lock,
        })))
    }

    /// Runs `work` on the path of a value, on a thread that may block.
    async fn with_path<T: Send + 'static>(
        &self,
        collection: Collection,
        name: &str,
        work: impl FnOnce(&Disk, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.0.root.join(collection.name()).join(name);
        let disk = self.0.clone();
        let done = tokio::task::spawn_blocking(move || work(&disk, &path)).await;
        done.unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::Full,
                ErrorKind::UnexpectedEof => Error::Invalid(format!("{name} has lost its end")),
                _ => Error::Unavailable(format!("{}: {error}", self.0.root.display())),
            })
    }
}

impl Disk {
    /// Makes a change to the file at `path` durable, and counts its size.
    fn change(
        &self,
        collection: Collection,
        path: &Path,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let before = size_of(collection, path)?;
        let changed = change();
        let growth = size_of(collection, path)? - before;
        self.used_bytes.fetch_add(growth, Ordering::Relaxed);
        changed?;
        File::open(self.root.join(collection.name()))?.sync_all()
    }
}

#[async_trait]
impl Store for Directory {
    async fn get(&self, collection: Collection, name: &str) -> Result<Option<Bytes>> {
        self.with_path(collection, name, |_, path| read_record(path))
            .await
    }

    async fn replace(
        &self,
        collection: Collection,
        name: &str,
        old: Option<Bytes>,
        new: Bytes,
    ) -> Result<bool> {
        self.with_path(collection, name, move |disk, path| {
            let _changing = disk.changing.lock().unwrap_or_else(PoisonError::into_inner);
            if read_record(path)? != old {
                return Ok(false);
            }
            let draft_path = disk.root.join("draft");
            let mut draft = open_private(&draft_path)?;
            draft.set_len(0)?;
            draft.write_all(&new)?;
            draft.sync_data()?;
            disk.change(collection, path, || fs::rename(draft_path, path))?;
            Ok(true)
        })
        .await
    }

    async fn remove(&self, collection: Collection, name: &str) -> Result<()> {
        self.with_path(collection, name, move |disk, path| {
            let _changing = disk.changing.lock().unwrap_or_else(PoisonError::into_inner);
            disk.change(collection, path, || found(fs::remove_file(path)).map(drop))
        })
        .await
    }

    async fn list(&self, collection: Collection, prefix: &str) -> Result<Vec<String>> {
        let prefix = prefix.to_owned();
        self.with_path(collection, "", move |_, path| {
            let mut names = Vec::new();
            for entry in fs::read_dir(path)? {
                let name = entry?.file_name().into_string().ok();
                names.extend(name.filter(|name| name.starts_with(&prefix)));
            }
            names.sort();
            Ok(names)
        })
        .await
    }

    async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length);
        self.with_path(Collection::Contents, name, move |_, path| {
            if let Some(mut file) = found(File::open(path))? {
                file.seek(SeekFrom::Start(offset))?;
                file.take(length as u64).read_to_end(&mut bytes)?;
            }
            Ok(bytes.into())
        })
        .await
    }

    async fn append(&self, name: &str, offset: u64, bytes: Bytes, _: Option<&Lease>) -> Result<()> {
        self.with_path(Collection::Contents, name, move |disk, path| {
            disk.change(Collection::Contents, path, || {
                let file = open_private(path)?;
                if file.metadata()?.len() < offset {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                // Drops whatever a crash or a failed call has left.
                file.set_len(offset)?;
                file.write_all_at(&bytes, offset)?;
                file.sync_data()
            })
        })
        .await
    }

    async fn room(&self) -> Result<u64> {
        self.with_path(Collection::Contents, "", |disk, path| {
            let system = rustix::fs::statvfs(path)?;
            let reserved = RESERVED_BYTES.min(system.f_blocks.saturating_mul(system.f_frsize) / 20);
            let free = system.f_bavail.saturating_mul(system.f_frsize);
            let used = disk.used_bytes.load(Ordering::Relaxed).max(0) as u64;
            let allowed = disk.max_bytes.saturating_sub(used);
            Ok(allowed.min(free.saturating_sub(reserved)))
        })
        .await
    }

    async fn take_lease(&self, _: &Lease) -> Result<bool> {
        Ok(true)
    }

    async fn renew_lease(&self, _: &Lease) -> Result<()> {
        Ok(())
    }
}

fn open_private(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(0o600);
    options.open(path)
}

fn read_record(path: &Path) -> io::Result<Option<Bytes>> {
    Ok(found(fs::read(path))?.map(Bytes::from))
}

/// What the file at `path` counts for in the store's size.
fn size_of(collection: Collection, path: &Path) -> io::Result<i64> {
    let size = found(fs::metadata(path))?.map_or(0, |file| match collection {
        Collection::Contents => file.len(),
        _ => RECORD_BYTES,
    });
    Ok(size as i64)
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
