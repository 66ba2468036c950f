//! What the shim tells the filters about a pool.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use super::{BatchReading, CacheReading, TierCosts};
use crate::model::api::Stage;
use crate::model::ids::{ReplicaId, Slot};

/// A pool's replicas. Each is already in Envoy's cluster.
#[derive(Clone, PartialEq, Message)]
pub struct Membership {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// Increases with each change, also across restarts of the shim.
    #[prost(uint64, tag = "2")]
    pub version: u64,
    /// The replicas, in no order.
    #[prost(message, repeated, tag = "3")]
    pub members: Vec<Member>,
    /// The models that exist: declared, listed by a replica, or served by replicas that have left.
    #[prost(string, repeated, tag = "4")]
    pub models: Vec<String>,
    /// Whether the pool's source says that the deployment has failed.
    #[prost(bool, tag = "5")]
    pub is_unavailable: bool,
    /// The models that are adapters, each with its base model if that is known.
    #[prost(btree_map = "string, string", tag = "6")]
    pub adapters: BTreeMap<String, String>,
    /// Whether any replica may be sent an adapter that it does not list.
    #[prost(bool, tag = "7")]
    pub accepts_unloaded_adapters: bool,
    /// What `/v1/models` lists.
    #[prost(message, repeated, tag = "8")]
    pub catalog: Vec<ModelCard>,
    /// The live settings that override the document's, as JSON. Empty if there are none.
    #[prost(string, tag = "9")]
    pub settings: String,
    /// What a restarted shim needs to carry on. Filters store it without reading it.
    #[prost(string, tag = "10")]
    pub saved_state: String,
    /// Other names that engines accept, each with its model. No alias is also in `models`.
    #[prost(btree_map = "string, string", tag = "11")]
    pub aliases: BTreeMap<String, String>,
    /// The models that every replica has dropped. No alias matches these names.
    #[prost(string, repeated, tag = "12")]
    pub dropped_models: Vec<String>,
    /// The slots of drained or dead replicas, each with the time in nanoseconds at which its requests move.
    #[prost(btree_map = "uint32, uint64", tag = "15")]
    pub drain_deadlines: BTreeMap<u32, u64>,
    /// By base model, the most tokens in a prompt and its output, where engines list that.
    #[prost(btree_map = "string, uint32", tag = "30")]
    pub context_lengths: BTreeMap<String, u32>,
}

/// An entry of `/v1/models`.
#[derive(Clone, PartialEq, Message)]
pub struct ModelCard {
    /// The model's name.
    #[prost(string, tag = "1")]
    pub id: String,
    /// The whole entry.
    #[prost(string, tag = "2")]
    pub json: String,
}

/// How close a replica is to the proxy, counting only the preferences that the pool enables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum Nearness {
    /// Elsewhere, or unknown.
    Far = 0,
    /// In the proxy's zone.
    Zone = 1,
    /// On the proxy's node.
    Node = 2,
}

/// The server that a replica runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum Engine {
    /// Another server, or one that has not been identified yet.
    Unknown = 0,
    /// vLLM.
    Vllm = 1,
    /// SGLang.
    Sglang = 2,
    /// llama.cpp's server.
    LlamaCpp = 3,
    /// Ollama.
    Ollama = 4,
    /// TensorRT-LLM's `trtllm-serve`.
    TensorRtLlm = 5,
}

