//! The simulator itself: its baselines, its limits and its errors.

use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Length, Message, Request, Role, Segment, Shape, Workload};
use warmpath_sim::{Router, Simulation};

fn fleet(replicas: usize, cache_tokens: u32) -> Simulation<'static> {
    Simulation::new(vec![
        EngineConfig {
            cache_tokens,
            max_model_len: cache_tokens.min(60_000),
            ..EngineConfig::default()
        };
        replicas
    ])
}

fn all_routers() -> [Router; 3] {
    [Router::warmpath("").unwrap(), Router::LlmD, Router::Pooled]
}

/// Requests of one segment each, as `(second, id, tokens)`.
fn prompts(prompts: &[(u64, u64, u32)]) -> Workload {
    let request = |&(second, id, tokens): &(u64, u64, u32)| Request {
        arrival: Duration::from_secs(second),
        messages: vec![Message {
            role: Role::User,
            segments: vec![Segment { id, tokens }],
        }],
        output_tokens: 1,
    };
    Workload::new(prompts.iter().map(request).collect())
}

#[test]
fn a_run_repeats_exactly() {
    let workload = Workload::generate(Shape::Agents, 12.0, Length::Requests(200), 1).unwrap();
    for router in all_routers() {
        let [first, second] = [(); 2].map(|()| fleet(3, 200_000).run(&router, &workload).unwrap());
        assert_eq!(first.samples, second.samples, "{router:?}");
    }
}

#[test]
fn a_request_alone_takes_the_engines_own_time() {
    for router in all_routers() {
        let run = fleet(2, 100_000)
            .run(&router, &prompts(&[(0, 1, 1000)]))
            .unwrap();
        // A step's 10 ms, and 90.02 µs for each token.
        let seconds = run.samples[0].first_token.unwrap();
        assert!((seconds - 0.10002).abs() < 1e-6, "{router:?}: {seconds}");
    }
}

#[test]
fn the_pooled_cache_is_as_large_as_all_of_the_replicas_caches() {
    let cached_after = |others: u64| {
        let mut sent = Vec::from_iter((0..=others).map(|id| (10 * id, id, 9600)));
        sent.push((1000, 0, 9601));
        let run = fleet(4, 10_000)
            .run(&Router::Pooled, &prompts(&sent))
            .unwrap();
        run.samples
            .last()
            .unwrap()
            .result
            .as_ref()
            .unwrap()
            .cached
            .unwrap()
    };
    assert_eq!((cached_after(3), cached_after(5)), (9600, 0));
}

#[test]
fn an_engine_that_waits_for_the_pooled_cache_starts_when_another_frees_it() {
    let mut simulation = fleet(3, 10_000);
    simulation.engines[2].speed = 0.01;
    let burst = Vec::from_iter((0..12).map(|id| (0, id, if id % 2 == 0 { 9000 } else { 2500 })));
    assert_eq!(
        simulation
            .run(&Router::Pooled, &prompts(&burst))
            .unwrap()
            .report()
            .failed(),
        0
    );
}

#[test]
fn llm_d_follows_a_prefix_until_that_replica_has_the_longest_queue_and_a_full_cache() {
    let calm = Vec::from_iter((0..10).map(|second| (second, 1, 3000)));
    let run = fleet(4, 100_000)
        .run(&Router::LlmD, &prompts(&calm))
        .unwrap();
    assert!(
        run.replicas
            .iter()
            .all(|replica| *replica == run.replicas[0])
    );

    let flood = Workload::generate(Shape::HotPrefix, 100.0, Length::Requests(500), 1).unwrap();
    let run = fleet(4, 20_000).run(&Router::LlmD, &flood).unwrap();
    assert!(
        run.replicas
            .iter()
            .any(|replica| *replica != run.replicas[0])
    );
}

#[test]
fn a_prompt_that_no_engine_takes_fails_alone() {
    for router in all_routers() {
        let report = fleet(2, 10_000)
            .run(&router, &prompts(&[(0, 1, 20_000), (0, 2, 5), (1, 3, 500)]))
            .unwrap()
            .report();
        assert_eq!(
            (report.failed(), report.errors["HTTP 400"].count),
            (1, 1),
            "{router:?}"
        );
    }
}

#[test]
fn a_pause_of_years_is_skipped() {
    for router in all_routers() {
        let report = fleet(2, 10_000)
            .run(&router, &prompts(&[(0, 1, 1600), (1 << 30, 1, 1601)]))
            .unwrap()
            .report();
        assert_eq!(report.hit_rate, Some(1600.0 / 3201.0), "{router:?}");
    }
}

#[test]
fn an_empty_fleet_is_an_error() {
    let run = fleet(0, 10_000).run(&Router::warmpath("").unwrap(), &prompts(&[(0, 1, 5)]));
    assert_eq!(
        run.unwrap_err().to_string(),
        "there must be from 1 to 4096 replicas"
    );
}
