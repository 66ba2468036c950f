//! Who may see what, what is refused, and what is kept.

use std::convert::Infallible;
use std::fs;
use std::iter::repeat_n;
use std::os::unix::fs::PermissionsExt;

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use warmpath_batch::store::{Collection, Directory};

use crate::rig::{DAY, FORM_END, Site, column, echo, form_start, id, lines, numbered, until};

const PURPOSE: (&str, &str) = ("purpose", "batch");

#[tokio::test(start_paused = true)]
async fn a_key_sees_only_what_it_has_made() {
    let site = Site::start();
    let (alice, bob) = (site.client("alice"), site.client("bob"));
    let batch = alice.ended(&alice.submit(lines(&["a"])).await).await;
    let [input, output] = ["input_file_id", "output_file_id"].map(|it| batch[it].as_str().unwrap());
    for (method, path) in [
        ("GET", format!("/v1/batches/{}", id(&batch))),
        ("POST", format!("/v1/batches/{}/cancel", id(&batch))),
        ("GET", format!("/v1/files/{input}")),
        ("GET", format!("/v1/files/{output}/content")),
        ("DELETE", format!("/v1/files/{output}")),
        ("GET", "/v1/files/..%2Fmeta%2Fformat".into()),
    ] {
        bob.call(method, &path, ()).await.refused(404, "not_found");
    }
    bob.create_with(input, json!({}))
        .await
        .refused(404, "not_found");
    for (path, own) in [("/v1/files", 2), ("/v1/batches", 1)] {
        assert_eq!(bob.get(path).await.ok()["data"], json!([]));
        assert_eq!(
            alice.get(path).await.ok()["data"].as_array().unwrap().len(),
            own
        );
    }
    let upload = site
        .client("revoked")
        .upload_with(&[PURPOSE], b"text")
        .await;
    upload.refused(401, "invalid_api_key");
}

#[tokio::test(start_paused = true)]
async fn the_directory_is_private_and_holds_no_api_key() {
    let site = Site::start();
    site.proxy.script(|_, _| None);
    site.client("sk-alice").submit(lines(&["a"])).await;
    until(async || !site.proxy.prompts().is_empty()).await;
    let root = site.directory.path().join("store");
    let mut paths = vec![root.clone()];
    while let Some(path) = paths.pop() {
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o077,
            0,
            "{path:?}"
        );
        match fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => assert!(!fs::read_to_string(&path).unwrap().contains("sk-alice")),
        }
    }
    let second = Directory::open(&root, 1).err().unwrap();
    assert_eq!(second.to_string(), "another proxy is using it");
}

#[tokio::test(start_paused = true)]
async fn a_store_of_another_key_or_version_is_left_alone() {
    let mut site = Site::start();
    site.client("alice").upload("text").await;
    *site.proxy.secret.lock().unwrap() = 1;
    site.restart().await;
    let error = site.service.check_format().await.unwrap_err();
    assert!(error.to_string().contains("another key"));
    fs::write(
        site.directory.path().join("store/meta/format"),
        r#"{"version": 2}"#,
    )
    .unwrap();
    let error = site.service.check_format().await.unwrap_err();
    assert!(error.to_string().contains("version 2"));
    site.client("alice")
        .get("/v1/files")
        .await
        .refused(503, "batch_unavailable");
}

#[tokio::test(start_paused = true)]
async fn lists_are_paged_from_the_newest() {
    let site = Site::start();
    let client = site.client("alice");
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(client.upload("text").await);
    }
    let page = async |query: &str| {
        let page = client.get(&format!("/v1/files?{query}")).await.ok();
        let ids = json!(column(page["data"].as_array().unwrap(), "/id"));
        json!([ids, page["last_id"], page["has_more"]])
    };
    assert_eq!(
        page("limit=2").await,
        json!([[ids[2], ids[1]], ids[1], true])
    );
    assert_eq!(
        page(&format!("limit=1&after={}", ids[1])).await,
        json!([[ids[0]], ids[0], false])
    );
    assert_eq!(
        page("order=asc&purpose=batch").await,
        json!([ids, ids[2], false])
    );
    assert_eq!(page("purpose=batch_output").await, json!([[], null, false]));
    client
        .get("/v1/batches?limit=101")
        .await
        .refused(400, "invalid_request");
}

