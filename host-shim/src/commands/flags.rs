//! The flags that several commands share.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::envoy;
use crate::system::files::read_document;
use crate::system::net;
use crate::system::signals::StopSignals;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
pub const DEFAULT_ADMIN_PORT: u16 = 9190;
/// One worker handles thousands of requests a second, and each one needs its own wasm VM. Fewer,
/// busier workers also keep their CPU caches warm, and so spend less on each request.
const MAX_DEFAULT_WORKERS: u32 = 4;
const CONTROLLER_TOKEN_VARIABLE: &str = "WARMPATH_CONTROLLER_TOKEN";

/// The configuration: a file, and flags that add to it or override it.
#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct DocumentArgs {
    /// The URL of a replica, such as http://gpu-1:8000. Can be repeated, and adds to the replicas
    /// in --config.
    #[arg(long = "replica", value_name = "URL", num_args = 1..)]
    pub replicas: Vec<String>,
    /// Get the replicas from a controller, such as another Warmpath's admin address
    /// (http://host:9190). The token in WARMPATH_CONTROLLER_TOKEN is sent to it, if that is set.
    #[arg(long, value_name = "URL", conflicts_with = "targets")]
    pub controller: Option<String>,
    /// Get the replicas from this YAML or JSON file, which is read again whenever it changes.
    #[arg(long, value_name = "FILE")]
    pub targets: Option<String>,
    /// The configuration file, in YAML or JSON. Other flags override what it says.
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The routing policy: eta (the default), kv-cost, two-tier, prefix-aware, cache-aware,
    /// session-aware, power-of-two, least-request, round-robin or random.
    #[arg(long, value_name = "NAME")]
    pub policy: Option<String>,
    /// A file of policy classes in Dynamo's format, which give kinds of request their own queues.
    #[arg(long, value_name = "FILE")]
    pub policy_config: Option<PathBuf>,
    /// Let each request choose its own class, priority, replica, tier and quota. Use this only if
    /// you trust every client, or a gateway in front sets these hints.
    #[arg(long)]
    pub trust_hints: bool,
    /// The Prometheus server that gates query, such as http://prometheus:9090.
    #[arg(long, value_name = "URL")]
    pub prometheus_url: Option<String>,
    /// How long a gate uses a result from Prometheus before it queries again [default: 5s]
    #[arg(long, value_name = "DURATION")]
    pub prometheus_cache_ttl: Option<String>,
    /// Record what Warmpath would decide, but let Envoy's own load balancer route the requests.
    #[arg(long)]
    pub observe_only: bool,
    /// Log each request to this file as JSON, with its replica and the reason for the choice. Use
    /// /dev/stdout to see the log in the terminal.
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
}

impl DocumentArgs {
    pub fn has_source(&self) -> bool {
        self.config.is_some()
            || !self.replicas.is_empty()
            || self.controller.is_some()
            || self.targets.is_some()
    }

    /// The files to watch for changes. There are none if one is a pipe, which cannot be read again.
    pub fn files(&self) -> Vec<PathBuf> {
        let paths = self.config.iter().chain(&self.policy_config);
        match paths.clone().all(|path| path.is_file()) {
            true => paths.cloned().collect(),
            false => Vec::new(),
        }
    }

    /// The configuration file with the flags merged into it. It is not validated yet.
    pub fn load(&self) -> Result<Value> {
        let file = self.config.as_deref().map(read_document);
        let mut document = file.unwrap_or(Ok(json!({})))?;
        ensure!(
            !envoy::is_bootstrap(&document),
            "--config takes Warmpath's configuration, not Envoy's YAML; run that in your Envoy, beside `warmpath shim`"
        );
        if !document.is_object() {
            return Ok(document);
        }
        let token = std::env::var_os(CONTROLLER_TOKEN_VARIABLE)
            .map(|_| json!({"env": CONTROLLER_TOKEN_VARIABLE}));
        let controller = |url| json!({"controller": {"url": url, "token": token}});
        let file = |path| json!({"file": path});
        let policy_config = self.policy_config.as_deref().map(read_document);
        let when = |is_set: bool| json!(is_set.then_some(true));
        let mut set = |path, value| set_key(&mut document, path, value);
        set("policy", json!(self.policy));
        set("policy_config", json!(policy_config.transpose()?));
        set("discovery", json!(self.controller.as_ref().map(controller)));
        set("discovery", json!(self.targets.as_ref().map(file)));
        set("trust_hints", when(self.trust_hints));
        set("observe_only", when(self.observe_only));
        set("prometheus.url", json!(self.prometheus_url));
        set("prometheus.cache_ttl", json!(self.prometheus_cache_ttl));
        set("annotations.access_log", when(self.access_log.is_some()));
        match &mut document["replicas"] {
            Value::Array(listed) => listed.extend(self.replicas.iter().map(|url| json!(url))),
            absent @ Value::Null => *absent = json!(self.replicas),
            _ => {}
        }
        Ok(document)
    }
}

/// Sets a dotted `path`, unless `value` is null. A key of the wrong type is left for validation.
fn set_key(map: &mut Value, path: &str, value: Value) {
    if !value.is_null() && (map.is_object() || map.is_null()) {
        match path.split_once('.') {
            Some((key, rest)) => set_key(&mut map[key], rest, value),
            None => map[path] = value,
        }
    }
}

#[derive(clap::Args, Default)]
pub struct AdminArgs {
    /// The address for operators: the live page, /ready, /metrics, /state and the admin API
    /// [default: 127.0.0.1:9190, or a free port if that is taken]
    #[arg(long, value_name = "HOST:PORT", value_parser = net::parse_address)]
    admin: Option<SocketAddr>,
}

impl AdminArgs {
    pub fn listen(&self) -> Result<TcpListener> {
        let on_loopback = |port| net::listen((Ipv4Addr::LOCALHOST, port).into(), "--admin");
        match self.admin {
            Some(address) => net::listen(address, "--admin"),
            // Several proxies may run on one machine.
            None => on_loopback(DEFAULT_ADMIN_PORT).or_else(|_| on_loopback(0)),
        }
    }
}

/// The flags of the commands that serve requests.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ServingArgs {
    /// The number of worker threads, from 1 to 256 [default: one for every two cores, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    pub workers: Option<u32>,
    /// After SIGTERM or Ctrl-C, how long to wait for the requests in flight. A second signal stops
    /// at once.
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    pub drain_timeout: Duration,
}

impl ServingArgs {
    pub fn workers(&self) -> u32 {
        self.workers.unwrap_or_else(default_workers)
    }

    /// Waits until the requests in flight have `ended`, for as long as the flags and the operator allow.
    pub async fn drain(&self, ended: impl Future<Output = ()>, signals: &mut StopSignals) {
        tracing::info!("draining; signal again to stop at once");
        tokio::select! {
            () = ended => {}
            () = tokio::time::sleep(self.drain_timeout) => tracing::warn!("cutting off the requests that outlasted --drain-timeout"),
            () = signals.next() => {}
        }
    }
}

/// How many worker threads run on this machine by default.
pub fn default_workers() -> u32 {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    (cores / 2).clamp(1, MAX_DEFAULT_WORKERS)
}
