//! The two maps that hold a pool's keys: the top level, and an entry of `pools`.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{check_policy_params, define};
use crate::config::admission::POLICY_KEYS;
use crate::config::classes::Classes;
use crate::config::{self, Settings, pool};

/// Stands for the top level.
pub(super) enum Document {}

define!(Document as "Warmpath configuration", |generator| {
    let mut keys = pool_keys(generator);
    keys.extend(keys_of::<config::Written>(generator));
    map_of(keys)
});

/// Stands for an entry of `pools`.
pub(crate) enum ListedPool {}

define!(ListedPool as "Pool", |generator| {
    let mut keys = pool_keys(generator);
    // What it leaves out is inherited from the top level.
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
    let mut keys = keys_of::<pool::Written>(generator);
    let mut pasted = keys_of::<Classes>(generator);
    keys.extend(
        POLICY_KEYS
            .iter()
            .filter_map(|key| pasted.remove_entry(*key)),
    );
    if let Some(models) = keys.get_mut("models") {
        *models = json!({
            "description": "A list of the models that always exist, or a pasted policy file's profiles by model.",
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
