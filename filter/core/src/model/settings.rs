//! Reads settings into types. An error is one line that names the key and says how to fix it.

#[cfg(feature = "schema")]
pub(crate) mod schema;

use serde::de::DeserializeOwned;
pub(crate) use serde_aux::serde_introspection::serde_introspect as keys_of;
use serde_json::{Map, Value};

/// A map of keys to values, before validation.
pub type Settings = Map<String, Value>;

/// Why a document was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The value as a whole is wrong, as when the bytes are not YAML or JSON.
    #[error("{0}")]
    Syntax(String),
    /// A setting is unknown or has a wrong value.
    #[error("{path}: {cause}")]
    Setting {
        /// The setting's path, such as `replicas[2].url`.
        path: String,
        /// What is wrong with the setting.
        cause: String,
    },
}

impl ConfigError {
    pub(crate) fn at(path: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::Setting {
            path: path.into(),
            cause: cause.into(),
        }
    }

    /// Prefixes the error's path with `place`.
    pub(crate) fn under(self, place: &str) -> Self {
        match self {
            Self::Syntax(cause) => Self::at(place, cause),
            Self::Setting { path, cause } => Self::at(format!("{place}.{path}"), cause),
        }
    }
}

pub(crate) fn require(holds: bool, key: &str, message: &str) -> Result<(), ConfigError> {
    if holds {
        Ok(())
    } else {
        Err(ConfigError::at(key, message))
    }
}

/// Prefixes the path of any error in `result` with `place`.
pub(crate) fn within<T>(place: &str, result: Result<T, ConfigError>) -> Result<T, ConfigError> {
    result.map_err(|error| error.under(place))
}

/// Rejects credentials too, because URLs show in logs and in `/state`.
pub(crate) fn check_url(key: &str, url: &str) -> Result<(), ConfigError> {
    let url: http::Uri = url.parse().unwrap_or_default();
    let is_plain = |authority: &http::uri::Authority| !authority.as_str().contains('@');
    require(
        matches!(url.scheme_str(), Some("http" | "https")) && url.authority().is_some_and(is_plain),
        key,
        "must be an http or https URL without credentials, such as http://host:9090",
    )
}

/// `other_keys` are valid beside the keys of `T`, and are offered as corrections of a misspelt key.
pub(crate) fn deserialize<T: DeserializeOwned>(
    settings: &Settings,
    other_keys: &[&str],
) -> Result<T, ConfigError> {
    deserialize_value(&Value::Object(settings.clone()), other_keys)
}

/// Removes the keys of the struct `T` from `settings`, and deserialises them.
pub(crate) fn take<T: DeserializeOwned>(settings: &mut Settings) -> Result<T, ConfigError> {
    let keys = keys_of::<T>().iter();
    let own = keys.filter_map(|key| settings.remove_entry(*key));
    deserialize_value(&Value::Object(own.collect()), &[])
}

pub(crate) fn deserialize_value<T: DeserializeOwned>(
    written: &Value,
    other_keys: &[&str],
) -> Result<T, ConfigError> {
    serde_path_to_error::deserialize(written).map_err(|error| {
        let depth = error.path().iter().len();
        let cause = error.inner().to_string();
        let other_keys = if depth == 1 { other_keys } else { &[] };
        let cause = reword(&cause, other_keys)
            .or_else(|| without_rust_types(&cause))
            .unwrap_or(cause)
            .replace('\n', " ");
        match depth {
            0 => ConfigError::Syntax(cause),
            _ => ConfigError::at(error.path().to_string().replace('\n', " "), cause),
        }
    })
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`".
fn reword(message: &str, other_keys: &[&str]) -> Option<String> {
    let (found, expected) = message.rsplit_once("`, expected ")?;
    let mut known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    match found.split_once(" `")? {
        ("unknown field", written) => {
            known.extend(other_keys);
            Some(unknown("key", written, &known))
        }
        ("unknown variant", written) => Some(unknown("value", written, &known)),
        _ => None,
    }
}

fn without_rust_types(message: &str) -> Option<String> {
    let (found, expected) = message.rsplit_once(", expected ")?;
    let wanted = match expected.trim_end_matches(char::is_numeric) {
        "u" | "usize" => "a whole number of 0 or more, written in digits alone",
        "a nonzero u" | "a nonzero usize" => "a whole number above 0, written in digits alone",
        "i" => "a whole number",
        "f" => "a number",
        "a sequence" => "a list, such as [a, b]",
        _ => return None,
    };
    // A whole number above 0 can be wrong only by its size.
    let is_large = found.starts_with("invalid value: integer")
        && !found.contains("`-")
        && !found.contains("`0`");
    let wanted = if is_large { "a smaller number" } else { wanted };
    Some(format!("{found}, expected {wanted}"))
}

/// Says that `written` is not one of `known`, and suggests the nearest.
pub(crate) fn unknown(kind: &str, written: &str, known: &[&str]) -> String {
    let likeness = |name: &str| strsim::jaro_winkler(&written.to_lowercase(), name);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let written = written.escape_debug();
    match nearest.filter(|nearest| likeness(nearest) > 0.8) {
        Some(nearest) => format!("unknown {kind} `{written}`; did you mean `{nearest}`?"),
        None => format!(
            "unknown {kind} `{written}`; use one of {}",
            known.join(", ")
        ),
    }
}
