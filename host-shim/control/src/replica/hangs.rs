//! Detects a hung engine from its polls, the ledger and the shim's own probes.
//!
//! An engine whose output is overdue and whose counters stand still is *suspect*: it is avoided, and
//! probed. If the probe gets no answer either, it is *frozen*. So is an engine that answers no poll.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::messages::ReplicaLoad;

use crate::engine::ProbeOutcome;

/// A prefill may take this many times as long as expected.
const PREFILL_SLACK: f64 = 4.0;
/// The longest that a replica which takes no probe stays out before a request tries it.
const LONGEST_EXCLUSION: Duration = Duration::from_secs(600);
/// How long a frozen replica gets no request at all. It is under the default `queue_timeout`.
const LAST_RESORT_DELAY: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct HangDetector {
    state: State,
    /// Since when the engine has counted as frozen because it answers no poll.
    silent_since: Option<Time>,
    /// The engine has served a client while it ignored the shim, so its silence proves nothing.
    serves_in_silence: bool,
    is_silent: bool,
    /// Rises each time that the replica returns to service.
    pub epoch: u32,
    /// When the engine last showed work, and when a client last got output from it.
    worked_at: Time,
    served_at: Time,
    polled_at: Time,
    counters: Option<Counters>,
    /// Whether the last poll gave counters that move with every step.
    counts_steps: bool,
    /// When the ledger next expects output, and an earlier deadline that passed without any.
    due: Option<Time>,
    missed: Option<Time>,
    /// False if `due` comes from a report that may be older than the last return to service.
    was_due_ahead: bool,
    /// While requests await their first output: since when, and how long their prefill may take.
    prefilling: Option<(Time, Duration)>,
    /// Why the engine takes no probe.
    refusal: Option<String>,
    /// How often the replica has returned to service untested since it last worked.
    untested_returns: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Working,
    Suspect(Time),
    Frozen(Time),
}

/// Figures that change only when the engine works.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub pulse: Option<f64>,
    pub tokens: u64,
    pub finished: u64,
    pub cache_usage: f64,
}

/// How long a replica may take.
#[derive(Clone, Copy)]
pub struct Limits {
    pub hang_timeout: Duration,
    /// Whether the engine may show nothing for minutes, while it loads a model or prefills on a CPU.
    pub is_slow: bool,
}

/// An engine that answers nothing for this long is avoided.
pub fn silence_limit(hang_timeout: Duration) -> Duration {
    (hang_timeout * 2 / 5).clamp(Duration::from_secs(2), Duration::from_secs(10))
}

impl HangDetector {
    /// Carries on from an earlier shim, whose finding holds until a probe is answered.
    pub fn inherit(epoch: u32, is_frozen: bool, now: Time) -> Self {
        Self {
            epoch,
            state: match is_frozen {
                true => State::Frozen(now),
                false => State::Working,
            },
            ..Self::default()
        }
    }

    pub fn is_suspect(&self) -> bool {
        matches!(self.state, State::Suspect(_))
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen_since().is_some()
    }

    /// Whether the engine has been frozen for so long that a request with nowhere else to go should try it.
    pub fn is_last_resort(&self, hang_timeout: Duration, now: Time) -> bool {
        self.frozen_since()
            .is_some_and(|since| now.since(since) >= LAST_RESORT_DELAY.min(6 * hang_timeout))
    }

    pub fn problem(&self) -> Option<String> {
        let problem = match self.state {
            State::Working => return None,
            State::Suspect(_) => "its output is overdue and its counters stand still",
            State::Frozen(_) => "it accepts requests and generates nothing",
        };
        Some(match &self.refusal {
            Some(cause) => format!("{problem}, and cannot be probed: {cause}"),
            None => problem.into(),
        })
    }

    /// A slow engine's probe would only queue behind its requests, and may have it reload a model.
    pub fn wants_probe(&self, is_slow: bool) -> bool {
        match self.state {
            State::Working => false,
            State::Suspect(_) => !is_slow || self.prefilling.is_none(),
            State::Frozen(_) => true,
        }
    }

    /// Whether a deadline has passed since the last poll, so that only fresh counters are missing.
    pub fn wants_poll(&self, limits: Limits, now: Time) -> bool {
        let deadline = self.deadline(limits);
        deadline.is_some_and(|deadline| self.polled_at < deadline && deadline <= now)
    }

    /// Takes what the ledger says of the replica.
    pub fn booked(&mut self, load: &ReplicaLoad, now: Time) {
        // A client that gives up clears the ledger's deadline, but a missed deadline still counts.
        let passed = self.due.filter(|due| self.was_due_ahead && *due <= now);
        self.missed = self.missed.or(passed);
        self.was_due_ahead = load.answer_due_micros > Some(0);
        self.due = load
            .answer_due_micros
            .map(|micros| now + Duration::from_micros(micros));
        // What was believed cached may have to be prefilled too.
        let tokens = load.active_prefill_tokens.max(load.pinned_tokens);
        let seconds = PREFILL_SLACK * tokens as f64 / load.prefill_rate;
        let prefill = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let since = self.prefilling.map_or(now, |(since, _)| since);
        self.prefilling = (load.active_prefill_tokens > 0).then_some((since, prefill));
    }