/// One replica, as the shim knows it.
#[derive(Clone, PartialEq, Message)]
pub struct Member {
    /// The replica's slot.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// Increases each time that the slot gets a new replica.
    #[prost(uint32, tag = "2")]
    pub generation: u32,
    /// Increases each time that the engine loses its cache.
    #[prost(uint32, tag = "3")]
    pub cache_epoch: u32,
    /// The URL as configured.
    #[prost(string, tag = "4")]
    pub url: String,
    /// `ip:port`, as Envoy spells it.
    #[prost(string, tag = "5")]
    pub address: String,
    /// False if the replica is a last resort: it does not answer the shim, or is being probed.
    #[prost(bool, tag = "6")]
    pub reachable: bool,
    /// The models that the replica serves.
    #[prost(string, repeated, tag = "7")]
    pub models: Vec<String>,
    /// Whether the replica lists no models, and so is offered requests for any.
    #[prost(bool, tag = "8")]
    pub serves_any_model: bool,
    /// The size of the KV cache, in tokens.
    #[prost(uint64, tag = "9")]
    pub cache_tokens: u64,
    /// The most requests that the replica is given at once.
    #[prost(uint32, optional, tag = "10")]
    pub max_ongoing_requests: Option<u32>,
    /// The most tokens in one step of the engine.
    #[prost(uint64, optional, tag = "11")]
    pub max_num_batched_tokens: Option<u64>,
    /// How close the replica is to the proxy.
    #[prost(enumeration = "Nearness", tag = "12")]
    pub nearness: i32,
    /// The replica's name in its source.
    #[prost(string, tag = "13")]
    pub name: String,
    /// The data-parallel rank that requests name, if several ranks share the address.
    #[prost(uint32, optional, tag = "14")]
    pub rank: Option<u32>,
    /// The number of ranks that share the address.
    #[prost(uint32, tag = "15")]
    pub ranks: u32,
    /// Whether the replica prefills for other replicas.
    #[prost(bool, tag = "16")]
    pub prefills: bool,
    /// Whether the replica only prefills, and never decodes.
    #[prost(bool, tag = "17")]
    pub only_prefills: bool,
    /// Whether the replica is a stage of disaggregated SGLang, which needs the bootstrap fields.
    #[prost(bool, tag = "18")]
    pub bootstraps: bool,
    /// The port on which decode engines call this prefill engine.
    #[prost(uint32, optional, tag = "19")]
    pub bootstrap_port: Option<u32>,
    /// The server that the replica runs.
    #[prost(enumeration = "Engine", tag = "20")]
    pub engine: i32,
    /// The replica accepts requests but does no work. It gets none, and its requests should move.
    #[prost(bool, tag = "21")]
    pub frozen: bool,
    /// The replica sleeps, drains or loads. It gets no new requests, and its requests run on.
    #[prost(bool, tag = "22")]
    pub paused: bool,
    /// Increases each time that the replica recovers, which clears its failures in the ledger.
    #[prost(uint32, tag = "23")]
    pub health_epoch: u32,
    /// The replica's rank in its engine's metrics and events.
    #[prost(uint32, optional, tag = "24")]
    pub global_rank: Option<u32>,
    /// The pool's aliases that this replica accepts.
    #[prost(string, repeated, tag = "25")]
    pub aliases: Vec<String>,
    /// The `Host` header for requests to the replica.
    #[prost(string, tag = "26")]
    pub host: String,
    /// The size of the cache's tier in host memory, in tokens. 0 if there is none of known size.
    #[prost(uint64, tag = "27")]
    pub host_cache_tokens: u64,
    /// The port on which peers pull from the replica, if it takes part in pulling.
    #[prost(uint32, optional, tag = "28")]
    pub p2p_port: Option<u32>,
    /// Whether the replica is a vLLM with NIXL's connector, and has no sidecar in front of it.
    #[prost(bool, tag = "40")]
    pub speaks_nixl: bool,
    /// The `authorization` header for tenants' requests, if there are tenants and it needs a key.
    #[prost(string, optional, tag = "41")]
    pub authorization: Option<String>,
    /// Whether `cache_tokens` is only the default.
    #[prost(bool, tag = "42")]
    pub is_cache_guessed: bool,
}

/// What the engines' metrics add to the ledger.
#[derive(Clone, PartialEq, Message)]
pub struct Readings {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// By slot, the load that did not come through this proxy.
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub foreign: BTreeMap<u32, ForeignLoad>,
    /// By model, the learned bytes of text in a token.
    #[prost(btree_map = "string, double", tag = "3")]
    pub bytes_per_token: BTreeMap<String, f64>,
    /// By slot, the share of its warm-up that a new replica has left.
    #[prost(btree_map = "uint32, double", tag = "4")]
    pub coldness: BTreeMap<u32, f64>,
    /// By slot, for the replicas that have adapters or a limit on them.
    #[prost(btree_map = "uint32, message", tag = "5")]
    pub adapters: BTreeMap<u32, Adapters>,
    /// By slot, the engines' own load reports, if the pool's policies or caps use them.
    #[prost(btree_map = "uint32, message", tag = "6")]
    pub reports: BTreeMap<u32, LoadReport>,
    /// The time between this proxy's turns to grant, or 0 if the proxies take no turns.
    #[prost(uint64, tag = "7")]
    pub round_micros: u64,
    /// By slot, for the caches that hold conversations.
    #[prost(btree_map = "uint32, message", tag = "8")]
    pub caches: BTreeMap<u32, CacheReading>,
    /// By slot, for the replicas whose metrics show slower tiers.
    #[prost(btree_map = "uint32, message", tag = "9")]
    pub tier_costs: BTreeMap<u32, TierCosts>,
    /// Set while the pool has batch work.
    #[prost(message, optional, tag = "30")]
    pub batch: Option<BatchReading>,
}

