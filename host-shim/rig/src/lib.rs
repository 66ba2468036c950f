//! One proxy on virtual time: a real [`Router`] for each Envoy worker, and the shim's real [`Control`].
//!
//! The rig only carries messages between them, as Envoy and the shim's gRPC server do. The
//! simulator, the core's router tests and the fuzzers all use it.
//!
//! Call a [worker](Rig::workers) or the [control](Rig::control), then let the messages arrive: all
//! of them with [`Rig::settle`], or in an order of your choice with [`Rig::deliver_up`] and
//! [`Rig::deliver_down`].

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use warmpath_control::{Control, Options, Output, PoolEvent, StreamId};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{Hello, Report, ToFilterKind, VERSION};
use warmpath_core::shared::store::{MemoryStore, Store};
use warmpath_core::{Outcome, RequestId, Router, Time};

/// Sees the link's messages at the shim's end, in the order that the control reads and writes them.
pub trait Tap {
    /// The control is about to read `report`, with any changes that this makes to it.
    fn on_report(&mut self, _stream: StreamId, _report: &mut Report) {}

    /// The control has sent `message`.
    fn on_message(&mut self, _stream: StreamId, _message: &ToFilterKind) {}

    /// A stream is about to close.
    fn on_disconnect(&mut self, _stream: StreamId) {}
}

impl Tap for () {}

/// One Envoy's workers and their shim.
pub struct Rig<T = ()> {
    /// The document.
    pub config: Config,
    /// Envoy's shared data.
    pub store: MemoryStore,
    /// One router for each worker thread.
    pub workers: Vec<Router>,
    /// The clock. Only the caller moves it.
    pub now: Time,
    /// How long a message takes between a worker and the shim. Default 0.
    pub link_delay: Duration,
    /// What listens on the link.
    pub tap: T,
    seed: u64,
    /// `None` while the shim is down.
    control: Option<Control>,
    /// The open streams, by worker.
    links: BTreeMap<usize, Link>,
    outputs: Vec<Output>,
}

/// One worker's stream, with the messages in transit and their times of arrival.
struct Link {
    stream: StreamId,
    up: VecDeque<(Time, Report)>,
    down: VecDeque<(Time, ToFilterKind)>,
}

impl<T: Tap + Default> Rig<T> {
    /// Workers over an empty store. The shim is down until [`Self::start_shim`].
    pub fn new(config: Config, workers: usize, seed: u64, now: Time) -> Self {
        let store = MemoryStore::default();
        let worker = |_| Router::new(&config, store.clone(), seed, now);
        let workers = (0..workers).map(worker).collect();
        Self {
            config,
            store,
            workers,
            now,
            link_delay: Duration::ZERO,
            tap: T::default(),
            seed,
            control: None,
            links: BTreeMap::new(),
            outputs: Vec::new(),
        }
    }

    /// A new router over `store`, which the caller may put among the [workers](Self::workers).
    pub fn new_worker(&self, store: impl Store + 'static) -> Router {
        Router::new(&self.config, store, self.seed, self.now)
    }

    /// Starts a new shim in place of any other, and connects every worker to it.
    pub fn start_shim(&mut self) {
        self.stop_shim();
        self.control = Some(Control::new(Options {
            // All workers connect at once.
            reconnect_grace: Duration::ZERO,
            ..Options::default()
        }));
        (0..self.workers.len()).for_each(|worker| self.connect(worker));
    }

    /// Kills the shim. The messages in transit are lost.
    pub fn stop_shim(&mut self) {
        self.control = None;
        (0..self.workers.len()).for_each(|worker| self.disconnect(worker));
    }

    /// Opens a worker's stream to the shim, if that runs, in place of any earlier stream.
    pub fn connect(&mut self, worker: usize) {
        self.disconnect(worker);
        let Some(control) = &mut self.control else {
            return;
        };
        let router = &mut self.workers[worker];
        let hello = Hello {
            version: VERSION,
            table: router.table(),
            memberships: router.greet(self.now),
            aliases: router.live_aliases(),
            ..Hello::default()
        };
        router.set_linked(true);
        let mut config = self.config.clone();
        // There is no Envoy cluster that must get a replica's host before the workers hear of it.
        config.envoy.eds = false;
        let link = Link {
            stream: control.connect(&hello, config, self.now),
            up: VecDeque::new(),
            down: VecDeque::new(),
        };
        self.links.insert(worker, link);
    }

    /// Closes a worker's stream, if it has one. The messages in transit are lost.
    pub fn disconnect(&mut self, worker: usize) {
        self.workers[worker].set_linked(false);
        if let Some(link) = self.links.remove(&worker) {
            self.close_stream(link.stream);
        }
    }

    /// Tells the shim that a stream has closed.
    pub fn close_stream(&mut self, stream: StreamId) {
        self.tap.on_disconnect(stream);
        if let Some(control) = &mut self.control {
            control.disconnect(stream, self.now);
            self.poll();
        }
    }

    /// The shim's state, while it runs.
    pub fn control(&self) -> Option<&Control> {
        self.control.as_ref()
    }

