//! The configuration keys, from the JSON Schema.
//!
//! The top level gets a table, and so does every map that a key leads to. A map that several keys
//! share is listed once, under the first of them.

use std::collections::{BTreeMap, VecDeque};

use serde_json::Value;

use crate::markdown::{code, code_list, heading, paragraph, sentence, table};

/// The schema's definitions that are shown by name, because other parts of the manual explain them.
const NAMED_TYPES: [(&str, &str); 5] = [
    ("Bytes", "size"),
    ("Duration", "duration"),
    ("Policy", "[policy](policies.md)"),
    ("ReplicaUrl", "URL"),
    ("Secret", "[secret](#secrets)"),
];

/// What is said above the tables of some definitions.
#[rustfmt::skip]
const INTRODUCTIONS: [(&str, &str); 12] = [
    ("Alias", "Each [alias](aliases.md) maps to the name of a model, or to these keys."),
    ("AliasTarget", "Each entry of `targets` and `fallbacks` is the name of a model, or a map with these keys."),
    ("Bucket", "Each entry is one [bucket](buckets.md#buckets)."),
    ("Class", "Each entry is one [policy class](queues.md#policy-classes)."),
    ("Discovery", "Give exactly one of these [sources](discovery.md#sources)."),
    ("Gate", "See [Gates](gates.md) for what each type does."),
    ("Group", "The groups `plain`, `prefill` and `decode` all take these keys."),
    ("Objective", "Each objective's name maps to this key."),
    ("Pool", "Each entry takes the top-level keys of a pool, and also a name."),
    ("Profile", "In a policy file, each model's name maps to a profile of classes with these keys."),
    ("ReplicaConfig", "Each entry is a URL, or a map with these keys."),
    ("Tenant", "Each [tenant's](tenants.md) name maps to these keys."),
];

pub fn render() -> String {
    let schema = serde_json::to_value(warmpath_core::config::schema()).unwrap();
    let mut page = Page {
        schema: &schema,
        anchors: BTreeMap::new(),
        pending: VecDeque::new(),
    };
    let top_level = page.top_level();
    let mut sections = page.pending_sections();
    sections.push(page.parameters("policy_params", "Policy.", "A policy's parameters"));
    sections.push(page.parameters("gate_params", "Gate.", "A gate's parameters"));
    sections.sort_by_key(|section| {
        section
            .lines()
            .nth(1)
            .map(|title| title.replace(['#', '`'], ""))
    });
    top_level + &sections.concat()
}

struct Page<'a> {
    schema: &'a Value,
    /// The anchor of each definition's section.
    anchors: BTreeMap<&'a str, String>,
    /// The definitions that are linked to but not rendered yet, with the path of their key.
    pending: VecDeque<(String, &'a str)>,
}

