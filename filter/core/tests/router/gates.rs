//! Requests at gates. Numbers are those of llm-d's worked examples.

mod quotas;
mod usage;

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{
    Allowance, GateReason, GateReport, QuotaFailure, QuotaResponse, Settlement, ToFilterKind,
};
use warmpath_core::{End, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::rig::{prompt, seeded};
use crate::site::{CLASS, Site, with_classes, worker_of};

const ALICE: (&str, &str) = ("userid", "alice");
const BATCH: (&str, &str) = (CLASS, "batch");

fn at_most(limit: u64, mode: &str) -> Value {
    gate(
        "local-max-concurrency",
        json!({"limit": limit, "gating_mode": mode}),
    )
}

/// A meter whose fallback admits `fallback` times four requests for each replica.
fn metered(fallback: f64) -> Value {
    gate(
        "redis",
        json!({"address": "r:1", "fallback": fallback, "max_concurrency": 4}),
    )
}

fn quota(mode: &str) -> Value {
    gate(
        "token-quota",
        json!({"limit": 1000, "gating_mode": mode, "default_max_tokens": 100}),
    )
}

fn all_of(gates: &[Value]) -> Value {
    gate("composite", json!({"gates": gates}))
}

fn waiting(inner: Value) -> Value {
    gate("wait-on-refuse", json!({"gate": inner}))
}

fn behind(gate: Value) -> Site {
    Site::new(
        json!({"gate": gate, "trust_hints": true, "late_binding": false}),
        1,
    )
}

/// A class without a gate, and a deferrable one with it.
fn batch_behind(gate: Value) -> Site {
    let batch = json!({"name": "batch", "quantum": 1, "deferrable": true, "gate": gate});
    Site::new(
        with_classes(json!([{"name": "live", "quantum": 1}, batch])),
        1,
    )
}

impl Site {
    /// Every meter has a new reading.
    fn allow(&mut self, epoch: u64, count: u64) {
        let checks = self.rig.config.pools[0].admission.gates.checks().iter();
        let meters = checks.filter(|check| check.meter().is_some());
        let allowances = meters.map(|check| (check.id, Allowance { epoch, count }));
        self.shim
            .as_mut()
            .unwrap()
            .allow(allowances.collect(), self.rig.now);
        self.settle();
    }

    fn news(&self) -> &GateReport {
        &self.shim.as_ref().unwrap().gates
    }

    /// Answers a claim, whose first quota is missed for `reason`.
    fn clear(&mut self, id: RequestId, reason: Option<GateReason>, is_waiting: bool) {
        let claim = self
            .news()
            .quota_requests
            .iter()
            .find(|claim| claim.request == id);
        let miss = |reason: GateReason| QuotaFailure {
            check: claim.unwrap().charges[0].check,
            reason: reason.into(),
            room_in_millis: Some(6200),
        };
        let clearance = QuotaResponse {
            pool: "default".into(),
            request: id,
            failures: reason.map(miss).into_iter().collect(),
            is_waiting,
        };
        self.rig.workers[worker_of(id)]
            .receive(ToFilterKind::QuotaResponse(clearance), self.rig.now);
        self.settle();
    }

    fn burst(&mut self, count: usize) -> usize {
        let ids = Vec::from_iter((0..count).map(|_| self.send(8, &[])));
        ids.iter()
            .filter(|id| self.running.contains_key(id))
            .count()
    }

    fn room(&self, check: usize) -> Option<u64> {
        let check = &self.rig.config.pools[0].admission.gates.checks()[check];
        self.shim.as_ref().unwrap().scheduler.room(check)
    }
}

#[test]
fn example_14_a_local_limit_holds_over_all_workers() {
    let mut site = behind(at_most(2, "classifying"));
    assert_eq!((site.burst(3), site.room(0)), (2, Some(0)));
    assert_eq!(
        (site.refused[&3].status(), site.code(3)),
        (429, "gate_closed")
    );
    assert_eq!(site.body(3)["details"]["gate"], "local-max-concurrency");
    assert_eq!(site.header(3, "retry-after"), "1");
    site.finish(1);
    assert_eq!((site.room(0), site.burst(2)), (Some(1), 1));
}

#[test]
fn example_15_a_chain_that_refuses_takes_nothing() {
    let mut site = behind(all_of(&[at_most(4, ""), metered(0.0)]));
    site.allow(1, 0);
    assert_eq!((site.burst(9), site.room(0)), (0, Some(4)));
    assert_eq!(site.header(1, "x-warmpath-gate"), "redis");
}

#[test]
fn an_open_budget_needs_no_word_with_the_shim() {
    let mut site = behind(waiting(metered(0.0)));
    site.allow(1, 5);
    site.settles = false;
    assert_eq!(site.burst(8), 5);
}

#[test]
fn a_stale_reading_admits_only_its_allowance() {
    let mut site = behind(metered(0.0));
    site.allow(1, 3);
    assert_eq!(site.burst(50), 3);
    site.finish(1);
    assert_eq!(site.burst(50), 1);
    site.allow(2, 2);
    assert_eq!(site.burst(50), 2);
    // The new reading has seen this one, so its end makes no room until the next.
    site.finish(2);
    assert_eq!(site.burst(50), 0);
}

#[test]
fn waiters_keep_their_places_until_the_gate_opens() {
    let mut site = behind(waiting(metered(0.0)));
    site.allow(1, 0);
    site.burst(5);
    site.allow(2, 2);
    assert_eq!(site.waiters(), [3, 4, 5]);
    site.settles = false;
    site.finish(1);
    assert_eq!(site.burst(1), 0, "it overtook");
    site.settles = true;
    site.settle();
    assert_eq!(site.waiters(), [4, 5, 6]);
    site.wait_millis(60_000);
    assert_eq!(site.code(4), "queue_timeout");
    assert_eq!(site.header(4, "x-warmpath-gate"), "redis");
    let counted: u64 = site
        .news()
        .decisions
        .iter()
        .map(|decided| decided.count)
        .sum();
    assert_eq!(counted, 5, "each counts once, and the last only gave way");
}

#[test]
fn a_shut_class_holds_up_no_other_and_its_tenants_take_turns() {
    let mut site = batch_behind(at_most(1, ""));
    let tenant = |name| [BATCH, ("x-llm-d-inference-fairness-id", name)];
    for name in ["a", "a", "a", "a", "b"] {
        site.send(8, &tenant(name));
    }
    assert_eq!(site.burst(1), 1);
    site.drain();
    assert_eq!(site.started, [1, 6, 2, 5, 3, 4]);
    site.assert_idle();
}

#[test]
fn a_request_that_comes_back_does_not_pass_twice() {
    let mut site = behind(at_most(1, ""));
    site.burst(1);
    let (mut again, forward) = site.running[&1].clone();
    let holder = forward.attempt.holder;
    forward.attempt.resume(&mut again);
    let again = site.route(again, &[]);
    site.rig.workers[worker_of(1)].cancel_booking(holder, site.rig.now);
    assert!(site.running.contains_key(&again));
    assert_eq!(site.burst(1), 0);
    site.drain();
    assert_eq!(site.burst(2), 1);
}

#[test]
fn example_18_tiers_at_a_saturated_gate() {
    let tiers = json!({"saturation_gate": "wait-on-refuse", "saturation_gate_params": {"gate": metered(0.0)}});
    let mut site = batch_behind(all_of(&[
        quota("classifying"),
        gate("tier-priority-admission", tiers.clone()),
    ]));
    site.allow(1, 0);
    let mut send = |tier, miss| {
        let id = site.send(8, &[BATCH, ALICE, ("tier", tier)]);
        site.clear(id, miss, false);
        id
    };
    let deferred = send("batch", Some(GateReason::QuotaExhausted));
    let dropped = send("interactive", Some(GateReason::QuotaExhausted));
    let reserved = send("batch", None);
    assert_eq!(site.code(dropped), "gate_dropped");
    assert_eq!(site.header(dropped, "x-should-retry"), "false");
    site.allow(2, 1);
    site.drain();
    assert_eq!(site.started, [reserved, deferred]);

    let mut site = behind(gate("tier-priority-admission", tiers));
    let unclassified = site.send(8, &[("tier", "interactive")]);
    assert_eq!(site.code(unclassified), "gate_closed");
}

#[test]
fn a_token_quota_takes_the_most_and_hears_what_was_used() {
    let mut site = behind(quota("blocking"));
    let mut limited = prompt(&[(1, 40)]);
    limited.max_tokens = Some(7);
    let ids = [site.route(limited, &[ALICE]), site.send(40, &[ALICE])];
    let costs = site
        .news()
        .quota_requests
        .iter()
        .map(|claim| claim.charges[0].cost);
    assert_eq!(Vec::from_iter(costs), [47, 140]);
    ids.into_iter().for_each(|id| site.clear(id, None, false));

    assert!(site.rig.workers[1].in_flight(1).unwrap().counts_tokens());
    site.rig.workers[1]
        .in_flight(1)
        .unwrap()
        .record_usage(Usage::read(
            br#""usage":{"prompt_tokens":38,"completion_tokens":2}}"#,
        ));
    site.finish(1);
    site.end(2, End::Declined);
    let settled = |request, tokens| Settlement {
        request,
        has_started: true,
        tokens,
    };
    assert_eq!(
        site.news().settlements,
        [settled(1, Some(40)), settled(2, Some(0))]
    );
}

#[test]
fn quota_is_given_back_when_a_later_gate_refuses() {
    let mut site = behind(all_of(&[quota("blocking"), metered(0.0)]));
    let id = site.send(8, &[ALICE]);
    site.clear(id, None, false);
    assert_eq!(site.code(id), "gate_closed");
    assert!(!site.news().settlements[0].has_started);
}

#[test]
fn a_refusal_for_quota_says_when_to_come_back() {
    let mut site = Site::new(
        json!({"gate": quota("blocking"), "max_queued_requests": 0, "refusal_status": 503}),
        1,
    );
    let ids = [(); 3].map(|()| site.send(8, &[ALICE]));
    assert_eq!(
        site.news().quota_requests[0].charges[0].tenant,
        "",
        "the header is not trusted"
    );
    site.clear(ids[0], None, false);
    site.clear(ids[1], Some(GateReason::QuotaExhausted), false);
    site.clear(ids[2], Some(GateReason::TooLarge), false);
    assert_eq!(
        (site.refused[&2].status(), site.header(2, "retry-after")),
        (503, "7".into())
    );
    assert_eq!(
        (site.refused[&3].status(), site.code(3)),
        (429, "quota_too_small")
    );
}

#[test]
fn tenants_over_quota_leave_half_of_the_queue() {
    let settings =
        json!({"gate": waiting(quota("blocking")), "trust_hints": true, "max_queued_requests": 4});
    let mut site = Site::new(settings, 1);
    for _ in 0..3 {
        site.send(8, &[ALICE]);
    }
    let waits = site
        .news()
        .quota_requests
        .iter()
        .map(|claim| claim.charges[0].waits);
    assert_eq!(Vec::from_iter(waits), [true, true, false]);
    site.clear(1, Some(GateReason::QuotaExhausted), true);
    let other = site.send(8, &[("userid", "bob")]);
    site.clear(other, None, false);
    assert_eq!(site.started, [other]);
}

#[test]
fn without_a_shim_each_gate_applies_its_outage_rule() {
    let mut site = behind(metered(0.5));
    site.allow(1, 100);
    site.stop_shim();
    site.wait_millis(6000);
    assert_eq!(site.burst(9), 2);

    for (fallback, code) in [(0, Some("gate_error")), (1, None)] {
        let mut site = behind(gate(
            "token-quota",
            json!({"limit": 1, "fallback": fallback}),
        ));
        let asked = site.send(8, &[ALICE]);
        site.stop_shim();
        site.wait_millis(100);
        assert_eq!(site.refused.get(&asked).map(|refusal| refusal.code()), code);
        assert_eq!(site.running.contains_key(&asked), code.is_none());
    }

    let mut site = batch_behind(at_most(1, ""));
    site.stop_shim();
    let ids = [&[BATCH][..], &[BATCH], &[]].map(|hints| site.send(8, hints));
    site.wait_millis(100);
    assert_eq!(site.waiters(), [ids[1]]);
    site.finish(ids[0]);
    site.wait_millis(100);
    assert_eq!(site.waiters(), [0; 0]);
}

#[test]
fn a_new_shim_hears_of_every_claim_and_debit() {
    let mut site = behind(all_of(&[waiting(quota("blocking")), at_most(3, "")]));
    let ids = [(); 2].map(|()| site.send(8, &[ALICE]));
    site.clear(ids[0], None, false);
    site.stop_shim();
    site.wait_millis(100);
    site.start_shim();
    let claims = site
        .news()
        .quota_requests
        .iter()
        .map(|claim| (claim.request, claim.is_held));
    assert_eq!(Vec::from_iter(claims), [(2, false), (1, true)]);
    assert_eq!(site.room(1), Some(2));
    site.clear(ids[1], None, false);
    assert_eq!(site.started, ids);
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn however_messages_interleave_a_limit_holds_and_no_waiter_is_stranded(
        steps in prop::collection::vec((0..7_u8, 0..8_usize), 1..120),
    ) {
        let settings = json!({"gate": at_most(3, "blocking"), "max_ongoing_requests": 1});
        let mut site = Site::new(settings, 2);
        site.settles = false;
        for (step, pick) in steps {
            let (running, waiter) = (site.running.keys().nth(pick % 2).copied(), site.waiters().get(pick).copied());
            match step {
                0 | 1 => drop(site.send(8, &[])),
                2 => running.into_iter().for_each(|id| site.finish(id)),
                3 => waiter.into_iter().for_each(|id| site.cancel(id)),
                4 => site.deliver_up(pick % 2),
                5 => site.deliver_down(pick % 2),
                _ => site.publish(|members| members[0].max_ongoing_requests = Some(1 + pick as u32)),
            }
            prop_assert!(site.running.len() <= 3);
        }
        site.settles = true;
        for _ in 0..120 {
            site.wait_millis(20);
            site.drain();
        }
        prop_assert_eq!((site.refused.len(), site.room(0)), (0, Some(3)));
        site.assert_idle();
    }
}
