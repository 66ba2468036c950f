//! What batch jobs need from the process that runs them.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use warmpath_core::{Headers, Time};

/// The shim, or a test.
#[async_trait]
pub trait Host: Send + Sync {
    /// The time since the Unix epoch.
    fn now(&self) -> Time;

    /// How many replicas the proxy has.
    fn replicas(&self) -> usize;

    /// Those of a request's headers that name its tenant, and the [name](warmpath_core::model::TENANT_NAME)
    /// of its entry in `tenants`.
    fn tenant(&self, headers: Headers<'_>) -> Result<BTreeMap<String, String>, TenantError>;

    /// Shows the operator how far a running job has come, or with `None` that it no longer runs here.
    fn set_progress(&self, id: &str, progress: Option<Progress>);

    /// Sends a request through the proxy. Its URI is a path. A reply's body is cut off once it is
    /// longer than `limit`.
    async fn send(
        &self,
        request: Request<Bytes>,
        limit: usize,
    ) -> Result<Response<Bytes>, SendError>;

    /// A hash of `input` under the secret key.
    fn keyed_hash(&self, input: &[u8]) -> [u8; 16];

    /// Encrypts `bytes` with the secret key, for the record named `name`.
    fn encrypt(&self, name: &str, bytes: Vec<u8>) -> Vec<u8>;

    /// `None` for what was encrypted with another key or for another record.
    fn decrypt(&self, name: &str, bytes: Vec<u8>) -> Option<Vec<u8>>;

    /// Tells the operator why jobs cannot go on, or with `None` that they can.
    fn set_problem(&self, problem: Option<String>);
}

/// Why a request has no tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TenantError {
    /// The configuration is not known yet.
    NotConfigured,
    /// The configuration has `tenants`, and the request is none of theirs.
    Unknown,
}

/// How far a job has come.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "they are those of OpenAI's batch object")]
pub struct Progress {
    pub model: Option<String>,
    pub total: usize,
    pub completed: usize,
    pub failed: usize,
    pub expires_at: u64,
}

/// Why a request got no reply.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The request was not sent.
    #[error("the proxy cannot be reached: {0}")]
    Unreachable(String),
    /// An engine may have started on the request.
    #[error("the connection broke before the reply had ended")]
    Broken,
}

/// The key that signs each line's mark.
pub fn mark_key(host: &dyn Host) -> [u8; 16] {
    host.keyed_hash(b"mark")
}

/// The time in the unit of OpenAI's API.
pub fn unix_seconds(host: &dyn Host) -> u64 {
    host.now().since(Time::default()).as_secs()
}

/// Sixteen hexadecimal digits that nobody can guess.
pub fn random_token() -> String {
    let number = getrandom::u64().expect("the system has a source of randomness");
    format!("{number:016x}")
}
