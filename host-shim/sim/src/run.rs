//! The event loop: time jumps to the next arrival, the next end of an engine's step, or the
//! router's next timer.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_core::model::MAX_REPLICAS;
use warmpath_fleet::engine::{Event, EventKind};
use warmpath_loadgen::{ClosedLoop, Failure, HEADERS_TIMEOUT, Request, Tokens, Workload};

use crate::clients::{Clients, LEAD_TIME, Sent};
use crate::dispatcher::{Destination, Dispatcher};
use crate::fleet::{Fleet, Stage, Submission};
use crate::job::{Job, JobClient};
use crate::llm_d::LlmD;
use crate::simulation::{Error, Router, Run, Simulation, parse_settings};
use crate::warmpath::Warmpath;

impl Simulation<'_> {
    /// Sends every request to a fresh fleet, and runs until the last has ended.
    pub fn run(&self, router: &Router, workload: &Workload) -> Result<Run, Error> {
        self.serve(router, Clients::new(workload, None, self.stream)?)
    }

    /// Runs a closed loop on a fresh fleet, with the requests of `beside` as other traffic.
    pub fn run_users(
        &self,
        router: &Router,
        users: &ClosedLoop,
        beside: &Workload,
    ) -> Result<Run, Error> {
        self.serve(router, Clients::new(beside, Some(users), self.stream)?)
    }

    /// Runs `workload`, and a closed loop if there is one, with a router of your own.
    pub fn run_with(
        &self,
        dispatcher: &mut dyn Dispatcher,
        workload: &Workload,
        users: Option<&ClosedLoop>,
    ) -> Result<Run, Error> {
        let clients = Clients::new(workload, users, self.stream)?;
        Ok(self.drive(dispatcher, self.fleet(false)?, clients))
    }

    /// Runs `workload` with a batch job beside it, which stops when the workload has ended.
    pub(crate) fn run_job(
        &self,
        router: &Router,
        workload: &Workload,
        job: Job<'_>,
    ) -> Result<Run, Error> {
        let mut clients = Clients::new(workload, None, self.stream)?;
        clients.job = Some(JobClient::new(job));
        self.serve(router, clients)
    }

    fn serve(&self, router: &Router, clients: Clients) -> Result<Run, Error> {
        let fleet = self.fleet(matches!(router, Router::Pooled))?;
        let dispatcher: &mut dyn Dispatcher = match router {
            Router::Warmpath(config) => &mut Warmpath::new(self, config, self.proxies),
            Router::LlmD => &mut LlmD::new(&self.engines, self.baseline_pulls),
            Router::Pooled => {
                let config = parse_settings("queue_timeout: 20m").expect("the document is valid");
                &mut Warmpath::new(self, &config, 1)
            }
        };
        Ok(self.drive(dispatcher, fleet, clients))
    }

    fn fleet(&self, is_pooled: bool) -> Result<Fleet, Error> {
        for (what, count, limit) in [
            ("replicas", self.engines.len(), MAX_REPLICAS),
            ("workers", self.workers, 256),
            ("proxies", self.proxies, 64),
        ] {
            if !(1..=limit).contains(&count) {
                return Err(Error::Count(what, limit));
            }
        }
        Ok(Fleet::new(&self.engines, is_pooled)?)
    }

    fn drive(&self, dispatcher: &mut dyn Dispatcher, mut fleet: Fleet, clients: Clients) -> Run {
        if dispatcher.wants_cache_events() {
            fleet.record_cache_events();
        }
        let event_loop = EventLoop {
            simulation: self,
            clients,
            dispatcher,
            fleet,
            open: HashMap::new(),
            timeouts: VecDeque::new(),
            in_transit: BTreeSet::new(),
            rng: Rng::seed_from_u64(1),
        };
        event_loop.run()
    }
}

struct EventLoop<'a> {
    simulation: &'a Simulation<'a>,
    clients: Clients<'a>,
    dispatcher: &'a mut dyn Dispatcher,
    fleet: Fleet,
    /// The requests that have been sent and have not ended, by index.
    open: HashMap<usize, OpenRequest>,
    /// When each user's request times out, unless it has reached an engine and so has its headers.
    timeouts: VecDeque<(Duration, usize)>,
    /// The requests on their way to an engine: time of arrival, index, stage and replica.
    in_transit: BTreeSet<(Duration, usize, Stage, usize)>,
    rng: Rng,
}

struct OpenRequest {
    request: Rc<Request>,
    reply_id: u64,
    is_streamed: bool,
    destination: Option<Destination>,
    donor: Option<usize>,
    cached_tokens: u32,
}

