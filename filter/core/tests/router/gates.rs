//! Requests at gates. Numbers are those of llm-d's worked examples.

mod leased_rate;
mod quotas;
mod usage;

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_control::Script;
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{
    Allowance, GateReason, GateReport, QuotaFailure, QuotaResponse, Settlement, ToFilterKind,
};
use warmpath_core::{End, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::proxy::{CLASS, Proxy, with_classes, worker_of};
use crate::rig::{prompt, seeded};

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

fn behind(gate: Value) -> Proxy {
    Proxy::new(
        json!({"gate": gate, "trust_hints": true, "late_binding": false}),
        1,
    )
}

/// A class without a gate, and a deferrable one with it.
fn batch_behind(gate: Value) -> Proxy {
    let batch = json!({"name": "batch", "quantum": 1, "deferrable": true, "gate": gate});
    Proxy::new(
        with_classes(json!([{"name": "live", "quantum": 1}, batch])),
        1,
    )
}

impl Proxy {
    /// Gives every meter a new reading, which admits `count` requests.
    fn allow(&mut self, epoch: u64, count: u64) {
        let checks = self.rig.config.pools[0].admission.gates.checks().iter();
        let meters = checks.filter(|check| check.meter().is_some());
        let allowances = meters.map(|check| (check.id, Allowance { epoch, count }));
        self.script(Script::Allowances(allowances.collect()));
    }

    fn gate_reports(&self) -> &GateReport {
        &self.reported().gates
    }

    /// Answers a quota request. With a `reason`, the request fails its first quota.
    fn answer_quota(&mut self, id: RequestId, reason: Option<GateReason>, is_waiting: bool) {
        let asked = self
            .gate_reports()
            .quota_requests
            .iter()
            .find(|asked| asked.request == id);
        let failure = |reason: GateReason| QuotaFailure {
            check: asked.unwrap().charges[0].check,
            reason: reason.into(),
            room_in_millis: Some(6200),
        };
        let response = QuotaResponse {
            pool: "default".into(),
            request: id,
            failures: reason.map(failure).into_iter().collect(),
            is_waiting,
            rate_limits: None,
        };
        self.rig.workers[worker_of(id)]
            .receive(ToFilterKind::QuotaResponse(response), self.rig.now);
        self.settle();
    }

    /// Sends `count` requests, and returns how many of them run.
    fn burst(&mut self, count: usize) -> usize {
        let ids = Vec::from_iter((0..count).map(|_| self.send(8, &[])));
        ids.iter()
            .filter(|id| self.running.contains_key(id))
            .count()
    }

    /// How many more requests the scheduler would let through a check.
    fn room(&self, check: usize) -> Option<u64> {
        let check = &self.rig.config.pools[0].admission.gates.checks()[check];
        self.pool().scheduler().room(check)
    }
}

#[test]
fn example_14_a_local_limit_holds_over_all_workers() {
    let mut proxy = behind(at_most(2, "classifying"));
    assert_eq!((proxy.burst(3), proxy.room(0)), (2, Some(0)));
    assert_eq!(
        (proxy.refused[&3].status(), proxy.code(3)),
        (429, "gate_closed")
    );
    assert_eq!(proxy.body(3)["details"]["gate"], "local-max-concurrency");
    assert_eq!(proxy.header(3, "retry-after"), "1");
    proxy.finish(1);
    assert_eq!((proxy.room(0), proxy.burst(2)), (Some(1), 1));
}

#[test]
fn example_15_a_chain_that_refuses_takes_nothing() {
    let mut proxy = behind(all_of(&[at_most(4, ""), metered(0.0)]));
    proxy.allow(1, 0);
    assert_eq!((proxy.burst(9), proxy.room(0)), (0, Some(4)));
    assert_eq!(proxy.header(1, "x-warmpath-gate"), "redis");
}

#[test]
fn an_open_budget_needs_no_message_to_the_shim() {
    let mut proxy = behind(waiting(metered(0.0)));
    proxy.allow(1, 5);
    proxy.auto_settle = false;
    assert_eq!(proxy.burst(8), 5);
}

#[test]
fn a_stale_reading_admits_only_its_allowance() {
    let mut proxy = behind(metered(0.0));
    proxy.allow(1, 3);
    assert_eq!(proxy.burst(50), 3);
    proxy.finish(1);
    assert_eq!(proxy.burst(50), 1);
    proxy.allow(2, 2);
    assert_eq!(proxy.burst(50), 2);
    // The new reading already counts this request, so its end makes no room before the next reading.
    proxy.finish(2);
    assert_eq!(proxy.burst(50), 0);
}

#[test]
fn waiters_keep_their_places_until_the_gate_opens() {
    let mut proxy = behind(waiting(metered(0.0)));
    proxy.allow(1, 0);
    proxy.burst(5);
    proxy.allow(2, 2);
    assert_eq!(proxy.waiters(), [3, 4, 5]);
    proxy.auto_settle = false;
    proxy.finish(1);
    assert_eq!(proxy.burst(1), 0, "the new request overtook a waiter");
    proxy.auto_settle = true;
    proxy.settle();
    assert_eq!(proxy.waiters(), [4, 5, 6]);
    proxy.wait_millis(60_000);
    assert_eq!(proxy.code(4), "queue_timeout");
    assert_eq!(proxy.header(4, "x-warmpath-gate"), "redis");
    let counted: u64 = proxy
        .gate_reports()
        .decisions
        .iter()
        .map(|decided| decided.count)
        .sum();
    assert_eq!(counted, 5, "each counts once, and the last only gave way");
}

#[test]
fn a_closed_class_holds_up_no_other_and_its_tenants_take_turns() {
    let mut proxy = batch_behind(at_most(1, ""));
    let tenant = |name| [BATCH, ("x-llm-d-inference-fairness-id", name)];
    for name in ["a", "a", "a", "a", "b"] {
        proxy.send(8, &tenant(name));
    }
    assert_eq!(proxy.burst(1), 1);
    proxy.drain();
    assert_eq!(proxy.started, [1, 6, 2, 5, 3, 4]);
    proxy.assert_idle();
}

#[test]
fn a_request_that_comes_back_does_not_pass_twice() {
    let mut proxy = behind(at_most(1, ""));
    proxy.burst(1);
    let (mut again, forward) = proxy.running[&1].clone();
    let holder = forward.attempt.holder;
    forward.attempt.resume(&mut again);
    let again = proxy.route(again, &[]);
    proxy.rig.workers[worker_of(1)].cancel_booking(holder, proxy.rig.now);
    assert!(proxy.running.contains_key(&again));
    assert_eq!(proxy.burst(1), 0);
    proxy.drain();
    assert_eq!(proxy.burst(2), 1);
}

#[test]
fn example_18_tiers_at_a_saturated_gate() {
    let tiers = json!({"saturation_gate": "wait-on-refuse", "saturation_gate_params": {"gate": metered(0.0)}});
    let mut proxy = batch_behind(all_of(&[
        quota("classifying"),
        gate("tier-priority-admission", tiers.clone()),
    ]));
    proxy.allow(1, 0);
    let mut send = |tier, miss| {
        let id = proxy.send(8, &[BATCH, ALICE, ("tier", tier)]);
        proxy.answer_quota(id, miss, false);
        id
    };
    let deferred = send("batch", Some(GateReason::QuotaExhausted));
    let dropped = send("interactive", Some(GateReason::QuotaExhausted));
    let reserved = send("batch", None);
    assert_eq!(proxy.code(dropped), "gate_dropped");
    assert_eq!(proxy.header(dropped, "x-should-retry"), "false");
    proxy.allow(2, 1);
    proxy.drain();
    assert_eq!(proxy.started, [reserved, deferred]);

    let mut proxy = behind(gate("tier-priority-admission", tiers));
    let unclassified = proxy.send(8, &[("tier", "interactive")]);
    assert_eq!(proxy.code(unclassified), "gate_closed");
}

#[test]
fn a_token_quota_reserves_the_maximum_and_settles_what_was_used() {
    let mut proxy = behind(quota("blocking"));
    let mut limited = prompt(&[(1, 40)]);
    limited.max_tokens = Some(7);
    let ids = [proxy.route(limited, &[ALICE]), proxy.send(40, &[ALICE])];
    let costs = proxy
        .gate_reports()
        .quota_requests
        .iter()
        .map(|asked| asked.charges[0].cost);
    assert_eq!(Vec::from_iter(costs), [47, 140]);
    ids.into_iter()
        .for_each(|id| proxy.answer_quota(id, None, false));

    assert!(proxy.rig.workers[1].in_flight(1).unwrap().counts_tokens());
    proxy.rig.workers[1]
        .in_flight(1)
        .unwrap()
        .record_usage(Usage::read(
            br#""usage":{"prompt_tokens":38,"completion_tokens":2}}"#,
        ));
    proxy.finish(1);
    proxy.end(2, End::Declined);
    let settled = |request, tokens| Settlement {
        request,
        has_started: true,
        tokens,
    };
    assert_eq!(
        proxy.gate_reports().settlements,
        [settled(1, Some(40)), settled(2, Some(0))]
    );
}

#[test]
fn quota_is_given_back_when_a_later_gate_refuses() {
    let mut proxy = behind(all_of(&[quota("blocking"), metered(0.0)]));
    let id = proxy.send(8, &[ALICE]);
    proxy.answer_quota(id, None, false);
    assert_eq!(proxy.code(id), "gate_closed");
    assert!(!proxy.gate_reports().settlements[0].has_started);
}

#[test]
fn a_refusal_for_quota_says_when_to_come_back() {
    let mut proxy = Proxy::new(
        json!({"gate": quota("blocking"), "max_queued_requests": 0, "refusal_status": 503}),
        1,
    );
    let ids = [(); 3].map(|()| proxy.send(8, &[ALICE]));
    assert_eq!(
        proxy.gate_reports().quota_requests[0].charges[0].tenant,
        "",
        "the header is not trusted"
    );
    proxy.answer_quota(ids[0], None, false);
    proxy.answer_quota(ids[1], Some(GateReason::QuotaExhausted), false);
    proxy.answer_quota(ids[2], Some(GateReason::TooLarge), false);
    assert_eq!(
        (proxy.refused[&2].status(), proxy.header(2, "retry-after")),
        (503, "7".into())
    );
    assert_eq!(
        (proxy.refused[&3].status(), proxy.code(3)),
        (429, "quota_too_small")
    );
}

#[test]
fn tenants_over_quota_leave_half_of_the_queue() {
    let settings =
        json!({"gate": waiting(quota("blocking")), "trust_hints": true, "max_queued_requests": 4});
    let mut proxy = Proxy::new(settings, 1);
    for _ in 0..3 {
        proxy.send(8, &[ALICE]);
    }
    let waits = proxy
        .gate_reports()
        .quota_requests
        .iter()
        .map(|asked| asked.charges[0].waits);
    assert_eq!(Vec::from_iter(waits), [true, true, false]);
    proxy.answer_quota(1, Some(GateReason::QuotaExhausted), true);
    let other = proxy.send(8, &[("userid", "bob")]);
    proxy.answer_quota(other, None, false);
    assert_eq!(proxy.started, [other]);
}

#[test]
fn without_a_shim_each_gate_applies_its_outage_rule() {
    let mut proxy = behind(metered(0.5));
    proxy.allow(1, 100);
    proxy.stop_shim();
    proxy.wait_millis(6000);
    assert_eq!(proxy.burst(9), 2);

    for (fallback, code) in [(0, Some("gate_error")), (1, None)] {
        let mut proxy = behind(gate(
            "token-quota",
            json!({"limit": 1, "fallback": fallback}),
        ));
        let asked = proxy.send(8, &[ALICE]);
        proxy.stop_shim();
        proxy.wait_millis(100);
        assert_eq!(
            proxy.refused.get(&asked).map(|refusal| refusal.code()),
            code
        );
        assert_eq!(proxy.running.contains_key(&asked), code.is_none());
    }

    let mut proxy = batch_behind(at_most(1, ""));
    proxy.stop_shim();
    let ids = [&[BATCH][..], &[BATCH], &[]].map(|hints| proxy.send(8, hints));
    proxy.wait_millis(100);
    assert_eq!(proxy.waiters(), [ids[1]]);
    proxy.finish(ids[0]);
    proxy.wait_millis(100);
    assert_eq!(proxy.waiters(), [0; 0]);
}

#[test]
fn a_new_shim_is_told_of_every_quota_request_and_debit() {
    let mut proxy = behind(all_of(&[waiting(quota("blocking")), at_most(3, "")]));
    let ids = [(); 2].map(|()| proxy.send(8, &[ALICE]));
    proxy.answer_quota(ids[0], None, false);
    proxy.stop_shim();
    proxy.wait_millis(100);
    proxy.start_shim();
    let asked = proxy
        .gate_reports()
        .quota_requests
        .iter()
        .map(|asked| (asked.request, asked.is_held));
    assert_eq!(Vec::from_iter(asked), [(2, false), (1, true)]);
    assert_eq!(proxy.room(1), Some(2));
    proxy.answer_quota(ids[1], None, false);
    assert_eq!(proxy.started, ids);
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn however_messages_interleave_a_limit_holds_and_no_waiter_is_stranded(
        steps in prop::collection::vec((0..7_u8, 0..8_usize), 1..120),
    ) {
        let settings = json!({"gate": at_most(3, "blocking"), "max_ongoing_requests": 1});
        let mut proxy = Proxy::new(settings, 2);
        proxy.auto_settle = false;
        for (step, pick) in steps {
            let (running, waiter) = (proxy.running.keys().nth(pick % 2).copied(), proxy.waiters().get(pick).copied());
            match step {
                0 | 1 => drop(proxy.send(8, &[])),
                2 => running.into_iter().for_each(|id| proxy.finish(id)),
                3 => waiter.into_iter().for_each(|id| proxy.cancel(id)),
                4 => proxy.deliver_up(pick % 2),
                5 => proxy.deliver_down(pick % 2),
                _ => proxy.publish(|members| members[0].max_ongoing_requests = Some(1 + pick as u32)),
            }
            prop_assert!(proxy.running.len() <= 3);
        }
        proxy.auto_settle = true;
        for _ in 0..120 {
            proxy.wait_millis(20);
            proxy.drain();
        }
        prop_assert_eq!((proxy.refused.len(), proxy.room(0)), (0, Some(3)));
        proxy.assert_idle();
    }
}
