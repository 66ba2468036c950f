//! One pool's scheduler, with its verdicts sorted by filter and its classes measured.

use std::collections::BTreeMap;

use warmpath_core::Time;
use warmpath_core::config::PoolConfig;
use warmpath_core::model::ClassId;
use warmpath_core::model::messages::{QueueDecisions, ToFilterKind};

use crate::histogram::Histogram;
use crate::link::Link;
use crate::scheduler::{Action, Event, Scheduler};

#[derive(Debug)]
pub struct Waiters {
    pub scheduler: Scheduler,
    pub stats: BTreeMap<ClassId, ClassStats>,
    /// The scheduler's, as of the last flush.
    pub next_deadline: Option<Time>,
    /// Whether the scheduler has had an event since then.
    is_changed: bool,
    actions: Vec<Action>,
}

/// What has become of one class's tickets.
#[derive(Clone, Debug)]
pub struct ClassStats {
    /// Seconds from arrival to grant.
    pub waits: Histogram,
    /// Totals by refusal code.
    pub rejections: BTreeMap<String, u64>,
}

impl Default for ClassStats {
    fn default() -> Self {
        Self {
            waits: Histogram::exponential(0.001, 4.0, 11),
            rejections: BTreeMap::new(),
        }
    }
}

impl Waiters {
    /// Nothing is granted before `start`.
    pub fn new(config: &PoolConfig, start: Time) -> Self {
        Self {
            scheduler: Scheduler::new(config.admission.clone(), start),
            stats: BTreeMap::new(),
            next_deadline: None,
            is_changed: false,
            actions: Vec::new(),
        }
    }

    pub fn count(&self) -> u64 {
        self.scheduler
            .usage()
            .map(|(.., usage)| usage.requests)
            .sum()
    }

    pub fn stats(&self, class: ClassId) -> ClassStats {
        self.stats.get(&class).cloned().unwrap_or_default()
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        self.scheduler.handle(now, event, &mut self.actions);
        self.is_changed = true;
    }

    /// Wakes the scheduler if that is due, and sends its verdicts.
    pub fn flush(&mut self, pool: &str, link: &mut Link, now: Time) {
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            self.handle(Event::Timer, now);
        }
        if !std::mem::take(&mut self.is_changed) {
            return;
        }
        self.next_deadline = self.scheduler.next_deadline(now);
        let mut verdicts = BTreeMap::<_, QueueDecisions>::new();
        for action in self.actions.drain(..) {
            match &action {
                Action::Grant { class, waited, .. } => {
                    self.stats
                        .entry(*class)
                        .or_default()
                        .waits
                        .observe(waited.as_secs_f64());
                }
                Action::Reject { class, limit, .. } => {
                    let reason = limit
                        .as_ref()
                        .map_or("queueing_declined", |limit| &limit.reason);
                    let stats = self.stats.entry(*class).or_default();
                    *stats.rejections.entry(reason.into()).or_default() += 1;
                }
            }
            let of_filter = verdicts.entry(action.ticket().filter).or_default();
            action.add_to(of_filter);
        }
        for (stream, verdicts) in verdicts {
            let pool = pool.into();
            link.send(
                stream,
                ToFilterKind::QueueDecisions(QueueDecisions { pool, ..verdicts }),
            );
        }
    }
}
