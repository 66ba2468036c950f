//! What the shim tells the filters about a pool.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use crate::model::api::Stage;
use crate::model::ids::{ReplicaId, Slot};

/// A pool's replicas. Each is already in Envoy's cluster.
#[derive(Clone, PartialEq, Message)]
pub struct Membership {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// Rises with each change, also across restarts of the shim.
    #[prost(uint64, tag = "2")]
    pub version: u64,
    /// In no order.
    #[prost(message, repeated, tag = "3")]
    pub members: Vec<Member>,
    /// The models that exist: those that are declared or listed, and those whose replicas have left.
    #[prost(string, repeated, tag = "4")]
    pub models: Vec<String>,
    /// Its source says that it has failed.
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
    /// What a restarted shim needs to carry on. Filters only keep it.
    #[prost(string, tag = "10")]
    pub saved_state: String,
    /// Other names that engines take, each with its model. A name in `models` is never among them.
    #[prost(btree_map = "string, string", tag = "11")]
    pub aliases: BTreeMap<String, String>,
    /// The models that every replica has dropped. No alias stands in for them.
    #[prost(string, repeated, tag = "12")]
    pub dropped_models: Vec<String>,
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

/// How close a replica is to the proxy, as far as the pool cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum Nearness {
    /// Elsewhere, or unknown.
    Far = 0,
    /// In its zone.
    Zone = 1,
    /// On its node.
    Node = 2,
}

/// The server that a replica runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Enumeration)]
#[repr(i32)]
pub enum Engine {
    /// None of those below, or it has yet to say.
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
    /// Its place in the pool's tables.
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    /// Rises each time that the slot gets a new replica.
    #[prost(uint32, tag = "2")]
    pub generation: u32,
    /// Rises each time that the engine loses its cache.
    #[prost(uint32, tag = "3")]
    pub cache_epoch: u32,
    /// As configured.
    #[prost(string, tag = "4")]
    pub url: String,
    /// `ip:port`, as Envoy spells it.
    #[prost(string, tag = "5")]
    pub address: String,
    /// False if it is only a last resort: it does not answer the shim, or the shim is testing it.
    #[prost(bool, tag = "6")]
    pub reachable: bool,
    /// The models that it serves.
    #[prost(string, repeated, tag = "7")]
    pub models: Vec<String>,
    /// It lists no models, so it is offered all.
    #[prost(bool, tag = "8")]
    pub serves_any_model: bool,
    /// The size of its KV cache.
    #[prost(uint64, tag = "9")]
    pub cache_tokens: u64,
    /// The most requests that it is given at once.
    #[prost(uint32, optional, tag = "10")]
    pub max_ongoing_requests: Option<u32>,
    /// The budget of one of its steps.
    #[prost(uint64, optional, tag = "11")]
    pub max_num_batched_tokens: Option<u64>,
    /// How close it is.
    #[prost(enumeration = "Nearness", tag = "12")]
    pub nearness: i32,
    /// Its source's name for it.
    #[prost(string, tag = "13")]
    pub name: String,
    /// Its data-parallel rank as requests name it, if several share its address.
    #[prost(uint32, optional, tag = "14")]
    pub rank: Option<u32>,
    /// How many do.
    #[prost(uint32, tag = "15")]
    pub ranks: u32,
    /// Whether it prefills for others.
    #[prost(bool, tag = "16")]
    pub prefills: bool,
    /// Whether that is all that it does.
    #[prost(bool, tag = "17")]
    pub only_prefills: bool,
    /// Whether it is a stage of SGLang, and needs the bootstrap fields.
    #[prost(bool, tag = "18")]
    pub bootstraps: bool,
    /// Where its decode engines call it.
    #[prost(uint32, optional, tag = "19")]
    pub bootstrap_port: Option<u32>,
    /// The server that it runs.
    #[prost(enumeration = "Engine", tag = "20")]
    pub engine: i32,
    /// It accepts requests and does no work. It gets none, and those that it holds should move.
    #[prost(bool, tag = "21")]
    pub frozen: bool,
    /// It sleeps, drains or loads. It gets no requests, and those that it holds run on.
    #[prost(bool, tag = "22")]
    pub paused: bool,
    /// Rises each time that it comes back, which clears what the ledger holds against it.
    #[prost(uint32, tag = "23")]
    pub health_epoch: u32,
    /// Its rank in its engine's metrics and events.
    #[prost(uint32, optional, tag = "24")]
    pub global_rank: Option<u32>,
    /// Those of the pool's aliases that it takes.
    #[prost(string, repeated, tag = "25")]
    pub aliases: Vec<String>,
    /// The `Host` header that it is sent.
    #[prost(string, tag = "26")]
    pub host: String,
}

