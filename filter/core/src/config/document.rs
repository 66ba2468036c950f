//! From bytes to typed settings, with errors of one line that name the place and the cure.

use std::time::Duration;

use serde_json::Value;

use super::text::decode_text;
use crate::model::settings::{ConfigError, Settings, require};

/// The largest document that is read.
pub const MAX_DOCUMENT_BYTES: usize = 4 << 20;

/// The keys whose values serde would also fill from a list, by position.
const MAP_KEYS: [&str; 8] = [
    "admission",
    "annotations",
    "autoscaling",
    "envoy",
    "peers",
    "prometheus",
    "redis",
    "tracing",
];

pub(crate) fn require_name(key: &str, name: &str) -> Result<(), ConfigError> {
    require(
        super::is_pool_name(name),
        key,
        "give one of up to 128 letters, digits, `_`, `.` and `-`",
    )
}

pub(super) fn require_interval(key: &str, interval: Duration) -> Result<(), ConfigError> {
    let intervals = Duration::from_millis(10)..=Duration::from_secs(600);
    require(
        intervals.contains(&interval),
        key,
        "must be between 10ms and 10m",
    )
}

/// Parses YAML or JSON, [however it was saved](decode_text). An empty text is an empty map.
pub fn parse_document(bytes: &[u8]) -> Result<Value, ConfigError> {
    if bytes.len() > MAX_DOCUMENT_BYTES {
        return Err(ConfigError::Syntax(
            "the document is larger than the limit of 4 MiB".into(),
        ));
    }
    let text = decode_text(bytes).map_err(|error| ConfigError::Syntax(error.to_string()))?;
    match serde_saphyr::from_str(&text) {
        Ok(Value::Null) => Ok(Value::Object(Default::default())),
        Ok(document) => Ok(document),
        Err(error) => url_lines(&text).ok_or_else(|| syntax_error(&text, &error)),
    }
}

/// To YAML, URLs on lines of their own are one string, which a comment between them would end.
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
    // The parser takes these for text, and stumbles only over what follows.
    let stumbled = error.location().map_or(0, |place| place.line());
    let suspect = (1..=stumbled).zip(text.lines()).find_map(|(number, line)| {
        let flaw = match line.trim_start() {
            code if code.starts_with("//") => "is no comment; start it with #",
            code if !code.starts_with('#') && line.contains('\u{a0}') => {
                "has a no-break space; type a plain one"
            }
            _ => return None,
        };
        Some(format!("; line {number} {flaw}"))
    });
    cause.extend(suspect);
    ConfigError::Syntax(format!("not valid YAML or JSON: {cause}"))
}

/// The keys that are set in a map of settings.
pub(super) fn settings(written: &Value) -> Result<Settings, ConfigError> {
    let Value::Object(mut settings) = written.clone() else {
        let cure = "it must be a map of settings, such as `replicas: [http://gpu-1:8000]`";
        return Err(ConfigError::Syntax(cure.into()));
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
    super::admission::gather_policy_keys(&mut settings)?;
    Ok(settings)
}
