//! Three proxies do about as well as one, if they share their state and take turns.

use std::time::Duration;

use warmpath_loadgen::{Shape, Workload};
use warmpath_sim::{Router, Simulation};

use crate::setup::Run;
use crate::{fleet, workload};

const PEERS: &str = "peers: {address: 'redis:6379'}";

/// The cached tokens and the mean first token of three proxies, as ratios to those of one.
fn three_to_one(settings: &str, workload: &Workload) -> (f64, f64) {
    let [one, three] = [1, 3].map(|proxies| {
        let mut simulation = Simulation::new(fleet("").engines);
        simulation.proxies = proxies;
        let router = Router::warmpath(settings).unwrap();
        Run(simulation.run(&router, workload).unwrap())
    });
    (
        three.cached() as f64 / one.cached() as f64,
        three.first_token().mean / one.first_token().mean,
    )
}

#[test]
fn conversations_find_their_replicas_through_any_proxy() {
    let workload = workload(Shape::Agents, 10.0, 800);
    let (cached, first_token) = three_to_one(PEERS, &workload);
    assert!(
        cached > 0.95 && first_token < 1.15,
        "{cached} {first_token}"
    );
    let (cached_alone, _) = three_to_one("", &workload);
    assert!(cached_alone < 0.95, "{cached_alone}");
}

#[test]
fn a_burst_of_long_prompts_is_spread_by_taking_turns() {
    let mut requests = workload(Shape::NoSharing, 2.0, 400).requests().to_vec();
    for (index, request) in requests.iter_mut().enumerate() {
        request.arrival = Duration::from_secs(4) * (index / 5) as u32;
        let segments = request
            .messages
            .iter_mut()
            .flat_map(|one| &mut one.segments);
        segments.for_each(|segment| segment.tokens = (5 * segment.tokens).min(50_000));
    }
    let workload = Workload::new(requests);
    let (_, in_turns) = three_to_one(PEERS, &workload);
    let (_, at_once) = three_to_one("peers: {address: 'redis:6379', turn: 0s}", &workload);
    assert!(in_turns < 1.15 && at_once > 1.15, "{in_turns} {at_once}");
}
