//! The settings of session affinity.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;
use smart_default::SmartDefault;

/// How sessions are identified, and how long they stay bound to a replica.
#[derive(Clone, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[cfg_attr(
    feature = "schema",
    schemars(description = "Keeps each session on one replica.")
)]
pub struct Sessions {
    /// The request header that holds the session's id.
    #[default("x-session-id")]
    pub session_id_header: String,
    /// How many seconds a session may be idle before its binding is dropped.
    #[default(NonZeroU32::MIN.saturating_add(599))]
    pub session_idle_secs: NonZeroU32,
    /// About how many sessions are remembered, up to a million. The longest idle are dropped first.
    #[default(NonZeroU32::MIN.saturating_add(249_999))]
    pub max_bindings: NonZeroU32,
    /// The policy that picks the replica of a new session.
    pub(super) new_session_policy: NewSessionPolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema, serde::Serialize))]
#[serde(rename_all = "kebab-case")]
pub(super) enum NewSessionPolicy {
    #[default]
    PowerOfTwo,
    LeastRequest,
}

impl Sessions {
    pub(crate) fn lifetime(&self) -> Duration {
        Duration::from_secs(self.session_idle_secs.get().into())
    }
}