impl<'a> Page<'a> {
    fn definition(&self, name: &str) -> &'a Value {
        &self.schema["definitions"][name]
    }

    fn top_level(&mut self) -> String {
        let pool = &self.definition("Pool")["properties"];
        let keys = self.keys(self.schema);
        let proxy_keys = keys.keys().filter(|key| pool.get(key).is_none());
        let scope = format!(
            "These keys apply to the whole proxy: {}. Every other key can also be set for one of several \
             [pools](discovery.md#several-pools).",
            code_list(proxy_keys)
        );
        heading(2, "Top-level keys") + &paragraph(&scope) + &self.table("", keys)
    }

    fn pending_sections(&mut self) -> Vec<String> {
        let mut sections = Vec::new();
        while let Some((path, name)) = self.pending.pop_front() {
            let mut keys = self.keys(self.definition(name));
            if name == "Pool" {
                keys.retain(|key, _| self.schema["properties"].get(key).is_none());
            }
            let mut section = heading(2 + usize::from(path.contains('.')), &code(&path));
            section.extend(lookup(&INTRODUCTIONS, name).map(paragraph));
            sections.push(section + &self.table(&format!("{path}."), keys));
        }
        sections
    }

    /// The keys under `key`, which depend on a type. Each type has a definition that starts with `prefix`.
    fn parameters(&mut self, key: &str, prefix: &str, subject: &str) -> String {
        let (mut sections, mut without_keys) = (String::new(), Vec::new());
        for (name, definition) in sorted(&self.schema["definitions"]) {
            let Some(kind) = name.strip_prefix(prefix) else {
                continue;
            };
            let keys = self.keys(definition);
            if keys.is_empty() {
                without_keys.push(kind);
                continue;
            }
            sections += &heading(3, &format!("`{key}` of `{kind}`"));
            sections += &self.table(&format!("{key}."), keys);
            sections.extend(self.pending_sections());
        }
        let introduction = format!(
            "{subject} depend on its type. There are none for {}.",
            code_list(without_keys)
        );
        heading(2, &code(key)) + &paragraph(&introduction) + &sections
    }

    /// The keys of a map. If `node` allows several maps, the keys of all of them.
    fn keys(&self, node: &'a Value) -> BTreeMap<&'a str, Key<'a>> {
        let forms = forms(node);
        let maps = forms.iter().filter(|form| form.get("properties").is_some());
        let is_one_map = maps.clone().count() == 1;
        let keys = maps.flat_map(|map| {
            sorted(&map["properties"])
                .into_iter()
                .map(move |(name, schema)| {
                    let description = schema.get("description").or(map.get("description"));
                    let key = Key {
                        schema,
                        description: description.and_then(Value::as_str).unwrap_or_default(),
                        is_required: is_one_map
                            && list(&map["required"]).iter().any(|key| key == name),
                    };
                    (name, key)
                })
        });
        keys.collect()
    }

    fn table(&mut self, parent: &str, keys: BTreeMap<&'a str, Key<'a>>) -> String {
        let rows = keys.into_iter().map(|(name, key)| {
            let path = format!("{parent}{name}");
            let default = match &key.schema["default"] {
                _ if key.is_required => "Required".into(),
                Value::Null => String::new(),
                value => literal(value),
            };
            let meaning = sentence(&path, key.description) + &self.choices(key.schema);
            [
                code(name),
                self.describe_type(&path, key.schema),
                default,
                meaning,
            ]
        });
        table(["Key", "Type", "Default", "Meaning"], rows)
    }

    /// What each of a key's fixed values means.
    fn choices(&self, node: &'a Value) -> String {
        let choices = forms(node).into_iter().map(|form| match reference(form) {
            Some(name) if lookup(&NAMED_TYPES, name).is_none() => {
                self.choices(self.definition(name))
            }
            _ => match form.get("const").zip(form["description"].as_str()) {
                Some((value, meaning)) => format!("<br>{}: {meaning}", literal(value)),
                None => String::new(),
            },
        });
        choices.collect()
    }

    fn describe_type(&mut self, path: &str, node: &'a Value) -> String {
        let mut types = self.types(path, node, None);
        types.dedup();
        match types.split_last() {
            Some((last, others)) if !others.is_empty() => {
                format!("{} or {last}", others.join(", "))
            }
            _ => types.concat(),
        }
    }

    /// Every type that `node` allows. `definition` is the name of `node`, if it has one.
    fn types(&mut self, path: &str, node: &'a Value, definition: Option<&'a str>) -> Vec<String> {
        let mut types = Vec::new();
        for form in forms(node) {
            if let Some(name) = reference(form) {
                match lookup(&NAMED_TYPES, name) {
                    Some(named) => types.push(named.into()),
                    None => types.extend(self.types(path, self.definition(name), Some(name))),
                }
            } else if let Some(value) = form.get("const") {
                types.push(literal(value));
            } else if let Some(values) = form["enum"].as_array() {
                // Beside documented constants, a bare list holds only their other spellings.
                if types.is_empty() {
                    let values = values
                        .iter()
                        .filter(|value| !value.is_null() && *value != "");
                    types.extend(values.map(literal));
                }
            } else if form.get("properties").is_some() {
                let definition = definition.expect("a map with keys has a definition");
                types.push(format!("[map](#{})", self.anchor(path, definition)));
            } else {
                types.extend(
                    json_types(form)
                        .into_iter()
                        .map(|kind| self.plain_type(path, form, kind)),
                );
            }
        }
        types
    }

    fn plain_type(&mut self, path: &str, form: &'a Value, kind: &str) -> String {
        let values = &form["additionalProperties"];
        match kind {
            "array" => format!("list of {}", self.describe_type(path, &form["items"])),
            "object" if values.is_object() => {
                format!("name → {}", self.describe_type(path, values))
            }
            "object" if path.ends_with("policy_params") => "[map](#policy_params)".into(),
            "object" if path.ends_with("gate_params") => "[map](#gate_params)".into(),
            "object" => "map".into(),
            "string" if self.is_duration(form) => "duration".into(),
            _ => kind.into(),
        }
    }

    /// A gate's durations do not refer to the definition, but extend its pattern.
    fn is_duration(&self, form: &Value) -> bool {
        let duration = self.definition("Duration")["pattern"].as_str().unwrap();
        form["pattern"]
            .as_str()
            .is_some_and(|pattern| pattern.contains(duration))
    }

    /// The anchor of a definition's section, which is queued if this is the first link to it.
    fn anchor(&mut self, path: &str, definition: &'a str) -> &str {
        self.anchors.entry(definition).or_insert_with(|| {
            self.pending.push_back((path.into(), definition));
            path.replace('.', "")
        })
    }
}

struct Key<'a> {
    schema: &'a Value,
    description: &'a str,
    is_required: bool,
}

/// The alternatives that `node` allows, or `node` itself if it has none.
fn forms(node: &Value) -> Vec<&Value> {
    let keywords = ["anyOf", "oneOf", "allOf"].into_iter();
    let alternatives = keywords.flat_map(|keyword| list(&node[keyword]));
    // Conditions only tie `policy_params` and `gate_params` to a type.
    let alternatives = alternatives.filter(|form| form.get("if").is_none());
    let forms = Vec::from_iter(alternatives.flat_map(forms));
    if forms.is_empty() { vec![node] } else { forms }
}

/// The JSON types of `form`, without null. A gate's parameter may also be written as a string, and
/// is shown with its first type only.
fn json_types(form: &Value) -> Vec<&str> {
    let types = list(&form["type"]).iter().chain([&form["type"]]);
    let mut types = Vec::from_iter(
        types
            .filter_map(Value::as_str)
            .filter(|kind| *kind != "null"),
    );
    if types.contains(&"string") {
        types.truncate(1);
    }
    types
}

fn reference(node: &Value) -> Option<&str> {
    node["$ref"].as_str()?.strip_prefix("#/definitions/")
}

fn lookup(texts: &[(&str, &'static str)], definition: &str) -> Option<&'static str> {
    let entry = texts.iter().find(|(name, _)| *name == definition);
    entry.map(|(_, text)| *text)
}

/// A value as one would write it in YAML.
fn literal(value: &Value) -> String {
    match value {
        Value::String(text) => code(text.replace(".0 ", "")),
        _ => code(value.to_string().trim_end_matches(".0")),
    }
}

fn list(node: &Value) -> &[Value] {
    node.as_array().map_or(&[], Vec::as_slice)
}

fn sorted(node: &Value) -> BTreeMap<&str, &Value> {
    let entries = node.as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.as_str(), value)).collect()
}
