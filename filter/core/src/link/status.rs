//! What a worker knows of its shim, and what it has to tell the shim apart from any pool.

use std::collections::BTreeMap;

use crate::model::Time;
use crate::model::messages::AliasFallback;

#[derive(Default)]
pub(crate) struct LinkStatus {
    /// Whether a shim answers tickets. Without one, the worker serves its own waiters.
    pub is_linked: bool,
    pub heard_at: Time,
    /// Whether the shim wants every change of load at once, because a request waits.
    pub is_eager: bool,
    /// Whether the shim wants every served request, for a recording.
    pub is_recording: bool,
    /// The key with which the shim signs the lines of batch jobs.
    pub batch_key: Option<[u8; 16]>,
    pub reported_waiting: u32,
    /// Whether a membership has arrived since the last report.
    pub has_new_membership: bool,
    /// The refusals since the last report, by code.
    pub refusals: BTreeMap<String, u64>,
    pub fallbacks: Vec<AliasFallback>,
}
