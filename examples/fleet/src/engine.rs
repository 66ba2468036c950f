//! An inference engine as a state machine: requests and the time go in, events come out.
//!
//! Like vLLM, the engine works in steps. Each step has a token budget. Every decoding request
//! takes one token of it, and the rest goes to prefill, first come first served. A step lasts
//! longer the more it holds, so a long prompt stalls the decoding that shares its steps.
//!
//! A request whose prefix is in the host tier, or in a peer's, stands aside until that is loaded.
//!
//! One rule is simpler than vLLM's: a request reserves the blocks for its whole output when it
//! starts, so nothing is ever preempted.
//!
//! ```
//! use std::time::Duration;
//! use warmpath_fleet::engine::{Engine, EngineConfig, EventKind, Prompt};
//!
//! let config = EngineConfig::default();
//! let mut engine = Engine::new(config)?;
//! let prompt = Prompt::from_segments([(7, 4_000)], config.block_size);
//! engine.submit(Duration::ZERO, 1, prompt, 50)?;
//! while let Some(deadline) = engine.next_deadline() {
//!     engine.advance(deadline);
//! }
//! let first = engine.poll_event().unwrap();
//! assert_eq!(first.kind, EventKind::FirstToken { cached_tokens: 0 });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod config;
mod host;
mod prompt;

use std::{collections::VecDeque, time::Duration};

use cache::{BlockCache, Lease};
pub use cache::{CacheEvent, PrefixCache};
use config::Batch;
pub(crate) use config::check_factor;
pub use config::{EngineConfig, InvalidConfig, Preset};
use host::HostTier;
pub use host::{HostStats, KV_BYTES_PER_TOKEN};
pub use prompt::Prompt;

/// The caller's name for a request, unique among those in one engine.
pub type RequestId = u64;

/// Something that happened to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// When the event happened, which may be before the call that returned it.
    pub at: Duration,
    /// The request that it happened to.
    pub request: RequestId,
    /// What happened.
    pub kind: EventKind,
}

/// A request yields one `FirstToken`, any number of `Progress`, then one `Finished`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Prefill has ended.
    FirstToken {
        /// Prompt tokens that were found in the cache, loaded from host memory or pulled.
        cached_tokens: u32,
    },
    /// Another [`EngineConfig::stream_interval`] tokens are out, and more will follow.
    Progress {
        /// Output tokens so far.
        generated: u32,
    },
    /// The last token is out.
    Finished,
}

/// Why a request can never run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Rejection {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the output must be at least one token long")]
    NoOutput,
    #[error("prompt and output together exceed the context of {limit} tokens")]
    TooLong { limit: u32 },
    #[error("the prompt was hashed for another block size than the engine's {expected}")]
    WrongBlockSize { expected: u32 },
}

/// An engine's present load, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// Requests in prefill or decoding.
    pub running: usize,
    /// Requests that have not started.
    pub waiting: usize,
    /// Blocks held by running requests.
    pub pinned_blocks: usize,
    /// Blocks kept only in case they are wanted again.
    pub evictable_blocks: usize,
    /// Requests that produced their last token.
    pub completed: u64,
    /// Requests that were withdrawn before it.
    pub aborted: u64,
    /// Requests that produced their first token. The next three totals cover these.
    pub first_tokens: u64,
    /// The sum of their times from arrival to first token.
    pub first_token_time: Duration,
    /// The prompt tokens of those requests, cached or not.
    pub prompt_tokens: u64,
    /// Their prompt tokens that were found in the cache.
    pub cached_tokens: u64,
    /// Output tokens.
    pub generated_tokens: u64,
    /// The totals of the host tier, if there is one.
    pub host: Option<HostStats>,
}

impl EngineStats {
    /// The `cached_tokens` that needed no load.
    pub fn gpu_cached_tokens(&self) -> u64 {
        let loaded = self.host.map_or(0, |host| host.loaded_tokens);
        self.cached_tokens.saturating_sub(loaded)
    }
}

#[derive(Debug)]
struct Request {
    id: RequestId,
    arrived: Duration,
    prompt: Prompt,
    output_tokens: u32,
    pulled_tokens: u32,
}

impl Request {
    /// The last prompt token is always computed: the first output token comes from it.
    fn reusable_blocks(&self) -> &[u64] {
        self.prompt.blocks_within(self.prompt.tokens() - 1)
    }
}

#[derive(Debug)]
struct Running {
    request: Request,
    lease: Lease,
    cached_tokens: u32,
    /// Prompt tokens that will be done when the current step ends.
    prefilled: u32,
    generated: u32,
}

