//! What one worker has seen of a pool's requests since its last report. It is bounded, as the shim may be away.

use std::time::Duration;

use crate::model::messages::{
    AffinityBinding, BatchRequest, CachedPrefix, Explanation, PlacedRequest, PoolReport,
    ReplySample, ServedRequest, Traffic, Trial, TurnEvent, TurnKind,
};
use crate::model::{Slot, Time};

/// The most items of one kind.
const MAX_ITEMS: usize = 10_000;
const MAX_EXPLANATIONS: usize = 64;
/// The most blocks in all prompts, at twelve bytes each.
const MAX_BLOCKS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct PendingReport {
    report: PoolReport,
    blocks: usize,
    /// Whether the shim must hear at once, since batch work may start or must stop.
    pub is_urgent: bool,
}

impl PendingReport {
    /// Everything else in a report comes together with traffic, or with a change in the ledger.
    pub fn is_empty(&self) -> bool {
        self.report.traffic.is_empty()
            && self.report.choices.is_none()
            && self.report.batch.is_none()
    }

    pub fn take(&mut self) -> PoolReport {
        std::mem::take(self).report
    }

    pub fn traffic(&mut self, slot: Slot) -> &mut Traffic {
        self.report.traffic.entry(slot.into()).or_default()
    }

    pub fn trial(&mut self) -> &mut Trial {
        self.report.trial.get_or_insert_default()
    }

    /// A request has got its first replica after this long.
    pub fn fulfilled(&mut self, waited: Duration) {
        push(&mut self.report.fulfilment_micros, micros(waited));
    }

    pub fn first_token(&mut self, observed: Duration, predicted: Option<Duration>) {
        push(&mut self.report.first_token_micros, micros(observed));
        if let Some(predicted) = predicted {
            push(&mut self.report.predicted_micros, micros(predicted));
        }
    }

    pub fn batch_request(&mut self, request: BatchRequest) {
        self.is_urgent = true;
        push(
            &mut self.report.batch.get_or_insert_default().requests,
            request,
        );
    }

    /// Forgets the batch requests, for a shim that will be told of all that run.
    pub fn forget_batch_work(&mut self) {
        self.report.batch = None;
    }

    pub fn replied(&mut self, sample: ReplySample) {
        push(
            &mut self.report.batch.get_or_insert_default().replies,
            sample,
        );
    }

    pub fn explained(&mut self, explanation: Explanation) {
        if self.report.explanations.len() < MAX_EXPLANATIONS {
            self.report.explanations.push(explanation);
        }
    }

    pub fn served(&mut self, served: ServedRequest) {
        if self.has_room_for(&served.prompt) {
            push(&mut self.report.served, served);
        }
    }

    pub fn placed(&mut self, placed: PlacedRequest) {
        if self.has_room_for(&placed.prompt) {
            push(
                &mut self.report.choices.get_or_insert_default().placed,
                placed,
            );
        }
    }

    pub fn bound(&mut self, binding: AffinityBinding) {
        push(
            &mut self.report.choices.get_or_insert_default().bindings,
            binding,
        );
    }

    pub fn turn(&mut self, slot: Slot, at: Time, kind: TurnKind) {
        let event = TurnEvent {
            slot: slot.into(),
            at_nanos: at.as_nanos(),
            kind: Some(kind),
        };
        push(
            &mut self.report.choices.get_or_insert_default().turns,
            event,
        );
    }

    fn has_room_for(&mut self, prompt: &CachedPrefix) -> bool {
        self.blocks = self.blocks.saturating_add(prompt.hashes.len());
        self.blocks <= MAX_BLOCKS
    }
}

fn push<T>(items: &mut Vec<T>, item: T) {
    if items.len() < MAX_ITEMS {
        items.push(item);
    }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
