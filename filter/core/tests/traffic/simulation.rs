//! Real routers and simulated engines on virtual time.

use std::num::NonZeroU32;
use std::time::Duration;

use warmpath_core::config::Config;
use warmpath_core::link::{Member, Membership};
use warmpath_core::prompt::{Block, Prompt, Size, TOKEN_ID_WEIGHT};
use warmpath_core::store::MemoryStore;
use warmpath_core::{Delivery, End, Outcome, Request, Router, TICK, Time};
use warmpath_fleet::engine::{self, Engine, EngineConfig, EventKind};
use warmpath_loadgen::{self as loadgen, Latency, Workload};

use crate::shim::Shim;

const WORKERS: usize = 2;
const TOKENS_PER_BLOCK: NonZeroU32 = NonZeroU32::new(64).unwrap();

pub struct Setup<'a> {
    /// The document's keys besides `replicas`, as YAML.
    pub settings: &'a str,
    pub engines: Vec<EngineConfig>,
    pub delivery: Delivery,
}

/// What happened to each request of the workload.
#[derive(Default)]
pub struct Run {
    pub replicas: Vec<usize>,
    pub cached_tokens: Vec<u32>,
    pub first_token: Vec<f64>,
    pub end_to_end: Vec<f64>,
    /// The routers' own forecast, in all.
    pub predicted_cached_tokens: u64,
}

impl Run {
    pub fn first_token(&self) -> Latency {
        Latency::of(self.first_token.clone()).expect("a workload has requests")
    }

    pub fn end_to_end(&self) -> Latency {
        Latency::of(self.end_to_end.clone()).expect("a workload has requests")
    }

    /// When the last answer ended.
    pub fn makespan(&self, workload: &Workload) -> f64 {
        let ends = workload.requests().iter().zip(&self.end_to_end);
        ends.map(|(request, seconds)| request.arrival.as_secs_f64() + seconds)
            .fold(0.0, f64::max)
    }

    pub fn cached(&self) -> u64 {
        self.cached_tokens.iter().copied().map(u64::from).sum()
    }

    /// The part of the requests that went to `replica`.
    pub fn share(&self, replica: usize) -> f64 {
        self.replicas
            .iter()
            .filter(|chosen| **chosen == replica)
            .count() as f64
            / self.replicas.len() as f64
    }
}

struct Simulation<'a> {
    setup: &'a Setup<'a>,
    requests: &'a [loadgen::Request],
    routers: Vec<Router>,
    shim: Shim,
    engines: Vec<Engine>,
    run: Run,
}

impl Setup<'_> {
    pub fn run(&self, workload: &Workload) -> Run {
        self.run_in_classes(workload, &|_| None)
    }

    /// `class` gives a request's hint, by its index.
    pub fn run_in_classes(
        &self,
        workload: &Workload,
        class: &dyn Fn(usize) -> Option<&'static str>,
    ) -> Run {
        let mut simulation = Simulation::new(self, workload.requests());
        let mut arrivals = workload.requests().iter().enumerate().peekable();
        let (mut now, mut next_tick) = (Duration::ZERO, Duration::ZERO);
        loop {
            let steps = simulation.engines.iter().filter_map(Engine::next_deadline);
            let timer = simulation
                .shim
                .scheduler
                .next_deadline(Time::after_origin(now));
            let arrival = arrivals.peek().map(|(_, request)| request.arrival);
            let Some(next) = steps
                .chain(arrival)
                .chain(timer.map(|timer| timer.since(Time::default())))
                .min()
            else {
                return simulation.finish();
            };
            now = next;
            if now >= next_tick {
                simulation.tick(now);
                next_tick = now + TICK;
            }
            simulation.advance(now);
            simulation.exchange(now);
            while let Some((index, _)) = arrivals.next_if(|(_, request)| request.arrival <= now) {
                simulation.arrive(index, class(index), now);
                simulation.exchange(now);
            }
        }
    }

    fn membership(&self) -> Membership {
        let members = self.engines.iter().zip(0..).map(|(engine, slot)| Member {
            slot,
            generation: 1,
            reachable: true,
            serves_any_model: true,
            cache_tokens: engine.cache_tokens.into(),
            ..Member::default()
        });
        Membership {
            pool: "default".into(),
            version: 1,
            members: members.collect(),
            ..Membership::default()
        }
    }
}

