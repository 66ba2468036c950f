//! A fleet and its router on virtual time, so that an hour of traffic takes seconds.
//!
//! The engines are those of the simulated fleet. Warmpath is its real routers and scheduler, with a
//! delay on the link between them. Only Envoy and the network are left out.
//!
//! ```
//! use warmpath_fleet::engine::EngineConfig;
//! use warmpath_loadgen::{Length, Shape, Workload};
//! use warmpath_sim::{Router, Simulation};
//!
//! let workload = Workload::generate(Shape::Chat, 10.0, Length::Requests(100), 1)?;
//! let simulation = Simulation::new(vec![EngineConfig::default(); 4]);
//! let report = simulation.run(&Router::LlmD, &workload)?.report();
//! assert_eq!((report.requests, report.failed()), (100, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod fleet;
mod llm_d;
mod proxies;
mod run;
mod warmpath;

use std::time::Duration;

use warmpath_core::config::{Config, PoolConfig};
use warmpath_fleet::engine::{EngineConfig, InvalidConfig};
use warmpath_loadgen::{Failure, Report, Request, Sample, Workload};

use self::fleet::Fleet;
use self::llm_d::LlmD;
use self::proxies::Proxies;
use self::warmpath::Warmpath;

/// A fleet, and the way that its clients call.
#[derive(Clone)]
#[non_exhaustive]
pub struct Simulation<'a> {
    /// One for each replica.
    pub engines: Vec<EngineConfig>,
    /// Whether replies are streamed. Default true.
    pub stream: bool,
    /// Envoy's workers. Default 2.
    pub workers: usize,
    /// How many of Warmpath take the requests, each at random. Default 1.
    pub proxies: usize,
    /// What news takes from one shim to another, if the document has `peers`. Default 2 ms.
    pub peer_delay: Duration,
    /// A request takes a random time up to this to reach its engine, as behind a busy tokenizer. Default 0.
    pub jitter: Duration,
    /// Looks up a header of a request, by its index. Default: none has any.
    pub headers: &'a dyn Fn(usize, &str) -> Option<Vec<u8>>,
}

/// What picks the replicas.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Router {
    /// Warmpath with these settings. Its replicas' own settings go to the engines in order, repeating.
    Warmpath(Box<Config>),
    /// A model of llm-d's default scoring.
    LlmD,
    /// Out of any router's reach: every replica reads, at no cost, one cache as large as all of theirs.
    Pooled,
}

impl Router {
    /// Warmpath with `settings`, which are a document without its replicas.
    pub fn warmpath(settings: &str) -> Result<Self, warmpath_core::config::ConfigError> {
        Ok(Self::Warmpath(Box::new(document(settings)?)))
    }
}

fn document(settings: &str) -> Result<Config, warmpath_core::config::ConfigError> {
    Config::parse(format!("replicas: ['http://simulated']\n{settings}").as_bytes())
}

/// Why a simulation cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No engine can have these settings.
    #[error(transparent)]
    Engine(#[from] InvalidConfig),
    /// There are too few or too many of something.
    #[error("there must be from 1 to {1} {0}")]
    Count(&'static str, usize),
    /// The document needs a part that only the real shim has.
    #[error("{0} cannot be simulated; leave that out of the document")]
    Unsupported(&'static str),
}

/// What became of each request, in the workload's order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// As its client saw it.
    pub samples: Vec<Sample>,
    /// The replica that it was sent to, if any.
    pub replicas: Vec<Option<usize>>,
    /// Seconds until its prefill ended, which the client of an unstreamed reply cannot see.
    pub prefilled: Vec<f64>,
    /// The cached tokens that Warmpath expected, in all.
    pub predicted_cached_tokens: u64,
}

impl Run {
    /// The same figures as a replay gives.
    pub fn report(&self) -> Report {
        let mut report = Report::of(&self.samples, 1.0);
        report.lateness = None;
        report
    }
}

impl Simulation<'_> {
    /// The defaults, for a fleet of `engines`.
    pub fn new(engines: Vec<EngineConfig>) -> Self {
        Self {
            engines,
            stream: true,
            workers: 2,
            proxies: 1,
            peer_delay: Duration::from_millis(2),
            jitter: Duration::ZERO,
            headers: &|_, _| None,
        }
    }

    /// Sends every request to a fresh fleet, and runs until the last has ended.
    pub fn run(&self, router: &Router, workload: &Workload) -> Result<Run, Error> {
        let counts = [
            (
                "replicas",
                self.engines.len(),
                warmpath_core::model::MAX_REPLICAS,
            ),
            ("workers", self.workers, 256),
            ("proxies", self.proxies, 64),
        ];
        if let Some((what, _, limit)) = counts
            .into_iter()
            .find(|(_, count, limit)| !(1..=*limit).contains(count))
        {
            return Err(Error::Count(what, limit));
        }
        let fleet = Fleet::new(&self.engines, matches!(router, Router::Pooled))?;
        let dispatcher: &mut dyn Dispatcher = match router {
            Router::Warmpath(config) => &mut Proxies::new(self, config, only_pool(config)?),
            Router::LlmD => &mut LlmD::new(&self.engines),
            Router::Pooled => {
                let config = document("queue_timeout: 20m").expect("the document is valid");
                &mut Warmpath::new(self, &config, only_pool(&config)?, 0)
            }
        };
        Ok(run::run(dispatcher, fleet, workload.requests(), self))
    }
}

fn only_pool(config: &Config) -> Result<&PoolConfig, Error> {
    let [pool] = &*config.pools else {
        return Err(Error::Unsupported("more than one pool"));
    };
    let has_indexer = pool
        .buckets
        .groups()
        .any(|group| group.policy.build().indexer().is_some());
    let needs = [
        ("a gate", !pool.admission.gates.checks().is_empty()),
        ("a remote indexer", has_indexer),
        (
            "a replica's role",
            pool.replicas.iter().any(|replica| replica.role.is_some()),
        ),
        ("a pool with routes", !pool.routes.is_empty()),
    ];
    match needs.into_iter().find(|(_, is_needed)| *is_needed) {
        Some((what, _)) => Err(Error::Unsupported(what)),
        None => Ok(pool),
    }
}

/// A request's index, and its replica or the reason that it gets none.
type Verdict = (usize, Result<usize, Failure>);

/// A router as the event loop drives it. Requests are named by their index.
trait Dispatcher {
    fn arrive(&mut self, now: Duration, index: usize, request: &Request, fleet: &Fleet);

    fn first_token(&mut self, _now: Duration, _index: usize) {}

    /// Without `output_tokens`, the engine turned it down.
    fn finish(&mut self, _now: Duration, _index: usize, _output_tokens: Option<u32>) {}

    /// When to call [`Self::wake`].
    fn next_deadline(&self) -> Duration;

    fn wake(&mut self, now: Duration, fleet: &Fleet);

    fn take_verdicts(&mut self) -> Vec<Verdict>;

    fn predicted_cached_tokens(&self) -> u64 {
        0
    }
}