impl EventLoop<'_> {
    fn run(mut self) -> Run {
        let mut now = Duration::ZERO;
        while !self.clients.are_done(now) {
            now = now.max(self.next_deadline(now));
            for event in self.fleet.advance(now) {
                self.observe(event);
            }
            self.time_out(now);
            self.dispatch(now);
            while let Some(sent) = self.clients.poll(now) {
                self.arrive(sent, now);
                self.dispatch(now);
            }
        }
        let mut run = self.clients.finish();
        self.dispatcher.summarize(&mut run);
        run
    }

    fn next_deadline(&self, now: Duration) -> Duration {
        let arrival = self.clients.next_deadline(now);
        let mut timer = self.dispatcher.next_deadline();
        if let Some(time) = arrival.filter(|_| self.open.is_empty()) {
            timer = timer.max(time - LEAD_TIME);
        }
        let delivery = self.in_transit.first().map(|(due, ..)| *due);
        let timeout = self.timeouts.front().map(|(due, _)| *due);
        let events = [arrival, delivery, timeout, self.fleet.next_deadline()];
        events.into_iter().flatten().fold(timer, Duration::min)
    }

    fn arrive(
        &mut self,
        Sent {
            index,
            call,
            reply_id,
        }: Sent,
        now: Duration,
    ) {
        let open = OpenRequest {
            request: call.request.clone(),
            reply_id,
            is_streamed: call.is_streamed,
            destination: None,
            donor: None,
            cached_tokens: 0,
        };
        self.open.insert(index, open);
        self.timeouts
            .extend(call.user.map(|_| (now + HEADERS_TIMEOUT, index)));
        self.dispatcher.arrive(now, index, &call, &self.fleet);
    }

    fn time_out(&mut self, now: Duration) {
        while let Some(&(due, index)) = self.timeouts.front() {
            let is_held = self
                .open
                .get(&index)
                .is_some_and(|open| open.destination.is_none());
            if is_held && due > now {
                return;
            }
            self.timeouts.pop_front();
            if is_held {
                self.dispatcher.cancel(now, index);
                self.end(index, now, Err(Failure::no_headers(HEADERS_TIMEOUT)));
            }
        }
    }

    /// Acts on the router's decisions, and submits the requests that have reached their engines.
    fn dispatch(&mut self, now: Duration) {
        for (index, decision) in self.dispatcher.advance(now, &self.fleet) {
            let Some(open) = self.open.get_mut(&index) else {
                continue;
            };
            let destination = match decision {
                Ok(destination) => destination,
                Err(failure) => {
                    if let Some(destination) = open.destination {
                        self.evict(index, destination, now);
                    }
                    self.end(index, now, Err(failure));
                    continue;
                }
            };
            (open.destination, open.donor) = (Some(destination), self.dispatcher.donor(index));
            self.clients.routed(index, destination);
            let (stage, replica) = match destination.prefiller {
                Some(prefiller) => (Stage::Prefill, prefiller),
                None => (Stage::Whole, destination.replica),
            };
            let due = now + self.simulation.jitter.mul_f64(self.rng.random());
            self.in_transit.insert((due, index, stage, replica));
        }
        while let Some(&(due, index, stage, replica)) = self.in_transit.first()
            && due <= now
        {
            self.in_transit.pop_first();
            let open = &self.open[&index];
            let submission = Submission {
                index,
                request: &open.request,
                reply_id: open.reply_id,
                stage,
                donor: open.donor,
            };
            if let Err(rejection) = self.fleet.submit(now, replica, submission) {
                self.dispatcher.finish(now, index, None);
                self.end(
                    index,
                    now,
                    Err(Failure::http(400, rejection.to_string(), None)),
                );
            }
        }
        for (replica, event) in self.fleet.take_cache_events() {
            self.dispatcher.cache_event(replica, event);
        }
    }

    fn evict(&mut self, index: usize, destination: Destination, now: Duration) {
        self.clients.evicted();
        self.in_transit.retain(|(_, other, ..)| *other != index);
        for replica in destination
            .prefiller
            .into_iter()
            .chain([destination.replica])
        {
            self.fleet.abort(now, replica, index);
        }
    }

    fn observe(&mut self, Event { at, request, kind }: Event) {
        let (index, stage) = Stage::of_request(request);
        let open = self.open.get_mut(&index).expect("the request is open");
        // The cache that counts is that of the engine which computes the prompt.
        if let EventKind::FirstToken { cached_tokens } = kind
            && stage != Stage::Decode
        {
            open.cached_tokens = cached_tokens;
        }
        match (kind, stage) {
            (EventKind::Finished, Stage::Prefill) => {
                let replica = open.destination.expect("the request was routed").replica;
                self.in_transit.insert((at, index, Stage::Decode, replica));
            }
            (EventKind::Finished, _) => {
                let tokens = Tokens {
                    prompt: open.request.prompt_tokens(),
                    cached: Some(open.cached_tokens),
                    output: open.request.output_tokens,
                };
                self.dispatcher.finish(at, index, Some(tokens));
                self.end(index, at, Ok(tokens));
            }
            (EventKind::FirstToken { .. }, Stage::Whole | Stage::Decode) => {
                self.clients.first_token(index, at);
                if open.is_streamed {
                    self.dispatcher.first_token(at, index);
                }
            }
            _ => {}
        }
    }

    fn end(&mut self, index: usize, at: Duration, result: Result<Tokens, Failure>) {
        self.open.remove(&index);
        self.clients.end(index, at, result);
    }
}
