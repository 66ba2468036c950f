//! The JSON Schema of the policies' names, and of each policy's `policy_params`.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::catalog::PolicyChoice;
use crate::model::settings::schema::{define, reference, when};

define!(PolicyChoice as "Policy", names);

fn names(generator: &mut SchemaGenerator) -> Schema {
    let mut names = Vec::new();
    for (name, generate) in PolicyChoice::SCHEMAS {
        let mut params = generate(generator);
        names.push(json!({"const": name, "description": params.remove("description")}));
        // The key itself says whether it may be null.
        params.remove("type");
        generator
            .definitions_mut()
            .insert(definition(name), params.into());
    }
    names.push(json!({"type": "string", "description": "A policy that your own build registers."}));
    json_schema!({"anyOf": names})
}

/// Checks a map's `policy_params` against its built-in `policy`, or the default policy.
pub(crate) fn check_policy_params(schema: &mut Schema) {
    let names = PolicyChoice::SCHEMAS.iter();
    let mut rules = Vec::from_iter(names.map(|(name, _)| when("policy", name, params_of(name))));
    if let Some(Value::String(default)) = schema.pointer("/properties/policy/default") {
        let is_absent = json!({"properties": {"policy": {"type": "null"}}});
        rules.push(json!({"if": is_absent, "then": params_of(default)}));
    }
    schema.insert("allOf".into(), rules.into());
}

fn params_of(policy: &str) -> Value {
    json!({"properties": {"policy_params": reference(&definition(policy))}})
}

fn definition(policy: &str) -> String {
    format!("Policy.{policy}")
}
