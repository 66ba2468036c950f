//! The signed header that a request carries upstream, in case a retry brings it back to the filter.

use std::fmt::{self, Write};

use bytemuck::{Pod, Zeroable};

use super::ids::{RequestId, Slot, WorkerId};
use super::outcome::{MAX_ATTEMPTS, MAX_RUNS};
use super::request::Request;
use super::signature;
use super::time::Time;

/// Identifies a booking, so that another worker can ask its holder to end it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BookingHolder {
    /// The shared queue that the holder reads.
    pub mailbox: u64,
    /// The worker that holds the booking.
    pub owner: WorkerId,
    /// The request's id in that worker.
    pub request: RequestId,
}

impl BookingHolder {
    /// The bytes to send through a mailbox.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Reads what [`Self::as_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(bytes).ok()
    }
}

/// Where a request was sent, and what a retry needs to know about it.
///
/// The format is `mailbox.owner.request.key.arrived.runs[+deaths].slot.slot…;pool;tenant[;subset]`.
/// The header lets a request skip the gates and the queue, so it ends with a signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// The attempt's booking.
    pub holder: BookingHolder,
    /// The request's [key](super::request_key).
    pub key: u64,
    /// The name of the request's tenant.
    pub tenant: Option<String>,
    /// When the request first arrived, which is its place in any queue.
    pub arrived: Time,
    /// The request's [runs](Request::runs).
    pub runs: u8,
    /// The request's [deaths](Request::deaths).
    pub deaths: u8,
    /// The replicas tried so far, ending with this attempt's.
    pub tried: Vec<Slot>,
    /// The pool of those replicas. It is empty if the model has yet to choose one.
    pub pool: String,
    /// The request's [subset](Request::subset).
    pub subset: Option<String>,
}

impl Attempt {
    /// The name of the request header.
    pub const HEADER: &str = "x-warmpath-attempt";
    /// The name of the re-entry listener's route.
    pub const ROUTE: &str = "warmpath-reentry";

    /// The name of the relay listener and of its cluster, and the destination that leads there.
    pub const RELAY: &str = "warmpath-relay";
    /// The name of that listener's route to the replicas.
    pub const LEG_ROUTE: &str = "warmpath-relay-leg";
    /// The name of its route for the replies that keep clients' streams open.
    pub const PLACEHOLDER_ROUTE: &str = "warmpath-relay-placeholder";

    /// The reply header that makes Envoy's `custom_response` filter start the stream again.
    pub const RETRY_HEADER: &str = "x-warmpath-retry";
    /// The host that a restarted stream is addressed to.
    pub const RETRY_HOST: &str = "warmpath.retry";

    /// Stands in [`Self::tried`] for attempts that count against no replica. None has this slot.
    pub(crate) const ELSEWHERE: Slot = Slot::MAX;

    /// What a waiting request carries, so that Envoy can restart it if its filter crashes. It has
    /// tried no replica, and so lets the request skip nothing.
    pub fn unsent(request: &Request, arrived: Time) -> Self {
        Self {
            holder: BookingHolder::zeroed(),
            key: request.key,
            tenant: request.tenant.as_ref().map(|tenant| tenant.name.clone()),
            arrived,
            runs: 0,
            deaths: 0,
            tried: Vec::new(),
            pool: request.pool.clone().unwrap_or_default(),
            subset: request.subset.clone(),
        }
    }

    /// The header's value, signed with a `key` that only the filters know.
    pub fn sign(&self, key: &[u8; 16]) -> String {
        let mut text = String::with_capacity(128);
        let _ = write!(text, "{self}");
        signature::sign(text, key)
    }

    /// Reads a header's value, if it was signed with `key`.
    pub fn verify(value: &[u8], key: &[u8; 16]) -> Option<Self> {
        Self::parse(signature::verify(value, key)?.as_bytes())
    }

    /// Reads the format that `Display` writes.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(value).ok()?.splitn(4, ';');
        let mut fields = parts.next()?.split('.');
        let mut number = || fields.next()?.parse().ok();
        let holder = BookingHolder {
            mailbox: number()?,
            owner: WorkerId(number()?),
            request: number()?,
        };
        let (key, arrived) = (number()?, Time::from_nanos(number()?));
        let counts = fields.next()?;
        let (runs, deaths) = counts.split_once('+').unwrap_or((counts, "0"));
        let count = |text: &str| Some(text.parse::<u64>().ok()?.min(MAX_RUNS.into()) as u8);
        Some(Self {
            holder,
            key,
            arrived,
            runs: count(runs)?,
            deaths: count(deaths)?,
            tried: fields
                .take(MAX_ATTEMPTS)
                .map(|slot| slot.parse().ok())
                .collect::<Option<_>>()?,
            pool: parts.next()?.into(),
            tenant: Some(parts.next()?.into()).filter(|name: &String| !name.is_empty()),
            subset: parts.next().map(Into::into),
        })
    }

    /// Makes `request` the retry of this attempt.
    pub fn resume(self, request: &mut Request) {
        request.tried = self.tried;
        (request.runs, request.deaths) = (self.runs, self.deaths);
        request.arrived = Some(self.arrived);
        request.pool = Some(self.pool).filter(|pool| !pool.is_empty());
        request.subset = self.subset;
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (holder, arrived) = (self.holder, self.arrived.as_nanos());
        let (mailbox, owner, request) = (holder.mailbox, holder.owner.0, holder.request);
        let (key, runs) = (self.key, self.runs);
        write!(f, "{mailbox}.{owner}.{request}.{key}.{arrived}.{runs}")?;
        if self.deaths > 0 {
            write!(f, "+{}", self.deaths)?;
        }
        for slot in &self.tried {
            write!(f, ".{slot}")?;
        }
        let tenant = self.tenant.as_deref().unwrap_or_default();
        write!(f, ";{};{tenant}", self.pool)?;
        match &self.subset {
            Some(subset) => write!(f, ";{subset}"),
            None => Ok(()),
        }
    }
}
