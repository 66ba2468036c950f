//! Which replica each policy picks.

use std::collections::HashSet;

use warmpath_core::Request;
use warmpath_core::model::messages::{ForeignLoad, Readings, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, prompt, request};

fn foreign(slot: u32, load: ForeignLoad) -> ToFilterKind {
    ToFilterKind::Readings(Readings {
        pool: "default".into(),
        foreign: [(slot, load)].into(),
        ..Readings::default()
    })
}

#[test]
fn round_robin_takes_turns_across_workers() {
    let mut rig = Rig::with_policy("round-robin", 3);
    let order: Vec<_> = (0..7).map(|_| rig.serve(prompt(&[(1, 640)]))).collect();
    assert_eq!(order, [0, 1, 2, 0, 1, 2, 0]);
}

#[test]
fn least_request_fills_the_gap() {
    let mut rig = Rig::with_policy("least-request", 3);
    let sent: Vec<_> = (0..6).map(|_| rig.send(Request::default())).collect();
    rig.finish(sent[4]);
    assert_eq!(rig.serve(Request::default()), sent[4].slot);
}

#[test]
fn power_of_two_never_picks_the_busiest() {
    let mut rig = Rig::with_policy("power-of-two", 3);
    rig.broadcast(&foreign(
        1,
        ForeignLoad {
            requests: 1,
            ..ForeignLoad::default()
        },
    ));
    let picked: HashSet<_> = (0..50).map(|_| rig.serve(Request::default())).collect();
    assert_eq!(picked, [0, 2].into());
}

#[test]
fn random_spreads_evenly_whatever_the_load_and_the_cache() {
    let mut rig = Rig::with_policy("random", 3);
    let load = ForeignLoad {
        requests: 100,
        ..ForeignLoad::default()
    };
    rig.broadcast(&foreign(1, load));
    let picks = Vec::from_iter((0..600).map(|_| rig.serve(prompt(&[(1, 640)]))));
    for slot in 0..3 {
        let count = picks.iter().filter(|pick| **pick == slot).count();
        assert!((150..250).contains(&count), "{count}");
    }
    assert!(picks.windows(2).any(|pair| pair[0] == pair[1]));
}

#[test]
fn two_tier_follows_a_long_prefix_until_both_thresholds_are_passed() {
    // The other replica's requests, then those of the one that has 1,024 tokens of the prompt.
    for (others, own, tail, follows) in [
        (0, 32, 960, true),
        (0, 33, 960, false),
        (400, 440, 960, true),
        (400, 441, 960, false),
        (0, 1, 1024, false),
    ] {
        let mut rig = Rig::with_policy("two-tier", 2);
        let home = rig.serve(prompt(&[(1, 1024)]));
        let load = |requests| ForeignLoad {
            requests,
            ..ForeignLoad::default()
        };
        rig.broadcast(&ToFilterKind::Readings(Readings {
            pool: "default".into(),
            foreign: [(home.into(), load(own)), ((1 - home).into(), load(others))].into(),
            ..Readings::default()
        }));
        let pick = rig.serve(prompt(&[(1, 1024), (2, tail)]));
        assert_eq!(pick == home, follows, "{others}, {own}, {tail}");
    }
}

#[test]
fn eta_counts_decoding_waiting_and_pinned_cache() {
    let idle = ForeignLoad::default();
    for load in [
        ForeignLoad {
            requests: 5,
            ..idle
        },
        ForeignLoad { waiting: 1, ..idle },
        ForeignLoad {
            pinned_tokens: 90_000,
            ..idle
        },
    ] {
        let mut rig = Rig::with_policy("eta", 2);
        rig.broadcast(&foreign(0, load));
        assert!(
            (0..6).all(|name| rig.serve(prompt(&[(name, 256)])) == 1),
            "{load:?}"
        );
    }
}

#[test]
fn foreign_load_is_forgotten_when_the_shim_falls_silent() {
    let mut rig = Rig::with_policy("least-request", 2);
    rig.broadcast(&foreign(
        0,
        ForeignLoad {
            requests: 5,
            ..ForeignLoad::default()
        },
    ));
    rig.wait(6);
    assert_eq!(rig.serve(Request::default()), 0);
}

#[test]
fn eta_leaves_a_warm_replica_only_when_its_backlog_outweighs_the_cache() {
    for (backlog, stays) in [(6400, true), (64_000, false)] {
        let mut rig = Rig::with_policy("eta", 2);
        let home = rig.serve(prompt(&[(1, 3200)]));
        let mut pinned_home = prompt(&[(2, backlog)]);
        pinned_home.tried = vec![1 - home];
        rig.send(pinned_home);
        // Until the other replica is no longer backed off, while the backlog is still booked.
        rig.wait(2);
        assert_eq!(
            rig.serve(prompt(&[(1, 3200), (3, 64)])) == home,
            stays,
            "{backlog}"
        );
    }
}

