//! The bound on what batch work may cost interactive requests.

use serde::Deserialize;
use smart_default::SmartDefault;

use super::checks::require_range;
use crate::model::settings::ConfigError;

/// How much slower batch work may make the mean interactive reply.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BatchSlowdown {
    /// How much later the first token may come, from 0 to 10. 0.2 is a fifth.
    #[default(0.2)]
    pub first_token: f64,
    /// How much longer each later token may take, from 0 to 10. 0.2 is a fifth.
    #[default(0.2)]
    pub per_token: f64,
}

impl BatchSlowdown {
    pub(super) fn validate(self) -> Result<Self, ConfigError> {
        require_range("batch_slowdown.first_token", self.first_token, 0.0..=10.0)?;
        require_range("batch_slowdown.per_token", self.per_token, 0.0..=10.0)?;
        Ok(self)
    }
}
