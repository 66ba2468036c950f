//! Whose quota a request is charged to, and for how much.

use serde_json::{Value, json};
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{GateReason, PickRequest, Reservation, Task};
use warmpath_core::{CLIENT_ADDRESS, End, RESERVATION_HEADER, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::proxy::{CLASS, Hints, Proxy, with_classes, worker_of};
use crate::rig::RigExt;

const TOKEN: &str = "00112233445566778899aabbccddeeff";

fn quota() -> Value {
    gate("token-quota", json!({"limit": 5000}))
}

fn under_a_quota(trust_hints: bool) -> Proxy {
    Proxy::new(json!({"gate": quota(), "trust_hints": trust_hints}), 1)
}

/// The tenant in each of a new request's charges.
fn tenants(proxy: &mut Proxy, hints: Hints<'_>) -> Vec<String> {
    let id = proxy.send(8, hints);
    let asked = proxy
        .gate_reports()
        .quota_requests
        .iter()
        .filter(|asked| asked.request == id);
    let charges = asked.flat_map(|asked| &asked.charges);
    charges.map(|charge| charge.tenant.clone()).collect()
}

fn output(tokens: u32) -> Usage {
    Usage {
        output_tokens: Some(tokens),
        ..Usage::default()
    }
}

#[test]
fn requests_that_name_no_tenant_share_one_quota() {
    let mut proxy = under_a_quota(true);
    assert_eq!(tenants(&mut proxy, &[("userid", "alice")]), ["alice"]);
    for hints in [&[][..], &[("usrid", "alice")], &[("userid", "")]] {
        assert_eq!(tenants(&mut proxy, hints), [""]);
    }
}

#[test]
fn without_trust_a_tenant_is_the_part_of_its_address_that_it_cannot_pick() {
    let mut proxy = under_a_quota(false);
    for (address, tenant) in [
        ("10.0.0.7:40000", "10.0.0.7"),
        ("10.0.0.7:40001", "10.0.0.7"),
        ("[::ffff:10.0.0.7]:40000", "10.0.0.7"),
        ("[2001:db8:0:5:a:b:c:d]:40000", "2001:db8:0:5::"),
        // Envoy has this from a header.
        ("10.0.0.8:0", ""),
        ("/run/envoy.sock", ""),
    ] {
        let hints = [(CLIENT_ADDRESS, address), ("userid", "alice")];
        assert_eq!(tenants(&mut proxy, &hints), [tenant]);
    }
}

#[test]
fn invented_names_earn_no_more_shares() {
    let mut proxy = Proxy::full(json!({}));
    for name in 0..6 {
        let (address, name) = (format!("10.0.0.1:4000{name}"), name.to_string());
        let names = ["x-llm-d-inference-fairness-id", "authorization"].map(|key| (key, &*name));
        proxy.send(100, &[(CLIENT_ADDRESS, &address), names[0], names[1]]);
    }
    let modest = proxy.send(100, &[(CLIENT_ADDRESS, "10.0.0.2:40000")]);
    proxy.drain();
    assert!(proxy.started[..3].contains(&modest), "{:?}", proxy.started);
}

#[test]
fn a_request_that_names_no_class_escapes_no_classs_quota() {
    let batch = json!({"name": "batch", "quantum": 1, "gate": quota()});
    let mut settings = with_classes(json!([{"name": "live", "quantum": 1}, batch]));
    let quotas =
        |settings: &Value, hints| tenants(&mut Proxy::new(settings.clone(), 1), hints).len();
    let (misspelt, default): (Hints<'_>, Hints<'_>) = (&[(CLASS, "Batch")], &[(CLASS, "any")]);
    assert_eq!(
        [&[], misspelt, default].map(|hints| quotas(&settings, hints)),
        [1, 1, 0]
    );

    settings["trust_hints"] = false.into();
    assert_eq!(quotas(&settings, default), 1);
    settings["policy_classes"][0]["gate"] = quota();
    assert_eq!(
        quotas(&settings, &[]),
        1,
        "the default class's own is enough"
    );
}

#[test]
fn an_assumed_output_makes_no_request_too_large() {
    let mut proxy = Proxy::new(
        json!({"gate": gate("token-quota", json!({"limit": 500}))}),
        1,
    );
    proxy.send(8, &[]);
    assert_eq!(proxy.gate_reports().quota_requests[0].charges[0].cost, 500);
}

#[test]
fn a_failed_reply_is_charged_only_if_it_delivered_something() {
    let mut proxy = under_a_quota(true);
    for tokens in [0, 900] {
        let id = proxy.send(8, &[]);
        proxy.answer_quota(id, None, false);
        proxy.rig.workers[worker_of(id)]
            .in_flight(id)
            .unwrap()
            .record_usage(output(tokens));
        proxy.end(id, End::Failed);
    }
    let charged = proxy
        .gate_reports()
        .settlements
        .iter()
        .map(|settled| settled.tokens);
    assert_eq!(Vec::from_iter(charged), [Some(0), Some(908)]);
}

#[test]
fn a_new_shim_hears_how_far_a_long_reply_was_charged() {
    let mut proxy = under_a_quota(true);
    let id = proxy.send(8, &[]);
    proxy.answer_quota(id, None, false);
    proxy.rig.workers[worker_of(id)]
        .in_flight(id)
        .unwrap()
        .report_progress(output(3000));
    proxy.stop_shim();
    proxy.start_shim();
    assert_eq!(proxy.gate_reports().quota_requests[0].used, 3008);
}

/// A proxy with a reservation, and the request that spends it.
fn spending() -> (Proxy, RequestId) {
    let mut proxy = under_a_quota(true);
    let command = proxy.command(Task::Pick(PickRequest {
        reservation: Some(Reservation {
            token: TOKEN.into(),
            lifetime_millis: 30_000,
        }),
        ..PickRequest::default()
    }));
    proxy.answer_quota(command, None, false);
    let id = proxy.send(4000, &[(RESERVATION_HEADER, TOKEN)]);
    let asked = &proxy.gate_reports().quota_requests[1];
    assert_eq!(asked.reservation.unwrap().request, command);
    assert_eq!((asked.charges[0].cost, proxy.waiters()), (5000, vec![id]));
    assert_eq!(
        proxy.gate_reports().settlements,
        [],
        "the room is still kept"
    );
    (proxy, id)
}

#[test]
fn a_reserved_request_claims_its_own_quota_and_leaves_nothing_behind() {
    let ends: [fn(&mut Proxy, RequestId); 4] = [
        |proxy, id| {
            proxy.answer_quota(id, None, false);
            proxy.finish(id);
        },
        |proxy, id| {
            proxy.answer_quota(id, Some(GateReason::QuotaExhausted), false);
            assert_eq!(proxy.code(id), "quota_exhausted");
        },
        Proxy::cancel,
        |proxy, id| {
            proxy.stop_shim();
            proxy.wait_millis(100);
            assert_eq!(proxy.code(id), "gate_error");
            proxy.start_shim();
        },
    ];
    for (case, end) in ends.into_iter().enumerate() {
        let (mut proxy, id) = spending();
        end(&mut proxy, id);
        proxy.wait_millis(100);
        assert_eq!(proxy.rig.requests_in_flight(), 0);
        let started = proxy
            .gate_reports()
            .settlements
            .iter()
            .filter(|settled| settled.has_started);
        assert_eq!(started.count(), usize::from(case == 0));
    }
}

#[test]
fn a_slot_in_the_shim_is_held_for_as_long_as_its_request_runs() {
    let params = json!({"mode": "concurrency", "limit": 1, "window": "3s"});
    let mut proxy = Proxy::new(json!({"gate": gate("sql-quota", params)}), 1);
    proxy.rig.tap.passes_gates = true;
    let long = proxy.send(8, &[]);
    for _ in 0..20 {
        proxy.wait_millis(500);
        let refused = proxy.send(8, &[]);
        assert_eq!(proxy.code(refused), "quota_exhausted");
    }
    proxy.finish(long);
    let next = proxy.send(8, &[]);
    assert!(proxy.running.contains_key(&next));
}
