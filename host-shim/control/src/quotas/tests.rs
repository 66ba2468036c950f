use serde_json::{Value, json};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{QuotaCharge, Settlement};

use super::*;

/// The first failure's reason, and whether the request waits.
type Answer = (Option<GateReason>, bool);

const GRANTED: Answer = (None, false);
const OVER: Answer = (Some(GateReason::QuotaExhausted), false);
const WAITING: Answer = (Some(GateReason::QuotaExhausted), true);

/// One filter's requests, numbered from 1.
struct Rig {
    pool: Arc<PoolConfig>,
    quotas: Quotas,
    now: Time,
    requests: u64,
    answers: BTreeMap<u64, Answer>,
}

impl Rig {
    fn new(quotas: &[Value]) -> Self {
        let gates = quotas
            .iter()
            .map(|params| json!({"gate_type": "token-quota", "gate_params": params}));
        Self::with(
            json!({"gate_type": "composite", "gate_params": {"gates": Vec::from_iter(gates)}}),
        )
    }

    /// A limit of one request at a time, in Redis.
    fn with_a_lease() -> Self {
        let params = json!({"address": "r:1", "mode": "concurrency", "limit": 1, "window": "3s", "gating_mode": "blocking"});
        Self::with(json!({"gate_type": "redis-quota", "gate_params": params}))
    }

    fn with(gate: Value) -> Self {
        let document = json!({"replicas": ["http://r"], "gate": gate});
        Self {
            pool: Config::from_document(&document)
                .unwrap()
                .pools
                .remove(0)
                .into(),
            quotas: Quotas::default(),
            now: Time::default(),
            requests: 0,
            answers: BTreeMap::new(),
        }
    }

    /// `tenants` has a name for each quota.
    fn send(&mut self, tenants: &[&str], cost: u64, waits: bool) {
        self.requests += 1;
        let charges = self.pool.admission.gates.checks().iter().zip(tenants);
        let charges = charges.map(|(check, tenant)| QuotaCharge {
            check: check.id,
            tenant: (*tenant).into(),
            cost,
            waits,
        });
        let request = QuotaRequest {
            request: self.requests,
            charges: charges.collect(),
            ..QuotaRequest::default()
        };
        self.report(GateReport {
            quota_requests: vec![request],
            ..GateReport::default()
        });
    }

    fn request(&mut self, tenants: &[&str], cost: u64, waits: bool) -> Answer {
        self.send(tenants, cost, waits);
        self.answers[&self.requests]
    }

    fn settle(&mut self, request: u64, has_started: bool, tokens: Option<u64>) {
        let settlements = vec![Settlement {
            request,
            has_started,
            tokens,
        }];
        self.report(GateReport {
            settlements,
            ..GateReport::default()
        });
    }

    fn report(&mut self, report: GateReport) {
        self.quotas
            .report(1, 0, &self.pool, &report, false, self.now);
        self.wait(0);
    }

    fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
        self.quotas.poll(self.now);
        for (_, response) in self.quotas.responses.drain(..) {
            let reason = response.failures.first().map(QuotaFailure::reason);
            self.answers
                .insert(response.request, (reason, response.is_waiting));
        }
    }

    /// Answers the only call to Redis, and returns its action.
    fn answer_call(&mut self, result: CallResult) -> String {
        let [call] = <[Call; 1]>::try_from(std::mem::take(&mut self.quotas.calls)).unwrap();
        self.quotas.call_ended(call.id, result, self.now);
        self.wait(0);
        format!("{:?}", call.operations[0].1)
    }

    fn is_idle(&self) -> bool {
        let Quotas {
            requests,
            unsettled,
            lines,
            timers,
            open_calls,
            ..
        } = &self.quotas;
        requests.len() + unsettled.len() + lines.len() + timers.len() + open_calls.len() == 0
    }
}

#[test]
fn example_16_a_window_slides() {
    for mode in ["blocking", "classifying"] {
        let mut rig = Rig::new(&[json!({"limit": 2, "window": "10s", "gating_mode": mode})]);
        for (millis, expected) in [
            (0, GRANTED),
            (1000, GRANTED),
            (2000, OVER),
            (10_500, GRANTED),
            (10_600, OVER),
        ] {
            rig.now = Time::after_origin(Duration::from_millis(millis));
            assert_eq!(rig.request(&["a"], 1, false), expected);
        }
    }
}

#[test]
fn a_refund_goes_to_the_tenants_waiters_in_order_and_no_other_waits() {
    let mut rig = Rig::new(&[json!({"limit": 100})]);
    assert_eq!(rig.request(&["a"], 90, true), GRANTED);
    for cost in [50, 5, 40, 5] {
        assert_eq!(rig.request(&["a"], cost, true), WAITING);
    }
    assert_eq!(rig.request(&["b"], 100, true), GRANTED);
    assert_eq!(
        rig.request(&["c"], 101, true),
        (Some(GateReason::TooLarge), false)
    );
    rig.settle(1, true, Some(20));
    assert_eq!(
        [rig.answers[&2], rig.answers[&3], rig.answers[&5]],
        [GRANTED, GRANTED, WAITING]
    );
    rig.settle(4, false, None);
    assert_eq!(rig.answers[&5], GRANTED);
}

