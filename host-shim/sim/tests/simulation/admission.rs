//! Conversation admission in a closed loop, on two replicas that hold about 18 conversations.

use std::time::Duration;

use warmpath_loadgen::{ClosedLoop, Length, Report, Shape, Workload};
use warmpath_sim::{Router, Simulation};

use crate::users::small;

const OFF: &str = "conversation_admission: false";

fn report(simulation: &Simulation<'_>, users: &ClosedLoop, settings: &str) -> Report {
    let router = Router::warmpath(settings).unwrap();
    let run = simulation.run_users(&router, users, &Workload::default());
    run.unwrap().report_users(users)
}

#[test]
fn throughput_holds_with_far_more_conversations_than_fit() {
    let (mut simulation, users) = small(48);
    let collapsed = report(&simulation, &users, OFF);
    for (proxies, settings) in [(1, ""), (3, "peers: {address: 'redis:6379'}")] {
        simulation.proxies = proxies;
        let admitted = report(&simulation, &users, settings);
        let waits = admitted.first_token.unwrap();
        assert!(
            admitted.requests_per_second > 1.8 * collapsed.requests_per_second
                && waits.p50 < 0.1 * collapsed.first_token.unwrap().p50
                && waits.max < 540.0
                && admitted.failed() == 0,
            "{admitted:?} {collapsed:?}"
        );
    }
}

#[test]
fn nothing_is_held_while_the_conversations_fit() {
    let (simulation, users) = small(6);
    let [on, off] = ["", OFF].map(|settings| report(&simulation, &users, settings));
    let mean = |report: &Report| report.first_token.unwrap().mean;
    assert!(mean(&on) <= 1.1 * mean(&off), "{on:?} {off:?}");
}

#[test]
fn what_cannot_be_served_in_time_is_refused_for_a_retry() {
    let (simulation, users) = small(110);
    let report = report(&simulation, &users, "");
    assert!(
        report.turns.as_ref().unwrap().retries > 0
            && !report.errors.contains_key("timeout")
            && report.hit_rate > Some(0.6),
        "{report:?}"
    );
}

#[test]
fn short_chat_beside_the_agents_is_not_parked() {
    let (simulation, users) = small(48);
    let length = Length::Duration(Duration::from_secs(1200));
    let chat = Workload::generate(Shape::LongDecodes, 0.02, length, 1).unwrap();
    let router = Router::warmpath("").unwrap();
    let run = simulation.run_users(&router, &users, &chat).unwrap();
    let [chat, agents] = [run.report(), run.report_users(&users)];
    let longest = |report: &Report| report.first_token.unwrap().max;
    assert!(
        longest(&chat) < 30.0 && longest(&agents) > 200.0,
        "{chat:?} {agents:?}"
    );
}
