//! The values that are read by hand, or by another crate.

use schemars::{Schema, json_schema};
use serde_json::{Value, json};

use super::define;
use crate::config::{ReplicaConfig, ReplicaUrl, replica};
use crate::inspect::route::AllowedControlRoutes;

/// Stands for a duration that `humantime` reads.
pub(crate) enum Duration {}

impl Duration {
    /// It leaves the names of units, of which there are dozens, to the parser.
    pub const PATTERN: &str = r"^(0|\s*([0-9][0-9.\s]*[A-Za-zµ]+\s*)+)$";
}

define!(Duration as "Duration", |_| json_schema!({
    "description": "A duration, such as `500ms`, `30s` or `1h30m`.",
    "type": "string",
    "pattern": Duration::PATTERN,
}));

/// Stands for a `ByteSize`.
pub(crate) enum Bytes {}

define!(Bytes as "Bytes", |_| json_schema!({
    "description": "A number of bytes, or a size such as `32MiB` or `1.5GB`.",
    "type": ["integer", "string"],
    "minimum": 0,
    "pattern": r"^\+?[0-9.]+\s*[A-Za-z]*$",
}));

define!(ReplicaUrl as "ReplicaUrl", |_| json_schema!({
    "description": "An http or https URL, such as `http://gpu-1:8000`. A final `/v1` is ignored.",
    "type": "string",
    "pattern": r"^\s*[Hh][Tt][Tt][Pp][Ss]?://",
}));

define!(replica::Written as "Replica", |generator| json_schema!({
    "anyOf": [generator.subschema_for::<ReplicaUrl>(), generator.subschema_for::<ReplicaConfig>()],
}));

define!(AllowedControlRoutes as "AllowedControlRoutes", |_| json_schema!({
    "type": ["boolean", "array"],
    "items": {"description": "A method and a path, such as `POST /flush_cache` or `GET /v1/files/{id}`. A path alone is open to any method.", "type": "string"},
}));

/// Schemars does not read serde's `alias`.
pub(crate) fn add_slo_aliases(schema: &mut Schema) {
    if let Some(Value::Array(variants)) = schema.get_mut("oneOf") {
        variants.push(json!({"enum": ["Disabled", "SloFirst", "BestEffort"]}));
    }
}