#[test]
fn a_popular_prefix_spreads_under_load_and_not_before() {
    let mut rig = Rig::with_policy("eta", 4);
    let one_at_a_time: HashSet<_> = (0..30)
        .map(|name| rig.serve(prompt(&[(0, 3200), (name + 1, 64)])))
        .collect();
    assert_eq!(one_at_a_time.len(), 1);
    let together: HashSet<_> = (30..60)
        .map(|name| rig.send(prompt(&[(0, 3200), (name + 1, 64)])).slot)
        .collect();
    assert!(together.len() > 1);
}

#[test]
fn a_short_common_opening_does_not_gather_cold_traffic() {
    let mut rig = Rig::with_policy("eta", 4);
    let mut counts = [0; 4];
    for name in 1..=80 {
        counts[usize::from(rig.serve(prompt(&[(0, 256), (name, 1280)])))] += 1;
    }
    assert!(
        counts.iter().all(|count| (18..=25).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn a_large_pool_finds_the_holder_and_uses_every_replica() {
    let mut rig = Rig::with_policy("eta", 1000);
    let homes: Vec<_> = (0..3000)
        .map(|name| rig.serve(prompt(&[(name, 64)])))
        .collect();
    assert_eq!(homes.iter().collect::<HashSet<_>>().len(), 1000);
    for name in (0..3000).step_by(97) {
        assert_eq!(
            rig.serve(prompt(&[(name, 64), (name + 1, 8)])),
            homes[name as usize]
        );
    }
}

#[test]
fn a_conversation_is_found_among_hundreds_that_hold_its_system_prompt() {
    let mut rig = Rig::with_policy("eta", 200);
    let opening = |name| [(0, 640), (name, 640)];
    let sent: Vec<_> = (1..=600)
        .map(|name| rig.send(prompt(&opening(name))))
        .collect();
    sent.iter().for_each(|sent| rig.finish(*sent));
    assert!(
        sent.iter()
            .map(|sent| sent.slot)
            .collect::<HashSet<_>>()
            .len()
            > 190
    );
    // The first of them is stored in one run with the system prompt.
    for (name, first) in (1..).zip(&sent).step_by(7) {
        let [system, question] = opening(name);
        assert_eq!(
            rig.serve(prompt(&[system, question, (0, 8)])),
            first.slot,
            "{name}"
        );
    }
}

#[test]
fn text_is_sized_by_its_models_learned_ratio() {
    let mut rig = Rig::with_policy("eta", 1);
    let readings = Readings {
        pool: "default".into(),
        bytes_per_token: [("m".into(), 2.0)].into(),
        ..Readings::default()
    };
    rig.broadcast(&ToFilterKind::Readings(readings));
    rig.send(request(&format!(
        r#"{{"model": "m", "prompt": "{}"}}"#,
        "x".repeat(1000)
    )));
    assert_eq!(rig.loads()[&0].pinned_tokens, 500);
}

/// Sends a prompt whose first token takes `seconds`, and returns its replica.
fn first_token_after(rig: &mut Rig, tokens: u32, seconds: u64) -> u16 {
    let sent = rig.send(prompt(&[(0, tokens)]));
    rig.wait(seconds);
    rig.workers[sent.worker]
        .in_flight(sent.id)
        .unwrap()
        .first_token(rig.now);
    rig.finish(sent);
    rig.wait(1);
    sent.slot
}

#[test]
fn one_tiny_late_prompt_does_not_set_the_pools_speed() {
    let mut rig = Rig::with_policy("eta", 1);
    first_token_after(&mut rig, 12, 1);
    rig.serve(Request::default());
    let report = rig.workers[0].take_report(rig.now);
    assert!(report.pools["default"].pages[0].replicas[0].prefill_rate > 500.0);
}

#[test]
fn a_replica_that_stalled_once_gets_another_chance() {
    let mut rig = Rig::with_policy("eta", 2);
    let quick = first_token_after(&mut rig, 10_000, 1);
    rig.publish(|members| members[usize::from(quick)].reachable = false);
    let stalled = first_token_after(&mut rig, 10_000, 30);
    rig.publish(|members| members[usize::from(quick)].reachable = true);
    let used = |rig: &mut Rig, first: u32| {
        (first..first + 4).any(|name| rig.serve(prompt(&[(name, 640)])) == stalled)
    };
    assert!(!used(&mut rig, 10));
    rig.wait(400);
    assert!(used(&mut rig, 20));
}
