//! The state at one moment, as `/state` shows it and `/metrics` exports it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::Serialize;
use warmpath_core::link::Traffic;

use super::pool::Pool;
use super::replica::{Contact, Replica};
use super::state::State;

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub ready: bool,
    /// Filter instances that are attached.
    pub filters: usize,
    /// Requests that the filters hold.
    pub waiting: u64,
    pub pools: Vec<PoolSnapshot>,
    #[serde(skip)]
    pub refusals: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize)]
pub struct PoolSnapshot {
    pub name: String,
    policy: &'static str,
    models: Vec<String>,
    bytes_per_token: BTreeMap<String, f64>,
    pub replicas: Vec<ReplicaSnapshot>,
}

#[derive(Debug, Serialize)]
pub struct ReplicaSnapshot {
    pub url: String,
    address: Option<SocketAddr>,
    pub reachable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    models: Option<Vec<String>>,
    pub cache_tokens: u64,
    pub indexed_tokens: u64,
    pub prefill_tokens_per_second: f64,
    pub load: Load,
    #[serde(skip)]
    pub traffic: Traffic,
    #[serde(skip)]
    pub restarts: u64,
}

/// All zero on an idle replica.
#[derive(Debug, Serialize)]
pub struct Load {
    pub requests: u64,
    pub prefill_tokens: u64,
    pub pinned_tokens: u64,
    pub foreign_requests: u64,
}

impl Snapshot {
    pub fn of(state: &State, ready: bool) -> Self {
        let pools = state.pools.iter().map(|(name, pool)| PoolSnapshot {
            name: name.clone(),
            policy: pool.config.policy.as_str(),
            models: pool.models.iter().cloned().collect(),
            bytes_per_token: pool.bytes_per_token.clone(),
            replicas: pool
                .replicas
                .values()
                .map(|replica| ReplicaSnapshot::of(pool, replica))
                .collect(),
        });
        Self {
            ready,
            filters: state.filters.len(),
            waiting: state
                .filters
                .values()
                .map(|filter| u64::from(filter.waiting))
                .sum(),
            pools: pools.collect(),
            refusals: state.refusals.clone(),
        }
    }
}

impl ReplicaSnapshot {
    fn of(pool: &Pool, replica: &Replica) -> Self {
        let booked = pool.mirror.load(replica.id);
        Self {
            url: replica.config.url.to_string(),
            address: replica.address,
            reachable: replica.contact == Contact::Reachable,
            problem: match &replica.contact {
                Contact::Lost { cause } => Some(cause.clone()),
                _ => None,
            },
            models: replica.models().map(<[String]>::to_vec),
            cache_tokens: replica.cache_tokens(),
            indexed_tokens: booked.indexed_tokens,
            prefill_tokens_per_second: booked.prefill_rate.round(),
            load: Load {
                requests: booked.requests,
                prefill_tokens: booked.prefill_tokens,
                pinned_tokens: booked.pinned_tokens,
                foreign_requests: replica.foreign.requests.into(),
            },
            traffic: replica.traffic,
            restarts: replica.restarts,
        }
    }
}