impl Running {
    /// Adds this request's next work to a batch that has budget left.
    fn join(&mut self, batch: &mut Batch, cache: &mut BlockCache) {
        let prompt = &self.request.prompt;
        if self.prefilled == prompt.tokens() {
            batch.decoding += 1;
        } else {
            let chunk = (prompt.tokens() - self.prefilled).min(batch.budget_left());
            batch.prefill_tokens += chunk;
            let middle = f64::from(self.prefilled) + f64::from(chunk) / 2.0;
            batch.prefill_positions += f64::from(chunk) * middle;
            self.prefilled += chunk;
            // As in vLLM, a later request of the same step can already use these blocks.
            cache.publish(&mut self.lease, prompt, self.prefilled);
        }
        batch.context_tokens += u64::from(self.prefilled + self.generated);
    }

    /// Gives up this request's blocks. Those of its reply stay in the cache, as the prompt's do.
    fn leave(mut self, cache: &mut BlockCache, host: &mut Option<HostTier>) {
        if let Some(host) = host {
            host.write_through(&self.request.prompt, self.prefilled);
        }
        // The last token of a reply is never fed back, so it has no place in the cache.
        let computed = self.prefilled + self.generated.saturating_sub(1);
        cache.publish(&mut self.lease, &self.request.prompt, computed);
        cache.release(self.lease);
    }
}

/// One simulated engine. Time is a [`Duration`] since any fixed origin.
#[derive(Debug)]
pub struct Engine {
    config: EngineConfig,
    cache: BlockCache,
    host: Option<HostTier>,
    /// The requests that are still in the API server, each with the time when it leaves, in that order.
    tokenizing: VecDeque<(Duration, Request)>,
    waiting: VecDeque<Request>,
    /// The requests that wait for a peer, and those that wait for a load. Each has the time when
    /// its transfer ends.
    pulling: VecDeque<(Duration, Request)>,
    loading: VecDeque<(Duration, Running)>,
    /// In order of arrival, so between steps only the last one can still be in prefill.
    running: Vec<Running>,
    /// The first waiting request did not fit in the cache, and will not until some request leaves.
    cache_full: bool,
    now: Duration,
    step_ends: Option<Duration>,
    events: VecDeque<Event>,
    totals: EngineStats,
}

impl Engine {
    /// An idle engine with an empty cache.
    pub fn new(config: EngineConfig) -> Result<Self, InvalidConfig> {
        config.validate()?;
        Ok(Self {
            config,
            cache: BlockCache::new(config.cache_blocks()),
            host: HostTier::new(config),
            tokenizing: VecDeque::new(),
            waiting: VecDeque::new(),
            pulling: VecDeque::new(),
            loading: VecDeque::new(),
            running: Vec::new(),
            cache_full: false,
            now: Duration::ZERO,
            step_ends: None,
            events: VecDeque::new(),
            totals: EngineStats::default(),
        })
    }

    /// Advances to `now`, then queues a request for exactly `output_tokens` tokens.
    pub fn submit(
        &mut self,
        now: Duration,
        id: RequestId,
        prompt: Prompt,
        output_tokens: u32,
    ) -> Result<(), Rejection> {
        self.advance(now);
        self.check(&prompt, output_tokens)?;
        let delay = self.config.request_base + self.config.per_tokenized_token * prompt.tokens();
        let request = Request {
            id,
            arrived: self.now,
            prompt,
            output_tokens,
            pulled_tokens: 0,
        };
        if delay.is_zero() {
            self.waiting.push_back(request);
        } else {
            let end = self.now + delay;
            let place = self.tokenizing.partition_point(|(other, _)| *other <= end);
            self.tokenizing.insert(place, (end, request));
        }
        if self.step_ends.is_none() {
            self.begin_step(self.now);
        }
        Ok(())
    }

    /// Advances to `now`, then withdraws a request. Returns whether it was still unfinished.
    pub fn abort(&mut self, now: Duration, id: RequestId) -> bool {
        self.advance(now);
        let is_running = |running: &Running| running.request.id == id;
        let loading = self.loading.iter().position(|(_, it)| is_running(it));
        if let Some(index) = self.running.iter().position(is_running) {
            let running = self.running.remove(index);
            running.leave(&mut self.cache, &mut self.host);
        } else if let Some((_, loading)) = loading.and_then(|index| self.loading.remove(index)) {
            self.cache.release(loading.lease);
        } else if let Some(index) = self.waiting.iter().position(|request| request.id == id) {
            self.waiting.remove(index);
        } else if let Some(index) = self.pulling.iter().position(|(_, it)| it.id == id) {
            self.pulling.remove(index);
        } else if let Some(index) = self.tokenizing.iter().position(|(_, it)| it.id == id) {
            self.tokenizing.remove(index);
        } else {
            return false;
        }
        self.cache_full = false;
        self.totals.aborted += 1;
        if self.step_ends.is_none() {
            self.begin_step(self.now);
        }
        true
    }

