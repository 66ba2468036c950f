//! The document's JSON Schema, for editors.
//!
//! It is derived from the types that read the document, whose doc comments become its tooltips. It
//! checks keys, types and choices. Most ranges, and rules between keys, are left to the parser.

mod forms;
mod policies;
mod pools;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};

pub(crate) use self::forms::add_slo_aliases;
pub(crate) use self::policies::check_policy_params;
pub(super) use self::pools::ListedPool;
pub(crate) use crate::model::settings::schema::{Bytes, Duration, define};

/// The JSON Schema of the document, in draft 7, which editors support best.
pub fn schema() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(tidy));
    let generator = settings.into_generator();
    let mut schema = generator
        .into_root_schema_for::<pools::Document>()
        .to_value();
    // Otherwise the order depends on whether some crate turns on serde_json's `preserve_order`.
    schema.sort_all_objects();
    schema
}

/// A rule that holds for a map whose `key` is `value`.
pub(crate) fn when(key: &str, value: &str, rule: Value) -> Value {
    json!({"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": rule})
}

/// A reference to the definition with this name.
pub(crate) fn reference(name: &str) -> Schema {
    Schema::new_ref(format!("#/definitions/{name}"))
}

/// Drops what tells a user nothing, such as the format `uint32` or an empty default.
fn tidy(schema: &mut Schema) {
    schema.remove("format");
    schema.remove("writeOnly");
    let empty = [json!(null), json!(""), json!([]), json!({})];
    if schema
        .get("default")
        .is_some_and(|default| empty.contains(default))
    {
        schema.remove("default");
    }
}
