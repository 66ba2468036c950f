//! A gate's parameters, read as leniently as llm-d reads them, except that none is ignored.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::time::Duration;

use serde_json::Value;

use crate::config::{ConfigError, Settings, check_url, unknown};

const MAX_TEXT_BYTES: usize = 64 << 10;
/// Doubles, and so Redis's scripts, count exactly up to about nine times this.
const MAX_COUNT: f64 = 1e15;

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

/// Null and the empty text count as absent. Numbers, maps and lists may be written as text.
pub(super) struct Params(Settings);

impl Params {
    pub fn new(written: &Value, known: &[&str]) -> Result<Self> {
        let mut params = match structure(written).map_err(ConfigError::Syntax)? {
            Value::Object(params) => params,
            Value::Null => Settings::new(),
            _ => return Err(ConfigError::Syntax("must be a map".into())),
        };
        if let Some(key) = params.keys().find(|key| !known.contains(&key.as_str())) {
            let cause = match known {
                [] => "this gate takes no parameters".into(),
                _ => unknown("key", key, known),
            };
            return Err(ConfigError::at(key.escape_debug().to_string(), cause));
        }
        params.retain(|_, value| !value.is_null() && value != "");
        Ok(Self(params))
    }

    pub fn raw(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    pub fn structure(&self, key: &str) -> Result<Value> {
        structure(self.raw(key)).map_err(|cause| ConfigError::at(key, cause))
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        let read = |value| {
            scalar(value).ok_or_else(|| ConfigError::at(key, "must be a text of at most 64 KiB"))
        };
        self.0.get(key).map(read).transpose()
    }

    pub fn required(&self, key: &str) -> Result<String> {
        self.text(key)?.ok_or_else(|| missing(key))
    }

    pub fn url(&self, key: &str) -> Result<String> {
        let url = self.required(key)?;
        check_url(key, &url).map(|()| url)
    }

    /// The name of a header, in lower case.
    pub fn header(&self, key: &str, default: &str) -> Result<String> {
        let name = self.text(key)?.unwrap_or_else(|| default.into());
        let name = http::HeaderName::try_from(name)
            .map_err(|_| ConfigError::at(key, "must be the name of a header"))?;
        Ok(name.as_str().into())
    }

    /// The first of `choices` is the default.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let written = self.text(key)?;
        let chosen = choices
            .iter()
            .find(|(name, _)| written.as_ref().is_none_or(|written| written == name));
        chosen.map(|(_, value)| *value).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|(name, _)| *name));
            ConfigError::at(key, unknown("value", &written.unwrap_or_default(), &names))
        })
    }

    /// `range` is given in words too.
    pub fn number(
        &self,
        key: &str,
        default: f64,
        range: impl RangeBounds<f64>,
        words: &str,
    ) -> Result<f64> {
        let Some(text) = self.text(key)? else {
            return Ok(default);
        };
        let number = text.trim().parse().ok();
        number
            .filter(|number: &f64| number.is_finite() && range.contains(number))
            .ok_or_else(|| ConfigError::at(key, format!("must be a number {words}")))
    }

    pub fn share(&self, key: &str, default: f64) -> Result<f64> {
        self.number(key, default, 0.0..=1.0, "from 0 to 1")
    }

    pub fn positive(&self, key: &str, default: f64) -> Result<f64> {
        self.number(key, default, f64::MIN_POSITIVE.., "above 0")
    }

    /// A whole number from 1. Without a default it is required.
    pub fn count(&self, key: &str, default: Option<u64>) -> Result<u64> {
        let Some(text) = self.text(key)? else {
            return default.ok_or_else(|| missing(key));
        };
        let number = text.trim().parse().ok();
        number
            .filter(|number: &f64| number.fract() == 0.0 && (1.0..=MAX_COUNT).contains(number))
            .map(|number| number as u64)
            .ok_or_else(|| ConfigError::at(key, "must be a whole number from 1 to 10^15"))
    }

    pub fn duration(&self, key: &str, default: Duration) -> Result<Duration> {
        self.text(key)?.map_or(Ok(default), |text| {
            humantime_serde::re::humantime::parse_duration(&text)
                .map_err(|_| ConfigError::at(key, "must be a duration, such as 30s or 1h30m"))
        })
    }

    pub fn labels(&self, key: &str) -> Result<BTreeMap<String, String>> {
        let labels = match self.structure(key)? {
            Value::Null => Some(BTreeMap::new()),
            Value::Object(labels) => {
                let labels = labels.into_iter();
                labels
                    .map(|(label, value)| Some((label, scalar(&value)?)))
                    .collect()
            }
            _ => None,
        };
        labels.ok_or_else(|| ConfigError::at(key, "must be a map of labels to their values"))
    }
}

pub(super) fn missing(key: &str) -> ConfigError {
    ConfigError::at(key, "is required")
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if text.len() <= MAX_TEXT_BYTES => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn structure(value: &Value) -> std::result::Result<Value, String> {
    match value {
        Value::String(text) if text.is_empty() => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(text)
            .map_err(|error| format!("must be a map or a list, or one in JSON ({error})")),
        _ => Ok(value.clone()),
    }
}
