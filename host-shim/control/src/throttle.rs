//! Work that events ask for, but that must not run too often.

use std::time::Duration;

use warmpath_core::Time;

/// Lets requested work run at once, but at most every `MILLIS` milliseconds.
#[derive(Debug, Default)]
pub struct Throttle<const MILLIS: u64> {
    is_requested: bool,
    last_run: Option<Time>,
}

impl<const MILLIS: u64> Throttle<MILLIS> {
    const PAUSE: Duration = Duration::from_millis(MILLIS);

    pub fn request(&mut self) {
        self.is_requested = true;
    }

    /// Whether the pause since the last run is over. It is, too, after the clock steps back.
    pub fn is_ready(&self, now: Time) -> bool {
        self.last_run
            .is_none_or(|last| now < last || now >= last + Self::PAUSE)
    }

    /// Starts a run, if the pause is over.
    pub fn try_run(&mut self, now: Time) -> bool {
        let is_ready = self.is_ready(now);
        if is_ready {
            (self.is_requested, self.last_run) = (false, Some(now));
        }
        is_ready
    }

    /// Starts a run, if one was requested and the pause is over.
    pub fn poll(&mut self, now: Time) -> bool {
        self.is_requested && self.try_run(now)
    }

    /// When the requested run may start.
    pub fn deadline(&self) -> Option<Time> {
        let last = self.last_run.filter(|_| self.is_requested)?;
        Some(last + Self::PAUSE)
    }
}
