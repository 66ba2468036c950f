//! Checks a configuration against this machine: the secrets and files that it names must be here.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use warmpath_core::config::{Config, Discovery, Secret};

use crate::discovery::Controller;
use crate::engine::Access;
use crate::peers::Key;
use crate::system::{net, secret};
use crate::telemetry::otlp::Exporter;

/// Checks everything that `warmpath up` needs in order to run `config`.
pub fn check(config: &Config) -> Result<()> {
    ensure!(
        config.envoy.eds,
        "envoy.eds: `up` has no other control plane; remove the key"
    );
    check_services(config)
}

/// Checks what the shim needs in order to reach the replicas and the other services.
pub fn check_services(config: &Config) -> Result<()> {
    check_secrets(config)?;
    let ca_file = config.ca_file.as_deref();
    ca_file.map(net::read_ca_file).transpose()?;
    if let Some(tracing) = &config.tracing {
        Exporter::new(tracing, ca_file)?;
    }
    for pool in &config.pools {
        for replica in &pool.replicas {
            Access::new(&pool.complete(replica.clone()), ca_file).verify()?;
        }
        if let Some(key) = &pool.api_key {
            secret::bearer(key, "api_key")?;
        }
        match &pool.discovery {
            Some(Discovery::File(path)) => ensure!(
                fs::metadata(path).is_ok(),
                "cannot read {path}; write [] in it for an empty pool"
            ),
            Some(Discovery::Controller(controller)) => {
                drop(Controller::new(controller, &pool.name, ca_file)?)
            }
            _ => {}
        }
    }
    Ok(())
}

/// Checks that every secret which `config` names can be read.
pub fn check_secrets(config: &Config) -> Result<()> {
    let headers = config.tracing.iter().flat_map(|tracing| &tracing.headers);
    for (name, secret) in headers {
        secret::read(secret, &format!("tracing.headers.{name}"))?;
    }
    // Thousands of replicas may name one file.
    let mut seen = BTreeSet::new();
    for pool in &config.pools {
        let controller = match &pool.discovery {
            Some(Discovery::Controller(controller)) => &controller.token,
            _ => &None,
        };
        let named = [
            (&pool.api_key, "api_key"),
            (controller, "token"),
            (&pool.prometheus.token, "prometheus.token"),
            (&pool.prometheus.password, "prometheus.password"),
            (&pool.redis.password, "redis.password"),
        ];
        let own_keys = pool.replicas.iter().map(|it| (&it.api_key, "api_key"));
        for (secret, key) in own_keys.chain(named) {
            if let Some(secret @ (Secret::Env(name) | Secret::File(name))) = secret
                && seen.insert((matches!(secret, Secret::File(_)), name))
            {
                secret::read(secret, key)?;
            }
        }
        if let Some(secret) = pool.peers.as_ref().and_then(|peers| peers.key.as_ref()) {
            Key::read(secret)?;
        }
    }
    Ok(())
}
