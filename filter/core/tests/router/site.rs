//! Two workers and a shim, with a record of what became of every request.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::queue::Usage;
use warmpath_core::model::Slot;
use warmpath_core::model::messages::{
    Command, CommandResult, Member, Readings, Task, ToFilterKind,
};
use warmpath_core::{Dialect, End, Forward, Outcome, Refusal, Request, RequestId, Router};

use crate::rig::{Rig, prompt};
use crate::shim::Shim;

pub type Hints<'a> = &'a [(&'a str, &'a str)];

pub const CLASS: &str = "x-dynamo-meta-policy-class";
pub const PIN: &str = "x-warmpath-replica";

pub struct Site {
    pub rig: Rig,
    pub shim: Option<Shim>,
    /// Whether messages arrive after every step. Otherwise the test delivers them.
    pub settles: bool,
    pub waiting: BTreeMap<RequestId, Request>,
    pub running: BTreeMap<RequestId, (Request, Forward)>,
    pub refused: BTreeMap<RequestId, Refusal>,
    /// In the order in which they were forwarded.
    pub started: Vec<RequestId>,
    requests: RequestId,
}

/// Settings under which a replica takes one request, and nothing else makes a request wait.
pub fn one_at_a_time(mut more: Value) -> Value {
    more["max_ongoing_requests"] = json!(1);
    more["late_binding"] = json!(false);
    more
}

/// A trusted policy file with these classes, of which the first is the default.
pub fn with_classes(mut classes: Value) -> Value {
    classes[0]["policy_family"] = json!("any");
    classes[0]["cache_bucket"] = json!("all");
    json!({
        "trust_hints": true,
        "default_policy_family": "any",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "all"}],
        "policy_classes": classes,
    })
}

impl Site {
    pub fn new(settings: Value, replicas: u32) -> Self {
        let mut site = Self {
            rig: Rig::configured(settings, replicas),
            shim: None,
            settles: true,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            refused: BTreeMap::new(),
            started: Vec::new(),
            requests: 0,
        };
        site.start_shim();
        site
    }

    /// One replica that is full with request 1.
    pub fn full(settings: Value) -> Self {
        let mut site = Self::new(one_at_a_time(settings), 1);
        site.send(8, &[]);
        site
    }

    pub fn start_shim(&mut self) {
        let rig = &mut self.rig;
        self.shim = Some(Shim::attach(&rig.config, &mut rig.workers, rig.now));
        self.publish(|_| {});
    }

    pub fn stop_shim(&mut self) {
        self.shim = None;
        for worker in &mut self.rig.workers {
            worker.set_linked(false);
        }
    }

