//! Whether a replica is in service, and if it is not, why.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::messages::Engine;

use super::progress::Limits;
use super::{Contact, Replica};
use crate::engine::Access;
use crate::engine::probe::{Probe, Target};

/// Why an engine says that it wants no requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Loading,
    Sleeping,
    Draining,
}

/// What the engine has last said of that.
#[derive(Debug, Default)]
pub struct Readiness {
    pub is_asleep: bool,
    unready: Option<Pause>,
    was_ready: bool,
}

impl Readiness {
    pub fn loading() -> Self {
        Self {
            unready: Some(Pause::Loading),
            ..Self::default()
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        self.unready.or(self.is_asleep.then_some(Pause::Sleeping))
    }

    pub fn set_ready(&mut self, is_ready: bool) {
        self.was_ready |= is_ready;
        self.unready = match (is_ready, self.was_ready) {
            (true, _) => None,
            (false, true) => Some(Pause::Draining),
            (false, false) => Some(Pause::Loading),
        };
    }
}

impl Replica {
    /// Whether nothing speaks against sending it a request.
    pub fn is_sound(&self) -> bool {
        self.contact == Contact::Reachable
            && self.readiness.pause().is_none()
            && !self.progress.is_suspect()
            && !self.progress.is_frozen()
    }

    /// What does.
    pub fn problem(&self) -> Option<String> {
        let pause = self.readiness.pause().map(|pause| match pause {
            Pause::Loading => "it says that it is still loading",
            Pause::Sleeping => "its metrics say that it sleeps",
            Pause::Draining => "it drains: its /ready answers 503",
        });
        let problem = self.contact.problem().or(pause).map(Into::into);
        problem.or_else(|| self.progress.problem())
    }

    /// Logs a change of the problem that it had `before`.
    pub fn log_change(&self, before: Option<String>, was_lost: bool) {
        let is_lost = self.contact.problem().is_some();
        match self.problem() {
            // The cause of an outage may change with each poll.
            problem if problem == before || (is_lost && was_lost) => {}
            Some(cause) if is_lost => {
                tracing::warn!("{} is left out until it answers: {cause}", self.label())
            }
            Some(cause) => tracing::warn!("{} is left out: {cause}", self.label()),
            None if was_lost => tracing::info!("{} answers", self.label()),
            None => tracing::info!("{} is back in service", self.label()),
        }
    }

    /// Has it polled now if a verdict on it is due.
    pub fn poll_if_due(&self, hang_timeout: Duration, now: Time) {
        if self.progress.wants_poll(self.limits(hang_timeout), now) {
            self.alarm.notify_one();
        }
    }

    pub fn wants_probe(&self) -> bool {
        self.readiness.pause().is_none() && self.progress.wants_probe(self.loads_on_demand())
    }

    /// How to test it, while it is to be tested.
    pub fn probe(&self, declared: &[String], ca_file: Option<&str>) -> Option<Probe> {
        let address = self.address.filter(|_| self.wants_probe())?;
        let configured = self.models().unwrap_or(declared).first();
        Some(Probe {
            access: Access::new(&self.config, ca_file),
            address,
            engine: self.engine,
            target: match self.profile.prefills || self.profile.decodes {
                true => Target::Nothing,
                false => self.names.probe_target(configured),
            },
            rank: self.local_rank,
        })
    }

    pub(super) fn limits(&self, hang_timeout: Duration) -> Limits {
        Limits {
            hang_timeout,
            is_slow: matches!(self.engine, Engine::Ollama | Engine::LlamaCpp),
        }
    }

    fn loads_on_demand(&self) -> bool {
        self.engine == Engine::Ollama || self.names.loads_on_demand
    }
}
