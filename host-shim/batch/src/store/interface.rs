//! What every store does.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

/// How long the work of a dead proxy waits for another to take it over.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);
/// What a record counts for in a store's size, so that its limit also bounds their number.
pub(super) const RECORD_BYTES: u64 = 4096;

/// The result of a call to a store.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call to a store failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The disk or the server has no room.
    #[error("the batch store is full")]
    Full,
    /// The call may succeed later. It may also have taken effect.
    #[error("the batch store failed: {0}")]
    Unavailable(String),
    /// The store does not hold what it should.
    #[error("the batch store cannot be used: {0}")]
    Invalid(String),
    /// Another proxy may be running the job.
    #[error("this proxy's lease on a batch job has expired")]
    LeaseLost,
}

/// A set of named values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collection {
    /// The record that gives the store's format.
    Meta,
    /// The records of files.
    Files,
    /// The records of batches.
    Batches,
    /// The records of batches that have yet to end.
    Jobs,
    /// The bytes of files. They are read and written in parts.
    Contents,
}

impl Collection {
    pub(super) const ALL: [Self; 5] = [
        Self::Meta,
        Self::Files,
        Self::Batches,
        Self::Jobs,
        Self::Contents,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Meta => "meta",
            Self::Files => "files",
            Self::Batches => "batches",
            Self::Jobs => "jobs",
            Self::Contents => "contents",
        }
    }
}

/// The right to run a job, which one run of it has at a time.
#[derive(Clone, Debug)]
pub struct Lease {
    /// The job's name.
    pub job: String,
    /// Differs for each run.
    pub token: String,
}

/// A change is durable once its call has returned. Each name must be a valid file name.
#[async_trait]
pub trait Store: Send + Sync {
    /// Reads a record.
    async fn get(&self, collection: Collection, name: &str) -> Result<Option<Bytes>>;

    /// Writes a record in one step, if its value is `old`. Returns whether it did.
    async fn replace(
        &self,
        collection: Collection,
        name: &str,
        old: Option<Bytes>,
        new: Bytes,
    ) -> Result<bool>;

    /// Removes a record or a content, if it exists. This works on a full store.
    async fn remove(&self, collection: Collection, name: &str) -> Result<()>;

    /// The names that start with `prefix`, in order.
    async fn list(&self, collection: Collection, prefix: &str) -> Result<Vec<String>>;

    /// Reads `length` bytes of a content, or as many as there are.
    async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Bytes>;

    /// Continues a content after its first `offset` bytes, unless the `lease` is lost. A failed
    /// call may have written a part, and can be repeated.
    async fn append(
        &self,
        name: &str,
        offset: u64,
        bytes: Bytes,
        lease: Option<&Lease>,
    ) -> Result<()>;

    /// How many more bytes uploads may add.
    async fn room(&self) -> Result<u64>;

    /// Takes a lease for [`LEASE_DURATION`]. Returns false if another run has it.
    async fn take_lease(&self, lease: &Lease) -> Result<bool>;

    /// Extends a lease, unless it is lost.
    async fn renew_lease(&self, lease: &Lease) -> Result<()>;
}
