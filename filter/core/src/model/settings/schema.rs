//! Building blocks for the JSON Schema of settings.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

/// Makes a schema, and gives the generator the definitions that it refers to.
pub(crate) type Generate = fn(&mut SchemaGenerator) -> Schema;

/// Gives a type the schema that an expression makes, under a name among the definitions.
macro_rules! define {
    ($type:ty as $name:literal, $generate:expr) => {
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                $name.into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let generate: $crate::model::settings::schema::Generate = $generate;
                generate(generator)
            }
        }
    };
}
pub(crate) use define;

/// Stands for a duration that `humantime` reads.
pub(crate) enum Duration {}

impl Duration {
    /// The pattern does not check the names of units, of which there are dozens.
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

/// A rule that holds for a map whose `key` is `value`.
pub(crate) fn when(key: &str, value: &str, rule: Value) -> Value {
    json!({"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": rule})
}

/// A reference to the definition with this name.
pub(crate) fn reference(name: &str) -> Schema {
    Schema::new_ref(format!("#/definitions/{name}"))
}
