//! The bootstrap fields go in, and nothing else changes.

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::inspect::{Bootstrap, Inspector, Spliced};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const FIELDS: &str =
    r#""bootstrap_host":"p","bootstrap_port":null,"bootstrap_room":9007199254740993"#;
const ID: &str = "warmpath-0020000000000001";

fn splice(body: &str) -> Option<(String, Option<String>)> {
    let bootstrap = Bootstrap {
        host: "p".into(),
        port: None,
        room: (1 << 53) + 1,
        ranks: 2,
    };
    let Spliced { body, request_id } = Inspector::default()
        .splice(body.as_bytes(), &bootstrap)
        .ok()?;
    Some((String::from_utf8(body).unwrap(), request_id))
}

#[test]
fn large_integers_escapes_and_order_stay_as_sent() {
    let members = r#" "z" : 123456789012345678901234567890, "a":1.10e0,"text":"\u00e9\/" , "n":{"bootstrap_room":1}"#;
    let expected = format!("{{{members},{FIELDS},\"rid\":\"{ID}\" }}\n");
    assert_eq!(
        splice(&format!("{{{members} }}\n")),
        Some((expected, Some(ID.into())))
    );
}

#[test]
fn a_clients_fields_are_replaced_but_its_id_is_kept() {
    let (body, id) =
        splice(r#"{"bootstrap_host":"evil", "rid":"mine","bootstrap_\u0072oom":[1]}"#).unwrap();
    assert_eq!(
        (body, id),
        (
            format!(r#"{{ "rid":"mine",{FIELDS}}}"#),
            Some("mine".into())
        )
    );
    let (once, _) = splice(r#"{"a":1}"#).unwrap();
    assert_eq!(splice(&once.replace(ID, "warmpath-old")).unwrap().0, once);
}

#[test]
fn a_batch_gets_a_room_for_each_prompt() {
    let rooms = |body: Value| {
        serde_json::from_str::<Value>(&splice(&body.to_string()).unwrap().0).unwrap()["bootstrap_room"].take()
    };
    let room = (1_u64 << 53) + 1;
    for batch in [
        json!({"text": ["a", "b"]}),
        json!({"prompt": [[1], [2, 3]]}),
        json!({"input_ids": [[1], [2]]}),
    ] {
        assert_eq!(rooms(batch), json!([room, room + 2]));
    }
    assert_eq!(rooms(json!({"input_ids": [1, 2]})), json!(room));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_members_give_valid_json_with_one_room(
        members in prop::collection::vec(r#" ?"(a|b|rid|text|bootstrap_room|bootstrap_host)" ?: ?(1|null|"x"|\[\]|\{\}) ?"#, 0..6),
    ) {
        let (body, _) = splice(&format!("{{{}}}", members.join(","))).unwrap();
        prop_assert!(serde_json::from_str::<Value>(&body).is_ok(), "{}", body);
        prop_assert_eq!(body.matches("bootstrap_room").count(), 1);
    }
}