#[test]
fn what_a_refused_or_unstarted_request_took_is_given_back() {
    let mut rig = Rig::new(&[
        json!({"limit": 10}),
        json!({"limit": 10, "attribute": "team"}),
    ]);
    assert_eq!(rig.request(&["a", "x"], 10, false), GRANTED);
    assert_eq!(rig.request(&["b", "x"], 10, false), OVER);
    assert_eq!(rig.request(&["b", "y"], 10, false), GRANTED);
    rig.settle(1, false, None);
    rig.settle(3, true, None);
    assert_eq!(rig.request(&["a", "x"], 10, false), GRANTED);
    assert_eq!(rig.request(&["b", "z"], 1, false), OVER);
}

#[test]
fn a_reply_that_outlasts_the_window_is_still_charged() {
    let mut rig = Rig::new(&[json!({"limit": 1000, "window": "10s"})]);
    assert_eq!(rig.request(&["a"], 100, false), GRANTED);
    rig.wait(30_000);
    rig.settle(1, true, Some(700));
    assert_eq!(rig.request(&["a"], 401, false), OVER);
    assert_eq!(rig.request(&["a"], 400, false), GRANTED);
}

#[test]
fn what_was_charged_on_the_way_is_corrected_at_the_end() {
    for used in [50, 400, 2000] {
        let mut rig = Rig::new(&[json!({"limit": 5000})]);
        rig.request(&["a"], 100, false);
        rig.report(GateReport {
            progress: [(1, 1200)].into(),
            ..GateReport::default()
        });
        assert_eq!(rig.request(&["a"], 4000, false), OVER);
        rig.settle(1, true, Some(used));
        assert_eq!(rig.request(&["a"], 5001 - used, false), OVER);
        assert_eq!(rig.request(&["a"], 5000 - used, false), GRANTED);
    }
}

#[test]
fn an_overdraft_is_paid_off_over_the_following_windows() {
    let mut rig = Rig::new(&[json!({"limit": 10_000, "window": "10s"})]);
    rig.request(&["a"], 1024, false);
    rig.settle(1, true, Some(36_000));
    rig.wait(35_000);
    assert_eq!(rig.request(&["a"], 1, false), OVER);
    rig.wait(2_000);
    assert_eq!(rig.request(&["a"], 10_000, false), GRANTED);
}

#[test]
fn a_waiter_starts_when_the_window_has_room() {
    let mut rig = Rig::new(&[json!({"limit": 10, "window": "500ms"})]);
    assert_eq!(rig.request(&["a"], 10, true), GRANTED);
    assert_eq!(rig.request(&["a"], 10, true), WAITING);
    assert_eq!(
        rig.quotas.next_deadline(),
        Some(rig.now + Duration::from_millis(500))
    );
    rig.wait(500);
    assert_eq!(rig.answers[&2], GRANTED);
}

#[test]
fn only_the_head_of_a_line_calls_redis_and_a_settlement_wakes_it() {
    let mut rig = Rig::with_a_lease();
    (0..3).for_each(|_| rig.send(&["a"], 1, true));
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Take");
    assert_eq!(
        rig.answer_call(Ok(Counted {
            wait: Some(Duration::from_secs(3)),
            ..Counted::default()
        })),
        "Take"
    );
    assert_eq!(
        Vec::from_iter(rig.answers.values().copied()),
        [GRANTED, WAITING, WAITING]
    );

    rig.settle(1, true, None);
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Settle(0)");
    rig.settle(3, false, None);
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Take");
    assert_eq!(rig.answers[&2], GRANTED);

    rig.quotas.disconnect(1);
    rig.wait(0);
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Settle(0)");
    assert!(rig.is_idle());
}

#[test]
fn a_lease_is_renewed_in_time_although_the_clock_steps_back() {
    let mut rig = Rig::with_a_lease();
    rig.wait(3_600_000);
    rig.send(&["a"], 1, true);
    rig.answer_call(Ok(Counted::default()));
    rig.now = Time::default();
    rig.wait(0);
    assert_eq!(
        rig.quotas.next_deadline(),
        Some(rig.now + Duration::from_secs(1))
    );
    rig.wait(1000);
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Renew");
}

#[test]
fn an_entry_whose_call_got_no_answer_is_cancelled() {
    let mut rig = Rig::with_a_lease();
    rig.send(&["a"], 1, false);
    let error = CallError {
        cause: "timed out".into(),
        is_unanswered: true,
    };
    rig.answer_call(Err(error));
    assert_eq!(rig.answers[&1], (Some(GateReason::Error), false));
    assert_eq!(rig.answer_call(Ok(Counted::default())), "Cancel");
    rig.settle(1, true, None);
    assert!(rig.is_idle());
}
