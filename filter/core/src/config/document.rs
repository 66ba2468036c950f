//! Parses a document's bytes into a map of settings.

use serde_json::Value;

use crate::model::settings::{ConfigError, Settings, require};

/// The largest document that is read.
pub const MAX_DOCUMENT_BYTES: usize = 4 << 20;

/// The keys of a policy file, apart from `models`.
pub(super) const POLICY_KEYS: [&str; 7] = [
    "default_policy_class",
    "default_policy_family",
    "uncached_isl_buckets",
    "policy_classes",
    "worker_selection",
    "router",
    "request_classifier",
];

/// The keys that must hold maps. Serde would also fill their structs from a list, by position.
const MAP_KEYS: [&str; 10] = [
    "admission",
    "annotations",
    "autoscaling",
    "envoy",
    "peers",
    "picker",
    "prometheus",
    "redis",
    "tenants",
    "tracing",
];

/// A file that is neither UTF-8, nor UTF-16 with a byte-order mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {0} is not text in a known encoding; save it as UTF-8")]
pub struct NotText(usize);

/// Decodes UTF-8, or UTF-16 with a byte-order mark, as PowerShell writes it. The mark is dropped.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a mark is read as UTF-8 with NULs.
    match text.split_once(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some((before, _)) => Err(NotText(before.split('\n').count())),
        // Concatenated files have a mark at the start of each part.
        None => Ok(text.replace("\n\u{feff}", "\n")),
    }
}

/// Parses a YAML or JSON file, [however it was saved](decode_text). An empty file is an empty map.
pub fn parse_document(bytes: &[u8]) -> Result<Value, ConfigError> {
    check_size(bytes)?;
    parse_text(&decode_text(bytes).map_err(|error| ConfigError::Syntax(error.to_string()))?)
}

pub(super) fn check_size(bytes: &[u8]) -> Result<(), ConfigError> {
    let error = || ConfigError::Syntax("the document is larger than the limit of 4 MiB".into());
    (bytes.len() <= MAX_DOCUMENT_BYTES)
        .then_some(())
        .ok_or_else(error)
}

pub(super) fn parse_text(text: &str) -> Result<Value, ConfigError> {
    match serde_saphyr::from_str(text) {
        Ok(Value::Null) => Ok(Value::Object(Default::default())),
        Ok(document) => Ok(document),
        Err(error) => url_lines(text).ok_or_else(|| syntax_error(text, &error)),
    }
}

/// Reads a list of URLs, one a line. To YAML that is one string, which a comment would end.
fn url_lines(text: &str) -> Option<Value> {
    let words = text.split(['\n', '\r']).flat_map(|line| {
        line.split_whitespace()
            .take_while(|word| !word.starts_with('#'))
    });
    let urls = Vec::from_iter(words).join(" ");
    (urls.starts_with("http://") || urls.starts_with("https://")).then(|| urls.into())
}

fn syntax_error(text: &str, error: &serde_saphyr::Error) -> ConfigError {
    let mut cause = error
        .without_snippet()
        .render_with_formatter(&serde_saphyr::UserMessageFormatter)
        .replace('\n', " ");
    // The parser reads these mistakes as text, and fails only on a later line.
    let failed_at = error.location().map_or(0, |place| place.line());
    let suspect = (1..=failed_at)
        .zip(text.lines())
        .find_map(|(number, line)| {
            let hint = match line.trim_start() {
                code if code.starts_with("//") => "is not a YAML comment; start it with #",
                code if !code.starts_with('#') && line.contains('\u{a0}') => {
                    "has a no-break space; type a plain one"
                }
                _ => return None,
            };
            Some(format!("; line {number} {hint}"))
        });
    cause.extend(suspect);
    ConfigError::Syntax(format!("not valid YAML or JSON: {cause}"))
}

/// The keys that are set in a map of settings, with a pasted policy file under `policy_config`.
pub(super) fn settings(written: &Value) -> Result<Settings, ConfigError> {
    let Value::Object(mut settings) = written.clone() else {
        let message = "it must be a map of settings, such as `replicas: [http://gpu-1:8000]`";
        return Err(ConfigError::Syntax(message.into()));
    };
    // A list whose items are all commented out is null.
    settings.retain(|_, value| !value.is_null());
    for key in MAP_KEYS {
        require(
            settings.get(key).is_none_or(Value::is_object),
            key,
            "must be a map of settings",
        )?;
    }
    gather_policy_keys(&mut settings)?;
    Ok(settings)
}

/// Moves a policy file that was pasted into the top level under `policy_config`.
fn gather_policy_keys(settings: &mut Settings) -> Result<(), ConfigError> {
    // The document's own `models` is a list.
    let models = settings
        .get("models")
        .is_some_and(Value::is_object)
        .then_some("models");
    let pasted: Settings = POLICY_KEYS
        .into_iter()
        .chain(models)
        .filter_map(|key| settings.remove_entry(key))
        .collect();
    let Some(key) = pasted.keys().next().cloned() else {
        return Ok(());
    };
    match settings.insert("policy_config".into(), pasted.into()) {
        None => Ok(()),
        Some(_) => Err(ConfigError::at(
            key,
            "a policy file is also given in policy_config; keep one",
        )),
    }
}
