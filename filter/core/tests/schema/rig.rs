//! Runs a document through the parser and the schema, and visits all its parts.

use std::sync::LazyLock;

use boon::{Compiler, SchemaIndex, Schemas};
use serde_json::Value;
use warmpath_core::config::{self, Config, parse_document};

pub static SCHEMA: LazyLock<Value> = LazyLock::new(config::schema);

// Compiling also checks the schema against that of its draft.
static VALIDATOR: LazyLock<(Schemas, SchemaIndex)> = LazyLock::new(|| {
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler
        .add_resource("urn:warmpath", SCHEMA.clone())
        .unwrap();
    let index = compiler.compile("urn:warmpath", &mut schemas).unwrap();
    (schemas, index)
});

pub fn validate(document: &Value) -> Result<(), String> {
    let (schemas, index) = &*VALIDATOR;
    schemas
        .validate(document, *index)
        .map_err(|error| format!("{error:#}"))
}

pub fn parse(document: &Value) -> Result<Config, String> {
    Config::from_document(document).map_err(|error| error.to_string())
}

pub fn yaml(text: &str) -> Value {
    parse_document(text.as_bytes()).unwrap()
}

/// Valid documents that between them have every key.
pub fn samples() -> Vec<Value> {
    serde_json::from_value(yaml(include_str!("samples.yaml"))).unwrap()
}

/// `value` and everything in it, each with its JSON pointer.
pub fn parts(value: &Value) -> Vec<(String, &Value)> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, child)| (key.clone(), child))
            .collect(),
        Value::Array(list) => (0..)
            .map(|index: u32| index.to_string())
            .zip(list)
            .collect(),
        _ => Vec::new(),
    };
    let mut all = vec![(String::new(), value)];
    for (step, child) in children {
        let inner = parts(child).into_iter();
        all.extend(inner.map(|(pointer, part)| (format!("/{step}{pointer}"), part)));
    }
    all
}

/// Every key that the schema declares, at any depth, with its own schema.
pub fn declared_keys() -> Vec<(&'static String, &'static Value)> {
    let maps = parts(&SCHEMA).into_iter().map(|(_, part)| part);
    maps.filter(|map| map["additionalProperties"] == false)
        .filter_map(|map| Some((map, map["properties"].as_object()?)))
        .flat_map(|(map, keys)| {
            // The one key of an enum's variant is described on the map around it.
            let is_variant =
                keys.len() == 1 && keys.values().all(|key| key.get("description").is_none());
            keys.iter()
                .map(move |(name, key)| (name, if is_variant { map } else { key }))
        })
        .collect()
}
