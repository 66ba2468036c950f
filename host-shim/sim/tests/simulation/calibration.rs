//! Calibration of simulated engines on virtual time, whose true settings are known.

use std::error::Error;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use warmpath_core::Rng;
use warmpath_fleet::engine::{Engine, EngineConfig, EventKind, Preset, Prompt};
use warmpath_loadgen::{Failure, Sample, Tokens, Workload};
use warmpath_sim::{Calibration, CalibrationError, EngineLimits, Server, calibrate};

const DURATION: Duration = Duration::from_secs(180);
const TEMPLATE: (u64, u32) = (0, 30);

/// An engine with a chat template, whose tokenizer counts a tenth more than the workload.
struct Subject<F> {
    engine: Engine,
    config: EngineConfig,
    now: Duration,
    /// Changes each sample on its way to the client.
    distort: F,
}

impl<F: FnMut(&mut Sample)> Server for Subject<F> {
    fn replay(&mut self, workload: &Workload) -> Result<Vec<Sample>, Box<dyn Error + Send + Sync>> {
        let (start, mut samples) = (self.now, Vec::new());
        for (id, request) in (0..).zip(workload.requests()) {
            let runs = request
                .runs()
                .map(|(id, tokens)| (id, tokens + tokens / 10));
            let runs = [TEMPLATE].into_iter().chain(runs);
            let prompt = Prompt::from_segments(runs, self.config.block_size);
            samples.push(Sample {
                arrival: request.arrival.as_secs_f64(),
                lateness: 0.0,
                first_token: None,
                end_to_end: 0.0,
                result: Ok(Tokens {
                    prompt: prompt.tokens(),
                    cached: None,
                    output: request.output_tokens,
                }),
            });
            // No two requests reach a real engine in the same instant.
            let at = start + request.arrival + Duration::from_nanos(id);
            self.engine.submit(at, id, prompt, request.output_tokens)?;
        }
        while let Some(deadline) = self.engine.next_deadline() {
            self.engine.advance(deadline);
            self.now = deadline;
        }
        while let Some(event) = self.engine.poll_event() {
            let sample = &mut samples[event.request as usize];
            sample.end_to_end = (event.at - start).as_secs_f64() - sample.arrival;
            if let EventKind::FirstToken { cached_tokens } = event.kind {
                sample.first_token = Some(sample.end_to_end);
                tokens(sample).cached = Some(cached_tokens);
            }
        }
        samples.iter_mut().for_each(&mut self.distort);
        Ok(samples)
    }
}

fn tokens(sample: &mut Sample) -> &mut Tokens {
    sample.result.as_mut().unwrap()
}

/// Also returns how long the engine was used.
fn run(
    config: EngineConfig,
    distort: impl FnMut(&mut Sample),
) -> Result<(Calibration, Duration), CalibrationError> {
    let mut subject = Subject {
        engine: Engine::new(config).unwrap(),
        config,
        now: Duration::ZERO,
        distort,
    };
    let limits = EngineLimits {
        block_size: config.block_size,
        cache_tokens: config.cache_tokens,
        max_model_len: config.max_model_len,
        max_num_seqs: None,
        max_num_batched_tokens: None,
    };
    Ok((calibrate(&mut subject, limits, DURATION, 1)?, subject.now))
}

fn gpu() -> EngineConfig {
    EngineConfig {
        block_size: 128.try_into().unwrap(),
        max_num_seqs: 96,
        per_decoding_request: Duration::from_micros(50),
        request_base: Duration::from_millis(8),
        per_tokenized_token: Duration::from_micros(2),
        ..EngineConfig::preset(Preset::H200)
    }
}

fn cpu() -> EngineConfig {
    EngineConfig {
        cache_tokens: 20_000,
        max_model_len: 4096,
        max_num_seqs: 8,
        max_num_batched_tokens: 1024,
        step_base: Duration::from_millis(40),
        per_prefill_token: Duration::from_millis(2),
        per_prefill_position_ns: 1500.0,
        per_decoding_request: Duration::from_millis(4),
        per_context_token: Duration::from_micros(5),
        request_base: Duration::from_millis(20),
        per_tokenized_token: Duration::from_micros(30),
        ..EngineConfig::default()
    }
}

