//! Each request's id, its record for the shim, and its fields in the access log.

use serde_json::json;
use warmpath_core::exchange::StreamId;
use warmpath_core::model::messages::{RequestOutcome, RequestRecord};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{CHUNKED, COMPLETIONS, DONE, ERROR, Envoy, STREAMED, TOKEN, UNSTREAMED};

const ID: &str = "x-request-id";

fn id_of(envoy: &Envoy, stream: StreamId) -> String {
    envoy.stream(stream).reply.header(ID).unwrap().into()
}

#[track_caller]
fn only_record(envoy: &mut Envoy) -> RequestRecord {
    let [record] = envoy.ended().try_into().unwrap();
    record
}

fn faults(record: &RequestRecord) -> Vec<(u32, Option<&str>)> {
    let attempts = record.attempts.iter();
    attempts
        .map(|it| (it.status, it.fault.as_deref()))
        .collect()
}

#[test]
fn a_reply_has_the_clients_id_if_that_is_plain_and_else_a_new_one() {
    let mut envoy = Envoy::new(json!({}), 1);
    let (long, mut seen) = ("x".repeat(257), Vec::new());
    for (sent, is_kept) in [
        ("job-7/a", true),
        ("", false),
        ("a b", false),
        (&long, false),
    ] {
        let stream = envoy.post(COMPLETIONS, &[(ID, sent)], UNSTREAMED);
        envoy.begin_reply(stream, 200, &[(ID, "the engine's")]);
        envoy.reply_chunk(stream, "{}", true);
        let id = id_of(&envoy, stream);
        assert_eq!((id == sent, id.starts_with("req_")), (is_kept, !is_kept));
        assert!(!seen.contains(&id));
        seen.push(id);
    }
    assert_eq!(
        Vec::from_iter(envoy.ended().into_iter().map(|it| it.id)),
        seen
    );
}

