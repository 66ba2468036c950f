//! A pool's replicas as a live source lists them. An invalid one is skipped, not an error.

use hashbrown::HashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::document;
use super::replica::{ReplicaConfig, ReplicaUrl, UrlOrMap};
use crate::model::MAX_REPLICAS;
use crate::model::settings::{ConfigError, deserialize, deserialize_value, require};

/// A complete snapshot of a source.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Targets {
    /// False if the deployment has failed for good, so that requests fail instead of waiting.
    pub is_available: bool,
    /// The replicas.
    pub replicas: Vec<ReplicaConfig>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawTargets {
    is_available: Option<bool>,
    replicas: Vec<Value>,
}

impl Targets {
    /// An available pool of `replicas`.
    pub fn of(replicas: Vec<ReplicaConfig>) -> Self {
        Self {
            is_available: true,
            replicas,
        }
    }

    /// Reads `{is_available, replicas}`, a bare list, or URLs separated by white space. Also
    /// returns the error of each target that was skipped.
    pub fn read(snapshot: &Value) -> Result<(Self, Vec<ConfigError>), ConfigError> {
        let settings = document::settings(&match snapshot {
            Value::Array(_) => json!({"replicas": snapshot}),
            Value::String(urls) => json!({"replicas": Vec::from_iter(urls.split_whitespace())}),
            _ => snapshot.clone(),
        })?;
        // A file that is being written is empty for a moment, and that must not empty the pool.
        require(
            settings.contains_key("replicas"),
            "replicas",
            "missing; write [] for an empty pool",
        )?;
        let raw: RawTargets = deserialize(&settings, &[])?;
        require(
            raw.replicas.len() <= MAX_REPLICAS,
            "replicas",
            "a pool holds at most 4096",
        )?;

        let (mut replicas, mut skipped) = (Vec::new(), Vec::new());
        let mut duplicates = Duplicates::default();
        for (index, target) in raw.replicas.iter().enumerate() {
            match read_target(target)
                .and_then(|replica| duplicates.check(&replica).map(|()| replica))
            {
                Ok(replica) => replicas.push(replica),
                Err(error) => skipped.push(error.under(&format!("replicas[{index}]"))),
            }
        }
        if replicas.is_empty() && !skipped.is_empty() {
            return Err(skipped.swap_remove(0));
        }
        let targets = Self {
            is_available: raw.is_available.unwrap_or(true),
            replicas,
        };
        Ok((targets, skipped))
    }
}

fn read_target(target: &Value) -> Result<ReplicaConfig, ConfigError> {
    let UrlOrMap(replica) = deserialize_value(target, &[])?;
    replica.validate()?;
    // Otherwise a source could have any of the shim's files sent to an address of its choice.
    require(
        replica.api_key.is_none(),
        "api_key",
        "only the document may set this",
    )?;
    // Envoy's own configuration must list such an address, and a source cannot add to that.
    require(
        replica.tls_ip().is_none(),
        "server_name",
        "an https target that is given by address needs one",
    )?;
    Ok(replica)
}

/// Finds replicas that repeat an earlier one's URL or id.
#[derive(Default)]
pub(super) struct Duplicates {
    urls: HashSet<ReplicaUrl>,
    ids: HashSet<String>,
}

impl Duplicates {
    pub fn check(&mut self, replica: &ReplicaConfig) -> Result<(), ConfigError> {
        let repeated = if self.urls.contains(&replica.url) {
            replica.url.to_string()
        } else if !self.ids.insert(replica.name()) && replica.id.is_some() {
            format!("the id `{}`", replica.name())
        } else {
            self.urls.insert(replica.url.clone());
            return Ok(());
        };
        Err(ConfigError::Syntax(format!(
            "{repeated} is listed twice; remove one"
        )))
    }
}
