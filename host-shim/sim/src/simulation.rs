//! A simulation's settings and its results.

use std::time::Duration;

use warmpath_core::config::{Config, ConfigError};
use warmpath_fleet::engine::{EngineConfig, InvalidConfig};
use warmpath_loadgen::{ClosedLoop, Report, Sample, TurnSample};

/// A fleet, and how its clients call it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Simulation<'a> {
    /// One engine for each replica.
    pub engines: Vec<EngineConfig>,
    /// Whether replies are streamed. Default true.
    pub stream: bool,
    /// Envoy's worker threads in each proxy. Default 2.
    pub workers: usize,
    /// The number of Warmpath proxies. Each request goes to a random one, and each user stays on
    /// one. Default 1.
    pub proxies: usize,
    /// How long an update takes to reach the other proxies, if the document has `peers`. Default 2 ms.
    pub peer_delay: Duration,
    /// How long a message takes between a filter and its shim. Default 250 µs, and more on a
    /// machine whose cores are full.
    pub link_delay: Duration,
    /// A request takes a random time up to this to reach its engine, as behind a busy tokenizer. Default 0.
    pub jitter: Duration,
    /// Looks up a header of a request, by the request's index. The users' tries are numbered after
    /// the workload's requests. By default there are no headers.
    pub headers: &'a dyn Fn(usize, &str) -> Option<Vec<u8>>,
    /// The models that requests name, in turn. Prompts that start alike name the same model. By
    /// default requests name none.
    pub models: Vec<String>,
    /// The paths, or names of Envoy routes, that requests arrive on, shared out like the models. By
    /// default requests match no pool's `routes`.
    pub routes: Vec<String>,
    /// Whether the model of llm-d has replicas pull from their peers. Default false. Warmpath does
    /// if its document has `p2p_port`.
    pub baseline_pulls: bool,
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
            link_delay: Duration::from_micros(250),
            jitter: Duration::ZERO,
            headers: &|_, _| None,
            models: Vec::new(),
            routes: Vec::new(),
            baseline_pulls: false,
        }
    }
}

/// What picks the replicas.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Router {
    /// Warmpath with this document. The engines take the places of its replicas, pool by pool. If
    /// there are more engines than [places](crate::fleet_size), the replicas repeat.
    Warmpath(Box<Config>),
    /// A model of the profile that llm-d recommends.
    LlmD,
    /// A limit that no router can reach: all replicas share one cache as large as theirs together.
    Pooled,
}

impl Router {
    /// Warmpath with `settings`, which are a document without its replicas.
    pub fn warmpath(settings: &str) -> Result<Self, ConfigError> {
        Ok(Self::Warmpath(Box::new(parse_settings(settings)?)))
    }
}

pub fn parse_settings(settings: &str) -> Result<Config, ConfigError> {
    Config::parse(format!("replicas: ['http://simulated']\n{settings}").as_bytes())
}

/// Why a simulation cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An engine's settings are invalid.
    #[error(transparent)]
    Engine(#[from] InvalidConfig),
    /// The settings of a closed loop are invalid.
    #[error(transparent)]
    Users(#[from] warmpath_loadgen::Error),
    /// There are too few or too many of something.
    #[error("there must be from 1 to {1} {0}")]
    Count(&'static str, usize),
    /// There is no interactive reply whose speed could be measured.
    #[error("no interactive request got a streamed reply of several tokens while the job ran")]
    NoStreams,
}

/// What became of each request, in the workload's order.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Run {
    /// What its client measured.
    pub samples: Vec<Sample>,
    /// The replica that it was sent to, if any.
    pub replicas: Vec<Option<usize>>,
    /// The replica that prefilled it, if that was another one.
    pub prefillers: Vec<Option<usize>>,
    /// Seconds until its first token, which the client of an unstreamed reply cannot see.
    pub prefilled: Vec<f64>,
    /// The turns of the closed loop, if there was one. The fields above leave them out.
    pub turns: Vec<TurnSample>,
    /// When each line of a batch job was answered, in seconds.
    pub(crate) lines_answered: Vec<f64>,
    /// How many running requests were evicted.
    pub(crate) evictions: usize,
    /// The cached tokens that Warmpath predicted, over all requests.
    pub predicted_cached_tokens: u64,
    /// For the user: the parts of the document that the run did not exercise.
    pub notes: Vec<String>,
}

impl Run {
    /// The same figures as `warmpath bench` reports.
    pub fn report(&self) -> Report {
        without_lateness(Report::of(&self.samples, 1.0))
    }

    /// The same figures as `warmpath bench --users` reports, for the closed loop that was run.
    pub fn report_users(&self, users: &ClosedLoop) -> Report {
        without_lateness(users.report(&self.turns, 1.0))
    }
}

/// On virtual time nothing is sent late.
fn without_lateness(mut report: Report) -> Report {
    report.lateness = None;
    report
}
