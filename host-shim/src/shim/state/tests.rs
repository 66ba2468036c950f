use std::time::Duration;

use serde_json::json;
use warmpath_core::model::messages::{Member, PageLoad, PoolReport, ReplicaLoad};

use super::*;
use crate::engine::{Answer, Listing, Metrics, Model, Observation};

const EDS_STREAM: u64 = 1000;

fn at(second: u64) -> Time {
    Time::after_origin(Duration::from_secs(second))
}

/// Attaches a filter that was configured at `second` with replicas on `ports`.
fn attach(state: &mut State, stream: u64, second: u64, ports: &[u16], known: &[Membership]) {
    let urls: Vec<String> = ports
        .iter()
        .map(|port| format!("http://127.0.0.1:{port}"))
        .collect();
    let config = Config::from_document(&json!({"replicas": urls})).unwrap();
    let hello = Hello {
        configured_at: second,
        memberships: known.to_vec(),
        ..Hello::default()
    };
    state.attach(stream, &hello, config, at(second));
}

fn ports(state: &State) -> Vec<u16> {
    let replicas = state.pools["default"].replicas.values();
    replicas
        .filter(|replica| replica.removed_at.is_none())
        .map(|replica| replica.config.url.port())
        .collect()
}

/// Every replica answers a poll with `metrics`.
fn poll(state: &mut State, metrics: Metrics) {
    poll_at(state, &metrics, 1);
}

fn poll_at(state: &mut State, metrics: &Metrics, second: u64) {
    let pool = state.pools.get_mut("default").unwrap();
    let replicas = pool.replicas.values();
    let replicas: Vec<_> = replicas
        .map(|replica| (replica.id, replica.config.url.port()))
        .collect();
    for (id, port) in replicas {
        let answer = Box::new(Answer {
            metrics: Some(metrics.clone()),
            listing: Some(Listing::Models(vec![Model {
                id: "sim".into(),
                ..Model::default()
            }])),
            ..Answer::default()
        });
        let address = ([127, 0, 0, 1], port).into();
        pool.observe(id, Observation::Answered { address, answer }, at(second));
    }
}

/// What goes out to an Envoy that accepts its hosts at once.
fn publish(state: &mut State, second: u64) -> Publication {
    let version = state.publish(at(second)).assignment.version;
    state.endpoints.accept(EDS_STREAM, version);
    state.publish(at(second))
}

fn members_after(state: &mut State, metrics: Metrics) -> Vec<Member> {
    poll(state, metrics);
    publish(state, 1).memberships.remove(0).members
}

/// The filters report that the first replica has so many requests, none with any output yet.
fn book(state: &mut State, requests: u64) {
    let generation = members_after(state, Metrics::default())[0].generation;
    let booked = ReplicaLoad {
        generation,
        requests,
        active_prefill_tokens: requests,
        ..ReplicaLoad::default()
    };
    let page = PageLoad {
        replicas: vec![booked],
        ..PageLoad::default()
    };
    let pool = PoolReport {
        pages: vec![page],
        ..PoolReport::default()
    };
    let report = Report {
        pools: [("default".into(), pool)].into(),
        ..Report::default()
    };
    state.report(1, report, at(1));
}

#[test]
fn the_newest_configuration_wins_in_whatever_order_filters_attach() {
    let mut state = State::default();
    attach(&mut state, 1, 10, &[1], &[]);
    attach(&mut state, 2, 20, &[2], &[]);
    attach(&mut state, 3, 10, &[1], &[]);
    assert_eq!(ports(&state), [2]);
}

#[test]
fn a_withdrawn_configuration_gives_way_to_the_one_that_remains() {
    let mut state = State::default();
    attach(&mut state, 1, 10, &[1], &[]);
    attach(&mut state, 2, 20, &[2], &[]);
    state.detach(2, at(30));
    assert_eq!(ports(&state), [1]);
    state.detach(1, at(40));
    assert_eq!(ports(&state), [1]);
}

