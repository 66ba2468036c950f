//! Coding agents on four replicas that hold about 35 conversations on their GPUs, and three times
//! as many in host memory.

use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{ClosedLoop, Conversations, Report, Workload};
use warmpath_sim::{Router, Simulation};

const PULL: &str = "p2p_port: 5710";

fn offloading() -> EngineConfig {
    EngineConfig {
        host_cache_tokens: 3 << 20,
        max_model_len: ClosedLoop::DEFAULT_CONTEXT,
        // Large blocks and rare chunks only make the simulation cheaper.
        block_size: 512.try_into().unwrap(),
        stream_interval: 512.try_into().unwrap(),
        ..EngineConfig::default()
    }
}

fn report(engine: EngineConfig, settings: &str, seed: u64) -> Report {
    let users = ClosedLoop::new(
        Conversations::coding_agents(seed),
        56,
        Duration::from_secs(800),
    );
    let router = Router::warmpath(settings).unwrap();
    let run = Simulation::new(vec![engine; 4]).run_users(&router, &users, &Workload::default());
    run.unwrap().report_users(&users)
}

fn mean(report: &Report) -> f64 {
    report.first_token.unwrap().mean
}

#[test]
fn conversations_that_fit_in_host_memory_are_not_parked() {
    let [learned, ignored] = ["", "host_cache_tokens: 1"].map(|it| report(offloading(), it, 1));
    assert!(
        mean(&learned) < 0.5 * mean(&ignored) && learned.hit_rate > Some(0.9),
        "{learned:?} {ignored:?}"
    );
}

#[test]
fn pulling_shortens_the_wait_and_does_little_harm_where_it_is_slow() {
    let slow = EngineConfig {
        per_pulled_token: 2 * offloading().per_prefill_token,
        ..offloading()
    };
    let [without, fast, slow] = [(offloading(), ""), (offloading(), PULL), (slow, PULL)]
        // A few long prefills sway one run's mean by a tenth.
        .map(|(engine, settings)| {
            (1..=3)
                .map(|seed| mean(&report(engine, settings, seed)))
                .sum::<f64>()
        });
    assert!(
        fast < 0.75 * without && slow < 1.25 * without,
        "{without} {fast} {slow}"
    );
}
