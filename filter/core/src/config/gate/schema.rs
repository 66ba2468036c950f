//! The JSON Schema of a gate, built from the tables that the parser uses.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::keys::{Absent, Format, describe};
use super::types::{GATE_KEYS, Gate, TYPES};
use crate::model::settings::Settings;
use crate::model::settings::schema::{Duration, define, reference, when};

/// A map or a list may be written as JSON in a text.
const JSON_TEXT: &str = r"^\s*[\[{]|^$";
const NUMBER_TEXT: &str = r"^\s*[-+]?[0-9.]+([Ee][-+]?[0-9]+)?\s*$|^$";

define!(Gate as "Gate", gate);

fn gate(generator: &mut SchemaGenerator) -> Schema {
    for (kind, _, keys) in TYPES {
        let params = map_of(kind, keys);
        generator
            .definitions_mut()
            .insert(definition(kind), params.into());
    }
    let mut gate = map_of("", GATE_KEYS);
    gate.insert("type".into(), json!(["object", "string"]));
    gate.insert("pattern".into(), JSON_TEXT.into());
    gate
}

/// The schema of the `keys` of a gate of this `kind`. The referring schema gives the JSON type.
fn map_of(kind: &str, keys: &[&str]) -> Schema {
    let mut map = json_schema!({"additionalProperties": false});
    let mut properties = Settings::new();
    for key in keys {
        let (format, absent, description) = describe(kind, key);
        if let Format::TypeOf(params_key) = format {
            map.insert("allOf".into(), params_by_type(key, params_key));
        }
        let mut value = value_of(format, absent != Absent::Required);
        value.insert("description".into(), description.into());
        if let Absent::Or(default) = absent {
            let default = serde_json::from_str(default).unwrap_or_else(|_| json!(default));
            value.insert("default".into(), default);
        }
        properties.insert((*key).into(), value.into());
    }
    map.insert("properties".into(), properties.into());
    let required = required(kind, keys);
    if !required.is_empty() {
        map.insert("required".into(), required.into());
    }
    map
}

fn required<'a>(kind: &str, keys: &[&'a str]) -> Vec<&'a str> {
    let is_required = |key: &&str| describe(kind, key).1 == Absent::Required;
    keys.iter().copied().filter(is_required).collect()
}

/// Checks the map under `params_key` against the type that `type_key` names.
fn params_by_type(type_key: &str, params_key: &str) -> Value {
    let rules = TYPES.iter().map(|(kind, _, keys)| {
        let mut rule = json_schema!({"properties": {params_key: reference(&definition(kind))}});
        if !required(kind, keys).is_empty() {
            rule.insert("required".into(), json!([params_key]));
        }
        when(type_key, kind, rule.into())
    });
    rules.collect()
}

/// An optional value may also be null or the empty text.
fn value_of(format: Format, is_optional: bool) -> Schema {
    let typed =
        |types: &[&'static str]| [types, if is_optional { &["null"] } else { &[] }].concat();
    let choice = |names: Vec<&str>| {
        let absent = [json!(""), json!(null)].into_iter().filter(|_| is_optional);
        json_schema!({"enum": Value::from_iter(names.into_iter().map(Value::from).chain(absent))})
    };
    let scalars = ["string", "number", "boolean"];
    match format {
        Format::Text | Format::Url | Format::Header => json_schema!({"type": typed(&scalars)}),
        Format::Number(..) => {
            json_schema!({"type": typed(&["number", "string"]), "pattern": NUMBER_TEXT})
        }
        Format::Count => {
            json_schema!({"type": typed(&["integer", "string"]), "minimum": 1, "pattern": NUMBER_TEXT})
        }
        Format::Flag => json_schema!({"type": typed(&["boolean", "string", "integer"])}),
        // Only 0 needs no unit.
        Format::Duration => json_schema!({"anyOf": [
            {"type": typed(&["string"]), "pattern": format!("{}|^$", Duration::PATTERN)},
            {"const": 0},
        ]}),
        Format::Choice(names) => choice(names.to_vec()),
        Format::TypeOf(_) => choice(TYPES.iter().map(|(kind, ..)| *kind).collect()),
        Format::Params => {
            json_schema!({"type": typed(&["object", "string"]), "pattern": JSON_TEXT})
        }
        Format::Labels => json_schema!({
            "type": typed(&["object", "string"]),
            "pattern": JSON_TEXT,
            "additionalProperties": {"type": scalars},
        }),
        Format::Gate => reference("Gate"),
        Format::Gates => json_schema!({
            "type": typed(&["array", "string"]),
            "pattern": JSON_TEXT,
            "items": reference("Gate"),
        }),
    }
}

fn definition(kind: &str) -> String {
    format!("Gate.{kind}")
}
