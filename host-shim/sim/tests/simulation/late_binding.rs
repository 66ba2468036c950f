//! Late binding puts short prompts first, and costs no throughput on any kind of engine.

use std::time::Duration;

use warmpath_core::Delivery;
use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{Latency, Length, Shape, Workload};
use warmpath_sim::{Router, Simulation};

use crate::setup::{Run, Setup};
use crate::{fleet, workload};

/// A run without late binding, and a run with it.
fn both(engines: &[EngineConfig], delivery: Delivery, workload: &Workload) -> [Run; 2] {
    ["late_binding: false", ""].map(|settings| {
        Setup {
            settings,
            engines: engines.to_vec(),
            delivery,
        }
        .run(workload)
    })
}

/// Distinct prompts, with their lengths scaled by `scale` of their index.
fn prompts(rate: f64, count: usize, output_tokens: u32, scale: impl Fn(usize) -> f64) -> Workload {
    let mut requests = workload(Shape::NoSharing, rate, count).requests().to_vec();
    for (index, request) in requests.iter_mut().enumerate() {
        request.output_tokens = output_tokens;
        for segment in request
            .messages
            .iter_mut()
            .flat_map(|message| &mut message.segments)
        {
            segment.tokens = (f64::from(segment.tokens) * scale(index)).clamp(1.0, 50_000.0) as u32;
        }
    }
    Workload::new(requests)
}

fn assert_same_throughput(engines: &[EngineConfig], workload: &Workload) {
    for delivery in [Delivery::Stream, Delivery::Whole] {
        let [at_once, late] = both(engines, delivery, workload).map(|run| run.makespan());
        assert!(
            late < 1.02 * at_once,
            "{delivery:?}: {late} s against {at_once} s"
        );
    }
}

#[test]
fn near_saturation_the_median_falls_by_a_quarter() {
    let workload = prompts(
        4.3,
        1200,
        50,
        |index| if index % 4 == 0 { 12.0 } else { 1.0 },
    );
    let [at_once, late] =
        both(&fleet("").engines, Delivery::Stream, &workload).map(|run| run.first_token());
    assert!(
        late.p50 < 0.75 * at_once.p50,
        "{late:?} against {at_once:?}"
    );
}

#[test]
fn it_costs_no_throughput_on_engines_of_unknown_speed() {
    for speed in [0.05, 1.0, 20.0] {
        let engines = [EngineConfig {
            speed,
            ..fleet("").engines[0]
        }; 2];
        assert_same_throughput(&engines, &prompts(15.0 * speed, 500, 30, |_| 1.0));
    }
}

#[test]
fn it_costs_no_throughput_on_one_replica_that_batches_small_requests() {
    let engine = EngineConfig {
        max_num_batched_tokens: 16_384,
        per_prefill_token: Duration::from_micros(5),
        ..fleet("").engines[0]
    };
    assert_same_throughput(&[engine], &prompts(2000.0, 12_000, 2, |_| 0.04));
}

#[test]
fn a_flood_of_batch_traffic_leaves_interactive_first_tokens_within_twice_their_time() {
    let example = include_str!("../../../../examples/configs/interactive-and-batch.yaml");
    let setup = fleet(&example[example.find("trust_hints").unwrap()..]);
    let interactive = workload(Shape::NoSharing, 2.0, 200);
    let batch = Workload::generate(Shape::NoSharing, 33.0, Length::Requests(3300), 8).unwrap();
    let both = Workload::new([interactive.requests(), batch.requests()].concat());
    let is_batch = |index: usize| !interactive.requests().contains(&both.requests()[index]);

    let run = setup.run_in_classes(&both, &|index| is_batch(index).then_some("batch"));
    let flooded = (0..run.0.prefilled.len()).filter(|index| !is_batch(*index));
    let flooded = Latency::of(flooded.map(|index| run.0.prefilled[index]).collect()).unwrap();
    let alone = setup.run(&interactive).first_token();
    assert!(
        flooded.p95 < 2.0 * alone.p95,
        "{flooded:?} against {alone:?}"
    );
}

#[test]
fn in_overload_first_tokens_come_no_later_than_when_bound_at_once() {
    let workload = workload(Shape::NoSharing, 19.0, 1500);
    let [at_once, late] =
        both(&fleet("").engines, Delivery::Stream, &workload).map(|run| run.first_token().mean);
    assert!(late < at_once, "{late} s against {at_once} s");
}

#[test]
fn it_fails_no_request_unless_a_deadline_or_a_limit_was_asked_for() {
    // About three minutes of work, all at once.
    let workload = prompts(1000.0, 75, 1, |_| 10.0);
    let failed = |settings, deadline: Option<&str>| {
        let headers = |_, name: &str| {
            deadline
                .filter(|_| name == "x-warmpath-queue-timeout-ms")
                .map(Into::into)
        };
        let mut simulation = Simulation::new(fleet("").engines[..1].into());
        simulation.headers = &headers;
        simulation
            .run(&Router::warmpath(settings).unwrap(), &workload)
            .unwrap()
            .report()
            .failed()
    };
    assert_eq!(failed("", None), 0);
    assert!(failed("queue_timeout: 60s", None) > 0);
    assert!(failed("", Some("60000")) > 0);
    assert!(failed("max_ongoing_requests: 2", None) > 0);
}

#[test]
fn neither_uneven_delays_nor_a_slow_shim_make_it_lose() {
    let cold = workload(Shape::NoSharing, 14.5, 1500);
    let short = prompts(100.0, 3000, 20, |_| 0.1);
    for (jitter, link_delay, workload) in [(300, 0, &cold), (0, 100, &cold), (20, 100, &short)] {
        let mut simulation = Simulation::new(fleet("").engines);
        simulation.jitter = Duration::from_millis(jitter);
        simulation.link_delay = Duration::from_millis(link_delay);
        let [at_once, late] = ["late_binding: false", ""].map(|settings| {
            let run = simulation.run(&Router::warmpath(settings).unwrap(), workload);
            Run(run.unwrap()).first_token().mean
        });
        assert!(
            late < 1.05 * at_once,
            "{late} s against {at_once} s, with {jitter} ms to the engines and {link_delay} ms to the shim"
        );
    }
}

#[test]
fn uneven_delays_on_the_way_to_the_engines_cost_no_throughput() {
    let workload = workload(Shape::NoSharing, 13.0, 1200);
    let mut simulation = Simulation::new(fleet("").engines);
    simulation.jitter = Duration::from_millis(600);
    let [at_once, late] = ["late_binding: false", ""].map(|settings| {
        simulation
            .run(&Router::warmpath(settings).unwrap(), &workload)
            .unwrap()
            .report()
            .duration
    });
    assert!(late < 1.05 * at_once, "{late} s against {at_once} s");
}
