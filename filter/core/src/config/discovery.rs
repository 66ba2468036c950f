//! Where a pool's replicas come from, if not from the document.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

use super::checks::{is_pool_name, require_interval};
use super::replica::{ReplicaUrl, Secret};
#[cfg(feature = "schema")]
use crate::model::settings::schema;
use crate::model::settings::{ConfigError, require};

/// A live source of replicas.
#[derive(Clone, Debug, PartialEq, Deserialize, strum::IntoStaticStr)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Discovery {
    /// Replicas are set through the admin API.
    Api,
    /// Follows a server that speaks the long-poll protocol, such as another shim.
    Controller(Controller),
    /// The path of a file that lists the replicas. It is watched for changes.
    File(String),
    /// Uses every address of a DNS name.
    Dns(Dns),
    /// Watches a Kubernetes Service or InferencePool.
    Kubernetes(Kubernetes),
}

/// A controller to follow.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Controller {
    /// The controller's base URL, such as `http://controller:9190`.
    pub url: String,
    /// The controller's name for the pool. By default, this pool's name.
    pub pool: Option<String>,
    /// A bearer token for the controller.
    pub token: Option<Secret>,
}

/// A name to resolve.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Dns {
    /// A URL with the name to resolve, and with the replicas' scheme and port.
    pub url: ReplicaUrl,
    /// How often the name is resolved, from `10ms` to `10m`.
    #[serde(with = "humantime_serde", default = "Dns::default_interval")]
    #[cfg_attr(feature = "schema", schemars(with = "schema::Duration"))]
    pub interval: Duration,
    /// The DNS server, as `IP:PORT`. By default, the system's servers.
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
    /// The Service whose EndpointSlices list the replicas. Give this or `inference_pool`.
    pub service: Option<String>,
    /// The InferencePool whose pods are the replicas. Give this or `service`.
    pub inference_pool: Option<String>,
    /// The namespace of the Service or InferencePool. By default, the shim's own.
    pub namespace: Option<String>,
    /// The name of a Service's port, or the number on which its pods listen. By default the only
    /// port, or the one named `http`.
    pub port: Option<Port>,
    /// If set, the replicas speak https, with a certificate for this name.
    pub server_name: Option<String>,
    /// The path of a kubeconfig. By default the user's, or else the pod's service account.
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
    /// The number on which the pods listen.
    Number(u16),
    /// The port's name in the Service.
    Name(String),
}

impl Discovery {
    /// The source's key in a document.
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let checked = match self {
            Self::Api | Self::File(_) => Ok(()),
            Self::Controller(controller) => controller.validate(),
            Self::Dns(Dns { interval, .. }) => require_interval("interval", *interval),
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
        // The names go into paths and selectors without escaping.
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
