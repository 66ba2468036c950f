//! The note that a request carries upstream, in case Envoy's retry brings it back to the filter.

use std::fmt;
use std::time::Duration;

use crate::decide::MAX_ATTEMPTS;
use crate::fleet::Slot;
use crate::ledger::Owner;
use crate::request::RequestId;
use crate::time::Time;

/// Where a request was sent, and who holds its booking there.
///
/// It reads `mailbox.owner.request.arrived.slot.slot…`. Only the re-entry listener may believe it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// The shared queue on which the owner hears that the attempt failed.
    pub mailbox: u32,
    /// The router that booked it.
    pub owner: Owner,
    /// The request's id there.
    pub request: RequestId,
    /// When the request first arrived, which is its place in any queue.
    pub arrived: Time,
    /// The replicas tried so far, this attempt's last.
    pub tried: Vec<Slot>,
}

impl Attempt {
    /// The header that holds it.
    pub const HEADER: &str = "x-warmpath-attempt";
    /// The name of the re-entry listener's route.
    pub const ROUTE: &str = "warmpath-reentry";

    /// Reads the header's value.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value).ok()?.split('.');
        Some(Self {
            mailbox: fields.next()?.parse().ok()?,
            owner: Owner(fields.next()?.parse().ok()?),
            request: fields.next()?.parse().ok()?,
            arrived: Time::after_origin(Duration::from_nanos(fields.next()?.parse().ok()?)),
            tried: fields
                .take(MAX_ATTEMPTS)
                .map(|slot| slot.parse().ok())
                .collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}.{}.{}.{}",
            self.mailbox,
            self.owner.0,
            self.request,
            self.arrived.as_nanos()
        )?;
        self.tried.iter().try_for_each(|slot| write!(f, ".{slot}"))
    }
}
