//! What becomes of a job's lines.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use warmpath_batch::store::Collection;
use warmpath_batch::{Host, SendError};
use warmpath_core::model::BatchMark;
use warmpath_core::{CLIENT_ADDRESS, Time};

use crate::rig::{CLIENT, DAY, Site, column, echo, lines, numbered, reply, until};

#[tokio::test(start_paused = true)]
async fn each_line_is_sent_in_its_owners_name_and_answered() {
    let site = Site::start();
    let (client, names) = (site.client("alice"), numbered(10));
    let batch = client.ended(&client.submit(lines(&names)).await).await;
    assert_eq!(
        [&batch["object"], &batch["status"], &batch["model"]],
        ["batch", "completed", "m"]
    );
    assert_eq!(
        batch["request_counts"],
        json!({"total": 10, "completed": 10, "failed": 0})
    );
    assert_eq!(batch["usage"]["total_tokens"], 120);
    assert_eq!(batch["usage"]["input_tokens_details"]["cached_tokens"], 40);
    assert!(batch["error_file_id"].is_null());
    let output = client.results(&batch, "output").await;
    assert_eq!(column(&output, "/custom_id"), names);
    assert_eq!(column(&output, "/response/body/text"), names);
    until(async || site.stored(Collection::Jobs).await == 0).await;

    let headers = site.proxy.received.lock().unwrap()[0].1.clone();
    assert_eq!(headers["authorization"], "Bearer alice");
    let mark = headers[BatchMark::HEADER].as_bytes();
    let mark = BatchMark::verify(mark, &site.service.mark_key(), site.proxy.now()).unwrap();
    assert_eq!(mark.tenant[CLIENT_ADDRESS], CLIENT);
    assert_eq!(
        batch["expires_at"],
        mark.deadline.since(Time::default()).as_secs()
    );
}

#[tokio::test(start_paused = true)]
async fn refusals_are_outlasted_and_failures_get_three_attempts() {
    let site = Site::with(16, u64::MAX);
    site.proxy
        .script(|prompt, attempts| match (prompt, attempts) {
            ("evicted", ..20) => reply(429, &[], "{}"),
            ("no-replica", ..20) => reply(503, &[("retry-after", "2")], "{}"),
            ("no-proxy", ..20) => Some(Err(SendError::Unreachable("refused".into()))),
            ("flaky", ..2) => reply(500, &[], "{}"),
            ("bad", _) => reply(400, &[], r#"{"error": "too long"}"#),
            ("crashes", _) => reply(503, &[], "upstream reset"),
            ("cut", _) => Some(Err(SendError::Broken)),
            ("garbled", _) => reply(200, &[], "{\"text\": \"a\n"),
            ("over-quota", _) => reply(429, &[("x-should-retry", "false")], "{}"),
            _ => echo(prompt),
        });
    let good = ["evicted", "flaky", "no-proxy", "no-replica"];
    let bad = ["bad", "crashes", "cut", "garbled", "over-quota"];
    let client = site.client("alice");
    let batch = client
        .ended(&client.submit(lines(&good) + &lines(&bad)).await)
        .await;
    assert_eq!(batch["status"], "completed");
    assert_eq!(
        column(&client.results(&batch, "output").await, "/custom_id"),
        good
    );
    let errors = client.results(&batch, "error").await;
    assert_eq!(column(&errors, "/custom_id"), bad);
    assert_eq!(
        column(&errors, "/error/code"),
        ["", "", "request_failed", "invalid_response", ""]
    );
    assert_eq!(errors[0]["response"]["status_code"], 400);
    assert_eq!(errors[0]["response"]["body"]["error"], "too long");
    assert_eq!(errors[1]["response"]["body"], "upstream reset");
    let prompts = site.proxy.prompts();
    let attempts = bad.map(|name| prompts.iter().filter(|it| *it == name).count());
    assert_eq!(attempts, [1, 3, 3, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_stopped_keeps_its_results_and_accounts_for_the_rest() {
    for status in ["cancelled", "expired"] {
        let site = Site::start();
        site.proxy
            .script(|prompt, _| echo(prompt).filter(|_| prompt < "00003"));
        let (client, names) = (site.client("alice"), numbered(6));
        let id = client.submit(lines(&names)).await;
        until(async || client.batch(&id).await["request_counts"]["completed"] == 3).await;
        match status {
            "cancelled" => assert_eq!(client.cancel(&id).await.ok()["status"], "cancelling"),
            _ => *site.proxy.skipped.lock().unwrap() = DAY,
        }
        let batch = client.ended(&id).await;
        assert_eq!(batch["status"], status);
        assert!(batch[format!("{status}_at")].is_u64());
        assert_eq!(
            column(&client.results(&batch, "output").await, "/custom_id"),
            names[..3]
        );
        let errors = client.results(&batch, "error").await;
        assert_eq!(column(&errors, "/custom_id"), names[3..]);
        assert_eq!(
            column(&errors, "/error/code"),
            [&*format!("batch_{status}"); 3]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_that_are_held_up_leave_room_for_other_owners() {
    let site = Site::with(12, u64::MAX);
    site.proxy
        .script(|prompt, _| echo(prompt).filter(|_| prompt == "other"));
    let (alice, bob) = (site.client("alice"), site.client("bob"));
    let mut ids = vec![alice.submit(lines(&numbered(50))).await];
    sleep(Duration::from_secs(5)).await;
    assert_eq!(site.proxy.prompts().len(), 12);
    for _ in 0..4 {
        ids.push(alice.submit(lines(&numbered(50))).await);
    }
    let other = bob.ended(&bob.submit(lines(&["other"])).await).await;
    assert_eq!(other["status"], "completed");

    assert_eq!(alice.batch(&ids[3]).await["status"], "in_progress");
    assert_eq!(alice.batch(&ids[4]).await["status"], "validating");
    assert_eq!(alice.cancel(&ids[4]).await.ok()["status"], "cancelled");
    until(async || site.stored(Collection::Jobs).await == 4).await;
}
