//! Requests that leave their alias's target for another.

use serde_json::{Value, json};
use warmpath_core::exchange::StreamId;
use warmpath_core::model::BatchMark;
use warmpath_core::model::messages::{Member, Membership, RequestOutcome, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::aliases::{EVENTS, JSON, ask, outcomes, reply_header, sent_model, serving, token};
use crate::envoy::{CHUNKED, COMPLETIONS, DONE, Envoy};

/// `m` has a context of 1,000 tokens, and falls back on `big`. Each has one replica for one request.
fn start(mut settings: Value, max_wait: Option<&str>) -> Envoy {
    let first = json!({"model": "m", "max_model_len": 1000});
    settings["aliases"] =
        json!({"coder": {"targets": [first], "fallbacks": ["gone", "big"], "max_wait": max_wait}});
    settings["max_ongoing_requests"] = 1.into();
    serving(settings, &["m", "big"])
}

fn with_tokens(tokens: usize, stream: bool) -> String {
    let prompt = "abcd".repeat(tokens);
    json!({"model": "coder", "prompt": prompt, "max_tokens": 100, "stream": stream}).to_string()
}

/// Answers a request that has fallen back on `big`, and checks that all are told why.
#[track_caller]
fn assert_fell_back(envoy: &mut Envoy, id: StreamId, cause: &str) {
    assert_retry_fell_back(envoy, id, id, cause);
}

/// The same where Envoy has sent the client's stream `id` to the re-entry listener, as `last`.
#[track_caller]
fn assert_retry_fell_back(envoy: &mut Envoy, id: StreamId, last: StreamId, cause: &str) {
    assert_eq!(sent_model(envoy, last), "big");
    envoy.begin_reply(last, 200, &[JSON]);
    envoy.reply_chunk(last, r#"{"model":"big"}"#, true);
    if last != id {
        envoy.pass_back(last, id);
    }
    assert_eq!(envoy.stream(id).reply.text(), r#"{"model":"coder"}"#);
    let headers = ["x-warmpath-model", "x-warmpath-fallback"];
    assert_eq!(
        headers.map(|it| reply_header(envoy, id, it).unwrap()),
        ["big", cause]
    );
    assert_eq!(
        outcomes(envoy).pop(),
        Some(("big".into(), RequestOutcome::Answered))
    );
    let left = envoy.fallbacks.last().unwrap();
    assert_eq!([&*left.target.target, &*left.cause], ["m", cause]);
    assert_eq!(envoy.refusals, 0);
}

#[test]
fn a_target_without_a_replica_is_skipped() {
    let mut envoy = start(json!({}), None);
    envoy.publish(|members| members[0].reachable = false);
    let id = ask(&mut envoy, "coder", &[]);
    assert_fell_back(&mut envoy, id, "no_replica");
    envoy.assert_idle();
}

#[test]
fn a_waiter_leaves_when_the_last_replica_does() {
    let mut envoy = start(json!({}), None);
    ask(&mut envoy, "m", &[]);
    let id = ask(&mut envoy, "coder", &[]);
    assert_eq!(envoy.destination(id), None);
    envoy.publish(|members| members[0].paused = true);
    assert_fell_back(&mut envoy, id, "no_replica");
}

#[test]
fn a_retry_leaves_when_its_replica_was_the_last() {
    let mut envoy = start(json!({}), None);
    let first = ask(&mut envoy, "coder", &[]);
    envoy.publish(|members| members[0].reachable = false);
    let again = envoy.reenter(first);
    assert_retry_fell_back(&mut envoy, first, again, "no_replica");
    assert_eq!(envoy.loads(), [0, 0]);
}

#[test]
fn a_request_waits_for_no_longer_than_max_wait() {
    let mut envoy = start(json!({}), Some("2s"));
    let running = ask(&mut envoy, "m", &[]);
    let id = ask(&mut envoy, "coder", &[]);
    envoy.wait(1);
    assert_eq!(envoy.destination(id), None);
    envoy.wait(1);
    assert_fell_back(&mut envoy, id, "wait");
    envoy.reply(running, 200, "{}");
    envoy.assert_idle();
}

#[test]
fn a_request_does_not_join_a_queue_that_is_too_slow_or_full() {
    for (settings, max_wait) in [
        (json!({}), Some("2s")),
        (json!({"max_queued_requests": 1}), None),
    ] {
        let mut envoy = start(settings, max_wait);
        ask(&mut envoy, "m", &[]);
        ask(&mut envoy, "m", &[]);
        envoy.wait(3);
        let id = ask(&mut envoy, "coder", &[]);
        // It has left `m` at once, and only takes its turn among the pool's waiters.
        envoy.grant(id);
        assert_fell_back(&mut envoy, id, "wait");
    }
}

#[test]
fn a_request_keeps_waiting_if_its_fallback_has_gone_meanwhile() {
    let mut envoy = start(json!({}), Some("1s"));
    let running = ask(&mut envoy, "m", &[]);
    let id = ask(&mut envoy, "coder", &[]);
    envoy.publish(|members| members[1].reachable = false);
    envoy.wait(5);
    assert_eq!((envoy.destination(id), envoy.status(id)), (None, None));
    envoy.reply(running, 200, "{}");
    envoy.grant(id);
    assert_eq!(sent_model(&envoy, id), "m");
}

#[test]
fn the_last_targets_refusal_reaches_the_client_and_counts_once() {
    let mut envoy = start(json!({"max_queued_requests": 0}), None);
    let running = ["m", "big"].map(|model| ask(&mut envoy, model, &[]));
    let id = ask(&mut envoy, "coder", &[]);
    assert_eq!(envoy.refusal(id), (429, "queue_full".into()));
    assert_eq!(
        outcomes(&mut envoy),
        [("big".into(), RequestOutcome::Refused)]
    );
    assert_eq!(envoy.refusals, 1);
    running
        .into_iter()
        .for_each(|id| envoy.reply(id, 200, "{}"));
    envoy.assert_idle();
}

#[test]
fn batch_work_and_a_request_that_awaits_its_quota_stay() {
    let quota = json!({"gate_type": "token-quota", "gate_params": {"limit": 1000}});
    for (settings, header) in [
        (json!({}), BatchMark::HEADER),
        (json!({"gate": quota}), "x-other"),
    ] {
        let mut envoy = start(settings, Some("1s"));
        ask(&mut envoy, "m", &[]);
        let id = ask(&mut envoy, "coder", &[(header, "true")]);
        envoy.wait(3);
        assert_eq!((envoy.status(id), envoy.fallbacks.len()), (None, 0));
    }
}

#[test]
fn a_prompt_that_leaves_no_room_for_its_output_is_too_long() {
    let mut envoy = start(json!({}), None);
    let fits = envoy.post(COMPLETIONS, &[], with_tokens(900, false));
    assert_eq!(sent_model(&envoy, fits), "m");
    let id = envoy.post(COMPLETIONS, &[], with_tokens(901, false));
    assert_fell_back(&mut envoy, id, "too_long");
}

#[test]
fn an_engines_400_near_the_limit_sends_the_request_on() {
    let mut envoy = start(json!({}), None);
    let short = envoy.post(COMPLETIONS, &[], with_tokens(100, false));
    envoy.reply(short, 400, "{}");
    assert_eq!(envoy.status(short), Some(400));

    let first = envoy.post(COMPLETIONS, &[], with_tokens(800, false));
    envoy.reply(first, 400, "{}");
    let restarted = envoy.stream(first).restarted_as.unwrap();
    let again = envoy.reenter(restarted);
    assert_retry_fell_back(&mut envoy, restarted, again, "too_long");
    assert_eq!((outcomes(&mut envoy).len(), envoy.failures()), (2, 0));
    envoy.assert_idle();
}

#[test]
fn a_relayed_stream_falls_back_and_is_continued_on_the_fallback() {
    let alias = json!({"targets": [{"model": "m", "max_model_len": 1000}], "fallbacks": ["big"]});
    let mut envoy = serving(json!({"aliases": {"coder": alias}}), &["m", "big", "big"]);
    envoy.host.has_relay.set(true);
    let client = envoy.post(COMPLETIONS, &[], with_tokens(800, true));
    envoy.reply(envoy.legs[0], 400, "{}");
    let second = envoy.legs[1];
    envoy.begin_reply(second, 200, &[CHUNKED, EVENTS]);
    (0..2).for_each(|_| envoy.reply_chunk(second, token("big"), false));
    envoy.break_off(second);
    envoy.answer_call(envoy.calls().len() as u32 - 1, 200, r#"{"count": 2}"#);
    let third = envoy.legs[2];
    assert_eq!(
        [second, third].map(|leg| sent_model(&envoy, leg)),
        ["big"; 2]
    );
    envoy.begin_reply(third, 200, &[CHUNKED, EVENTS]);
    envoy.reply_chunk(third, token("big") + DONE, true);
    assert_eq!(
        envoy.stream(client).reply.text(),
        token("coder").repeat(3) + DONE
    );
    assert_eq!(
        reply_header(&envoy, client, "x-warmpath-fallback").unwrap(),
        "too_long"
    );
    envoy.assert_idle();
}

/// `m` falls back on the pool `spare`, which trusts no hints, and whose engines list more context.
fn with_spare_pool() -> Envoy {
    let settings = json!({
        "trust_hints": true,
        "pools": [{"name": "spare", "discovery": "api", "routes": ["/spare"], "trust_hints": false}],
        "aliases": {"m": {"targets": [{"max_model_len": 1000}], "fallbacks": [{"pool": "spare"}]}},
    });
    let mut envoy = Envoy::new(settings, 1);
    envoy.tell(ToFilterKind::Membership(Membership {
        pool: "spare".into(),
        version: 1,
        members: vec![Member {
            address: "127.0.0.1:9000".into(),
            reachable: true,
            models: vec!["m".into()],
            ..Member::default()
        }],
        context_lengths: [("m".into(), 2000)].into(),
        ..Membership::default()
    }));
    envoy
}

#[test]
fn another_pool_takes_the_same_body_if_that_fits_there() {
    let mut envoy = with_spare_pool();
    for (tokens, pool) in [(100, "default"), (1500, "spare"), (3000, "default")] {
        let body = with_tokens(tokens, false).replace("coder", "m");
        let id = envoy.post(COMPLETIONS, &[], &body);
        assert_eq!(envoy.request(id).text(), body);
        envoy.reply(id, 200, "{}");
        assert_eq!(reply_header(&envoy, id, "x-warmpath-pool").unwrap(), pool);
    }
}

#[test]
fn hints_are_trusted_only_if_every_target_trusts_them() {
    let mut envoy = with_spare_pool();
    let id = ask(
        &mut envoy,
        "m",
        &[("x-prefiller-url", "http://127.0.0.1:8000")],
    );
    assert_eq!(envoy.destination(id).unwrap(), "127.0.0.1:8000");
    assert_eq!(envoy.request(id).header("x-prefiller-url"), None);
}