/// What the engines' metrics add to the ledger.
#[derive(Clone, PartialEq, Message)]
pub struct Readings {
    /// The pool's name.
    #[prost(string, tag = "1")]
    pub pool: String,
    /// By slot, for the replicas that have any.
    #[prost(btree_map = "uint32, message", tag = "2")]
    pub foreign: BTreeMap<u32, ForeignLoad>,
    /// By model, for those where it has been learned.
    #[prost(btree_map = "string, double", tag = "3")]
    pub bytes_per_token: BTreeMap<String, f64>,
    /// By slot, the share of its warm-up that a new replica has left.
    #[prost(btree_map = "uint32, double", tag = "4")]
    pub coldness: BTreeMap<u32, f64>,
    /// By slot, for the replicas that have any, or a limit.
    #[prost(btree_map = "uint32, message", tag = "5")]
    pub adapters: BTreeMap<u32, Adapters>,
    /// By slot, in a pool that goes by them.
    #[prost(btree_map = "uint32, message", tag = "6")]
    pub reports: BTreeMap<u32, LoadReport>,
    /// The time between this proxy's turns to grant, or 0 if it takes none.
    #[prost(uint64, tag = "7")]
    pub round_micros: u64,
}

/// A replica's load in its own words.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct LoadReport {
    /// When it said so, in nanoseconds.
    #[prost(fixed64, tag = "1")]
    pub as_of_nanos: u64,
    /// Requests in prefill or decoding.
    #[prost(uint64, tag = "2")]
    pub running: u64,
    /// Requests that have not started.
    #[prost(uint64, tag = "3")]
    pub waiting: u64,
    /// What only SGLang adds.
    #[prost(message, optional, tag = "4")]
    pub full: Option<FullLoad>,
}

/// The rest of a full report.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct FullLoad {
    /// The prefill that waits.
    #[prost(uint64, tag = "1")]
    pub waiting_uncached_tokens: u64,
    /// The cache that running requests hold.
    #[prost(uint64, tag = "2")]
    pub used_tokens: u64,
    /// That, and the prompts that wait.
    #[prost(uint64, tag = "3")]
    pub total_tokens: u64,
    /// The size of the cache.
    #[prost(uint64, tag = "4")]
    pub capacity_tokens: u64,
    /// How long the prefill that waits will take, at the latest speed.
    #[prost(double, optional, tag = "5")]
    pub queue_millis: Option<f64>,
}

/// The adapters that a replica has loaded.
#[derive(Clone, PartialEq, Message)]
pub struct Adapters {
    /// Their [ids](crate::model::adapter_id).
    #[prost(fixed64, repeated, tag = "1")]
    pub loaded: Vec<u64>,
    /// The most that it runs at once.
    #[prost(uint32, optional, tag = "2")]
    pub limit: Option<u32>,
}

/// Load on a replica that did not come through this proxy.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct ForeignLoad {
    /// Requests running or waiting.
    #[prost(uint32, tag = "1")]
    pub requests: u32,
    /// Those of them that are waiting.
    #[prost(uint32, tag = "2")]
    pub waiting: u32,
    /// The cache that they pin.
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

    /// Whether it may be sent requests, if only as a last resort.
    pub fn is_in_service(&self) -> bool {
        !self.frozen && !self.paused
    }

    /// Whether it answers clients.
    pub fn decodes(&self) -> bool {
        !self.only_prefills
    }

    /// Whether it is there for one stage of some requests.
    pub fn is_staged(&self) -> bool {
        self.prefills || self.bootstraps
    }

    /// Whether it can be in a group of `stage`.
    pub fn runs(&self, stage: Stage) -> bool {
        match stage {
            Stage::Plain => self.decodes() && !self.bootstraps,
            Stage::Prefill => self.prefills,
            Stage::Decode => self.decodes(),
        }
    }
}
