//! Generated workloads have the rate and the sharing that their names promise.

use std::{collections::HashSet, time::Duration};

use warmpath_loadgen::{Length, Request, Shape, Workload};

fn generate(shape: Shape, requests: usize, seed: u64) -> Workload {
    Workload::generate(shape, 10.0, Length::Requests(requests), seed).unwrap()
}

/// The hit rate of one cache that never forgets.
fn reuse(requests: &[Request]) -> f64 {
    let mut seen = HashSet::new();
    let runs = requests.iter().flat_map(Request::runs);
    let repeated: u32 = runs
        .filter(|&(id, _)| !seen.insert(id))
        .map(|(_, tokens)| tokens)
        .sum();
    f64::from(repeated) / f64::from(requests.iter().map(Request::prompt_tokens).sum::<u32>())
}

fn ids(workload: &Workload) -> HashSet<u64> {
    workload
        .requests()
        .iter()
        .flat_map(Request::runs)
        .map(|(id, _)| id)
        .collect()
}

#[test]
fn even_short_runs_show_reuse_at_the_asked_rate() {
    for (shape, expected) in [
        (Shape::Chat, 0.5..0.9),
        (Shape::SystemPrompts, 0.4..0.9),
        (Shape::Agents, 0.8..0.97),
        (Shape::HotPrefix, 0.9..0.99),
        (Shape::NoSharing, 0.0..f64::MIN_POSITIVE),
    ] {
        let workload = generate(shape, 3000, 1);
        let requests = workload.requests();
        for reuse in [reuse(&requests[..200]), reuse(requests)] {
            assert!(expected.contains(&reuse), "{shape:?}: {reuse}");
        }
        let seconds = requests[2999].arrival.as_secs();
        assert!((280..320).contains(&seconds), "{shape:?}: {seconds} s");
    }
}

#[test]
fn a_seed_fixes_the_requests_and_another_shares_nothing() {
    let workload = generate(Shape::Agents, 100, 1);
    assert_eq!(workload, generate(Shape::Agents, 300, 1).first(100));
    assert!(ids(&workload).is_disjoint(&ids(&generate(Shape::Agents, 100, 2))));
}

#[test]
fn parallel_calls_differ_only_in_their_last_message() {
    let workload = generate(Shape::Agents, 200, 1);
    let pairs = workload.requests().array_windows();
    let parallel: Vec<_> = pairs.filter(|[a, b]| a.arrival == b.arrival).collect();
    assert!(parallel.len() > 20);
    for calls in parallel {
        let [a, b] = calls
            .each_ref()
            .map(|call| call.messages.split_last().unwrap());
        assert!(a.0 != b.0 && a.1 == b.1);
    }
}

#[test]
fn a_duration_bounds_the_arrivals() {
    let end = Duration::from_secs(30);
    let workload = Workload::generate(Shape::Chat, 10.0, Length::Duration(end), 1).unwrap();
    let count = workload.requests().len();
    let longer = generate(Shape::Chat, count + 1, 1);
    assert!(longer.requests()[count - 1].arrival < end && end <= longer.requests()[count].arrival);
}

#[test]
fn impossible_rates_and_lengths_are_named() {
    let error = |rate, length| Workload::generate(Shape::Chat, rate, length, 1).unwrap_err();
    for rate in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let message = error(rate, Length::Requests(1)).to_string();
        assert!(
            message.starts_with(&format!("the rate is {rate};")),
            "{message}"
        );
    }
    for length in [Length::Requests(0), Length::Duration(Duration::MAX)] {
        assert!(error(1.0, length).to_string().contains("from 1 to 1000000"));
    }
}