/// A replica's load, as its engine reports it.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct LoadReport {
    /// When the engine reported, in nanoseconds.
    #[prost(fixed64, tag = "1")]
    pub as_of_nanos: u64,
    /// Requests in prefill or decoding.
    #[prost(uint64, tag = "2")]
    pub running: u64,
    /// Requests that have not started.
    #[prost(uint64, tag = "3")]
    pub waiting: u64,
    /// The figures that only SGLang reports.
    #[prost(message, optional, tag = "4")]
    pub full: Option<FullLoad>,
}

/// The figures that only SGLang adds to a [`LoadReport`].
#[derive(Clone, Copy, PartialEq, Message)]
pub struct FullLoad {
    /// The tokens that are waiting to be prefilled.
    #[prost(uint64, tag = "1")]
    pub waiting_uncached_tokens: u64,
    /// The tokens of KV cache that running requests hold.
    #[prost(uint64, tag = "2")]
    pub used_tokens: u64,
    /// `used_tokens`, plus the prompts of the waiting requests.
    #[prost(uint64, tag = "3")]
    pub total_tokens: u64,
    /// The size of the cache.
    #[prost(uint64, tag = "4")]
    pub capacity_tokens: u64,
    /// How long the waiting prefill will take, at the latest speed.
    #[prost(double, optional, tag = "5")]
    pub queue_millis: Option<f64>,
}

/// The adapters that a replica has loaded.
#[derive(Clone, PartialEq, Message)]
pub struct Adapters {
    /// The adapters' [ids](crate::model::adapter_id).
    #[prost(fixed64, repeated, tag = "1")]
    pub loaded: Vec<u64>,
    /// The most adapters that the replica runs at once.
    #[prost(uint32, optional, tag = "2")]
    pub limit: Option<u32>,
}

/// Load on a replica that did not come through this proxy.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct ForeignLoad {
    /// Requests running or waiting.
    #[prost(uint32, tag = "1")]
    pub requests: u32,
    /// The requests that are waiting.
    #[prost(uint32, tag = "2")]
    pub waiting: u32,
    /// The tokens of KV cache that the requests pin.
    #[prost(uint64, tag = "3")]
    pub pinned_tokens: u64,
}

impl Member {
    /// This replica's id.
    pub fn id(&self) -> ReplicaId {
        ReplicaId {
            slot: self.slot as Slot,
            generation: self.generation,
        }
    }

    /// The tokens that the replica keeps in memory. Host memory has a copy of what the GPU has, so
    /// the two sizes do not add up.
    pub fn memory_tokens(&self) -> u64 {
        self.cache_tokens.max(self.host_cache_tokens)
    }

    /// Whether the replica may be sent requests, if only as a last resort.
    pub fn is_in_service(&self) -> bool {
        !self.frozen && !self.paused
    }

    /// Whether the replica answers clients.
    pub fn decodes(&self) -> bool {
        !self.only_prefills
    }

    /// Whether the replica takes part in disaggregated prefill and decode.
    pub fn is_staged(&self) -> bool {
        self.prefills || self.bootstraps
    }

    /// Whether the replica can be in a group for `stage`.
    pub fn runs(&self, stage: Stage) -> bool {
        match stage {
            Stage::Plain => self.decodes() && !self.bootstraps,
            Stage::Prefill => self.prefills,
            Stage::Decode => self.decodes(),
        }
    }
}
