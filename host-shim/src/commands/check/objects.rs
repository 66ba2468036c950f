//! Reads Kubernetes objects. Only what Warmpath reads or depends on is checked, and the other
//! fields are left to the API server.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use warmpath_core::config::parse_document;

use super::report::{Report, counted};
use crate::discovery;
use crate::envoy::Node;

/// The strings in which Istio takes more YAML.
const EMBEDDED: [&str; 3] = [
    "/data/deployment",
    "/data/horizontalPodAutoscaler",
    "/spec/infrastructure/annotations/proxy.istio.io~1config",
];

pub struct Object {
    pub kind: String,
    /// Its kind and name, as in `Gateway llm`.
    pub label: String,
    pub value: Value,
}

impl Object {
    fn read(mut value: Value, number: usize) -> Result<Self> {
        let text = |pointer: &str| {
            let key = pointer[1..].replace('/', ".");
            let text = value.pointer(pointer).and_then(Value::as_str);
            let text = text
                .with_context(|| format!("document {number}: {key}: must be set, to a string"))?;
            anyhow::Ok(text.escape_debug().to_string())
        };
        text("/apiVersion")?;
        let kind = text("/kind")?;
        let label = format!("{kind} {}", text("/metadata/name")?);
        for pointer in EMBEDDED {
            if let Some(place) = value.pointer_mut(pointer)
                && let Some(text) = place.as_str()
            {
                let key = pointer[1..].replace('/', ".").replace("~1", "/");
                *place =
                    parse_document(text.as_bytes()).with_context(|| format!("{label}: {key}"))?;
            }
        }
        discovery::check_spec(&kind, &value["spec"]).with_context(|| label.clone())?;
        Ok(Self { kind, label, value })
    }

    /// Every value in it, each after its place, as in `Gateway llm: spec.listeners[0]`.
    pub fn fields(&self) -> impl Iterator<Item = (String, Node<'_>)> {
        let nodes = Node(&self.value).descendants().into_iter();
        nodes.map(|(path, node)| {
            (
                format!("{}: {}", self.label, path.trim_start_matches('.')),
                node,
            )
        })
    }

    /// Those of its fields whose path ends with one of `keys`.
    pub fn find<'a>(&'a self, keys: &'a [&str]) -> impl Iterator<Item = (String, Node<'a>)> {
        let fields = self.fields().filter(|(_, node)| !node.is_absent());
        fields.filter(|(place, _)| keys.iter().any(|key| place.ends_with(key)))
    }
}

pub fn read(documents: Vec<Value>) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for (mut document, number) in documents.into_iter().zip(1..) {
        let is_list = document["kind"] == "List";
        let items = match document.get_mut("items").filter(|_| is_list) {
            Some(Value::Array(items)) => std::mem::take(items),
            _ => vec![document],
        };
        for item in items {
            objects.push(Object::read(item, number)?);
        }
    }
    ensure!(!objects.is_empty(), "the list has no items");
    Ok(objects)
}

pub fn describe(objects: &[Object], report: &mut Report) {
    let count = counted(objects.len(), "object", "objects");
    report.valid(format!(
        "what Warmpath needs of {count}; `kubectl apply --dry-run=server` checks the other fields"
    ));
}
