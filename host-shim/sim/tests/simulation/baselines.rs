//! The simulator itself: its baselines, its limits and its errors.

use std::time::Duration;

use warmpath_fleet::engine::{CacheEvent, EngineConfig};
use warmpath_loadgen::{Length, Message, Request, Role, Segment, Shape, Workload};
use warmpath_sim::{Call, Decision, Destination, Dispatcher, Fleet, Router, Simulation};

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

/// The replicas that llm-d picks, of two, for prompts given as `(second, shared, own)` tokens.
fn llm_d_picks(prompts: &[(u64, u32, u32)]) -> Vec<usize> {
    let request = |(&(second, shared, own), id): (&(u64, u32, u32), u64)| Request {
        arrival: Duration::from_secs(second),
        messages: vec![Message {
            role: Role::User,
            segments: [(0, shared), (id, own)]
                .map(|(id, tokens)| Segment { id, tokens })
                .into(),
        }],
        output_tokens: 1,
    };
    let workload = Workload::new(prompts.iter().zip(1..).map(request).collect());
    let run = fleet(2, 1_000_000).run(&Router::LlmD, &workload).unwrap();
    run.replicas.into_iter().flatten().collect()
}

#[test]
fn llm_d_sticks_to_a_replica_that_was_sent_four_fifths_of_the_prompt() {
    assert_eq!(llm_d_picks(&[(0, 6400, 1), (0, 6400, 1600)]), [0, 0]);
    assert_eq!(llm_d_picks(&[(0, 6400, 64), (0, 6400, 1664)]), [0, 1]);
}

#[test]
fn llm_d_counts_a_prompt_as_load_until_its_first_token() {
    assert_eq!(llm_d_picks(&[(0, 6400, 64), (10, 6400, 1664)]), [0, 0]);
}

#[test]
fn llm_d_leaves_a_replica_that_trails_by_eighteen_seconds() {
    // An engine prefills 10,536 tokens a second, or 189,650 in 18 s. The first request adds
    // 48,000 to the load, and each of the others 8,000.
    let picks = llm_d_picks(&[(0, 40_000, 8000); 20]);
    assert_eq!(picks.iter().position(|replica| *replica == 1), Some(19));
}

#[test]
fn llm_d_takes_equal_replicas_in_turn() {
    let apart = [0, 10, 20, 30].map(|second| (second, 0, 640));
    assert_eq!(llm_d_picks(&apart), [0, 1, 0, 1]);
}

/// Sends everything to the second replica, and notes how many blocks that holds at each arrival.
#[derive(Default)]
struct BlockCounter {
    blocks: [usize; 2],
    seen: Vec<[usize; 2]>,
    decisions: Vec<Decision>,
}

impl Dispatcher for BlockCounter {
    fn arrive(&mut self, _: Duration, index: usize, _: &Call, _: &Fleet) {
        self.seen.push(self.blocks);
        let destination = Destination {
            replica: 1,
            prefiller: None,
        };
        self.decisions.push((index, Ok(destination)));
    }

    fn wants_cache_events(&self) -> bool {
        true
    }

    fn cache_event(&mut self, replica: usize, event: CacheEvent) {
        match event {
            CacheEvent::Stored { blocks, .. } => self.blocks[replica] += blocks.len(),
            CacheEvent::Removed(_) => self.blocks[replica] -= 1,
            CacheEvent::Cleared => self.blocks[replica] = 0,
        }
    }

    fn next_deadline(&self) -> Duration {
        Duration::MAX
    }

    fn advance(&mut self, _: Duration, _: &Fleet) -> Vec<Decision> {
        std::mem::take(&mut self.decisions)
    }
}

#[test]
fn a_router_of_ones_own_picks_replicas_and_hears_of_their_caches() {
    let mut counter = BlockCounter::default();
    let workload = prompts(&[(0, 1, 960), (10, 2, 960), (20, 3, 5)]);
    let run = fleet(2, 1600).run_with(&mut counter, &workload, None);
    assert_eq!(run.unwrap().replicas, [Some(1); 3]);
    // The cache has 100 blocks, of which the second reply took one.
    assert_eq!(counter.seen, [[0, 0], [0, 60], [0, 99]]);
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
