use serde_json::{Value, json};
use warmpath_core::model::messages::{
    CommandResult, Fingerprint, Member, PageLoad, PoolReport, QueueReport, Readings, ReplicaLoad,
    RoutingChoices, Ticket, ToFilterKind, TurnEvent, TurnKind,
};

use super::*;
use crate::engine::{Answer, Listing, Metrics, Model, Observation};
use crate::peers::{self, Batch, PeerLoad};

const POOL: &str = "default";
const EDS_STREAM: u64 = 1000;

fn at(second: u64) -> Time {
    Time::after_origin(Duration::from_secs(second))
}

/// A control, with an Envoy that accepts its hosts at once.
struct Rig {
    control: Control,
    now: Time,
    hosts: usize,
    /// The latest of each pool that a filter was sent.
    memberships: BTreeMap<String, Membership>,
    readings: Readings,
    /// All other messages to filters.
    sent: Vec<ToFilterKind>,
}

impl Rig {
    fn new() -> Self {
        Self {
            control: Control::new(Options::default()),
            now: at(1),
            hosts: 0,
            memberships: BTreeMap::new(),
            readings: Readings::default(),
            sent: Vec::new(),
        }
    }

    fn with(document: &Value) -> Self {
        let mut rig = Self::new();
        let config = Config::from_document(document).unwrap();
        rig.control.connect(&Hello::default(), config, rig.now);
        rig
    }

    /// One replica that has been polled, under these keys.
    fn serving(mut keys: Value) -> Self {
        keys["replicas"] = json!(["http://127.0.0.1:1"]);
        let mut rig = Self::with(&keys);
        rig.members_after(&Metrics::default());
        rig.run_until(at(2));
        rig
    }

    /// Connects a filter that was configured at `second` with replicas on `ports`.
    fn connect(&mut self, second: u64, ports: &[u16], known: &[Membership]) -> StreamId {
        let urls = Vec::from_iter(ports.iter().map(|port| format!("http://127.0.0.1:{port}")));
        let config = Config::from_document(&json!({"replicas": urls})).unwrap();
        let hello = Hello {
            configured_at: second,
            memberships: known.to_vec(),
            ..Hello::default()
        };
        self.now = self.now.max(at(second));
        self.control.connect(&hello, config, self.now)
    }

    fn pool(&self) -> &Pool {
        self.control.pool(POOL).unwrap()
    }

    fn handle(&mut self, event: PoolEvent) {
        self.control.handle(POOL, event, self.now);
    }

    fn set_targets(&mut self, targets: Value) {
        self.handle(PoolEvent::Discovered(crate::discovery::Update::Targets(
            targets,
        )));
    }

    fn ports(&self) -> Vec<u16> {
        let replicas = self.pool().replicas.present();
        replicas.map(|replica| replica.config.url.port()).collect()
    }

    /// Every replica answers a poll with `metrics`.
    fn answer_polls(&mut self, metrics: &Metrics) {
        let replicas = self.pool().replicas();
        for (id, port) in
            Vec::from_iter(replicas.map(|replica| (replica.id, replica.config.url.port())))
        {
            let answer = Box::new(Answer {
                metrics: Some(metrics.clone()),
                listing: Some(Listing::Models(vec![Model {
                    id: "sim".into(),
                    ..Model::default()
                }])),
                ..Answer::default()
            });
            let address = ([127, 0, 0, 1], port).into();
            self.handle(PoolEvent::Polled(
                id,
                Observation::Answered { address, answer },
            ));
        }
    }

    fn poll(&mut self) {
        for output in self.control.poll(self.now) {
            match output {
                Output::Hosts(assignment) => {
                    self.hosts = assignment.hosts.len();
                    self.control
                        .accept_hosts(EDS_STREAM, assignment.version, self.now);
                }
                Output::Send(_, ToFilterKind::Membership(membership)) => {
                    self.memberships.insert(membership.pool.clone(), membership);
                }
                Output::Send(_, ToFilterKind::Readings(readings)) => self.readings = readings,
                Output::Send(_, message) => self.sent.push(message),
                _ => {}
            }
        }
        assert!(self.control.next_deadline() > self.now);
    }

    /// Wakes the control at each of its deadlines, and returns how many there were.
    fn run_until(&mut self, end: Time) -> usize {
        self.poll();
        let mut deadlines = 0;
        while self.control.next_deadline() <= end {
            (self.now, deadlines) = (self.control.next_deadline(), deadlines + 1);
            self.poll();
        }
        self.now = end;
        deadlines
    }

