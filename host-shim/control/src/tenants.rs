//! What each of the document's tenants has used, waited and been refused, since the shim started.

use std::collections::BTreeMap;

use warmpath_core::config::Config;
use warmpath_core::model::messages::{RequestOutcome, RequestRecord};

use crate::histogram::Histogram;

/// By name. Only the document adds names, so no client can add a series to the metrics.
#[derive(Debug, Default)]
pub(crate) struct Tenants(pub BTreeMap<String, Totals>);

#[derive(Debug)]
pub(crate) struct Totals {
    pub outcomes: BTreeMap<&'static str, u64>,
    /// By code.
    pub refusals: BTreeMap<String, u64>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub waits: Histogram,
    pub first_tokens: Histogram,
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            outcomes: RequestOutcome::NAMES.map(|name| (name, 0)).into(),
            // From zero, or `rate` would miss the first burst.
            refusals: [("quota_exhausted".into(), 0)].into(),
            prompt_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
            waits: Histogram::of_latencies(),
            first_tokens: Histogram::of_latencies(),
        }
    }
}

impl Tenants {
    /// A tenant that stays keeps its totals.
    pub fn configure(&mut self, config: &Config) {
        let mut before = std::mem::take(&mut self.0);
        for tenant in config.tenants.iter().flat_map(|tenants| tenants.iter()) {
            let totals = before.remove(&tenant.name).unwrap_or_default();
            self.0.insert(tenant.name.clone(), totals);
        }
    }

    pub fn add(&mut self, record: &RequestRecord) {
        let outcome = record.outcome();
        let totals = record.tenant.as_ref().and_then(|name| self.0.get_mut(name));
        let Some(totals) = totals.filter(|_| record.is_counted()) else {
            return;
        };
        *totals.outcomes.entry(outcome.name()).or_default() += 1;
        if let Some(code) = &record.refusal {
            *totals.refusals.entry(code.clone()).or_default() += 1;
        }
        // A refusal at once must not make the waits look short.
        if !record.attempts.is_empty() || record.is_slow() {
            totals.waits.observe(record.waited().as_secs_f64());
        }
        if let Some(first_token) = record.first_token() {
            totals.first_tokens.observe(first_token.as_secs_f64());
        }
        if outcome == RequestOutcome::Answered || record.output_tokens > 0 {
            let estimate = u64::from(record.prompt_tokens);
            let prompt = record.counted_prompt_tokens.map_or(estimate, u64::from);
            let predicted = u64::from(record.cached_tokens()) * prompt / estimate.max(1);
            let cached = record.counted_cached_tokens.map_or(predicted, u64::from);
            totals.prompt_tokens += prompt;
            totals.cached_tokens += cached.min(prompt);
            totals.output_tokens += u64::from(record.output_tokens);
        }
    }
}
