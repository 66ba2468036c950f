//! The document's JSON Schema, for editors and for the manual's table of keys.
//!
//! It is derived from the types that read the document, whose doc comments become its descriptions.
//! It checks keys, types and choices. Most ranges, and rules between keys, are left to the parser.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::admission::RawAdmission;
use super::aliases::{Alias, AliasTarget, ModelOrMap};
use super::buckets::RawPlacement;
use super::classes::Classes;
use super::document::POLICY_KEYS;
use super::pool::PoolConfig;
use super::replica::{ReplicaConfig, ReplicaUrl, UrlOrMap};
use super::top_level::Config;
use crate::inspect::route::AllowedControlRoutes;
use crate::model::settings::Settings;
use crate::model::settings::schema::define;
use crate::policy::schema::check_policy_params;

/// The JSON Schema of the document, in draft 7, which editors support best.
pub fn schema() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(tidy));
    let generator = settings.into_generator();
    let mut schema = generator.into_root_schema_for::<Document>().to_value();
    // Otherwise the order depends on whether some crate turns on serde_json's `preserve_order`.
    schema.sort_all_objects();
    schema
}

/// Puts descriptions on one line, and drops noise such as the format `uint32` or an empty default.
fn tidy(schema: &mut Schema) {
    schema.remove("format");
    schema.remove("writeOnly");
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    let empty = [json!(null), json!(""), json!([]), json!({})];
    if schema
        .get("default")
        .is_some_and(|default| empty.contains(default))
    {
        schema.remove("default");
    }
}

define!(ReplicaUrl as "ReplicaUrl", |_| json_schema!({
    "description": "An http or https URL, such as `http://gpu-1:8000`. An IPv6 address goes in brackets. A final `/v1` is ignored.",
    "type": "string",
    "pattern": r"^\s*[Hh][Tt][Tt][Pp][Ss]?://",
}));

define!(UrlOrMap as "Replica", |generator| json_schema!({
    "anyOf": [generator.subschema_for::<ReplicaUrl>(), generator.subschema_for::<ReplicaConfig>()],
}));

define!(ModelOrMap<Alias> as "ModelOrAlias", |generator| json_schema!({
    "anyOf": [{"type": "string"}, generator.subschema_for::<Alias>()],
}));

define!(ModelOrMap<AliasTarget> as "ModelOrTarget", |generator| json_schema!({
    "anyOf": [{"type": "string"}, generator.subschema_for::<AliasTarget>()],
}));

define!(AllowedControlRoutes as "AllowedControlRoutes", |_| json_schema!({
    "type": ["boolean", "array"],
    "items": {"description": "A method and a path, such as `POST /flush_cache` or `GET /v1/files/{id}`. A path alone is open to any method.", "type": "string"},
}));

/// Stands for the top level.
enum Document {}

define!(Document as "Warmpath configuration", |generator| {
    let mut keys = pool_keys(generator);
    keys.extend(keys_of::<Config>(generator));
    if let Some(Value::Object(pools)) = keys.get_mut("pools") {
        pools.insert("items".into(), generator.subschema_for::<ListedPool>().into());
    }
    map_of(keys)
});

/// Stands for an entry of `pools`.
enum ListedPool {}

define!(ListedPool as "Pool", |generator| {
    let mut keys = pool_keys(generator);
    // A key that a pool leaves out is inherited from the top level.
    for key in keys.values_mut().filter_map(Value::as_object_mut) {
        key.remove("default");
    }
    let name = "The pool's name: up to 128 letters, digits, `_`, `.` and `-`.";
    keys.insert("name".into(), json!({"description": name, "type": "string"}));
    let mut pool = map_of(keys);
    pool.insert("required".into(), json!(["name"]));
    pool
});

fn map_of(keys: Settings) -> Schema {
    let mut map = json_schema!({
        "type": "object",
        "properties": keys,
        "additionalProperties": false,
    });
    check_policy_params(&mut map);
    map
}

/// A pool's own keys, and those of a policy file that is pasted among them.
fn pool_keys(generator: &mut SchemaGenerator) -> Settings {
    let mut keys = keys_of::<PoolConfig>(generator);
    keys.extend(keys_of::<RawPlacement>(generator));
    keys.extend(keys_of::<RawAdmission>(generator));
    let mut pasted = keys_of::<Classes>(generator);
    keys.extend(
        POLICY_KEYS
            .iter()
            .filter_map(|key| pasted.remove_entry(*key)),
    );
    if let Some(models) = keys.get_mut("models") {
        *models = json!({
            "description": "A list of models that exist even while no replica lists them; a replica that lists none serves these. Or a map, as in a pasted policy file: each model's own profile of classes.",
            "anyOf": [models, pasted.remove("models")],
        });
    }
    keys
}

/// The keys of `T`. Any may be null, which at these levels counts as absent.
fn keys_of<T: JsonSchema>(generator: &mut SchemaGenerator) -> Settings {
    let Some(Value::Object(mut keys)) = T::json_schema(generator).remove("properties") else {
        return Settings::new();
    };
    keys.values_mut()
        .filter_map(Value::as_object_mut)
        .for_each(allow_null);
    keys
}

/// A key with neither a reference nor a single type is an `Option`, which allows it already.
fn allow_null(key: &mut Settings) {
    if let Some(target) = key.remove("$ref") {
        key.insert("anyOf".into(), json!([{"$ref": target}, {"type": "null"}]));
    }
    if let Some(kind @ Value::String(_)) = key.get_mut("type") {
        *kind = json!([kind, "null"]);
    }
    if let Some(Value::Array(choices)) = key.get_mut("enum") {
        choices.push(Value::Null);
    }
}
