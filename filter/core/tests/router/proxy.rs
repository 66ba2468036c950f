//! The rig with its shim running, as clients see it: a record of what became of every request.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_control::queue::Usage;
use warmpath_control::{Pool, PoolEvent, Script};
use warmpath_core::model::messages::{
    Command, CommandResult, Member, Readings, Task, ToFilterKind,
};
use warmpath_core::model::{ClassId, Slot};
use warmpath_core::{Dialect, End, Forward, Outcome, Refusal, Request, RequestId};

use crate::rig::{ANSWERED, POOL, Released, Reported, Rig, RigExt, prompt};

/// A request's headers.
pub type Hints<'a> = &'a [(&'a str, &'a str)];

pub const CLASS: &str = "x-dynamo-meta-policy-class";
pub const PIN: &str = "x-warmpath-replica";

pub struct Proxy {
    pub rig: Rig,
    /// Whether all messages arrive after every call. Otherwise the test delivers them.
    pub auto_settle: bool,
    pub waiting: BTreeMap<RequestId, Request>,
    pub running: BTreeMap<RequestId, (Request, Forward)>,
    pub refused: BTreeMap<RequestId, Refusal>,
    /// In the order in which they were forwarded.
    pub started: Vec<RequestId>,
}

/// Settings under which a replica takes one request, and nothing else makes a request wait.
pub fn one_at_a_time(mut more: Value) -> Value {
    more["max_ongoing_requests"] = json!(1);
    more["late_binding"] = json!(false);
    more
}

/// Settings that trust hints and have these classes, of which the first is the default.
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

pub fn worker_of(id: RequestId) -> usize {
    id as usize % 2
}

impl Proxy {
    pub fn new(settings: Value, replicas: u32) -> Self {
        let mut proxy = Self {
            rig: Rig::configured(settings, replicas),
            auto_settle: true,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            refused: BTreeMap::new(),
            started: Vec::new(),
        };
        proxy.start_shim();
        proxy
    }

    /// One replica that is full with request 1.
    pub fn full(settings: Value) -> Self {
        let mut proxy = Self::new(one_at_a_time(settings), 1);
        proxy.send(8, &[]);
        proxy
    }

    pub fn start_shim(&mut self) {
        self.rig.start_shim();
        self.rig.tap.reported = Reported::default();
        self.publish(|_| {});
    }

    pub fn stop_shim(&mut self) {
        self.rig.stop_shim();
    }

    pub fn has_shim(&self) -> bool {
        self.rig.control().is_some()
    }

    /// Has the shim change the membership. Does nothing while the shim is down.
    pub fn publish(&mut self, change: impl FnOnce(&mut Vec<Member>)) {
        if self.has_shim() {
            self.rig.publish(change);
        }
        self.step();
    }

    /// Has the shim take `script` in place of what it would work out itself.
    pub fn script(&mut self, script: Script) {
        self.rig.handle(POOL, [PoolEvent::Scripted(script)]);
        self.settle();
    }

    pub fn set_readings(&mut self, readings: Readings) {
        let released = self.rig.broadcast(&ToFilterKind::Readings(Readings {
            pool: POOL.into(),
            ..readings
        }));
        self.record(released);
    }

    /// Sends a prompt that shares nothing with any other.
    pub fn send(&mut self, tokens: u32, hints: Hints<'_>) -> RequestId {
        let token = self.rig.tap.last_id as u32 + 1000;
        self.route(prompt(&[(token, tokens)]), hints)
    }

    /// Requests are numbered from 1, and each comes a microsecond after the last.
    pub fn route(&mut self, request: Request, hints: Hints<'_>) -> RequestId {
        self.rig.now = self.rig.now + Duration::from_micros(1);
        let id = self.arrive(request, hints);
        self.step();
        id
    }

    /// Gives a request to its worker, and delivers no message.
    pub fn arrive(&mut self, request: Request, hints: Hints<'_>) -> RequestId {
        self.rig.tap.last_id += 1;
        let id = self.rig.tap.last_id;
        let headers = |name: &str| {
            let (_, value) = hints.iter().find(|(key, _)| *key == name)?;
            Some(value.as_bytes().to_vec())
        };
        self.waiting.insert(id, request.clone());
        match self.rig.workers[worker_of(id)].route(id, request, &headers, self.rig.now) {
            Outcome::Hold => {}
            outcome => self.record(vec![(id, outcome)]),
        }
        id
    }

    /// The replica refuses a running request, and Envoy retries it. Returns the retry's id.
    pub fn retry(&mut self, id: RequestId) -> RequestId {
        let (mut request, forward) = self.running[&id].clone();
        forward.attempt.resume(&mut request);
        let retry = self.arrive(request, &[]);
        self.step();
        self.cancel(id);
        retry
    }

    pub fn first_token(&mut self, id: RequestId) {
        let request = self.rig.workers[worker_of(id)].in_flight(id);
        request.unwrap().first_token(self.rig.now);
        self.step();
    }

