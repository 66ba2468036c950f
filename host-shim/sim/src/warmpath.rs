//! Warmpath's proxies as a dispatcher. This stands in for Envoy's callbacks and for the shim's I/O.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_control::engine::{Answer, Listing, Metrics, Observation, Offload, ProbeOutcome};
use warmpath_control::peers::{Batch, PeerUpdate};
use warmpath_control::quotas::{Accounts, Counted};
use warmpath_control::{Output, PoolEvent, Replica};
use warmpath_core::config::Config;
use warmpath_core::config::gate::RedisAddress;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::Overload;
use warmpath_core::model::messages::{Matches, SourceMatch, ToFilterKind};
use warmpath_core::{Dialect, End, Outcome, Prefill, Rng, Router, TICK, Time};
use warmpath_fleet::engine::{HostStats, KV_BYTES_PER_TOKEN};
use warmpath_loadgen::{Failure, Request, Tokens};
use warmpath_rig::Rig;

use crate::deployment::{Deployment, address, engine_at, engine_on};
use crate::dispatcher::{Call, Decision, Destination, Dispatcher};
use crate::fleet::{Fleet, Load};
use crate::gates::Sensor;
use crate::request::RequestBuilder;
use crate::simulation::{Run, Simulation};

/// The filter reads the usage of one stream in this many, when it doubts a replica's cache.
const USAGE_SAMPLING: usize = 8;

pub struct Warmpath<'a> {
    simulation: &'a Simulation<'a>,
    builder: RequestBuilder<'a>,
    deployment: Deployment,
    proxies: Vec<Proxy>,
    /// The requests that have not ended, by index.
    open: HashMap<usize, OpenRequest>,
    /// The engines that have been sent a request.
    used: BTreeSet<usize>,
    rng: Rng,
    timers: BTreeSet<(Duration, Timer)>,
    /// The updates on their way to the other proxies: time of arrival, sender and pool.
    peer_updates: VecDeque<(Duration, usize, String, Vec<PeerUpdate>)>,
    /// The quotas on each Redis server, which all proxies share.
    redis: HashMap<RedisAddress, Accounts>,
    decisions: Vec<Decision>,
}

struct OpenRequest {
    request: Rc<Request>,
    is_streamed: bool,
    proxy: usize,
    worker: usize,
    donor: Option<usize>,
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
    pub fn new(simulation: &'a Simulation<'a>, document: &Config, proxies: usize) -> Self {
        let deployment = Deployment::new(document, simulation.engines.len());
        let config = &deployment.config;
        let proxy = |sender: u64| {
            let mut rig = Rig::new(config.clone(), simulation.workers, sender, Time::default());
            rig.link_delay = simulation.link_delay;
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
            builder: RequestBuilder::new(simulation, config),
            proxies: (1..=proxies as u64).map(proxy).collect(),
            deployment,
            open: HashMap::new(),
            used: BTreeSet::new(),
            rng: Rng::seed_from_u64(1),
            timers: BTreeSet::from_iter(timers.into_iter().map(|timer| (Duration::ZERO, timer))),
            peer_updates: VecDeque::new(),
            redis: HashMap::new(),
            decisions: Vec::new(),
        }
    }

    /// The worker that has a request.
    fn worker(&mut self, index: usize, now: Duration) -> &mut Router {
        let open = &self.open[&index];
        &mut self.proxies[open.proxy].at(now).workers[open.worker]
    }

    fn close(&mut self, index: usize, end: End, now: Duration) {
        let worker = self.worker(index, now);
        worker.close(index as u64, end, Time::after_origin(now));
        self.open.remove(&index);
    }

