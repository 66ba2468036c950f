//! Whose quota a request is charged to, and for how much.

use serde_json::{Value, json};
use warmpath_core::inspect::reply::Usage;
use warmpath_core::model::messages::{GateReason, PickRequest, Reservation, Task};
use warmpath_core::{CLIENT_ADDRESS, End, RESERVATION_HEADER, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::gate_config::gate;
use crate::site::{CLASS, Hints, Site, with_classes, worker_of};

const TOKEN: &str = "00112233445566778899aabbccddeeff";

fn quota() -> Value {
    gate("token-quota", json!({"limit": 5000}))
}

fn under_a_quota(trust_hints: bool) -> Site {
    Site::new(json!({"gate": quota(), "trust_hints": trust_hints}), 1)
}

/// The tenant in each of a new request's demands.
fn tenants(site: &mut Site, hints: Hints<'_>) -> Vec<String> {
    let id = site.send(8, hints);
    let claims = site
        .news()
        .quota_requests
        .iter()
        .filter(|claim| claim.request == id);
    let charges = claims.flat_map(|claim| &claim.charges);
    charges.map(|demand| demand.tenant.clone()).collect()
}

fn output(tokens: u32) -> Usage {
    Usage {
        output_tokens: Some(tokens),
        ..Usage::default()
    }
}

#[test]
fn requests_that_name_no_tenant_share_one_quota() {
    let mut site = under_a_quota(true);
    assert_eq!(tenants(&mut site, &[("userid", "alice")]), ["alice"]);
    for hints in [&[][..], &[("usrid", "alice")], &[("userid", "")]] {
        assert_eq!(tenants(&mut site, hints), [""]);
    }
}

#[test]
fn without_trust_a_tenant_is_the_part_of_its_address_that_it_cannot_pick() {
    let mut site = under_a_quota(false);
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
        assert_eq!(tenants(&mut site, &hints), [tenant]);
    }
}

#[test]
fn invented_names_earn_no_more_shares() {
    let mut site = Site::full(json!({}));
    for name in 0..6 {
        let (address, name) = (format!("10.0.0.1:4000{name}"), name.to_string());
        let names = ["x-llm-d-inference-fairness-id", "authorization"].map(|key| (key, &*name));
        site.send(100, &[(CLIENT_ADDRESS, &address), names[0], names[1]]);
    }
    let modest = site.send(100, &[(CLIENT_ADDRESS, "10.0.0.2:40000")]);
    site.drain();
    assert!(site.started[..3].contains(&modest), "{:?}", site.started);
}

#[test]
fn a_request_that_names_no_class_escapes_no_classs_quota() {
    let batch = json!({"name": "batch", "quantum": 1, "gate": quota()});
    let mut settings = with_classes(json!([{"name": "live", "quantum": 1}, batch]));
    let quotas =
        |settings: &Value, hints| tenants(&mut Site::new(settings.clone(), 1), hints).len();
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
    let mut site = Site::new(
        json!({"gate": gate("token-quota", json!({"limit": 500}))}),
        1,
    );
    site.send(8, &[]);
    assert_eq!(site.news().quota_requests[0].charges[0].cost, 500);
}

#[test]
fn a_failed_reply_is_charged_only_if_it_delivered_something() {
    let mut site = under_a_quota(true);
    for tokens in [0, 900] {
        let id = site.send(8, &[]);
        site.clear(id, None, false);
        site.rig.workers[worker_of(id)]
            .in_flight(id)
            .unwrap()
            .record_usage(output(tokens));
        site.end(id, End::Failed);
    }
    let charged = site.news().settlements.iter().map(|settled| settled.tokens);
    assert_eq!(Vec::from_iter(charged), [Some(0), Some(908)]);
}

#[test]
fn a_new_shim_hears_how_far_a_long_reply_was_charged() {
    let mut site = under_a_quota(true);
    let id = site.send(8, &[]);
    site.clear(id, None, false);
    site.rig.workers[worker_of(id)]
        .in_flight(id)
        .unwrap()
        .report_progress(output(3000));
    site.stop_shim();
    site.start_shim();
    assert_eq!(site.news().quota_requests[0].used, 3008);
}

/// A site with a reservation, and the request that spends it.
fn spending() -> (Site, RequestId) {
    let mut site = under_a_quota(true);
    let command = site.command(Task::Pick(PickRequest {
        reservation: Some(Reservation {
            token: TOKEN.into(),
            lifetime_millis: 30_000,
        }),
        ..PickRequest::default()
    }));
    site.clear(command, None, false);
    let id = site.send(4000, &[(RESERVATION_HEADER, TOKEN)]);
    let claim = &site.news().quota_requests[1];
    assert_eq!(claim.reservation.unwrap().request, command);
    assert_eq!((claim.charges[0].cost, site.waiters()), (5000, vec![id]));
    assert_eq!(site.news().settlements, [], "the room is still kept");
    (site, id)
}

#[test]
fn a_reserved_request_claims_its_own_quota_and_leaves_nothing_behind() {
    let ends: [fn(&mut Site, RequestId); 4] = [
        |site, id| {
            site.clear(id, None, false);
            site.finish(id);
        },
        |site, id| {
            site.clear(id, Some(GateReason::QuotaExhausted), false);
            assert_eq!(site.code(id), "quota_exhausted");
        },
        Site::cancel,
        |site, id| {
            site.stop_shim();
            site.wait_millis(100);
            assert_eq!(site.code(id), "gate_error");
            site.start_shim();
        },
    ];
    for (case, end) in ends.into_iter().enumerate() {
        let (mut site, id) = spending();
        end(&mut site, id);
        site.wait_millis(100);
        assert_eq!(site.rig.requests_in_flight(), 0);
        let started = site
            .news()
            .settlements
            .iter()
            .filter(|settled| settled.has_started);
        assert_eq!(started.count(), usize::from(case == 0));
    }
}
