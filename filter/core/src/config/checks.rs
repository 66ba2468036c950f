//! Checks that several parts of the configuration share.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::settings::{ConfigError, require};

/// Whether `name` can be used in keys, headers and URLs without escaping.
pub fn is_pool_name(name: &str) -> bool {
    name.len() <= 128 && name.starts_with(char::is_alphanumeric) && is_plain(name)
}

/// Whether `name` is not empty, and has only letters, digits, `_`, `.` and `-`.
pub(super) fn is_plain(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    !name.is_empty() && name.bytes().all(is_allowed)
}

pub(super) fn require_name(key: &str, name: &str) -> Result<(), ConfigError> {
    let message = "give a name of up to 128 letters, digits, `_`, `.` and `-`";
    require(is_pool_name(name), key, message)
}

/// The names in a policy file end up in headers and metric labels.
pub(super) fn check_name(place: &str, name: &str) -> Result<(), String> {
    let error =
        || format!("{place}: {name:?} is not a name; use letters, digits, `_`, `.` and `-`");
    is_plain(name).then_some(()).ok_or_else(error)
}

pub(super) fn require_interval(key: &str, interval: Duration) -> Result<(), ConfigError> {
    let is_valid = (Duration::from_millis(10)..=Duration::from_secs(600)).contains(&interval);
    require(is_valid, key, "must be between 10ms and 10m")
}

pub(super) fn require_range(
    key: &str,
    value: f64,
    range: RangeInclusive<f64>,
) -> Result<(), ConfigError> {
    let message = format!("must be from {} to {}", range.start(), range.end());
    require(range.contains(&value), key, &message)
}
