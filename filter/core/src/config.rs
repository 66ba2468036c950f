//! The configuration document: YAML or JSON, the same for the filter and the shim.
//!
//! The doc comments of the deserialised fields become the JSON Schema's descriptions and the
//! manual's table of keys, so they are written for operators. A `Raw…` type holds settings before
//! validation.

mod admission;
mod aliases;
mod autoscaling;
mod batch;
pub mod buckets;
mod checks;
pub mod classes;
mod discovery;
mod document;
mod dynamo;
pub mod gate;
mod pool;
mod protobuf_struct;
mod replica;
#[cfg(feature = "schema")]
mod schema;
mod services;
mod targets;
mod telemetry;
mod tenants;
mod top_level;

pub use self::admission::{Admission, MAX_QUEUED_REQUESTS, Objective};
pub use self::aliases::{Alias, AliasTarget, LiveAliases, MAX_ALIASES, Rewrites, WILDCARD};
pub use self::autoscaling::Autoscaling;
pub use self::batch::BatchSlowdown;
pub use self::checks::is_pool_name;
pub use self::discovery::{Controller, Discovery, Dns, Kubernetes, Port};
pub use self::document::{MAX_DOCUMENT_BYTES, NotText, decode_text, parse_document};
pub use self::pool::{PoolConfig, PrefillProtocol};
pub use self::replica::{KvEvents, ReplicaConfig, ReplicaUrl, Secret};
#[cfg(feature = "schema")]
pub use self::schema::schema;
pub use self::services::{Peers, Prometheus, Redis};
pub use self::targets::Targets;
pub use self::telemetry::{Annotations, OtlpProtocol, Tracing};
pub use self::tenants::Tenants;
pub use self::top_level::{Config, DEFAULT_POOL, MAX_POOLS, Picker, Wiring};
pub use crate::model::settings::{ConfigError, Settings};