#[test]
fn a_replica_keeps_its_id_and_a_reused_slot_gets_a_new_generation() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1, 2], &[]);
    let before = members_after(&mut state, Metrics::default());
    attach(&mut state, 2, 2, &[2], &[]);
    publish(&mut state, 5);
    attach(&mut state, 3, 6, &[2, 3], &[]);
    let after = members_after(&mut state, Metrics::default());
    assert_eq!(ports(&state), [3, 2]);
    assert_eq!(after[1], before[1]);
    assert_eq!(after[0].slot, before[0].slot);
    assert!(after[0].generation > before[0].generation);
}

#[test]
fn a_new_start_time_or_a_fallen_counter_is_a_restart() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1], &[]);
    let polls = [(1.0, 100), (1.0, 200), (2.0, 300), (2.0, 300), (2.0, 50)];
    let epochs = polls.map(|(started, prompt_tokens)| {
        let metrics = Metrics {
            started: Some(started),
            prompt_tokens,
            ..Metrics::default()
        };
        members_after(&mut state, metrics)[0].cache_epoch
    });
    assert_eq!(epochs, [0, 0, 1, 1, 2]);
}

#[test]
fn foreign_load_is_what_exceeds_the_bookings_on_two_polls_in_a_row() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1], &[]);
    book(&mut state, 2);
    let foreign = [(2, 9), (3, 2), (4, 7), (5, 7), (6, 2)].map(|(second, running)| {
        let metrics = Metrics {
            running,
            ..Metrics::default()
        };
        poll_at(&mut state, &metrics, second);
        let readings = publish(&mut state, second).readings.remove(0);
        readings.foreign.get(&0).map_or(0, |load| load.requests)
    });
    assert_eq!(foreign, [0, 0, 0, 5, 0]);
}

#[test]
fn a_restarted_shim_publishes_no_fleet_that_it_has_not_confirmed() {
    let mut first = State::default();
    attach(&mut first, 1, 1, &[1, 2], &[]);
    assert_eq!(
        publish(&mut first, 1),
        Publication {
            readings: vec![Readings {
                pool: "default".into(),
                ..Readings::default()
            }],
            ..Publication::default()
        }
    );
    poll(&mut first, Metrics::default());
    let known = publish(&mut first, 1).memberships;

    let mut second = State::default();
    assert_eq!(publish(&mut second, 50), Publication::default());
    attach(&mut second, 1, 1, &[1, 2], &known);
    let carried_on = publish(&mut second, 50);
    assert_eq!(carried_on.assignment.hosts.len(), 2);
    assert_eq!(carried_on.memberships[0].members, known[0].members);
    assert!(carried_on.memberships[0].version > known[0].version);
}

#[test]
fn an_engine_that_has_requests_but_whose_metrics_stand_still_is_left_out() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1], &[]);
    book(&mut state, 1);
    let polls = [
        (10, Some(1.0)),
        (19, Some(1.0)),
        (21, Some(1.0)),
        (22, Some(2.0)),
        (40, None),
        (60, None),
    ];
    let reachable = polls.map(|(second, pulse)| {
        poll_at(
            &mut state,
            &Metrics {
                pulse,
                ..Metrics::default()
            },
            second,
        );
        publish(&mut state, second).memberships[0].members[0].reachable
    });
    assert_eq!(reachable, [true, true, false, true, true, true]);
}