    fn decide(&mut self, index: usize, outcome: Outcome, now: Duration) {
        let Some(open) = self.open.get_mut(&index) else {
            return;
        };
        if let Outcome::Forward(forward) = &outcome {
            open.donor = forward.donor.as_ref().map(|it| engine_on(it.remote_host));
        }
        let decision = match outcome {
            Outcome::Hold => return,
            Outcome::Forward(forward) => Ok(Destination {
                replica: engine_at(&forward.address),
                prefiller: forward.prefill.map(|prefill| match *prefill {
                    Prefill::Sidecar(address)
                    | Prefill::Call { address, .. }
                    | Prefill::Nixl { address, .. } => engine_at(&address),
                }),
            }),
            Outcome::Refuse(refusal) => {
                self.close(index, End::Declined, now);
                let mut headers = refusal.headers().into_iter();
                let retry_after = headers.find(|(name, _)| *name == "retry-after");
                let seconds = retry_after.and_then(|(_, seconds)| seconds.parse().ok());
                let detail = refusal.body(Dialect::OpenAi);
                Err(Failure::http(
                    refusal.status(),
                    detail,
                    seconds.map(Duration::from_secs),
                ))
            }
        };
        self.used.extend(decision.as_ref().map(|it| it.replica));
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
                let mut result = Ok(Counted::default());
                // No controller is simulated, so a leased rate limits nothing.
                let operations = call.operations.into_iter();
                for (entry, action) in operations.filter(|(entry, _)| entry.leased_rate.is_none()) {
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
        let sent = &self.open.get(&(request as usize))?.request;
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
    fn arrive(&mut self, now: Duration, index: usize, call: &Call, fleet: &Fleet) {
        let (proxies, workers) = (self.proxies.len(), self.simulation.workers);
        let (proxy, worker) = match call.user {
            // A user's keep-alive connection stays with one worker of one proxy.
            Some(user) => (user % proxies, user / proxies % workers),
            None => (self.rng.random_range(0..proxies), index % workers),
        };
        let open = OpenRequest {
            request: call.request.clone(),
            is_streamed: call.is_streamed,
            proxy,
            worker,
            donor: None,
        };
        self.open.insert(index, open);
        let mut request = self.builder.build(index, call, fleet);
        let header = self.simulation.headers;
        let headers = |name: &str| {
            let own = call.headers.iter().find(|(own, _)| *own == name);
            let own = own.map(|(_, value)| value.clone().into_bytes());
            own.or_else(|| header(index, name))
        };
        let worker = self.worker(index, now);
        // The simulated indexer finds the prompt by the request's id.
        request.body = worker.pools().needs_bodies().then(Vec::new);
        let outcome = worker.route(index as u64, request, &headers, Time::after_origin(now));
        self.decide(index, outcome, now);
    }

    fn donor(&mut self, index: usize) -> Option<usize> {
        self.open.get(&index)?.donor
    }

    fn first_token(&mut self, now: Duration, index: usize) {
        if let Some(mut request) = self.worker(index, now).in_flight(index as u64) {
            request.first_token(Time::after_origin(now));
        }
    }

    fn finish(&mut self, now: Duration, index: usize, tokens: Option<Tokens>) {
        let Some(tokens) = tokens else {
            return self.close(index, End::Declined, now);
        };
        let output_tokens = Some(tokens.output);
        let is_sampled = !self.open[&index].is_streamed || index.is_multiple_of(USAGE_SAMPLING);
        if let Some(mut request) = self.worker(index, now).in_flight(index as u64)
            && (request.counts_tokens() || is_sampled && request.doubts_cache())
        {
            request.record_usage(Usage {
                prompt_tokens: Some(tokens.prompt),
                cached_tokens: tokens.cached,
                output_tokens,
            });
        }
        self.close(index, End::Answered { output_tokens }, now);
    }

    fn cancel(&mut self, now: Duration, index: usize) {
        self.close(index, End::Cancelled, now);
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
                let evicted = proxy.rig.take_evicted().into_iter();
                let evicted = evicted.map(|id| (id, Outcome::Refuse(Overload::Evicted.into())));
                for (id, outcome) in released.into_iter().chain(evicted) {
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
            rig.now = rig.now + rig.link_delay;
            rig.settle();
            for pool in &self.deployment.config.pools {
                let replicas = replicas(rig, &pool.name);
                let predicted = replicas.map(|replica| replica.traffic().cached_tokens);
                run.predicted_cached_tokens += predicted.sum::<u64>();
            }
        }
        let pools = &self.deployment.config.pools;
        for (index, pool) in pools.iter().enumerate() {
            let mut note = |text: String| run.notes.push(format!("pool {}: {text}", pool.name));
            let mut engines = self.deployment.engines(index);
            if pools.len() > 1 && !engines.any(|engine| self.used.contains(&engine)) {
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
        cached_tokens: load.stats.cached_tokens,
        offload: load
            .stats
            .host
            .map(|host| offload(host, load.host_cache_tokens)),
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

/// What vLLM reports of a host tier of `size` tokens.
fn offload(host: HostStats, size: u32) -> Offload {
    Offload {
        host_bytes: Some(f64::from(size) * KV_BYTES_PER_TOKEN),
        stored_bytes: host.stored_tokens as f64 * KV_BYTES_PER_TOKEN,
        loaded_bytes: host.loaded_tokens as f64 * KV_BYTES_PER_TOKEN,
        loaded_tokens: host.loaded_tokens as f64,
        load_seconds: host.load_time.as_secs_f64(),
        pulled_tokens: host.pulled_tokens as f64,
        wait_seconds: host.pull_time.as_secs_f64(),
        ..Offload::default()
    }
}
