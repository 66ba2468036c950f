//! When a request leaves one of its alias's targets for another.

use strum::{EnumString, IntoStaticStr};

use super::messages::GateReason;
use super::refusal::{Overload, Refusal};
use super::time::Time;

/// Why a request leaves a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum FallbackCause {
    /// No replica can serve the target.
    NoReplica,
    /// The request would wait for too long, or may not wait at all.
    Wait,
    /// The request does not fit in the target's context.
    TooLong,
}

impl FallbackCause {
    /// Every cause.
    pub const ALL: [Self; 3] = [Self::NoReplica, Self::Wait, Self::TooLong];

    /// The name in headers and metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Says that another target takes the request if its pool has no replica for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fallback {
    /// Whether one also takes it if its pool is overloaded.
    pub covers_overload: bool,
    /// When the request stops waiting for this target.
    pub deadline: Option<Time>,
}

impl Fallback {
    /// Why the request moves on in place of getting `refusal`, if it does.
    pub fn cause(self, refusal: &Refusal) -> Option<FallbackCause> {
        match refusal {
            Refusal::NoReplica
            | Refusal::EmptyStage(_)
            | Refusal::NoBucket
            | Refusal::Unavailable
            | Refusal::UnknownModel(_)
            | Refusal::FleetUnknown => Some(FallbackCause::NoReplica),
            // A tenant must not get round its quota.
            Refusal::Overloaded {
                cause: Overload::Gate(closed),
                ..
            } if closed.reason != GateReason::GateClosed => None,
            Refusal::Overloaded { .. } | Refusal::Capped => {
                self.covers_overload.then_some(FallbackCause::Wait)
            }
            _ => None,
        }
    }
}