#[tokio::test(start_paused = true)]
async fn a_bad_parameter_is_named() {
    let site = Site::start();
    let client = site.client("alice");
    let file = client.upload(lines(&["a"])).await;
    for (name, value) in [
        ("endpoint", json!("/flush_cache")),
        ("completion_window", json!("1h")),
        ("metadata", json!({"note": "x".repeat(513)})),
        (
            "output_expires_after",
            json!({"anchor": "created_at", "seconds": 1}),
        ),
    ] {
        let reply = client.create_with(&file, json!({name: value})).await;
        assert!(reply.refused(400, "invalid_request").contains(name));
    }
    let reply = client
        .upload_with(&[("purpose", "fine-tune")], b"text")
        .await;
    assert!(reply.refused(400, "invalid_request").contains("purpose"));
    let batch = client
        .create_with(&file, json!({"metadata": {"run": "7"}}))
        .await
        .ok();
    assert_eq!(
        client.ended(&id(&batch)).await["metadata"],
        json!({"run": "7"})
    );
    client.cancel(&id(&batch)).await.refused(409, "batch_ended");
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_is_refused_leaves_nothing_behind() {
    let site = Site::start();
    let client = site.client("alice");
    let start = || Bytes::from(form_start(&[PURPOSE]));
    let megabytes = |count| repeat_n(Bytes::from(vec![b'x'; 1 << 20]), count);
    let chunks = |chunks: Vec<Bytes>| stream::iter(chunks).map(Ok::<_, Infallible>);
    let form = |count| Vec::from_iter([start()].into_iter().chain(megabytes(count)));
    let too_large = [form(200), vec![format!("x{FORM_END}").into()]].concat();
    for (body, status, code) in [
        (chunks(too_large).boxed(), 413, "file_too_large"),
        (chunks(form(2)).boxed(), 400, "invalid_request"),
        (
            chunks(form(2)).chain(stream::pending()).boxed(),
            408,
            "upload_timeout",
        ),
        (
            chunks(megabytes(9).collect())
                .chain(stream::pending())
                .boxed(),
            400,
            "invalid_request",
        ),
    ] {
        let reply = client
            .call("POST", "/v1/files", Body::from_stream(body))
            .await;
        reply.refused(status, code);
        assert_eq!(site.stored(Collection::Contents).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_at_its_limit_takes_files_again_once_one_is_deleted() {
    let site = Site::with(4, 100_000);
    let (client, content) = (site.client("alice"), [b'x'; 60_000]);
    let file = client.upload(content).await;
    client
        .upload_with(&[PURPOSE], &content)
        .await
        .refused(507, "store_full");
    assert_eq!(
        client
            .call("DELETE", &format!("/v1/files/{file}"), ())
            .await
            .ok()["deleted"],
        true
    );
    let file = client.upload(content).await;
    assert_eq!(
        client.get(&format!("/v1/files/{file}/content")).await.body,
        content[..]
    );
}

#[tokio::test(start_paused = true)]
async fn a_deleted_input_is_kept_until_its_batch_has_ended() {
    let mut site = Site::start();
    site.proxy.script(|_, _| None);
    let client = site.client("alice");
    let id = client.submit(lines(&numbered(8))).await;
    let input = client.batch(&id).await["input_file_id"].clone();
    let input = format!("/v1/files/{}", input.as_str().unwrap());
    client.call("DELETE", &input, ()).await.ok();
    client.get(&input).await.refused(404, "not_found");
    site.proxy.script(|prompt, _| echo(prompt));
    site.restart().await;
    assert_eq!(client.ended(&id).await["request_counts"]["completed"], 8);
    until(async || site.stored(Collection::Contents).await == 1).await;
}

#[tokio::test(start_paused = true)]
async fn files_and_batches_expire() {
    let mut site = Site::start();
    let client = site.client("alice");
    let hour = [
        PURPOSE,
        ("expires_after[anchor]", "created_at"),
        ("expires_after[seconds]", "3600"),
    ];
    client.upload_with(&hour, b"text").await.ok();
    client.ended(&client.submit(lines(&["a"])).await).await;
    for (days, files, batches) in [(0, 3, 1), (1, 2, 1), (32, 0, 0)] {
        *site.proxy.skipped.lock().unwrap() = DAY * days;
        let length = |page: Value| page["data"].as_array().unwrap().len();
        assert_eq!(length(client.get("/v1/files").await.ok()), files);
        site.restart().await;
        until(async || site.stored(Collection::Contents).await == files).await;
        assert_eq!(length(client.get("/v1/batches").await.ok()), batches);
    }
}