impl<'a> Simulation<'a> {
    fn new(setup: &'a Setup<'a>, requests: &'a [loadgen::Request]) -> Self {
        let document = format!(
            "replicas: ['http://unused']\nqueue_timeout: 20m\n{}",
            setup.settings
        );
        let config = Config::parse(document.as_bytes()).expect("valid settings");
        let store = MemoryStore::default();
        let mut routers: Vec<_> = (0..WORKERS)
            .map(|_| Router::new(&config, store.clone(), 1, Time::default()))
            .collect();
        let mut shim = Shim::attach(&config, &mut routers, Time::default());
        shim.publish(&setup.membership(), Time::default());
        let engines = setup
            .engines
            .iter()
            .map(|config| Engine::new(*config).expect("a valid engine"));
        let count = requests.len();
        let run = Run {
            replicas: vec![usize::MAX; count],
            cached_tokens: vec![0; count],
            first_token: vec![0.0; count],
            end_to_end: vec![0.0; count],
            ..Run::default()
        };
        Self {
            setup,
            requests,
            routers,
            shim,
            engines: engines.collect(),
            run,
        }
    }

    fn tick(&mut self, now: Duration) {
        for router in &mut self.routers {
            router.tick(Time::after_origin(now));
        }
    }

    fn arrive(&mut self, index: usize, class: Option<&str>, now: Duration) {
        let sent = &self.requests[index];
        let mut request = Request::default();
        request.prompt = as_token_ids(sent);
        request.max_tokens = Some(sent.output_tokens);
        request.delivery = self.setup.delivery;
        let outcome = self.routers[index % WORKERS].route(
            index as u64,
            request,
            &|name| {
                class
                    .filter(|_| name == "x-dynamo-meta-policy-class")
                    .map(Into::into)
            },
            Time::after_origin(now),
        );
        if outcome != Outcome::Hold {
            self.start(index, outcome, now);
        }
    }

    /// Messages take no time.
    fn exchange(&mut self, now: Duration) {
        self.shim.settle(&mut self.routers, Time::after_origin(now));
        let released: Vec<_> = self
            .routers
            .iter_mut()
            .flat_map(Router::take_released)
            .collect();
        for (id, outcome) in released {
            self.start(id as usize, outcome, now);
        }
    }

    fn start(&mut self, index: usize, outcome: Outcome, now: Duration) {
        let Outcome::Forward(forward) = outcome else {
            panic!("request {index}: {outcome:?}")
        };
        let sent = &self.requests[index];
        let replica = usize::from(forward.replica.slot);
        let prompt =
            engine::Prompt::from_segments(sent.runs(), self.setup.engines[replica].block_size);
        self.engines[replica]
            .submit(now, index as u64, prompt, sent.output_tokens)
            .expect("the request fits");
        self.run.replicas[index] = replica;
    }

    fn advance(&mut self, now: Duration) {
        for engine in &mut self.engines {
            engine.advance(now);
            while let Some(event) = engine.poll_event() {
                let index = event.request as usize;
                let (router, sent) = (&mut self.routers[index % WORKERS], &self.requests[index]);
                let (at, elapsed) = (
                    Time::after_origin(event.at),
                    (event.at - sent.arrival).as_secs_f64(),
                );
                match event.kind {
                    EventKind::FirstToken { cached_tokens } => {
                        self.run.cached_tokens[index] = cached_tokens;
                        self.run.first_token[index] = elapsed;
                        if self.setup.delivery != Delivery::Whole {
                            router.first_token(index as u64, at);
                        }
                    }
                    EventKind::Progress { .. } => {}
                    EventKind::Finished => {
                        self.run.end_to_end[index] = elapsed;
                        router.finish(
                            index as u64,
                            End::Answered {
                                output_tokens: Some(sent.output_tokens),
                            },
                            at,
                        );
                    }
                }
            }
        }
    }

    fn finish(mut self) -> Run {
        assert!(
            !self.run.replicas.contains(&usize::MAX),
            "a request was stranded"
        );
        self.run.predicted_cached_tokens = self.shim.predicted_cached_tokens;
        self.run
    }
}

fn as_token_ids(request: &loadgen::Request) -> Prompt {
    let hashed = engine::Prompt::from_segments(request.runs(), TOKENS_PER_BLOCK);
    let weight = TOKENS_PER_BLOCK.get() * TOKEN_ID_WEIGHT;
    Prompt {
        blocks: hashed
            .blocks()
            .iter()
            .zip(1..)
            .map(|(hash, count)| Block {
                hash: *hash,
                end: count * weight,
            })
            .collect(),
        size: Size {
            token_ids: hashed.tokens(),
            ..Size::default()
        },
    }
}
