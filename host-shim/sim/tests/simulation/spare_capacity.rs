//! Batch work keeps within the bound on interactive replies, and uses what is left.

use std::time::Duration;

use warmpath_core::config::BatchSlowdown;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Length, Shape, Workload};
use warmpath_sim::{BatchTrial, Router, Simulation};

use crate::{fleet, workload};

fn with_trial(
    (settings, speeds): (&str, &[f64]),
    interactive: &Workload,
    test: impl FnOnce(&BatchTrial),
) {
    let engine = |speed: &f64| EngineConfig {
        speed: *speed,
        block_size: 64.try_into().unwrap(),
        ..fleet("").engines[0]
    };
    test(&BatchTrial {
        simulation: &Simulation::new(speeds.iter().map(engine).collect()),
        router: &Router::warmpath(settings).unwrap(),
        interactive,
        lines: &Workload::generate(Shape::NoSharing, 1.0, Length::Requests(4000), 8).unwrap(),
    });
}

#[test]
fn by_default_chat_is_at_most_a_fifth_slower_and_no_fixed_limit_does_more() {
    with_trial(
        ("", &[1.0; 4]),
        &workload(Shape::Chat, 3.0, 1200),
        |trial| {
            let (alone, own) = (trial.with_limit(0), trial.on_spare_capacity());
            let (alone, own, bound) = (alone.unwrap(), own.unwrap(), BatchSlowdown::default());
            assert!(own.is_within(bound, &alone), "{:?}", own.slowdown(&alone));
            let (_, best) = trial.best_limit(bound, &alone).unwrap();
            assert!(
                own.lines_per_second > best.lines_per_second,
                "{own:?} {best:?}"
            );
        },
    );
}

#[test]
fn interactive_requests_keep_the_fast_replicas() {
    let fleet = ("", &[1.0, 0.4, 1.0, 0.4][..]);
    let mut rates = Vec::new();
    for seed in 7..=8 {
        let agents = Workload::generate(Shape::Agents, 2.0, Length::Requests(700), seed).unwrap();
        with_trial(fleet, &agents, |trial| {
            let (alone, own) = (trial.with_limit(0), trial.on_spare_capacity());
            let (alone, own, bound) = (alone.unwrap(), own.unwrap(), BatchSlowdown::default());
            assert!(own.is_within(bound, &alone), "{:?}", own.slowdown(&alone));
            rates.push(own.lines_per_second);
        });
    }
    assert!(rates[0].midpoint(rates[1]) > 1.0, "{rates:?}");
}

#[test]
fn the_slowdown_follows_the_bound() {
    for bound in [0.05, 1.0] {
        let settings = format!("batch_slowdown: {{first_token: {bound}, per_token: {bound}}}");
        let interactive = workload(Shape::NoSharing, 2.0, 600);
        with_trial((&settings, &[1.0]), &interactive, |trial| {
            let own = trial.on_spare_capacity().unwrap();
            let (first_token, per_token) = own.slowdown(&trial.with_limit(0).unwrap());
            let used = first_token.max(per_token) / bound;
            assert!((0.3..=1.0).contains(&used), "{used} of {bound}");
        });
    }
}

#[test]
fn chat_that_returns_to_a_fleet_full_of_batch_work_evicts_it() {
    let mut requests = workload(Shape::NoSharing, 2.0, 400).requests().to_vec();
    // The job starts in the silence, and has every replica by its end.
    for request in &mut requests[1..] {
        request.arrival += Duration::from_secs(200);
    }
    with_trial(("", &[1.0; 2]), &Workload::new(requests), |trial| {
        let (alone, own) = (trial.with_limit(0), trial.on_spare_capacity());
        let (alone, own) = (alone.unwrap(), own.unwrap());
        let (_, best) = trial.best_limit(BatchSlowdown::default(), &alone).unwrap();
        assert!(
            own.evictions > 0 && own.lines_per_second > best.lines_per_second,
            "{own:?} {best:?}"
        );
        assert!(
            own.is_within(BatchSlowdown::default(), &alone),
            "{:?}",
            own.slowdown(&alone)
        );
    });
}

#[test]
fn batch_work_that_holds_every_slot_gives_one_up() {
    let mut lines = workload(Shape::NoSharing, 1.0, 100).requests().to_vec();
    lines.iter_mut().for_each(|line| line.output_tokens = 5000);
    let mut requests = workload(Shape::NoSharing, 0.1, 3).requests().to_vec();
    for (request, start) in requests.iter_mut().zip([100, 500, 900]) {
        request.arrival = Duration::from_secs(start);
    }
    let trial = BatchTrial {
        simulation: &Simulation::new(fleet("").engines),
        router: &Router::warmpath("max_ongoing_requests: 2").unwrap(),
        interactive: &Workload::new(requests),
        lines: &Workload::new(lines),
    };
    let own = trial.on_spare_capacity().unwrap();
    assert!(own.failed == 0 && own.first_token.p99 < 3.0, "{own:?}");
}
