//! What polls and probes of an engine find. The shim's drivers make the calls and parse the answers.

pub mod loads;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use warmpath_core::model::messages::Engine;

/// The most data-parallel ranks behind one port.
pub const MAX_RANKS: usize = 256;

/// The result of one poll.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Observation {
    /// The replica's name does not resolve.
    Unresolved { cause: String },
    /// The replica's machine says that no engine is there.
    Absent { address: SocketAddr, cause: String },
    /// The engine says that it is still starting.
    Loading { address: SocketAddr },
    /// The engine cannot be reached, for any other reason.
    Unreachable { address: SocketAddr, cause: String },
    /// The engine has answered nothing for as long as the shim has `waited`.
    Silent {
        address: SocketAddr,
        waited: Duration,
    },
    /// The engine answered, if only with an error.
    Answered {
        address: SocketAddr,
        answer: Box<Answer>,
    },
}

impl Observation {
    /// The address that was polled.
    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Unresolved { .. } => None,
            Self::Absent { address, .. }
            | Self::Loading { address }
            | Self::Unreachable { address, .. }
            | Self::Silent { address, .. }
            | Self::Answered { address, .. } => Some(*address),
        }
    }
}

/// What an engine said. `None` is a read that failed or was not made, and changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// Which server it is.
    pub engine: Engine,
    /// Its models.
    pub listing: Option<Listing>,
    /// Its metrics.
    pub metrics: Option<Metrics>,
    /// Whether it wants new requests.
    pub is_ready: Option<bool>,
    /// Its set-up, which is read whenever it may have changed.
    pub profile: Option<Profile>,
    /// SGLang's load on each rank.
    pub loads: Vec<loads::RankLoad>,
    /// One line for each route that it should serve to the shim, and does not.
    pub unread: Vec<String>,
    /// The `authorization` header that the shim has sent it.
    pub authorization: Option<String>,
}

/// What `/v1/models` says.
#[derive(Clone, Debug, PartialEq)]
pub enum Listing {
    /// The engine lists these models.
    Models(Vec<Model>),
    /// The engine has no such list, or does not show it to the shim.
    Unlisted,
}

/// An entry of `/v1/models`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    /// The model's name.
    pub id: String,
    /// The base model, if this is an adapter.
    pub parent: Option<String>,
    /// The whole entry, unless it is very long.
    pub card: Option<String>,
    /// The other names that the entry gives the model.
    pub aliases: Vec<String>,
    /// Given only by llama.cpp's router, which loads models on demand.
    pub is_loaded: Option<bool>,
}

/// One scrape of an engine's metrics, summed over its data-parallel ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// The server that the metrics' names belong to.
    pub engine: Engine,
    /// Requests in prefill or decoding.
    pub running: u64,
    /// Requests that have not started.
    pub waiting: u64,
    /// The share of the cache that running requests pin.
    pub cache_usage: f64,
    /// The size of the cache.
    pub cache_tokens: Option<u64>,
    /// Prompts prefilled since the engine started.
    pub prompts: u64,
    /// The tokens in those prompts.
    pub prompt_tokens: u64,
    /// Tokens looked up in the prefix cache.
    pub queried_tokens: u64,
    /// Tokens found in the prefix cache.
    pub cached_tokens: u64,
    /// When the process started, in Unix seconds.
    pub started: Option<f64>,
    /// A figure that changes whenever the engine takes a step.
    pub pulse: Option<f64>,
    /// The requests that TensorRT-LLM has ended.
    pub finished: u64,
    /// Whether vLLM is in sleep mode.
    pub is_asleep: bool,
    /// The adapters of the running and waiting requests.
    pub adapters: Vec<String>,
    /// The most adapters that the engine runs at once.
    pub max_lora: Option<u32>,
    /// The figures of the cache's slower tiers, if it has any.
    pub offload: Option<Offload>,
    /// The metrics of each rank, if there are several.
    pub ranks: BTreeMap<u32, Metrics>,
}

/// What vLLM's offloading connector or SGLang's HiCache reports. All but the sizes are totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offload {
    /// The size of the host tier, as SGLang gives it.
    pub host_tokens: Option<f64>,
    /// The size of the host tier, as vLLM gives it.
    pub host_bytes: Option<f64>,
    /// What was written to host memory.
    pub stored_bytes: f64,
    /// What was loaded from host memory to the GPU.
    pub loaded_bytes: f64,
    /// The same in tokens, with those that first came from a disk or a peer.
    pub loaded_tokens: f64,
    /// The time of those loads.
    pub load_seconds: f64,
    /// The tokens that were read from a disk.
    pub disk_tokens: f64,
    /// The time of those reads.
    pub disk_seconds: f64,
    /// The tokens that were pulled from peers.
    pub pulled_tokens: f64,
    /// The time that requests have waited for disks and peers.
    pub wait_seconds: f64,
}

/// An engine's set-up, from vLLM's `/kv_event_sources`, SGLang's `/server_info` or llama.cpp's `/props`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Whether SGLang gave it.
    pub is_sglang: bool,
    /// The data-parallel ranks. Empty unless there are several.
    pub ranks: Vec<u32>,
    /// Each rank that publishes cache events, and where.
    pub events: Vec<(u32, EventSource)>,
    /// Whether SGLang's `disaggregation_mode` is `prefill`.
    pub prefills: bool,
    /// Whether that mode is `decode`.
    pub decodes: bool,
    /// Where SGLang's decode engines call a prefill engine.
    pub bootstrap_port: Option<u16>,
    /// Whether it is a vLLM with NIXL's connector, and has no sidecar in front of it.
    pub speaks_nixl: bool,
    /// The tokens in a block of SGLang's hashes.
    pub page_size: Option<usize>,
    /// Whether SGLang hashes overlapping pairs of tokens, as it does under EAGLE.
    pub hashes_pairs: bool,
    /// Whether SGLang can load adapters.
    pub has_lora: bool,
    /// The size of its cache, which llama.cpp's metrics lack, and SGLang's unless they are turned on.
    pub cache_tokens: Option<u64>,
    /// Whether the cache may be larger than that.
    pub may_cache_more: bool,
}

/// Where one rank's cache events are.
#[derive(Clone, Debug, PartialEq)]
pub struct EventSource {
    /// The ZeroMQ endpoint that publishes them.
    pub endpoint: String,
    /// The endpoint that sends missed events again.
    pub replay_endpoint: Option<String>,
    /// The topic to subscribe to.
    pub topic: String,
}

impl EventSource {
    /// The source on `host`. Each rank adds its number to the ports.
    pub fn at(host: IpAddr, rank: u32, port: u16, replay_port: Option<u16>, topic: &str) -> Self {
        let endpoint = |port| format!("tcp://{}", SocketAddr::new(host, port));
        let of_rank = |port: u16| endpoint(port.saturating_add(rank as u16));
        Self {
            endpoint: of_rank(port),
            replay_endpoint: replay_port.map(of_rank),
            topic: topic.into(),
        }
    }
}

/// The model that a probe asks for.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeTarget {
    /// This model, or with `None` the engine's default.
    Model(Option<String>),
    /// The engine has no model loaded, or is a stage that takes no whole request.
    Nothing,
}

/// The result of one probe.
#[derive(Clone, Debug, PartialEq)]
pub enum ProbeOutcome {
    /// The engine generated a token.
    Worked,
    /// The engine gave an error, or nothing.
    Failed,
    /// The engine takes no probe, for this reason. That says nothing of its health.
    Refused(String),
}