    pub fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) {
        if let Some(shim) = &mut self.shim {
            change(&mut self.rig.membership.members);
            self.rig.membership.version += 1;
            shim.publish(&self.rig.membership, self.rig.now);
        }
        self.step();
    }

    /// Sends a prompt that shares nothing with any other.
    pub fn send(&mut self, tokens: u32, hints: Hints<'_>) -> RequestId {
        self.route(prompt(&[(self.requests as u32 + 1000, tokens)]), hints)
    }

    /// Requests are numbered from 1, and each comes a microsecond after the last.
    pub fn route(&mut self, request: Request, hints: Hints<'_>) -> RequestId {
        self.rig.now = self.rig.now + Duration::from_micros(1);
        let id = self.arrive(request, hints);
        self.step();
        id
    }

    /// The replica refuses a running request, which re-enters under the id that is returned.
    pub fn bounce(&mut self, id: RequestId) -> RequestId {
        let (mut request, forward) = self.running[&id].clone();
        forward.attempt.resume(&mut request);
        let again = self.arrive(request, &[]);
        self.step();
        self.cancel(id);
        again
    }

    pub fn first_token(&mut self, id: RequestId) {
        self.rig.workers[worker_of(id)]
            .in_flight(id)
            .unwrap()
            .first_token(self.rig.now);
        self.step();
    }

    pub fn finish(&mut self, id: RequestId) {
        assert!(self.running.contains_key(&id), "{id} is not running");
        self.end(
            id,
            End::Answered {
                output_tokens: None,
            },
        );
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.end(id, End::Cancelled);
    }

    /// Finishes the running requests one by one, until none is left.
    pub fn drain(&mut self) {
        while let Some(&id) = self.running.keys().next() {
            self.finish(id);
        }
    }

    pub fn wait_millis(&mut self, millis: u64) {
        self.rig.now = self.rig.now + Duration::from_millis(millis);
        for worker in &mut self.rig.workers {
            worker.tick(self.rig.now);
        }
        self.step();
    }

    /// Gives worker 0 a command, and returns its id.
    pub fn command(&mut self, task: Task) -> u64 {
        self.requests += 2;
        let id = self.requests << 32;
        self.command_as(id, task);
        id
    }

    pub fn command_as(&mut self, id: u64, task: Task) {
        self.rig.workers[0].receive(
            ToFilterKind::Command(Command {
                id,
                task: Some(task),
            }),
            self.rig.now,
        );
        self.step();
    }

    pub fn result(&self, command: u64) -> Option<&CommandResult> {
        self.shim.as_ref().unwrap().command_results.get(&command)
    }

    pub fn set_readings(&mut self, readings: Readings) {
        self.rig.tell(&ToFilterKind::Readings(Readings {
            pool: "default".into(),
            ..readings
        }));
    }

    pub fn settle(&mut self) {
        for holder in Vec::from_iter(self.rig.workers.iter_mut().flat_map(Router::take_outbox)) {
            self.rig
                .workers
                .iter_mut()
                .for_each(|worker| worker.cancel_booking(holder, self.rig.now));
        }
        if let Some(shim) = &mut self.shim {
            shim.settle(&mut self.rig.workers, self.rig.now);
        }
        self.collect();
    }

    pub fn deliver_up(&mut self, worker: usize) {
        if let Some(shim) = &mut self.shim {
            shim.deliver_up(worker, &mut self.rig.workers[worker], self.rig.now);
        }
    }

    pub fn deliver_down(&mut self, worker: usize) {
        if let Some(shim) = &mut self.shim {
            shim.deliver_down(worker, &mut self.rig.workers[worker], self.rig.now);
        }
        self.collect();
    }

    pub fn waiters(&self) -> Vec<RequestId> {
        self.waiting.keys().copied().collect()
    }

    pub fn slot(&self, id: RequestId) -> Slot {
        self.running[&id].1.replica.slot
    }

    pub fn load(&self, slot: Slot) -> usize {
        self.running
            .keys()
            .filter(|id| self.slot(**id) == slot)
            .count()
    }

    pub fn code(&self, id: RequestId) -> &str {
        self.refused[&id].code()
    }

    pub fn body(&self, id: RequestId) -> Value {
        serde_json::from_str(&self.refused[&id].body(Dialect::OpenAi)).unwrap()
    }

    pub fn header(&self, id: RequestId, name: &str) -> String {
        let mut headers = self.refused[&id].headers().into_iter();
        headers.find(|(key, _)| *key == name).unwrap().1
    }

    pub fn usage(&self, class: &str) -> Usage {
        let mut classes = self.shim.as_ref().unwrap().scheduler.usage();
        classes.find(|(_, name, _)| *name == class).unwrap().2
    }

    /// Nothing is booked, held or counted as waiting.
    pub fn assert_idle(&mut self) {
        assert_eq!(self.waiters(), [0; 0]);
        assert!(self.shim.as_ref().unwrap().scheduler.is_idle());
        for load in self.rig.loads().values() {
            assert_eq!(
                (
                    load.requests,
                    load.active_prefill_tokens,
                    load.pinned_tokens
                ),
                (0, 0, 0)
            );
        }
        // The fast path is open only while the shared count of waiters is zero.
        self.settles = false;
        let probe = self.send(8, &[]);
        assert!(self.running.contains_key(&probe));
    }

    pub fn arrive(&mut self, request: Request, hints: Hints<'_>) -> RequestId {
        self.requests += 1;
        let id = self.requests;
        let headers = |name: &str| {
            let (_, value) = hints.iter().find(|(key, _)| *key == name)?;
            Some(value.as_bytes().to_vec())
        };
        self.waiting.insert(id, request.clone());
        match self.rig.workers[worker_of(id)].route(id, request, &headers, self.rig.now) {
            Outcome::Hold => {}
            outcome => self.record(id, outcome),
        }
        id
    }

    pub fn end(&mut self, id: RequestId, end: End) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        self.rig.workers[worker_of(id)].close(id, end, self.rig.now);
        self.step();
    }

    fn step(&mut self) {
        if self.settles {
            self.settle()
        } else {
            self.collect()
        }
    }

    fn collect(&mut self) {
        for (id, outcome) in self.rig.released() {
            self.record(id, outcome);
        }
    }

    fn record(&mut self, id: RequestId, outcome: Outcome) {
        let request = self.waiting.remove(&id).expect("only a waiter is released");
        match outcome {
            Outcome::Forward(forward) => {
                self.started.push(id);
                self.running.insert(id, (request, forward));
            }
            Outcome::Refuse(refusal) => drop(self.refused.insert(id, refusal)),
            Outcome::Hold => panic!("{id} was released to be held"),
        }
    }
}

pub fn worker_of(id: RequestId) -> usize {
    id as usize % 2
}
