//! The shim's part in the slow path: a real scheduler behind one ordered stream for each worker.

use std::collections::{BTreeMap, HashMap, VecDeque};

use warmpath_control::scheduler::{Event, Mirror, Scheduler};
use warmpath_core::config::Config;
use warmpath_core::model::CheckId;
use warmpath_core::model::messages::{
    Allowance, Allowances, CommandResult, GateReport, Lookup, Membership, QueueDecisions, Report,
    ToFilterKind,
};
use warmpath_core::{Router, Time};

pub struct Shim {
    pub scheduler: Scheduler,
    /// The sum over all reports.
    pub predicted_cached_tokens: u64,
    pub command_results: HashMap<u64, CommandResult>,
    /// By worker.
    pub reserved: Vec<u32>,
    /// All reports in one. The test plays the quotas itself.
    pub gates: GateReport,
    /// The test plays the indexer too.
    pub lookups: Vec<Lookup>,
    mirror: Mirror,
    up: Vec<VecDeque<Report>>,
    down: Vec<VecDeque<ToFilterKind>>,
}

impl Shim {
    /// Starts afresh, with every worker attached and eager.
    pub fn attach(config: &Config, workers: &mut [Router], now: Time) -> Self {
        for worker in &mut *workers {
            worker.greet(now);
            worker.set_linked(true);
            worker.receive(ToFilterKind::Eager(true), now);
        }
        Self {
            scheduler: Scheduler::new(config.pools[0].admission.clone(), now),

            predicted_cached_tokens: 0,
            command_results: HashMap::new(),
            reserved: vec![0; workers.len()],
            gates: GateReport::default(),
            lookups: Vec::new(),
            mirror: Mirror::default(),
            up: vec![VecDeque::new(); workers.len()],
            down: vec![VecDeque::new(); workers.len()],
        }
    }

    pub fn publish(&mut self, membership: &Membership, now: Time) {
        for stream in &mut self.down {
            stream.push_back(ToFilterKind::Membership(membership.clone()));
        }
        self.handle(Event::Membership(membership.clone()), now);
    }

    pub fn allow(&mut self, checks: BTreeMap<CheckId, Allowance>, now: Time) {
        let allowances = Allowances {
            pool: "default".into(),
            checks: checks.clone(),
        };
        for stream in &mut self.down {
            stream.push_back(ToFilterKind::Allowances(allowances.clone()));
        }
        self.handle(Event::Allowances(checks), now);
    }

    /// Lets all messages arrive, and those that they cause.
    pub fn settle(&mut self, workers: &mut [Router], now: Time) {
        self.handle(Event::Timer, now);
        loop {
            let mut is_quiet = true;
            for (index, worker) in workers.iter_mut().enumerate() {
                is_quiet &=
                    !(self.deliver_up(index, worker, now) | self.deliver_down(index, worker, now));
            }
            if is_quiet {
                return;
            }
        }
    }

    /// The shim reads one report of this worker, if there is any.
    pub fn deliver_up(&mut self, index: usize, worker: &mut Router, now: Time) -> bool {
        self.collect(index, worker, now);
        let Some(report) = self.up[index].pop_front() else {
            return false;
        };
        self.command_results.extend(
            report
                .commands
                .into_iter()
                .map(|result| (result.id, result)),
        );
        for pool in report.pools.into_values() {
            self.reserved[index] = pool.reserved;
            self.lookups.extend(pool.lookups);
            let news = pool.gates.unwrap_or_default();
            self.gates.quota_requests.extend(news.quota_requests);
            self.gates.settlements.extend(news.settlements);
            self.gates.decisions.extend(news.decisions);
            self.predicted_cached_tokens += pool
                .traffic
                .values()
                .map(|traffic| traffic.cached_tokens)
                .sum::<u64>();
            let loads = self.mirror.update(0, &pool.pages);
            self.handle(
                Event::Report {
                    filter: index as u64,
                    loads,
                    queue: pool.queue,
                },
                now,
            );
        }
        true
    }

    /// This worker reads one message of the shim, if there is any.
    pub fn deliver_down(&mut self, index: usize, worker: &mut Router, now: Time) -> bool {
        let Some(message) = self.down[index].pop_front() else {
            return false;
        };
        worker.receive(message, now);
        self.collect(index, worker, now);
        true
    }

    /// This worker's stream ends, and what was on it is lost.
    pub fn disconnect(&mut self, index: usize, now: Time) {
        self.up[index].clear();
        self.down[index].clear();
        self.handle(Event::FilterGone(index as u64), now);
    }

    fn collect(&mut self, index: usize, worker: &mut Router, now: Time) {
        if worker.has_urgent_report() {
            self.up[index].push_back(worker.take_report(now));
        }
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        let mut actions = Vec::new();
        self.scheduler.handle(now, event, &mut actions);
        for action in actions {
            let mut verdicts = QueueDecisions {
                pool: "default".into(),
                ..QueueDecisions::default()
            };
            let ticket = action.ticket();
            action.add_to(&mut verdicts);
            self.down[ticket.filter as usize].push_back(ToFilterKind::QueueDecisions(verdicts));
        }
    }
}
