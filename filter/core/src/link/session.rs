//! A filter's end of the link: when to connect, when to speak, and when to give the shim up.
//!
//! Envoy buffers whatever a filter sends, without limit, so reports go out against a window that
//! the shim's acknowledgements open.

use std::time::Duration;

use crate::model::Time;
use crate::model::messages::{HEARTBEAT, SILENCE};

const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// The most reports that may be unacknowledged.
const WINDOW: u64 = 32;
/// A shim that leaves a report unacknowledged for this long is not waited for.
const PATIENCE: Duration = Duration::from_secs(1);

/// The state of the stream to the shim. `S` is the driver's handle on it.
#[derive(Debug)]
pub enum Session<S> {
    /// There is no stream.
    Closed {
        /// When to try again.
        until: Time,
    },
    /// There is one, though the shim may not have answered yet.
    Open(Stream<S>),
}

/// An open stream's accounts.
#[derive(Debug)]
pub struct Stream<S> {
    handle: S,
    sent: u64,
    acknowledged: u64,
    spoke: Time,
    heard: Time,
    /// Since when it has been owed an acknowledgement.
    owed_since: Time,
}

/// What the driver must do next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<S> {
    /// Open a stream, say hello, and call [`Session::opened`].
    Connect,
    /// Send a report.
    Report(S),
    /// Cancel the stream: the shim is frozen or gone.
    Abandon(S),
}

impl<S> Default for Session<S> {
    fn default() -> Self {
        Self::Closed {
            until: Time::default(),
        }
    }
}

impl<S: Copy + PartialEq> Session<S> {
    /// The next step, if one is due.
    pub fn poll(&mut self, has_news: bool, now: Time) -> Option<Step<S>> {
        match self {
            Self::Closed { until } if now < *until => None,
            Self::Closed { until } => {
                *until = now + RECONNECT_DELAY;
                Some(Step::Connect)
            }
            Self::Open(stream) if now.since(stream.heard) >= SILENCE => {
                let handle = stream.handle;
                self.closed(handle, now);
                Some(Step::Abandon(handle))
            }
            Self::Open(stream) => {
                let is_due = has_news || stream.sent == 0 || now.since(stream.spoke) >= HEARTBEAT;
                if !is_due || stream.sent.saturating_sub(stream.acknowledged) >= WINDOW {
                    return None;
                }
                if stream.sent == stream.acknowledged {
                    stream.owed_since = now;
                }
                stream.sent += 1;
                stream.spoke = now;
                Some(Step::Report(stream.handle))
            }
        }
    }

    /// A stream was opened.
    pub fn opened(&mut self, handle: S, now: Time) {
        *self = Self::Open(Stream {
            handle,
            sent: 0,
            acknowledged: 0,
            spoke: now,
            heard: now,
            owed_since: now,
        });
    }

    /// The shim has read this many reports.
    pub fn acknowledged(&mut self, reports: u64, now: Time) {
        if let Self::Open(stream) = self {
            stream.acknowledged = reports;
            stream.heard = now;
            stream.owed_since = now;
        }
    }

    /// A stream ended. News of an earlier one is ignored.
    pub fn closed(&mut self, handle: S, now: Time) {
        if self.handle() == Some(handle) {
            *self = Self::Closed {
                until: now + RECONNECT_DELAY,
            };
        }
    }

    /// Whether the shim keeps up with the reports.
    pub fn is_answering(&self, now: Time) -> bool {
        matches!(self, Self::Open(stream) if stream.acknowledged > 0
            && (stream.acknowledged >= stream.sent || now.since(stream.owed_since) < PATIENCE))
    }

    /// The open stream.
    pub fn handle(&self) -> Option<S> {
        match self {
            Self::Open(stream) => Some(stream.handle),
            Self::Closed { .. } => None,
        }
    }
}
