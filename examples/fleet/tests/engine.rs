//! The engine on virtual time.

use std::{num::NonZeroU32, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use warmpath_fleet::engine::{Engine, EngineConfig, Event, EventKind, Preset, Prompt, Rejection};

const BLOCK: NonZeroU32 = NonZeroU32::new(16).unwrap();
const START: Duration = Duration::ZERO;

/// Ten blocks, and round costs: 10 ms a step, and 1 ms for each token in it.
fn small() -> EngineConfig {
    EngineConfig {
        cache_tokens: 160,
        max_model_len: 160,
        max_num_seqs: 4,
        max_num_batched_tokens: 32,
        per_prefill_token: ms(1),
        per_decoding_request: ms(1),
        per_context_token: Duration::ZERO,
        ..EngineConfig::default()
    }
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn prompt(segment: u64, tokens: u32) -> Prompt {
    Prompt::from_segments([(segment, tokens)], BLOCK)
}

fn drain(engine: &mut Engine) -> Vec<Event> {
    while let Some(deadline) = engine.next_deadline() {
        engine.advance(deadline);
    }
    std::iter::from_fn(|| engine.poll_event()).collect()
}

/// When each of a request's tokens came out, in milliseconds.
fn token_times(events: &[Event], request: u64) -> Vec<u128> {
    let tokens = events.iter().filter(|event| event.request == request);
    let mut times: Vec<_> = tokens.map(|event| event.at.as_millis()).collect();
    times.dedup();
    times
}

/// Runs one request alone, and returns its cached tokens.
fn hits(engine: &mut Engine, prompt: Prompt) -> u32 {
    engine.submit(START, 0, prompt, 1).unwrap();
    match drain(engine)[0].kind {
        EventKind::FirstToken { cached_tokens } => cached_tokens,
        other => panic!("the first event was {other:?}"),
    }
}

#[test]
fn a_request_is_tokenized_beside_the_steps_and_a_short_one_overtakes() {
    let config = EngineConfig {
        request_base: ms(5),
        per_tokenized_token: ms(2),
        ..small()
    };
    let mut engine = Engine::new(config).unwrap();
    for (id, tokens) in [(1, 20), (2, 4), (3, 8)] {
        engine.submit(START, id, prompt(id, tokens), 1).unwrap();
    }
    assert!(engine.abort(ms(1), 3));
    let events = drain(&mut engine);
    assert_eq!(token_times(&events, 2), [5 + 8 + 14]);
    assert_eq!(token_times(&events, 1), [5 + 40 + 30]);
    assert_eq!(token_times(&events, 3), []);
}

#[test]
fn prefill_runs_in_chunks_and_speed_divides_the_time() {
    for (speed, expected) in [(1.0, [110, 121]), (0.5, [220, 242])] {
        let mut engine = Engine::new(EngineConfig { speed, ..small() }).unwrap();
        engine.submit(START, 0, prompt(1, 80), 2).unwrap();
        assert_eq!(token_times(&drain(&mut engine), 0), expected);
    }
}

#[test]
fn prefill_stalls_decoding_and_a_batch_slows_it() {
    let mut engine = Engine::new(small()).unwrap();
    engine.submit(START, 0, prompt(1, 10), 5).unwrap();
    engine.submit(ms(25), 1, prompt(2, 31), 2).unwrap();
    let events = drain(&mut engine);
    assert_eq!(token_times(&events, 0), [20, 31, 73, 85, 96]);
    assert_eq!(token_times(&events, 1), [73, 85]);
}

#[test]
fn long_contexts_slow_decoding() {
    let mut engine = Engine::new(EngineConfig {
        per_context_token: ms(1),
        ..small()
    })
    .unwrap();
    engine.submit(START, 0, prompt(1, 20), 3).unwrap();
    assert_eq!(token_times(&drain(&mut engine), 0), [50, 82, 115]);
}

#[test]
fn only_whole_blocks_hit_and_never_the_last_token() {
    let mut engine = Engine::new(small()).unwrap();
    assert_eq!(hits(&mut engine, prompt(1, 40)), 0);
    assert_eq!(hits(&mut engine, prompt(1, 64)), 32);
    assert_eq!(hits(&mut engine, prompt(1, 64)), 48);
    assert_eq!(
        hits(
            &mut engine,
            Prompt::from_segments([(1, 31), (2, 30)], BLOCK)
        ),
        16
    );
    assert_eq!(
        hits(
            &mut engine,
            Prompt::from_segments([(3, 16), (1, 30)], BLOCK)
        ),
        0
    );
}

#[test]
fn a_reply_stays_in_the_cache_without_its_last_token() {
    for (reply, expected) in [(28, 32), (29, 48)] {
        let mut engine = Engine::new(small()).unwrap();
        let answered = Prompt::from_segments([(1, 20), (2, reply)], BLOCK);
        engine
            .submit(START, 0, answered.ending_with_reply(reply), reply)
            .unwrap();
        drain(&mut engine);
        let next = Prompt::from_segments([(1, 20), (2, reply), (3, 30)], BLOCK);
        assert_eq!(hits(&mut engine, next), expected);
    }
}

#[test]
fn the_presets_prefill_as_their_hardware_was_measured_to() {
    for (preset, measured) in [
        (Preset::H200, [26_701.0, 22_763.0, 13_095.0]),
        (Preset::B200, [37_217.0, 33_631.0, 22_794.0]),
    ] {
        for (tokens, rate) in [8_192, 32_768, 131_072].into_iter().zip(measured) {
            let mut engine = Engine::new(EngineConfig::preset(preset)).unwrap();
            engine.submit(START, 0, prompt(1, tokens), 1).unwrap();
            let simulated = f64::from(tokens) / drain(&mut engine)[0].at.as_secs_f64();
            assert!(
                (simulated / rate - 1.0).abs() < 0.07,
                "{preset:?}, {tokens} tokens: {simulated}"
            );
        }
    }
}

#[test]
fn the_least_recent_prompt_loses_its_tail_first() {
    let mut engine = Engine::new(small()).unwrap();
    for segment in [1, 2, 1, 3] {
        hits(&mut engine, prompt(segment, 50));
    }
    // Three prompts of three whole blocks fill nine of ten; this needs two more.
    hits(&mut engine, prompt(4, 40));
    assert_eq!(hits(&mut engine, prompt(1, 50)), 48);
    assert_eq!(hits(&mut engine, prompt(2, 50)), 16);
}

#[test]
fn a_full_cache_makes_everyone_wait_in_order() {
    let mut engine = Engine::new(small()).unwrap();
    engine.submit(START, 0, prompt(1, 16), 100).unwrap();
    engine.submit(START, 1, prompt(2, 64), 1).unwrap();
    engine.submit(START, 2, prompt(3, 4), 1).unwrap();
    engine.advance(ms(500));
    let stats = engine.stats();
    assert_eq!(
        (stats.running, stats.waiting, stats.pinned_blocks),
        (1, 2, 8)
    );
    assert!(!engine.reset_prefix_cache());

    assert!(engine.abort(ms(500), 0));
    let events = drain(&mut engine);
    assert!(token_times(&events, 1) < token_times(&events, 2));
}

#[test]
fn running_requests_share_the_blocks_of_a_prefix() {
    let mut engine = Engine::new(small()).unwrap();
    for id in 0..5 {
        engine.submit(START, id, prompt(1, 81), 15).unwrap();
    }
    engine.advance(ms(150));
    let stats = engine.stats();
    assert_eq!(
        (stats.running, stats.waiting, stats.pinned_blocks),
        (4, 1, 5 + 4)
    );
}

#[test]
fn progress_comes_at_the_stream_interval() {
    let stream_interval = NonZeroU32::new(4).unwrap();
    let mut engine = Engine::new(EngineConfig {
        stream_interval,
        ..small()
    })
    .unwrap();
    engine.submit(START, 0, prompt(1, 10), 11).unwrap();
    assert_eq!(token_times(&drain(&mut engine), 0), [20, 64, 108, 130]);
}

#[test]
fn impossible_requests_are_rejected() {
    let mut engine = Engine::new(small()).unwrap();
    let mut submit = |prompt, output| engine.submit(START, 0, prompt, output).unwrap_err();
    assert_eq!(submit(prompt(1, 0), 1), Rejection::EmptyPrompt);
    assert_eq!(submit(prompt(1, 1), 0), Rejection::NoOutput);
    assert_eq!(submit(prompt(1, 160), 1), Rejection::TooLong { limit: 160 });
    assert_eq!(
        submit(prompt(1, 1), u32::MAX),
        Rejection::TooLong { limit: 160 }
    );
    let foreign = Prompt::from_segments([(1, 8)], NonZeroU32::MIN);
    assert_eq!(
        submit(foreign, 1),
        Rejection::WrongBlockSize { expected: 16 }
    );
}

#[test]
fn bad_settings_are_named() {
    for (config, name) in [
        (
            EngineConfig {
                speed: 0.0,
                ..small()
            },
            "speed",
        ),
        (
            EngineConfig {
                speed: f64::NAN,
                ..small()
            },
            "speed",
        ),
        (
            EngineConfig {
                cache_tokens: 159,
                ..small()
            },
            "cache_tokens",
        ),
        (
            EngineConfig {
                max_num_seqs: 0,
                ..small()
            },
            "max_num_seqs",
        ),
        (
            EngineConfig {
                max_num_batched_tokens: 3,
                ..small()
            },
            "max_num_batched_tokens",
        ),
    ] {
        let error = Engine::new(config).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[derive(Clone, Debug)]
enum Action {
    Submit { runs: Vec<(u64, u32)>, output: u32 },
    Abort(u64),
}

fn script() -> impl Strategy<Value = Vec<(u64, Action)>> {
    let runs = prop::collection::vec((0..3u64, prop::sample::select(&[1, 16, 23, 40])), 1..4);
    let action = prop_oneof![
        3 => (runs, 1..40u32).prop_map(|(runs, output)| Action::Submit { runs, output }),
        1 => (0..40u64).prop_map(Action::Abort),
    ];
    prop::collection::vec((0..200u64, action), 1..40)
}

/// Plays a script, calling `before` ahead of each action. Returns the ids not aborted.
fn play(
    engine: &mut Engine,
    script: &[(u64, Action)],
    mut before: impl FnMut(&mut Engine, Duration),
) -> Vec<u64> {
    let (mut now, mut kept) = (START, Vec::new());
    for (id, (pause, action)) in (0..).zip(script) {
        now += ms(*pause);
        before(engine, now);
        match action {
            Action::Submit { runs, output } => {
                let prompt = Prompt::from_segments(runs.iter().copied(), BLOCK);
                engine.submit(now, id, prompt, *output).unwrap();
                kept.push(id);
            }
            Action::Abort(victim) if engine.abort(now, *victim) => kept.retain(|id| id != victim),
            Action::Abort(_) => {}
        }
    }
    kept
}

fn step_until(engine: &mut Engine, now: Duration) {
    while let Some(deadline) = engine.next_deadline().filter(|&deadline| deadline <= now) {
        engine.advance(deadline);
        let stats = engine.stats();
        assert!(
            stats.pinned_blocks + stats.evictable_blocks <= 10,
            "{stats:?}"
        );
        assert!(stats.running <= 4, "{stats:?}");
        assert_eq!(stats.running == 0, stats.pinned_blocks == 0, "{stats:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_once_and_every_block_comes_back(script in script()) {
        let mut engine = Engine::new(small()).unwrap();
        let kept = play(&mut engine, &script, step_until);
        let events = drain(&mut engine).into_iter();
        let mut finished: Vec<_> =
            events.filter(|e| e.kind == EventKind::Finished).map(|e| e.request).collect();
        finished.sort_unstable();
        prop_assert_eq!(finished, kept);
        let stats = engine.stats();
        prop_assert_eq!((stats.running, stats.waiting, stats.pinned_blocks), (0, 0, 0));

        hits(&mut engine, prompt(9, 159));
        prop_assert_eq!(hits(&mut engine, prompt(9, 159)), 144);
    }

    #[test]
    fn a_late_driver_sees_the_same_history(script in script()) {
        let [mut punctual, mut late] = [small(); 2].map(|config| Engine::new(config).unwrap());
        play(&mut punctual, &script, step_until);
        play(&mut late, &script, |_, _| {});
        prop_assert_eq!(drain(&mut punctual), drain(&mut late));
    }
}

/// The small engine with a host tier of 30 blocks. A token takes 0.1 ms to load and 0.2 ms to pull.
fn offloading() -> Engine {
    let config = EngineConfig {
        host_cache_tokens: 480,
        per_loaded_token: Duration::from_micros(100),
        pull_base: ms(20),
        per_pulled_token: Duration::from_micros(200),
        ..small()
    };
    Engine::new(config).unwrap()
}

#[test]
fn the_host_tier_keeps_what_the_cache_has_evicted_until_it_is_full_too() {
    for (later_prompts, cached) in [(2, 128), (4, 0)] {
        let mut engine = offloading();
        for segment in 0..=later_prompts {
            hits(&mut engine, prompt(segment, 144));
        }
        assert_eq!(engine.cached_blocks(&prompt(0, 144)), 0);
        assert_eq!(hits(&mut engine, prompt(0, 144)), cached);
        assert_eq!(
            engine.stats().host.unwrap().loaded_tokens,
            u64::from(cached)
        );
    }
}

#[test]
fn a_pull_takes_its_time_and_holds_up_no_other_request() {
    let (mut engine, mut pulled) = (offloading(), prompt(0, 81));
    pulled.peer_blocks = 5;
    engine.submit(START, 0, pulled, 1).unwrap();
    engine.submit(START, 1, prompt(1, 5), 1).unwrap();
    let events = drain(&mut engine);
    assert_eq!(token_times(&events, 1), [15]);
    // The pull, the load, and a step for the last token.
    assert_eq!(token_times(&events, 0), [(20 + 16) + 8 + 11]);
    assert_eq!(engine.stats().host.unwrap().pulled_tokens, 80);
}

#[test]
fn a_request_that_leaves_during_a_transfer_frees_its_room() {
    for during in [ms(10), ms(50)] {
        let (mut engine, mut pulled) = (offloading(), prompt(0, 145));
        pulled.peer_blocks = 9;
        engine.submit(START, 0, pulled, 1).unwrap();
        engine.submit(during, 1, prompt(1, 100), 1).unwrap();
        assert!(engine.abort(during, 0));
        let events = drain(&mut engine);
        assert!(token_times(&events, 0).is_empty() && token_times(&events, 1).len() == 1);
        assert_eq!(engine.stats().pinned_blocks, 0);
    }
}
