//! A replica's state in one word, as `/state` shows it.

use serde::Serialize;
use strum::IntoStaticStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Starting,
    Warming,
    Serving,
    /// It fails every request, and is not avoided, or not at the moment.
    Failing,
    Ailing,
    Frozen,
    Loading,
    Sleeping,
    Unreachable,
    Dead,
    /// Its role is to encode only.
    Standby,
    Draining,
    Drained,
}

impl State {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether nobody has wanted it so.
    pub fn is_trouble(self) -> bool {
        use State::*;
        matches!(self, Failing | Ailing | Frozen | Unreachable | Dead)
    }
}
