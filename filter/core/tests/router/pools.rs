//! Pools that are empty, unavailable, reconfigured live, or one of several.

use serde_json::json;
use warmpath_core::inspect::route::{Kind, Path};
use warmpath_core::model::messages::{Membership, ModelCard, ToFilterKind};
use warmpath_core::{KeyChecker, KeyVerdict, Outcome, Purpose, Refusal, Request, RequestId};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::proxy::Proxy;
use crate::rig::{Rig, RigExt, for_model};

#[test]
fn example_2_an_empty_pool_waits_and_an_unavailable_one_fails_at_once() {
    let mut proxy = Proxy::new(json!({}), 1);
    let replica = proxy.rig.tap.membership.members[0].clone();
    proxy.publish(Vec::clear);
    let waiter = proxy.send(8, &[]);
    proxy.publish(|members| members.push(replica));
    assert_eq!(proxy.slot(waiter), 0);

    proxy.publish(Vec::clear);
    let waiter = proxy.send(8, &[]);
    proxy.rig.tap.membership.is_unavailable = true;
    proxy.publish(|_| {});
    for id in [waiter, proxy.send(8, &[])] {
        assert_eq!(
            (proxy.code(id), proxy.refused[&id].status()),
            ("pool_unavailable", 503)
        );
    }
}

#[test]
fn a_health_check_does_not_wait_on_an_empty_pool_and_so_wakes_none() {
    let mut proxy = Proxy::new(json!({}), 0);
    let mut query = Request::default();
    query.purpose = Purpose::Query;
    let id = proxy.route(query, &[]);
    assert_eq!(proxy.code(id), "no_replica");
}

#[test]
fn live_settings_change_the_policy_and_the_limits_also_for_a_later_worker() {
    let mut proxy = Proxy::new(json!({"max_ongoing_requests": 1, "late_binding": false}), 2);
    let homes = |proxy: &mut Proxy| {
        [(); 2].map(|()| {
            let id = proxy.route(crate::rig::prompt(&[(1, 4000)]), &[]);
            let slot = proxy.slot(id);
            proxy.finish(id);
            slot
        })
    };
    assert_eq!(homes(&mut proxy), [0, 0]);
    proxy.rig.tap.membership.settings =
        json!({"policy": "round-robin", "max_queued_requests": 0}).to_string();
    proxy.publish(|_| {});
    proxy.rig.workers[0] = proxy.rig.new_worker(proxy.rig.store.clone());
    assert_eq!(homes(&mut proxy), [1, 0]);
    let ids = [(); 3].map(|()| proxy.send(8, &[]));
    assert_eq!(proxy.code(ids[2]), "queue_full");
}

fn several() -> Rig {
    let pools = json!([{"name": "big", "discovery": "api"}, {"name": "paid", "discovery": "api", "routes": ["/paid/", "by-name"]}]);
    Rig::configured(json!({"pools": pools}), 1)
}

/// Gives `pool` one replica of `models`, or none if there are no models.
fn publish(rig: &mut Rig, pool: &str, models: &[&str]) -> Vec<(RequestId, Outcome)> {
    rig.tap.membership.version += 1;
    let mut membership = Membership {
        pool: pool.into(),
        models: Vec::new(),
        ..rig.tap.membership.clone()
    };
    membership.members[0].models = models.iter().map(|model| (*model).into()).collect();
    membership.members.truncate(models.len());
    membership.catalog = models
        .iter()
        .map(|id| ModelCard {
            id: (*id).into(),
            json: json!({"id": id}).to_string(),
        })
        .collect();
    rig.broadcast(&ToFilterKind::Membership(membership))
}

fn pool_of(outcome: &Outcome) -> &str {
    match outcome {
        Outcome::Forward(forward) => &forward.attempt.pool,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_request_goes_to_the_pool_of_its_route_or_else_of_its_model() {
    let mut rig = several();
    for (pool, models) in [
        ("default", &["a"][..]),
        ("big", &["a", "b"]),
        ("paid", &["a", "c"]),
    ] {
        publish(&mut rig, pool, models);
    }
    assert_eq!(pool_of(&rig.outcome(for_model("a"))), "default");
    assert_eq!(pool_of(&rig.outcome(for_model("b"))), "big");
    assert_eq!(
        rig.outcome(for_model("c")),
        Outcome::Refuse(Refusal::UnknownModel("c".into()))
    );
    for (path, route, pool) in [
        ("/paid/v1/completions", "", "paid"),
        ("/v1/completions", "by-name", "paid"),
        ("/paidx", "other", "default"),
        ("/%70aid/v1/completions", "", "paid"),
    ] {
        let mut request = for_model("a");
        request.pool = rig
            .config
            .pool_on_route(&Path::new(path.as_bytes()), || route.into())
            .map(Into::into);
        assert_eq!(pool_of(&rig.outcome(request)), pool, "{path}");
    }
    let check = |pool: Option<&str>| {
        let mut request = Request::default();
        request.pool = pool.map(Into::into);
        KeyChecker::default().check(
            rig.workers[0].pools(),
            &request,
            Kind::Models,
            Vec::new,
            rig.now,
        )
    };
    assert!(check(Some("paid")).is_none(), "its one replica can answer");
    let mut check = check(None).unwrap();
    check
        .probes
        .iter_mut()
        .for_each(|probe| probe.status = Some(200));
    let list = KeyChecker::default().judge(
        rig.workers[0].pools(),
        &check,
        &mut Request::default(),
        rig.now,
    );
    let expected = r#"{"object":"list","data":[{"id":"a"},{"id":"b"}]}"#;
    assert_eq!(list, Some(KeyVerdict::Answer(expected.into())));
}

#[test]
fn a_waiter_moves_to_the_pool_that_turns_out_to_have_its_model() {
    let mut rig = several();
    publish(&mut rig, "default", &[]);
    for model in ["b", "typo"] {
        assert_eq!(rig.outcome(for_model(model)), Outcome::Hold);
    }
    let released = publish(&mut rig, "big", &["b"]);
    assert_eq!(
        Vec::from_iter(released.iter().map(|(_, outcome)| pool_of(outcome))),
        ["big"]
    );
    let released = publish(&mut rig, "default", &["a"]);
    assert_eq!(
        released,
        [(2, Outcome::Refuse(Refusal::UnknownModel("typo".into())))]
    );
}