    fn wait(&mut self, millis: u64) -> usize {
        self.run_until(self.now + Duration::from_millis(millis))
    }

    /// Publishes twice, since a membership goes out only after Envoy has accepted its hosts.
    fn publish(&mut self) {
        for _ in 0..2 {
            self.control.publish(self.now);
            self.poll();
        }
    }

    fn publish_at(&mut self, second: u64) {
        self.now = at(second);
        self.publish();
    }

    fn members_after(&mut self, metrics: &Metrics) -> Vec<Member> {
        self.answer_polls(metrics);
        self.publish();
        self.memberships[POOL].members.clone()
    }

    fn report(&mut self, pool: PoolReport) {
        let pools = [(POOL.into(), pool)].into();
        self.control.report(
            1,
            Report {
                pools,
                ..Report::default()
            },
            self.now,
        );
    }

    /// The filter reports this load on the first replica.
    fn book(&mut self, load: ReplicaLoad) {
        let generation = self.pool().replica(0).unwrap().id.generation;
        let replicas = vec![ReplicaLoad { generation, ..load }];
        let pages = vec![PageLoad {
            replicas,
            ..PageLoad::default()
        }];
        self.report(PoolReport {
            pages,
            ..PoolReport::default()
        });
    }

    /// The first replica has so many requests, none with any output yet.
    fn book_requests(&mut self, requests: u64) {
        self.book(ReplicaLoad {
            requests,
            active_prefill_tokens: requests,
            ..ReplicaLoad::default()
        });
    }

    fn send_ticket(&mut self, request: u64) {
        let tickets = vec![Ticket {
            request,
            ..Ticket::default()
        }];
        let queue = QueueReport {
            tickets,
            ..QueueReport::default()
        };
        self.report(PoolReport {
            queue,
            ..PoolReport::default()
        });
    }

    /// The epoch in seconds and the count of the last allowance that was sent since the last call.
    fn take_allowance(&mut self) -> Option<(u64, u64)> {
        self.poll();
        self.sent.drain(..).rev().find_map(|message| match message {
            ToFilterKind::Allowances(all) => all
                .checks
                .values()
                .next()
                .map(|one| (one.epoch / 1_000_000_000, one.count)),
            _ => None,
        })
    }
}

#[test]
fn the_newest_configuration_wins_in_whatever_order_filters_connect() {
    let mut rig = Rig::new();
    rig.connect(10, &[1], &[]);
    rig.connect(20, &[2], &[]);
    rig.connect(10, &[1], &[]);
    assert_eq!(rig.ports(), [2]);
}

#[test]
fn a_sources_objectives_reach_the_filters_beneath_the_documents_own() {
    use crate::discovery::Update;

    let document = |own: i32| json!({"replicas": ["http://127.0.0.1:1"], "objectives": {"both": {"priority": own}}});
    let mut rig = Rig::serving(document(1));
    let published = |rig: &mut Rig| {
        rig.publish();
        rig.memberships[POOL].settings.clone()
    };
    let merged =
        |own: i32| json!({"objectives": {"both": {"priority": own}, "new": {"priority": -3}}});
    let discovered = [("both".into(), 9), ("new".into(), -3)].into();
    rig.handle(PoolEvent::Discovered(Update::Objectives(discovered)));
    assert_eq!(published(&mut rig), merged(1).to_string());

    let hello = Hello {
        configured_at: 2,
        ..Hello::default()
    };
    let edited = Config::from_document(&document(2)).unwrap();
    rig.control.connect(&hello, edited, rig.now);
    assert_eq!(published(&mut rig), merged(2).to_string());

    rig.handle(PoolEvent::Discovered(Update::Objectives(BTreeMap::new())));
    assert_eq!(published(&mut rig), "");
}

#[test]
fn a_withdrawn_configuration_gives_way_to_the_one_that_remains() {
    let mut rig = Rig::new();
    let old = rig.connect(10, &[1], &[]);
    let new = rig.connect(20, &[2], &[]);
    rig.control.disconnect(new, at(30));
    assert_eq!(rig.ports(), [1]);
    rig.control.disconnect(old, at(40));
    assert_eq!(rig.ports(), [1]);
}

