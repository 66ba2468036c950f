//! The bootstrap fields go in, and nothing else changes.

use proptest::prelude::*;
use serde_json::{Value, json};
use warmpath_core::inspect::{Bootstrap, Inspector, Spliced};
use warmpath_core::model::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const FIELDS: &str =
    r#""bootstrap_host":"p","bootstrap_port":null,"bootstrap_room":9007199254740993"#;
const ID: &str = "warmpath-0020000000000001";

fn split(api: Api, body: impl ToString, ranks: [Option<u32>; 2]) -> Spliced {
    let bootstrap = Bootstrap {
        host: "p".into(),
        port: None,
        room: (1 << 53) + 1,
        ranks: 2,
    };
    let body = body.to_string();
    Inspector::default()
        .split(api, body.as_bytes(), &bootstrap, ranks)
        .unwrap()
}

/// The decode leg of `/generate`.
fn splice(body: &str) -> String {
    String::from_utf8(split(Api::Generate, body, [None; 2]).decode).unwrap()
}

/// A field of the prefill leg and of the decode leg.
fn field(legs: &Spliced, name: &str) -> [Value; 2] {
    [&legs.prefill, &legs.decode]
        .map(|leg| serde_json::from_slice::<Value>(leg).unwrap()[name].take())
}

#[test]
fn large_integers_escapes_and_order_stay_as_sent() {
    let members = r#" "z" : 123456789012345678901234567890, "a":1.10e0,"text":"\u00e9\/" , "n":{"bootstrap_room":1}"#;
    let expected = format!("{{{members},{FIELDS},\"rid\":\"{ID}\" }}\n");
    assert_eq!(splice(&format!("{{{members} }}\n")), expected);
}

#[test]
fn a_clients_fields_are_replaced() {
    let body = splice(r#"{"bootstrap_host":"evil", "rid":"mine","bootstrap_\u0072oom":[1]}"#);
    assert_eq!(body, format!(r#"{{ "rid":"mine",{FIELDS}}}"#));
    let once = splice(r#"{"a":1}"#);
    assert_eq!(splice(&once.replace(ID, "warmpath-old")), once);
}

#[test]
fn only_an_id_that_was_made_here_is_aborted() {
    for (sent, on_decode) in [
        ("mine", "mine"),
        ("warmpath", ID),
        ("w", ID),
        ("warmpath-1", ID),
    ] {
        let legs = split(Api::Chat, json!({"rid": sent}), [None; 2]);
        assert_eq!(field(&legs, "rid"), [ID, on_decode]);
        assert_eq!(legs.request_id.as_deref(), Some(ID));
    }
}

#[test]
fn each_route_gets_the_id_that_it_reads() {
    let legs = split(Api::Responses, "{}", [None; 2]);
    assert_eq!(field(&legs, "request_id"), [json!(ID), json!(null)]);
    assert_eq!(legs.request_id.as_deref(), Some(ID));
    assert_eq!(split(Api::Messages, "{}", [None; 2]).request_id, None);
}

#[test]
fn a_batch_gets_a_room_for_each_prompt_and_ids_that_one_abort_reaches() {
    let room = (1_u64 << 53) + 1;
    for (api, batch) in [
        (Api::Generate, json!({"text": ["a", "b"]})),
        (Api::Completions, json!({"prompt": [[1], [2, 3]]})),
        (Api::Generate, json!({"input_ids": [[1], [2]]})),
    ] {
        let legs = split(api, batch, [None; 2]);
        assert_eq!(field(&legs, "bootstrap_room")[1], json!([room, room + 2]));
        assert_eq!(field(&legs, "rid")[0], json!([ID, format!("{ID}_1")]));
    }
    for (api, single) in [
        (Api::Generate, json!({"input_ids": [1, 2]})),
        (Api::Chat, json!({"text": ["not", "read"]})),
    ] {
        assert_eq!(
            field(&split(api, single, [None; 2]), "bootstrap_room"),
            [room; 2]
        );
    }
}

#[test]
fn each_leg_of_generate_names_its_own_rank() {
    let legs = split(
        Api::Generate,
        r#"{"routed_dp_rank": 7}"#,
        [Some(1), Some(0)],
    );
    assert_eq!(field(&legs, "routed_dp_rank"), [1, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_members_give_valid_json_with_one_room(
        members in prop::collection::vec(r#" ?"(a|b|rid|text|bootstrap_room|bootstrap_host)" ?: ?(1|null|"x"|\[\]|\{\}) ?"#, 0..6),
    ) {
        let body = splice(&format!("{{{}}}", members.join(",")));
        prop_assert!(serde_json::from_str::<Value>(&body).is_ok(), "{}", body);
        prop_assert_eq!(body.matches("bootstrap_room").count(), 1);
    }
}
