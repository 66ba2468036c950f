//! Reads Envoy's YAML as leniently as Envoy does.

use serde_json::Value;

/// A place in the YAML that may be absent. Keys match in either of protobuf's spellings.
#[derive(Clone, Copy)]
pub struct Node<'a>(pub &'a Value);

impl<'a> Node<'a> {
    /// Follows a path such as `eds_cluster_config/eds_config`.
    pub fn get(self, path: &str) -> Self {
        path.split('/').fold(self, |node, key| {
            let key = key.replace('_', "");
            let mut entries = node.0.as_object().into_iter().flatten();
            let found = entries.find(|(name, _)| name.replace('_', "").eq_ignore_ascii_case(&key));
            Self(found.map_or(&Value::Null, |(_, value)| value))
        })
    }

    /// A list's items. Envoy also takes a single item in place of a list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        match self.0 {
            Value::Array(items) => &items[..],
            Value::Null => &[],
            single => std::slice::from_ref(single),
        }
        .iter()
        .map(Self)
    }

    /// This node and all that is below it, each with its path from here, such as `.spec.rules[0]`.
    pub fn descendants(self) -> Vec<(String, Self)> {
        let (mut found, mut next) = (vec![(String::new(), self)], 0);
        while let Some((path, node)) = found.get(next).cloned() {
            let entries = node.0.as_object().into_iter().flatten();
            found.extend(entries.map(|(key, value)| (format!("{path}.{key}"), Self(value))));
            let items = node.0.as_array().into_iter().flatten().enumerate();
            found.extend(items.map(|(index, value)| (format!("{path}[{index}]"), Self(value))));
            next += 1;
        }
        found
    }

    pub fn is_absent(self) -> bool {
        self.0.is_null()
    }

    pub fn text(self) -> Option<&'a str> {
        self.0.as_str()
    }

    pub fn number(self) -> Option<f64> {
        self.0.as_f64().or_else(|| self.text()?.parse().ok())
    }

    /// A time-out in seconds. Envoy takes zero to mean none.
    pub fn timeout(self) -> Option<f64> {
        let from_text = || self.text()?.strip_suffix('s')?.parse().ok();
        match self.get("seconds").number().or_else(from_text)? {
            0.0 => Some(f64::INFINITY),
            seconds => Some(seconds),
        }
    }

    /// Whether `text` occurs anywhere below.
    pub fn mentions(self, text: &str) -> bool {
        self.0.to_string().contains(text)
    }
}