#[test]
fn a_replica_keeps_its_id_and_a_reused_slot_gets_a_new_generation() {
    let mut rig = Rig::new();
    rig.connect(1, &[1, 2], &[]);
    let before = rig.members_after(&Metrics::default());
    rig.connect(2, &[2], &[]);
    rig.publish_at(5);
    rig.connect(6, &[2, 3], &[]);
    let after = rig.members_after(&Metrics::default());
    assert_eq!(rig.ports(), [3, 2]);
    assert_eq!(after[1], before[1]);
    assert_eq!(after[0].slot, before[0].slot);
    assert!(after[0].generation > before[0].generation);
}

#[test]
fn turns_count_from_the_report_that_gives_a_replicas_speed() {
    let mut rig = Rig::serving(json!({"cache_tokens": 200_000}));
    rig.book(ReplicaLoad {
        prefill_rate: 10_000.0,
        ..ReplicaLoad::default()
    });
    let turn = |tokens| TurnEvent {
        slot: 0,
        at_nanos: rig.now.as_nanos(),
        kind: Some(TurnKind::Started(Fingerprint {
            samples: vec![1],
            tokens,
            ..Fingerprint::default()
        })),
    };
    let choices = RoutingChoices {
        turns: vec![turn(150_000), turn(151_000)],
        ..RoutingChoices::default()
    };
    rig.report(PoolReport {
        choices: Some(choices),
        ..PoolReport::default()
    });
    rig.wait(1000);
    assert!(rig.pool().scheduler.conversations().occupancy(0).is_some());
}

#[test]
fn a_new_start_time_or_a_fallen_counter_is_a_restart() {
    let mut rig = Rig::new();
    rig.connect(1, &[1], &[]);
    let polls = [(1.0, 100), (1.0, 200), (2.0, 300), (2.0, 300), (2.0, 50)];
    let epochs = polls.map(|(started, prompt_tokens)| {
        let metrics = Metrics {
            started: Some(started),
            prompt_tokens,
            ..Metrics::default()
        };
        rig.members_after(&metrics)[0].cache_epoch
    });
    assert_eq!(epochs, [0, 0, 1, 1, 2]);
}

#[test]
fn foreign_load_is_what_exceeds_the_bookings_on_two_polls_in_a_row() {
    let mut rig = Rig::serving(json!({}));
    rig.book_requests(2);
    let foreign = [(3, 9), (4, 2), (5, 7), (6, 7), (7, 2)].map(|(second, running)| {
        rig.now = at(second);
        rig.members_after(&Metrics {
            running,
            ..Metrics::default()
        });
        rig.readings.foreign.get(&0).map_or(0, |load| load.requests)
    });
    assert_eq!(foreign, [0, 0, 0, 5, 0]);
}

#[test]
fn a_restarted_shim_publishes_no_fleet_that_it_has_not_confirmed() {
    let mut first = Rig::new();
    first.connect(1, &[1, 2], &[]);
    first.publish();
    assert_eq!((first.hosts, first.memberships.len()), (0, 0));
    assert_eq!(
        first.readings,
        Readings {
            pool: POOL.into(),
            ..Readings::default()
        }
    );
    first.members_after(&Metrics::default());
    let known = first.memberships.remove(POOL).unwrap();

    let mut second = Rig::new();
    assert!(second.control.poll(at(50)).is_empty());
    second.connect(50, &[1, 2], std::slice::from_ref(&known));
    second.publish();
    assert_eq!(second.hosts, 2);
    assert_eq!(second.memberships[POOL].members, known.members);
    assert!(second.memberships[POOL].version > known.version);
}

#[test]
fn an_engine_that_has_requests_but_whose_metrics_stand_still_is_left_out() {
    let mut rig = Rig::serving(json!({}));
    rig.book_requests(1);
    let polls = [
        (10, Some(1.0)),
        (19, Some(1.0)),
        (21, Some(1.0)),
        (22, Some(2.0)),
        (40, None),
        (60, None),
    ];
    let reachable = polls.map(|(second, pulse)| {
        rig.now = at(second);
        rig.members_after(&Metrics {
            pulse,
            ..Metrics::default()
        })[0]
            .reachable
    });
    assert_eq!(reachable, [true, true, false, true, true, true]);
}

#[test]
fn of_live_targets_a_dead_one_is_removed_and_an_unreachable_one_is_kept() {
    let mut rig = Rig::new();
    rig.connect(1, &[1], &[]);
    rig.set_targets(json!(["http://127.0.0.1:1"]));
    let id = rig.members_after(&Metrics::default())[0].id();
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
        rig.handle(PoolEvent::Polled(id, observation));
        rig.publish();
        rig.memberships[POOL].members.len()
    });
    assert_eq!(members, [1, 0]);
    assert_eq!(rig.members_after(&Metrics::default())[0].id(), id);
}

