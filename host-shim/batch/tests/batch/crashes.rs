//! Every line has exactly one result, whatever happens to the process or the disk.

use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};
use warmpath_batch::store::Collection;

use crate::rig::{
    Client, DAY, FORM_END, Site, column, echo, form_start, lines, numbered, reply, until,
};
use crate::store::Fault;

const LINES: usize = 12;

/// Lines whose number is odd fail.
fn mixed_site() -> Site {
    let site = Site::start();
    site.proxy
        .script(|prompt, _| match prompt.parse::<u32>().unwrap() % 2 {
            0 => echo(prompt),
            _ => reply(400, &[], "{}"),
        });
    site
}

async fn assert_one_result_each(client: &Client, id: &str) {
    let (batch, names) = (client.ended(id).await, numbered(LINES));
    assert_eq!(batch["status"], "completed");
    for (first, kind, count) in [(0, "output", "completed"), (1, "error", "failed")] {
        let expected = Vec::from_iter(names[first..].iter().step_by(2).map(String::as_str));
        assert_eq!(
            column(&client.results(&batch, kind).await, "/custom_id"),
            expected
        );
        assert_eq!(batch["request_counts"][count], LINES / 2);
    }
    assert_eq!(batch["usage"]["input_tokens"], 10 * LINES / 2);
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_write_loses_and_repeats_no_result() {
    for changes in 0.. {
        let mut site = mixed_site();
        let file = site.client("alice").upload(lines(&numbered(LINES))).await;
        // The first two changes make the batch.
        site.store.set(Fault::CrashAfter(2 + changes));
        let created = site.client("alice").create_with(&file, json!({})).await;
        sleep(Duration::from_secs(3)).await;
        let has_crashed = site.store.has_crashed();
        site.restart().await;
        assert_one_result_each(&site.client("alice"), &crate::rig::id(&created.ok())).await;
        until(async || site.stored(Collection::Jobs).await == 0).await;
        if !has_crashed {
            assert!(changes > 10);
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_holds_a_job_up_and_repeats_no_work() {
    let site = mixed_site();
    let client = site.client("alice");
    let id = client.submit(lines(&numbered(LINES))).await;
    until(async || !site.proxy.prompts().is_empty()).await;
    site.store.set(Fault::Full);
    sleep(Duration::from_secs(60)).await;
    let problem = || site.proxy.problem.lock().unwrap().clone();
    assert!(problem().unwrap().contains("full"));
    let upload = client.upload_with(&[("purpose", "batch")], b"more").await;
    upload.refused(507, "store_full");

    site.store.set(Fault::None);
    assert_one_result_each(&client, &id).await;
    assert_eq!(site.proxy.prompts().len(), LINES);
    assert_eq!(site.stored(Collection::Contents).await, 3);
    until(async || problem().is_none()).await;
}

#[tokio::test(start_paused = true)]
async fn what_a_crash_leaves_half_made_is_removed() {
    let mut site = Site::start();
    let file = site.client("alice").upload(lines(&["a"])).await;
    let client = site.client("alice");
    let wait = Duration::from_secs(5);
    site.store.set(Fault::CrashAfter(1));
    let form = form_start(&[("purpose", "batch")]) + "text" + FORM_END;
    assert!(
        timeout(wait, client.call("POST", "/v1/files", form))
            .await
            .is_err()
    );
    site.store.set(Fault::CrashAfter(1));
    let create = client.create_with(&file, json!({}));
    assert!(timeout(wait, create).await.is_err());
    assert_eq!(site.stored(Collection::Contents).await, 2);
    assert_eq!(site.stored(Collection::Jobs).await, 1);

    *site.proxy.skipped.lock().unwrap() = DAY;
    site.restart().await;
    until(async || site.stored(Collection::Contents).await == 1).await;
    until(async || site.stored(Collection::Jobs).await == 0).await;
    assert!(site.proxy.prompts().is_empty());
}