    /// A client got output from the engine.
    pub fn served(&mut self, now: Time) {
        self.served_at = now;
        self.serves_in_silence |= self.is_silent;
        self.worked(now);
    }

    pub fn probed(&mut self, outcome: ProbeOutcome, now: Time) {
        match outcome {
            _ if self.state == State::Working => {}
            ProbeOutcome::Worked => self.worked(now),
            ProbeOutcome::Failed => self.refusal = None,
            ProbeOutcome::Refused(cause) => self.refusal = Some(cause),
        }
    }

    /// The engine has answered no poll for `waited`. Returns whether it has served no client either.
    pub fn silent(&mut self, waited: Duration, hang_timeout: Duration, now: Time) -> bool {
        (self.polled_at, self.is_silent) = (now, true);
        let unserved = now.since(self.served_at);
        // If it serves clients in silence, only overdue output shows that it has stopped.
        let owes_output = self.overdue_at().is_some_and(|due| due <= now);
        if waited.min(unserved) >= hang_timeout && (!self.serves_in_silence || owes_output) {
            self.silent_since.get_or_insert(now);
        }
        unserved >= silence_limit(hang_timeout)
    }

    /// The engine answered a poll.
    pub fn answered(&mut self, counters: Option<Counters>, limits: Limits, now: Time) {
        (self.polled_at, self.is_silent, self.serves_in_silence) = (now, false, false);
        if self.silent_since.take().is_some() && self.state == State::Working {
            self.reset(now);
        }
        self.counts_steps = counters.is_some_and(|counters| counters.pulse.is_some());
        let before = counters.and_then(|counters| self.counters.replace(counters));
        // A frozen engine's HTTP server may still count what is aborted, so a probe is the better proof.
        let awaits_probe = matches!(self.state, State::Frozen(_)) && self.refusal.is_none();
        if before.is_some() && before != counters && !awaits_probe {
            self.worked(now);
        }
        if self.deadline(limits).is_none_or(|deadline| now < deadline) {
            return;
        }
        match self.state {
            State::Working => self.state = State::Suspect(now),
            State::Suspect(_) if !self.cannot_be_tested() => self.state = State::Frozen(now),
            State::Suspect(_) | State::Frozen(_) => {
                self.untested_returns += 1;
                self.reset(now);
            }
        }
    }

    /// A poll failed in another way than by silence.
    pub fn unreachable(&mut self, now: Time) {
        self.polled_at = now;
    }

    /// Clears every suspicion. The new epoch clears the ledger's record of failures too.
    pub fn reset(&mut self, now: Time) {
        self.epoch += 1;
        (self.state, self.silent_since, self.refusal) = (State::Working, None, None);
        (self.worked_at, self.due, self.missed) = (now, None, None);
    }

    fn worked(&mut self, now: Time) {
        if self.state != State::Working || self.silent_since.is_some() {
            self.reset(now);
        }
        (self.worked_at, self.missed, self.untested_returns) = (now, None, 0);
    }

    fn frozen_since(&self) -> Option<Time> {
        match self.state {
            State::Frozen(since) => Some(since),
            _ => self.silent_since,
        }
    }

    fn overdue_at(&self) -> Option<Time> {
        self.missed.or(self.due)
    }

    /// The engine takes no probe, and has no request left that could show whether it works.
    fn cannot_be_tested(&self) -> bool {
        self.refusal.is_some() && self.prefilling.is_none()
    }

    /// When the state changes, unless the engine shows work first.
    fn deadline(&self, limits: Limits) -> Option<Time> {
        let hang_timeout = limits.hang_timeout;
        let exclusion =
            LONGEST_EXCLUSION.min(6 * hang_timeout * (1 << self.untested_returns.min(16)));
        match self.state {
            State::Working => {
                let overdue = self
                    .overdue_at()
                    .map(|due| due.max(self.worked_at + hang_timeout));
                // The ledger does not time an unstreamed reply of any length.
                let stalled = self.prefilling.filter(|_| self.counts_steps);
                let stalled = stalled
                    .map(|(since, prefill)| since.max(self.worked_at) + 2 * hang_timeout + prefill);
                overdue.into_iter().chain(stalled).min()
            }
            State::Suspect(since) if self.cannot_be_tested() => Some(since + exclusion),
            // Without counters, a probe that queues behind real work looks like a hang.
            State::Suspect(since) => Some(match (limits.is_slow, self.counts_steps) {
                (true, _) => since + 24 * hang_timeout,
                (false, true) if self.refusal.is_none() => since + hang_timeout / 2,
                (false, true) => since + hang_timeout,
                (false, false) => since + 2 * hang_timeout,
            }),
            State::Frozen(since) => self.refusal.as_ref().map(|_| since + exclusion),
        }
    }
}

#[cfg(test)]
mod tests;
