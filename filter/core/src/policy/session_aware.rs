//! SGLang's session policy. A session that has no replica yet is given one by power of two.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;

use super::{Candidate, Pick, Policy, PowerOfTwo};
use crate::model::{Request, Rng};

/// How sessions are told apart, and how long they are kept.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[cfg_attr(
    feature = "schema",
    schemars(description = "The replica that the session is bound to.")
)]
pub struct Sessions {
    /// The header that names a session.
    pub session_id_header: String,
    /// How long a session may be idle.
    pub session_idle_secs: NonZeroU32,
    /// About the most sessions that are kept, up to a million. The longest idle go first.
    pub max_bindings: NonZeroU32,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            session_id_header: "x-session-id".into(),
            session_idle_secs: NonZeroU32::MIN.saturating_add(599),
            max_bindings: NonZeroU32::MIN.saturating_add(249_999),
        }
    }
}

impl Sessions {
    pub(crate) fn lifetime(&self) -> Duration {
        Duration::from_secs(self.session_idle_secs.get().into())
    }
}

impl Policy for Sessions {
    fn pick(&self, request: &Request, candidates: &[Candidate], rng: &mut Rng) -> Pick {
        PowerOfTwo {}.pick(request, candidates, rng)
    }

    fn uses_prefixes(&self) -> bool {
        false
    }

    fn goes_by_reports(&self) -> bool {
        true
    }

    fn sessions(&self) -> Option<&Sessions> {
        Some(self)
    }
}
