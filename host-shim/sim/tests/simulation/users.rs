//! Closed loops of coding agents.

use std::time::Duration;

use warmpath_fleet::engine::EngineConfig;
use warmpath_loadgen::{ClosedLoop, Conversations, Shape, Workload};
use warmpath_sim::{Router, Simulation};

use crate::workload;

/// Two replicas and their agents, with a sixteenth of the usual tokens at sixteen times the cost.
fn small(users: usize) -> (Simulation<'static>, ClosedLoop) {
    let engine = EngineConfig {
        cache_tokens: 1 << 16,
        max_model_len: 1 << 14,
        speed: 1.0 / 16.0,
        ..EngineConfig::default()
    };
    let conversations = Conversations::small_coding_agents(1, 16);
    let mut users = ClosedLoop::new(conversations, users, Duration::from_secs(1200));
    users.context = engine.max_model_len;
    (Simulation::new(vec![engine; 2]), users)
}

#[test]
fn without_admission_throughput_falls_once_conversations_outgrow_the_caches() {
    let [few, many] = [14, 60].map(|users| {
        let (simulation, users) = small(users);
        let run = simulation.run_users(&Router::LlmD, &users, &Workload::default());
        run.unwrap().report_users(&users)
    });
    assert!(
        few.hit_rate > Some(0.8) && many.hit_rate < Some(0.3),
        "{few:?} {many:?}"
    );
    assert!(
        many.requests_per_second < 0.7 * few.requests_per_second,
        "{few:?} {many:?}"
    );
}

#[test]
fn a_turn_finds_the_previous_reply_in_the_cache() {
    let (mut simulation, users) = small(1);
    simulation.engines.truncate(1);
    let run = simulation.run_users(&Router::LlmD, &users, &Workload::default());
    let turns = run.unwrap().turns.into_iter();
    let tokens = Vec::from_iter(turns.filter_map(|turn| turn.result?.ok()));
    let long_replies = Vec::from_iter(tokens.windows(2).filter(|pair| pair[0].output > 16));
    let hits = long_replies
        .iter()
        .filter(|pair| pair[1].cached >= Some(pair[0].prompt));
    assert!(hits.count() * 2 > long_replies.len(), "{long_replies:?}");
}

#[test]
fn other_requests_run_beside_the_users_and_are_reported_apart() {
    let (simulation, mut users) = small(3);
    (users.duration, users.warm_up) = (Duration::from_secs(200), Duration::ZERO);
    let chat = workload(Shape::NoSharing, 0.1, 10);
    let run = simulation
        .run_users(&Router::warmpath("").unwrap(), &users, &chat)
        .unwrap();
    let (chat, turns) = (run.report(), run.report_users(&users));
    assert_eq!((chat.requests, chat.failed(), chat.turns), (10, 0, None));
    assert!(turns.requests > 10 && turns.failed() == 0, "{turns:?}");
}

#[test]
fn refusals_are_retried_by_their_status_and_a_long_hold_times_out() {
    let report = |settings: &str| {
        let (mut simulation, mut users) = small(2);
        // The first turn takes the only place for the whole run.
        simulation.engines.truncate(1);
        simulation.engines[0].step_base = Duration::from_secs(3600);
        (users.duration, users.warm_up) = (Duration::from_secs(620), Duration::ZERO);
        let settings = format!("max_ongoing_requests: 1\nhang_timeout: 10m\n{settings}");
        let router = Router::warmpath(&settings).unwrap();
        let run = simulation.run_users(&router, &users, &Workload::default());
        let report = run.unwrap().report_users(&users);
        (
            Vec::from_iter(report.errors.into_keys()).join(", "),
            report.turns.unwrap().retries > 0,
        )
    };
    assert_eq!(report("max_queued_requests: 0"), ("HTTP 429".into(), false));
    assert_eq!(
        report("max_queued_requests: 0\nrefusal_status: 503"),
        ("HTTP 503".into(), true)
    );
    assert_eq!(report("queue_timeout: 20m"), ("timeout".into(), false));
}
