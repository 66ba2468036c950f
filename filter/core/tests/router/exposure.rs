//! What a client may learn: replicas' addresses, ids of objects, and models by its key.

use serde_json::{Value, json};
use warmpath_core::inspect::headers::strip_replica_urls;
use warmpath_core::inspect::objects::IdReader;
use warmpath_core::inspect::route::Kind;
use warmpath_core::model::messages::{Engine, ModelCard};
use warmpath_core::{KeyCheck, KeyChecker, KeyVerdict, Refusal, Request};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::rig::{Rig, RigExt, for_model};

#[test]
fn a_url_on_a_replica_is_cut_down_to_its_path() {
    let cut =
        |name, value: &str| strip_replica_urls(name, value.as_bytes(), || "gpu-1:8000".into());
    for (name, value, expected) in [
        ("location", "http://10.0.0.1:8000/v1/a?b=//c", "/v1/a?b=//c"),
        ("location", "HTTPS://GPU-1/a", "/a"),
        ("location", "//[::1]:80?a", "/?a"),
        ("location", "http://user@localhost", "/"),
        ("location", "http://gpu-1//other.test/a", "/other.test/a"),
        ("refresh", "5; url=http://gpu-1:8000/a", "5; url=/a"),
        (
            "link",
            "<https://docs.test/>; rel=help, <http://gpu-1/2>; rel=next",
            "<https://docs.test/>; rel=help, </2>; rel=next",
        ),
    ] {
        assert_eq!(cut(name, value).as_deref(), Some(expected));
    }
    for (name, value) in [
        ("location", "/v1/a"),
        ("location", "https://bucket.test/a?from=http://10.0.0.1/"),
        ("access-control-allow-origin", "http://localhost:3000"),
    ] {
        assert_eq!(cut(name, value), None, "{value}");
    }
}

#[test]
fn ids_are_found_once_however_a_reply_is_cut() {
    let reply = br#"{"paid": "no", "a_id":null, "file_id": "f", "id":"b", "x": "\"id\":\"c\"", "o": {"id": "d"}}"#;
    for size in 1..reply.len() {
        let read = |mut reader: IdReader| {
            let ids = reply.chunks(size).map(|chunk| reader.read(chunk).concat());
            ids.flatten().map(char::from).collect::<String>()
        };
        assert_eq!(read(IdReader::first()), "b");
        assert_eq!(read(IdReader::all()), "fbd");
    }
    let mut reader = IdReader::all();
    assert!(reader.read(&[b' '; 5000]).is_empty() && reader.is_done());
}

/// Answers a check's probes in order of address.
fn judge(
    keys: &mut KeyChecker,
    rig: &Rig,
    mut check: KeyCheck,
    statuses: &[u16],
) -> Option<KeyVerdict> {
    check.probes.sort_by_key(|probe| probe.address.clone());
    for (probe, status) in check.probes.iter_mut().zip(statuses) {
        probe.status = Some(*status);
    }
    keys.judge(
        rig.workers[0].pools(),
        &check,
        &mut Request::default(),
        rig.now,
    )
}

/// One replica for each of `a` and `b`, and none for `idle`.
fn mixed(settings: Value) -> Rig {
    let mut rig = Rig::configured(settings, 2);
    let card = |id: &str| ModelCard {
        id: id.into(),
        json: json!(id).to_string(),
    };
    rig.tap.membership.catalog = ["a", "b", "idle"].map(card).into();
    rig.tap.membership.models = ["a", "b", "idle"].map(Into::into).into();
    rig.publish(|members| {
        (members[0].models, members[1].models) = (vec!["a".into()], vec!["b".into()])
    });
    rig
}

fn list(rig: &Rig, statuses: &[u16]) -> Option<Value> {
    let check = KeyChecker::default().check(
        rig.workers[0].pools(),
        &Request::default(),
        Kind::Models,
        Vec::new,
        rig.now,
    );
    match judge(&mut KeyChecker::default(), rig, check.unwrap(), statuses).unwrap() {
        KeyVerdict::Answer(list) => {
            Some(serde_json::from_str::<Value>(&list).unwrap()["data"].take())
        }
        KeyVerdict::Route => None,
        refused => panic!("{refused:?}"),
    }
}

#[test]
fn a_model_is_listed_only_on_an_engines_word_or_where_none_wants_a_key() {
    let all = Some(json!(["a", "b", "idle"]));
    let mut rig = mixed(json!({}));
    for (statuses, expected) in [
        ([200, 200], all.clone()),
        ([200, 0], all.clone()),
        ([404, 404], all.clone()),
        ([200, 401], Some(json!(["a"]))),
        ([403, 401], None),
        ([401, 0], None),
        ([503, 0], None),
    ] {
        assert_eq!(list(&rig, &statuses), expected, "{statuses:?}");
    }
    rig.publish(Vec::clear);
    assert_eq!(list(&rig, &[]), all);

    let mut rig = mixed(json!({"api_key": {"env": "KEY"}}));
    assert_eq!(list(&rig, &[404, 404]), None);
    rig.publish(Vec::clear);
    assert_eq!(list(&rig, &[]), None);
}

#[test]
fn a_list_asks_at_most_eight_replicas_of_a_pool() {
    let mut rig = Rig::with_policy("round-robin", 100);
    rig.tap.membership.adapters.insert("0".into(), "m".into());
    rig.publish(|members| {
        members
            .iter_mut()
            .for_each(|m| m.models.push(m.slot.to_string()))
    });
    let check = KeyChecker::default().check(
        rig.workers[0].pools(),
        &Request::default(),
        Kind::Models,
        Vec::new,
        rig.now,
    );
    assert_eq!(check.unwrap().probes.len(), 8);
}

#[test]
fn only_a_key_that_an_engine_took_is_remembered_and_not_for_long() {
    let mut rig = Rig::with_policy("round-robin", 3);
    let mut keys = KeyChecker::default();
    let check = |keys: &KeyChecker, rig: &Rig, key: &str| {
        keys.check(
            rig.workers[0].pools(),
            &for_model("m"),
            Kind::Keyless,
            || key.into(),
            rig.now,
        )
    };
    for (statuses, verdict) in [
        (&[0][..], None),
        (&[0, 500], Some(KeyVerdict::Refuse(Refusal::NoReplica))),
        (&[401], Some(KeyVerdict::Refuse(Refusal::InvalidKey))),
        (&[0, 200], Some(KeyVerdict::Route)),
    ] {
        let open = check(&keys, &rig, "key").unwrap();
        assert_eq!(judge(&mut keys, &rig, open, statuses), verdict);
    }
    rig.wait(9);
    assert!(check(&keys, &rig, "key").is_none() && check(&keys, &rig, "other").is_some());
    rig.wait(1);
    assert!(check(&keys, &rig, "key").is_some());

    rig.publish(|members| {
        members
            .iter_mut()
            .for_each(|m| m.set_engine(Engine::Sglang))
    });
    assert!(
        check(&keys, &rig, "key").is_none(),
        "it checks its key on every route"
    );
}
