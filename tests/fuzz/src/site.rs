//! The steps of a script, and the promises that hold after any of them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use warmpath_core::config::Config;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{PickRequest, Command, ToFilterKind, Membership, Report, Reservation, Task, QueueDecisions};
use warmpath_core::model::Block;
use warmpath_control::scheduler::{Action, Event, Scheduler, TicketId};
use warmpath_core::shared::store::{Conflict, Entry, MemoryStore, Store};
use warmpath_core::{
    Attempt, Delivery, Dialect, End, Headers, Outcome, RESERVATION_HEADER, Request, RequestId,
    Router, Time, response_key,
};

use crate::Script;
use crate::setup::{POOL, configs, membership};

/// Longer than any deadline that settings can give.
const AGES: Duration = Duration::from_secs(1 << 25);
/// Messages that cause each other for this many rounds never end.
const MAX_ROUNDS: usize = 1000;
const TOKEN: &str = "0123456789abcdef0123456789abcdef";

thread_local! {
    /// Each with the size of an idle site's shared data.
    static CONFIGS: Vec<(Config, usize)> =
        Vec::from_iter(configs().into_iter().map(|config| {
            let idle_bytes = Site::with(&config, 0).restored_bytes();
            (config, idle_bytes)
        }));
}

/// A store that knows its keys, in the order of their first writes.
#[derive(Clone, Default)]
struct Shared {
    values: MemoryStore,
    keys: Rc<RefCell<Vec<String>>>,
}

impl Store for Shared {
    fn get(&self, key: &str) -> Entry {
        self.values.get(key)
    }

    fn swap(&self, key: &str, bytes: &[u8], seen: Option<u32>) -> Result<(), Conflict> {
        self.values.swap(key, bytes, seen)?;
        self.keys
            .borrow_mut()
            .extend(seen.is_none().then(|| key.into()));
        Ok(())
    }
}

/// One Envoy and its shim.
pub struct Site {
    config: Config,
    idle_bytes: usize,
    store: Shared,
    workers: [Router; 2],
    scheduler: Scheduler,
    is_linked: bool,
    now: Time,
    version: u64,
    requests: RequestId,
    waiting: BTreeMap<RequestId, Request>,
    running: BTreeMap<RequestId, (Request, Attempt)>,
    commands: BTreeSet<u64>,
    /// Those that the scheduler holds, and whether each has a grant out.
    tickets: BTreeMap<TicketId, bool>,
    filters: BTreeSet<u64>,
    verdicts: Vec<Action>,
}

impl Site {
    /// A site whose shim has published the fleet.
    pub fn new(settings: u8) -> Self {
        CONFIGS.with(|configs| {
            let (config, idle_bytes) = &configs[usize::from(settings) % configs.len()];
            Self::with(config, *idle_bytes)
        })
    }

    fn with(config: &Config, idle_bytes: usize) -> Self {
        let (store, now) = (Shared::default(), Time::default() + AGES);
        let mut site = Self {
            config: config.clone(),
            idle_bytes,
            workers: [0, 1].map(|seed| Router::new(config, store.clone(), seed, now)),
            store,
            scheduler: Scheduler::new(config.pools[0].admission.clone(), now),
            is_linked: false,
            now,
            version: 0,
            requests: 0,
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            commands: BTreeSet::new(),
            tickets: BTreeMap::new(),
            filters: BTreeSet::new(),
            verdicts: Vec::new(),
        };
        site.set_linked(true);
        site.publish(0);
        site
    }

    /// Takes a step, and lets all messages arrive. An unknown letter does nothing.
    pub fn step(&mut self, letter: u8, script: &mut Script<'_>) {
        match letter {
            b'r' => self.send(script.byte(), script.byte()),
            b'b' => self.bounce(script),
            b't' => self.first_token(script),
            b'e' => self.end(script),
            b'm' => self.publish(script.byte()),
            b'l' => self.set_linked(!self.is_linked),
            b'n' => self.restart_worker(),
            b'v' => self.reserve(),
            b'w' => self.wait(Duration::from_millis(1 << (script.byte() % 16))),
            _ => return,
        }
        self.settle();
    }

