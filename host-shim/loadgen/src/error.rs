//! Errors that keep a run from starting. A request that fails is counted in the report instead.

use std::path::{Path, PathBuf};

/// Why a workload could not be made or replayed. Each message is one complete line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// A setting is out of range or malformed.
    #[error("{0}")]
    InvalidSetting(String),
    /// A trace cannot be used at all.
    #[error("{}: {cause}", path.display())]
    Trace { path: PathBuf, cause: String },
    /// One line of a trace is wrong.
    #[error("{}:{line}: {cause}", path.display())]
    TraceLine {
        path: PathBuf,
        line: usize,
        cause: String,
    },
    /// The server did not answer.
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: String, cause: String },
    /// The API key is missing or wrong.
    #[error("{url} answered {status}; give a valid key with --api-key")]
    Unauthorized { url: String, status: u16 },
    /// No model was given, and the server named none.
    #[error("{url} {cause}; check the URL, or name a model with --model")]
    NoModel { url: String, cause: String },
}

impl Error {
    pub(crate) fn trace(path: &Path, cause: impl ToString) -> Self {
        Self::Trace {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }
}

/// Checks that a rate or factor is within bounds where no time computed from it overflows.
pub(crate) fn check_factor(name: &str, value: f64) -> Result<(), Error> {
    if (1e-3..=1e6).contains(&value) {
        return Ok(());
    }
    Err(Error::InvalidSetting(format!(
        "the {name} is {value}; it must be from 0.001 to 1000000"
    )))
}

/// The innermost cause, which is the informative one in a network error.
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
