//! Reads a gate's parameters as leniently as llm-d does, except that an unknown key is an error.
//!
//! Null and the empty string count as absent. Numbers, maps and lists may be written as strings.

use std::collections::BTreeMap;
use std::time::Duration;

use humantime_serde::re::humantime::parse_duration;
use serde_json::Value;

use super::keys::{Absent, Format, describe};
use crate::model::settings::{ConfigError, Settings, check_url, require, unknown};

const MAX_TEXT_BYTES: usize = 64 << 10;
/// Doubles, and so Redis's scripts, count exactly up to about nine times this.
const MAX_COUNT: f64 = 1e15;

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// Parameters that have the right formats, with their defaults filled in.
pub(super) struct Params(Settings);

impl Params {
    /// Validates the parameters of a gate of type `kind`, which has these `keys`.
    pub fn new(raw: &Value, kind: &str, keys: &[&str]) -> Result<Self> {
        let mut raw = match structure(raw).map_err(ConfigError::Syntax)? {
            Value::Object(raw) => raw,
            Value::Null => Settings::new(),
            _ => return Err(ConfigError::Syntax("must be a map".into())),
        };
        if let Some(key) = raw.keys().find(|key| !keys.contains(&key.as_str())) {
            let cause = match keys {
                [] => "this gate takes no parameters".into(),
                _ => unknown("key", key, keys),
            };
            return Err(ConfigError::at(key.escape_debug().to_string(), cause));
        }
        let mut params = Settings::new();
        for &key in keys {
            let (format, absent, _) = describe(kind, key);
            let given = raw
                .remove(key)
                .filter(|value| !value.is_null() && value != "");
            let value = match (given, absent) {
                (Some(value), _) => value,
                (None, Absent::Or(default)) => default.into(),
                (None, Absent::Optional) => continue,
                (None, Absent::Required) => return Err(missing(key)),
            };
            params.insert(key.into(), normalise(key, value, format)?);
        }
        Ok(Self(params))
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub fn optional(&self, key: &str) -> Option<String> {
        self.get(key).as_str().map(Into::into)
    }

    pub fn text(&self, key: &str) -> String {
        self.optional(key).unwrap_or_default()
    }

    pub fn number(&self, key: &str) -> f64 {
        self.get(key).as_f64().unwrap_or_default()
    }

    pub fn duration(&self, key: &str) -> Duration {
        parse_duration(&self.text(key)).unwrap_or_default()
    }

    pub fn labels(&self, key: &str) -> BTreeMap<String, String> {
        let labels = self.get(key).as_object().into_iter().flatten();
        let labels = labels.filter_map(|(label, value)| Some((label.clone(), scalar(value)?)));
        labels.collect()
    }
}

pub(super) fn missing(key: &str) -> ConfigError {
    ConfigError::at(key, "is required")
}

/// Checks `value` against `format`, and converts it to the JSON type that the format stands for.
fn normalise(key: &str, value: Value, format: Format) -> Result<Value> {
    let error = |cause: &str| ConfigError::at(key, cause);
    let text = || scalar(&value).ok_or_else(|| error("must be a string of at most 64 KiB"));
    let number = |is_valid: fn(f64) -> bool, expected: &str| -> Result<Value> {
        let number = text()?.trim().parse::<f64>().ok();
        let number = number.filter(|number| number.is_finite() && is_valid(*number));
        number.map(Value::from).ok_or_else(|| error(expected))
    };
    match format {
        Format::Text | Format::TypeOf(_) => Ok(text()?.into()),
        Format::Url => check_url(key, &text()?).map(|()| value),
        Format::Header => match http::HeaderName::try_from(text()?) {
            Ok(name) => Ok(name.as_str().into()),
            Err(_) => Err(error("must be the name of a header")),
        },
        Format::Number(is_valid, range) => number(is_valid, &format!("must be a number {range}")),
        Format::Count => number(
            |count| count.fract() == 0.0 && (1.0..=MAX_COUNT).contains(&count),
            "must be a whole number from 1 to 10^15",
        ),
        Format::Flag => match &*text()?.to_lowercase() {
            "true" | "1" => Ok(true.into()),
            "false" | "0" => Ok(false.into()),
            _ => Err(error("must be true or false")),
        },
        Format::Duration => match parse_duration(&text()?) {
            Ok(_) => Ok(text()?.into()),
            Err(_) => Err(error("must be a duration, such as 30s or 1h30m")),
        },
        Format::Choice(names) => match text()? {
            name if names.contains(&&*name) => Ok(name.into()),
            name => Err(error(&unknown("value", &name, names))),
        },
        Format::Labels => {
            let labels = structure(&value).map_err(|cause| error(&cause))?;
            let are_scalars = |map: &Settings| map.values().all(|value| scalar(value).is_some());
            let is_valid = labels.is_null() || labels.as_object().is_some_and(are_scalars);
            require(is_valid, key, "must be a map of labels to their values").map(|()| labels)
        }
        Format::Params | Format::Gate | Format::Gates => {
            structure(&value).map_err(|cause| error(&cause))
        }
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if text.len() <= MAX_TEXT_BYTES => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Parses a map or a list that is written as a JSON string.
fn structure(value: &Value) -> std::result::Result<Value, String> {
    match value {
        Value::String(text) if text.is_empty() => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(text)
            .map_err(|error| format!("must be a map or a list, or one in JSON ({error})")),
        _ => Ok(value.clone()),
    }
}
