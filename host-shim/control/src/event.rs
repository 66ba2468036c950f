//! What drivers tell the control about a pool.

use std::collections::BTreeMap;

use warmpath_core::config::ReplicaUrl;
use warmpath_core::model::messages::{Allowance, Membership};
use warmpath_core::model::{CheckId, ReplicaId};

use crate::discovery::Update;
use crate::engine::{Observation, ProbeOutcome};
use crate::kv_events::CacheUpdate;
use crate::peer_messages::Batch;
use crate::scheduler::Turns;

/// What a driver has found out about a pool.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum PoolEvent {
    /// The pool's source has sent an update.
    Discovered(Update),
    /// The pool's `InferenceModelRewrite` resources have these rules, the one with precedence first.
    Rewrites(Vec<Rewrite>),
    /// A replica was polled.
    Polled(ReplicaId, Observation),
    /// A replica was probed.
    Probed(ReplicaId, ProbeOutcome),
    /// An operator's broadcast has reached an engine, and may have changed its models.
    Called {
        url: ReplicaUrl,
        cleared_cache: bool,
    },
    /// A gate's source has given its spare capacity, or failed for this reason.
    GateRead(CheckId, Result<f64, String>),
    /// A replica that serves this model has sent cache events.
    CacheUpdated(ReplicaId, String, CacheUpdate),
    /// A replica's cache events are no longer followed.
    CacheUnfollowed(ReplicaId),
    /// This proxy starts to talk to its peers, under a random name.
    PeersJoined { sender: u64 },
    /// An update for the peers was written.
    PeersWritten,
    /// The peers' streams were read.
    PeersRead(Batch),
    /// The peers cannot be reached for this reason, or with `None` are no longer wanted.
    PeersLost(Option<String>),
    /// A test dictates what the pool would otherwise work out.
    Scripted(Script),
}

/// One rule of an `InferenceModelRewrite`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rewrite {
    /// The names that it matches. Without any, it matches every name.
    pub models: Vec<String>,
    /// The models that serve those names, each with its weight.
    pub targets: Vec<(String, u32)>,
}

/// After the first of these, a pool publishes no membership, readings or allowances of its own.
#[derive(Debug)]
pub enum Script {
    /// For the scheduler and the filters.
    Membership(Box<Membership>),
    /// For the scheduler and the filters.
    Allowances(BTreeMap<CheckId, Allowance>),
    /// For the scheduler.
    Turns(Option<Turns>),
}
