//! The simulated engines, run in the order that their steps end.

use std::collections::BTreeSet;
use std::time::Duration;

use warmpath_fleet::engine::{
    CacheEvent, Engine, EngineConfig, EngineStats, Event, EventKind, InvalidConfig, PrefixCache,
    Prompt, Rejection,
};
use warmpath_loadgen::Request;

/// The part of a request that one engine runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Whole,
    Prefill,
    /// The prompt's cache has come from the prefilling engine, in no time.
    Decode,
}

impl Stage {
    const ALL: [Self; 3] = [Self::Whole, Self::Prefill, Self::Decode];

    /// The index and the stage that an engine's request id stands for.
    pub fn of_request(id: u64) -> (usize, Self) {
        let (id, stages) = (id as usize, Self::ALL.len());
        (id / stages, Self::ALL[id % stages])
    }

    fn request_id(self, index: usize) -> u64 {
        (index * Self::ALL.len() + self as usize) as u64
    }
}

/// A request, as one engine gets it.
pub struct Submission<'a> {
    pub index: usize,
    pub request: &'a Request,
    /// The segment that stands for the reply in prompts that quote it.
    pub reply_id: u64,
    pub stage: Stage,
    pub donor: Option<usize>,
}

/// An engine's load, as its metrics give it.
#[non_exhaustive]
pub struct Load {
    /// Its requests, and its totals.
    pub stats: EngineStats,
    /// The share of the cache that running requests pin.
    pub cache_usage: f64,
    /// The size of its cache.
    pub cache_tokens: u32,
    /// The size of its host tier.
    pub host_cache_tokens: u32,
}

/// The simulated engines, as a dispatcher sees them.
pub struct Fleet {
    engines: Vec<(Engine, EngineConfig)>,
    /// When each busy engine's step ends.
    steps: BTreeSet<(Duration, usize)>,
    events: Vec<Event>,
    /// Each with its replica.
    cache_events: Vec<(usize, CacheEvent)>,
    /// The cache that all engines share, if they have none of their own.
    pooled: Option<PrefixCache>,
    /// Idle engines whose requests wait for room in the shared cache.
    stalled: BTreeSet<usize>,
}

impl Fleet {
    pub(crate) fn new(configs: &[EngineConfig], is_pooled: bool) -> Result<Self, InvalidConfig> {
        let engines = configs.iter().map(|&(mut config)| {
            if is_pooled {
                config.host_cache_tokens = 0;
            }
            Ok((Engine::new(config)?, config))
        });
        let blocks = |it: &EngineConfig| (it.memory_tokens() / it.block_size) as usize;
        let pooled = is_pooled.then(|| PrefixCache::new(configs.iter().map(blocks).sum()));
        Ok(Self {
            engines: engines.collect::<Result<_, _>>()?,
            steps: BTreeSet::new(),
            events: Vec::new(),
            cache_events: Vec::new(),
            pooled,
            stalled: BTreeSet::new(),
        })
    }

    /// What a replica's metrics would say now.
    pub fn load(&self, replica: usize) -> Load {
        let (engine, config) = &self.engines[replica];
        let stats = engine.stats();
        Load {
            stats,
            cache_usage: stats.pinned_blocks as f64 / config.cache_blocks() as f64,
            cache_tokens: config.cache_tokens,
            host_cache_tokens: config.host_cache_tokens,
        }
    }

    /// The leading tokens of `request` that a replica's cache holds.
    pub fn cached_tokens(&self, replica: usize, request: &Request) -> u32 {
        let (engine, config) = &self.engines[replica];
        let prompt = Prompt::from_segments(request.runs(), config.block_size);
        engine.cached_blocks(&prompt) as u32 * config.block_size.get()
    }

    /// How many of the prompt's leading blocks a replica has on its GPU, and how many in host memory.
    pub fn held_blocks(&self, replica: usize, prompt: &Prompt) -> (usize, usize) {
        let (engine, _) = &self.engines[replica];
        (
            engine.cached_blocks(prompt),
            engine.host_blocks(prompt.blocks()),
        )
    }

    /// The leading tokens of `request` that the shared cache holds, if there is such a cache.
    pub(crate) fn pooled_tokens(&self, request: &Request) -> Option<u32> {
        let (pooled, (_, config)) = self.pooled.as_ref().zip(self.engines.first())?;
        let blocks = pooled.held(&Prompt::from_segments(request.runs(), config.block_size));
        Some(blocks as u32 * config.block_size.get())
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.steps.first().map(|(end, _)| *end)
    }

    pub(crate) fn submit(
        &mut self,
        now: Duration,
        replica: usize,
        Submission {
            index,
            request,
            reply_id,
            stage,
            donor,
        }: Submission<'_>,
    ) -> Result<(), Rejection> {
        let output_tokens = match stage {
            Stage::Prefill => 1,
            Stage::Whole | Stage::Decode => request.output_tokens,
        };
        let (_, config) = &self.engines[replica];
        // The engine rejects a longer reply, so its blocks are not worth hashing.
        let reply_tokens = output_tokens.min(config.max_model_len);
        let runs = request.runs().chain([(reply_id, reply_tokens)]);
        let mut prompt =
            Prompt::from_segments(runs, config.block_size).ending_with_reply(reply_tokens);
        prompt.is_transferred = stage == Stage::Decode;
        if let Some(donor) = donor {
            prompt.peer_blocks = self.engines[donor].0.host_blocks(prompt.blocks());
        }
        self.with_engine(replica, now, |engine| {
            engine.submit(now, stage.request_id(index), prompt, output_tokens)
        })
    }

    /// Withdraws whichever stage of a request a replica has.
    pub(crate) fn abort(&mut self, now: Duration, replica: usize, index: usize) {
        for stage in Stage::ALL {
            self.with_engine(replica, now, |engine| {
                engine.abort(now, stage.request_id(index))
            });
        }
    }

    /// Runs the steps that end by `now`, and returns their first tokens and finished requests.
    pub(crate) fn advance(&mut self, now: Duration) -> Vec<Event> {
        while let Some(&(_, replica)) = self.steps.first().filter(|(end, _)| *end <= now) {
            self.with_engine(replica, now, |engine| engine.advance(now));
        }
        if !self.events.is_empty() {
            for replica in std::mem::take(&mut self.stalled) {
                self.with_engine(replica, now, |_| ());
            }
        }
        std::mem::take(&mut self.events)
    }

    pub(crate) fn record_cache_events(&mut self) {
        for (engine, _) in &mut self.engines {
            engine.record_cache_events();
        }
    }

    pub(crate) fn take_cache_events(&mut self) -> Vec<(usize, CacheEvent)> {
        std::mem::take(&mut self.cache_events)
    }

    fn with_engine<T>(
        &mut self,
        replica: usize,
        now: Duration,
        act: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        let (engine, _) = &mut self.engines[replica];
        if let Some(end) = engine.next_deadline() {
            self.steps.remove(&(end, replica));
        }
        let result = match &mut self.pooled {
            Some(pooled) => engine.sharing(pooled, now, act),
            None => act(engine),
        };
        match engine.next_deadline() {
            Some(end) => self.steps.insert((end, replica)),
            None => engine.stats().waiting > 0 && self.stalled.insert(replica),
        };
        let changes = engine.take_cache_events().into_iter();
        self.cache_events.extend(changes.map(|it| (replica, it)));
        let events = std::iter::from_fn(|| engine.poll_event());
        self.events
            .extend(events.filter(|event| !matches!(event.kind, EventKind::Progress { .. })));
        result
    }
}