    pub fn end(&mut self, id: RequestId, end: End) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        self.rig.workers[worker_of(id)].close(id, end, self.rig.now);
        self.step();
    }

    pub fn finish(&mut self, id: RequestId) {
        assert!(self.running.contains_key(&id), "{id} is not running");
        self.end(id, ANSWERED);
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
        self.rig.tick();
        self.step();
    }

    /// Gives worker 0 a command, and returns its id.
    pub fn command(&mut self, task: Task) -> u64 {
        // By two, so that the next request still goes to the same worker.
        self.rig.tap.last_id += 2;
        let id = self.rig.tap.last_id << 32;
        self.command_as(id, task);
        id
    }

    pub fn command_as(&mut self, id: u64, task: Task) {
        let task = Some(task);
        self.rig.workers[0].receive(ToFilterKind::Command(Command { id, task }), self.rig.now);
        self.step();
    }

    /// Delivers every message. Workers report every change, without waiting for their next tick.
    pub fn settle(&mut self) {
        loop {
            (0..2).for_each(|worker| self.report_changes(worker));
            let is_busy = self.rig.step();
            if !(self.collect() || is_busy) {
                return;
            }
        }
    }

    /// Has a worker report its changes, and the shim read that worker's oldest report.
    pub fn deliver_up(&mut self, worker: usize) {
        self.report_changes(worker);
        self.rig.deliver_up(worker);
    }

    pub fn deliver_down(&mut self, worker: usize) {
        self.rig.deliver_down(worker);
        self.collect();
    }

    /// The pool as the shim knows it.
    pub fn pool(&self) -> &Pool {
        self.rig.control().unwrap().pool(POOL).unwrap()
    }

    pub fn reported(&self) -> &Reported {
        &self.rig.tap.reported
    }

    pub fn result(&self, command: u64) -> Option<&CommandResult> {
        self.reported().command_results.get(&command)
    }

    pub fn waiters(&self) -> Vec<RequestId> {
        self.waiting.keys().copied().collect()
    }

    pub fn slot(&self, id: RequestId) -> Slot {
        self.running[&id].1.replica.slot
    }

    /// The requests that run on a replica.
    pub fn load(&self, slot: Slot) -> usize {
        let running = self.running.keys();
        running.filter(|id| self.slot(**id) == slot).count()
    }

    /// The code of a request's refusal.
    pub fn code(&self, id: RequestId) -> &str {
        self.refused[&id].code()
    }

    /// The body of a request's refusal.
    pub fn body(&self, id: RequestId) -> Value {
        serde_json::from_str(&self.refused[&id].body(Dialect::OpenAi)).unwrap()
    }

    /// A header of a request's refusal.
    pub fn header(&self, id: RequestId, name: &str) -> String {
        let mut headers = self.refused[&id].headers().into_iter();
        headers.find(|(key, _)| *key == name).unwrap().1
    }

    /// What waits in a class.
    pub fn usage(&self, class: &str) -> Usage {
        let classes = &self.pool().config().admission.classes.profiles()[0].classes;
        let class = classes.iter().position(|own| own.name == class).unwrap() as u16;
        self.pool().scheduler().usage(ClassId { profile: 0, class })
    }

    /// Nothing is open, booked, or counted as waiting.
    pub fn assert_idle(&mut self) {
        assert_eq!(self.waiters(), [0; 0]);
        assert!(self.pool().scheduler().is_idle());
        for worker in &self.rig.workers {
            assert_eq!(worker.open_requests(), 0);
        }
        for load in self.rig.loads().values() {
            let booked = [
                load.requests,
                load.active_prefill_tokens,
                load.pinned_tokens,
            ];
            assert_eq!(booked, [0; 3]);
        }
        // The fast path is open only while the shared count of waiters is zero.
        self.auto_settle = false;
        let probe = self.send(8, &[]);
        assert!(self.running.contains_key(&probe));
    }

    fn step(&mut self) {
        if self.auto_settle {
            self.settle();
        } else {
            self.collect();
        }
    }

    fn report_changes(&mut self, worker: usize) {
        if self.rig.workers[worker].has_report() {
            self.rig.send_report(worker);
        }
    }

    /// Records the waits that have ended, and returns whether there were any.
    fn collect(&mut self) -> bool {
        let released = self.rig.take_released();
        let has_any = !released.is_empty();
        self.record(released);
        has_any
    }

    fn record(&mut self, outcomes: Released) {
        for (id, outcome) in outcomes {
            let request = self.waiting.remove(&id).expect("only a waiter is released");
            match outcome {
                Outcome::Forward(forward) => {
                    self.started.push(id);
                    self.running.insert(id, (request, forward));
                }
                Outcome::Refuse(refusal) => {
                    self.rig.workers[worker_of(id)].close(id, End::Declined, self.rig.now);
                    self.refused.insert(id, refusal);
                }
                Outcome::Hold => panic!("{id} was released to be held"),
            }
        }
    }
}
