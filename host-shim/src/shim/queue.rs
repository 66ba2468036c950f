//! One pool's scheduler, with its verdicts sorted by filter and its classes measured.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use warmpath_control::scheduler::{Action, Event, Scheduler};
use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::config::classes::Classes;
use warmpath_core::model::ClassId;
use warmpath_core::model::messages::QueueDecisions;

/// All filters reconnect within this, so a restarted shim knows every waiter before it orders them.
const ROLL_CALL: Duration = Duration::from_millis(400);

#[derive(Debug)]
pub struct Queue {
    pub scheduler: Scheduler,
    classes: Classes,
    records: BTreeMap<ClassId, Record>,
    pool: String,
    actions: Vec<Action>,
}

/// What has become of one class's tickets.
#[derive(Clone, Debug)]
pub struct Record {
    /// Seconds from arrival to grant.
    pub waits: Histogram,
    /// Totals by refusal code.
    pub rejections: BTreeMap<String, u64>,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            waits: Histogram::new(exponential_buckets(0.001, 4.0, 11)),
            rejections: BTreeMap::new(),
        }
    }
}

impl Queue {
    pub fn new(config: &PoolConfig, now: Time) -> Self {
        Self {
            scheduler: Scheduler::new(config.admission.clone(), now + ROLL_CALL),
            classes: config.admission.classes.clone(),
            records: BTreeMap::new(),
            pool: config.name.clone(),
            actions: Vec::new(),
        }
    }

    pub fn record(&self, class: ClassId) -> Record {
        self.records.get(&class).cloned().unwrap_or_default()
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        // An id means another class under another policy.
        if let Event::Configured(admission) = &event
            && admission.classes != self.classes
        {
            self.classes = admission.classes.clone();
            self.records.clear();
        }
        self.scheduler.handle(now, event, &mut self.actions);
    }

    /// By stream.
    pub fn take_verdicts(&mut self) -> BTreeMap<u64, QueueDecisions> {
        let mut verdicts = BTreeMap::new();
        for action in self.actions.drain(..) {
            let (Action::Grant { class, .. } | Action::Reject { class, .. }) = action;
            let record = self.records.entry(class).or_default();
            let of_filter =
                verdicts
                    .entry(action.ticket().filter)
                    .or_insert_with(|| QueueDecisions {
                        pool: self.pool.clone(),
                        ..QueueDecisions::default()
                    });
            match &action {
                Action::Grant { waited, .. } => record.waits.observe(waited.as_secs_f64()),
                Action::Reject { limit, .. } => {
                    let reason = limit
                        .as_ref()
                        .map_or("queueing_declined", |limit| &limit.reason);
                    *record.rejections.entry(reason.into()).or_default() += 1;
                }
            }
            action.add_to(of_filter);
        }
        verdicts
    }
}
