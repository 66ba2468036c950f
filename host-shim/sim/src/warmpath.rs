//! Warmpath's proxies as a dispatcher. This stands in for Envoy's callbacks and for the shim's I/O.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_control::engine::{Answer, Listing, Metrics, Observation, ProbeOutcome};
use warmpath_control::peers::{Batch, PeerUpdate};
use warmpath_control::quotas::Accounts;
use warmpath_control::{Output, PoolEvent, Replica};
use warmpath_core::config::Config;
use warmpath_core::config::gate::RedisAddress;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{Matches, SourceMatch, ToFilterKind};
use warmpath_core::{Dialect, End, Outcome, Prefill, Rng, Router, TICK, Time};
use warmpath_loadgen::{Failure, Request};
use warmpath_rig::Rig;

use crate::deployment::{Deployment, address, engine_at};
use crate::dispatcher::{Decision, Destination, Dispatcher};
use crate::fleet::{Fleet, Load};
use crate::gates::Sensor;
use crate::request::RequestBuilder;
use crate::simulation::{Run, Simulation};

/// About how long a message takes between a filter and the shim.
const LINK_DELAY: Duration = Duration::from_micros(250);

pub struct Warmpath<'a> {
    simulation: &'a Simulation<'a>,
    requests: &'a [Request],
    builder: RequestBuilder<'a>,
    deployment: Deployment,
    proxies: Vec<Proxy>,
    /// By request.
    proxy_of: Vec<usize>,
    rng: Rng,
    timers: BTreeSet<(Duration, Timer)>,
    /// The updates on their way to the other proxies: time of arrival, sender and pool.
    peer_updates: VecDeque<(Duration, usize, String, Vec<PeerUpdate>)>,
    /// The quotas on each Redis server, which all proxies share.
    redis: HashMap<RedisAddress, Accounts>,
    decisions: Vec<Decision>,
}

struct Proxy {
    rig: Rig,
    /// When the rig next has something to do.
    due: Duration,
}

/// The periodic work of every proxy. Pools and checks are named by their index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Tick,
    Poll { pool: usize },
    ReadGate { pool: usize, check: usize },
}

impl Proxy {
    /// The rig with its clock at `now`. The next `advance` delivers what the caller's use of it causes.
    fn at(&mut self, now: Duration) -> &mut Rig {
        (self.rig.now, self.due) = (Time::after_origin(now), now);
        &mut self.rig
    }
}

impl<'a> Warmpath<'a> {
    pub fn new(
        simulation: &'a Simulation<'a>,
        document: &Config,
        proxies: usize,
        requests: &'a [Request],
    ) -> Self {
        let deployment = Deployment::new(document, simulation.engines.len());
        let config = &deployment.config;
        let proxy = |sender: u64| {
            let mut rig = Rig::new(config.clone(), simulation.workers, sender, Time::default());
            rig.link_delay = LINK_DELAY;
            rig.start_shim();
            for pool in config.pools.iter().filter(|pool| pool.peers.is_some()) {
                let joined = [PoolEvent::PeersJoined { sender }, PoolEvent::PeersWritten];
                rig.handle(&pool.name, joined);
            }
            let due = Duration::ZERO;
            Proxy { rig, due }
        };
        let mut timers = vec![Timer::Tick];
        for (pool, settings) in config.pools.iter().enumerate() {
            let checks = 0..settings.admission.gates.checks().len();
            timers.extend(checks.map(|check| Timer::ReadGate { pool, check }));
            timers.push(Timer::Poll { pool });
        }
        Self {
            simulation,
            requests,
            builder: RequestBuilder::new(simulation, config),
            proxies: (1..=proxies as u64).map(proxy).collect(),
            deployment,
            proxy_of: Vec::new(),
            rng: Rng::seed_from_u64(1),
            timers: BTreeSet::from_iter(timers.into_iter().map(|timer| (Duration::ZERO, timer))),
            peer_updates: VecDeque::new(),
            redis: HashMap::new(),
            decisions: Vec::new(),
        }
    }

    /// The worker that has a request.
    fn worker(&mut self, index: usize, now: Duration) -> &mut Router {
        let rig = self.proxies[self.proxy_of[index]].at(now);
        &mut rig.workers[index % self.simulation.workers]
    }

    fn decide(&mut self, index: usize, outcome: Outcome, now: Duration) {
        let decision = match outcome {
            Outcome::Hold => return,
            Outcome::Forward(forward) => Ok(Destination {
                replica: engine_at(&forward.address),
                prefiller: forward.prefill.map(|prefill| match *prefill {
                    Prefill::Sidecar(address) | Prefill::Call { address, .. } => {
                        engine_at(&address)
                    }
                }),
            }),
            Outcome::Refuse(refusal) => {
                self.finish(now, index, None);
                Err(Failure {
                    cause: format!("HTTP {}", refusal.status()),
                    detail: refusal.body(Dialect::OpenAi),
                })
            }
        };
        self.decisions.push((index, decision));
    }

