//! The schema's defaults and required keys match the parser's.

use serde_json::{Value, json};
use warmpath_core::config::gate::Gates;

use crate::rig::{SCHEMA, parse, parts, samples};

fn gates(gate: &Value) -> Result<Gates, String> {
    let document = json!({"discovery": "api", "prometheus": {"url": "http://p"}, "gate": gate});
    Ok(parse(&document)?.pools.remove(0).admission.gates)
}

#[test]
fn every_top_level_default_is_a_valid_value() {
    for (name, key) in SCHEMA["properties"].as_object().unwrap() {
        let mut document = json!({"replicas": ["http://a"]});
        if let Some(default) = key.get("default") {
            document[name] = default.clone();
            assert_eq!(parse(&document).err(), None, "{name}");
        }
    }
}

#[test]
fn gates_have_the_defaults_and_requirements_of_their_reader() {
    let samples = json!(samples());
    let written = parts(&samples);
    for kind in SCHEMA["definitions"]["Gate"]["properties"]["gate_type"]["enum"]
        .as_array()
        .unwrap()
    {
        let schema = &SCHEMA["definitions"][format!("Gate.{}", kind.as_str().unwrap())];
        let (_, sample) = written
            .iter()
            .find(|(_, part)| part["gate_type"] == *kind)
            .unwrap();
        let with = |gate: &Value, name: &str, value: &Value| {
            let mut gate = gate.clone();
            gate["gate_params"][name] = value.clone();
            gate
        };
        let required: Vec<String> =
            serde_json::from_value(schema["required"].clone()).unwrap_or_default();
        let least = required
            .iter()
            .fold(json!({"gate_type": kind}), |gate, name| {
                with(&gate, name, &sample["gate_params"][name])
            });
        let expected = gates(&least).unwrap();
        for (name, key) in schema["properties"].as_object().unwrap() {
            let found = gates(&with(&least, name, &key["default"])).ok();
            let expected = (!required.contains(name)).then_some(&expected);
            assert_eq!(found.as_ref(), expected, "{name} of {kind}");
        }
    }
}
