//! What a real engine took for some requests, and what a simulated one takes for the same.

use std::time::Duration;

use warmpath_fleet::engine::{Engine, EngineConfig, EventKind, Prompt};

/// One answered request. Lengths are as the engine counted them, and times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub arrival: f64,
    pub prompt: u32,
    pub cached: u32,
    pub output: u32,
    pub first_token: f64,
    pub end_to_end: f64,
}

/// The same requests, in order of arrival, with the times of an idle engine that has their cached
/// tokens. `config` must be valid, and each request must fit in its context.
pub fn simulate(config: EngineConfig, requests: &[Timing]) -> Vec<Timing> {
    let mut engine = Engine::new(config).expect("the settings were validated");
    let submit = |engine: &mut Engine, at, id, tokens, output| {
        let prompt = Prompt::from_segments([(id, tokens)], config.block_size);
        let accepted = engine.submit(at, id, prompt, output);
        accepted.expect("the lengths were validated");
    };
    for (id, request) in (0..).zip(requests).filter(|(_, it)| it.cached > 0) {
        submit(&mut engine, Duration::ZERO, id, request.cached, 1);
    }
    let start = run_until_idle(&mut engine);
    while engine.poll_event().is_some() {}

    for (id, request) in (0..).zip(requests) {
        let at = start + Duration::from_secs_f64(request.arrival);
        submit(&mut engine, at, id, request.prompt, request.output);
    }
    run_until_idle(&mut engine);
    let mut simulated = requests.to_vec();
    while let Some(event) = engine.poll_event() {
        let request = &mut simulated[event.request as usize];
        let elapsed = (event.at - start).as_secs_f64() - request.arrival;
        match event.kind {
            EventKind::FirstToken { .. } => request.first_token = elapsed,
            EventKind::Progress { .. } => {}
            EventKind::Finished => request.end_to_end = elapsed,
        }
    }
    simulated
}

/// Returns when the last step ended.
fn run_until_idle(engine: &mut Engine) -> Duration {
    let mut now = Duration::ZERO;
    while let Some(deadline) = engine.next_deadline() {
        engine.advance(deadline);
        now = deadline;
    }
    now
}

/// From the first arrival until the last reply has ended.
pub fn duration(requests: &[Timing]) -> f64 {
    let ends = requests.iter().map(|it| it.arrival + it.end_to_end);
    ends.fold(0.0, f64::max)
}
