//! The `warmpath fleet` command.

use std::{
    io::{self, Write},
    net::SocketAddr,
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Fleet, MetricNames, ReplicaConfig, Stage, engine::EngineConfig};

/// Serve simulated vLLM replicas, and print their URLs
#[derive(Clone, Debug, clap::Args)]
#[group(id = "fleet")]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// How many replicas to serve
    #[arg(long, short = 'n', value_name = "N", default_value = "4")]
    replicas: NonZeroU16,
    /// The first replica's address; the others take the next ports. Port 0 picks free ones
    #[arg(long, value_name = "IP:PORT", default_value_t = ReplicaConfig::default().addr)]
    listen: SocketAddr,
    /// The model's name
    #[arg(long, default_value_t = ReplicaConfig::default().model)]
    model: String,
    /// Demand this bearer token on routes under /v1
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Whose metric names to report
    #[arg(long, value_name = "NAMES", value_enum, default_value = "vllm")]
    metrics: MetricNames,
    /// Publish cache events, and advertise them at /kv_event_sources, or with --stage at /server_info
    #[arg(long)]
    kv_events: bool,
    /// Run only this stage, as a disaggregated SGLang does
    #[arg(long, value_enum)]
    stage: Option<Stage>,
    /// Run this many times faster than real time
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    time_scale: f64,
    /// Each replica's speed, repeating: 1,0.5 makes every second one half as fast
    #[arg(
        long,
        value_name = "FACTORS",
        value_delimiter = ',',
        default_value = "1"
    )]
    speed: Vec<f64>,
    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineArgs,
}

/// The flags that describe an engine.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct EngineArgs {
    /// Tokens in a cache block
    #[arg(long, value_name = "N", default_value_t = defaults().block_size)]
    block_size: NonZeroU32,
    /// Tokens that each replica's cache holds
    #[arg(long, value_name = "N", default_value_t = defaults().cache_tokens)]
    cache_tokens: u32,
    /// The most tokens in a prompt and its output together
    #[arg(long, value_name = "N", default_value_t = defaults().max_model_len)]
    max_model_len: u32,
    /// The most requests that a replica runs at once
    #[arg(long, value_name = "N", default_value_t = defaults().max_num_seqs)]
    max_num_seqs: u32,
    /// A step's token budget, shared by prefill and decoding
    #[arg(long, value_name = "N", default_value_t = defaults().max_num_batched_tokens)]
    max_num_batched_tokens: u32,
    /// Tokens in each streamed chunk after the first
    #[arg(long, value_name = "N", default_value_t = defaults().stream_interval)]
    stream_interval: NonZeroU32,
    /// Microseconds that every step takes
    #[arg(long, value_name = "US", default_value_t = micros(defaults().step_base))]
    step_base_us: f64,
    /// Microseconds more for each prompt token computed
    #[arg(long, value_name = "US", default_value_t = micros(defaults().per_prefill_token))]
    per_prefill_token_us: f64,
    /// Microseconds more for each decoding request
    #[arg(long, value_name = "US", default_value_t = micros(defaults().per_decoding_request))]
    per_decoding_request_us: f64,
    /// Microseconds more for each token of context
    #[arg(long, value_name = "US", default_value_t = micros(defaults().per_context_token))]
    per_context_token_us: f64,
}

fn defaults() -> EngineConfig {
    EngineConfig::default()
}

fn micros(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}

impl EngineArgs {
    /// The engine, at speed 1.
    pub fn config(&self) -> anyhow::Result<EngineConfig> {
        let cost = |flag: &str, micros: f64| {
            Duration::try_from_secs_f64(micros / 1e6)
                .ok()
                .with_context(|| format!("--{flag}-us is {micros}; it must be finite, 0 or more"))
        };
        Ok(EngineConfig {
            block_size: self.block_size,
            cache_tokens: self.cache_tokens,
            max_model_len: self.max_model_len,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            stream_interval: self.stream_interval,
            step_base: cost("step-base", self.step_base_us)?,
            per_prefill_token: cost("per-prefill-token", self.per_prefill_token_us)?,
            per_decoding_request: cost("per-decoding-request", self.per_decoding_request_us)?,
            per_context_token: cost("per-context-token", self.per_context_token_us)?,
            ..defaults()
        })
    }
}

/// Starts the replicas, prints one URL a line, and serves until SIGINT or SIGTERM.
pub async fn run(args: Args) -> anyhow::Result<()> {
    // Before the URLs appear: whoever reads them may signal at once.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;

    let engine = args.engine.config()?;
    let template = ReplicaConfig {
        addr: args.listen,
        model: args.model,
        api_key: args.api_key,
        metrics: args.metrics,
        time_scale: args.time_scale,
        kv_events: args.kv_events,
        stage: args.stage,
        ..ReplicaConfig::default()
    };
    let configs: Vec<_> = (args.speed.iter().cycle().take(args.replicas.get().into()))
        .map(|&speed| ReplicaConfig {
            engine: EngineConfig { speed, ..engine },
            ..template.clone()
        })
        .collect();
    let fleet = Fleet::start_each(configs).await?;
    writeln!(io::stdout(), "{}", fleet.urls().join("\n")).context("cannot print the URLs")?;

    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
