//! The event loop: time jumps to the next arrival, the next end of an engine's step, or the
//! router's next timer.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_core::model::MAX_REPLICAS;
use warmpath_fleet::engine::{Event, EventKind};
use warmpath_loadgen::{Failure, Request, Sample, Tokens, Workload};

use crate::dispatcher::Dispatcher;
use crate::fleet::{Fleet, Stage};
use crate::llm_d::LlmD;
use crate::simulation::{Error, Router, Run, Simulation, parse_settings};
use crate::warmpath::Warmpath;

/// The router runs for this long before the first request, to learn its fleet and its peers. Of a
/// longer pause in the traffic only this much is simulated, since a trace may pause for years.
const LEAD_TIME: Duration = Duration::from_secs(1);

impl Simulation<'_> {
    /// Sends every request to a fresh fleet, and runs until the last has ended.
    pub fn run(&self, router: &Router, workload: &Workload) -> Result<Run, Error> {
        for (what, count, limit) in [
            ("replicas", self.engines.len(), MAX_REPLICAS),
            ("workers", self.workers, 256),
            ("proxies", self.proxies, 64),
        ] {
            if !(1..=limit).contains(&count) {
                return Err(Error::Count(what, limit));
            }
        }
        let requests = workload.requests();
        let fleet = Fleet::new(&self.engines, matches!(router, Router::Pooled))?;
        let dispatcher: &mut dyn Dispatcher = match router {
            Router::Warmpath(config) => &mut Warmpath::new(self, config, self.proxies, requests),
            Router::LlmD => &mut LlmD::new(&self.engines, requests),
            Router::Pooled => {
                let config = parse_settings("queue_timeout: 20m").expect("the document is valid");
                &mut Warmpath::new(self, &config, 1, requests)
            }
        };
        let samples = requests.iter().map(|request| Sample {
            arrival: request.arrival.as_secs_f64(),
            lateness: 0.0,
            first_token: None,
            end_to_end: 0.0,
            result: Ok(Tokens::default()),
        });
        let event_loop = EventLoop {
            simulation: self,
            requests,
            dispatcher,
            fleet,
            in_transit: BTreeSet::new(),
            rng: Rng::seed_from_u64(1),
            unfinished: requests.len(),
            run: Run {
                samples: samples.collect(),
                replicas: vec![None; requests.len()],
                prefillers: vec![None; requests.len()],
                prefilled: vec![0.0; requests.len()],
                predicted_cached_tokens: 0,
                notes: Vec::new(),
            },
        };
        Ok(event_loop.run())
    }
}

struct EventLoop<'a> {
    simulation: &'a Simulation<'a>,
    requests: &'a [Request],
    dispatcher: &'a mut dyn Dispatcher,
    fleet: Fleet,
    /// The requests on their way to an engine: time of arrival, index, stage and replica.
    in_transit: BTreeSet<(Duration, usize, Stage, usize)>,
    rng: Rng,
    unfinished: usize,
    run: Run,
}

impl EventLoop<'_> {
    fn run(mut self) -> Run {
        let times = self.requests.iter().map(arrival);
        let mut arrivals = times.enumerate().peekable();
        let mut now = Duration::ZERO;
        while self.unfinished > 0 {
            let next_arrival = arrivals.peek().map(|(_, time)| *time);
            let mut timer = self.dispatcher.next_deadline();
            if let Some(time) = next_arrival.filter(|_| self.unfinished == arrivals.len()) {
                timer = timer.max(time - LEAD_TIME);
            }
            let next_delivery = self.in_transit.first().map(|(due, ..)| *due);
            let events = [next_arrival, next_delivery, self.fleet.next_deadline()];
            now = now.max(events.into_iter().flatten().fold(timer, Duration::min));

            for event in self.fleet.advance(now) {
                self.observe(event);
            }
            self.dispatch(now);
            while let Some((index, _)) = arrivals.next_if(|(_, time)| *time <= now) {
                self.dispatcher.arrive(now, index, &self.fleet);
                self.dispatch(now);
            }
        }
        self.dispatcher.summarize(&mut self.run);
        self.run
    }

    /// Acts on the router's decisions, and submits the requests that have reached their engines.
    fn dispatch(&mut self, now: Duration) {
        for (index, decision) in self.dispatcher.advance(now, &self.fleet) {
            let destination = match decision {
                Ok(destination) => destination,
                Err(failure) => {
                    self.fail(index, failure, now);
                    continue;
                }
            };
            self.run.replicas[index] = Some(destination.replica);
            self.run.prefillers[index] = destination.prefiller;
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
            let request = &self.requests[index];
            if let Err(rejection) = self.fleet.submit(now, replica, index, request, stage) {
                self.dispatcher.finish(now, index, None);
                let failure = Failure {
                    cause: "HTTP 400".into(),
                    detail: rejection.to_string(),
                };
                self.fail(index, failure, now);
            }
        }
    }

    fn observe(&mut self, Event { at, request, kind }: Event) {
        let (index, stage) = Stage::of_request(request);
        let request = &self.requests[index];
        let sample = &mut self.run.samples[index];
        // The cache that counts is that of the engine which computes the prompt.
        if let EventKind::FirstToken { cached_tokens } = kind
            && stage != Stage::Decode
        {
            sample.result = Ok(Tokens {
                prompt: request.prompt_tokens(),
                cached: Some(cached_tokens),
                output: request.output_tokens,
            });
        }
        match (kind, stage) {
            (EventKind::Finished, Stage::Prefill) => {
                let replica = self.run.replicas[index].expect("the request was routed");
                self.in_transit.insert((at, index, Stage::Decode, replica));
            }
            (EventKind::Finished, _) => {
                let output_tokens = Some(request.output_tokens);
                self.dispatcher.finish(at, index, output_tokens);
                self.end(index, at);
            }
            (EventKind::FirstToken { .. }, Stage::Whole | Stage::Decode) => {
                let elapsed = (at - arrival(request)).as_secs_f64();
                self.run.prefilled[index] = elapsed;
                if self.simulation.stream {
                    sample.first_token = Some(elapsed);
                    self.dispatcher.first_token(at, index);
                }
            }
            _ => {}
        }
    }

    fn fail(&mut self, index: usize, failure: Failure, now: Duration) {
        self.run.samples[index].result = Err(failure);
        self.end(index, now);
    }

    fn end(&mut self, index: usize, at: Duration) {
        self.run.samples[index].end_to_end = (at - arrival(&self.requests[index])).as_secs_f64();
        self.unfinished -= 1;
    }
}

fn arrival(request: &Request) -> Duration {
    request.arrival + LEAD_TIME
}
