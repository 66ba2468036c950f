//! From bytes to typed settings, with errors of one line that name the place and the cure.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_json::Value;

/// The largest document that is read.
pub const MAX_DOCUMENT_BYTES: usize = 4 << 20;

/// Why a document was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The bytes are not a YAML or JSON text.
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
    pub(super) fn at(path: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::Setting {
            path: path.into(),
            cause: cause.into(),
        }
    }
}

/// Parses YAML or JSON, in UTF-8 or in UTF-16 with a byte-order mark. An empty text is an empty map.
pub fn parse_document(bytes: &[u8]) -> Result<Value, ConfigError> {
    if bytes.len() > MAX_DOCUMENT_BYTES {
        return Err(ConfigError::Syntax(
            "the document is larger than the limit of 4 MiB".into(),
        ));
    }
    let text = decode_text(bytes)
        .ok_or_else(|| ConfigError::Syntax("the document is not text; save it as UTF-8".into()))?;
    match serde_saphyr::from_str(&text) {
        Ok(Value::Null) => Ok(Value::Object(Default::default())),
        Ok(document) => Ok(document),
        Err(error) => {
            let cause = error.without_snippet().to_string().replace('\n', " ");
            Err(ConfigError::Syntax(format!(
                "not valid YAML or JSON: {cause}"
            )))
        }
    }
}

fn decode_text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, []) = units.as_chunks() else {
            return None;
        };
        let text: Result<String, _> = char::decode_utf16(units.iter().copied().map(unit)).collect();
        text.ok().map(Cow::Owned)
    };
    match bytes {
        [0xFF, 0xFE, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, text @ ..] | text => str::from_utf8(text).ok().map(Cow::Borrowed),
    }
}

pub(super) fn deserialize<T: DeserializeOwned>(document: &Value) -> Result<T, ConfigError> {
    // Serde would fill a struct from a list, by position.
    let Value::Object(mut settings) = document.clone() else {
        let cure =
            "the document must be a map of settings, such as `replicas: [http://gpu-1:8000]`";
        return Err(ConfigError::Syntax(cure.into()));
    };
    // A list whose items are all commented out is null.
    settings.retain(|_, value| !value.is_null());
    super::admission::gather_policy_keys(&mut settings)?;
    serde_path_to_error::deserialize(Value::Object(settings)).map_err(|error| {
        let cause = error.inner().to_string();
        let cause = suggest(&cause).unwrap_or(cause);
        ConfigError::at(
            error.path().to_string().replace('\n', " "),
            cause.replace('\n', " "),
        )
    })
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`" around the nearest name.
fn suggest(message: &str) -> Option<String> {
    let (unknown, expected) = message.rsplit_once("`, expected ")?;
    let (kind, written) = match unknown.split_once(" `")? {
        ("unknown field", written) => ("key", written),
        ("unknown variant", written) => ("value", written),
        _ => return None,
    };
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&written.to_lowercase(), name);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(if likeness(nearest) > 0.8 {
        format!("unknown {kind} `{written}`; did you mean `{nearest}`?")
    } else {
        format!(
            "unknown {kind} `{written}`; use one of {}",
            known.join(", ")
        )
    })
}
