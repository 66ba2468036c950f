//! A directory that fails when a test says so.

use std::future::pending;
use std::sync::Mutex;

use async_trait::async_trait;
use bytes::Bytes;
use warmpath_batch::store::{Collection, Directory, Error, Lease, Result, Store};

pub struct FaultyStore {
    pub directory: Directory,
    pub fault: Mutex<Fault>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// Each append writes half of its bytes, and no record can be written.
    Full,
    /// So many changes succeed. Then the process dies, halfway through any append.
    CrashAfter(usize),
    Crashed,
}

impl FaultyStore {
    pub fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
    }

    pub fn has_crashed(&self) -> bool {
        *self.fault.lock().unwrap() == Fault::Crashed
    }

    /// Decides whether a change happens. If it does not, only its `start` does.
    async fn before_change(&self, start: impl Future<Output = ()>) -> Result<()> {
        let fault = *self.fault.lock().unwrap();
        match fault {
            Fault::None => {}
            Fault::Full => {
                start.await;
                return Err(Error::Full);
            }
            Fault::CrashAfter(0) => {
                start.await;
                self.set(Fault::Crashed);
                pending().await
            }
            Fault::CrashAfter(changes) => self.set(Fault::CrashAfter(changes - 1)),
            Fault::Crashed => pending().await,
        }
        Ok(())
    }
}

#[async_trait]
impl Store for FaultyStore {
    async fn get(&self, collection: Collection, name: &str) -> Result<Option<Bytes>> {
        self.directory.get(collection, name).await
    }

    async fn replace(
        &self,
        collection: Collection,
        name: &str,
        old: Option<Bytes>,
        new: Bytes,
    ) -> Result<bool> {
        self.before_change(async {}).await?;
        self.directory.replace(collection, name, old, new).await
    }

    async fn remove(&self, collection: Collection, name: &str) -> Result<()> {
        // A full disk still lets a file be removed.
        let _ = self.before_change(async {}).await;
        self.directory.remove(collection, name).await
    }

    async fn list(&self, collection: Collection, prefix: &str) -> Result<Vec<String>> {
        self.directory.list(collection, prefix).await
    }

    async fn read(&self, name: &str, offset: u64, length: usize) -> Result<Bytes> {
        self.directory.read(name, offset, length).await
    }

    async fn append(
        &self,
        name: &str,
        offset: u64,
        bytes: Bytes,
        lease: Option<&Lease>,
    ) -> Result<()> {
        let half = self
            .directory
            .append(name, offset, bytes.slice(..bytes.len() / 2), lease);
        self.before_change(async { half.await.unwrap() }).await?;
        self.directory.append(name, offset, bytes, lease).await
    }

    async fn room(&self) -> Result<u64> {
        self.directory.room().await
    }

    async fn take_lease(&self, lease: &Lease) -> Result<bool> {
        self.directory.take_lease(lease).await
    }

    async fn renew_lease(&self, lease: &Lease) -> Result<()> {
        self.directory.renew_lease(lease).await
    }
}
