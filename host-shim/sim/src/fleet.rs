//! The engines, in the order that their steps end.

use std::collections::BTreeSet;
use std::time::Duration;

use warmpath_fleet::engine::{
    Engine, EngineConfig, EngineStats, Event, EventKind, InvalidConfig, PrefixCache, Prompt,
    Rejection,
};
use warmpath_loadgen::Request;

pub struct Fleet {
    engines: Vec<(Engine, EngineConfig)>,
    steps: BTreeSet<(Duration, usize)>,
    events: Vec<Event>,
    /// The one cache of all engines, if they have none of their own.
    pooled: Option<PrefixCache>,
    /// Idle engines whose requests wait for room in that.
    stalled: BTreeSet<usize>,
}

impl Fleet {
    pub fn new(configs: &[EngineConfig], is_pooled: bool) -> Result<Self, InvalidConfig> {
        let engines = configs
            .iter()
            .map(|config| Ok((Engine::new(*config)?, *config)));
        let pooled = is_pooled
            .then(|| PrefixCache::new(configs.iter().map(EngineConfig::cache_blocks).sum()));
        Ok(Self {
            engines: engines.collect::<Result<_, _>>()?,
            steps: BTreeSet::new(),
            events: Vec::new(),
            pooled,
            stalled: BTreeSet::new(),
        })
    }

    pub fn stats(&self) -> impl Iterator<Item = (EngineStats, &EngineConfig)> {
        self.engines
            .iter()
            .map(|(engine, config)| (engine.stats(), config))
    }

    /// The tokens of `request` that the pooled cache holds, if there is one.
    pub fn pooled_tokens(&self, request: &Request) -> Option<u32> {
        let (pooled, (_, config)) = self.pooled.as_ref().zip(self.engines.first())?;
        let blocks = pooled.held(&Prompt::from_segments(request.runs(), config.block_size));
        Some(blocks as u32 * config.block_size.get())
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.steps.first().map(|(end, _)| *end)
    }

    pub fn submit(
        &mut self,
        now: Duration,
        replica: usize,
        id: u64,
        request: &Request,
    ) -> Result<(), Rejection> {
        let prompt = Prompt::from_segments(request.runs(), self.engines[replica].1.block_size);
        self.with_engine(replica, now, |engine| {
            engine.submit(now, id, prompt, request.output_tokens)
        })
    }

    /// Runs the steps that end by `now`, and returns what they brought.
    pub fn advance(&mut self, now: Duration) -> Vec<Event> {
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
        let events = std::iter::from_fn(|| engine.poll_event());
        self.events
            .extend(events.filter(|event| !matches!(event.kind, EventKind::Progress { .. })));
        result
    }
}
