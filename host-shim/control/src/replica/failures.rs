//! What a replica's latest attempts came to. A replica that fails them all can look well in every poll.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::model::messages::AttemptRecord;

use crate::{outcomes, reasons};

/// A replica is failing after so many failures in a row.
const MIN_STREAK: u64 = 3;
/// Without further requests, nothing is known of a replica after this long.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub struct Failures {
    /// The failures since the last answer.
    streak: u64,
    /// When the last one came, and its [reason](outcomes::reason_of_attempt).
    last: Option<(Time, String)>,
    /// Whether the log says that the replica fails requests.
    pub is_logged: bool,
}

impl Failures {
    /// `is_answered` says that the attempt brought the request's answer.
    pub fn note(&mut self, attempt: &AttemptRecord, is_answered: bool, now: Time) {
        let fault = attempt.fault.as_ref().and_then(|name| name.parse().ok());
        let is_failure = match fault {
            _ if matches!(attempt.status, 401 | 403) => true,
            // Backpressure, the client's mistake, or Warmpath's own doing.
            None | Some(Fault::Refused | Fault::Rejected | Fault::Evicted | Fault::Hung) => false,
            Some(_) => true,
        };
        if is_failure {
            self.streak += 1;
            self.last = Some((now, outcomes::reason_of_attempt(attempt)));
        } else if is_answered {
            self.streak = 0;
        }
    }

    pub fn has_recovered(&self, now: Time) -> bool {
        self.streak == 0 || self.cause(now).is_none()
    }

    pub fn is_failing(&self, now: Time) -> bool {
        self.streak >= MIN_STREAK && !self.has_recovered(now)
    }

    /// How it has failed lately, as a clause.
    pub fn cause(&self, now: Time) -> Option<String> {
        let (_, reason) = self
            .last
            .as_ref()
            .filter(|(at, _)| now.since(*at) < MEMORY)?;
        Some(match reasons::status_in(reason) {
            Some(status @ (401 | 403)) => {
                format!("it answers requests with {status}, so their API key is not its own")
            }
            Some(status) => format!("it answers requests with {status}"),
            None => format!("its requests fail: {}", reasons::meaning(reason)),
        })
    }
}