/// The five costs of a step, and the two of a request.
fn costs(engine: EngineConfig) -> [f64; 7] {
    [
        engine.step_base.as_secs_f64(),
        engine.per_prefill_token.as_secs_f64(),
        engine.per_prefill_position_ns,
        engine.per_decoding_request.as_secs_f64(),
        engine.per_context_token.as_secs_f64(),
        engine.request_base.as_secs_f64(),
        engine.per_tokenized_token.as_secs_f64(),
    ]
}

#[track_caller]
fn assert_recovered(found: &Calibration, truth: EngineConfig, count: usize, tolerance: f64) {
    let batches = |it: EngineConfig| (it.max_num_seqs, it.max_num_batched_tokens);
    assert_eq!(batches(found.engine), batches(truth));
    let [real, simulated] = found.check.first_token.map(|it| it.mean);
    let pairs = costs(found.engine).into_iter().zip(costs(truth));
    for (got, wanted) in pairs.take(count).chain([(simulated, real)]) {
        let error = (got / wanted - 1.0).abs();
        assert!(error < tolerance, "{got} for {wanted} in {found:#?}");
    }
}

#[test]
fn a_gpu_and_a_cpu_are_recovered_in_about_the_given_time() {
    for truth in [gpu(), cpu()] {
        let (found, used) = run(truth, |_| ()).unwrap();
        assert_recovered(&found, truth, 7, 0.02);
        assert!(used > DURATION / 2 && used < DURATION * 5 / 4, "{used:?}");
    }
}

#[test]
fn an_engine_need_not_report_its_cached_tokens() {
    let (found, _) = run(cpu(), |sample| tokens(sample).cached = None).unwrap();
    // The count is then estimated, and may be a block off.
    assert_recovered(&found, cpu(), 5, 0.1);
    assert!(!found.notes.concat().contains("prefix cache"));
}

#[test]
fn the_limit_on_running_requests_is_found_although_replies_end_late() {
    let (found, _) = run(gpu(), |sample| sample.end_to_end += 0.03).unwrap();
    assert_eq!(found.engine.max_num_seqs, gpu().max_num_seqs);
}

#[test]
fn hiccups_do_not_bend_the_fit() {
    let mut rng = Rng::seed_from_u64(1);
    let (found, _) = run(cpu(), |sample| {
        if sample.arrival == 0.0 && rng.random_bool(0.05) {
            sample.end_to_end += 2.0;
        }
    })
    .unwrap();
    assert_recovered(&found, cpu(), 2, 0.05);
}

#[test]
fn the_check_shows_an_engine_that_differs_from_its_bursts() {
    let (found, _) = run(cpu(), |sample| {
        if sample.arrival > 0.0 {
            sample.first_token = sample.first_token.map(|time| 2.0 * time);
        }
    })
    .unwrap();
    let [real, simulated] = found.check.first_token.map(|it| it.mean);
    assert!((real / simulated - 2.0).abs() < 0.2, "{found:#?}");
}

#[test]
fn limits_that_no_burst_reached_are_noted() {
    let small = EngineConfig {
        cache_tokens: 512,
        max_model_len: 512,
        ..EngineConfig::default()
    };
    let notes = run(small, |_| ()).unwrap().0.notes.concat();
    assert!(notes.contains("max_num_seqs is assumed"), "{notes}");
    assert!(notes.contains("max_num_batched_tokens may be"), "{notes}");
}

#[test]
fn replies_that_cannot_be_measured_are_named() {
    let error = |distort: fn(&mut Sample)| run(cpu(), distort).unwrap_err().to_string();
    for (message, cause) in [
        (error(|it| *tokens(it) = Tokens::default()), "include_usage"),
        (error(|it| tokens(it).output = 1), "ignore_eos"),
        (error(|it| tokens(it).prompt = u32::MAX), "context is 4096"),
        (error(|it| it.first_token = None), "no text"),
        (
            error(|it| it.result = Err(Failure::http(500, "out of memory", None))),
            "(HTTP 500): out of memory",
        ),
    ] {
        assert!(message.contains(cause), "{message}");
    }
}
