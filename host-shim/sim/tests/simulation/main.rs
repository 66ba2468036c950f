//! Whole workloads against simulated engines. This file has what the policy `eta` must achieve.

mod admission;
mod baselines;
mod calibration;
mod documents;
mod late_binding;
mod proxies;
mod setup;
mod spare_capacity;
mod tiers;
mod users;

use std::collections::HashMap;

use warmpath_core::Delivery;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Length, Shape, Workload};

use self::setup::{Run, Setup};

const REPLICAS: usize = 4;

fn workload(shape: Shape, rate: f64, requests: usize) -> Workload {
    Workload::generate(shape, rate, Length::Requests(requests), 7).unwrap()
}

fn fleet(settings: &str) -> Setup<'_> {
    let engine = EngineConfig {
        max_model_len: 60_000,
        stream_interval: 1000.try_into().unwrap(),
        ..EngineConfig::default()
    };
    Setup {
        settings,
        engines: vec![engine; REPLICAS],
        delivery: Delivery::Stream,
    }
}

fn assert_even(run: &Run, tolerance: f64) {
    for replica in 0..REPLICAS {
        let of_fair_share = run.share(replica) * REPLICAS as f64;
        assert!(
            (of_fair_share - 1.0).abs() < tolerance,
            "replica {replica} got {of_fair_share} of its share"
        );
    }
}

#[test]
fn cold_traffic_spreads_evenly_at_any_load() {
    for delivery in [Delivery::Stream, Delivery::Whole] {
        for rate in [0.2, 4.0, 12.0] {
            let run = Setup {
                delivery,
                ..fleet("policy: eta")
            }
            .run(&workload(Shape::NoSharing, rate, 400));
            assert_even(&run, 0.2);
        }
    }
}

#[test]
fn cold_traffic_starts_sooner_than_under_round_robin() {
    let workload = workload(Shape::NoSharing, 13.0, 600);
    for delivery in [Delivery::Stream, Delivery::Whole] {
        let mean = |policy| {
            Setup {
                delivery,
                ..fleet(policy)
            }
            .run(&workload)
            .first_token()
            .mean
        };
        assert!(
            mean("policy: eta") < mean("policy: round-robin"),
            "{delivery:?}"
        );
    }
}

#[test]
fn a_hot_prefix_grows_onto_every_replica() {
    let workload = workload(Shape::HotPrefix, 40.0, 1500);
    let (eta, round_robin) = (
        fleet("policy: eta").run(&workload),
        fleet("policy: round-robin").run(&workload),
    );
    assert_even(&eta, 0.1);
    // Round robin is ideal here, and has a head start: eta's first few requests follow the first.
    assert!(eta.first_token().mean < 1.03 * round_robin.first_token().mean);
    assert!(eta.end_to_end().mean < 1.01 * round_robin.end_to_end().mean);
}

#[test]
fn conversations_stay_on_their_replicas() {
    let workload = workload(Shape::Chat, 8.0, 600);
    let run = fleet("policy: eta").run(&workload);
    let mut homes = HashMap::new();
    let (mut turns, mut moves) = (0, 0);
    for (request, replica) in workload.requests().iter().zip(&run.0.replicas) {
        let opening = request.runs().nth(1).unwrap();
        if let Some(home) = homes.insert(opening, replica) {
            turns += 1;
            moves += usize::from(home != replica);
        }
    }
    assert!(
        turns > 300 && moves * 50 < turns,
        "{moves} of {turns} turns moved"
    );
}

#[test]
fn agents_start_much_sooner_than_under_round_robin() {
    let workload = workload(Shape::Agents, 6.0, 1500);
    let mean = |policy| fleet(policy).run(&workload).first_token().mean;
    let (eta, round_robin) = (mean("policy: eta"), mean("policy: round-robin"));
    assert!(eta < 0.6 * round_robin, "{eta} and {round_robin}");
}

#[test]
fn a_slow_replica_gets_less_even_when_nothing_queues() {
    for delivery in [Delivery::Stream, Delivery::Whole] {
        let mut setup = Setup {
            delivery,
            ..fleet("policy: eta")
        };
        setup.engines[0].speed = 0.3;
        let run = setup.run(&workload(Shape::NoSharing, 1.0, 300));
        assert!(run.share(0) < 0.1, "{delivery:?}: {}", run.share(0));
    }
}

#[test]
fn agents_do_not_pile_up_on_replicas_that_are_many_times_slower() {
    for (seed, speed) in [(1, 0.3), (2, 0.15), (3, 0.07)] {
        let mut setup = fleet("policy: eta");
        (setup.engines[1].speed, setup.engines[3].speed) = (speed, speed);
        let workload = Workload::generate(Shape::Agents, 5.0, Length::Requests(500), seed).unwrap();
        let first_token = setup.run(&workload).first_token();
        assert!(first_token.mean < 1.5, "{first_token:?} at {speed}");
    }
}

#[test]
fn long_answers_fill_no_engines_batch_while_another_has_room() {
    let mut setup = fleet("policy: eta");
    for engine in &mut setup.engines {
        engine.max_num_seqs = 16;
    }
    let workload = workload(Shape::LongDecodes, 1.6, 400);
    let first_token = setup.run(&workload).first_token();
    assert!(first_token.p95 < 0.25, "{first_token:?}");
}

#[test]
fn the_index_forgets_as_the_engines_do() {
    let workload = workload(Shape::SystemPrompts, 8.0, 1200);
    let cached_with = |cache_tokens| {
        let mut setup = fleet("policy: eta");
        setup
            .engines
            .iter_mut()
            .for_each(|engine| engine.cache_tokens = cache_tokens);
        let run = setup.run(&workload);
        let forecast = run.0.predicted_cached_tokens as f64 / run.cached() as f64;
        assert!(
            (0.95..1.05).contains(&forecast),
            "{forecast} with {cache_tokens} tokens of cache"
        );
        run.cached()
    };
    assert!(
        cached_with(60_000) * 10 < cached_with(1_000_000) * 8,
        "the small cache must evict"
    );
}

#[test]
fn long_answers_avoid_the_replica_with_the_small_cache() {
    let mut requests = workload(Shape::NoSharing, 2.0, 200).requests().to_vec();
    requests
        .iter_mut()
        .for_each(|request| request.output_tokens = 2000);
    let workload = Workload::new(requests);
    let p90 = |policy| {
        let mut setup = fleet(policy);
        setup.engines[0].cache_tokens = 30_000;
        setup.engines[0].max_model_len = 30_000;
        setup.run(&workload).first_token().p90
    };
    assert!(
        p90("policy: eta") < 0.2 * p90("policy: least-request"),
        "{} and {}",
        p90("policy: eta"),
        p90("policy: least-request")
    );
}
