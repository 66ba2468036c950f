//! The settings for per-request annotations and spans.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::checks::require_range;
use super::replica::Secret;
use crate::model::settings::{ConfigError, check_url, require};

/// Where to record a request's replica, pick reason, predicted cached tokens and queue wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Annotations {
    /// Whether to add the annotations to the reply as `x-warmpath-*` headers, which clients see.
    pub response_headers: bool,
    /// Whether to put the request's id, tenant, tokens, wait and attempts in Envoy's filter state,
    /// for its access log.
    pub access_log: bool,
    /// Whether to add llm-d's `x-llm-d-flow-queue-duration-ms` to the reply, which clients see.
    pub queue_duration_header: bool,
}

/// The export of OpenTelemetry spans.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tracing {
    /// An OTLP collector, such as `http://collector:4318`. Over HTTP, `/v1/traces` is appended.
    pub endpoint: String,
    /// The OTLP transport.
    #[serde(default)]
    pub protocol: OtlpProtocol,
    /// The share of the requests without a `traceparent` that start a trace, from 0 to 1. Other
    /// requests follow their caller's decision.
    #[serde(default = "default_sample_ratio")]
    pub sample_ratio: f64,
    /// The spans' `service.name`.
    #[serde(default = "default_service_name")]
    pub service_name: String,
    /// Headers for the collector, such as `{authorization: {env: OTLP_KEY}}`.
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
}

/// A transport of OTLP, under the name that `OTEL_EXPORTER_OTLP_PROTOCOL` has for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[non_exhaustive]
pub enum OtlpProtocol {
    /// Protobuf over HTTP, usually on port 4318.
    #[default]
    #[serde(rename = "http/protobuf")]
    Http,
    /// gRPC, usually on port 4317.
    #[serde(rename = "grpc")]
    Grpc,
}

impl Annotations {
    /// Whether annotations are recorded anywhere.
    pub fn are_wanted(self) -> bool {
        self.response_headers || self.access_log
    }
}

impl Tracing {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        check_url("endpoint", &self.endpoint)?;
        require_range("sample_ratio", self.sample_ratio, 0.0..=1.0)?;
        let is_name = |name: &String| name.parse::<http::HeaderName>().is_ok();
        require(
            self.headers.keys().all(is_name),
            "headers",
            "each key must be the name of a header",
        )
    }
}

fn default_sample_ratio() -> f64 {
    1.0
}

fn default_service_name() -> String {
    "warmpath".into()
}
