//! Promises that hold for every request. The seed is fixed, so a failure repeats.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use warmpath_core::inspect::{BLOCK_WEIGHT, Inspection, Inspector};
use warmpath_core::model::{Api, Unreadable};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::bodies::{conversation, message, request, text};
use crate::spelling::spelling;
use crate::{ends, inspect, oracle, prompt, shared_blocks};

/// Bytes that are likely to change a document's meaning.
const SYNTAX: &[u8] = b"\"\\{}[],:0123456789-+.eEudDtfn/ \n\0\x1f\x7f\x80\xff";

/// Skipping a value, `serde_json` too takes any bytes beyond ASCII, lone surrogates and huge numbers.
fn check_validity(api: Api, body: &[u8]) -> Result<(), TestCaseError> {
    let expected = serde_json::from_slice::<IgnoredAny>(body).is_ok();
    let valid = matches!(
        inspect(api, body),
        Ok(_) | Err(Unreadable::NotAnObject | Unreadable::AmbiguousCase)
    );
    prop_assert_eq!(valid, expected, "{}", body.escape_ascii());
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_the_oracle((api, body) in request(), spelling in spelling()) {
        let seen = inspect(api, spelling.of(&body)).unwrap();
        prop_assert_eq!(seen.model, oracle::model(&body));
        prop_assert_eq!(seen.stream, oracle::stream(&body));
        prop_assert_eq!(seen.max_tokens, oracle::max_tokens(api, &body));
        prop_assert_eq!(seen.prompt.size, oracle::size(api, &body));
    }

    #[test]
    fn spelling_changes_nothing((api, body) in request(), spelling in spelling()) {
        // What is not understood counts at its length as written.
        let read = |body: String| Inspection { unread_bytes: 0, ..inspect(api, body).unwrap() };
        prop_assert_eq!(read(spelling.of(&body)), read(body.to_string()));
    }

    #[test]
    fn blocks_cover_the_prompt_in_small_steps((api, body) in request()) {
        let prompt = prompt(api, &body);
        let mut start = 0;
        for end in ends(&prompt) {
            prop_assert!(start < end && end < start + 2 * BLOCK_WEIGHT);
            start = end;
        }
        prop_assert_eq!(start, prompt.size.weight());
    }

    #[test]
    fn each_turn_extends_the_last((api, mut body, key) in conversation(), next in message()) {
        let before = prompt(api, &body);
        body[key].as_array_mut().unwrap().push(next);
        let after = prompt(api, &body);
        prop_assert!(after.blocks.len() > before.blocks.len());
        prop_assert!(after.blocks.starts_with(&before.blocks));
    }

    #[test]
    fn a_memo_changes_nothing(
        (api, mut body, key) in conversation(),
        turns in vec((message(), 0..6000_usize), 1..12),
        damage in vec((any::<Index>(), select(SYNTAX)), 4),
    ) {
        let mut inspector = Inspector::with_memo(&[7; 16]);
        let mut check = |body: &[u8]| {
            let mut plain = Inspector::default();
            let (seen, expected) = (inspector.inspect(api, body), plain.inspect(api, body));
            prop_assert_eq!(&seen, &expected);
            prop_assert!(seen.is_err() || inspector.opening() == plain.opening());
            Ok(())
        };
        let padded = |role, bytes| json!({"role": role, "content": "a\n".repeat(bytes)});
        let tool = |bytes| json!({"name": "run", "description": "b".repeat(bytes)});
        body["tools"] = turns.iter().map(|(_, bytes)| tool(*bytes)).collect();
        for (message, bytes) in turns {
            let turn = [padded("user", bytes), padded("assistant", bytes / 9), message];
            body[key].as_array_mut().unwrap().extend(turn);
            check(body.to_string().as_bytes())?;
        }
        for (index, byte) in damage {
            let mut body = body.to_string().into_bytes();
            *index.get_mut(&mut body) = byte;
            check(&body)?;
        }
    }

    #[test]
    fn texts_share_exactly_the_whole_blocks_before_they_differ(
        start in text(), end in text(), spelling in spelling(),
    ) {
        let body = |middle| json!({"messages": [{"role": "user", "content": format!("{start}{middle}{end}")}]});
        let a = prompt(Api::Chat, &body('a'));
        let b = inspect(Api::Chat, spelling.of(&body('b'))).unwrap().prompt;
        prop_assert_eq!(shared_blocks(&a, &b), start.len() / BLOCK_WEIGHT as usize);
        prop_assert_ne!(a.blocks.last(), b.blocks.last());
    }

    #[test]
    fn every_token_id_counts(mut ids in vec(0..200_000_000u32, 1..200), at: Index, step in 1..999u32) {
        let before = prompt(Api::Completions, &json!({"prompt": ids}));
        let at = at.index(ids.len());
        ids[at] += step;
        let after = prompt(Api::Completions, &json!({"prompt": ids}));
        prop_assert_eq!(shared_blocks(&before, &after), at / 64);
    }

    #[test]
    fn every_string_in_a_message_counts(message in message(), at: Index) {
        let mut body = json!({"messages": [message]});
        let before = prompt(Api::Chat, &body);
        let mut strings = visible_strings(&mut body);
        at.get_mut(&mut strings).push('!');
        prop_assert_ne!(prompt(Api::Chat, &body).blocks, before.blocks);
    }

    #[test]
    fn an_inspector_remembers_nothing((api, first) in request(), cut: Index, second in request()) {
        let (first, mut inspector) = (first.to_string().into_bytes(), Inspector::default());
        prop_assert!(inspector.inspect(api, &first[..cut.index(first.len())]).is_err());
        let (api, second) = (second.0, second.1.to_string());
        prop_assert_eq!(inspector.inspect(api, second.as_bytes()), inspect(api, second));
    }

    #[test]
    fn damaged_bodies_are_judged_as_serde_json_judges_them(
        (api, body) in request(),
        spelling in spelling(),
        damage in vec((any::<Index>(), select(SYNTAX)), 8),
    ) {
        let body = spelling.of(&body).into_bytes();
        for (at, byte) in damage {
            let (before, after) = body.split_at(at.index(body.len()));
            check_validity(api, before)?;
            check_validity(api, &[before, &after[1..]].concat())?;
            check_validity(api, &[before, &[byte], after].concat())?;
            check_validity(api, &[before, &[byte], &after[1..]].concat())?;
        }
    }
}

#[test]
fn every_one_byte_change_is_judged_as_serde_json_judges_it() {
    let body = br#"{"prompt": [0,17, 905,12345678,3,40],"a":[-1.5e+3,true,null,{},[]],"model":"\n\ud83d\ude00"}"#;
    for at in 0..body.len() {
        for byte in 0..=u8::MAX {
            let mut changed = *body;
            changed[at] = byte;
            check_validity(Api::Completions, &changed).unwrap();
        }
    }
}

fn visible_strings(value: &mut Value) -> Vec<&mut String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(elements) => elements.iter_mut().flat_map(visible_strings).collect(),
        Value::Object(members) => members
            .iter_mut()
            .filter(|(key, _)| *key != "cache_control")
            .flat_map(|(_, value)| visible_strings(value))
            .collect(),
        _ => Vec::new(),
    }
}