    /// Runs every step that ends by `now`. A late call catches up and loses no time.
    pub fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
        while let Some(end) = self.next_deadline().filter(|&end| end <= self.now) {
            self.end_step(end);
            self.begin_step(end);
        }
    }

    /// Advances to `now` and then calls `act`, using the cache `pooled` instead of the engine's
    /// own.
    ///
    /// Use an engine that shares a cache only through this method. Call it also when a request ends
    /// on another engine, because that may make room.
    pub fn sharing<T>(
        &mut self,
        pooled: &mut PrefixCache,
        now: Duration,
        act: impl FnOnce(&mut Self) -> T,
    ) -> T {
        std::mem::swap(&mut self.cache, &mut pooled.0);
        self.cache_full = false;
        self.advance(now);
        if self.step_ends.is_none() {
            self.begin_step(self.now);
        }
        let result = act(self);
        std::mem::swap(&mut self.cache, &mut pooled.0);
        result
    }

    /// When the current step ends, or else a transfer or a tokenization. `None` if the engine is idle.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.step_ends.or_else(|| {
            let pull = self.pulling.front().map(|(end, _)| *end);
            let load = self.loading.front().map(|(end, _)| *end);
            let tokenized = self.tokenizing.front().map(|(end, _)| *end);
            [pull, load, tokenized].into_iter().flatten().min()
        })
    }

    /// Takes the oldest event. Events pile up until they are taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Starts recording cache events. They pile up until they are taken.
    pub fn record_cache_events(&mut self) {
        self.cache.events.get_or_insert_default();
    }

    /// The cache events since the last call.
    pub fn take_cache_events(&mut self) -> Vec<CacheEvent> {
        self.cache.take_events()
    }

    /// Starts recording the host tier's events too.
    pub fn record_host_events(&mut self) {
        if let Some(host) = &mut self.host {
            host.cache.events.get_or_insert_default();
        }
    }

    /// The host tier's events since the last call.
    pub fn take_host_events(&mut self) -> Vec<CacheEvent> {
        let host = self.host.as_mut();
        host.map_or_else(Vec::new, |host| host.cache.take_events())
    }

    /// Empties the cache, but not the host tier. Like vLLM, declines and returns `false` while
    /// requests are running.
    pub fn reset_prefix_cache(&mut self) -> bool {
        let is_idle = self.running.is_empty() && self.loading.is_empty();
        if is_idle {
            self.cache.clear();
        }
        is_idle
    }

    /// The load and totals as of the latest time that the engine was told.
    pub fn stats(&self) -> EngineStats {
        EngineStats {
            running: self.running.len(),
            waiting: self.waiting.len() + self.pulling.len() + self.loading.len(),
            host: self.host.as_ref().map(|host| host.stats),
            pinned_blocks: self.cache.pinned(),
            evictable_blocks: self.cache.evictable(),
            ..self.totals
        }
    }

    /// How many of the prompt's leading blocks are in the cache.
    pub fn cached_blocks(&self, prompt: &Prompt) -> usize {
        self.cache.held(prompt.blocks())
    }

    /// How many of these leading `blocks` are in the host tier, from where a peer can pull them.
    pub fn host_blocks(&self, blocks: &[u64]) -> usize {
        self.host.as_ref().map_or(0, |host| host.cache.held(blocks))
    }

    fn check(&self, prompt: &Prompt, output_tokens: u32) -> Result<(), Rejection> {
        let (block_size, limit) = (self.config.block_size, self.config.max_model_len);
        if prompt.tokens() == 0 {
            Err(Rejection::EmptyPrompt)
        } else if output_tokens == 0 {
            Err(Rejection::NoOutput)
        } else if u64::from(prompt.tokens()) + u64::from(output_tokens) > limit.into() {
            Err(Rejection::TooLong { limit })
        } else if prompt.block_size != block_size {
            Err(Rejection::WrongBlockSize {
                expected: block_size.get(),
            })
        } else {
            Ok(())
        }
    }

    fn begin_step(&mut self, at: Duration) {
        let mut batch = Batch {
            budget: self.config.max_num_batched_tokens,
            ..Batch::default()
        };
        for running in &mut self.running {
            running.join(&mut batch, &mut self.cache);
        }
        while let Some((_, request)) = self.tokenizing.pop_front_if(|(end, _)| *end <= at) {
            self.waiting.push_back(request);
        }
        self.end_pulls(at);
        while batch.budget_left() > 0
            && let Some(mut running) = self.next_to_run(at)
        {
            running.join(&mut batch, &mut self.cache);
            self.running.push(running);
        }
        self.step_ends = (!self.running.is_empty()).then(|| at + self.config.step_time(&batch));
    }

    /// The next request to join the steps. Those that need a transfer first are set aside.
    fn next_to_run(&mut self, at: Duration) -> Option<Running> {
        loop {
            if let Some((_, loaded)) = self.loading.pop_front_if(|(end, _)| *end <= at) {
                return Some(loaded);
            }
            if self.begin_pull(at).is_some() {
                continue;
            }
            let mut running = self.admit()?;
            let request = &running.request;
            let held = self.host_blocks(request.reusable_blocks()) as u32;
            let held = held * self.config.block_size.get();
            let Some(host) = self.host.as_mut().filter(|_| held > running.prefilled) else {
                return Some(running);
            };
            let end = host.load(held - running.prefilled, request.pulled_tokens, at);
            (running.cached_tokens, running.prefilled) = (held, held);
            self.loading.push_back((end, running));
        }
    }

    /// Sets the first waiting request aside, if its peer has more of its prompt than this engine.
    fn begin_pull(&mut self, at: Duration) -> Option<()> {
        let host = self.host.as_mut()?;
        let first = self.waiting.front_mut().filter(|_| !self.cache_full);
        let first = first.filter(|it| it.prompt.peer_blocks > 0 && it.pulled_tokens == 0)?;
        let blocks = first.reusable_blocks();
        let own = self.cache.held(blocks).max(host.cache.held(blocks));
        let lacking = first.prompt.peer_blocks.min(blocks.len()).checked_sub(own);
        first.pulled_tokens = lacking.filter(|it| *it > 0)? as u32 * self.config.block_size.get();
        let end = host.pull(first.pulled_tokens, at);
        self.pulling.push_back((end, self.waiting.pop_front()?));
        Some(())
    }

    /// Puts the requests whose blocks have arrived back at the head of the queue.
    fn end_pulls(&mut self, at: Duration) {
        let Some(host) = &mut self.host else { return };
        let ended = self.pulling.partition_point(|(end, _)| *end <= at);
        for (_, request) in self.pulling.drain(..ended).rev() {
            let blocks = request
                .prompt
                .peer_blocks
                .min(request.reusable_blocks().len());
            let tokens = blocks as u32 * self.config.block_size.get();
            host.cache.store(&request.prompt, tokens);
            self.waiting.push_front(request);
        }
    }

    /// Starts the first waiting request, if there is room for it. No other request overtakes it.
    fn admit(&mut self) -> Option<Running> {
        let started = self.running.len() + self.loading.len();
        if self.cache_full || started >= self.config.max_num_seqs as usize {
            return None;
        }
        let first = self.waiting.front()?;
        let (prompt, output_tokens) = (&first.prompt, first.output_tokens);
        let block_size = self.config.block_size.get();
        let blocks = (prompt.tokens() + output_tokens).div_ceil(block_size) as usize;
        let Some(lease) = self.cache.lease(first.reusable_blocks(), blocks) else {
            self.cache_full = true;
            return None;
        };
        let cached_tokens = lease.shared_blocks() as u32 * block_size;
        let request = self.waiting.pop_front()?;
        Some(Running {
            prefilled: if request.prompt.is_transferred {
                request.prompt.tokens() - 1
            } else {
                cached_tokens
            },
            request,
            lease,
            cached_tokens,
            generated: 0,
        })
    }

    fn end_step(&mut self, at: Duration) {
        let totals = &mut self.totals;
        for running in &mut self.running {
            let (request, cached_tokens) = (&running.request, running.cached_tokens);
            if running.prefilled < request.prompt.tokens() {
                continue;
            }
            running.generated += 1;
            totals.generated_tokens += 1;
            let generated = running.generated;
            let mut emit = |kind| {
                let request = request.id;
                self.events.push_back(Event { at, request, kind });
            };
            if generated == 1 {
                totals.first_tokens += 1;
                totals.first_token_time += at - request.arrived;
                totals.prompt_tokens += u64::from(request.prompt.tokens());
                totals.cached_tokens += u64::from(cached_tokens);
                emit(EventKind::FirstToken { cached_tokens });
                if let Some(host) = &mut self.host {
                    host.write_through(&request.prompt, running.prefilled);
                }
            }
            if generated == request.output_tokens {
                emit(EventKind::Finished);
            } else if generated > 1 && (generated - 1) % self.config.stream_interval == 0 {
                emit(EventKind::Progress { generated });
            }
        }
        let is_finished = |it: &mut Running| it.generated == it.request.output_tokens;
        for finished in self.running.extract_if(.., is_finished) {
            finished.leave(&mut self.cache, &mut self.host);
            self.cache_full = false;
            totals.completed += 1;
        }
    }
}