#[test]
fn the_requests_of_a_dead_replica_have_a_deadline_until_it_answers() {
    let mut rig = Rig::serving(json!({"hang_timeout": "5s"}));
    let (id, died) = (rig.memberships[POOL].members[0].id(), rig.now);
    for _ in 0..2 {
        let (address, cause) = (([127, 0, 0, 1], 1).into(), String::new());
        rig.handle(PoolEvent::Polled(
            id,
            Observation::Absent { address, cause },
        ));
        rig.publish();
        let deadline = (died + Duration::from_secs(5)).as_nanos();
        assert_eq!(
            rig.memberships[POOL].drain_deadlines,
            [(0, deadline)].into()
        );
        rig.now = rig.now + Duration::from_secs(1);
    }
    rig.members_after(&Metrics::default());
    assert!(rig.memberships[POOL].drain_deadlines.is_empty());
}

#[test]
fn only_a_replica_that_joins_a_working_pool_is_warmed_up() {
    let mut rig = Rig::serving(json!({}));
    rig.connect(10, &[1, 2], &[]);
    rig.answer_polls(&Metrics::default());
    let coldness = [10, 25, 40].map(|second| {
        rig.publish_at(second);
        Vec::from_iter(rig.readings.coldness.clone())
    });
    assert_eq!(coldness, [vec![(1, 1.0)], vec![(1, 0.5)], vec![]]);
}

#[test]
fn a_silent_source_is_no_empty_pool() {
    let mut rig = Rig::with(&json!({"discovery": {"file": "unread"}}));
    rig.publish_at(100);
    assert!(rig.memberships.is_empty());
    assert!(!rig.pool().deployment.post(&mut Board::default()));
    rig.set_targets(json!([]));
    rig.publish();
    assert_eq!(rig.memberships[POOL].members, []);
    assert!(
        rig.control.is_routing(),
        "a request must be able to wake the pool"
    );
}

/// A pool that needs nothing for its membership, beside `default`, which has these keys.
fn beside_an_empty_pool(mut keys: Value) -> Rig {
    keys["name"] = POOL.into();
    let mut rig = Rig::with(&json!({"pools": [keys, {"name": "empty", "discovery": "api"}]}));
    rig.publish();
    assert_eq!(rig.memberships.len(), 1);
    assert!(!rig.control.is_routing());
    rig
}

#[test]
fn a_new_proxy_is_ready_once_every_pool_has_its_members() {
    let mut rig = beside_an_empty_pool(json!({"replicas": ["http://127.0.0.1:1"]}));
    rig.members_after(&Metrics::default());
    assert!(rig.control.is_routing());
}

#[test]
fn a_new_proxy_is_not_ready_while_a_membership_is_on_its_way_to_a_filter() {
    let mut rig = Rig::new();
    rig.control.is_in_service = true;
    let streams = [(); 2].map(|()| rig.connect(1, &[1], &[]));
    rig.members_after(&Metrics::default());
    let is_ready_before = streams.map(|stream| {
        let is_ready = rig.control.is_ready();
        let report = Report {
            known_pools: 1,
            ..Report::default()
        };
        rig.control.report(stream, report, rig.now);
        rig.control.poll(rig.now);
        is_ready
    });
    assert_eq!(
        (is_ready_before, rig.control.is_ready()),
        ([false; 2], true)
    );
}

#[test]
fn a_silent_source_delays_readiness_only_briefly() {
    let mut rig = beside_an_empty_pool(json!({"discovery": {"file": "unread"}}));
    rig.publish_at(4);
    assert!(rig.control.is_routing());
}

#[test]
fn a_meter_starts_a_new_epoch_only_when_its_source_has_looked_again() {
    let gate = json!({"gate_type": "redis", "gate_params": {"address": "r:1"}});
    let mut rig = Rig::with(&json!({"replicas": ["http://127.0.0.1:1"], "gate": gate}));
    let check = rig.pool().config.admission.gates.checks()[0].id;
    let mut read = |reading, second| {
        rig.now = at(second);
        rig.handle(PoolEvent::GateRead(check, reading));
        rig.take_allowance()
    };
    assert_eq!(read(Ok(0.5), 1), Some((1, 50)));
    assert_eq!(read(Ok(0.5), 30), None);
    assert_eq!(read(Ok(0.5), 31), Some((31, 50)));
    assert_eq!(read(Ok(0.001), 32), Some((32, 1)));
    assert_eq!(read(Err("down".into()), 33), Some((33, 0)));
}