    /// The shim's state, to change. Its messages go out with the next delivery.
    pub fn control_mut(&mut self) -> Option<&mut Control> {
        self.control.as_mut()
    }

    /// A worker's stream, if it is connected.
    pub fn stream(&self, worker: usize) -> Option<StreamId> {
        self.links.get(&worker).map(|link| link.stream)
    }

    /// Tells the shim, if it runs, what one of its drivers has found.
    pub fn handle(&mut self, pool: &str, events: impl IntoIterator<Item = PoolEvent>) {
        if let Some(control) = &mut self.control {
            for event in events {
                control.handle(pool, event, self.now);
            }
            self.poll();
        }
    }

    /// Runs every worker's periodic work.
    pub fn tick(&mut self) {
        for worker in &mut self.workers {
            worker.tick(self.now);
        }
    }

    /// Has a worker send a report. Only urgent reports are sent without this call.
    pub fn send_report(&mut self, worker: usize) {
        if let Some(link) = self.links.get_mut(&worker) {
            let report = self.workers[worker].take_report(self.now);
            link.up.push_back((self.now + self.link_delay, report));
        }
    }

    /// Puts a message of the shim's on a stream, if that is a worker's.
    pub fn send_message(&mut self, stream: StreamId, message: ToFilterKind) {
        self.tap.on_message(stream, &message);
        if let Some(link) = self.links.values_mut().find(|link| link.stream == stream) {
            link.down.push_back((self.now + self.link_delay, message));
        }
    }

    /// Has the shim read `report` at once, as if it had arrived on `stream`.
    pub fn read_report(&mut self, stream: StreamId, mut report: Report) {
        if let Some(control) = &mut self.control {
            self.tap.on_report(stream, &mut report);
            control.report(stream, report, self.now);
            self.poll();
        }
    }

    /// Has the shim read a worker's next report. Returns whether one had arrived.
    pub fn deliver_up(&mut self, worker: usize) -> bool {
        self.send_urgent_report(worker);
        let arrived = self.links.get_mut(&worker).and_then(|link| {
            let (_, report) = link.up.pop_front_if(|(due, _)| *due <= self.now)?;
            Some((link.stream, report))
        });
        let Some((stream, report)) = arrived else {
            return false;
        };
        self.read_report(stream, report);
        true
    }

    /// Has a worker read its next message, and any acknowledgements ahead of that. Returns whether
    /// anything had arrived.
    pub fn deliver_down(&mut self, worker: usize) -> bool {
        let mut has_read = false;
        while let Some(link) = self.links.get_mut(&worker)
            && let Some((_, message)) = link.down.pop_front_if(|(due, _)| *due <= self.now)
        {
            let is_acknowledgement = matches!(message, ToFilterKind::Acknowledged(_));
            self.workers[worker].receive(message, self.now);
            self.send_urgent_report(worker);
            has_read = true;
            if !is_acknowledgement {
                break;
            }
        }
        has_read
    }

    /// Runs the shim's timers, and makes one delivery each way for each worker. Returns whether
    /// anything was delivered.
    pub fn step(&mut self) -> bool {
        let cancelled = Vec::from_iter(self.workers.iter_mut().flat_map(Router::take_outbox));
        for holder in &cancelled {
            for worker in &mut self.workers {
                worker.cancel_booking(*holder, self.now);
            }
        }
        self.poll();
        let mut is_busy = !cancelled.is_empty();
        for worker in 0..self.workers.len() {
            is_busy |= self.deliver_up(worker) | self.deliver_down(worker);
        }
        is_busy
    }

    /// Delivers every message that is due, and those that they cause.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// When a message arrives or a timer of the shim's expires, as of the last [`Self::settle`].
    pub fn next_deadline(&self) -> Option<Time> {
        let arrivals = self.links.values().flat_map(|link| {
            let up = link.up.front().map(|(due, _)| *due);
            up.into_iter().chain(link.down.front().map(|(due, _)| *due))
        });
        let timer = self.control.as_ref().map(Control::next_deadline);
        arrivals.chain(timer).min()
    }

    /// The held requests whose wait is over.
    pub fn take_released(&mut self) -> Vec<(RequestId, Outcome)> {
        let workers = self.workers.iter_mut();
        workers.flat_map(Router::take_released).collect()
    }

    /// The running batch requests that must make room.
    pub fn take_evicted(&mut self) -> Vec<RequestId> {
        let workers = self.workers.iter_mut();
        workers.flat_map(Router::take_evicted).collect()
    }

    /// What the control has asked of its drivers, other than to send messages to workers.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    fn send_urgent_report(&mut self, worker: usize) {
        if self.workers[worker].has_urgent_report() {
            self.send_report(worker);
        }
    }

    fn poll(&mut self) {
        let outputs = self.control.as_mut().map(|control| control.poll(self.now));
        for output in outputs.into_iter().flatten() {
            match output {
                Output::Send(stream, message) => self.send_message(stream, message),
                output => self.outputs.push(output),
            }
        }
    }
}