#[test]
fn each_way_to_end_has_its_outcome_and_every_reply_has_an_id() {
    use RequestOutcome::*;
    let rejection = "data: {\"error\": {\"code\": 400}}\n\n";
    let whole = [TOKEN, DONE].concat();
    for (status, body, outcome) in [
        (200, &*whole, Answered),
        (200, ERROR, Failed),
        (200, TOKEN, Failed),
        (200, rejection, Declined),
        (401, "{}", Declined),
        (500, "{}", Failed),
    ] {
        let mut envoy = Envoy::new(json!({}), 1);
        let stream = envoy.post(COMPLETIONS, &[], STREAMED);
        envoy.begin_reply(stream, status, &[]);
        envoy.reply_chunk(stream, body, true);
        let record = only_record(&mut envoy);
        assert_eq!(
            (record.outcome(), record.status),
            (outcome, status.into()),
            "{body}"
        );
        assert_eq!(record.id, id_of(&envoy, stream));
    }

    let mut envoy = Envoy::new(json!({}), 1);
    let wrong_model = envoy.post("/v1/messages?key=secret", &[], r#"{"model": "none"}"#);
    let left = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.leave(left);
    let [refused, cancelled] = envoy.ended().try_into().unwrap();
    assert_eq!(
        (refused.outcome(), cancelled.outcome()),
        (Refused, Cancelled)
    );
    assert_eq!(
        (refused.refusal(), refused.model()),
        ("model_not_found", "none")
    );
    assert_eq!((&*refused.path, refused.pool), ("/v1/messages", None));
    let reply = envoy.stream(wrong_model).reply;
    assert_eq!(
        [ID, "request-id"].map(|name| reply.header(name)),
        [Some(&*refused.id); 2]
    );
}

#[test]
fn a_retry_on_the_reentry_listener_is_part_of_one_record_and_shows_the_client_nothing() {
    let mut envoy = Envoy::new(json!({"annotations": {"access_log": true}}), 2);
    let first = envoy.post(COMPLETIONS, &[], STREAMED);
    envoy.reply(first, 503, "{}");
    let restarted = envoy.stream(first).restarted_as.unwrap();
    let again = envoy.reenter(restarted);
    envoy.wait(2);
    envoy.complete(again);
    envoy.pass_back(again, restarted);

    let record = only_record(&mut envoy);
    assert_eq!(faults(&record), [(503, Some("unavailable")), (200, None)]);
    let [a, b] = [0, 1].map(|index| &record.attempts[index].label.replica);
    assert!(a != b && record.is_slow());
    assert!(envoy.records.iter().all(|it| it.id == record.id));
    let stream = envoy.stream(restarted);
    let names = stream.reply.headers.iter().map(|(name, _)| &**name);
    assert_eq!(Vec::from_iter(names), [":status", CHUNKED.0, ID]);
    let logged = [
        "request_id",
        "model",
        "class",
        "replica",
        "attempts",
        "first_token_ms",
    ];
    assert_eq!(
        logged.map(|key| &*stream.log_fields[&format!("warmpath_{key}")]),
        [&*record.id, "m", "default", b, "2", "2000"]
    );
}

#[test]
fn a_continued_stream_is_one_record_with_each_leg() {
    let mut envoy = Envoy::new(json!({}), 2);
    envoy.host.has_relay.set(true);
    let body = r#"{"model": "m", "prompt": "Once", "max_tokens": 9, "stream": true}"#;
    let token = "data: {\"id\":\"a\",\"choices\":[{\"index\":0,\"text\":\" x\",\"finish_reason\":null}]}\n\n";
    let headers = [CHUNKED, ("content-type", "text/event-stream")];
    let client = envoy.post(COMPLETIONS, &[], body);
    envoy.begin_reply(envoy.legs[0], 200, &headers);
    (0..3).for_each(|_| envoy.reply_chunk(envoy.legs[0], token, false));
    envoy.wait(2);
    envoy.break_off(envoy.legs[0]);
    envoy.answer_call(envoy.calls().len() as u32 - 1, 200, r#"{"count": 3}"#);
    envoy.begin_reply(envoy.legs[1], 200, &headers);
    envoy.reply_chunk(envoy.legs[1], [token, DONE].concat(), true);
    let record = only_record(&mut envoy);
    assert_eq!(faults(&record), [(200, Some("died")), (200, None)]);
    let [first, second] = [0, 1].map(|index| record.attempts[index].label.tokens);
    assert!(record.prompt_tokens == first && first < second && record.output_tokens > 1);
    assert!(record.waited().is_zero(), "{record:?}");
    assert_eq!(
        (record.outcome(), &record.id),
        (RequestOutcome::Answered, &id_of(&envoy, client))
    );
}

#[test]
fn a_waiter_is_reported_once_while_it_waits_and_again_when_it_starts() {
    let (mut envoy, running) = Envoy::full();
    let waiter = envoy.post(COMPLETIONS, &[(ID, "w")], STREAMED);
    let causes = |envoy: &Envoy| {
        let own = envoy.records.iter().filter(|it| it.id == "w");
        Vec::from_iter(own.map(|it| it.waits_for.clone()))
    };
    envoy.wait(5);
    assert_eq!(causes(&envoy), [Some("full".into())]);
    envoy.complete(running);
    envoy.grant(waiter);
    envoy.tick();
    assert_eq!(causes(&envoy), [Some("full".into()), None]);
    envoy.complete(waiter);
    let record = envoy.ended().pop().unwrap();
    assert_eq!(
        (record.waited().as_secs(), record.wait_cause()),
        (5, Some("full"))
    );
}

#[test]
fn without_a_shim_failures_are_kept_after_the_room_for_answers_has_run_out() {
    let mut envoy = Envoy::new(json!({}), 1);
    for _ in 0..5100 {
        let stream = envoy.post(COMPLETIONS, &[], UNSTREAMED);
        envoy.reply(stream, 200, r#"{"choices": [{"text": "a"}]}"#);
    }
    let failed = envoy.post(COMPLETIONS, &[], UNSTREAMED);
    envoy.reply(failed, 500, "{}");
    let ended = envoy.ended();
    assert_eq!(
        (ended.len(), ended[5000].outcome()),
        (5001, RequestOutcome::Failed)
    );
}