    /// Changes the value that `script` picks, if there is any.
    pub fn corrupt(
        &mut self,
        script: &mut Script<'_>,
        change: impl FnOnce(&mut Vec<u8>, &mut Script<'_>),
    ) {
        let key = script.pick(self.store.keys.borrow().clone());
        if let Some(key) = key {
            let Entry { mut bytes, version } = self.store.get(&key);
            change(&mut bytes, script);
            self.store.swap(&key, &bytes, version).unwrap();
        }
    }

    /// Gives a message to the workers. A command is for one of them.
    pub fn tell(&mut self, message: ToFilterKind) {
        if let ToFilterKind::Command(command) = &message {
            self.commands.insert(command.id);
            self.workers[worker_of(command.id)].receive(message, self.now);
        } else {
            for worker in &mut self.workers {
                worker.receive(message.clone(), self.now);
            }
        }
        self.settle();
    }

    /// Gives a membership to the scheduler alone.
    pub fn adopt(&mut self, membership: Membership) {
        self.handle(Event::Membership(membership));
    }

    /// Gives a filter's report to the scheduler.
    pub fn report(&mut self, filter: u64, report: Report) {
        self.filters.insert(filter);
        for pool in report.pools.into_values() {
            let id = |request| TicketId { filter, request };
            for request in &pool.queue.returned {
                let ticket = self.tickets.entry(id(*request));
                ticket.and_modify(|is_granted| *is_granted = false);
            }
            for request in &pool.queue.ended {
                self.tickets.remove(&id(*request));
            }
            for ticket in &pool.queue.tickets {
                self.tickets.insert(id(ticket.request), false);
            }
            let loads = pool.pages.into_iter().flat_map(|page| page.replicas);
            self.handle(Event::Report {
                filter,
                loads: loads.collect(),
                queue: pool.queue,
            });
        }
    }

    /// Routes a request. They are numbered from 1.
    pub fn route(&mut self, mut request: Request, headers: Headers<'_>) {
        self.requests += 1;
        let (id, worker) = (self.requests, &mut self.workers[worker_of(self.requests)]);
        request.body = worker.pools().needs_bodies().then(Vec::new);
        self.waiting.insert(id, request.clone());
        match worker.route(id, request, headers, self.now) {
            Outcome::Hold => {}
            outcome => self.record(id, outcome),
        }
        self.settle();
    }

    /// Checks that every request gets its answer, and that every booking and ticket ends.
    pub fn close(mut self) {
        self.wait(AGES);
        self.settle();
        assert_eq!(Vec::from_iter(self.waiting.keys()), [&0; 0], "these hang");
        for id in Vec::from_iter(self.running.keys().copied()) {
            self.finish(id, End::Cancelled);
        }
        for id in self.commands.clone() {
            let task = Some(Task::Cancel(()));
            self.tell(ToFilterKind::Command(Command { id, task }));
        }
        self.set_linked(false);
        assert!(self.scheduler.is_idle());
        assert!(self.scheduler.usage().all(|(.., used)| used.requests == 0));
        assert!(
            self.restored_bytes() <= self.idle_bytes,
            "something is held"
        );
    }

    /// Empties the store, to see what the workers put back: their leases, and all that they hold.
    fn restored_bytes(&mut self) -> usize {
        for key in self.store.keys.take() {
            let version = self.store.get(&key).version;
            self.store.swap(&key, &[], version).unwrap();
        }
        self.wait(AGES);
        self.store.values.bytes()
    }

    /// Prompts share as many leading blocks as their `shape`s share low bits.
    fn send(&mut self, shape: u8, traits: u8) {
        let has = |bit: u8| traits >> bit & 1 == 1;
        let block = |depth: u8| Block {
            hash: response_key(&[depth, shape & ((2 << depth) - 1)]),
            end: 512 * (u32::from(depth) + 1),
        };
        let mut request = Request::default();
        request.prompt.blocks = (0..=(shape >> 4) % 7).map(block).collect();
        request.prompt.size.text_bytes = 512 * request.prompt.blocks.len() as u32;
        request.body_bytes = request.prompt.size.text_bytes.into();
        request.model = Some(if has(0) { "adapter" } else { "m" }.into());
        request.response = has(1).then(|| response_key(b"response"));
        (request.delivery, request.max_tokens) = match has(2) {
            true => (Delivery::Whole, Some(8)),
            false => (Delivery::Stream, None),
        };
        self.route(request, &|name| {
            let value = match name {
                "x-session-id" | "userid" => "alice",
                "x-dynamo-meta-policy-class" if has(3) => "batch",
                "x-warmpath-replica" if has(4) => "r1",
                "x-warmpath-no-queue" if has(6) => "true",
                RESERVATION_HEADER if has(7) => TOKEN,
                _ => return None,
            };
            Some(value.into())
        });
    }

    /// A replica refuses a request, which comes back under a new id.
    fn bounce(&mut self, script: &mut Script<'_>) {
        if let Some(id) = script.pick(self.running.keys().copied()) {
            let (mut request, attempt) = self.running[&id].clone();
            self.workers[worker_of(id)].cancel_booking(attempt.holder, self.now);
            attempt.resume(&mut request);
            self.route(request, &|_| None);
            self.finish(id, End::Cancelled);
        }
    }

    fn first_token(&mut self, script: &mut Script<'_>) {
        if let Some(id) = script.pick(self.running.keys().copied()) {
            let worker = &mut self.workers[worker_of(id)];
            worker.in_flight(id).unwrap().first_token(self.now);
            worker.in_flight(id).unwrap().bind_response(b"response", self.now);
        }
    }

    fn end(&mut self, script: &mut Script<'_>) {
        let id = script.pick(self.running.keys().chain(self.waiting.keys()).copied());
        let output_tokens = Some(8);
        let answered = End::Answered { output_tokens };
        let end = script.pick([answered, End::Cancelled, End::Failed, End::Relayed]);
        if let Some((id, end)) = id.zip(end) {
            let usage = Usage {
                prompt_tokens: Some(500),
                cached_tokens: Some(0),
                output_tokens,
            };
            self.workers[worker_of(id)].in_flight(id).unwrap().record_usage(usage);
            self.finish(id, end);
        }
    }

    fn finish(&mut self, id: RequestId, end: End) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        let worker = &mut self.workers[worker_of(id)];
        worker.prefill_ended(id, end, self.now);
        worker.close(id, end, self.now);
    }

