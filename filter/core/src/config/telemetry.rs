//! What the proxy tells of each request, if asked to.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{ConfigError, Secret};
use crate::model::settings::{check_url, require};

/// Where a request's replica, reason, predicted cached tokens and queue wait are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Annotations {
    /// In the reply's headers, which clients see.
    pub response_headers: bool,
    /// In Envoy's filter state, for its access log.
    pub access_log: bool,
}

/// The export of OpenTelemetry spans.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tracing {
    /// An OTLP collector, such as `http://collector:4318`.
    pub endpoint: String,
    /// How the shim speaks to it.
    #[serde(default)]
    pub protocol: OtlpProtocol,
    /// The share of the requests without a `traceparent` that start a trace.
    #[serde(default = "everything")]
    pub sample_ratio: f64,
    /// The spans' `service.name`.
    #[serde(default = "service_name")]
    pub service_name: String,
    /// Headers for the collector, such as its key.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
}

/// A transport of OTLP, under the name that `OTEL_EXPORTER_OTLP_PROTOCOL` has for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[non_exhaustive]
pub enum OtlpProtocol {
    /// Usually on port 4318.
    #[default]
    #[serde(rename = "http/protobuf")]
    Http,
    /// Usually on port 4317.
    #[serde(rename = "grpc")]
    Grpc,
}

impl Annotations {
    /// Whether they are written anywhere.
    pub fn are_wanted(self) -> bool {
        self.response_headers || self.access_log
    }
}

impl Tracing {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        check_url("endpoint", &self.endpoint)?;
        require(
            (0.0..=1.0).contains(&self.sample_ratio),
            "sample_ratio",
            "must be from 0 to 1",
        )?;
        let is_name = |name: &String| name.parse::<http::HeaderName>().is_ok();
        require(
            self.headers.keys().all(is_name),
            "headers",
            "each key must be the name of a header",
        )
    }
}

fn everything() -> f64 {
    1.0
}

fn service_name() -> String {
    "warmpath".into()
}
