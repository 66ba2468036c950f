//! Files, batches and jobs. The first two are stored just as the API shows them.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warmpath_core::Time;

use crate::host::{Host, random_token};
use crate::store::Collection;

/// The longest that a file is kept, and how long a batch is listed after its deadline.
pub const RETENTION_SECONDS: u64 = 30 * 24 * 3600;
/// OpenAI's only `completion_window`, and its length.
pub const COMPLETION_WINDOW: (&str, u64) = ("24h", 24 * 3600);

const MAX_ID_BYTES: usize = 64;

/// A value that is stored as JSON.
pub trait Record: Serialize + DeserializeOwned + Send + Sync {
    const COLLECTION: Collection;
}

/// What a record or a content is stored under: `OWNER.ID`. No client can name another's objects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(String);

impl Name {
    /// `None` if no object could have this id.
    pub fn parse(owner: &str, id: &str) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (id.len() <= MAX_ID_BYTES && id.bytes().all(is_plain))
            .then(|| Self(format!("{owner}.{id}")))
    }

    /// A new name. Its id starts with `kind` and the time, so ids sort by age.
    pub fn generate(owner: &str, kind: &str, now: Time) -> Self {
        let (nanos, random) = (now.as_nanos(), random_token());
        Self(format!("{owner}.{kind}{nanos:016x}{random}"))
    }

    /// The name of another object of the same owner.
    pub fn sibling(&self, id: &str) -> Self {
        Self(format!("{}.{id}", self.owner()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn owner(&self) -> &str {
        self.0.split_once('.').unwrap_or_default().0
    }

    pub fn id(&self) -> &str {
        self.0.split_once('.').unwrap_or_default().1
    }

    pub fn age(&self, now: Time) -> Duration {
        let digits = self
            .id()
            .split_once(['-', '_'])
            .and_then(|it| it.1.get(..16));
        let nanos = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        now.since(nanos.map_or(now, Time::from_nanos))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "object", rename = "file")]
pub struct File {
    pub id: String,
    pub bytes: u64,
    pub created_at: u64,
    pub expires_at: u64,
    pub filename: String,
    pub purpose: String,
    /// Deprecated, but clients require it.
    pub status: FileStatus,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileStatus {
    Processed,
}

impl File {
    pub const ID_PREFIX: &str = "file-";
}

impl Record for File {
    const COLLECTION: Collection = Collection::Files;
}

#[derive(Default, Serialize, Deserialize)]
#[serde(tag = "object", rename = "batch")]
pub struct Batch {
    pub id: String,
    pub endpoint: String,
    pub model: Option<String>,
    pub input_file_id: String,
    pub completion_window: String,
    pub status: Status,
    pub errors: Option<Errors>,
    pub output_file_id: Option<String>,
    pub error_file_id: Option<String>,
    pub created_at: u64,
    pub in_progress_at: Option<u64>,
    pub expires_at: u64,
    pub finalizing_at: Option<u64>,
    pub completed_at: Option<u64>,
    pub failed_at: Option<u64>,
    pub expired_at: Option<u64>,
    pub cancelling_at: Option<u64>,
    pub cancelled_at: Option<u64>,
    pub request_counts: RequestCounts,
    pub usage: Usage,
    pub metadata: Option<BTreeMap<String, String>>,
}

/// OpenAI's `finalizing` takes no time here, since results are written to their files as they come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Validating,
    InProgress,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

impl Batch {
    pub const ID_PREFIX: &str = "batch_";

    pub fn has_ended(&self) -> bool {
        use Status::*;
        matches!(self.status, Completed | Failed | Expired | Cancelled)
    }

    /// Moves to `status`, and notes the time.
    pub fn enter(&mut self, status: Status, now: u64) {
        self.status = status;
        let now = Some(now);
        match status {
            Status::Validating => {}
            Status::InProgress => self.in_progress_at = now,
            Status::Cancelling => self.cancelling_at = now,
            Status::Completed => (self.finalizing_at, self.completed_at) = (now, now),
            Status::Failed => self.failed_at = now,
            Status::Expired => self.expired_at = now,
            Status::Cancelled => self.cancelled_at = now,
        }
    }
}

impl Record for Batch {
    const COLLECTION: Collection = Collection::Batches;
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "object", rename = "list")]
pub struct Errors {
    pub data: Vec<InputError>,
}

/// What is wrong with an input file, or with one of its lines.
#[derive(Clone, Serialize, Deserialize)]
pub struct InputError {
    pub code: String,
    pub message: String,
    pub param: Option<String>,
    pub line: Option<u32>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RequestCounts {
    pub total: usize,
    pub completed: usize,
    pub failed: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub input_tokens_details: InputTokens,
    pub output_tokens: u64,
    pub output_tokens_details: OutputTokens,
    pub total_tokens: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct InputTokens {
    pub cached_tokens: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OutputTokens {
    pub reasoning_tokens: u64,
}

/// What it takes to run a batch. It has the batch's name, and is removed when the batch has ended.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub input_file_id: String,
    pub input_bytes: u64,
    pub output_file_id: String,
    pub error_file_id: String,
    /// How many seconds those two files are kept.
    pub output_lifetime: u64,
    /// The encrypted [`Sender`].
    pub sender: String,
}

impl Job {
    pub fn file_ids(&self) -> [&str; 3] {
        [
            &self.input_file_id,
            &self.output_file_id,
            &self.error_file_id,
        ]
    }
}

impl Record for Job {
    const COLLECTION: Collection = Collection::Jobs;
}

/// In whose name requests are sent.
#[derive(Default, Serialize, Deserialize)]
pub struct Sender {
    /// The headers to send, such as the API key.
    pub headers: BTreeMap<String, String>,
    /// The headers that quotas and fair shares go by.
    pub tenant: BTreeMap<String, String>,
}

impl Sender {
    pub fn encrypt(&self, host: &dyn Host, job: &Name) -> String {
        BASE64_STANDARD.encode(host.encrypt(job.as_str(), to_json(self)))
    }

    pub fn decrypt(host: &dyn Host, job: &Name, text: &str) -> Option<Self> {
        let bytes = host.decrypt(job.as_str(), BASE64_STANDARD.decode(text).ok()?)?;
        serde_json::from_slice(&bytes).ok()
    }
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("every map has strings as keys")
}