    fn reserve(&mut self) {
        let reservation = Some(Reservation {
            token: TOKEN.into(),
            lifetime_millis: 5000,
        });
        self.tell(ToFilterKind::Command(Command {
            id: (1 << 40) + self.commands.len() as u64,
            task: Some(Task::Pick(PickRequest {
                reservation,
                ..PickRequest::default()
            })),
        }));
    }

    fn publish(&mut self, traits: u8) {
        self.version += 1;
        let membership = membership(self.version, traits);
        self.adopt(membership.clone());
        self.tell(ToFilterKind::Membership(membership));
    }

    fn set_linked(&mut self, is_linked: bool) {
        self.is_linked = is_linked;
        for filter in std::mem::take(&mut self.filters) {
            self.tickets.retain(|ticket, _| ticket.filter != filter);
            self.handle(Event::FilterGone(filter));
        }
        self.verdicts.clear();
        for worker in &mut self.workers {
            worker.set_linked(is_linked);
            if is_linked {
                worker.greet(self.now);
                worker.receive(ToFilterKind::Eager(true), self.now);
            }
        }
    }

    /// A worker crashes with its requests, and its successor starts from shared data.
    fn restart_worker(&mut self) {
        self.waiting.retain(|id, _| worker_of(*id) != 0);
        self.running.retain(|id, _| worker_of(*id) != 0);
        self.workers[0] = Router::new(&self.config, self.store.clone(), 0, self.now);
        self.set_linked(self.is_linked);
    }

    fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        for worker in &mut self.workers {
            worker.tick(self.now);
        }
        self.handle(Event::Timer);
    }

    fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let mut is_quiet = self.verdicts.is_empty();
            for action in std::mem::take(&mut self.verdicts) {
                let filter = action.ticket().filter as usize;
                let mut verdicts = QueueDecisions {
                    pool: POOL.into(),
                    ..QueueDecisions::default()
                };
                action.add_to(&mut verdicts);
                if let Some(worker) = self.workers.get_mut(filter) {
                    worker.receive(ToFilterKind::QueueDecisions(verdicts), self.now);
                }
            }
            for index in 0..self.workers.len() {
                for (id, outcome) in self.workers[index].take_released() {
                    self.record(id, outcome);
                }
                for holder in self.workers[index].take_outbox() {
                    is_quiet = false;
                    for worker in &mut self.workers {
                        worker.cancel_booking(holder, self.now);
                    }
                }
                if self.is_linked && self.workers[index].has_urgent_report() {
                    is_quiet = false;
                    let report = self.workers[index].take_report(self.now);
                    self.report(index as u64, report);
                }
            }
            if is_quiet {
                return;
            }
        }
        panic!("the link never falls quiet");
    }

    fn handle(&mut self, event: Event) {
        let mut actions = Vec::new();
        self.scheduler.handle(self.now, event, &mut actions);
        for action in &actions {
            let was_granted = match action {
                Action::Grant { ticket, .. } => self.tickets.insert(*ticket, true),
                Action::Reject { ticket, .. } => self.tickets.remove(ticket),
            };
            assert_eq!(was_granted, Some(false), "no ticket awaits {action:?}");
        }
        let granted = self.tickets.values().filter(|is_granted| **is_granted);
        assert_eq!(self.scheduler.open_grants(), granted.count());
        let deadline = self.scheduler.next_deadline(self.now);
        assert!(deadline.is_none_or(|deadline| deadline > self.now));
        self.verdicts.extend(actions);
    }

    fn record(&mut self, id: RequestId, outcome: Outcome) {
        let request = self.waiting.remove(&id).expect("a request has one outcome");
        match outcome {
            Outcome::Forward(forward) => {
                self.running.insert(id, (request, forward.attempt));
            }
            Outcome::Refuse(refusal) => {
                assert!((400..600).contains(&refusal.status()));
                serde_json::from_str::<serde_json::Value>(&refusal.body(Dialect::OpenAi)).unwrap();
                refusal.headers();
            }
            Outcome::Hold => panic!("{id} was released to be held"),
        }
    }
}

fn worker_of(id: RequestId) -> usize {
    id as usize % 2
}