#[test]
fn a_saturation_gate_follows_reports_and_draining_windows_and_sleeps_when_idle() {
    let mut rig = Rig::serving(json!({"gate": {"gate_type": "saturation"}}));
    let (_, idle) = rig.take_allowance().unwrap();
    assert_eq!(
        rig.wait(1100),
        4,
        "only the regular publications wake the control"
    );

    // The window is full, and takes 100 ms to empty.
    rig.book(ReplicaLoad {
        requests: 1,
        max_headroom_tokens: 100.0,
        prefill_rate: 1000.0,
        ..ReplicaLoad::default()
    });
    assert_eq!(rig.take_allowance().unwrap().1, 0);
    rig.wait(100);
    assert_eq!(rig.take_allowance().unwrap().1, idle);
}

#[test]
fn a_report_is_acknowledged_after_the_grant_that_it_brought_about() {
    let mut rig = Rig::serving(json!({}));
    rig.send_ticket(7);
    rig.poll();
    use ToFilterKind::{Acknowledged, Eager, QueueDecisions};
    assert!(matches!(
        rig.sent[..],
        [QueueDecisions(_), Eager(true), Acknowledged(1)]
    ));
}

#[test]
fn at_an_engines_cap_no_grant_is_made_until_the_cap_lifts() {
    let running = |running| Metrics {
        running,
        ..Metrics::default()
    };
    let grants = |rig: &Rig| {
        let decisions = rig
            .sent
            .iter()
            .filter(|sent| matches!(sent, ToFilterKind::QueueDecisions(_)));
        decisions.count()
    };
    for is_polled_again in [true, false] {
        let mut rig = Rig::serving(json!({"admission": {"max_running_requests": 2}}));
        rig.members_after(&running(2));
        rig.send_ticket(7);
        assert_eq!(
            rig.wait(4000),
            16,
            "only the regular publications wake the control"
        );
        assert_eq!((grants(&rig), rig.pool().scheduler().queued()), (0, 1));
        if is_polled_again {
            rig.answer_polls(&running(1));
            rig.wait(5);
            assert_eq!(rig.readings.reports[&0].running, 1, "the filter must agree");
        } else {
            // The engine's report goes stale after five seconds.
            rig.wait(1250);
        }
        assert_eq!(grants(&rig), 1);
    }
}

#[test]
fn publications_go_on_after_the_clock_steps_back() {
    let mut rig = Rig::serving(json!({}));
    rig.publish_at(3600);
    rig.now = at(10);
    assert_eq!(rig.wait(1000), 4);
}

#[test]
fn a_new_proxy_is_ready_once_a_filter_has_entered_its_peers_history() {
    let mut rig = Rig::serving(json!({"peers": {"address": "r:1", "key": {"env": "UNREAD"}}}));
    assert!(rig.pool().needs_peer_history() && !rig.control.is_routing());
    rig.handle(PoolEvent::PeersJoined { sender: 1 });
    rig.handle(PoolEvent::PeersWritten);
    let (label, started) = (rig.pool().replica(0).unwrap().label(), None);
    let load = PeerLoad {
        requests: 3,
        prefill_tokens: 500,
        ..PeerLoad::default()
    };
    let update = PeerUpdate {
        sender: 2,
        engines: [(9, peers::Engine { label, started })].into(),
        loads: [(9, load)].into(),
        ..PeerUpdate::default()
    };
    rig.handle(PoolEvent::PeersRead(Batch {
        updates: vec![update],
        ..Batch::default()
    }));
    rig.wait(10);
    assert_eq!(rig.readings.foreign[&0].requests, 3);
    assert!(rig.pool().is_delivering_peer_updates() && !rig.control.is_routing());

    let commands = Vec::from_iter(rig.sent.iter().filter_map(|message| match message {
        ToFilterKind::Command(command) => Some(CommandResult {
            id: command.id,
            ..CommandResult::default()
        }),
        _ => None,
    }));
    assert_eq!(commands.len(), 1);
    rig.control.report(
        1,
        Report {
            commands,
            ..Report::default()
        },
        rig.now,
    );
    rig.poll();
    assert!(rig.control.is_routing());
}