#[test]
fn of_live_targets_a_dead_one_is_removed_and_an_unreachable_one_is_kept() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1], &[]);
    let pool = state.pools.get_mut("default").unwrap();
    pool.set_targets(&json!(["http://127.0.0.1:1"]), at(1))
        .unwrap();
    let id = members_after(&mut state, Metrics::default())[0].id();
    let (address, cause) = (([127, 0, 0, 1], 1).into(), String::new);
    let observations = [
        Observation::Unreachable {
            address,
            cause: cause(),
        },
        Observation::Absent {
            address,
            cause: cause(),
        },
    ];
    let members = observations.map(|observation| {
        state
            .pools
            .get_mut("default")
            .unwrap()
            .observe(id, observation, at(2));
        publish(&mut state, 2).memberships[0].members.len()
    });
    assert_eq!(members, [1, 0]);
    assert_eq!(members_after(&mut state, Metrics::default())[0].id(), id);
}

#[test]
fn only_a_replica_that_joins_a_working_pool_is_warmed_up() {
    let mut state = State::default();
    attach(&mut state, 1, 1, &[1], &[]);
    members_after(&mut state, Metrics::default());
    attach(&mut state, 2, 2, &[1, 2], &[]);
    poll_at(&mut state, &Metrics::default(), 10);
    let coldness = [10, 25, 40]
        .map(|second| Vec::from_iter(publish(&mut state, second).readings.remove(0).coldness));
    assert_eq!(coldness, [vec![(1, 1.0)], vec![(1, 0.5)], vec![]]);
}

#[test]
fn a_silent_source_is_no_empty_pool() {
    let mut state = State::default();
    let config = Config::from_document(&json!({"discovery": {"file": "unread"}})).unwrap();
    state.attach(1, &Hello::default(), config, at(1));
    assert_eq!(publish(&mut state, 100).memberships, []);
    assert!(!state.post(&mut Board::default()));
    state
        .pools
        .get_mut("default")
        .unwrap()
        .set_targets(&json!([]), at(100))
        .unwrap();
    assert_eq!(publish(&mut state, 100).memberships[0].members, []);
    assert!(state.is_routing(), "a request must be able to wake it");
}

/// A pool that needs nothing to be drawn up, beside `default`, which has these keys.
fn beside_an_empty_pool(mut keys: serde_json::Value) -> State {
    keys["name"] = "default".into();
    let pools = json!({"pools": [keys, {"name": "empty", "discovery": "api"}]});
    let (mut state, config) = (State::default(), Config::from_document(&pools).unwrap());
    state.attach(1, &Hello::default(), config, at(1));
    assert_eq!(publish(&mut state, 1).memberships.len(), 1);
    assert!(!state.is_routing());
    state
}

#[test]
fn a_new_proxy_is_ready_once_every_pool_has_its_members() {
    let mut state = beside_an_empty_pool(json!({"replicas": ["http://127.0.0.1:1"]}));
    poll(&mut state, Metrics::default());
    publish(&mut state, 1);
    assert!(state.is_routing());
}

#[test]
fn a_silent_source_delays_readiness_only_briefly() {
    let mut state = beside_an_empty_pool(json!({"discovery": {"file": "unread"}}));
    publish(&mut state, 4);
    assert!(state.is_routing());
}

#[test]
fn a_meter_starts_a_new_epoch_only_when_its_source_has_looked_again() {
    let gate = json!({"gate_type": "redis", "gate_params": {"address": "r:1"}});
    let config = Config::from_document(&json!({"replicas": ["http://r"], "gate": gate})).unwrap();
    let check = config.pools[0].admission.gates.checks()[0].id;
    let mut pool = Pool::new(config.pools[0].clone(), &Membership::default(), at(0));
    let mut read = |reading, second| {
        pool.read_gate(check, reading, at(second));
        let allowance = pool.take_allowances()?.checks[&check];
        Some((allowance.epoch / 1_000_000_000, allowance.count))
    };
    assert_eq!(read(Ok(0.5), 1), Some((1, 50)));
    assert_eq!(read(Ok(0.5), 30), None);
    assert_eq!(read(Ok(0.5), 31), Some((31, 50)));
    assert_eq!(read(Ok(0.001), 32), Some((32, 1)));
    assert_eq!(read(Err("down".into()), 33), Some((33, 0)));
}