    /// Returns the time until the timer is due again, if it ever is.
    fn fire(&mut self, timer: Timer, late: bool, now: Duration, fleet: &Fleet) -> Option<Duration> {
        let deployment = &self.deployment;
        let rigs = self.proxies.iter_mut().map(|proxy| proxy.at(now));
        match timer {
            Timer::Tick => {
                for rig in rigs {
                    // After a skipped pause the workers must hear from the shim before they tick,
                    // or they would take it for dead.
                    if !late {
                        rig.tick();
                    }
                    (0..rig.workers.len()).for_each(|worker| rig.send_report(worker));
                }
                Some(TICK)
            }
            Timer::Poll { pool } => {
                let config = &deployment.config.pools[pool];
                for rig in rigs {
                    let mut events = Vec::new();
                    for replica in replicas(rig, &config.name) {
                        let engine = deployment.engine(pool, &replica.config);
                        let observation = observation(engine, &fleet.load(engine));
                        events.push(PoolEvent::Polled(replica.id, observation));
                        if replica.wants_probe() {
                            events.push(PoolEvent::Probed(replica.id, ProbeOutcome::Worked));
                        }
                    }
                    rig.handle(&config.name, events);
                }
                Some(config.poll_interval)
            }
            Timer::ReadGate { pool, check } => {
                let config = &deployment.config.pools[pool];
                let check = &config.admission.gates.checks()[check];
                let (sensor, interval) = Sensor::of(check, config)?;
                let loads = deployment.engines(pool).map(|engine| fleet.load(engine));
                let reading = sensor.read(&Vec::from_iter(loads));
                for rig in rigs {
                    let read = PoolEvent::GateRead(check.id, reading.clone());
                    rig.handle(&config.name, [read]);
                }
                Some(interval)
            }
        }
    }

    /// Does what a proxy's control asks of the outside world, which answers at once.
    fn serve(&mut self, proxy: usize, output: Output, now: Duration, fleet: &Fleet) -> Option<()> {
        let time = Time::after_origin(now);
        match output {
            Output::PeerUpdatesReady(pool) => {
                let control = self.proxies[proxy].at(now).control_mut()?;
                let (choices, loads) = control.take_peer_updates(&pool, time)?;
                let updates = choices.into_iter().chain([loads]).collect();
                let due = now + self.simulation.peer_delay;
                self.peer_updates.push_back((due, proxy, pool, updates));
            }
            Output::QuotaCall(call) => {
                let accounts = self.redis.entry(call.address).or_default();
                let mut result = Ok(None);
                for (entry, action) in call.operations {
                    result = accounts.apply(&entry, action, time);
                }
                let control = self.proxies[proxy].at(now).control_mut()?;
                control.quota_call_ended(call.id, result, time);
            }
            Output::Lookup {
                stream,
                pool,
                lookup,
            } => {
                let matches = self.look_up(proxy, pool, lookup.request, fleet)?;
                let rig = self.proxies[proxy].at(now);
                rig.send_message(stream, ToFilterKind::Matches(matches));
            }
            _ => {}
        }
        Some(())
    }

    /// Every indexer knows exactly what each engine's cache holds.
    fn look_up(&self, proxy: usize, pool: String, request: u64, fleet: &Fleet) -> Option<Matches> {
        let mut pools = self.deployment.config.pools.iter().enumerate();
        let (index, config) = pools.find(|(_, config)| config.name == pool)?;
        let sent = &self.requests[request as usize];
        let cached = replicas(&self.proxies[proxy].rig, &pool).map(|replica| {
            let engine = self.deployment.engine(index, &replica.config);
            (replica.id.slot.into(), fleet.cached_tokens(engine, sent))
        });
        let answer = SourceMatch {
            tokens: cached.filter(|(_, tokens)| *tokens > 0).collect(),
            failure: None,
        };
        let policies = config.buckets.groups().map(|group| group.policy.build());
        let indexers = policies.filter_map(|policy| Some(policy.indexer()?.id()));
        Some(Matches {
            sources: indexers.map(|id| (id, answer.clone())).collect(),
            tokens: Some(sent.prompt_tokens()),
            pool,
            request,
        })
    }
}

