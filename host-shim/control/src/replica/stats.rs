//! What an engine's metrics say of its load and its cache.

use serde::Serialize;
use warmpath_core::Time;
use warmpath_core::model::messages::LoadReport;

use super::hangs::Counters;
use crate::engine::Metrics;
use crate::engine::loads::{self, RankLoad};
use crate::token_ratio::PromptCounts;

/// Prompt tokens, and the part of them that was cached.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct CacheUse {
    pub queried_tokens: u64,
    pub cached_tokens: u64,
}

#[derive(Debug, Default)]
pub struct EngineStats {
    /// The latest metrics of the running process.
    pub metrics: Option<Metrics>,
    /// The engine's load, as it last reported.
    pub report: Option<LoadReport>,
    pub cache_tokens: Option<u64>,
    /// Totals since the shim started.
    pub cache_use: CacheUse,
    pub prompts: PromptCounts,
    loads: Vec<RankLoad>,
}

impl EngineStats {
    /// When the engine's process started, in Unix seconds.
    pub fn started(&self) -> Option<f64> {
        self.metrics.as_ref()?.started
    }

    /// Whether `metrics` come from another process than the last metrics did.
    pub fn is_restart(&self, metrics: &Metrics) -> bool {
        let last = self.metrics.as_ref();
        last.is_some_and(|last| {
            last.started != metrics.started || last.prompt_tokens > metrics.prompt_tokens
        })
    }

    /// Takes a poll's figures, and returns those that show whether the engine works.
    pub fn update(
        &mut self,
        metrics: Option<&Metrics>,
        loads: Vec<RankLoad>,
        now: Time,
    ) -> Option<Counters> {
        let counts = loads
            .iter()
            .map(|load| (load.num_running_reqs, load.num_waiting_reqs));
        let counts =
            counts.reduce(|sum, rank| (sum.0.saturating_add(rank.0), sum.1.saturating_add(rank.1)));
        // Without figures the last report stands, and goes stale.
        if let Some((running, waiting)) =
            counts.or(metrics.map(|metrics| (metrics.running, metrics.waiting)))
        {
            self.report = Some(LoadReport {
                as_of_nanos: now.as_nanos(),
                running,
                waiting,
                full: loads::full(&loads, &self.loads),
            });
        }
        self.loads = loads;
        let Some(metrics) = metrics else {
            // SGLang's loads stand in for the metrics that it serves only on request.
            return Some(Counters {
                pulse: Some(loads::pulse(&self.loads)?),
                ..Counters::default()
            });
        };
        self.count(metrics);
        Some(Counters {
            pulse: metrics.pulse,
            tokens: metrics.prompt_tokens,
            finished: metrics.finished,
            cache_usage: metrics.cache_usage,
        })
    }

    fn count(&mut self, metrics: &Metrics) {
        self.cache_tokens = metrics.cache_tokens.or(self.cache_tokens);
        let Some(last) = self.metrics.replace(metrics.clone()) else {
            self.prompts = PromptCounts::default();
            return;
        };
        let growth = |figure: fn(&Metrics) -> u64| figure(metrics).saturating_sub(figure(&last));
        self.prompts
            .prefilled(growth(|all| all.prompts), growth(|all| all.prompt_tokens));
        self.cache_use.queried_tokens += growth(|all| all.queried_tokens);
        self.cache_use.cached_tokens += growth(|all| all.cached_tokens);
    }
}
