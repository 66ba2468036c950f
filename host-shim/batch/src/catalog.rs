//! The records in a store: reading and changing them, and removing what has expired.
//!
//! A content is kept for as long as a file's record or a job refers to it.

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OnceCell};
use warmpath_core::Time;

use crate::host::{Host, unix_seconds};
use crate::records::{Batch, File, Job, Name, RETENTION_SECONDS, Record, to_json};
use crate::store::{Collection, Error, Result, Store};

/// The version of the stored format. Raise it with any change that an older release would misread.
const FORMAT_VERSION: u32 = 1;
const FORMAT_RECORD: &str = "format";
/// An upload that takes longer is ended. Until then, its content has no record.
pub const MAX_UPLOAD_TIME: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A failure is shown for this long. One that lasts is met again sooner.
const FAILURE_LIFETIME: Duration = Duration::from_secs(20);

pub struct Catalog {
    pub store: Arc<dyn Store>,
    pub host: Arc<dyn Host>,
    /// Wakes the runner.
    pub new_job: Notify,
    format_checked: OnceCell<()>,
    last_failure: Mutex<Option<(Time, String)>>,
}

#[derive(Serialize, Deserialize)]
struct Format {
    version: u32,
    /// Identifies the secret key without revealing it.
    #[serde(default)]
    key_id: String,
}

impl Catalog {
    pub fn new(store: Arc<dyn Store>, host: Arc<dyn Host>) -> Self {
        Self {
            store,
            host,
            new_job: Notify::new(),
            format_checked: OnceCell::new(),
            last_failure: Mutex::default(),
        }
    }

    pub fn now(&self) -> u64 {
        unix_seconds(&*self.host)
    }

    /// Fails for a store that was written in another format, or under another key.
    pub async fn check_format(&self) -> Result<()> {
        let checked = self.format_checked.get_or_try_init(|| self.read_format());
        checked.await.copied()
    }

    async fn read_format(&self) -> Result<()> {
        let key_id = u128::from_be_bytes(self.host.keyed_hash(b"key id"));
        let own = Format {
            version: FORMAT_VERSION,
            key_id: format!("{key_id:032x}"),
        };
        let (store, meta) = (&self.store, Collection::Meta);
        let stored: Format = loop {
            if let Some(stored) = store.get(meta, FORMAT_RECORD).await? {
                break parse(FORMAT_RECORD, &stored)?;
            }
            let record = to_json(&own).into();
            store.replace(meta, FORMAT_RECORD, None, record).await?;
        };
        let mismatch = match stored.version {
            FORMAT_VERSION if stored.key_id == own.key_id => return Ok(()),
            FORMAT_VERSION => {
                "it was written under another key; set WARMPATH_BATCH_KEY as it was then".into()
            }
            other => {
                format!("its format has version {other}, and this release reads {FORMAT_VERSION}")
            }
        };
        Err(Error::Invalid(mismatch))
    }

    pub async fn get<R: Record>(&self, name: &Name) -> Result<Option<R>> {
        let stored = self.store.get(R::COLLECTION, name.as_str()).await?;
        stored.map(|bytes| parse(name.as_str(), &bytes)).transpose()
    }

    /// A file that has not expired.
    pub async fn file(&self, name: &Name) -> Result<Option<File>> {
        let file = self.get::<File>(name).await?;
        Ok(file.filter(|file| self.now() < file.expires_at))
    }

    /// Writes a record, unless it exists.
    pub async fn insert<R: Record>(&self, name: &Name, record: &R) -> Result<()> {
        let json = to_json(record).into();
        let inserted = self.store.replace(R::COLLECTION, name.as_str(), None, json);
        inserted.await.map(drop)
    }

