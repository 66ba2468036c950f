//! The values that are read by hand, or by another crate.

use schemars::{Schema, json_schema};
use serde_json::{Value, json};

use super::define;
use crate::config::{ReplicaConfig, ReplicaUrl, replica};
use crate::inspect::route::AllowedControlRoutes;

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
