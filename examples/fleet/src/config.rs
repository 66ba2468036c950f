//! A replica's settings.

use std::net::{Ipv4Addr, SocketAddr};

use crate::engine::EngineConfig;

/// How one replica presents itself, and the engine behind it.
#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    /// Sent in every reply as `x-simulated-replica`. Default `replica`.
    pub name: String,
    /// Where to listen. Default: any free port of 127.0.0.1.
    pub addr: SocketAddr,
    /// The model served. Default `sim`.
    pub model: String,
    /// The bearer token that routes under `/v1` demand. Default: none.
    pub api_key: Option<String>,
    /// Whose names `/metrics` uses. Default: vLLM's.
    pub metrics: MetricNames,
    /// How many times faster than real time the engine's clock runs. Default 1.
    pub time_scale: f64,
    /// Whether it publishes cache events, as vLLM does. Default false.
    pub kv_events: bool,
    /// The one stage that it runs, as SGLang does. Default: both.
    pub stage: Option<Stage>,
    /// The engine.
    pub engine: EngineConfig,
}

impl Default for ReplicaConfig {
    fn default() -> Self {
        Self {
            name: "replica".to_owned(),
            addr: (Ipv4Addr::LOCALHOST, 0).into(),
            model: "sim".to_owned(),
            api_key: None,
            metrics: MetricNames::Vllm,
            time_scale: 1.0,
            kv_events: false,
            stage: None,
            engine: EngineConfig::default(),
        }
    }
}

/// Whose metric names a replica reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum MetricNames {
    /// vllm:num_requests_running and so on.
    Vllm,
    /// sglang:num_running_reqs and so on.
    Sglang,
    /// No metrics: /metrics answers 404.
    None,
}

/// One half of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stage {
    /// Computes prompts, and hands their caches over.
    Prefill,
    /// Fetches a prompt's cache, and answers.
    Decode,
}
