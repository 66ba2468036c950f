//! Where a pool's replicas come from, if not from the document.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

#[cfg(feature = "schema")]
use super::schema;
use super::{ConfigError, ReplicaUrl, Secret, is_pool_name};
use crate::model::settings::require;

/// A live source of targets.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Discovery {
    /// The admin address's own route for setting targets.
    Api,
    /// Anything that speaks the long-poll protocol, such as another shim.
    Controller(Controller),
    /// The path of a file that is watched.
    File(String),
    /// Every address of a name.
    Dns(Dns),
    /// A Service or an InferencePool.
    Kubernetes(Kubernetes),
}

/// A controller to follow.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Controller {
    /// The URL that the protocol's routes are under, such as `http://controller:9190`.
    pub url: String,
    /// The controller's name for the pool, if it differs.
    pub pool: Option<String>,
    /// A bearer token.
    pub token: Option<Secret>,
}

/// A name to resolve.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Dns {
    /// The name, with the replicas' scheme and port.
    pub url: ReplicaUrl,
    /// How often to ask, from `10ms` to `10m`.
    #[serde(with = "humantime_serde", default = "Dns::default_interval")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub interval: Duration,
    /// Whom to ask, as `IP:PORT`, in place of the system's servers.
    pub nameserver: Option<SocketAddr>,
}

impl Dns {
    fn default_interval() -> Duration {
        Duration::from_secs(1)
    }
}

/// An object to watch.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Kubernetes {
    /// The Service whose EndpointSlices list the replicas.
    pub service: Option<String>,
    /// The InferencePool whose pods are the replicas.
    pub inference_pool: Option<String>,
    /// The object's namespace, in place of the shim's own.
    pub namespace: Option<String>,
    /// Which of a Service's ports. By default the only one, or `http`.
    pub port: Option<Port>,
    /// The replicas speak https, with a certificate for this name.
    pub server_name: Option<String>,
    /// A file to use in place of the user's kubeconfig, or the pod's service account.
    pub kubeconfig: Option<String>,
}

/// A port of a Service.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(
    untagged,
    expecting = "give a port's name, or the number on which the pods listen"
)]
pub enum Port {
    /// As the pods listen on it.
    Number(u16),
    /// As the Service names it.
    Name(String),
}

impl Discovery {
    /// Its key in a document.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::Controller(_) => "controller",
            Self::File(_) => "file",
            Self::Dns(_) => "dns",
            Self::Kubernetes(_) => "kubernetes",
        }
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let checked = match self {
            Self::Api | Self::File(_) => Ok(()),
            Self::Controller(controller) => controller.validate(),
            Self::Dns(Dns { interval, .. }) => {
                super::document::require_interval("interval", *interval)
            }
            Self::Kubernetes(kubernetes) => kubernetes.validate(),
        };
        checked.map_err(|error| error.under(self.kind()))
    }
}

impl Controller {
    fn validate(&self) -> Result<(), ConfigError> {
        let is_plain = |uri: http::Uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
        };
        require(
            !self.url.contains('@'),
            "url",
            "cannot hold credentials; use `token`",
        )?;
        require(
            self.url.parse().is_ok_and(is_plain),
            "url",
            "write it like http://controller:9190",
        )?;
        require(
            self.pool.as_deref().is_none_or(is_pool_name),
            "pool",
            "is not a pool's name",
        )
    }
}

impl Kubernetes {
    fn validate(&self) -> Result<(), ConfigError> {
        require(
            self.service.is_some() != self.inference_pool.is_some(),
            "service",
            "give either this or inference_pool",
        )?;
        require(
            self.port.is_none() || self.service.is_some(),
            "port",
            "an InferencePool names its own ports",
        )?;
        // They go into paths and selectors as they are.
        let is_name = |name: &String| {
            is_pool_name(name) && !name.contains(|c: char| c == '_' || c.is_ascii_uppercase())
        };
        for (key, name) in [
            ("service", &self.service),
            ("inference_pool", &self.inference_pool),
            ("namespace", &self.namespace),
        ] {
            require(
                name.as_ref().is_none_or(is_name),
                key,
                "is not the name of a Kubernetes object",
            )?;
        }
        Ok(())
    }
}
