//! What a poll of its engine says of a replica.

use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::model::messages::{Engine, ForeignLoad, LoadReport, ReplicaLoad};

use super::progress::Counters;
use super::service::Readiness;
use super::{Contact, Listed, Replica};
use crate::engine::loads::{self, RankLoad};
use crate::engine::{Answer, Metrics, Observation};
use crate::shim::token_ratio::PromptCounts;

impl Replica {
    /// Takes a poll's result, with what is `booked` on it now.
    pub fn observe(
        &mut self,
        observation: Observation,
        booked: ReplicaLoad,
        hang_timeout: Duration,
        now: Time,
    ) {
        let (problem, was_lost) = (self.problem(), self.contact.problem().is_some());
        let address = observation.address().or(self.address);
        if self.address.is_some() && self.address != address {
            self.restarted(now);
        }
        self.address = address;

        let mut fresh = None;
        self.contact = match observation {
            Observation::Unresolved { cause } | Observation::Unreachable { cause, .. } => {
                self.progress.unreachable(now);
                self.was_gone = true;
                Contact::Lost { cause }
            }
            Observation::Absent { cause, .. } => self.ended(cause, Readiness::default(), now),
            Observation::Loading { .. } => {
                let cause = "it is still loading: its /v1/models answers 503".into();
                self.ended(cause, Readiness::loading(), now)
            }
            Observation::Silent { waited, .. } => {
                match self.progress.silent(waited, hang_timeout, now) {
                    true => Contact::Lost {
                        cause: "it does not answer".into(),
                    },
                    false => Contact::Reachable,
                }
            }
            Observation::Answered { answer, .. } => {
                fresh = self.take_answer(*answer, hang_timeout, now);
                Contact::Reachable
            }
        };
        self.log_change(problem, was_lost);
        self.estimate_foreign_load(
            &fresh.unwrap_or_default(),
            booked.requests + u64::from(self.peers.requests),
            now,
        );
    }

    /// Its process has gone, and with it what that said or was suspected of.
    fn ended(&mut self, cause: String, readiness: Readiness, now: Time) -> Contact {
        if self.progress.is_frozen() || self.progress.is_suspect() {
            self.progress.start_afresh(now);
        }
        self.progress.unreachable(now);
        (self.readiness, self.was_gone) = (readiness, true);
        Contact::Dead { cause }
    }

    /// Returns its metrics.
    fn take_answer(
        &mut self,
        answer: Answer,
        hang_timeout: Duration,
        now: Time,
    ) -> Option<Metrics> {
        let Answer {
            engine,
            listing,
            mut metrics,
            is_ready,
            profile,
            mut loads,
        } = answer;
        if engine != Engine::Unknown {
            self.engine = engine;
        }
        if let Some(profile) = profile {
            self.profile = profile;
        }
        if let Some(rank) = self.rank {
            metrics = metrics.and_then(|mut all| all.ranks.remove(&rank));
            loads.retain(|load| load.dp_rank == rank);
        }
        // With no counters to say otherwise, a replica that was gone has restarted.
        let shows_age = |metrics: &Metrics| metrics.started.is_some() || metrics.prompt_tokens > 0;
        if std::mem::take(&mut self.was_gone)
            && !metrics.as_ref().is_some_and(shows_age)
            && self.names.listed != Listed::NeverAnswered
        {
            self.restarted(now);
        }
        if let Some(listing) = listing {
            self.names.take(listing, self.engine, &self.profile);
        }
        if let Some(metrics) = &metrics {
            self.take_metrics(metrics, now);
        }

        let was_paused = self.readiness.pause().is_some();
        if let Some(is_ready) = is_ready {
            self.readiness.set_ready(is_ready);
        }
        if let Some(metrics) = &metrics {
            // vLLM frees its cache to sleep.
            if metrics.is_asleep && !self.readiness.is_asleep {
                self.forget_cache(now);
            }
            self.readiness.is_asleep = metrics.is_asleep;
        }
        if was_paused && self.readiness.pause().is_none() {
            self.progress.start_afresh(now);
        }
        let counters = counters(metrics.as_ref(), &loads);
        self.progress
            .answered(counters, self.limits(hang_timeout), now);
        self.take_report(metrics.as_ref(), loads, now);
        metrics
    }

    /// Without figures the last report stands, and goes stale.
    fn take_report(&mut self, metrics: Option<&Metrics>, loads: Vec<RankLoad>, now: Time) {
        let counts = loads
            .iter()
            .map(|load| (load.num_running_reqs, load.num_waiting_reqs));
        let counts =
            counts.reduce(|sum, rank| (sum.0.saturating_add(rank.0), sum.1.saturating_add(rank.1)));
        if let Some((running, waiting)) =
            counts.or(metrics.map(|metrics| (metrics.running, metrics.waiting)))
        {
            let full = loads::full(&loads, &self.loads);
            self.report = Some(LoadReport {
                as_of_nanos: now.as_nanos(),
                running,
                waiting,
                full,
            });
        }
        self.loads = loads;
    }

    fn take_metrics(&mut self, metrics: &Metrics, now: Time) {
        self.reported_cache_tokens = metrics.cache_tokens.or(self.reported_cache_tokens);
        match self.metrics.take() {
            Some(last)
                if last.started != metrics.started
                    || last.prompt_tokens > metrics.prompt_tokens =>
            {
                self.restarted(now)
            }
            Some(last) => {
                self.prompts.prefilled(
                    metrics.prompts.saturating_sub(last.prompts),
                    metrics.prompt_tokens - last.prompt_tokens,
                );
                self.cache_use.queried_tokens +=
                    metrics.queried_tokens.saturating_sub(last.queried_tokens);
                self.cache_use.cached_tokens +=
                    metrics.cached_tokens.saturating_sub(last.cached_tokens);
            }
            None => self.prompts = PromptCounts::default(),
        }
        self.metrics = Some(metrics.clone());
    }

    pub fn restarted(&mut self, now: Time) {
        tracing::info!("{} has restarted; its cache is forgotten", self.config.url);
        self.restarts += 1;
        self.progress.start_afresh(now);
        self.readiness.is_asleep = false;
        self.forget_cache(now);
        self.metrics = None;
        self.prompts = PromptCounts::default();
    }

    fn estimate_foreign_load(&mut self, metrics: &Metrics, booked: u64, now: Time) {
        let in_engine = metrics.running.saturating_add(metrics.waiting);
        let requests = self.foreign_requests.polled(in_engine, booked, now);
        let share = requests as f64 / in_engine.max(1) as f64;
        self.foreign = ForeignLoad {
            requests: u32::try_from(requests).unwrap_or(u32::MAX),
            waiting: (metrics.waiting as f64 * share) as u32,
            pinned_tokens: (metrics.cache_usage * self.cache_tokens() as f64 * share) as u64,
        };
    }
}

/// SGLang's loads stand in for the metrics that it serves only on request.
fn counters(metrics: Option<&Metrics>, loads: &[RankLoad]) -> Option<Counters> {
    let Some(metrics) = metrics else {
        return Some(Counters {
            pulse: Some(loads::pulse(loads)?),
            ..Counters::default()
        });
    };
    Some(Counters {
        pulse: metrics.pulse,
        tokens: metrics.prompt_tokens,
        finished: metrics.finished,
        cache_usage: metrics.cache_usage,
    })
}
