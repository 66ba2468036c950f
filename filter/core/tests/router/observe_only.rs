//! Observe-only mode.

use std::time::Duration;

use serde_json::json;
use warmpath_core::End;
use warmpath_core::model::messages::Trial;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, prompt};

fn observer() -> Rig {
    let mut rig = Rig::configured(json!({"observe_only": true, "max_ongoing_requests": 1}), 2);
    rig.publish(|_| {});
    rig.workers.truncate(1);
    rig
}

/// Envoy sends it to `slot`, whose reply begins a second later.
fn observe(rig: &mut Rig, id: u64, tokens: u32, slot: u32) {
    let request = prompt(&[(1, tokens)]);
    assert!(rig.workers[0].pools().only_observes(&request, rig.now));
    rig.workers[0].observe(id, request, &|_| None, rig.now);
    rig.now = rig.now + Duration::from_secs(1);
    rig.workers[0]
        .in_flight(id)
        .unwrap()
        .served_by(&format!("127.0.0.1:{}", 8000 + slot), rig.now);
    rig.workers[0].in_flight(id).unwrap().first_token(rig.now);
}

const ANSWERED: End = End::Answered {
    output_tokens: Some(1),
};

#[test]
fn envoys_picks_are_booked_and_compared_but_teach_no_speed() {
    let mut rig = observer();
    observe(&mut rig, 1, 4096, 1);
    rig.workers[0].close(1, ANSWERED, rig.now);
    observe(&mut rig, 2, 8192, 0);
    assert_eq!(rig.loads()[&0].requests, 1);
    rig.workers[0].close(2, ANSWERED, rig.now);
    observe(&mut rig, 3, 9000, 0);
    rig.workers[0].close(3, ANSWERED, rig.now);

    let report = rig.workers[0]
        .take_report(rig.now)
        .pools
        .remove("default")
        .unwrap();
    assert_eq!(
        report.trial,
        Some(Trial {
            requests: 3,
            agreements: 1,
            forgone_cached_tokens: 4096
        })
    );
    assert_eq!(
        (report.first_token_micros, report.predicted_micros),
        (vec![1_000_000; 3], vec![])
    );
    assert!(
        rig.loads()
            .values()
            .all(|load| load.requests == 0 && load.prefill_rate == 10_000.0)
    );
}

#[test]
fn a_request_that_reaches_no_known_host_leaves_nothing_behind() {
    let mut rig = observer();
    observe(&mut rig, 1, 100, 7);
    rig.workers[0].observe(2, prompt(&[(1, 100)]), &|_| None, rig.now);
    for id in [1, 2] {
        rig.workers[0].close(id, End::Cancelled, rig.now);
    }
    assert_eq!(rig.workers[0].open_requests(), 0);
    assert_eq!(rig.requests_in_flight(), 0);
}

#[test]
fn before_another_control_planes_hosts_it_needs_no_shim() {
    for eds in [true, false] {
        let rig = Rig::configured(json!({"observe_only": true, "envoy": {"eds": eds}}), 1);
        assert_eq!(
            rig.workers[0]
                .pools()
                .only_observes(&prompt(&[(1, 8)]), rig.now),
            !eds
        );
    }
}
