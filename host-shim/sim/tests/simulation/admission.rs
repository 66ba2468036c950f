//! Conversation admission in a closed loop, on two replicas that hold about 18 conversations.

use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{ClosedLoop, Conversations, Length, Report, Shape, Workload};
use warmpath_sim::{Router, Simulation};

const DURATION: Duration = Duration::from_secs(1000);
const OFF: &str = "conversation_admission: false";

fn agents(users: usize) -> (Simulation<'static>, ClosedLoop) {
    // Large blocks and rare chunks only make the simulation cheaper.
    let engine = EngineConfig {
        max_model_len: ClosedLoop::DEFAULT_CONTEXT,
        block_size: 512.try_into().unwrap(),
        stream_interval: 512.try_into().unwrap(),
        ..EngineConfig::default()
    };
    let users = ClosedLoop::new(Conversations::coding_agents(1), users, DURATION);
    (Simulation::new(vec![engine; 2]), users)
}

fn report(simulation: &Simulation<'_>, users: &ClosedLoop, settings: &str) -> Report {
    let router = Router::warmpath(settings).unwrap();
    let run = simulation.run_users(&router, users, &Workload::default());
    run.unwrap().report_users(users)
}

#[test]
fn throughput_holds_with_far_more_conversations_than_fit() {
    let (mut simulation, users) = agents(44);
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
    let (simulation, users) = agents(6);
    let [on, off] = ["", OFF].map(|settings| report(&simulation, &users, settings));
    let mean = |report: &Report| report.first_token.unwrap().mean;
    assert!(mean(&on) <= 1.1 * mean(&off), "{on:?} {off:?}");
}

#[test]
fn what_cannot_be_served_in_time_is_refused_for_a_retry() {
    let (simulation, users) = agents(110);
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
    let (simulation, users) = agents(44);
    let length = Length::Duration(DURATION);
    let chat = Workload::generate(Shape::Chat, 0.2, length, 1).unwrap();
    let router = Router::warmpath("").unwrap();
    let run = simulation.run_users(&router, &users, &chat).unwrap();
    let [chat, turns] = [run.report(), run.report_users(&users)];
    let longest = |report: &Report| report.first_token.unwrap().max;
    assert!(
        longest(&chat) < 60.0 && longest(&turns) > 200.0,
        "{chat:?} {turns:?}"
    );
}
