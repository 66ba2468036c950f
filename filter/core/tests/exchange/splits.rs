//! Weighted splits: the shares of the sides, and conversations that stay on theirs.

use serde_json::{Value, json};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::aliases::{JSON, sent_model, serving, set_live};
use crate::envoy::{COMPLETIONS, Envoy, Pairs};

const CHAT: &str = "/v1/chat/completions";
const USERS: usize = 200;

fn split(old: u32, new: u32) -> Value {
    json!({"coder": {"targets": [{"model": "v1", "weight": old}, {"model": "v2", "weight": new}]}})
}

fn start(old: u32, new: u32) -> Envoy {
    serving(json!({"aliases": split(old, new)}), &["v1", "v2"])
}

/// Sends a request for `coder`, and returns whether the new model has got it.
fn is_new(envoy: &mut Envoy, path: &str, headers: Pairs, mut body: Value) -> bool {
    body["model"] = "coder".into();
    let id = envoy.post(path, headers, body.to_string());
    envoy.reply(id, 200, "{}");
    sent_model(envoy, id) == "v2"
}

fn message(role: &str, text: impl Into<String>) -> Value {
    json!({"role": role, "content": text.into()})
}

/// All users' chats start with the same system prompt and the same greeting.
fn chat(user: usize, turn: usize) -> Value {
    let mut messages = vec![
        message("system", "Be kind. ".repeat(100)),
        message("assistant", "Hi"),
    ];
    for turn in 0..=turn {
        messages.push(message("user", format!("Question {turn} of {user}")));
        messages.push(message("assistant", "Answer"));
    }
    messages.pop();
    json!({"messages": messages})
}

fn sides(envoy: &mut Envoy, users: std::ops::Range<usize>, turn: usize) -> Vec<bool> {
    Vec::from_iter(users.map(|user| is_new(envoy, CHAT, &[], chat(user, turn))))
}

/// Checks that about `percent` of the requests are on the new side.
#[track_caller]
fn assert_share(sides: &[bool], percent: usize) {
    let found = 100 * sides.iter().filter(|is_new| **is_new).count() / sides.len();
    assert!(found.abs_diff(percent) <= 10, "{found}%");
}

#[test]
fn chats_follow_the_weights_and_every_proxy_keeps_them_on_one_side() {
    let mut envoy = start(3, 1);
    let first = sides(&mut envoy, 0..USERS, 0);
    assert_share(&first, 25);
    assert_eq!(sides(&mut envoy, 0..USERS, 1), first);
    assert_eq!(sides(&mut start(3, 1), 0..USERS, 2), first);
}

#[test]
fn new_weights_apply_to_new_chats_until_a_side_has_none() {
    let mut envoy = serving(json!({"aliases": {"coder": "v1"}}), &["v1", "v2"]);
    sides(&mut envoy, 0..USERS, 0);
    set_live(&mut envoy, json!({"overrides": split(1, 4)}));
    assert_eq!(sides(&mut envoy, 0..USERS, 1), [false; USERS]);
    assert_share(&sides(&mut envoy, USERS..2 * USERS, 0), 80);
    set_live(&mut envoy, json!({"overrides": split(1, 0)}));
    assert_eq!(sides(&mut envoy, USERS..2 * USERS, 1), [false; USERS]);
}

#[test]
fn a_proxy_that_has_not_seen_a_chat_moves_it_only_towards_the_side_that_gained() {
    let [before, after] =
        [(9, 1), (1, 1)].map(|(old, new)| sides(&mut start(old, new), 0..USERS, 1));
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(before, after)| before <= after)
    );
}

#[test]
fn a_session_stays_whatever_its_prompts_are() {
    let mut envoy = start(1, 1);
    let round = |envoy: &mut Envoy, turn: usize| {
        Vec::from_iter((0..USERS).map(|user| {
            let body = json!({"prompt": format!("{turn}")});
            is_new(
                envoy,
                COMPLETIONS,
                &[("x-session-id", &user.to_string())],
                body,
            )
        }))
    };
    let first = round(&mut envoy, 0);
    assert_share(&first, 50);
    set_live(&mut envoy, json!({"overrides": split(1, 99)}));
    assert_eq!(round(&mut envoy, 1), first);
}

#[test]
fn a_plain_prompt_stays_as_it_grows() {
    let mut envoy = start(1, 1);
    let mut round = |turn: usize| {
        Vec::from_iter((0..USERS).map(|user| {
            let prompt =
                "Shared. ".repeat(100) + &format!("User {user:3}. ").repeat(60 + 250 * turn);
            is_new(&mut envoy, COMPLETIONS, &[], json!({"prompt": prompt}))
        }))
    };
    let first = round(0);
    assert_share(&first, 50);
    assert_eq!([round(1), round(2)], [first.clone(), first]);
}

#[test]
fn a_chat_whose_last_message_is_edited_in_every_turn_stays() {
    let mut envoy = start(1, 1);
    for user in 0..10 {
        let turns = Vec::from_iter((0..20).map(|turn| {
            let mut body = chat(user, turn + 1);
            let last = body["messages"].as_array_mut().unwrap().last_mut().unwrap();
            *last = message("user", format!("With context {turn}"));
            is_new(&mut envoy, CHAT, &[], body)
        }));
        assert_eq!(turns, [turns[0]; 20]);
    }
}

#[test]
fn requests_that_only_share_their_start_are_split_too() {
    let few_shot = |number| {
        let mut body = chat(0, 2);
        body["messages"][6] = message("user", format!("Classify {number}"));
        (CHAT, body)
    };
    let repeated = |_| (CHAT, chat(0, 0));
    let short_question = |number| {
        let prompt = format!("{}{number}", "Shared. ".repeat(100));
        (COMPLETIONS, json!({"prompt": prompt}))
    };
    let kinds: [&dyn Fn(usize) -> (&'static str, Value); 3] =
        [&few_shot, &repeated, &short_question];
    for request in kinds {
        let mut envoy = start(1, 1);
        let requests = (0..2 * USERS).map(request);
        let sides = requests.map(|(path, body)| is_new(&mut envoy, path, &[], body));
        assert_share(&Vec::from_iter(sides), 50);
    }
}

#[test]
fn a_follow_up_goes_to_the_side_that_has_stored_its_response() {
    let mut envoy = start(0, 1);
    let id = envoy.post("/v1/responses", &[], r#"{"model": "coder", "input": "Hi"}"#);
    envoy.begin_reply(id, 200, &[JSON]);
    envoy.reply_chunk(
        id,
        r#"{"id":"resp_1","object":"response","model":"v2"}"#,
        true,
    );
    set_live(&mut envoy, json!({"overrides": split(1, 0)}));
    let follow_up = json!({"input": "More", "previous_response_id": "resp_1"});
    assert!(is_new(&mut envoy, "/v1/responses", &[], follow_up));
}

#[test]
fn a_side_without_a_replica_leaves_its_chats_to_the_other_for_good() {
    let mut envoy = start(1, 1);
    envoy.publish(|members| members[1].reachable = false);
    assert_eq!(sides(&mut envoy, 0..20, 0), [false; 20]);
    envoy.publish(|members| members[1].reachable = true);
    assert_eq!(sides(&mut envoy, 0..20, 1), [false; 20]);
}