impl Dispatcher for Warmpath<'_> {
    fn arrive(&mut self, now: Duration, index: usize, fleet: &Fleet) {
        let proxy = self.rng.random_range(0..self.proxies.len());
        self.proxy_of.push(proxy);
        let mut request = self.builder.build(index, &self.requests[index], fleet);
        let header = self.simulation.headers;
        let headers = |name: &str| header(index, name);
        let worker = self.worker(index, now);
        // The simulated indexer finds the prompt by the request's id.
        request.body = worker.pools().needs_bodies().then(Vec::new);
        let outcome = worker.route(index as u64, request, &headers, Time::after_origin(now));
        self.decide(index, outcome, now);
    }

    fn first_token(&mut self, now: Duration, index: usize) {
        if let Some(mut request) = self.worker(index, now).in_flight(index as u64) {
            request.first_token(Time::after_origin(now));
        }
    }

    fn finish(&mut self, now: Duration, index: usize, output_tokens: Option<u32>) {
        let usage = Usage {
            prompt_tokens: Some(self.requests[index].prompt_tokens()),
            output_tokens,
            ..Usage::default()
        };
        let (id, worker) = (index as u64, self.worker(index, now));
        if let Some(mut request) = worker.in_flight(id)
            && output_tokens.is_some()
            && request.counts_tokens()
        {
            request.record_usage(usage);
        }
        let end = output_tokens.map_or(End::Declined, |_| End::Answered { output_tokens });
        worker.close(id, end, Time::after_origin(now));
    }

    fn next_deadline(&self) -> Duration {
        let timer = self.timers.first().map(|(due, _)| *due);
        let delivery = self.peer_updates.front().map(|(due, ..)| *due);
        let proxies = self.proxies.iter().map(|proxy| proxy.due);
        let deadlines = proxies.chain(timer).chain(delivery);
        deadlines.fold(Duration::MAX, Duration::min)
    }

    fn advance(&mut self, now: Duration, fleet: &Fleet) -> Vec<Decision> {
        while let Some(&(due, timer)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            let interval = self.fire(timer, due < now, now, fleet);
            self.timers
                .extend(interval.map(|interval| (now + interval, timer)));
        }
        while let Some((_, sender, pool, updates)) =
            self.peer_updates.pop_front_if(|(due, ..)| *due <= now)
        {
            for proxy in (0..self.proxies.len()).filter(|proxy| *proxy != sender) {
                let batch = Batch {
                    updates: updates.clone(),
                    ..Batch::default()
                };
                let rig = self.proxies[proxy].at(now);
                rig.handle(&pool, [PoolEvent::PeersRead(batch)]);
            }
        }
        for index in 0..self.proxies.len() {
            while self.proxies[index].due <= now {
                let proxy = &mut self.proxies[index];
                proxy.at(now).settle();
                let deadline = proxy.rig.next_deadline();
                proxy.due = deadline.map_or(Duration::MAX, |due| due.since(Time::default()));
                let (released, outputs) = (proxy.rig.take_released(), proxy.rig.take_outputs());
                for (id, outcome) in released {
                    self.decide(id as usize, outcome, now);
                }
                for output in outputs {
                    self.serve(index, output, now, fleet);
                }
            }
        }
        std::mem::take(&mut self.decisions)
    }

    fn summarize(&mut self, run: &mut Run) {
        for Proxy { rig, .. } in &mut self.proxies {
            (0..rig.workers.len()).for_each(|worker| rig.send_report(worker));
            rig.now = rig.now + LINK_DELAY;
            rig.settle();
            for pool in &self.deployment.config.pools {
                let replicas = replicas(rig, &pool.name);
                let predicted = replicas.map(|replica| replica.traffic().cached_tokens);
                run.predicted_cached_tokens += predicted.sum::<u64>();
            }
        }
        let used = BTreeSet::from_iter(run.replicas.iter().flatten().copied());
        let pools = &self.deployment.config.pools;
        for (index, pool) in pools.iter().enumerate() {
            let mut note = |text: String| run.notes.push(format!("pool {}: {text}", pool.name));
            let mut engines = self.deployment.engines(index);
            if pools.len() > 1 && !engines.any(|engine| used.contains(&engine)) {
                note("no request was sent to it; requests pick a pool by model or route".into());
            }
            if pool.observe_only {
                note("observe_only is ignored, and requests are routed".into());
            }
            for check in pool.admission.gates.checks() {
                if let Some((Sensor::Unsimulated, _)) = Sensor::of(check, pool) {
                    note(format!(
                        "gate {} reads a source that is not simulated, so it sees an idle pool",
                        check.name
                    ));
                }
            }
        }
    }
}

/// A pool's replicas as the rig's shim knows them.
fn replicas<'a>(rig: &'a Rig, pool: &str) -> impl Iterator<Item = &'a Replica> + use<'a> {
    let pool = rig.control().and_then(|control| control.pool(pool));
    pool.into_iter().flat_map(|pool| pool.replicas())
}

/// What a poll of an engine finds. The engine lists no models, so it serves those of its pool.
fn observation(engine: usize, load: &Load) -> Observation {
    let metrics = Metrics {
        running: load.stats.running as u64,
        waiting: load.stats.waiting as u64,
        cache_usage: load.cache_usage,
        cache_tokens: Some(load.cache_tokens.into()),
        prompts: load.stats.first_tokens,
        prompt_tokens: load.stats.prompt_tokens,
        pulse: Some(load.stats.generated_tokens as f64),
        ..Metrics::default()
    };
    Observation::Answered {
        address: address(engine),
        answer: Box::new(Answer {
            listing: Some(Listing::Unlisted),
            metrics: Some(metrics),
            ..Answer::default()
        }),
    }
}
