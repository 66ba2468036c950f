//! The shim's work on cache events, on one core: decoding, the mirror, and reading stores back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use warmpath::events::{Feed, PromptHasher, Template, VocabCache, decode};
use warmpath_core::Time;
use warmpath_fleet::encode_events;
use warmpath_fleet::engine::{Engine, EngineConfig, Prompt};

const REQUESTS: u64 = 8000;
const VOCABULARY: u32 = 100_000;

pub fn run() -> Result<()> {
    let batches = record()?;
    let words = (0..VOCABULARY).map(|token| (token, format!(" {:x}", token % 4096)));
    let vocab_cache = Arc::new(VocabCache::of(Template::default(), words));
    let mut hasher = PromptHasher::new("sim".into(), false, vocab_cache.clone());
    let mut feed = Feed::new(None, Time::default());
    let (mut blocks, mut stores, started) = (0, 0, Instant::now());
    for (sequence, (now, payload)) in (0..).zip(&batches) {
        ensure!(
            feed.try_apply(sequence, decode(payload), *now),
            "a batch is missing"
        );
        let mut update = feed.take_update();
        let chains = feed.take_chains(*now);
        ensure!(vocab_cache.knows(&chains), "a token has no text");
        chains
            .iter()
            .for_each(|chain| hasher.read(chain, &mut update));
        blocks += update.totals.stored + update.totals.removed;
        stores += update.stores.len();
    }
    let seconds = started.elapsed().as_secs_f64();
    println!(
        "{blocks} blocks stored or removed, and {stores} prompts read back, in {seconds:.2} s: {:.2} million blocks a second",
        blocks as f64 / seconds / 1e6
    );
    Ok(())
}

/// The batches of a simulated engine that gets prompts of 500 to 8,000 new tokens, one after another.
fn record() -> Result<Vec<(Time, Vec<u8>)>> {
    let config = EngineConfig::default();
    let mut engine = Engine::new(config)?;
    engine.record_cache_events();
    let (mut random, mut batches, mut now) =
        (fastrand::Rng::with_seed(1), Vec::new(), Duration::ZERO);
    for request in 0..REQUESTS {
        let ids = Vec::from_iter((0..random.usize(500..8000)).map(|_| random.u32(..VOCABULARY)));
        engine.submit(
            now,
            request,
            Prompt::from_tokens(&ids, 0, config.block_size).published_as(ids.into(), None),
            1,
        )?;
        while let Some(deadline) = engine.next_deadline() {
            batches.push((
                Time::after_origin(now),
                encode_events(&engine.take_cache_events()),
            ));
            now = deadline;
            engine.advance(now);
        }
    }
    Ok(batches)
}