    /// Changes a batch unless it has ended, and returns it. No concurrent change is lost.
    pub async fn update(&self, name: &Name, change: impl Fn(&mut Batch)) -> Result<Option<Batch>> {
        let (store, name) = (&self.store, name.as_str());
        while let Some(old) = store.get(Collection::Batches, name).await? {
            let mut batch: Batch = parse(name, &old)?;
            if !batch.has_ended() {
                change(&mut batch);
            }
            let new = to_json(&batch);
            let is_same = old == new;
            let replace = store.replace(Collection::Batches, name, Some(old), new.into());
            if is_same || replace.await? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// The names of one owner's objects, oldest first, or those of all owners.
    pub async fn names(&self, collection: Collection, owner: Option<&str>) -> Result<Vec<Name>> {
        let prefix = owner.map(|owner| format!("{owner}.")).unwrap_or_default();
        let names = self.store.list(collection, &prefix).await?;
        let parts = names.iter().filter_map(|name| name.split_once('.'));
        Ok(Vec::from_iter(
            parts.filter_map(|(owner, id)| Name::parse(owner, id)),
        ))
    }

    pub async fn remove_file(&self, name: &Name) -> Result<()> {
        self.store.remove(Collection::Files, name.as_str()).await?;
        self.remove_if_unused(name).await
    }

    /// Removes the job of a batch that has ended, and with it the sender's key.
    pub async fn remove_job(&self, name: &Name) -> Result<()> {
        if let Some(job) = self.get::<Job>(name).await? {
            self.store.remove(Collection::Jobs, name.as_str()).await?;
            for id in job.file_ids() {
                self.remove_if_unused(&name.sibling(id)).await?;
            }
        }
        Ok(())
    }

    async fn remove_if_unused(&self, content: &Name) -> Result<()> {
        let has_record = || self.store.get(Collection::Files, content.as_str());
        if has_record().await?.is_some() {
            return Ok(());
        }
        for name in self.names(Collection::Jobs, Some(content.owner())).await? {
            let job = self.get::<Job>(&name).await?;
            if job.is_some_and(|job| job.file_ids().contains(&content.id())) {
                return Ok(());
            }
        }
        // A job that has ended meanwhile has written the records of its results.
        if has_record().await?.is_some() {
            return Ok(());
        }
        self.store
            .remove(Collection::Contents, content.as_str())
            .await
    }

    /// Removes what has expired, and the contents that a crash has left without a record.
    pub async fn sweep(&self) -> Result<()> {
        for name in self.names(Collection::Files, None).await? {
            if let Ok(None) = self.file(&name).await {
                self.remove_file(&name).await?;
            }
        }
        for name in self.names(Collection::Batches, None).await? {
            if let Ok(Some(batch)) = self.get::<Batch>(&name).await
                && batch.expires_at + RETENTION_SECONDS < self.now()
            {
                self.store
                    .remove(Collection::Batches, name.as_str())
                    .await?;
            }
        }
        for name in self.names(Collection::Contents, None).await? {
            if name.age(self.host.now()) > MAX_UPLOAD_TIME {
                self.remove_if_unused(&name).await?;
            }
        }
        Ok(())
    }

    /// Repeats a call for as long as the store is full or unavailable.
    pub async fn retry<T, F>(&self, call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match call().await {
                Err(error @ (Error::Full | Error::Unavailable(_))) => self.report(error),
                result => return result,
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Notes a failure that holds jobs up.
    pub fn report(&self, failure: impl Display) {
        let mut last = self
            .last_failure
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *last = Some((
            self.host.now(),
            format!("batch jobs are held up: {failure}"),
        ));
    }

    pub fn recent_failure(&self) -> Option<String> {
        let last = self
            .last_failure
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let (at, failure) = last.clone()?;
        (self.host.now().since(at) < FAILURE_LIFETIME).then_some(failure)
    }
}

fn parse<T: for<'a> Deserialize<'a>>(name: &str, bytes: &[u8]) -> Result<T> {
    let malformed = |_| Error::Invalid(format!("the record {name} is malformed"));
    serde_json::from_slice(bytes).map_err(malformed)
}
