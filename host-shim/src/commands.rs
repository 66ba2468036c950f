//! One module for each command, and the flags that several share.

mod admin_client;
pub mod check;
pub mod demo;
pub mod drain;
pub mod envoy_config;
pub mod explain;
pub mod record;
pub mod shim;
pub mod simulate;
pub mod status;
pub mod terminal;
pub mod up;
pub mod wasm;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::envoy;
use crate::system::files::read_document;
use crate::system::net;

const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
const DEFAULT_ADMIN_PORT: u16 = 9190;
const CONTROLLER_TOKEN_VARIABLE: &str = "WARMPATH_CONTROLLER_TOKEN";

/// The configuration document: a file, with flags added to it.
#[derive(clap::Args, Default)]
pub struct DocumentArgs {
    /// A replica, such as http://gpu-1:8000. Repeat it for each.
    #[arg(long = "replica", value_name = "URL", num_args = 1..)]
    replicas: Vec<String>,
    /// Follow this controller's replicas, such as those of another shim at http://host:9190.
    #[arg(long, value_name = "URL", conflicts_with = "targets")]
    controller: Option<String>,
    /// Follow the replicas in this file.
    #[arg(long, value_name = "FILE")]
    targets: Option<String>,
    /// A Warmpath document, in YAML or JSON.
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// eta (the default), kv-cost, prefix-aware, cache-aware, session-aware, power-of-two, least-request or round-robin.
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// A file of policy classes, in Dynamo's format.
    #[arg(long, value_name = "FILE")]
    policy_config: Option<PathBuf>,
    /// Let requests name their class, priority, replica, tier and quota.
    #[arg(long)]
    trust_hints: bool,
    /// Where gates send their queries, such as http://prometheus:9090.
    #[arg(long, value_name = "URL")]
    prometheus_url: Option<String>,
    /// How long a gate's reading stands [default: 5s]
    #[arg(long, value_name = "DURATION")]
    prometheus_cache_ttl: Option<String>,
    /// Decide, but leave the balancing to Envoy.
    #[arg(long)]
    observe_only: bool,
    /// Have Envoy log each request as JSON, with its replica and the reason. Try /dev/stdout.
    #[arg(long, value_name = "FILE")]
    access_log: Option<PathBuf>,
}

impl DocumentArgs {
    fn has_source(&self) -> bool {
        self.config.is_some()
            || !self.replicas.is_empty()
            || self.controller.is_some()
            || self.targets.is_some()
    }

    /// Those that can be read again, which a pipe cannot.
    fn files(&self) -> Vec<PathBuf> {
        let paths = self.config.iter().chain(&self.policy_config);
        match paths.clone().all(|path| path.is_file()) {
            true => paths.cloned().collect(),
            false => Vec::new(),
        }
    }

    fn load(&self) -> Result<Value> {
        let mut document = self
            .config
            .as_deref()
            .map_or(Ok(Map::new().into()), read_document)?;
        if envoy::is_bootstrap(&document) {
            bail!(
                "--config takes a Warmpath document, not Envoy's YAML; run that in your Envoy, beside `warmpath shim`"
            );
        }
        // Anything but a map is left for validation to name.
        let Some(settings) = document.as_object_mut() else {
            return Ok(document);
        };
        if let Some(policy) = &self.policy {
            settings.insert("policy".into(), policy.clone().into());
        }
        if let Some(path) = &self.policy_config {
            settings.insert("policy_config".into(), read_document(path)?);
        }
        if let Some(url) = &self.controller {
            let token = std::env::var_os(CONTROLLER_TOKEN_VARIABLE)
                .map(|_| json!({"env": CONTROLLER_TOKEN_VARIABLE}));
            settings.insert(
                "discovery".into(),
                json!({"controller": {"url": url, "token": token}}),
            );
        }
        if let Some(path) = &self.targets {
            settings.insert("discovery".into(), json!({"file": path}));
        }
        for (key, is_set) in [
            ("trust_hints", self.trust_hints),
            ("observe_only", self.observe_only),
        ] {
            settings.extend(is_set.then(|| (key.into(), true.into())));
        }
        for (map, key, flag) in [
            ("prometheus", "url", json!(self.prometheus_url)),
            ("prometheus", "cache_ttl", json!(self.prometheus_cache_ttl)),
            (
                "annotations",
                "access_log",
                json!(self.access_log.as_ref().map(|_| true)),
            ),
        ] {
            if !flag.is_null()
                && let map @ (Value::Null | Value::Object(_)) =
                    settings.entry(map).or_insert(Value::Null)
            {
                map[key] = flag;
            }
        }
        let replicas = settings.entry("replicas").or_insert(Value::Null);
        if replicas.is_null() {
            *replicas = Value::Array(Vec::new());
        }
        if let Some(replicas) = replicas.as_array_mut() {
            replicas.extend(self.replicas.iter().cloned().map(Value::from));
        }
        Ok(document)
    }
}

#[derive(clap::Args, Default)]
pub struct AdminArgs {
    /// Where the live page, /ready, /metrics, /state and the API are served [default: 127.0.0.1:9190, or a free port]
    #[arg(long, value_name = "HOST:PORT", value_parser = net::parse_address)]
    admin: Option<SocketAddr>,
}

impl AdminArgs {
    fn listen(&self) -> Result<TcpListener> {
        let on_loopback = |port| net::listen((Ipv4Addr::LOCALHOST, port).into(), "--admin");
        match self.admin {
            Some(address) => net::listen(address, "--admin"),
            // Several proxies may run on one machine.
            None => on_loopback(DEFAULT_ADMIN_PORT).or_else(|_| on_loopback(0)),
        }
    }
}

/// The signals that ask a process to stop. They are caught from the moment that this exists.
struct StopSignals([Signal; 2]);

impl StopSignals {
    fn new() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
