//! Reads settings into types. An error is one line that names the key and says how to fix it.

#[cfg(feature = "schema")]
pub(crate) mod schema;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A map of keys to their values, as written.
pub type Settings = Map<String, Value>;

/// Why a document was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The whole is wrong, as when the bytes are not a YAML or JSON text.
    #[error("{0}")]
    Syntax(String),
    /// A setting is unknown or has a wrong value.
    #[error("{path}: {cause}")]
    Setting {
        /// Where it stands, such as `replicas[2].url`.
        path: String,
        /// What is wrong with it.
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

    /// The same error, of a part that stands at `place`.
    pub(crate) fn under(self, place: &str) -> Self {
        match self {
            Self::Syntax(cause) => Self::at(place, cause),
            Self::Setting { path, cause } => Self::at(format!("{place}.{path}"), cause),
        }
    }
}

pub(crate) fn require(holds: bool, key: &str, cure: &str) -> Result<(), ConfigError> {
    if holds {
        Ok(())
    } else {
        Err(ConfigError::at(key, cure))
    }
}

/// Credentials in a URL would show in logs and in `/state`.
pub(crate) fn check_url(key: &str, url: &str) -> Result<(), ConfigError> {
    let url: http::Uri = url.parse().unwrap_or_default();
    let is_plain = |authority: &http::uri::Authority| !authority.as_str().contains('@');
    require(
        matches!(url.scheme_str(), Some("http" | "https")) && url.authority().is_some_and(is_plain),
        key,
        "must be an http or https URL without credentials, such as http://host:9090",
    )
}

/// `other_keys` may stand beside those of `T`, and are suggested for a misspelt one.
pub(crate) fn deserialize<T: DeserializeOwned>(
    settings: &Settings,
    other_keys: &[&str],
) -> Result<T, ConfigError> {
    deserialize_value(&Value::Object(settings.clone()), other_keys)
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

/// Says that `written` is not among `known`, and names the nearest.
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
